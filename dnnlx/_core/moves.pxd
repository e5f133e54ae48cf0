cimport cython
from libc.stdint cimport int32_t, int64_t

from .boxes cimport quotient
from .dnnlx_jit cimport Kernel
from .native cimport ReorderArgs, Run


cdef struct Box:
    # Along n, z, y and x.
    int64_t first[4]
    int64_t count[4]


cdef inline Box box_at(const int64_t* extent, const int64_t* size, const int64_t* boxes, int64_t number) noexcept nogil:
    """Of those that cut `extent` into so many `boxes` along each axis."""
    cdef Box box
    cdef int64_t outer
    cdef int axis
    for axis in range(3, -1, -1):
        outer = quotient(number, boxes[axis])
        box.first[axis], number = (number - outer * boxes[axis]) * size[axis], outer
        box.count[axis] = min(size[axis], extent[axis] - box.first[axis])
    return box


cdef struct Strides:
    # In elements; see Image.
    int64_t axes[4]
    int64_t channel, block, block_stride, start


cdef struct Held:
    # What a thread's staging buffer holds. It opens the scratch, so a new job finds `key` zero.
    int64_t key
    int64_t low[3]
    int64_t high[3]


@cython.final
cdef class Mover:
    cdef Kernel kernel
    cdef Strides src, dst
    cdef int rows, columns
    cdef int64_t src_size, src_row_bytes, dst_row_bytes
    cdef bint flat, single, woven

    cdef void copy(
        self, const char* src, int64_t src_channel, void* dst, int64_t offset, int64_t dst_channel,
        const void* const* operands, int64_t channel, int64_t channels, int64_t height, int64_t width,
    ) noexcept nogil
    cdef inline void copy_rows(self, const ReorderArgs* args) noexcept nogil


@cython.final
cdef class Source:
    cdef Mover mover
    cdef Strides image, buffer
    cdef readonly int64_t nbytes
    cdef int64_t src_size, size, x_phases, phase_stride
    cdef int64_t extent[3]
    cdef int64_t stride[3]
    cdef int64_t dilation[3]
    cdef int64_t before[3]
    cdef int64_t reach[3]
    cdef int64_t strip[3]
    cdef int mode
    cdef bint staged, padded, spare_channel

    cdef const char* origin(self, const char* src, const Box* box, int64_t channel, const char* buffer) noexcept nogil
    cdef void stage(
        self, const char* src, const Box* box, int64_t channel, int64_t channels, const int32_t* zero_points,
        int zero_byte, Held* held, char* buffer,
    ) noexcept nogil
    cdef Run* list_runs(
        self, const char* src, const Box* box, int64_t channel, int64_t channels, Run* last
    ) noexcept nogil


cdef int64_t runs_bytes(int tensors) except -1


@cython.final
cdef class Sink:
    cdef Mover mover
    cdef Strides image, buffer
    cdef readonly int64_t nbytes
    cdef int64_t size, x_phases, phase_stride
    cdef int64_t extent[3]
    cdef int64_t interleave[3]
    cdef bint staged

    cdef int64_t offset(self, const Box* box, int64_t channel) noexcept nogil
    cdef void flush(
        self, const char* buffer, const Box* box, int64_t channel, int64_t channels, void* dst,
        const void* const* operands,
    ) noexcept nogil
