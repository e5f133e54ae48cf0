"""Adds the slices' sums in order, and converts and transposes them into dw and dbias."""

cimport cython
from libc.stdint cimport int64_t

from ..._core.dnnlx_jit cimport parallel_for
from ..._core.native cimport BrdgmmArgs, ReorderArgs, plain_output

import numpy as np

from ..._core import kernels
from ..._core.kernels import BrdgmmSpec, ReorderSpec, plain_store
from ..._core.sizes import ceil_div, even_part
from .split import converting

cdef enum:
    TILE_BYTES = 24 << 10  # of sums that are added up and transposed at a time
    MANY_TAPS = 64  # are transposed well enough where they lie, an input channel at a time


cdef struct Job:
    void* reduction
    const char* sums
    Results results


cdef Shape shape_of(plan):
    sums, part, size = plan.sums, plan.part, plan.sums.dtype.itemsize
    cdef Shape s
    s.size, s.ic, s.oc, s.taps, s.panel, s.merge = size, sums.ic, sums.oc, sums.taps, sums.panel, sums.merge
    s.whole, s.part, s.parts = sums.whole, part, list(map(ceil_div, sums.whole, part))
    s.slices, s.part_count, s.part_bytes = plan.slices, part.count(sums), part.nbytes(sums)
    s.swapped, s.group_bytes = plan.swapped, s.part_bytes // s.part[0]
    s.totals_at = s.group_bytes - s.part[2] * s.panel * s.size
    return s


