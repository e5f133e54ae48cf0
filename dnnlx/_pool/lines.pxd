"""Finds a task's windows, and lists the lines that its kernels run."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from .._core.boxes cimport Run, pieces
from .._core.native cimport NativeKernel, Output


cdef extern from "dnnlx/pool.hpp" namespace "dnnlx" nogil:
    enum:
        PLACES, ROUTES, SHARES

    struct PoolLine:
        int64_t src, places, dst, place
        int64_t taps[3]
        double divisor, cells
        const double* weights

    struct PoolArgs:
        const char* src
        const char* places
        const char* fill
        const PoolLine* lines
        const PoolLine* end
        int64_t slices
        Output output
        Run ahead


cdef struct Axis:
    int64_t cells, outputs, window, stride, before, after, tile, tiles, halo, windows, span


cdef struct Grid:
    int64_t itemsize, channel_stride
    int64_t strides[4]


cdef struct Geometry:
    Axis axes[3]
    int64_t slices, slices_per_image, task_slices, pitch, group, real_size, tasks
    int64_t planes, block  # if not 0, a slice is `block` of the planes, transposed
    int64_t places, runs  # these, `lines` and `weights` are offsets in scratch memory
    bint count_padding, per_channel, fetches


cdef struct Sweep:
    int kind
    bint rows
    Grid src, dst
    int64_t lines, weights
    const NativeKernel* kernels[8]


cdef struct Box:
    int64_t low[3]
    int64_t high[3]


cdef struct Task:
    int64_t slice, slices, channel, channels, kernel, key
    Box windows, own
    int64_t origin[3]  # the first cell of the windows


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


cdef inline Task task_at(const Geometry* g, int64_t index, bint backward) noexcept nogil:
    """Backward, a tile owns the cells from the start of its first window to the start of the next tile's."""
    cdef Task task
    cdef const Axis* axis
    cdef int64_t groups = pieces(g.pitch, g.group), tiles = g.axes[2].tiles, low, high
    cdef int a
    task.key, task.channel, index = 0, index % groups * g.group, index // groups
    cdef int64_t number = index % tiles
    for a in range(2, -1, -1):
        axis = &g.axes[a]
        low = index % axis.tiles * axis.tile
        high = min(low + axis.tile, axis.outputs)
        task.key, index = task.key * axis.tiles + index % axis.tiles, index // axis.tiles
        task.own.low[a] = max(start_of(axis[0], low), 0)
        task.own.high[a] = axis.cells if high == axis.outputs else start_of(axis[0], high)
        task.windows.low[a], task.windows.high[a] = max(low - axis.halo * backward, 0), high
        task.origin[a] = cells_of(axis[0], task.windows.low[a]).first
    task.slice = index * g.task_slices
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


cdef inline void list_weights(const Geometry* g, const Sweep* sweep, const Box& windows, char* scratch) noexcept nogil:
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


cdef inline PoolLine* list_lines(const Geometry* g, const Sweep* sweep, const Task& task, char* scratch) noexcept nogil:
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
