"""Pooling's primitives and functions: loops over the tasks of a plan."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.string cimport string
from libcpp.vector cimport vector

import numpy as np

from .._core.arrays cimport as_array, data_of, key_array, key_option
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.native cimport NativeKernel, Output, PoolArgs, ReorderArgs, Task
from .._core.primitive cimport Binding, Primitive, cached, remember
from .._core.values cimport Quant, as_post_ops, key_values

from .._core import cpu, kernels
from .descriptor import PoolDesc
from .plan import BackwardPlanner, ForwardPlanner

cnp.import_array()


cdef struct Axis:
    int64_t cells, outputs, window, stride, before, after, tile, tiles, halo


cdef struct Grid:
    int64_t itemsize, image_stride, group_stride, start
    int64_t strides[3]


cdef struct Geometry:
    Axis axes[3]
    int64_t images, channels, group, packing
    bint count_padding, transposed, adds
    Grid x, y, dx, x_box, y_box, dx_box


cdef struct Job:
    Geometry* geometry
    const NativeKernel** kernels
    const NativeKernel* copy_x
    const NativeKernel* copy_y
    const NativeKernel* copy_dx
    char* x
    char* dy
    char* fill
    Binding* binding


cdef struct Box:
    int64_t low[3]
    int64_t high[3]


cdef struct Tile:
    int64_t image, group, first_channel, channels, number_in_row
    Box windows


cdef struct View:
    # The pixel (d, h, w) of a tile's channels is element `origin + d * strides[0] + ...` of `data`.
    char* data
    const Grid* grid
    int64_t origin


cdef struct Run:
    # Neighbouring windows that are clipped alike.
    int64_t count, first_cell, taps, divisor


cdef inline int64_t index_of(const View& view, int64_t d, int64_t h, int64_t w) noexcept nogil:
    return view.origin + d * view.grid.strides[0] + h * view.grid.strides[1] + w * view.grid.strides[2]


cdef inline char* address(const View& view, int64_t d, int64_t h, int64_t w) noexcept nogil:
    return view.data + index_of(view, d, h, w) * view.grid.itemsize


cdef inline View in_tensor(char* data, const Grid* grid, const Tile& tile) noexcept nogil:
    return View(data, grid, tile.image * grid.image_stride + tile.group * grid.group_stride)


cdef inline View in_scratch(char* scratch, const Grid* grid, const Box& box) noexcept nogil:
    cdef View view = View(scratch + grid.start, grid, 0)
    view.origin = -index_of(view, box.low[0], box.low[1], box.low[2])
    return view


cdef Tile tile_at(const Geometry* g, int64_t index) noexcept nogil:
    cdef Tile tile
    cdef int64_t groups = (g.channels + g.group - 1) // g.group
    cdef int a
    tile.number_in_row = index % g.axes[2].tiles
    for a in range(2, -1, -1):
        tile.windows.low[a] = index % g.axes[a].tiles * g.axes[a].tile
        tile.windows.high[a] = min(tile.windows.low[a] + g.axes[a].tile, g.axes[a].outputs)
        index //= g.axes[a].tiles
    tile.image, tile.group = index // groups, index % groups
    tile.first_channel = tile.group * g.group
    tile.channels = min(g.group, g.channels - tile.first_channel)
    return tile


cdef inline int64_t start_of(const Axis& axis, int64_t window) noexcept nogil:
    return window * axis.stride - axis.before


cdef inline int64_t clipped(const Axis& axis, int64_t cell) noexcept nogil:
    return min(max(cell, 0), axis.cells)


cdef Box cells_under(const Geometry* g, const Box& windows) noexcept nogil:
    cdef Box cells
    cdef int a
    for a in range(3):
        cells.low[a] = clipped(g.axes[a], start_of(g.axes[a], windows.low[a]))
        cells.high[a] = clipped(g.axes[a], start_of(g.axes[a], windows.high[a] - 1) + g.axes[a].window)
    return cells


cdef inline Run run_at(const Geometry* g, int a, int64_t window, int64_t end) noexcept nogil:
    """The run along axis `a` that starts at `window` and stops by `end`."""
    cdef const Axis* axis = &g.axes[a]
    cdef int64_t low = start_of(axis[0], window), high = low + axis.window
    cdef Run run = Run(1, max(low, 0), min(high, axis.cells) - max(low, 0), 0)
    run.divisor = min(high, axis.cells + axis.after) - low if g.count_padding else run.taps
    if run.taps == axis.window and end - window > 1:
        run.count = min(end - window, (axis.cells - high) // axis.stride + 1)
    return run


cdef inline void set_window(PoolArgs* args, const Run& d, const Run& h, const Run& w) noexcept nogil:
    args.taps[0], args.taps[1], args.taps[2] = d.taps, h.taps, w.taps
    args.divisor = <double>d.divisor * h.divisor * w.divisor
    args.padded = args.divisor - <double>d.taps * h.taps * w.taps


cdef void copy_box(
    const NativeKernel* kernel, const View& source, const View& target, const Box& box, const Tile& tile,
    const void* const* operands, bint channels_in_rows,
) noexcept nogil:
    """Copies, in runs of pixels that are adjacent on both sides."""
    cdef ReorderArgs args
    cdef int64_t pixels = box.high[2] - box.low[2], d, h
    cdef int64_t ends[2]
    cdef bint adjacent = True
    cdef int a
    for a in range(1, -1, -1):
        adjacent = adjacent and source.grid.strides[a] == pixels * source.grid.strides[2]
        adjacent = adjacent and target.grid.strides[a] == pixels * target.grid.strides[2]
        ends[a] = box.low[a] + 1 if adjacent else box.high[a]
        pixels *= box.high[a] - box.low[a] if adjacent else 1
    args.m = tile.channels if channels_in_rows else pixels
    args.n = pixels if channels_in_rows else tile.channels
    args.output = Output(target.data, operands, 0, tile.first_channel, tile.first_channel)
    for d in range(box.low[0], ends[0]):
        for h in range(box.low[1], ends[1]):
            args.src = address(source, d, h, box.low[2])
            args.output.offset = index_of(target, d, h, box.low[2])
            kernel.call(&args)


cdef View readable(
    const NativeKernel* copy, char* data, const Grid* grid, const Grid* box_grid, const Box& box, const Tile& tile,
    char* scratch,
) noexcept nogil:
    """The box with its channels adjacent: in place, or transposed by `copy`."""
    cdef View view = in_tensor(data, grid, tile), staged
    if copy == NULL:
        return view
    staged = in_scratch(scratch, box_grid, box)
    copy_box(copy, view, staged, box, tile, NULL, False)
    return staged


cdef void sweep(
    const Job* job, const Tile& tile, const Box& windows, const View& x, const View& y, const View* sums
) noexcept nogil:
    """Calls the kernel for each run of windows. It writes `y`, or, if there are `sums`, reads it."""
    cdef const Geometry* g = job.geometry
    cdef const NativeKernel* kernel = job.kernels[tile.channels < g.group]
    cdef PoolArgs args
    cdef Run depth, height, width
    cdef int64_t d, h, w
    args.output = Output(y.data, &job.binding.operands[0], 0, 0, tile.first_channel)
    args.fill = job.fill
    for d in range(windows.low[0], windows.high[0]):
        depth = run_at(g, 0, d, d)
        for h in range(windows.low[1], windows.high[1]):
            height, w = run_at(g, 1, h, h), windows.low[2]
            while w < windows.high[2]:
                width = run_at(g, 2, w, windows.high[2])
                set_window(&args, depth, height, width)
                args.src, args.m = address(x, depth.first_cell, height.first_cell, width.first_cell), width.count
                if sums:
                    args.dy = address(y, d, h, w)
                    args.sums = address(sums[0], depth.first_cell, height.first_cell, width.first_cell)
                else:
                    args.output.offset = index_of(y, d, h, w) // g.packing
                kernel.call(&args)
                w += width.count


cdef void pool_channels(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef const Geometry* g = job.geometry
    cdef Tile tile = tile_at(g, index)
    cdef View x = readable(job.copy_x, job.x, &g.x, &g.x_box, cells_under(g, tile.windows), tile, scratch)
    cdef View y = in_tensor(job.binding.dst, &g.y, tile)
    cdef View staged = in_scratch(scratch, &g.y_box, tile.windows) if g.transposed else y
    sweep(job, tile, tile.windows, x, staged, NULL)
    if g.transposed:
        copy_box(job.copy_y, staged, y, tile.windows, tile, job.binding.operands, True)


cdef void pool_rows(void* context, int64_t index, char* _scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef const Geometry* g = job.geometry
    cdef Tile tile = tile_at(g, index)
    cdef View x = in_tensor(job.x, &g.x, tile), y = in_tensor(job.binding.dst, &g.y, tile)
    cdef int64_t first_cell = clipped(g.axes[2], start_of(g.axes[2], tile.windows.low[2])), d, h
    cdef PoolArgs args
    cdef Run depth, height
    args.output = Output(y.data, &job.binding.operands[0], 0, tile.first_channel, 0)
    for d in range(tile.windows.low[0], tile.windows.high[0]):
        depth, h = run_at(g, 0, d, d), tile.windows.low[1]
        while h < tile.windows.high[1]:
            height = run_at(g, 1, h, tile.windows.high[1])
            set_window(&args, depth, height, Run(1, 0, 1, 1))
            args.src, args.m = address(x, depth.first_cell, height.first_cell, first_cell), height.count
            args.output.offset = index_of(y, d, h, tile.windows.low[2])
            job.kernels[tile.number_in_row].call(&args)
            h += height.count


cdef void pool_gradients(void* context, int64_t index, char* scratch) noexcept nogil:
    """A tile owns the cells from the start of its first window to the start of the next tile's."""
    cdef Job* job = <Job*>context
    cdef const Geometry* g = job.geometry
    cdef Tile tile = tile_at(g, index)
    cdef Box windows = tile.windows, own, cells
    cdef View x, dy, sums, dx
    cdef int a
    for a in range(3):
        own.low[a] = clipped(g.axes[a], start_of(g.axes[a], windows.low[a]))
        own.high[a] = clipped(g.axes[a], start_of(g.axes[a], windows.high[a]))
        if windows.high[a] == g.axes[a].outputs:
            own.high[a] = g.axes[a].cells
        if own.low[a] == own.high[a]:
            return
        windows.low[a] = max(windows.low[a] - g.axes[a].halo, 0)
    cells = cells_under(g, windows)
    x = readable(job.copy_x, job.x, &g.x, &g.x_box, cells, tile, scratch)
    dy = readable(job.copy_y, job.dy, &g.y, &g.y_box, windows, tile, scratch)
    dx = in_tensor(job.binding.dst, &g.dx, tile)
    sums = in_scratch(scratch, &g.dx_box, cells) if job.copy_dx else dx
    for a in range(3):
        cells.high[a] = max(cells.high[a], own.high[a])
    if g.adds:
        memset(scratch, 0, address(sums, cells.high[0] - 1, cells.high[1] - 1, cells.high[2]) - scratch)
    sweep(job, tile, windows, x, dy, &sums)
    if job.copy_dx:
        copy_box(job.copy_dx, sums, dx, own, tile, job.binding.operands, g.transposed)


