"""Finds a task's windows, and lists the lines that its kernels run."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from .._core.boxes cimport pieces
from .._core.native cimport Output


cdef extern from "dnnlx/pool.hpp" namespace "dnnlx" nogil:
    enum:
        ROUTES, SHARES

    struct PoolLine:
        int64_t src, dst
        int64_t taps[3]
        double divisor, cells
        const char* table

    struct PoolTap:
        int64_t state, dst
        const PoolLine* first
        const PoolLine* last

    struct PoolArgs:
        const char* src
        const char* dy
        const char* fill
        char* state
        const PoolLine* lines
        const PoolLine* end
        int64_t slices
        Output output
        int64_t ahead[2]
        int64_t streams


cdef struct Axis:
    int64_t cells, outputs, window, stride, before, after, tile, tiles, halo


cdef struct Grid:
    int64_t itemsize, channel_stride
    int64_t strides[4]


cdef struct Geometry:
    Axis axes[3]
    int64_t slices, slices_per_image, task_slices, pitch, group, real_size, tasks
    int64_t planes, block  # if not 0, a slice is `block` of the planes, moved into the lanes
    int64_t image_blocks  # if not 0, the planes are the channels of images that are channels-last, with so many blocks
    int64_t ahead  # bytes by which loads prefetch
    int64_t repeats  # for SHARES, windows that stand for one
    int64_t pixel_period  # for may_stream
    bint count_padding, per_channel


cdef struct Sweep:
    int kind
    bint rows
    Grid src, dy, dst, entries, states  # the last two are of the table and the state, in bytes
    int64_t ring[3]  # the cells along each axis whose state is kept at once
    int64_t lines, table, state  # offsets in scratch memory


cdef struct Box:
    int64_t low[3]
    int64_t high[3]


cdef struct Task:
    int64_t slice, slices, channel, channels, kernel, key
    Box windows, own, cells  # the last are those that the windows visit


cdef struct Taps:
    # Those of one result along one axis.
    int64_t first, count


cdef inline int64_t start_of(const Axis& axis, int64_t window) noexcept nogil:
    return window * axis.stride - axis.before


cdef inline Taps cells_of(const Axis& axis, int64_t window) noexcept nogil:
    cdef int64_t start = start_of(axis, window)
    return Taps(max(start, 0), min(start + axis.window, axis.cells) - max(start, 0))


cdef inline int64_t reach_of(const Axis& axis, int64_t window) noexcept nogil:
    """Where the window ends, or the gap that follows it."""
    cdef int64_t end = start_of(axis, window) + max(axis.window, axis.stride)
    return axis.cells if window == axis.outputs - 1 else min(end, axis.cells)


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
    """Backward, a tile owns the cells from the start of its first window to the start of the next tile's.

    Tasks have one key if their lines differ only by a shift.
    """
    cdef Task task
    cdef const Axis* axis
    cdef int64_t groups = pieces(g.pitch, g.group), tiles = g.axes[2].tiles, low, high
    cdef int a
    cdef bint inner
    task.key, task.channel, index = 0, index % groups * g.group, index // groups
    cdef int64_t number = index % tiles
    for a in range(2, -1, -1):
        axis = &g.axes[a]
        low = index % axis.tiles * axis.tile
        high = min(low + axis.tile, axis.outputs)
        task.own.low[a] = max(start_of(axis[0], low), 0)
        task.own.high[a] = axis.cells if high == axis.outputs else start_of(axis[0], high)
        task.windows.low[a], task.windows.high[a] = max(low - axis.halo * backward, 0), high
        task.cells.low[a] = cells_of(axis[0], task.windows.low[a]).first
        task.cells.high[a] = reach_of(axis[0], high - 1)
        inner = start_of(axis[0], low - axis.halo * backward) >= 0 and task.cells.high[a] < axis.cells
        task.key = task.key * (axis.tiles + 1) + (axis.tiles if inner else index % axis.tiles)
        index //= axis.tiles
    task.slice = index * g.task_slices
    task.slices, task.channels = min(g.task_slices, g.slices - task.slice), min(g.group, g.pitch - task.channel)
    task.kernel = 4 * (task.channels < g.group) + (number and max(number + 4 - tiles, 1))
    task.key = 2 * task.key + 1 + (task.channels < g.group)
    return task


cdef struct Entry:
    # A weight or a PoolTap in the making. Lines are numbered, and -1 is none.
    int64_t at, state, dst, first, last
    double divisor


cdef inline Entry located(
    Entry entry, const Geometry* g, const Sweep* sweep, const Task& task, int a, int64_t index
) noexcept nogil:
    """Adds the position along one axis: of a window for SHARES, and of a cell for ROUTES."""
    cdef int64_t low = task.windows.low[a], count = task.windows.high[a] - low
    cdef Taps over
    if sweep.kind == SHARES:
        entry.at += (index - low) * sweep.entries.strides[a]
        entry.divisor *= divisor_of(g, a, index)
        return entry
    over = windows_of(g.axes[a], index)
    entry.at += (index - task.cells.low[a]) * sweep.entries.strides[a]
    entry.state += index % sweep.ring[a] * sweep.states.strides[a]
    entry.dst += index * sweep.dst.strides[a]
    entry.first = entry.first * count + max(over.first - low, 0) if over.count and entry.first >= 0 else -1
    if entry.last >= 0 and task.own.low[a] <= index < task.own.high[a]:
        entry.last = entry.last * count + over.first + over.count - 1 - low
    else:
        entry.last = -1
    return entry


cdef inline const PoolLine* line_at(const PoolLine* lines, int64_t number) noexcept nogil:
    return <const PoolLine*>NULL if number < 0 else lines + number


cdef inline void list_table(const Geometry* g, const Sweep* sweep, const Task& task, char* scratch) noexcept nogil:
    """If the kernel runs along the rows, each has one entry."""
    cdef const PoolLine* lines = <PoolLine*>(scratch + sweep.lines)
    cdef Box box = task.windows if sweep.kind == SHARES else task.cells
    cdef Entry start = Entry(sweep.table, 0, box.low[2] * g.pitch * sweep.rows, 0, 0, g.repeats), plane, row, e
    cdef PoolTap tap
    cdef int64_t d, h, w
    for d in range(box.low[0], box.high[0]):
        plane = located(start, g, sweep, task, 0, d)
        for h in range(box.low[1], box.high[1]):
            row = located(plane, g, sweep, task, 1, h)
            for w in range(box.low[2], box.low[2] + 1 if sweep.rows else box.high[2]):
                e = row if sweep.rows else located(row, g, sweep, task, 2, w)
                if sweep.kind == SHARES:
                    (<double*>(scratch + e.at))[0] = 1 / e.divisor
                else:
                    tap = PoolTap(e.state, e.dst, line_at(lines, e.first), line_at(lines, e.last))
                    (<PoolTap*>(scratch + e.at))[0] = tap


cdef inline PoolLine extended(
    PoolLine line, const Geometry* g, const Sweep* sweep, const Task& task, int a, int64_t step
) noexcept nogil:
    """Adds a step's position along one axis. That along a row only says where the row starts."""
    cdef int64_t origin = task.windows.low[a] if sweep.kind == SHARES else task.cells.low[a]
    cdef Taps taps = Taps(origin, 1)
    if a < 2 or not sweep.rows:
        taps = windows_of(g.axes[a], step) if sweep.kind == SHARES else cells_of(g.axes[a], step)
        if sweep.kind == ROUTES:
            taps.count = reach_of(g.axes[a], step) - taps.first
        elif sweep.kind != SHARES:
            line.divisor *= divisor_of(g, a, step)
    line.src += taps.first * sweep.src.strides[a]
    line.dst += step * (sweep.dy.strides[a] if sweep.kind == ROUTES else sweep.dst.strides[a])
    line.table += (taps.first - origin) * sweep.entries.strides[a]
    line.cells *= taps.count
    line.taps[a] = taps.count
    return line


cdef inline PoolLine* list_lines(const Geometry* g, const Sweep* sweep, const Task& task, char* scratch) noexcept nogil:
    """Returns their end."""
    cdef PoolLine* line = <PoolLine*>(scratch + sweep.lines)
    cdef Box steps = task.own if sweep.kind == SHARES else task.windows
    cdef PoolLine start, plane, row
    cdef int64_t d, h, w
    if sweep.kind >= ROUTES:
        list_table(g, sweep, task, scratch)
    if sweep.rows:
        steps.high[2] = min(steps.high[2], steps.low[2] + 1)
    memset(&start, 0, sizeof(start))
    start.divisor, start.cells, start.table = 1, 1, scratch + sweep.table
    for d in range(steps.low[0], steps.high[0]):
        plane = extended(start, g, sweep, task, 0, d)
        for h in range(steps.low[1], steps.high[1]):
            row = extended(plane, g, sweep, task, 1, h)
            for w in range(steps.low[2], steps.high[2]):
                line[0] = extended(row, g, sweep, task, 2, w)
                if not line.cells:
                    line.taps[0] = 0
                line += 1
    return line
