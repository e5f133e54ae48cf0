"""One task: the spectra of a box's input channels, their products with the filters', and the way back."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport ButterflyArgs
from ..cores cimport Core, Work
from .guard cimport Field, Suspects, direct_sum, find_faint, find_quiet, index_of, is_mostly_whole
from .transform cimport SPECTRUM_AT, Filter, Spectra, Transform, real

from ..._core import kernels
from ..._core.sizes import round_up
from . import passes

cdef int64_t SCANNED = passes.SCANNED
cdef int64_t TERMS = 4  # input channels that one call multiplies; the first takes the odd ones
cdef int64_t MOST_SUSPECTS = 1024, CORNER_SUSPECTS = 16  # the latter have windows that are mostly padding
cdef double QUIET = 1 / 32.0  # of the largest value in a channel of the window
cdef double FAINT = 64  # roundings of a box's sums at their largest; errors measure up to 28
cdef int64_t SUSPECTED = 32  # outputs for each suspect, which costs as much as 24 of a direct plan


cdef struct Channel:
    double largest
    bint whole


cdef struct Analysis:
    # Of one group's window. It opens the scratch.
    bint usable, transformed
    Suspects quiet
    Channel* channels


@cython.final
cdef class FourierCore(Core):
    cdef Spectra spectra
    cdef Transform transform
    cdef Kernel multiply, multiply_add
    cdef Field whole_box
    cdef int64_t suspects, suspects_at, spectra_at, passes_at
    cdef double faint
    cdef bint pads_zeros

    def finish(self, request, plan):
        dtype, shape, window = request.sums, plan.detail, plan.window.image
        self.spectra, self.pads_zeros = self.packer, request.problem.padding_mode == "zeros"
        self.transform, self.faint = self.spectra.transform, FAINT * 2.0 ** (-53 if dtype.itemsize == 8 else -24)
        strides = window.c_stride, self.spectra.filter_bytes // dtype.itemsize
        self.multiply = kernels.make(passes.product(dtype, shape, (self.ic - 1) % TERMS + 1, strides, False))
        if self.ic > TERMS:
            self.multiply_add = kernels.make(passes.product(dtype, shape, TERMS, strides, True))
        self.whole_box.kernel, self.whole_box.strides = self.kernel, window.strides
        self.suspects = min(self.box[1] * self.box[2] * self.box[3] // SUSPECTED, MOST_SUSPECTS) + CORNER_SUSPECTS
        self.suspects_at = sizeof(Analysis) + self.ic * sizeof(Channel)
        self.spectra_at = round_up(self.suspects_at + 8 * self.suspects, 64)
        self.passes_at = self.spectra_at + self.ic * self.src_channel_bytes
        self.scratch_bytes, self.keeps_scratch = self.passes_at + self.transform.scratch_bytes, True
        self.table_bytes = self.transform.table_bytes + 16 * self.spectra.places.size()
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        if self.transform.size == 8:
            return run_channels(self, work, <double*>work.src)
        return run_channels(self, work, <float*>work.src)


cdef bint run_channels(FourierCore c, const Work* work, real* window) noexcept nogil:
    cdef int64_t end = work.first_panel + work.panels, channel, first = work.output.column
    cdef Field field = field_of(c, work)
    cdef real* sums = <real*>work.output.dst
    if work.fresh:
        analyse(c, work, &field, window)
    for channel in range(first, end // c.panels_in_group * c.oc + end % c.panels_in_group * c.panel):
        if channel > first and channel % c.oc == 0:
            window += c.ic * c.src_channel_bytes // sizeof(real)
            analyse(c, work, &field, window)
        if not (<Analysis*>work.scratch).usable or not synthesize(c, work, &field, window, channel, sums):
            return False
        sums += c.dst_channel
    return True


cdef Field field_of(FourierCore c, const Work* work) noexcept nogil:
    cdef Field f = c.whole_box
    cdef int64_t start, length
    cdef int axis
    for axis in range(3):
        f.outputs.end[axis] = (work.box.count[1 + axis] - 1) * c.stride[axis] + 1
        start = work.box.first[1 + axis] * c.stride[axis] - c.before[axis]
        length = f.outputs.end[axis] + f.kernel[axis] - 1
        f.data.first[axis] = max(-start, 0) if c.pads_zeros else 0
        f.data.end[axis] = min(c.src_size[axis] - start, length) if c.pads_zeros else length
    return f


cdef void clear_rest(const Field* f, real* signal, int64_t length) noexcept nogil:
    """Staging leaves what earlier boxes put beside this one's window, and a transform would mix that in."""
    cdef int64_t width = f.outputs.end[2] + f.kernel[2] - 1, done = 0, z, y, start
    for z in range(f.outputs.end[0] + f.kernel[0] - 1):
        for y in range(f.outputs.end[1] + f.kernel[1] - 1):
            start = index_of(f, z, y, 0)
            if start > done:
                memset(signal + done, 0, (start - done) * sizeof(real))
            done = start + width
    memset(signal + done, 0, (length - done) * sizeof(real))


