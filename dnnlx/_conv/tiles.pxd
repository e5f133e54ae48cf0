cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport TransformArgs
from .._core.moves cimport Box

cdef enum:
    LONGEST_SIDE = 256  # inputs of a tile along one axis

cdef enum:  # as the bits of a float32
    HUGE = 0x55000000  # 9e12: times as large a weight, the transformed products might overflow
    TINY = 0x0f000000  # 6e-30: the transforms might underflow
    OUTLIER = 6 << 23  # a factor of 64


cdef struct Side:
    # One tile along one axis.
    int64_t start  # its first output, within the box
    int outputs  # that lie within the box
    int low, high  # the inputs [low, high) are data that those outputs need; the rest count as zeros


cdef struct Cursor:
    int64_t n
    Side sides[3]


@cython.final
cdef class Tiler:
    cdef Kernel forward
    cdef int size[3]
    cdef int inputs[3]
    cdef int taps[3]
    cdef int64_t step[3]
    cdef int64_t stride[3]
    cdef int64_t dilation[3]
    cdef int64_t before[3]
    cdef int64_t src_size[3]
    cdef int64_t src_strides[3]
    cdef int64_t n_bytes, origin_bytes, channels
    cdef int kind
    cdef bint padded
    cdef string zeros
    cdef vector[int64_t] offsets  # of the inputs of a tile that has them all

    cdef void first(self, const Box* box, Cursor* tile) noexcept nogil
    cdef bint next(self, const Box* box, Cursor* tile) noexcept nogil
    cdef void locate(self, const char* src, const Cursor* tile, int64_t* table, TransformArgs* args) noexcept nogil
    cdef bint transform(
        self, const char* src, const Cursor* tile, int64_t* table, const uint32_t* masks, char* to
    ) noexcept nogil
    cdef int64_t place(
        self, const Cursor* tile, const bint* early, const int64_t* steps, int64_t* table, int* shape
    ) noexcept nogil


cdef bint is_loud(Tiler t, const char* pixel, int64_t channels, const uint32_t* masks, uint32_t least) noexcept nogil
