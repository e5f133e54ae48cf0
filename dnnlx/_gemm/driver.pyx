# cython: boundscheck=False, wraparound=False
"""The loops around the brgemm and brdgmm kernels: stack, block, slice, chunk of the sum, segment of rows."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memcpy, memset

from .._core.boxes cimport pieces
from .._core.dnnlx_jit cimport Kernel, Memory, borrow, parallel_for
from .._core.native cimport BrdgmmArgs, BrgemmArgs, Output, ReorderArgs, Task, TinyGemmArgs
from .._core.primitive cimport MOST_OPERANDS
from .loops cimport Block, Lines, Side
from .staging cimport MOST_TERMS, Chunk

from .._core import dnnlx_jit, kernels
from .specs import COLUMN_SUMS, Specs

cdef int SUMS_OPERAND = COLUMN_SUMS
cdef double longest_task = 2e7  # nanoseconds; Ctrl-C is noticed only between tasks


def set_longest_task(double nanoseconds):
    """For tests. Returns the previous value."""
    global longest_task
    previous, longest_task = longest_task, nanoseconds
    return previous


cdef struct Round:
    # A stretch of the sums of a few long tasks, each of which keeps a scratch of its own until its last round.
    const Call* call
    int64_t first_task
    int64_t start, units  # counted from the start of a slice
    char* scratches


cdef list block_kernels(specs, bint stream):
    """For a full block of columns, and for the last."""
    made = {n: kernels.make(specs.kernel(n, stream)) for n in dict.fromkeys(specs.widths)}
    return [made[n] for n in specs.widths]


@cython.final
cdef class Driver:
    def __init__(self, plan):
        specs = Specs(plan)
        self.packer, self.packs_ahead = specs.panels and Packer(specs.panels), specs.packed is not None
        self.loops = specs.loops(0 if self.packer is None else self.packer.scratch_bytes)
        self.stack, self.streams = specs.axes(), specs.may_stream
        self.runs = pieces(self.stack[0].extent, self.loops.run)
        self.blocks = plan.copies // self.stack[0].extent * self.runs * self.loops.a.count * self.loops.b.count
        self.slices_bytes = self.blocks * self.loops.slices * self.loops.partial_bytes if self.loops.slices > 1 else 0
        self.full, self.last = block_kernels(specs, False)
        if self.streams:
            self.full_streaming, self.last_streaming = block_kernels(specs, True)
        self.slice_adder = kernels.make(specs.slice_adder()) if self.slices_bytes else None
        if self.loops.a.staged_bytes or self.loops.b.staged_bytes or self.loops.sums_columns:
            self.stager = Stager(specs, self.packer)
            self.stager.loops = &self.loops

    cdef int run(self, Call* call) except -1:
        cdef double nanoseconds = self.loops.term_nanoseconds * max(call.batch, 1)
        cdef Task task = tiny_task if self.loops.tiny else sum_task
        cdef int64_t tasks = self.blocks * self.loops.slices
        cdef Memory slices
        call.driver = <void*>self
        if self.slices_bytes:
            slices = borrow(self.slices_bytes)
            call.slices = slices.data
        if nanoseconds > longest_task * tasks and self.loops.run == 1 and not self.loops.tiny:
            self.run_in_rounds(call, nanoseconds / tasks)
        else:
            parallel_for(task, call, tasks, self.loops.scratch_bytes, nanoseconds)
        if self.slices_bytes:
            parallel_for(merge_task, call, self.blocks, 0, self.slices_bytes * 0.01)
        return 0

    cdef int run_in_rounds(self, Call* call, double task_nanoseconds) except -1:
        """A round ends where a kernel call would anyway, so the bits are those of a task that runs at one go."""
        cdef int64_t tasks = self.blocks * self.loops.slices, at_once = min(tasks, 2 * dnnlx_jit.threads())
        cdef int64_t units = call.batch * self.loops.pieces // self.loops.slices + 1
        cdef int64_t calls = <int64_t>(units * longest_task / task_nanoseconds) // self.loops.terms + 1
        cdef Memory scratches = borrow(at_once * self.loops.scratch_bytes)
        cdef Round round = Round(call, 0, 0, calls * self.loops.terms, scratches.data)
        while round.first_task < tasks:
            parallel_for(round_task, &round, min(at_once, tasks - round.first_task), 0, at_once * longest_task)
            PyErr_CheckSignals()
            round.start += round.units
            if round.start >= units:
                round.first_task, round.start = round.first_task + at_once, 0
        return 0

    cdef void run_alone(self, Call* call, char* scratch) noexcept nogil:
        """On the calling thread. `scratch` holds a task's scratch and then the slices."""
        cdef int64_t index
        call.driver, call.slices = <void*>self, scratch + self.loops.scratch_bytes
        for index in range(self.blocks * self.loops.slices):
            sum_task(call, index, scratch)
        for index in range(self.blocks if self.slices_bytes else 0):
            merge_task(call, index, scratch)


