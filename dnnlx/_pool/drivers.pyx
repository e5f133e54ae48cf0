"""Pooling's primitives and functions: loops over the tasks of a plan."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.string cimport string

import numpy as np

from .._core.arrays cimport as_array, data_of
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.native cimport PLACES, ROUTES, SHARES, NativeKernel, Output, PoolArgs, PoolLine
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant, as_post_ops, key_values

from .._core import cpu, kernels
from . import sliding
from .descriptor import PoolDesc
from .plan import Planner

cnp.import_array()


cdef struct Axis:
    int64_t cells, outputs, window, stride, before, after, tile, tiles, halo, windows, span


cdef struct Grid:
    int64_t itemsize, channel_stride
    int64_t strides[4]


cdef struct Geometry:
    Axis axes[3]
    int64_t slices, slices_per_image, task_slices, pitch, group, real_size
    int64_t places  # this, `lines` and `weights` are offsets in scratch memory
    bint count_padding, per_channel


cdef struct Sweep:
    int kind
    bint rows
    Grid src, dst
    int64_t lines, weights
    const NativeKernel* kernels[8]


cdef struct Job:
    const Geometry* geometry
    const Sweep* sweeps
    int count
    const char* sources[2]
    const char* fill
    Binding* binding


cdef struct Box:
    int64_t low[3]
    int64_t high[3]


cdef struct Task:
    int64_t slice, slices, channel, channels, kernel, key
    Box windows, own
    int64_t origin[3]  # the first cell of the windows


cdef struct Listed:
    # Starts scratch memory. A thread's next task often has the same lines, in other slices.
    int64_t key
    const PoolLine* ends[2]


cdef struct Taps:
    # Those of one result along one axis.
    int64_t first, count


cdef inline int64_t start_of(const Axis& axis, int64_t window) noexcept nogil:
    return window * axis.stride - axis.before


cdef inline Taps cells_of(const Axis& axis, int64_t window) noexcept nogil:
    cdef int64_t start = start_of(axis, window)
    return Taps(max(start, 0), min(start + axis.window, axis.cells) - max(start, 0))


cdef inline Taps windows_of(const Axis& axis, int64_t cell) noexcept nogil:
    cdef int64_t end = min((cell + axis.before) // axis.stride + 1, axis.outputs)
    cdef int64_t first = min(max(cell + axis.before - axis.window + axis.stride, 0) // axis.stride, end)
    return Taps(first, end - first)


cdef inline double divisor_of(const Geometry* g, int a, int64_t window) noexcept nogil:
    cdef const Axis* axis = &g.axes[a]
    if g.count_padding:
        return min(axis.window, axis.cells + axis.after - start_of(axis[0], window))
    return cells_of(axis[0], window).count


cdef inline int64_t pieces(int64_t total, int64_t piece) noexcept nogil:
    return (total + piece - 1) // piece


cdef Task task_at(const Geometry* g, int64_t index, bint backward) noexcept nogil:
    """Backward, a tile owns the cells from the start of its first window to the start of the next tile's."""
    cdef Task task
    cdef const Axis* axis
    cdef int64_t groups = pieces(g.pitch, g.group), tiles = g.axes[2].tiles, number = index % tiles, low, high
    cdef int a
    task.key = 0
    for a in range(2, -1, -1):
        axis = &g.axes[a]
        low = index % axis.tiles * axis.tile
        high = min(low + axis.tile, axis.outputs)
        task.key, index = task.key * axis.tiles + index % axis.tiles, index // axis.tiles
        task.own.low[a] = max(start_of(axis[0], low), 0)
        task.own.high[a] = axis.cells if high == axis.outputs else start_of(axis[0], high)
        task.windows.low[a], task.windows.high[a] = max(low - axis.halo * backward, 0), high
        task.origin[a] = cells_of(axis[0], task.windows.low[a]).first
    task.slice, task.channel = index // groups * g.task_slices, index % groups * g.group
    task.slices, task.channels = min(g.task_slices, g.slices - task.slice), min(g.group, g.pitch - task.channel)
    task.kernel = 4 * (task.channels < g.group) + (number and max(number + 4 - tiles, 1))
    task.key = 2 * task.key + 1 + (task.channels < g.group)
    return task


