"""The loops of a task: over its pieces, and down the rows of each, a step at a time."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from .._core.boxes cimport pieces, prefetch
from .._core.native cimport LrnArgs, ReorderArgs, plain_output
from .rows cimport MOST_ROWS, Rows, Task, address, call_stacked, list_rows, plain_rows, run_stage, unaligned_bytes


cdef extern from "<fenv.h>" nogil:
    enum:
        FE_OVERFLOW
    int feclearexcept(int)
    int fetestexcept(int)


cdef enum:
    X, DY, DST, TENSORS


cdef inline void aim_at_row(Task* task, int tensor, const Rows* rows, int64_t row) noexcept nogil:
    """Kernels neither fetch nor stream the cache lines that a row shares with its neighbours."""
    cdef Geometry* g = task.geometry
    if g.block:
        return
    cdef const char* start = address(rows, row + g.lead)
    if row + g.lead >= g.rows.length:
        start += task.to_next_strip * rows.itemsize
    task.cursors[tensor] = start
    cdef int64_t runs = g.step if g.stacks else 1, run = (1 if g.stacks else g.step) * task.width * rows.itemsize
    for _ in range(runs if tensor == DST else 1):
        if unaligned_bytes(start):
            prefetch(start)
        if unaligned_bytes(start + run):
            prefetch(start + run)
        start += rows.pitch * rows.itemsize


cdef void run_band(Recipe* recipe, Task* task, Rows* tensors, int64_t row, int64_t end) noexcept nogil:
    cdef Geometry* g = &recipe.geometry
    cdef int64_t ready = max(row - g.rows.after, 0), stop, needed
    cdef bint staged = recipe.stages[1].count
    cdef Rows first[4]
    cdef Rows second[3]
    first[0], first[1] = tensors[X], tensors[DY if recipe.backward else DST]
    first[2] = Rows(task.scratch + g.g, g.real_size, g.pitch, ready, g.ring) if staged else tensors[DST]
    first[3] = Rows(task.scratch + g.t, g.real_size, g.pitch, ready, g.ring)
    second[0], second[1], second[2] = tensors[X], first[2], tensors[DST]
    while row < end:
        stop = min(row + g.step, end)
        needed = stop + g.rows.before * recipe.backward
        aim_at_row(task, X, &tensors[X], needed + g.rows.after)
        aim_at_row(task, DST, &tensors[DST], stop)
        if recipe.backward:
            aim_at_row(task, DY, &tensors[DY], needed)
        if staged:
            needed = min(needed, g.rows.length)
            while ready < needed:
                run_stage(task, &recipe.stages[0], first, first, 4, ready, min(ready + g.step, needed))
                ready = min(ready + g.step, needed)
            run_stage(task, &recipe.stages[1], &first[3], second, 3, row, stop)
        else:
            run_stage(task, &recipe.stages[0], first, first, 2 + recipe.backward, row, stop)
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
            args.output = plain_output(job.tensors[DST], in_tensor)
        else:
            args.src = job.tensors[tensor] + in_tensor * g.sizes[tensor]
            args.output = plain_output(rows, block * g.block)
        job.recipe.copies[tensor].call(&args)


cdef inline int64_t later_pixels(const Geometry* g, int64_t image, int64_t pixel) noexcept nogil:
    """Bands take the blocks in turn, and each fetches one block's share of a whole later turn."""
    cdef int64_t blocks = g.width // g.block, block = pixel // g.band % blocks
    return ((image * blocks + block) * g.rows.length + pixel + (blocks - block) * g.band) * g.block


cdef void run_piece(Job* job, int64_t index, char* scratch) noexcept nogil:
    cdef Geometry* g = &job.recipe.geometry
    cdef int64_t bands = pieces(g.rows.length, g.band), strips = pieces(g.rows.inner, g.width)
    cdef int64_t row = index % bands * g.band, end = min(row + g.band, g.rows.length)
    cdef int64_t column = index // bands % strips * g.width, outer = index // bands // strips
    cdef int64_t period = g.rows.length * g.rows.inner, start = outer * g.strands * period + column
    cdef Task task
    cdef Rows tensors[TENSORS]
    cdef int i
    task.geometry, task.scratch, task.width = g, scratch, min(g.width, g.rows.inner - column)
    task.to_next_strip = g.width - period if column + g.width < g.rows.inner else (g.strands - 1) * period - column
    task.aligned = g.realigns or not unaligned_bytes(job.tensors[<int>DST])
    for i in range(TENSORS):
        if not g.block:
            tensors[i] = plain_rows(job.tensors[i] + start * g.sizes[i], g.sizes[i], g.rows.inner, 0)
            continue
        tensors[i] = plain_rows(scratch + g.gathered[i], g.real_size, g.width, row)
        task.cursors[i] = job.tensors[i] + later_pixels(g, outer, row) * g.sizes[i]
        if i == X or (i == DY and job.recipe.backward):
            copy_blocks(job, i, outer, row, end - row, tensors[i].data)
    if g.stacks and job.recipe.backward and not job.recipe.stages[1].count:
        run_both_stages(job.recipe, &task, tensors, row, end)
    else:
        run_band(job.recipe, &task, tensors, row, end)
    if g.block:
        copy_blocks(job, DST, outer, row, end - row, tensors[<int>DST].data)


cdef void normalize(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef Geometry* g = &job.recipe.geometry
    cdef LrnArgs fence
    cdef int64_t row, piece, margin = g.margin * g.real_size
    for row in range(g.step + 1 if margin else 0):
        memset(scratch + g.partial[0] - margin + row * (g.width * g.real_size + margin), 0, margin)
    memset(scratch + g.zeros, 0, 2 * (g.discarded - g.zeros))
    if fetestexcept(FE_OVERFLOW):  # testing is quicker than clearing
        feclearexcept(FE_OVERFLOW)
    for piece in range(index * g.batch, min((index + 1) * g.batch, g.pieces)):
        run_piece(job, piece, scratch)
    if fetestexcept(FE_OVERFLOW):
        job.overflowed = True
    if job.recipe.streaming:
        memset(&fence, 0, sizeof(fence))
        job.recipe.streaming.call(&fence)