cdef inline int64_t take_digit(int64_t* index, int64_t radix) noexcept nogil:
    cdef int64_t digit = 0
    if radix > 1:
        digit, index[0] = index[0] % radix, index[0] // radix
    return digit


cdef inline void take_lines(Lines* lines, int64_t* index, const Side* side) noexcept nogil:
    lines.stored_block = take_digit(index, side.count)
    lines.within = take_digit(&lines.stored_block, side.steps) * side.step
    lines.first = lines.stored_block * side.extent + lines.within
    lines.count = min(side.step, side.extent - lines.within)
    lines.offset = lines.stored_block * side.block_stride + lines.within * side.line_stride


cdef void locate(Driver driver, const Call* call, int64_t index, Block* block) noexcept nogil:
    cdef const Loops* loops = &driver.loops
    cdef int64_t first, position
    cdef size_t axis
    if loops.rows_inside:
        take_lines(&block.rows, &index, &loops.a)
    take_lines(&block.columns, &index, &loops.b)
    if not loops.rows_inside:
        take_lines(&block.rows, &index, &loops.a)
    block.a, block.b, block.dst = call.base[loops.swapped], call.base[not loops.swapped], 0
    block.operands, first = call.operands, take_digit(&index, driver.runs) * loops.run
    for axis in range(driver.stack.size()):
        position = take_digit(&index, driver.stack[axis].extent) if axis else first
        advance(block, &driver.stack[axis], position)
    block.matrices = min(loops.run, driver.stack[0].extent - first)


cdef inline void advance(Block* block, const Axis* axis, int64_t steps) noexcept nogil:
    block.a += steps * axis.a
    block.b += steps * axis.b
    block.dst += steps * axis.dst


cdef void tiny_task(void* context, int64_t index, char* _scratch) noexcept nogil:
    cdef const Call* call = <Call*>context
    cdef Block block
    locate(<Driver>call.driver, call, index, &block)
    cdef TinyGemmArgs args = TinyGemmArgs(
        block.a, block.b, block.matrices, Output(call.dst, call.operands, block.dst, 0, 0)
    )
    (<Driver>call.driver).full.native.call(&args)


cdef void sum_task(void* context, int64_t index, char* scratch) noexcept nogil:
    sum_block(<Driver>(<Call*>context).driver, <Call*>context, index, NULL, scratch)


cdef void round_task(void* context, int64_t index, char* _scratch) noexcept nogil:
    cdef const Round* round = <Round*>context
    cdef char* scratch = round.scratches + index * (<Driver>round.call.driver).loops.scratch_bytes
    sum_block(<Driver>round.call.driver, round.call, round.first_task + index, round, scratch)


cdef void sum_block(Driver driver, const Call* call, int64_t index, const Round* round, char* scratch) noexcept nogil:
    cdef const Loops* loops = &driver.loops
    cdef const void* operands[MOST_OPERANDS]
    cdef Block block
    block.scratch = scratch
    block.partial = call.slices + index * loops.partial_bytes if loops.slices > 1 else scratch + loops.partial_at
    cdef int64_t part = take_digit(&index, loops.slices), _matrix
    locate(driver, call, index, &block)
    if loops.compensates:
        block.operands = <const void**>memcpy(operands, call.operands, call.operand_count * sizeof(void*))
    for _matrix in range(1 if loops.stacked else block.matrices):
        sum_slice(driver, call, &block, part, round)
        advance(&block, &driver.stack[0], 1)


