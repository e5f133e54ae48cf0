from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from .._core.native cimport Output, Run
from .._core.packing cimport Packer
from .._core.moves cimport Box


cdef struct Work:
    # One phase of one task.
    Box box
    int64_t first_panel, panels  # counted across groups
    const char* tensor  # the source, for a core that finds its own input
    const char* src  # the window's origin, at the first group's first channel
    const char* weights
    const int32_t* zero_points  # of the source, for each channel
    Output output  # the box's first output, at the first panel's first channel
    char* scratch
    Run* runs  # what is left to fetch, of this box's result and the next one's source
    bint fresh  # false if this thread's last task had the same input


cdef class Core:
    cdef Packer packer
    cdef readonly int64_t scratch_bytes, table_bytes
    cdef bint keeps_scratch  # from task to task
    cdef int64_t ic, oc, panel, panels_in_group, offset, src_channel_bytes, dst_channel
    cdef int64_t box[4]
    cdef int64_t size[4]
    cdef int64_t src_steps[4]  # in bytes
    cdef int64_t dst_steps[4]  # in elements
    cdef int64_t kernel[3]
    cdef int64_t stride[3]
    cdef int64_t dilation[3]
    cdef int64_t before[3]
    cdef int64_t src_size[3]
    cdef bint skips[3]
    cdef vector[int64_t] pairs, places

    cdef bint run(self, const Work* work) noexcept nogil


cdef inline const char* to_prefetch(Core core, const Work* work, const char* following, int64_t nbytes) noexcept nogil:
    """After the last weights come the first. Fetching beyond them could take lines from another thread."""
    return following if following + nbytes <= work.weights + core.packer.sums_at else work.weights
