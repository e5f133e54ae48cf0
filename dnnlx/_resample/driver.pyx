"""Runs the passes of a plan over each tile."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from .._core.arrays cimport data_of
from .._core.boxes cimport add_runs, close_runs, open_runs, pieces as count_pieces, prefetch
from .._core.dnnlx_jit cimport Kernel, Memory, allocate, parallel_for
from .._core.native cimport Output, Run, plain_output
from .._core.values cimport Quant
from .tables cimport Piece, ResampleArgs, Tap, resize_in_chunks

import numpy as np

from .._core import cpu, kernels
from .._core.epilogue import DRIVER_OPERANDS, Reach
from .desc import ResampleDesc
from .plan import best_plan
from .problem import long_axes, reduce
from .specs import kernel_spec

cnp.import_array()


cdef enum:
    D, H, W
    TASK_CYCLES = 40000  # repay the fence that ends a task
    FEWEST_TASKS = 64


cdef void run_stage(const Stage* stage, const Piece* pieces, const int64_t* extents, int64_t channels,
                    ResampleArgs* args) noexcept nogil:
    """Writes a block of `extents`. The kernel takes two axes; across the width, the depth is left to this loop."""
    cdef int64_t sheet, sheets = extents[D]
    cdef const char* src = args.src
    cdef int outer = H if stage.changes[W] else D
    args.row_table, args.rows = pieces[outer].table, extents[outer]
    args.pixel_table, args.pixels = pieces[outer + 1].table, extents[outer + 1]
    args.n = channels if stage.changes[W] and not stage.picks else extents[W] * channels
    if stage.flat:
        args.pixels, args.n = 1, args.pixels * args.n
        if not stage.changes[D] and stage.src_strides[D] == extents[H] * stage.src_strides[H] and (
            stage.dst_strides[D] == args.n
        ):
            args.rows, args.n = 1, args.rows * args.n
    if outer == D:
        sheets = 1
    elif not stage.changes[H] and (
        stage.src_strides[D] == args.rows * stage.src_strides[H]
        and stage.dst_strides[D] == args.rows * stage.dst_strides[H]
    ):
        sheets, args.rows = 1, sheets * args.rows
    for sheet in range(sheets):
        if outer == H and stage.changes[D]:  # only when copying, so each sheet has one tap
            args.src = src + (<const Tap*>pieces[D].table)[2 * sheet + 1].offset
        else:
            args.src = src + sheet * stage.src_strides[D]
        stage.kernel.call(args)
        args.output.offset += stage.dst_strides[D]


cdef int64_t locate(Resampler r, int64_t index, Piece* pieces) noexcept nogil:
    """Finds a tile, and returns its plane."""
    pieces[W], index = r.width.piece(index % r.width.tiles), index // r.width.tiles
    pieces[H], index = r.height.piece(index % r.height.tiles), index // r.height.tiles
    pieces[D] = r.depth.piece(index % r.depth.tiles)
    return index // r.depth.tiles


cdef Run memory_of(Resampler r, const Call* call, int64_t index, Run* runs) noexcept nogil:
    """Lists what is to be prefetched for a tile."""
    cdef Piece p[3]
    cdef int64_t d, h, plane = locate(r, index, p)
    cdef const char* src = call.src + plane * r.src_plane_bytes
    cdef const char* dst = call.binding.dst + plane * r.dst_plane * r.dst_itemsize
    cdef Run* last = open_runs(runs)
    for d in range(r.depth.clusters(&p[D])):
        for h in range(r.height.clusters(&p[H])):
            last = add_runs(
                last, src, r.depth.cluster(&p[D], d), r.height.cluster(&p[H], h), p[W].read, r.stages[0].src_strides
            )
    if r.fetches_dst:
        last = add_runs(last, dst, p[D].written, p[H].written, p[W].written, r.dst_byte_strides)
    return close_runs(runs, last)


cdef void fetch_ends(Resampler r, const Piece* p, const char* start, int64_t sheets) noexcept nogil:
    """The lines that a sheet shares with its neighbours cannot bypass the cache."""
    cdef const int64_t* strides = &r.dst_byte_strides[0]
    cdef int64_t length = (p[H].written.count - 1) * strides[H] + p[W].written.count * strides[W]
    for _ in range(sheets):
        if <size_t>start % 64:
            prefetch(start)
        if <size_t>(start + length) % 64:
            prefetch(start + length)
        start += strides[D]


cdef void run_stages(
    Resampler r, int first, int end, const Piece* pieces, int64_t sheets, const char* src, Output result,
    ResampleArgs* args, char* scratch,
) noexcept nogil:
    cdef int64_t extents[3]
    cdef const Stage* stage
    cdef int axis, number
    extents = [sheets, pieces[H].read.count, pieces[W].read.count]
    for number in range(end):
        stage = &r.stages[number]
        for axis in range(H, W + 1):
            if stage.changes[axis]:
                extents[axis] = pieces[axis].written.count
        if number >= first:
            args.output = result if number == end - 1 else plain_output(scratch + stage.buffer, 0)
            args.src, src = src, scratch + stage.buffer
            run_stage(stage, pieces, extents, r.channels, args)


cdef void run_tile(Resampler r, const Call* call, int64_t index, char* scratch) noexcept nogil:
    """A few sheets at a time go through all the stages, so that each finds its source in L1."""
    cdef Piece pieces[3]
    cdef ResampleArgs args
    cdef const Stage* deep = &r.stages[r.deep]
    cdef const Stage* last = &r.stages[r.stage_count - 1]
    if r.fetches_src:
        args.ahead = memory_of(r, call, min(index + 1, r.tiles - 1), <Run*>(scratch + r.runs_at))
    cdef int64_t plane = locate(r, index, pieces), group = plane % r.groups, axis
    cdef int64_t sheets, count, done = 0, ready = 0
    cdef char* tables = r.depth.supply_table(&pieces[D], scratch + r.buffer_bytes)
    r.width.supply_table(&pieces[W], r.height.supply_table(&pieces[H], tables))
    cdef Output early, result = Output(
        call.binding.dst, &call.binding.operands[0], plane * r.dst_plane, group, group * r.operand_run
    )
    cdef const char* src = call.src + plane * r.src_plane_bytes
    for axis in range(3):
        src += pieces[axis].read.first * r.stages[0].src_strides[axis]
        result.offset += pieces[axis].written.first * last.dst_strides[axis]
    cdef char* deep_src = scratch + deep[-1].buffer if r.deep else <char*>src
    while done < pieces[D].written.count:
        sheets = min(r.sheets, pieces[D].written.count - done)
        if r.streams:
            fetch_ends(r, pieces, call.binding.dst + result.offset * r.dst_itemsize, sheets)
        while r.deep and ready < r.depth.needed(&pieces[D], done + sheets):
            early = plain_output(deep_src, ready * deep[-1].dst_strides[D])
            count = min(r.sheets, pieces[D].read.count - ready)
            run_stages(r, 0, r.deep, pieces, count, src + ready * r.stages[0].src_strides[D], early, &args, scratch)
            ready += count
        run_stages(r, r.deep, r.stage_count, pieces, sheets, deep_src, result, &args, scratch)
        if deep.changes[D]:
            pieces[D].table += sheets * (1 + r.depth.form.taps) * sizeof(Tap)
        else:
            deep_src += sheets * deep.src_strides[D]
        result.offset += sheets * last.dst_strides[D]
        done += sheets


cdef void run_tiles(Resampler r, const Call* call, int64_t task, char* scratch) noexcept nogil:
    cdef ResampleArgs fence
    cdef int64_t index
    for index in range(task * r.batch, min((task + 1) * r.batch, r.tiles)):
        run_tile(r, call, index, scratch)
    if r.streams:
        memset(&fence, 0, sizeof(fence))
        r.stages[r.stage_count - 1].kernel.call(&fence)


cdef void tiles_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Call* call = <const Call*>context
    run_tiles(<Resampler>call.primitive, call, index, scratch)


cdef Memory repeat_operand(Resampler r, const char* values, int64_t itemsize):
    """A per-channel operand for each element of a run, since a run may hold many pixels."""
    cdef int64_t group, at, period = r.period * itemsize, run = r.operand_run * itemsize
    cdef Memory memory = allocate(r.groups * run)
    for group in range(r.groups):
        for at in range(run // period):
            memcpy(memory.data + group * run + at * period, values + group * period, period)
    return memory


cdef class Resampler(Primitive):
    """Both directions: they differ only in their tables."""

    descriptor = ResampleDesc

    def _prepare(self, desc):
        cdef Axis cut
        src, dst, problem = reduce(desc)
        self.src, self.long_axes = src, long_axes(desc)
        self._expect({"dy" if desc.adjoint else "x": desc.src if self.long_axes else src}, desc.epilogue, dst)
        self.algorithm = "empty"
        if not dst.size:
            return
        problem, plan = best_plan(problem, cpu.machine())
        self.algorithm = plan.algorithm
        self.depth, self.height, self.width = [Axis(band, form) for band, form in zip(problem.bands, plan.forms)]
        self.tiles = problem.planes * self.depth.tiles * self.height.tiles * self.width.tiles
        self.batch = max(min(int(TASK_CYCLES * self.tiles / plan.cycles), self.tiles // FEWEST_TASKS), 1)
        self.sheets, self.streams = plan.sheets, plan.stages[-1].streams
        self.src_plane_bytes = src.nbytes // problem.planes
        self.dst_plane = dst.nbytes // problem.planes // problem.dst_type.itemsize
        self.channels, self.groups, self.period = problem.channels, problem.groups, problem.period
        self.nanoseconds = cpu.machine().nanoseconds(plan.cycles)
        self.scratch_bytes = self.buffer_bytes = plan.buffer_bytes
        for cut in (self.depth, self.height, self.width):
            self.scratch_bytes += cut.scratch_bytes
            self.table_bytes += cut.tables.size() + 8 * cut.starts.size()
        self.fetches_src, self.fetches_dst, self.runs_at = plan.lookahead.src, plan.lookahead.dst, self.scratch_bytes
        self.scratch_bytes += (plan.lookahead.runs + 2) * sizeof(Run)
        self.dst_itemsize = problem.dst_type.itemsize
        for axis in range(3):
            self.dst_byte_strides[axis] = plan.stages[-1].dst_strides[axis] * self.dst_itemsize
        for number, stage in enumerate(plan.stages):
            self._add_stage(stage, kernels.make(kernel_spec(problem, plan, number, desc.epilogue)))
        self.operand_run = self.channels * (1 if W in stage.axes and not stage.window else self.width.form.tile)
        self.repeated = tuple([
            (DRIVER_OPERANDS + number, slot.dtype.itemsize) for number, slot in enumerate(desc.epilogue.slots)
            if slot.reach == Reach.CHANNEL and 1 < self.period < self.operand_run
        ])

    def _add_stage(self, stage, Kernel kernel):
        cdef Stage* native = &self.stages[self.stage_count]
        if D in stage.axes:
            self.deep = self.stage_count
        self.stage_count += 1
        native.kernel, native.picks, native.flat, native.buffer = &kernel.native, stage.window, stage.flat, stage.buffer
        for axis in range(3):
            native.changes[axis] = axis in stage.axes
            native.src_strides[axis] = stage.src_strides[axis] * stage.src_type.itemsize
            native.dst_strides[axis] = stage.dst_strides[axis]

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        for axis, band in self.long_axes.items():
            with np.errstate(all="ignore"):
                arrays[0] = resize_in_chunks(arrays[0], axis, band._asdict())
        if self.long_axes:
            arrays[0] = self.src.conform(arrays[0], "x")
        cdef Call call = Call(<void*>self, data_of(arrays[0]), binding)
        cdef Memory memory
        cdef int number
        for number, itemsize in self.repeated:
            memory = repeat_operand(self, <const char*>binding.operands[number], itemsize)
            binding.operands[number] = memory.data
            arrays.append(memory)
        cdef int64_t tasks = count_pieces(self.tiles, self.batch)
        return parallel_for(tiles_task, &call, tasks, self.scratch_bytes, self.nanoseconds)
