# What `cimport dnnlx` gives: Brgemm as a microkernel. Compile with dnnlx.get_include() among the include directories;
# dnnlx.h, which lies there, documents the arguments.

from libc.stdint cimport int64_t, uint8_t, uintptr_t
from libc.string cimport memset


cdef extern from "dnnlx.h" nogil:
    ctypedef struct BrgemmArgs "dnnlx_brgemm_args":
        const void* handle
        void* scratch
        const void* a
        const void* b
        const int64_t* offsets
        int64_t batch
        const void* c
        void* out
        const void* bias
        const void* const* post_operands
        const int64_t* skip_rows
        const uint8_t* row_mask

    ctypedef void (*BrgemmFunction "dnnlx_brgemm_function")(const BrgemmArgs* args) noexcept nogil


cdef inline BrgemmFunction bind_brgemm(object primitive, BrgemmArgs* args) except NULL:
    """Clears `args`, sets its handle, and returns the function to call with it."""
    memset(args, 0, sizeof(BrgemmArgs))
    args.handle = <void*><uintptr_t>primitive.handle
    return <BrgemmFunction><uintptr_t>primitive.address
