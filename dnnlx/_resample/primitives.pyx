"""Runs the passes of a plan over each tile."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset
from libcpp.string cimport string

from .._core.arrays cimport as_array, data_of
from .._core.boxes cimport Run, add_runs, close_runs, open_runs, pieces as count_pieces
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, Memory, allocate, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.native cimport NativeKernel, Output
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant, as_post_ops, key_values
from .tables cimport Axis, Piece, ResampleArgs, Tap, resize_in_chunks

import numpy as np

from .._core import cpu, kernels
from .._core.dtypes import S16, S32
from .._core.epilogue import DRIVER_OPERANDS, Reach
from .._core.kernels import ResampleSpec, Spread
from .._core.program import lower
from .desc import GradientDesc, ResampleDesc
from .plan import Planner
from .problem import long_axes, reduce

cnp.import_array()

cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)


cdef enum:
    D, H, W
    MOST_STAGES = 4
    TASK_CYCLES = 40000  # repay the fence that ends a task
    FEWEST_TASKS = 64


cdef struct Stage:
    const NativeKernel* kernel
    bint changes[3]
    bint picks, flat
    int64_t src_strides[3]  # in bytes
    int64_t dst_strides[3]  # in elements
    int64_t buffer


cdef struct Call:
    void* primitive
    const char* src
    const Binding* binding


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


cdef void tiles_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Call* call = <const Call*>context
    (<Resampler>call.primitive).run_tiles(call, index, scratch)


def cycles_of(variant):
    return variant[1].cycles


cdef class Resampler(Primitive):
    """Both directions: they differ only in their tables."""

    cdef Axis depth, height, width
    cdef Stage stages[MOST_STAGES]
    cdef int stage_count, deep  # the stage that changes the depth, or else 0
    cdef int64_t tiles, batch, sheets, channels, src_plane_bytes, dst_plane, buffer_bytes, groups, period, operand_run
    cdef int64_t dst_itemsize, runs_at
    cdef int64_t dst_byte_strides[3]
    cdef bint fetches_src, fetches_dst, streams
    cdef double nanoseconds
    cdef tuple repeated
    cdef dict long_axes
    cdef object src

    descriptor = ResampleDesc

    def _prepare(self, desc):
        cdef Axis cut
        src, dst, problem = reduce(desc)
        self.src, self.long_axes = src, long_axes(desc)
        self._expect({"dy" if desc.adjoint else "x": desc.src if self.long_axes else src}, desc.epilogue, dst)
        self.algorithm = "empty"
        if not dst.size:
            return
        plans = [(each, Planner(each, cpu.machine()).plan()) for each in problem.variants()]
        problem, plan = min(plans, key=cycles_of)
        self.algorithm = "_".join([
            "".join(["dhw"[axis] for axis in stage.axes]) or "copy" for stage in plan.stages
        ])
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
        for stage in plan.stages:
            self._add_stage(problem, plan, stage)
        self.operand_run = self.channels * (1 if W in stage.axes and not stage.window else self.width.form.tile)
        self.repeated = tuple([
            (DRIVER_OPERANDS + number, slot.dtype.itemsize) for number, slot in enumerate(desc.epilogue.slots)
            if slot.reach == Reach.CHANNEL and 1 < self.period < self.operand_run
        ])

    def _add_stage(self, problem, plan, stage):
        cdef Stage* native = &self.stages[self.stage_count]
        if D in stage.axes:
            self.deep = self.stage_count
        self.stage_count += 1
        outer = H if W in stage.axes else D
        last, row_stride = self.stage_count == len(plan.stages), stage.dst_strides[outer]
        if last and problem.sum_type not in (S32, S16):
            channel = Spread.PER_CALL if problem.period == 1 else Spread.PER_COLUMN
            epilogue = self.desc.epilogue.spec(row_stride, channel=channel)
        else:
            epilogue = kernels.plain_store(problem.sum_type, problem.dst_type if last else problem.sum_type, row_stride)
        if last and problem.finite:
            epilogue = epilogue._replace(program=lower([]))
        epilogue = epilogue._replace(stream=stage.streams)
        taps = [form.taps if axis in stage.axes else 0 for axis, form in enumerate(plan.forms)]
        strides = [stride * stage.src_type.itemsize for stride in stage.src_strides]
        cdef Kernel kernel = kernels.make(ResampleSpec(
            stage.src_type, problem.weighted and bool(stage.axes), taps[outer], taps[outer + 1], strides[outer],
            strides[outer + 1], stage.dst_strides[outer + 1], stage.n, stage.rows, plan.lanes, stage.window,
            stage.parts, stage.carried, *plan.lookahead.paces[self.stage_count - 1], epilogue,
        ))
        native.kernel, native.picks, native.flat, native.buffer = &kernel.native, stage.window, stage.flat, stage.buffer
        for axis in range(3):
            native.changes[axis] = axis in stage.axes
            native.src_strides[axis], native.dst_strides[axis] = strides[axis], stage.dst_strides[axis]

    @cython.final
    cdef int64_t locate(self, int64_t index, Piece* pieces) noexcept nogil:
        """Finds a tile, and returns its plane."""
        pieces[W], index = self.width.piece(index % self.width.tiles), index // self.width.tiles
        pieces[H], index = self.height.piece(index % self.height.tiles), index // self.height.tiles
        pieces[D] = self.depth.piece(index % self.depth.tiles)
        return index // self.depth.tiles

    @cython.final
    cdef Run memory_of(self, const Call* call, int64_t index, Run* runs) noexcept nogil:
        """Lists what is to be prefetched for a tile."""
        cdef Piece p[3]
        cdef int64_t d, h, plane = self.locate(index, p)
        cdef const char* src = call.src + plane * self.src_plane_bytes
        cdef const char* dst = call.binding.dst + plane * self.dst_plane * self.dst_itemsize
        cdef Run* last = open_runs(runs)
        for d in range(self.depth.clusters(&p[D])):
            for h in range(self.height.clusters(&p[H])):
                last = add_runs(
                    last, src, self.depth.cluster(&p[D], d), self.height.cluster(&p[H], h), p[W].read,
                    self.stages[0].src_strides,
                )
        if self.fetches_dst:
            last = add_runs(last, dst, p[D].written, p[H].written, p[W].written, self.dst_byte_strides)
        return close_runs(runs, last)

    @cython.final
    cdef void fetch_ends(self, const Piece* p, const char* start, int64_t sheets) noexcept nogil:
        """The lines that a sheet shares with its neighbours cannot bypass the cache."""
        cdef const int64_t* strides = &self.dst_byte_strides[0]
        cdef int64_t length = (p[H].written.count - 1) * strides[H] + p[W].written.count * strides[W]
        for _ in range(sheets):
            if <size_t>start % 64:
                prefetch(start)
            if <size_t>(start + length) % 64:
                prefetch(start + length)
            start += strides[D]

    @cython.final
    cdef void run_stages(self, int first, int end, const Piece* pieces, int64_t sheets, const char* src, Output result,
                         ResampleArgs* args, char* scratch) noexcept nogil:
        cdef int64_t extents[3]
        cdef const Stage* stage
        cdef int axis, number
        extents = [sheets, pieces[H].read.count, pieces[W].read.count]
        for number in range(end):
            stage = &self.stages[number]
            for axis in range(H, W + 1):
                if stage.changes[axis]:
                    extents[axis] = pieces[axis].written.count
            if number >= first:
                args.output = result if number == end - 1 else Output(scratch + stage.buffer, NULL, 0, 0, 0)
                args.src, src = src, scratch + stage.buffer
                run_stage(stage, pieces, extents, self.channels, args)

    @cython.final
    cdef void run_tile(self, const Call* call, int64_t index, char* scratch) noexcept nogil:
        """A few sheets at a time go through all the stages, so that each finds its source in L1."""
        cdef Piece pieces[3]
        cdef ResampleArgs args
        cdef const Stage* deep = &self.stages[self.deep]
        cdef const Stage* last = &self.stages[self.stage_count - 1]
        if self.fetches_src:
            args.ahead = self.memory_of(call, min(index + 1, self.tiles - 1), <Run*>(scratch + self.runs_at))
        cdef int64_t plane = self.locate(index, pieces), group = plane % self.groups, axis
        cdef int64_t sheets, count, done = 0, ready = 0
        cdef char* tables = self.depth.supply_table(&pieces[D], scratch + self.buffer_bytes)
        self.width.supply_table(&pieces[W], self.height.supply_table(&pieces[H], tables))
        cdef Output early, result = Output(
            call.binding.dst, &call.binding.operands[0], plane * self.dst_plane, group, group * self.operand_run
        )
        cdef const char* src = call.src + plane * self.src_plane_bytes
        for axis in range(3):
            src += pieces[axis].read.first * self.stages[0].src_strides[axis]
            result.offset += pieces[axis].written.first * last.dst_strides[axis]
        cdef char* deep_src = scratch + deep[-1].buffer if self.deep else <char*>src
        while done < pieces[D].written.count:
            sheets = min(self.sheets, pieces[D].written.count - done)
            if self.streams:
                self.fetch_ends(pieces, call.binding.dst + result.offset * self.dst_itemsize, sheets)
            while self.deep and ready < self.depth.needed(&pieces[D], done + sheets):
                early = Output(deep_src, NULL, ready * deep[-1].dst_strides[D], 0, 0)
                count = min(self.sheets, pieces[D].read.count - ready)
                self.run_stages(
                    0, self.deep, pieces, count, src + ready * self.stages[0].src_strides[D], early, &args, scratch
                )
                ready += count
            self.run_stages(self.deep, self.stage_count, pieces, sheets, deep_src, result, &args, scratch)
            if deep.changes[D]:
                pieces[D].table += sheets * (1 + self.depth.form.taps) * sizeof(Tap)
            else:
                deep_src += sheets * deep.src_strides[D]
            result.offset += sheets * last.dst_strides[D]
            done += sheets

    @cython.final
    cdef void run_tiles(self, const Call* call, int64_t task, char* scratch) noexcept nogil:
        cdef ResampleArgs fence
        cdef int64_t index
        for index in range(task * self.batch, min((task + 1) * self.batch, self.tiles)):
            self.run_tile(call, index, scratch)
        if self.streams:
            memset(&fence, 0, sizeof(fence))
            self.stages[self.stage_count - 1].kernel.call(&fence)

    cdef Memory repeat_operand(self, const char* values, int64_t itemsize):
        """A per-channel operand for each element of a run, since a run may hold many pixels."""
        cdef int64_t group, at, period = self.period * itemsize, run = self.operand_run * itemsize
        cdef Memory memory = allocate(self.groups * run)
        for group in range(self.groups):
            for at in range(run // period):
                memcpy(memory.data + group * run + at * period, values + group * period, period)
        return memory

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
            memory = self.repeat_operand(<const char*>binding.operands[number], itemsize)
            binding.operands[number] = memory.data
            arrays.append(memory)
        cdef int64_t tasks = count_pieces(self.tiles, self.batch)
        return parallel_for(tiles_task, &call, tasks, self.scratch_bytes, self.nanoseconds)


cdef class Resample(Resampler):
    """`resample`, planned once for a `ResampleDesc`."""

    def __call__(self, x, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"),), None, post_ops, quant, out)


cdef class ResampleBackward(Resampler):
    """`resample_backward`, planned once for the `ResampleDesc` of the forward call."""

    def __init__(self, desc):
        super().__init__(desc.gradient() if isinstance(desc, ResampleDesc) else desc)

    def __call__(self, dy, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(dy, "dy"),), None, post_ops, quant, out)


cdef int key_call(string& key, object src, tuple options, tuple post_ops, object quant, object out) except -1:
    key_array(key, src)
    key_option(key, options)
    key_values(key, post_ops, quant)
    return key_array(key, None if out is None else as_array(out, "out"))


def resample(
    x, size=None, *, scale=None, mode="linear", align_corners=False, antialias=False, layout=None, post_ops=(),
    quant=None, dtype=None, out=None,
):
    """Resizes the one to three spatial axes of `x` to `size`, or by `scale`.

    `mode` is "nearest", "linear" or "cubic". `antialias` widens the filter of an axis that shrinks, and
    `align_corners` maps the centres of the corner cells onto each other. The axes are (N, C, *spatial), or all
    spatial if `size` has an entry for each, or as `layout` names them.

    >>> import dnnlx
    >>> dnnlx.resample([0.0, 4.0], (4,))
    array([0., 1., 3., 4.])
    """
    cdef string key = b"resample:"
    x, post_ops = as_array(x, "x"), as_post_ops(post_ops)
    key_call(key, x, (size, scale, mode, align_corners, antialias, layout, dtype), post_ops, quant, out)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        primitive = remember(key, Resample(ResampleDesc(
            x, size, scale=scale, mode=mode, align_corners=align_corners, antialias=antialias, layout=layout,
            post_ops=post_ops, quant=quant, dtype=dtype, out=out,
        )))
    return primitive.run((x,), None, post_ops, quant, out)


def resample_backward(
    dy, size, *, mode="linear", align_corners=False, antialias=False, layout=None, post_ops=(), quant=None, dtype=None,
    out=None,
):
    """The gradient of `resample`'s input, whose spatial size is `size`, from the gradient `dy` of its result.

    >>> import dnnlx
    >>> dnnlx.resample_backward([4.0, 4.0, 0.0, 0.0], (2,))
    array([7., 1.])
    """
    cdef string key = b"resample_backward:"
    dy, post_ops = as_array(dy, "dy"), as_post_ops(post_ops)
    key_call(key, dy, (size, mode, align_corners, antialias, layout, dtype), post_ops, quant, out)
    cdef Primitive primitive = cached(key)
    if primitive is None:
        primitive = remember(key, ResampleBackward(GradientDesc(
            dy, size, mode=mode, align_corners=align_corners, antialias=antialias, layout=layout, post_ops=post_ops,
            quant=quant, dtype=dtype, out=out,
        )))
    return primitive.run((dy,), None, post_ops, quant, out)