cdef inline double* weight_at(
    const Geometry* g, const Sweep* sweep, const Box& windows, char* scratch, int64_t d, int64_t h, int64_t w
) noexcept nogil:
    """A task has a weight for each window, or for each row of them if the kernel divides along the row."""
    cdef int64_t row = (d - windows.low[0]) * g.axes[1].windows + h - windows.low[1]
    return <double*>(scratch + sweep.weights) + (row if sweep.rows else row * g.axes[2].windows + w - windows.low[2])


cdef void list_weights(const Geometry* g, const Sweep* sweep, const Box& windows, char* scratch) noexcept nogil:
    cdef int64_t d, h, w
    cdef double divisor
    for d in range(windows.low[0], windows.high[0]):
        for h in range(windows.low[1], windows.high[1]):
            for w in range(windows.low[2], windows.low[2] + 1 if sweep.rows else windows.high[2]):
                divisor = divisor_of(g, 0, d) * divisor_of(g, 1, h) * (1 if sweep.rows else divisor_of(g, 2, w))
                weight_at(g, sweep, windows, scratch, d, h, w)[0] = 1 / divisor


cdef inline void extend(
    PoolLine* line, const Geometry* g, const Sweep* sweep, const Task& task, int a, int64_t result, Taps* taps
) noexcept nogil:
    """Adds a result's position along one axis to the line. That along a row only says where the row starts."""
    cdef const Axis* axis = &g.axes[a]
    cdef bint backward = sweep.kind >= ROUTES
    cdef int64_t cell = task.origin[a], window = task.windows.low[a]
    if a == 2 and sweep.rows:
        taps[0] = Taps(window if backward else cell, 1)
    elif backward:
        taps[0] = windows_of(axis[0], result)
        cell, window = result, taps.first
    else:
        taps[0] = cells_of(axis[0], result)
        cell, window = taps.first, result
        line.divisor *= divisor_of(g, a, result)
    line.src += taps.first * sweep.src.strides[a]
    line.dst += result * sweep.dst.strides[a]
    line.places = line.places * axis.windows + (window - task.windows.low[a]) * task.channels
    line.place = line.place * axis.span + cell - task.origin[a]
    line.cells *= taps.count
    line.taps[a] = taps.count


cdef PoolLine* list_lines(const Geometry* g, const Sweep* sweep, const Task& task, char* scratch) noexcept nogil:
    """Returns their end."""
    cdef PoolLine* line = <PoolLine*>(scratch + sweep.lines)
    cdef Box results = task.own if sweep.kind >= ROUTES else task.windows
    cdef PoolLine plane, row
    cdef Taps taps[3]
    cdef int64_t d, h, w
    if sweep.kind == SHARES:
        list_weights(g, sweep, task.windows, scratch)
    if sweep.rows:
        results.high[2] = min(results.high[2], results.low[2] + 1)
    for d in range(results.low[0], results.high[0]):
        memset(&plane, 0, sizeof(plane))
        plane.divisor = plane.cells = 1
        extend(&plane, g, sweep, task, 0, d, &taps[0])
        for h in range(results.low[1], results.high[1]):
            row = plane
            extend(&row, g, sweep, task, 1, h, &taps[1])
            for w in range(results.low[2], results.high[2]):
                line[0] = row
                extend(line, g, sweep, task, 2, w, &taps[2])
                if not line.cells:
                    line.taps[0] = 0
                if sweep.kind == PLACES:
                    line.dst = line.places
                elif sweep.kind == SHARES:
                    line.weights = weight_at(
                        g, sweep, task.windows, scratch, taps[0].first, taps[1].first, taps[2].first
                    )
                line += 1
    return line