@cython.final
cdef class Reduction:
    """A chunk is some input channels of one panel. They are added up as tile[ic][tap][column]."""

    def __init__(self, plan, dw_dtype, dbias_dtype):
        sums, part, dtype = plan.sums, plan.part, plan.sums.dtype
        ic, row = sums.ic // sums.merge, sums.panel * dtype.itemsize
        self.shape, self.one = shape_of(plan), np.ones(1, dtype).tobytes()
        most = max(TILE_BYTES // (sums.taps * row), 16)
        self.rows = ic if sums.merge > 1 else min(even_part(part.ic, most, 16), part.ic)
        self.row_chunks = ceil_div(part.ic, self.rows)
        self.chunks = part.groups * part.panels * self.row_chunks
        self.tile_at = (16 * plan.slices + 63) // 64 * 64
        self.scratch_bytes = self.tile_at + (self.rows * sums.taps + 1) * row
        self.nanoseconds = plan.request.machine.nanoseconds(plan.slice_bytes / sums.merge * (plan.slices + 2) / 24)
        self.add_by_tap, self.add_by_channel = [
            kernels.make(BrdgmmSpec(dtype, dtype, 0, sums.panel, stride, plain_store(dtype, dtype, step), b_period=1))
            for stride, step in ((part.ic * row, sums.panel), (row, sums.taps * sums.panel))
        ]
        self.by_row = plan.slices == sums.merge == 1 and sums.taps >= MANY_TAPS and not plan.swapped
        if self.by_row:
            strides, step = (1, part.ic * sums.panel), sums.taps * ic
        elif plan.swapped and sums.taps == 1:
            strides, step = (sums.panel, 1), sums.oc
        else:
            strides, step = (1, sums.panel), sums.taps * (1 if plan.swapped else ic)
        self.store = kernels.make(ReorderSpec(dtype, *strides, converting(dtype, dw_dtype, step)))
        self.store_bias = kernels.make(ReorderSpec(dtype, 1, 1, converting(dtype, dbias_dtype, 0)))

    cdef int run(self, const char* sums, Results results) except -1:
        """For sums[part][slice]."""
        cdef Job job
        job.reduction, job.sums, job.results = <void*>self, sums, results
        cdef int64_t tasks = self.shape.part_count * self.chunks
        return parallel_for(reduce_task, &job, tasks, self.scratch_bytes, self.nanoseconds)

    cdef void reduce(self, const char* sums, Results to, int64_t part, int64_t chunk, char* scratch) noexcept nogil:
        """`sums` are those of the part's first slice."""
        cdef const Shape* s = &self.shape
        cdef Block block = block_of(s, part)
        cdef int64_t first = chunk % self.row_chunks * self.rows, rows = min(self.rows, block.count[1] - first), i
        cdef int64_t panel = chunk // self.row_chunks % s.part[2], group = chunk // self.row_chunks // s.part[2]
        cdef int64_t column = (block.first[2] + panel) * s.panel, row_bytes = s.panel * s.size, step
        cdef ReorderArgs store
        if rows <= 0 or panel >= block.count[2] or group >= block.count[0]:
            return
        for i in range(s.slices):
            (<int64_t*>scratch)[2 * i], (<int64_t*>scratch)[2 * i + 1] = i * s.part_bytes, 0
        sums, store.n = sums + group * s.group_bytes, min(s.panel, s.oc - column)
        column += (block.first[0] + group) * s.oc
        if block.first[1] + first == 0 and not s.swapped:
            store.src, store.m = add(self, sums + s.totals_at + panel * row_bytes, 1, 1, scratch), 1
            store.output = plain_output(to.dbias, column)
            self.store_bias.native.call(&store)
        sums += (panel * s.taps * s.part[1] + first) * row_bytes
        store.output, step = plain_output(to.dw, 0), 1 if self.by_row else rows
        for i in range(rows // step):
            store.src = sums + i * row_bytes if self.by_row else add(self, sums, rows, s.taps, scratch)
            (store_swapped if s.swapped else store_tile)(self, store, block.first[1] + first + i, step, column)


cdef void reduce_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Shape* s = &(<Reduction>job.reduction).shape
    cdef int64_t chunks = (<Reduction>job.reduction).chunks, part = index // chunks
    cdef const char* sums = job.sums + part * s.slices * s.part_bytes
    (<Reduction>job.reduction).reduce(sums, job.results, part, index % chunks, scratch)


cdef const char* add(Reduction r, const char* sums, int64_t rows, int64_t taps, char* scratch) noexcept nogil:
    """Returns the tile. A swapped plan's taps are in reverse."""
    cdef const Shape* s = &r.shape
    cdef bint by_tap = taps > rows and not s.swapped
    cdef BrdgmmArgs args
    cdef int64_t i, row
    if s.slices == 1 and (taps == 1 or (s.part[1] == 1 and not s.swapped)):
        return sums
    args.b, args.offsets, args.batch, args.m = r.one.data(), <int64_t*>scratch, s.slices, taps if by_tap else rows
    for i in range(rows if by_tap else taps):
        args.a = sums + i * (1 if by_tap else s.part[1]) * s.panel * s.size
        row = i * taps if by_tap else taps - 1 - i if s.swapped else i
        args.output = plain_output(scratch + r.tile_at, row * s.panel)
        (&r.add_by_tap.native if by_tap else &r.add_by_channel.native).call(&args)
    return scratch + r.tile_at


cdef void store_tile(Reduction r, ReorderArgs store, int64_t first, int64_t rows, int64_t column) noexcept nogil:
    """Into dw[column][ic][tap]. `store` comes with the tile and its width."""
    cdef const Shape* s = &r.shape
    cdef int64_t skipped
    store.m, store.n = store.n, rows * s.taps
    if s.merge > 1:  # the chunk is one group, which owns only some of the columns
        store.m = s.oc // s.merge
        skipped = first // rows * store.m
        store.src, column, first = store.src + skipped * s.size, column + skipped, 0
    store.output.offset = (column * (s.ic // s.merge) + first) * s.taps
    r.store.native.call(&store)


cdef void store_swapped(Reduction r, ReorderArgs store, int64_t first, int64_t rows, int64_t column) noexcept nogil:
    """Into dw[ic][column][tap]."""
    cdef const Shape* s = &r.shape
    cdef int64_t row
    store.m = rows
    if s.taps > 1:
        store.m, store.n = store.n, s.taps
    for row in range(first, first + (1 if s.taps == 1 else rows)):
        store.output.offset = (row * s.oc + column) * s.taps
        r.store.native.call(&store)
        store.src += s.taps * s.panel * s.size