cdef const NativeKernel* native(spec) except? NULL:
    """The primitive under construction keeps the kernel alive."""
    if spec is None:
        return NULL
    cdef Kernel kernel = kernels.make(spec)
    return &kernel.native


cdef class PoolPrimitive(Primitive):
    cdef Geometry geometry
    cdef Job job
    cdef vector[const NativeKernel*] natives
    cdef Task task
    cdef int64_t tasks
    cdef double nanoseconds
    cdef object fill_dtype

    descriptor = PoolDesc

    def _adopt(self, plan, epilogue):
        self._expect(plan.inputs, epilogue, plan.dst)
        self.algorithm, self.scratch_bytes, self.nanoseconds = plan.algorithm, plan.scratch_bytes, plan.nanoseconds
        self.geometry, self.fill_dtype = plan.geometry._asdict(), plan.fill
        for spec in plan.kernels:
            self.natives.push_back(native(spec))
        self.job.geometry, self.job.kernels = &self.geometry, self.natives.data()
        self.job.copy_x, self.job.copy_y = native(plan.copies.get("x")), native(plan.copies.get("y"))
        self.job.copy_dx = native(plan.copies.get("dx"))
        self.tasks = self.geometry.images * ((self.geometry.channels + self.geometry.group - 1) // self.geometry.group)
        self.tasks *= self.geometry.axes[0].tiles * self.geometry.axes[1].tiles * self.geometry.axes[2].tiles

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Job job = self.job
        job.x, job.dy, job.binding = data_of(arrays[0]), data_of(arrays[len(self.inputs) - 1]), binding
        if self.fill_dtype is not None:
            fill = np.full(self.geometry.channels, np.ravel(quant.src_zero_point), self.fill_dtype)
            job.fill = data_of(fill)
        return parallel_for(self.task, &job, self.tasks, self.scratch_bytes, self.nanoseconds)


@cython.final
cdef class Pool(PoolPrimitive):
    """`pool` for the problem of a `PoolDesc`."""

    def _prepare(self, desc):
        if desc.dy is not None:
            raise ValueError("a PoolDesc with dy describes the gradient; build PoolBackward from it, or leave dy out")
        self._adopt(ForwardPlanner(desc, cpu.machine()).plan(), desc.epilogue)
        self.task = pool_rows if self.algorithm == "rows" else pool_channels

    def __call__(self, x, *, post_ops=None, quant=None, out=None):
        return self.call((as_array(x, "x"),), None, post_ops, quant, out)


@cython.final
cdef class PoolBackward(PoolPrimitive):
    """`pool_backward` for the problem of a `PoolDesc`."""

    def _prepare(self, desc):
        desc = desc.backward()
        self._adopt(BackwardPlanner(desc, cpu.machine()).plan(), desc.epilogue)
        self.task = pool_gradients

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
