"""Runs the passes of one stage over some rows."""

from libc.stdint cimport INT64_MAX, int64_t, uintptr_t

from .._core.native cimport LRN_ARRAYS, LrnArgs, NativeKernel


cdef enum:
    CACHE_LINE = 64
    MOST_ROWS = 1100  # in the table of a stacked pass


cdef struct Axis:
    int64_t length, inner, before, after


cdef struct Pass:
    Axis axis
    NativeKernel* kernel
    NativeKernel* streaming  # may be NULL
    int64_t unit  # elements that a call must not split
    bint stacked
    bint periodic  # the kernel takes whole periods of the axis
    char* positions


cdef struct Stage:
    int count
    Pass passes[4]


cdef struct Geometry:
    Axis rows
    int64_t pieces, batch, strands, band, step, width, ring, pitch, margin, lead, block, real_size
    int64_t g, t, zeros, discarded
    bint stacks, realigns
    int64_t sizes[3]
    int64_t partial[3]
    int64_t gathered[3]


cdef struct Rows:
    # Row `origin` starts at `data`. In a ring, each row takes the place of the one `ring` before it.
    char* data
    int64_t itemsize, pitch, origin, ring


cdef struct Task:
    Geometry* geometry
    char* scratch
    int64_t width
    int64_t to_next_strip  # elements from the row after the last to the first row of the next piece
    bint aligned  # the result is
    const char* cursors[3]


cdef inline Rows plain_rows(char* data, int64_t itemsize, int64_t pitch, int64_t origin) noexcept nogil:
    return Rows(data, itemsize, pitch, origin, INT64_MAX)


cdef inline char* address(const Rows* rows, int64_t row) noexcept nogil:
    row -= rows.origin
    return rows.data + (row if row < rows.ring else row % rows.ring) * rows.pitch * rows.itemsize


cdef inline int64_t unaligned_bytes(const char* start) noexcept nogil:
    return -<uintptr_t>start % CACHE_LINE


