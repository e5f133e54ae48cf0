# cython: boundscheck=False, wraparound=False
"""Copies the terms that kernels cannot read in place to a task's scratch: widened, transposed or packed."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uintptr_t

from .._core.boxes cimport pieces
from .._core.native cimport BrgemmArgs, Output, PackArgs, ReorderArgs
from .._core.packing cimport Region

from .._core import kernels


@cython.final
cdef class Stager:
    def __init__(self, specs, Packer packer):
        self.packer = packer
        both = [*map(specs.a_stager, specs.depths), *map(specs.column_adder, specs.widths)]
        self.full, self.last, self.full_adder, self.last_adder = [spec and kernels.make(spec) for spec in both]

    cdef void stage(self, const Call* call, const Block* block, Chunk* chunk) noexcept nogil:
        """Points the chunk's table at the copies, and adds up B's columns if tasks must."""
        cdef const Loops* loops = self.loops
        cdef int64_t i
        if loops.a.staged_bytes:
            stage_a(self, call, block, chunk)
            list_staged(block.scratch, loops.a.staged_bytes, chunk.terms, chunk.offsets)
        if loops.b.staged_bytes:
            stage_b(self, call, block, chunk)
            list_staged(block.scratch + loops.staged_b_at, loops.b.staged_bytes, chunk.terms, chunk.offsets + 1)
        for i in range(chunk.terms if loops.sums_columns else 0):
            add_columns(self, block, chunk, <char*>chunk.offsets[2 * i + 1])


cdef inline void list_staged(const char* first, int64_t stride, int64_t count, int64_t* table) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        table[2 * i] = <uintptr_t>first + i * stride


cdef void stage_a(Stager s, const Call* call, const Block* block, const Chunk* chunk) noexcept nogil:
    cdef const Loops* loops = s.loops
    cdef int64_t top = block.rows.first, bottom = top + block.rows.count, i
    cdef const int64_t* table = &chunk.offsets[0]
    cdef PackArgs args = PackArgs(NULL, table, chunk.terms, block.rows.count, block.scratch, loops.a.staged_bytes)
    if call.skip_rows == NULL:
        stage_rows(s, call, block, chunk, top, &args)
        return
    for i in range(chunk.terms):
        top = max(block.rows.first, call.skip_rows[2 * (chunk.term + i)])
        args.rows = min(bottom, loops.m - call.skip_rows[2 * (chunk.term + i) + 1]) - top
        args.src = <char*>NULL + (top - block.rows.first) * loops.a.line_stride
        args.dst = block.scratch + i * loops.a.staged_bytes + (top - block.rows.first) * loops.a_row_bytes
        args.offsets, args.terms = table + 2 * i, 1
        if args.rows > 0:
            stage_rows(s, call, block, chunk, top, &args)


cdef inline void stage_rows(
    Stager s, const Call* call, const Block* block, const Chunk* chunk, int64_t top, const PackArgs* rows
) noexcept nogil:
    """Through the pack kernel, or else through a reorder, which transposes, rounds and subtracts zero points."""
    cdef const Loops* loops = s.loops
    cdef int64_t i, row
    cdef ReorderArgs args
    if loops.packs_a:
        (<Kernel>(<void*>s.full if chunk.depth == loops.depth else <void*>s.last)).native.call(rows)
        return
    args.m, args.n = rows.rows, block.columns.count if loops.diagonal else chunk.depth
    args.output = Output(
        NULL, <const void**>&call.zero_point[loops.swapped], 0, top, block.columns.first if loops.diagonal else chunk.k
    )
    for i in range(rows.terms):
        args.src, args.output.dst = rows.src + rows.offsets[2 * i], rows.dst + i * rows.dst_term_stride
        s.full.native.call(&args)
        for row in range(args.m if loops.group == 2 and args.n % 2 else 0):  # B's zero would not cancel a NaN here
            (<uint16_t*>(<char*>args.output.dst + row * loops.a_row_bytes))[args.n] = 0


cdef void stage_b(Stager s, const Call* call, const Block* block, const Chunk* chunk) noexcept nogil:
    cdef const Loops* loops = s.loops
    cdef Region region = Region(
        NULL, &chunk.offsets[1], chunk.terms, call.zero_point[not loops.swapped], chunk.k, chunk.depth,
        block.columns.stored_block * s.packer.panel_count + block.columns.within // loops.width,
        pieces(block.columns.count, loops.width), block.scratch + loops.staged_b_at, loops.panel_bytes,
        loops.b.staged_bytes,
    )
    s.packer.pack_region(&region, block.scratch + loops.packer_at)


cdef void add_columns(Stager s, const Block* block, const Chunk* chunk, const char* b) noexcept nogil:
    cdef const Loops* loops = s.loops
    cdef int32_t ones = 0x01010101
    cdef BrgemmArgs args
    args.a, args.b, args.batch, args.k = <char*>&ones, b, 1, pieces(chunk.depth, loops.group)
    args.resume = args.suspend = block.partial
    if block.columns.count == loops.b.step:
        s.full_adder.native.call(&args)
    else:
        s.last_adder.native.call(&args)