cdef void run_sweep(const Job* job, int number, const Task& task, char* scratch) noexcept nogil:
    """Each slice needs a call of its own if the epilogue tells channels apart."""
    cdef const Geometry* g = job.geometry
    cdef const Sweep* sweep = &job.sweeps[number]
    cdef int64_t box = g.axes[0].windows * g.axes[1].windows * g.axes[2].windows * task.channels
    cdef int64_t done = 0, step = 1 if g.per_channel else task.slices, first, channel
    cdef PoolArgs args
    args.lines, args.end = <PoolLine*>(scratch + sweep.lines), (<Listed*>scratch).ends[number]
    while done < task.slices and args.lines < args.end:
        first = task.slice + done
        channel = first % g.slices_per_image * g.pitch + task.channel
        args.src = job.sources[number] + sweep.src.itemsize * (
            first * sweep.src.strides[3] + task.channel * sweep.src.channel_stride
        )
        args.places = scratch + g.places + done * box * g.real_size
        args.fill, args.slices = job.fill + channel * g.real_size, step
        args.output = Output(
            job.binding.dst, &job.binding.operands[0], first * sweep.dst.strides[3] + task.channel, channel, channel
        )
        if sweep.kind == PLACES:
            args.output.dst, args.output.offset = scratch + g.places, done * box
        sweep.kernels[task.kernel].call(&args)
        done += step


cdef void run_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef Task task = task_at(job.geometry, index, job.sweeps[job.count - 1].kind >= ROUTES)
    cdef int number
    cdef Listed* listed = <Listed*>scratch
    for number in range(job.count):
        if listed.key != task.key:
            listed.ends[number] = list_lines(job.geometry, &job.sweeps[number], task, scratch)
        run_sweep(job, number, task, scratch)
    listed.key = task.key


cdef class PoolPrimitive(Primitive):
    cdef Geometry geometry
    cdef Sweep sweeps[2]
    cdef int count
    cdef int64_t tasks
    cdef double nanoseconds
    cdef object fill_dtype, sliding_desc

    descriptor = PoolDesc

    def _adopt(self, desc):
        cdef Geometry* g = &self.geometry
        cdef Sweep* target
        plan = Planner(desc, cpu.machine()).plan()
        self._expect(plan.inputs, desc.epilogue, plan.dst)
        self.algorithm, self.scratch_bytes, self.nanoseconds = plan.algorithm, plan.scratch_bytes, plan.nanoseconds
        self.geometry, self.fill_dtype, self.count = plan.geometry, plan.fill, len(plan.sweeps)
        self.sliding_desc = desc if plan.algorithm == "sliding" else None
        for number, sweep in enumerate(plan.sweeps):
            target = &self.sweeps[<int>number]
            target.kind, target.rows, target.lines, target.weights = sweep.kind, sweep.rows, sweep.lines, sweep.weights
            target.src, target.dst = sweep.src._asdict(), sweep.dst._asdict()
            for index, spec in enumerate(sweep.kernels):
                kernel = kernels.make(spec)
                target.kernels[<int>index] = &(<Kernel>kernel).native
        self.tasks = pieces(g.slices, g.task_slices) * pieces(g.pitch, g.group)
        self.tasks *= g.axes[0].tiles * g.axes[1].tiles * g.axes[2].tiles

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Job job
        cdef int number, inputs = len(self.inputs)
        job.geometry, job.sweeps, job.count, job.binding = &self.geometry, self.sweeps, self.count, binding
        job.fill = NULL
        for number in range(self.count):
            job.sources[number] = data_of(arrays[inputs - self.count + number])
        if self.sliding_desc is not None:
            epilogue = self.sliding_desc.epilogue
            plain = not epilogue.steps and not epilogue.slots
            keeps_out = epilogue.needs_out or any([np.may_share_memory(dst, array) for array in arrays[inputs:]])
            in_place = plain or (self.dst.dtype == epilogue.sums and not keeps_out)
            sums = dst if in_place else self.dst.stored_as(epilogue.sums).empty()
            zero_point = None if quant is None else quant.src_zero_point
            sliding.pool(self.sliding_desc, arrays[:inputs], 0 if zero_point is None else np.ravel(zero_point), sums)
            if plain:
                return 0
            job.sources[0] = data_of(sums)
        elif self.fill_dtype is not None:
            channels = self.geometry.slices_per_image * self.geometry.pitch
            fill = np.full(channels, np.ravel(quant.src_zero_point), self.fill_dtype)
            job.fill = data_of(fill)
        return parallel_for(run_task, &job, self.tasks, self.scratch_bytes, self.nanoseconds)


