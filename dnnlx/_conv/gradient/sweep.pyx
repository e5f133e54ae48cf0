"""Runs a plan: shares its slices and parts out among the threads, and then adds the slices up."""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from ..._core.dnnlx_jit cimport parallel_for
from ..._core.native cimport BrdgmmArgs, Output, ReorderArgs, TransformArgs
from ..moves cimport Box, Held
from .cores cimport Work

import numpy as np

from ..._core import kernels
from ..._core.dtypes import F32
from ..._core.kernels import BrdgmmSpec, ReorderSpec, TransformAxis, TransformSpec, plain_store
from ..._core.panels import even_part
from ..._core.program import lower, read

cdef enum:
    BUFFERS_AT = 128  # in the scratch, after a Held for x and one for dy
    TILE_BYTES = 24 << 10  # of sums that are added up and transposed at a time
    INFINITY_BITS = 0x7f800000


cdef struct Job:
    void* owner
    Call* call


cdef struct Block:
    # The part of one task, along groups, input channels and panels.
    int64_t first[3]
    int64_t count[3]


cdef Shape shape_of(plan):
    s = plan.sums
    return Shape(
        s.dtype.itemsize, s.groups, s.ic, s.oc, s.taps, s.panel, s.panels, s.panel_size, s.merge, s.nbytes, plan.slices
    )


cdef inline char* panel_at(const Shape* s, char* sums, int64_t slice, int64_t group, int64_t panel) noexcept nogil:
    return sums + slice * s.nbytes + (group * s.panels + panel) * s.panel_size * s.size


cdef object converting(src, dst, stride):
    return plain_store(kernels.carrier(src, dst), dst, stride)


cdef Source source_for(image, window):
    return Source(image, window, "zeros", lambda stride, _: converting(image.dtype, window.image.dtype, stride))