cdef void sum_slice(Driver driver, const Call* call, Block* block, int64_t part, const Round* round) noexcept nogil:
    """The only slice passes its sums through the epilogue; one of several leaves them in `block.partial`."""
    cdef const Loops* loops = &driver.loops
    cdef int64_t unit = 0, end = call.batch * loops.pieces  # a unit is one piece of one term
    cdef char* partial = block.partial + loops.sums_columns * loops.partial_row_bytes
    cdef Chunk chunk
    if loops.slices > 1:
        unit, end = end * part // loops.slices, end * (part + 1) // loops.slices
    cdef int64_t stop = end if round == NULL else min(end, unit + round.start + round.units)
    chunk.resume = NULL
    if round != NULL and round.start:
        unit, chunk.resume = unit + round.start, partial
        if unit >= end:
            return
    elif loops.sums_columns:
        memset(block.partial, 0, loops.partial_row_bytes)
    if loops.compensates:
        point_at_column_sums(driver, call, block)
    while True:
        chunk.term, chunk.terms = unit, min(loops.terms, end - unit)
        chunk.k = take_digit(&chunk.term, loops.pieces) * loops.depth
        chunk.depth = min(loops.depth, loops.k - chunk.k)
        unit += chunk.terms
        chunk.suspend = partial if unit < end or loops.slices > 1 else NULL
        find_terms(driver, call, block, &chunk)
        add_segments(driver, call, block, &chunk)
        if unit == stop:
            return
        chunk.resume = partial


cdef void merge_task(void* context, int64_t index, char* _scratch) noexcept nogil:
    """Adds a block's slices in their order, then runs the epilogue as the end of an empty batch."""
    cdef const Call* call = <Call*>context
    cdef const Loops* loops = &(<Driver>call.driver).loops
    cdef const void* operands[MOST_OPERANDS]
    cdef int64_t part
    cdef Block block
    cdef Chunk chunk
    cdef ReorderArgs args
    locate(<Driver>call.driver, call, index, &block)
    block.partial = call.slices + index * loops.slices * loops.partial_bytes
    args.m, args.n = loops.sums_columns + block.rows.count, block.columns.count
    args.output = Output(block.partial, <const void**>&block.partial, 0, 0, 0)
    for part in range(1, loops.slices):
        args.src = block.partial + part * loops.partial_bytes
        (<Driver>call.driver).slice_adder.native.call(&args)
    if loops.compensates:
        block.operands = <const void**>memcpy(operands, call.operands, call.operand_count * sizeof(void*))
        point_at_column_sums(<Driver>call.driver, call, &block)
    chunk.term, chunk.terms, chunk.depth, chunk.suspend = 0, 0, 0, <char*>NULL
    chunk.resume = block.partial + loops.sums_columns * loops.partial_row_bytes
    chunk.offsets[0] = chunk.offsets[1] = 0
    add_segments(<Driver>call.driver, call, &block, &chunk)


cdef void point_at_column_sums(Driver driver, const Call* call, Block* block) noexcept nogil:
    cdef const Loops* loops = &driver.loops
    cdef int64_t matrix
    if loops.sums_columns:
        block.operands[SUMS_OPERAND] = <int32_t*>block.partial - block.columns.first
    else:
        matrix = (block.b - call.base[1]) // max(loops.b.batch_stride, 1)
        block.operands[SUMS_OPERAND] = call.column_sums + matrix * loops.b.extent


cdef inline void list_terms(
    const Call* call, int side, const char* base, int64_t first, int64_t count, int64_t* table
) noexcept nogil:
    cdef int64_t stride = call.batch_stride[side], i
    if call.offsets == NULL:
        for i in range(count):
            table[2 * i] = <uintptr_t>base + (first + i) * stride
    else:
        for i in range(count):
            table[2 * i] = <uintptr_t>base + call.offsets[2 * (first + i) + side] * call.offset_unit[side]