cdef inline void call_with_given_taps(
    const Pass* along, LrnArgs* args, const Rows* source, const Rows* arrays, int count
) noexcept nogil:
    """A streaming kernel takes over where the result becomes aligned, unless that would split a block."""
    cdef int64_t n = args.n
    cdef int i
    if along.streaming:
        args.n = min(unaligned_bytes(args.arrays[count - 1]) // arrays[count - 1].itemsize, n)
        if args.n % along.unit:
            args.n = n
    if args.n:
        along.kernel.call(args)
    if args.n < n:
        args.src += args.n * source.itemsize
        for i in range(count):
            args.arrays[i] += args.n * arrays[i].itemsize
        args.n = n - args.n
        along.streaming.call(args)


cdef inline void sum_rows(
    Task* task, const Pass* along, const Rows* source, const Rows* arrays, int count, int64_t row, int64_t end,
    int64_t width,
) noexcept nogil:
    """A pass whose taps are rows. Those with a whole window go in one call."""
    cdef const Axis* axis = &along.axis
    cdef LrnArgs args
    cdef int64_t low, rows
    cdef int i
    args.cursors, args.stride = &task.cursors[0], source.pitch * source.itemsize
    args.ring = INT64_MAX if source.ring == INT64_MAX else source.ring * args.stride
    while row < end:
        low = max(row - axis.before, 0)
        args.first, args.count = address(source, low) - source.data, min(row + axis.after + 1, axis.length) - low
        rows = min(end, axis.length - axis.after) - row if args.count > axis.before + axis.after else 1
        args.src, args.n, args.own = source.data, rows * width, row - low
        for i in range(count):
            args.arrays[i] = address(&arrays[i], row)
        call_with_given_taps(along, &args, source, arrays, count)
        row += rows


cdef inline char** list_rows(
    char** entry, const Rows* rows, int64_t first, int64_t count, int64_t low, int64_t high, char* absent
) noexcept nogil:
    """Appends to the table of a stacked pass. Only the rows from `low` to `high` are present."""
    cdef int64_t i
    for i in range(count):
        entry[i] = address(rows, first + i) if low <= first + i < high else absent
    return entry + count


cdef inline void call_stacked(Task* task, const Pass* along, char** table) noexcept nogil:
    cdef LrnArgs args
    cdef bint streams = along.streaming != NULL and task.aligned
    args.src, args.n, args.cursors = <char*>table, task.width, &task.cursors[0]
    (along.streaming if streams else along.kernel).call(&args)


cdef inline void sum_stacked_rows(
    Task* task, const Pass* along, const Rows* source, const Rows* arrays, int count, int64_t row, int64_t end
) noexcept nogil:
    """One call does a whole step. Rows that do not exist read zeros, and their results are discarded."""
    cdef Geometry* g = task.geometry
    cdef const Axis* axis = &along.axis
    cdef char* table[MOST_ROWS]
    cdef char** entry = list_rows(
        table, source, row - axis.before, g.step + axis.before + axis.after, 0, min(end + axis.after, axis.length),
        task.scratch + g.zeros,
    )
    cdef int i
    for i in range(count):
        entry = list_rows(entry, &arrays[i], row, g.step, row, end, task.scratch + g.discarded)
    call_stacked(task, along, table)


cdef inline void sum_within_rows(
    Task* task, const Pass* along, const Rows* source, const Rows* arrays, int count, int64_t row, int64_t n,
    int64_t slack,
) noexcept nogil:
    """A pass over n elements from `row` on, along an axis that lies within the rows."""
    cdef LrnArgs args
    cdef Rows cells[LRN_ARRAYS]
    cdef Rows terms
    cdef int64_t inner = along.axis.inner, start = 0
    cdef bint streams
    cdef int i
    for i in range(count):
        args.arrays[i] = address(&arrays[i], row)
    args.src, args.n, args.positions, args.slack = address(source, row), n, along.positions, slack
    args.cursors = &task.cursors[0]
    if not along.axis.length:
        args.stride, args.count = inner * source.itemsize, along.axis.before + 1 + along.axis.after
        args.first, args.ring = -along.axis.before * args.stride, INT64_MAX
        call_with_given_taps(along, &args, source, arrays, count)
        return
    if along.periodic:
        streams = along.streaming != NULL and unaligned_bytes(args.arrays[count - 1]) == 0
        (along.streaming if streams else along.kernel).call(&args)
        return
    while start < n:
        for i in range(count):
            cells[i] = plain_rows(args.arrays[i] + start * arrays[i].itemsize, arrays[i].itemsize, inner, 0)
        terms = plain_rows(address(source, row) + start * source.itemsize, source.itemsize, inner, 0)
        sum_rows(task, along, &terms, cells, count, 0, along.axis.length, inner)
        start += along.axis.length * inner


cdef inline void run_stage(
    Task* task, const Stage* stage, const Rows* source, const Rows* arrays, int count, int64_t row, int64_t end
) noexcept nogil:
    """Each pass but the last leaves its sums in scratch memory, for the next."""
    cdef Geometry* g = task.geometry
    cdef Rows partial[3]
    cdef const Rows* targets
    cdef int number, used
    cdef int64_t slack = 0 if g.block else (g.rows.length - end) * task.width, r
    for number in range(stage.count):
        targets, used = arrays, count
        if number < stage.count - 1:
            partial[number] = plain_rows(task.scratch + g.partial[number], g.real_size, task.width + g.margin, row)
            targets, used = &partial[number], 1
        if number and stage.passes[0].stacked:  # rings may wrap within a step
            for r in range(row, end):
                sum_within_rows(task, &stage.passes[number], source, targets, used, r, task.width, slack)
        elif number or stage.passes[0].periodic:
            sum_within_rows(task, &stage.passes[number], source, targets, used, row, (end - row) * task.width, slack)
        elif stage.passes[0].stacked:
            sum_stacked_rows(task, &stage.passes[0], source, targets, used, row, end)
        else:
            sum_rows(task, &stage.passes[0], source, targets, used, row, end, task.width)
        source, slack = targets, INT64_MAX