cdef void analyse(FourierCore c, const Work* work, const Field* f, real* window) noexcept nogil:
    cdef Analysis* found = <Analysis*>work.scratch
    cdef int64_t products = (c.suspects - CORNER_SUSPECTS + 2) * c.spectra.places.size(), i
    cdef double largest
    cdef real* signal
    found.usable, found.transformed, found.channels = False, False, <Channel*>(found + 1)
    found.quiet = Suspects(0, c.suspects, products, <int64_t*>(work.scratch + c.suspects_at))
    for i in range(c.ic):
        signal = <real*>(<char*>window + i * c.src_channel_bytes)
        clear_rest(f, signal, c.transform.length)
        largest = c.transform.largest(<char*>signal, work.scratch + c.passes_at)
        if largest != 0 and not (
            c.spectra.smallest <= largest <= c.spectra.largest
            and find_quiet(f, signal, &f.outputs, largest * QUIET, &found.quiet)
        ):
            return
        found.channels[i] = Channel(largest, is_mostly_whole(signal, c.transform.length))
    found.usable = True


cdef inline const Filter* filter_of(FourierCore c, const Work* work, int64_t channel, int64_t i) noexcept nogil:
    return <const Filter*>(work.weights + (channel * c.ic + i) * c.spectra.filter_bytes)


cdef void convolve(FourierCore c, const Work* work, const char* window, int64_t channel, char* sums) noexcept nogil:
    cdef int64_t leaf, i, at
    cdef ButterflyArgs args
    for i in range(0 if (<Analysis*>work.scratch).transformed else c.ic):
        at = i * c.src_channel_bytes
        c.transform.forward(window + at, work.scratch + c.spectra_at + at, work.scratch + c.passes_at)
    (<Analysis*>work.scratch).transformed = True
    for leaf in range(c.transform.leaves):
        at, i = leaf * c.transform.leaf * c.transform.size, 0
        while i < c.ic:
            args.src, args.dst = work.scratch + c.spectra_at + i * c.src_channel_bytes + at, sums + at
            args.factors = <const char*>filter_of(c, work, channel, i) + SPECTRUM_AT + at
            (&c.multiply_add.native if i else &c.multiply.native).call(&args)
            i += (c.ic - i - 1) % TERMS + 1
        c.transform.inverse_leaf(sums, leaf, work.scratch + c.passes_at)
    c.transform.inverse_wide(sums)


cdef bint synthesize(
    FourierCore c, const Work* work, const Field* f, const real* window, int64_t channel, real* sums
) noexcept nogil:
    """One output channel; false if it has too many suspects, or if the direct sum would be exact."""
    cdef Suspects suspects = (<Analysis*>work.scratch).quiet
    cdef const Channel* channels = (<Analysis*>work.scratch).channels
    cdef int64_t step = c.src_channel_bytes // sizeof(real), length = c.transform.length, i, number
    cdef real* extremes = <real*>(work.scratch + c.passes_at)
    cdef const real* taps
    cdef double bound = 0, gain, total
    cdef bint exact = True, empty = True
    for i in range(c.ic):
        if channels[i].largest and (gain := filter_of(c, work, channel, i).gain):
            bound, empty = bound + channels[i].largest * gain, False
            exact &= channels[i].whole and filter_of(c, work, channel, i).coarse
    if empty:
        memset(sums, 0, c.transform.nbytes)
        return True
    if exact or bound < c.spectra.smallest:
        return False
    convolve(c, work, <const char*>window, channel, <char*>sums)
    bound = max(bound, c.transform.largest(<char*>sums, <char*>extremes))  # a matched filter's peak is higher
    if not find_faint(f, sums, extremes + length // SCANNED, c.transform.lanes, SCANNED, bound * c.faint, &suspects):
        return False
    for number in range(suspects.count):
        total = 0
        for i in range(c.ic):
            taps = <const real*>(<const char*>filter_of(c, work, channel, i) + SPECTRUM_AT) + length
            total += direct_sum(f, window + i * step, taps, suspects.indices[number])
        sums[suspects.indices[number]] = total
    return True