@cython.final
cdef class Sweep:
    def __init__(self, request, plan):
        p, sums = request.problem, plan.sums
        self.plan, self.shape, self.depthwise = plan, shape_of(plan), sums.depthwise
        self.extent, self.box, self.part = p.extent, plan.box, plan.part
        self.boxes = [(extent + size - 1) // size for extent, size in zip(p.extent, plan.box)]
        self.parts = [(total + size - 1) // size for total, size in zip((sums.groups, sums.ic, sums.panels), plan.part)]
        self.box_count, self.part_count = request.boxes(plan.box), plan.part.count(sums)
        if plan.name.startswith("winograd"):
            self.regions = self.box_count * self.part_count * self.part[0]
        self.x, self.dy, self.core = source_for(p.src, plan.x), source_for(p.dst, plan.dy), plan.core(request, plan)
        self.x_channel_bytes = plan.x.image.c_stride * plan.x.image.dtype.itemsize
        self.dy_channel_bytes = plan.dy.image.c_stride * plan.dy.image.dtype.itemsize
        self.dy_at = BUFFERS_AT + self.x.nbytes
        self.core_at = self.dy_at + self.dy.nbytes
        self.scratch_bytes, self.table_bytes = self.core_at + self.core.scratch_bytes, self.core.table_bytes + 4096
        self.nanoseconds = request.machine.nanoseconds(plan.cycles)

    cdef int run(self, Call* call) except -1:
        cdef Job job = Job(<void*>self, call)
        return parallel_for(sum_task, &job, self.shape.slices * self.part_count, self.scratch_bytes, self.nanoseconds)


cdef void sum_task(void* context, int64_t index, char* scratch) noexcept nogil:
    sum_slice(<Sweep>(<Job*>context).owner, (<Job*>context).call, index, scratch)


cdef void sum_slice(Sweep s, const Call* call, int64_t index, char* scratch) noexcept nogil:
    cdef int64_t slice = index // s.part_count, part = index % s.part_count, rest = part, number
    cdef int64_t[3] totals = [s.shape.groups, s.shape.ic, s.shape.panels]
    cdef Block block
    cdef int axis
    for axis in range(2, -1, -1):
        block.first[axis] = rest % s.parts[axis] * s.part[axis]
        block.count[axis] = min(s.part[axis], totals[axis] - block.first[axis])
        rest //= s.parts[axis]
    if not call.redo:
        clear(&s.shape, call, slice, &block)
    memset(scratch, 0, BUFFERS_AT)
    for number in range(slice * s.box_count // s.shape.slices, (slice + 1) * s.box_count // s.shape.slices):
        sum_box(s, call, slice, &block, number, (number * s.part_count + part) * s.part[0], scratch)


cdef void clear(const Shape* s, const Call* call, int64_t slice, const Block* block) noexcept nogil:
    cdef int64_t group, panel, tap, row = s.panel * s.size
    cdef char* sums
    for group in range(block.first[0], block.first[0] + block.count[0]):
        for panel in range(block.first[2], block.first[2] + block.count[2]):
            sums = panel_at(s, call.sums, slice, group, panel)
            for tap in range(s.taps):
                memset(sums + (tap * s.ic + block.first[1]) * row, 0, block.count[1] * row)
            if block.first[1] == 0:
                memset(sums + s.taps * s.ic * row, 0, row)


cdef void sum_box(
    Sweep s, const Call* call, int64_t slice, const Block* block, int64_t number, int64_t region, char* scratch
) noexcept nogil:
    cdef const Shape* shape = &s.shape
    cdef int64_t group, groups = block.count[0], first_oc = block.first[2] * shape.panel
    cdef int64_t dy_channel = block.first[0] * shape.oc + first_oc
    cdef int64_t x_channel = dy_channel if s.depthwise else block.first[0] * shape.ic + block.first[1]
    cdef bint staged = False
    cdef int axis
    cdef Work work
    for axis in range(3, -1, -1):
        work.box.first[axis] = number % s.boxes[axis] * s.box[axis]
        work.box.count[axis] = min(s.box[axis], s.extent[axis] - work.box.first[axis])
        number //= s.boxes[axis]
    work.sources[0], work.sources[1] = first_pixel(s.x, call.x, &work.box), first_pixel(s.dy, call.dy, &work.box)
    work.oc = min(block.count[2] * shape.panel, shape.oc - first_oc)
    work.ic = work.oc if s.depthwise else block.count[1]
    work.bias, work.scratch = block.first[1] == 0, scratch + s.core_at
    for group in range(groups):
        if call.redo and not call.refused[region + group]:
            continue
        if not staged:
            stage(s.x, call.x, &work.box, x_channel, groups * work.ic, <Held*>scratch, scratch + BUFFERS_AT)
            stage(s.dy, call.dy, &work.box, dy_channel, groups * work.oc, <Held*>scratch + 1, scratch + s.dy_at)
            staged = True
        work.x = s.x.origin(call.x, &work.box, x_channel, scratch + BUFFERS_AT) + group * shape.ic * s.x_channel_bytes
        work.dy = s.dy.origin(call.dy, &work.box, dy_channel, scratch + s.dy_at) + group * shape.oc * s.dy_channel_bytes
        work.sums = panel_at(shape, call.sums, slice, block.first[0] + group, block.first[2])
        work.sums += block.first[1] * shape.panel * shape.size
        if not s.core.run(&work):
            call.refused[region + group] = True


cdef inline const char* first_pixel(Source source, const char* src, const Box* box) noexcept nogil:
    cdef int64_t offset = box.first[0] * source.image.axes[0]
    cdef int axis
    for axis in range(3):
        offset += box.first[1 + axis] * source.stride[axis] * source.image.axes[1 + axis]
    return src + offset * source.src_size


cdef inline void stage(
    Source source, const char* src, const Box* box, int64_t channel, int64_t channels, Held* held, char* buffer
) noexcept nogil:
    if source.staged:
        source.stage(src, box, channel, channels, NULL, 0, held, buffer)
        held.key = 1


@cython.final
cdef class Reduction:
    """A task adds up some input channels of one panel as tile[ic][tap][column], and transposes that into dw."""

    def __init__(self, request, plan, dw_dtype, dbias_dtype):
        sums, size = plan.sums, plan.sums.dtype.itemsize
        ic, row = sums.ic // sums.merge, sums.panel * size
        self.shape, self.one = shape_of(plan), np.ones(1, sums.dtype).tobytes()
        self.rows = ic if sums.merge > 1 else min(even_part(ic, max(TILE_BYTES // (sums.taps * row), 16), 16), ic)
        self.chunks = (sums.ic + self.rows - 1) // self.rows
        self.tile_at = (16 * plan.slices + 63) // 64 * 64
        self.scratch_bytes = self.tile_at + (self.rows * sums.taps + 1) * row
        self.nanoseconds = request.machine.nanoseconds(sums.nbytes / sums.merge * (plan.slices + 2) / 24)
        self.add_by_tap, self.add_by_channel = [
            kernels.make(BrdgmmSpec(sums.dtype, sums.dtype, 0, sums.panel, stride, store, b_period=1))
            for stride, store in (
                (sums.ic * row, plain_store(sums.dtype, sums.dtype, sums.panel)),
                (row, plain_store(sums.dtype, sums.dtype, sums.taps * sums.panel)),
            )
        ]
        self.store, self.store_bias = [
            kernels.make(ReorderSpec(sums.dtype, 1, step, converting(sums.dtype, dtype, stride)))
            for dtype, step, stride in ((dw_dtype, sums.panel, ic * sums.taps), (dbias_dtype, 1, 0))
        ]
        if plan.spreads:
            copy = (TransformAxis(1, 1, lower([read(0)])),)
            self.measure = kernels.make(TransformSpec(F32, copy, 4, 1, plain_store(F32, F32, 0), measure=True))

    cdef int run(self, Call* call) except -1:
        cdef Job job = Job(<void*>self, call)
        cdef int64_t tasks = self.shape.groups * self.shape.panels * self.chunks
        return parallel_for(reduce_task, &job, tasks, self.scratch_bytes, self.nanoseconds)


cdef void reduce_task(void* context, int64_t index, char* scratch) noexcept nogil:
    reduce_chunk(<Reduction>(<Job*>context).owner, (<Job*>context).call, index, scratch)


cdef void reduce_chunk(Reduction r, Call* call, int64_t index, char* scratch) noexcept nogil:
    cdef const Shape* s = &r.shape
    cdef int64_t chunk = index % r.chunks, panel = index // r.chunks % s.panels, group = index // r.chunks // s.panels
    cdef int64_t first = chunk * r.rows, rows = min(r.rows, s.ic - first), row = s.panel * s.size, i
    cdef int64_t channel = group * s.oc + panel * s.panel, columns = min(s.panel, s.oc - panel * s.panel)
    cdef const char* sums = panel_at(s, call.sums, 0, group, panel)
    cdef char* tile = scratch + r.tile_at
    cdef bint by_tap = s.taps > rows
    cdef BrdgmmArgs add
    cdef ReorderArgs store
    for i in range(s.slices):
        (<int64_t*>scratch)[2 * i], (<int64_t*>scratch)[2 * i + 1] = i * s.nbytes, 0
    add.b, add.offsets, add.batch = r.one.data(), <int64_t*>scratch, s.slices
    if chunk == 0:
        add.a, add.m, add.output = sums + s.taps * s.ic * row, 1, Output(tile, NULL, 0, 0, 0)
        r.add_by_tap.native.call(&add)
        store.src, store.m, store.n, store.output = tile, 1, columns, Output(call.dbias, NULL, channel, 0, 0)
        r.store_bias.native.call(&store)
    add.m = s.taps if by_tap else rows
    for i in range(rows if by_tap else s.taps):
        add.a = sums + (first + i * (1 if by_tap else s.ic)) * row
        add.output = Output(tile, NULL, i * s.panel * (s.taps if by_tap else 1), 0, 0)
        (&r.add_by_tap.native if by_tap else &r.add_by_channel.native).call(&add)
    if r.measure is not None and not is_finite(r.measure, tile, rows * s.taps * s.panel):
        call.finite = False
    store.src, store.m, store.n = tile, columns, rows * s.taps
    if s.merge > 1:  # the chunk is one group, which owns only some of the columns
        store.m, first = s.oc // s.merge, 0
        store.src, channel = tile + chunk * store.m * s.size, channel + chunk * store.m
    store.output = Output(call.dw, NULL, (channel * (s.ic // s.merge) + first) * s.taps, 0, 0)
    r.store.native.call(&store)


cdef inline bint is_finite(Kernel measure, char* values, int64_t count) noexcept nogil:
    cdef uint32_t magnitude
    cdef TransformArgs args
    args.src, args.n, args.magnitude, args.output = values, count, &magnitude, Output(values, NULL, 0, 0, 0)
    measure.native.call(&args)
    return magnitude < INFINITY_BITS