cdef void find_terms(Driver driver, const Call* call, const Block* block, Chunk* chunk) noexcept nogil:
    """Fills the chunk's table with the addresses at which the kernel reads, staging what it cannot read in place."""
    cdef const Loops* loops = &driver.loops
    cdef int64_t along_a = block.columns.first if loops.diagonal else chunk.k
    cdef const char* a_base = block.a + block.rows.offset + along_a * loops.a.k_stride
    cdef int64_t b_offset = 0 if loops.b.staged_bytes else block.columns.offset + chunk.k * loops.b.k_stride
    list_terms(call, loops.swapped, a_base, chunk.term, chunk.terms, chunk.offsets)
    list_terms(call, not loops.swapped, block.b + b_offset, chunk.term, chunk.terms, chunk.offsets + 1)
    if driver.stager is not None:
        driver.stager.stage(call, block, chunk)


cdef void add_segments(Driver driver, const Call* call, const Block* block, const Chunk* chunk) noexcept nogil:
    """Cuts the block's rows into segments in which the mask is set and the same terms are present."""
    cdef int64_t present[2 * MOST_TERMS]
    cdef int64_t top = block.rows.first, end = top + block.rows.count, bottom, count, i, low, high
    if call.skip_rows == NULL and call.row_mask == NULL:
        add_rows(driver, call, block, chunk, top, end, chunk.offsets, chunk.terms)
        return
    while top < end:
        bottom, count = end, 0
        if call.row_mask != NULL:
            bottom = top
            while bottom < end and call.row_mask[bottom]:
                bottom += 1
            if bottom == top:
                top += 1
                continue
        for i in range(chunk.terms):
            low, high = 0, end
            if call.skip_rows != NULL:
                low = call.skip_rows[2 * (chunk.term + i)]
                high = driver.loops.m - call.skip_rows[2 * (chunk.term + i) + 1]
            if top < low:
                bottom = min(bottom, low)
            elif top < high:
                bottom = min(bottom, high)
                present[2 * count], present[2 * count + 1] = chunk.offsets[2 * i], chunk.offsets[2 * i + 1]
                count += 1
        add_rows(driver, call, block, chunk, top, bottom, present, count)
        top = bottom


cdef void add_rows(
    Driver driver, const Call* call, const Block* block, const Chunk* chunk, int64_t top, int64_t bottom,
    const int64_t* offsets, int64_t terms,
) noexcept nogil:
    """One kernel call. The table holds addresses, so `a` and `b` are what is added to them."""
    cdef const Loops* loops = &driver.loops
    cdef int64_t skipped = top - block.rows.first, column = block.columns.first
    cdef const char* a = <char*>NULL + skipped * loops.a_row_bytes
    cdef const char* b = NULL
    cdef const char* resume = chunk.resume + skipped * loops.partial_row_bytes if chunk.resume != NULL else NULL
    cdef char* suspend = chunk.suspend + skipped * loops.partial_row_bytes if chunk.suspend != NULL else NULL
    cdef Output output = Output(call.dst, block.operands, block.dst + top * loops.row_stride + column, top, column)
    cdef BrgemmArgs args
    cdef BrdgmmArgs diagonal
    cdef void* arguments = &args
    if loops.diagonal:
        diagonal.a, diagonal.b, diagonal.offsets, diagonal.batch, diagonal.m = a, b, offsets, terms, bottom - top
        diagonal.resume, diagonal.suspend, diagonal.output = resume, suspend, output
        arguments = &diagonal
    else:
        args.a, args.b, args.offsets, args.batch, args.m = a, b, offsets, terms, bottom - top
        args.k = chunk.depth if loops.group == 1 else pieces(chunk.depth, loops.group)
        args.resume, args.suspend, args.stack, args.output = resume, suspend, block.matrices, output
        args.prefetch = <const char*>offsets[1] + chunk.depth * loops.b.k_stride if terms else b
    cdef bint full = block.columns.count == loops.b.step
    if driver.streams and <uintptr_t>call.dst % 64 == 0:
        (<Kernel>(<void*>driver.full_streaming if full else <void*>driver.last_streaming)).native.call(arguments)
    else:
        (<Kernel>(<void*>driver.full if full else <void*>driver.last)).native.call(arguments)
