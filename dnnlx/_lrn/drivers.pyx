"""Normalization's primitives and functions: loops over the tasks of a plan."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t, uintptr_t
from libc.string cimport memset
from libcpp.string cimport string

from .._core.arrays cimport as_array, data_of
from .._core.cache cimport cached, remember
from .._core.dnnlx_jit cimport Kernel, parallel_for
from .._core.keys cimport key_array, key_option
from .._core.native cimport LRN_ARRAYS, LrnArgs, NativeKernel, Output, ReorderArgs
from .._core.primitive cimport Binding, Primitive
from .._core.values cimport Quant

from .._core import cpu, kernels
from . import sliding
from .descriptor import LrnDesc
from .plan import Planner, Taps

cnp.import_array()


cdef extern from * nogil:
    void prefetch "__builtin_prefetch" (const void*)


cdef enum:
    X, DY, DST, TENSORS
    CACHE_LINE = 64
    MOST_ROWS = 320  # in the table of a stacked pass


cdef struct Axis:
    int64_t length, inner, before, after


cdef struct Pass:
    Axis axis
    NativeKernel* kernel
    NativeKernel* streaming  # may be NULL
    bint blocked, stacked
    char* positions  # NULL if the kernel's taps are given


cdef struct Stage:
    int count
    Pass passes[4]


cdef struct Geometry:
    Axis rows
    int64_t outer, band, step, width, ring, pitch, lead, block, real_size, g, t, zeros, discarded
    int64_t sizes[3]
    int64_t partial[2]
    int64_t gathered[3]


cdef struct Recipe:
    Geometry geometry
    Stage stages[2]
    NativeKernel* copies[3]
    NativeKernel* streaming
    bint backward


cdef struct Job:
    Recipe* recipe
    char* tensors[3]


cdef struct Rows:
    # Row `origin` starts at `data`. In a ring, each row takes the place of the one `ring` before it.
    char* data
    int64_t itemsize, pitch, origin, ring


cdef struct Task:
    Geometry* geometry
    char* scratch
    int64_t width
    bint aligned  # the result is
    const char* cursors[3]


cdef inline Rows plain_rows(char* data, int64_t itemsize, int64_t pitch, int64_t origin) noexcept nogil:
    return Rows(data, itemsize, pitch, origin, INT64_MAX)


cdef inline char* address(const Rows* rows, int64_t row) noexcept nogil:
    row -= rows.origin
    return rows.data + (row if row < rows.ring else row % rows.ring) * rows.pitch * rows.itemsize


cdef inline int64_t unaligned_bytes(const char* start) noexcept nogil:
    return -<uintptr_t>start % CACHE_LINE


cdef void call_with_given_taps(
    const Pass* along, LrnArgs* args, const Rows* source, const Rows* arrays, int count
) noexcept nogil:
    """A streaming kernel takes over where the result becomes aligned, unless that would split a block."""
    cdef int64_t n = args.n
    cdef int i
    if along.streaming:
        args.n = min(unaligned_bytes(args.arrays[count - 1]) // arrays[count - 1].itemsize, n)
        if along.blocked and args.n:
            args.n = n
    if args.n:
        along.kernel.call(args)
    if args.n < n:
        args.src += args.n * source.itemsize
        for i in range(count):
            args.arrays[i] += args.n * arrays[i].itemsize
        args.n = n - args.n
        along.streaming.call(args)


cdef void sum_rows(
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


cdef char** list_rows(
    char** entry, const Rows* rows, int64_t first, int64_t count, int64_t low, int64_t high, char* absent
) noexcept nogil:
    """Appends to the table of a stacked pass. Only the rows from `low` to `high` are present."""
    cdef int64_t i
    for i in range(count):
        entry[i] = address(rows, first + i) if low <= first + i < high else absent
    return entry + count


cdef void call_stacked(Task* task, const Pass* along, char** table) noexcept nogil:
    cdef LrnArgs args
    cdef bint streams = along.streaming != NULL and task.aligned
    args.src, args.n, args.cursors = <char*>table, task.width, &task.cursors[0]
    (along.streaming if streams else along.kernel).call(&args)


cdef void sum_stacked_rows(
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


cdef void sum_within_rows(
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
    if along.positions:
        args.cursors = &task.cursors[0]
        streams = along.streaming != NULL and unaligned_bytes(args.arrays[count - 1]) == 0
        (along.streaming if streams else along.kernel).call(&args)
        return
    while start < n:
        for i in range(count):
            cells[i] = plain_rows(args.arrays[i] + start * arrays[i].itemsize, arrays[i].itemsize, inner, 0)
        terms = plain_rows(address(source, row) + start * source.itemsize, source.itemsize, inner, 0)
        sum_rows(task, along, &terms, cells, count, 0, along.axis.length, inner)
        start += along.axis.length * inner


cdef void run_stage(
    Task* task, const Stage* stage, const Rows* source, const Rows* arrays, int count, int64_t row, int64_t end
) noexcept nogil:
    """Each pass but the last leaves its sums in scratch memory, for the next."""
    cdef Geometry* g = task.geometry
    cdef Rows partial[2]
    cdef const Rows* targets
    cdef int number, used
    cdef int64_t slack = 0 if g.block else (g.rows.length - end) * task.width, r
    for number in range(stage.count):
        partial[number & 1] = plain_rows(task.scratch + g.partial[number & 1], g.real_size, task.width, row)
        targets, used = &partial[number & 1], 1
        if number == stage.count - 1:
            targets, used = arrays, count
        if number and stage.passes[0].stacked:  # rings may wrap within a step
            for r in range(row, end):
                sum_within_rows(task, &stage.passes[number], source, targets, used, r, task.width, slack)
        elif number or stage.passes[0].positions:
            sum_within_rows(task, &stage.passes[number], source, targets, used, row, (end - row) * task.width, slack)
        elif stage.passes[0].stacked:
            sum_stacked_rows(task, &stage.passes[0], source, targets, used, row, end)
        else:
            sum_rows(task, &stage.passes[0], source, targets, used, row, end, task.width)
        source, slack = targets, INT64_MAX


cdef inline void aim_at_row(Task* task, int tensor, const Rows* rows, int64_t row) noexcept nogil:
    """Kernels neither fetch nor stream the cache lines that a row shares with its neighbours."""
    cdef const char* start = address(rows, row + task.geometry.lead)
    cdef const char* end = start + task.geometry.step * task.width * rows.itemsize
    task.cursors[tensor] = start
    if unaligned_bytes(start):
        prefetch(start)
    if unaligned_bytes(end):
        prefetch(end)


cdef void run_band(Recipe* recipe, Task* task, Rows* tensors, int64_t row, int64_t end) noexcept nogil:
    cdef Geometry* g = &recipe.geometry
    cdef int64_t ready = max(row - g.rows.after, 0), stop, needed
    cdef Rows first[4]
    cdef Rows second[3]
    first[0], first[1] = tensors[X], tensors[DY if recipe.backward else DST]
    first[2] = Rows(task.scratch + g.g, g.real_size, g.pitch, ready, g.ring)
    first[3] = Rows(task.scratch + g.t, g.real_size, g.pitch, ready, g.ring)
    second[0], second[1], second[2] = tensors[X], first[2], tensors[DST]
    while row < end:
        stop = min(row + g.step, end)
        needed = stop + g.rows.before * recipe.backward
        aim_at_row(task, X, &tensors[X], needed + g.rows.after)
        aim_at_row(task, DST, &tensors[DST], stop)
        if recipe.backward:
            aim_at_row(task, DY, &tensors[DY], needed)
            needed = min(needed, g.rows.length)
            while ready < needed:
                run_stage(task, &recipe.stages[0], first, first, 4, ready, min(ready + g.step, needed))
                ready = min(ready + g.step, needed)
            run_stage(task, &recipe.stages[1], &first[3], second, 3, row, stop)
        else:
            run_stage(task, &recipe.stages[0], first, first, 2, row, stop)
        row = stop


cdef void run_both_stages(Recipe* recipe, Task* task, Rows* tensors, int64_t low, int64_t high) noexcept nogil:
    """The gradient in one stacked pass, whose table `programs.both_stages` lays out."""
    cdef Geometry* g = &recipe.geometry
    cdef int64_t before = g.rows.before, halo = before + g.rows.after, n = g.step, length = g.rows.length
    cdef int64_t start = max(low - g.rows.after, 0), row = start, kept_t = min(halo, n), kept_g = min(before, n)
    cdef Rows g_ring = Rows(task.scratch + g.g, g.real_size, g.pitch, start, before)
    cdef Rows t_ring = Rows(task.scratch + g.t, g.real_size, g.pitch, start, halo)
    cdef char* zeros = task.scratch + g.zeros
    cdef char* table[MOST_ROWS]
    cdef char** entry
    while row - before < high:
        aim_at_row(task, X, &tensors[X], row + n + g.rows.after)
        aim_at_row(task, DY, &tensors[DY], row + n)
        aim_at_row(task, DST, &tensors[DST], row + n - before)
        entry = list_rows(table, &tensors[X], row - before, n + halo, 0, length, zeros)
        entry = list_rows(entry, &tensors[X], row, n, 0, length, zeros)
        entry = list_rows(entry, &tensors[DY], row, n, 0, length, zeros)
        entry = list_rows(entry, &t_ring, row - halo, halo, start, row, zeros)
        entry = list_rows(entry, &g_ring, row - before, before, start, row, zeros)
        entry = list_rows(entry, &t_ring, row + n - kept_t, kept_t, start, row + n, NULL)
        entry = list_rows(entry, &g_ring, row + n - kept_g, kept_g, start, row + n, NULL)
        entry = list_rows(entry, &tensors[DST], row - before, n, low, high, task.scratch + g.discarded)
        call_stacked(task, &recipe.stages[0].passes[0], table)
        row += n


cdef void copy_blocks(Job* job, int tensor, int64_t image, int64_t pixel, int64_t pixels, char* rows) noexcept nogil:
    """Gathers the channels of some pixels from their blocks into rows, or scatters those of the result."""
    cdef Geometry* g = &job.recipe.geometry
    cdef ReorderArgs args
    cdef int64_t block, in_tensor
    args.m, args.n = pixels, g.block
    for block in range(g.width // g.block):
        in_tensor = (image * g.width + block * g.block) * g.rows.length + pixel * g.block
        if tensor == DST:
            args.src = rows + block * g.block * g.real_size
            args.output = Output(job.tensors[DST], NULL, in_tensor, 0, 0)
        else:
            args.src = job.tensors[tensor] + in_tensor * g.sizes[tensor]
            args.output = Output(rows, NULL, block * g.block, 0, 0)
        job.recipe.copies[tensor].call(&args)


cdef inline int64_t pieces(int64_t total, int64_t piece) noexcept nogil:
    return (total + piece - 1) // piece


cdef void normalize(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef Geometry* g = &job.recipe.geometry
    cdef int64_t bands = pieces(g.rows.length, g.band), strips = pieces(g.rows.inner, g.width)
    cdef int64_t row = index % bands * g.band, end = min(row + g.band, g.rows.length)
    cdef int64_t column = index // bands % strips * g.width, outer = index // bands // strips
    cdef int64_t start = outer * g.rows.length * g.rows.inner + column
    cdef Task task
    cdef LrnArgs fence
    cdef Rows tensors[TENSORS]
    cdef int i
    task.geometry, task.scratch, task.width = g, scratch, min(g.width, g.rows.inner - column)
    task.aligned = not unaligned_bytes(job.tensors[<int>DST])
    for i in range(TENSORS):
        if not g.block:
            tensors[i] = plain_rows(job.tensors[i] + start * g.sizes[i], g.sizes[i], g.rows.inner, 0)
            continue
        tensors[i] = plain_rows(scratch + g.gathered[i], g.real_size, g.width, row)
        if i == X or (i == DY and job.recipe.backward):
            copy_blocks(job, i, outer, row, end - row, tensors[i].data)
    if job.recipe.stages[0].passes[0].stacked:
        memset(scratch + g.zeros, 0, 2 * (g.discarded - g.zeros))
    if job.recipe.backward and not job.recipe.stages[1].count:
        run_both_stages(job.recipe, &task, tensors, row, end)
    else:
        run_band(job.recipe, &task, tensors, row, end)
    if g.block:
        copy_blocks(job, DST, outer, row, end - row, tensors[<int>DST].data)
    if job.recipe.streaming:
        memset(&fence, 0, sizeof(fence))
        job.recipe.streaming.call(&fence)


cdef class LrnPrimitive(Primitive):
    cdef Recipe recipe
    cdef list tables
    cdef double nanoseconds

    descriptor = LrnDesc

    def _adopt(self, desc, bint backward):
        cdef Pass* target = NULL
        cdef Kernel kernel
        cdef int s, p
        plan = Planner(desc, cpu.machine(), backward).plan()
        self._expect(plan.inputs, desc.epilogue, plan.dst)
        self.algorithm, self.scratch_bytes, self.nanoseconds = plan.algorithm, plan.scratch_bytes, plan.nanoseconds
        self.recipe.geometry, self.recipe.backward, self.tables = plan.geometry._asdict(), backward, []
        for s, passes in enumerate(plan.stages):
            self.recipe.stages[s].count = len(passes)
            for p, (axis, spec, positions) in enumerate(passes):
                target = &self.recipe.stages[s].passes[p]
                kernel = kernels.make(spec)
                target.axis, target.kernel = axis._asdict(), &kernel.native
                target.blocked, target.stacked = spec.taps == Taps.BLOCKED, spec.taps == Taps.STACKED
                if positions is not None:
                    target.positions = data_of(positions)
                    self.tables.append(positions)
                    self.table_bytes += positions.nbytes
        if plan.streaming:
            kernel = kernels.make(plan.streaming)
            self.recipe.streaming = target.streaming = &kernel.native
        for s, spec in enumerate(plan.copies):
            kernel = kernels.make(spec)
            self.recipe.copies[s] = &kernel.native

    cdef int compute(self, list arrays, Quant quant, cnp.ndarray dst, Binding* binding) except -1:
        cdef Geometry* g = &self.recipe.geometry
        cdef Job job
        if not self.recipe.stages[0].count:
            sliding.normalize(self.desc, arrays[: len(self.inputs)], dst)
            return 0
        job.recipe = &self.recipe
        job.tensors = [data_of(arrays[0]), data_of(arrays[self.recipe.backward]), binding.dst]
        tasks = g.outer * pieces(g.rows.length, g.band) * pieces(g.rows.inner, g.width)
        return parallel_for(normalize, &job, tasks, self.scratch_bytes, self.nanoseconds)


@cython.final
cdef class Lrn(LrnPrimitive):
    """`lrn` for the problem of an `LrnDesc`."""

    def _prepare(self, desc):
        self._adopt(desc, False)

    def __call__(self, x, *, out=None):
        return self.call((as_array(x, "x"),), None, None, None, out)


@cython.final
cdef class LrnBackward(LrnPrimitive):
    """`lrn_backward` for the problem of an `LrnDesc`."""

    def _prepare(self, desc):
        self._adopt(desc, True)

    def __call__(self, x, dy, *, out=None):
        return self.call((as_array(x, "x"), as_array(dy, "dy")), None, None, None, out)


cdef object through_cache(tuple inputs, size, alpha, beta, k, within_channel, layout, out):
    cdef string key = b"lrn"
    cdef Primitive primitive
    target = None if out is None else as_array(out, "out")
    for array in inputs:
        key_array(key, array)
    for option in (size, alpha, beta, k, within_channel, layout):
        key_option(key, option)
    key_array(key, target)
    primitive = cached(key)
    if primitive is None:
        dy = inputs[1] if len(inputs) > 1 else None
        desc = LrnDesc(
            inputs[0], size, alpha=alpha, beta=beta, k=k, within_channel=within_channel, layout=layout, out=target,
            dy=dy,
        )
        primitive = remember(key, Lrn(desc) if dy is None else LrnBackward(desc))
    return primitive.run(inputs, None, (), None, out)


def lrn(x, size=5, *, alpha=1e-4, beta=0.75, k=1.0, within_channel=False, layout=None, out=None):
    """Local response normalization: `x * (k + alpha * S / m) ** -beta`.

    `S` is the sum of squares over a window of `size` channels, or with `within_channel` of `size` cells along each
    spatial axis, and `m` is the window's full size.

    >>> lrn([[3.0], [4.0]], 3, alpha=3, beta=0.5, k=0, layout="cw").round(6).tolist()
    [[0.6], [0.8]]
    """
    return through_cache((as_array(x, "x"),), size, alpha, beta, k, within_channel, layout, out)


def lrn_backward(x, dy, size=5, *, alpha=1e-4, beta=0.75, k=1.0, within_channel=False, layout=None, out=None):
    """The gradient of `lrn` with respect to `x`. It needs nothing from the forward call."""
    return through_cache((as_array(x, "x"), as_array(dy, "dy")), size, alpha, beta, k, within_channel, layout, out)
