cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from .dnnlx_jit cimport Kernel, Memory
from .native cimport Task


@cython.final
cdef class Packed:
    cdef Memory memory
    cdef char* data
    cdef const int32_t* column_sums
    cdef bint finite, uneven
    cdef object zero_point


cdef struct Region:
    # Of each term, which starts at w + offsets[2 * term]: steps of k, and panels counted across matrices.
    const char* w
    const int64_t* offsets
    int64_t terms
    const int32_t* zero_point
    int64_t first, depth, panel, panels
    char* to
    int64_t panel_bytes, term_bytes  # from one to the next in `to`


cdef struct Stage:
    Task task
    int64_t count
    double nanoseconds


cdef class Packer:
    cdef readonly object panels
    cdef readonly int64_t step_bytes, point_bytes, panel_bytes, nbytes
    cdef str key
    cdef object src_type, arrange, admits
    cdef Kernel fetch, finish, finish_last, survey
    cdef vector[int64_t] taps
    cdef vector[Stage] stages
    cdef int64_t src_size, size, group, columns, depth, width, matrices, panel_count, stored_taps, merge, points
    cdef int64_t word, band, bands, slice_steps
    cdef int64_t column_stride, k_stride, matrix_stride, zero_point_stride, fetch_depth, fetches, sums_at, scratch_bytes
    cdef bint rows_of_k, transforms, sums_columns

    @cython.final
    cdef Packed pack(self, object w, object zero_point)
    cdef int fill(self, Packed packed, object w) except -1

    @cython.final
    cdef bint pack_alone(self, const char* w, char* packed, char* scratch) noexcept nogil

    @cython.final
    cdef void pack_panel(self, const char* w, int64_t panel, char* to, char* scratch) noexcept nogil

    @cython.final
    cdef void pack_region(self, const Region* region, char* scratch) noexcept nogil
