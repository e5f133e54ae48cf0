cimport cython
from libc.stdint cimport int64_t

from .._core.dnnlx_jit cimport Kernel
from .._core.packing cimport Packer
from .loops cimport Block, Call, Loops


cpdef enum:
    MOST_TERMS = 128  # in one kernel call


cdef struct Chunk:
    # The part of a block's sum that one kernel call adds.
    int64_t term, terms, k, depth
    const char* resume
    char* suspend
    int64_t offsets[2 * MOST_TERMS]


@cython.final
cdef class Stager:
    cdef const Loops* loops
    cdef Packer packer
    cdef Kernel full, last, full_adder, last_adder  # for A's pieces of k, and for B's blocks of columns

    cdef void stage(self, const Call* call, const Block* block, Chunk* chunk) noexcept nogil