@cython.final
cdef class Pool(PoolPrimitive):
    """`pool` for the problem of a `PoolDesc`."""

    def _prepare(self, desc):
        if desc.dy is not None:
            raise ValueError("a PoolDesc with dy describes the gradient; build PoolBackward from it, or leave dy out")
        self._adopt(desc)

    def __call__(self, x, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"),), None, post_ops, quant, out)


@cython.final
cdef class PoolBackward(PoolPrimitive):
    """`pool_backward` for the problem of a `PoolDesc`."""

    def _prepare(self, desc):
        self._adopt(desc.backward())

    def __call__(self, x, dy, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"), as_array(dy, "dy")), None, post_ops, quant, out)


cdef object through_cache(
    tuple inputs, size, mode, stride, padding, ceil_mode, count_include_pad, layout, post_ops, quant, dtype, out
):
    cdef string key = b"pool"
    cdef Primitive primitive
    target = None if out is None else as_array(out, "out")
    post_ops = as_post_ops(post_ops)
    for array in inputs:
        key_array(key, array)
    for option in (size, mode, stride, padding, ceil_mode, count_include_pad, layout, dtype):
        key_option(key, option)
    key_array(key, target)
    key_values(key, post_ops, quant)
    primitive = cached(key)
    if primitive is None:
        dy = inputs[1] if len(inputs) > 1 else None
        desc = PoolDesc(
            inputs[0], size, mode=mode, stride=stride, padding=padding, ceil_mode=ceil_mode,
            count_include_pad=count_include_pad, layout=layout, post_ops=post_ops, quant=quant, dtype=dtype,
            out=target, dy=dy,
        )
        primitive = remember(key, Pool(desc) if dy is None else PoolBackward(desc))
    return primitive.run(inputs, None, post_ops, quant, out)


def pool(
    x, size, *, mode="max", stride=None, padding=0, ceil_mode=False, count_include_pad=False, layout=None,
    post_ops=(), quant=None, dtype=None, out=None,
):
    """The maximum (`mode="max"`) or average (`"avg"`) of each window of `size` cells. `stride` defaults to `size`.

    >>> pool(np.arange(8, dtype=np.float32), 2, layout="w")
    array([1., 3., 5., 7.], dtype=float32)
    """
    return through_cache(
        (as_array(x, "x"),), size, mode, stride, padding, ceil_mode, count_include_pad, layout, post_ops, quant,
        dtype, out,
    )


def pool_backward(
    x, dy, size, *, mode="max", stride=None, padding=0, ceil_mode=False, count_include_pad=False, layout=None,
    post_ops=(), quant=None, dtype=None, out=None,
):
    """The gradient of `pool` with respect to `x`. A maximum's goes to the first cell that holds it.

    >>> pool_backward(np.float32([1, 2, 3, 3]), np.float32([10, 20]), 2, layout="w")
    array([ 0., 10., 20.,  0.], dtype=float32)
    """
    return through_cache(
        (as_array(x, "x"), as_array(dy, "dy")), size, mode, stride, padding, ceil_mode, count_include_pad, layout,
        post_ops, quant, dtype, out,
    )
