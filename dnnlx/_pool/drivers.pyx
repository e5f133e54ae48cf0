"""Pooling's primitives and functions: loops over the tasks of a plan."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.string cimport string

import numpy as np

from .._core.arrays cimport as_array, data_of
from .._core.boxes cimport may_stream
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.native cimport NativeKernel, Output, ReorderArgs, plain_output
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant, as_post_ops, key_values
from .lines cimport ROUTES, SHARES, Box, Geometry, Grid, PoolArgs, PoolLine, Sweep, Task, list_lines, task_at
from .separable.tasks cimport Separable

from .._core import cpu, kernels
from . import sliding
from .descriptor import PoolDesc
from .plan import best_plan
from .separable.plan import faster_than

cnp.import_array()


cdef struct Transposition:
    const NativeKernel* kernel
    int64_t cells, itemsize, buffer


cdef struct Job:
    const Geometry* geometry
    const Sweep* sweep
    const NativeKernel** kernels
    const Transposition* transpositions
    int count
    char* tensors[3]  # `count` sources, and then the result
    const char* fill
    const void** operands


cdef struct Offsets:
    int64_t src, dy, dst  # the first two in bytes


cdef struct Listed:
    # Starts scratch memory. A thread's next task often has the same lines, in other slices or for other windows.
    int64_t key
    const PoolLine* end
    Box windows


cdef inline int64_t offset_of(const Grid& grid, int64_t slice, int64_t channel, const int64_t* shift) noexcept nogil:
    cdef int64_t offset = slice * grid.strides[3] + channel * grid.channel_stride
    return offset + shift[0] * grid.strides[0] + shift[1] * grid.strides[1] + shift[2] * grid.strides[2]


cdef Offsets offsets_of(const Job* job, int64_t slice, int64_t channel, const Box& to, const Box& base) noexcept nogil:
    """Of a slice and a channel, moved from one box of windows to another."""
    cdef const Sweep* sweep = job.sweep
    cdef int64_t windows[3]
    cdef int64_t cells[3]
    cdef int a
    for a in range(3):
        windows[a] = to.low[a] - base.low[a]
        cells[a] = windows[a] * job.geometry.axes[a].stride
    return Offsets(
        offset_of(sweep.src, slice, channel, &windows[0] if sweep.kind == SHARES else &cells[0]) * sweep.src.itemsize,
        offset_of(sweep.dy, slice, channel, windows) * sweep.dy.itemsize,
        offset_of(sweep.dst, slice, channel, &cells[0] if sweep.kind >= ROUTES else &windows[0]),
    )


cdef void run_sweep(const Job* job, const Task& task, char* scratch, PoolArgs* args) noexcept nogil:
    """Each slice needs a call of its own if the epilogue tells channels apart."""
    cdef const Geometry* g = job.geometry
    cdef Listed* listed = <Listed*>scratch
    cdef int64_t step = 1 if g.per_channel else task.slices, first = task.slice, channel
    cdef Offsets at
    if listed.key != task.key:
        listed.key, listed.end, listed.windows = task.key, list_lines(g, job.sweep, task, scratch), task.windows
    args.lines, args.end, args.state = <PoolLine*>(scratch + job.sweep.lines), listed.end, scratch + job.sweep.state
    while first < task.slice + task.slices and args.lines < args.end:
        channel = first % g.slices_per_image * g.pitch + task.channel
        at = offsets_of(job, first, task.channel, task.windows, listed.windows)
        args.src, args.dy = job.tensors[0] + at.src, job.tensors[job.count - 1] + at.dy
        args.fill, args.slices = job.fill + channel * g.real_size, step
        args.output = Output(job.tensors[job.count], job.operands, at.dst, channel, channel)
        job.kernels[task.kernel].call(args)
        first += step


cdef inline char* planes_at(const Job* job, int number, int64_t slice) noexcept nogil:
    cdef const Transposition* t = &job.transpositions[number]
    cdef int64_t within = slice % job.geometry.image_blocks if job.geometry.image_blocks else 0
    return job.tensors[number] + ((slice - within) * t.cells + within) * job.geometry.block * t.itemsize


cdef void transpose(const Job* job, int number, int64_t slice, char* scratch) noexcept nogil:
    """Moves a slice of one tensor into its buffer, or of the result out of it."""
    cdef const Geometry* g = job.geometry
    cdef const Transposition* t = &job.transpositions[number]
    cdef int64_t count = min(g.block, g.planes - slice * g.block)
    cdef char* planes = planes_at(job, number, slice)
    cdef ReorderArgs args = ReorderArgs(scratch + t.buffer, count, t.cells, plain_output(planes, 0))
    if number < job.count:
        args = ReorderArgs(planes, t.cells, count, plain_output(scratch + t.buffer, 0))
        if count < g.block:  # stale lanes might hold denormals, which are slow
            memset(scratch + t.buffer, 0, g.block * t.cells * t.itemsize)
    elif g.image_blocks:
        args.m, args.n = t.cells, count
    t.kernel.call(&args)


cdef void run_transposed(const Job* job, Task task, char* scratch, PoolArgs* args) noexcept nogil:
    cdef Job buffered = job[0]
    cdef int64_t slice, first = task.slice, end = first + task.slices
    cdef int number
    task.slice, task.slices = 0, 1
    for number in range(job.count + 1):
        buffered.tensors[number] = scratch + job.transpositions[number].buffer
    for slice in range(first, end):
        for number in range(job.count):
            transpose(job, number, slice, scratch)
            args.ahead[number] = planes_at(job, number, slice + 1) - buffered.tensors[number]
        run_sweep(&buffered, task, scratch, args)
        transpose(job, job.count, slice, scratch)


cdef void run_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Geometry* g = job.geometry
    cdef Task task = task_at(g, index, job.sweep.kind >= ROUTES)
    cdef PoolArgs args
    args.ahead[0] = args.ahead[1] = g.ahead
    args.streams = may_stream(job.tensors[job.count], job.tensors[0], g.pixel_period)
    if g.block:
        run_transposed(job, task, scratch, &args)
    else:
        run_sweep(job, task, scratch, &args)


cdef class PoolPrimitive(Primitive):
    cdef Geometry geometry
    cdef Sweep sweep
    cdef const NativeKernel* kernels[8]
    cdef Transposition transpositions[3]
    cdef int count
    cdef double nanoseconds
    cdef Separable separable  # if not None, it has the first try
    cdef object fill_dtype, sliding_desc

    descriptor = PoolDesc

    def _adopt(self, desc):
        plan = best_plan(desc, cpu.machine())
        self._expect(plan.inputs, desc.epilogue, plan.dst)
        self.algorithm, self.scratch_bytes, self.nanoseconds = plan.algorithm, plan.scratch_bytes, plan.nanoseconds
        self.geometry, self.sweep, self.fill_dtype = plan.geometry, plan.sweep.fields(), plan.fill
        self.count = 1 + (plan.kernels[0].kind == ROUTES)
        self.sliding_desc = desc if plan.algorithm == "sliding" else None
        for number, spec in enumerate(plan.kernels):
            kernel = kernels.make(spec)
            self.kernels[<int>number] = &(<Kernel>kernel).native
        for number, (spec, cells, buffer) in enumerate(plan.transpositions):
            kernel = kernels.make(spec)
            self.transpositions[<int>number] = Transposition(
                &(<Kernel>kernel).native, cells, spec.src_type.itemsize, buffer
            )
        if better := faster_than(plan, desc, cpu.machine()):
            self.separable, self.algorithm = Separable(better, cpu.machine()), "separable"
            self.scratch_bytes = max(self.scratch_bytes, self.separable.scratch_bytes)

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Job job
        cdef int number, inputs = len(self.inputs)
        job.geometry, job.sweep = &self.geometry, &self.sweep
        job.kernels, job.transpositions = self.kernels, self.transpositions
        job.count, job.fill, job.operands = self.count, <char*>NULL, &binding.operands[0]
        job.tensors[self.count] = binding.dst
        for number in range(self.count):
            job.tensors[number] = data_of(arrays[inputs - self.count + number])
        if self.separable is not None and self.separable.run(data_of(arrays[0]), data_of(arrays[inputs - 1]), binding):
            return 0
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
            job.tensors[0] = data_of(sums)
        elif self.fill_dtype is not None:
            channels = self.geometry.slices_per_image * self.geometry.pitch
            fill = np.full(channels, np.ravel(quant.src_zero_point), self.fill_dtype)
            job.fill = data_of(fill)
        return parallel_for(run_task, &job, self.geometry.tasks, self.scratch_bytes, self.nanoseconds)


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
