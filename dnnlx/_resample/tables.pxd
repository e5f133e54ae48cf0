cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t
from libcpp.vector cimport vector

from .._core.boxes cimport Range
from .._core.native cimport Output, Run
from .matrix cimport Band


cdef extern from "dnnlx/resample.hpp" namespace "dnnlx" nogil:
    enum:
        PICKED, MOST_LANES

    struct Tap:
        int64_t offset
        float f32
        double f64
        int16_t fixed[2]

    struct Window:
        int64_t offset
        int32_t rounds, last

    struct ResampleArgs:
        const char* src
        const char* row_table
        const char* pixel_table
        int64_t rows, pixels, n
        Output output
        Run ahead


cdef struct Form:  # as in plan.py
    int64_t tile, taps, stride, itemsize, weight_bytes, window, parts, lanes, round_bytes, taps_bytes, windows_bytes
    bint bounded, kept, repeats, even, sparse


cdef struct Piece:
    # One tile's share of an axis.
    int64_t tile
    Range read, written
    const char* table


cdef object resize_in_chunks(x, int axis, Band b)


@cython.final
cdef class Axis:
    cdef Band band
    cdef Band factors[2]  # of a Joint, whose `band` only has its sizes
    cdef Form form
    cdef int64_t tiles, scratch_bytes
    cdef vector[char] tables
    cdef vector[int64_t] starts

    cdef int64_t write_table(self, Piece* piece, char* memory) noexcept nogil
    cdef Piece piece(self, int64_t tile) noexcept nogil
    cdef int64_t needed(self, const Piece* piece, int64_t results) noexcept nogil
    cdef int64_t clusters(self, const Piece* piece) noexcept nogil
    cdef Range cluster(self, const Piece* piece, int64_t number) noexcept nogil
    cdef char* supply_table(self, Piece* piece, char* scratch) noexcept nogil
