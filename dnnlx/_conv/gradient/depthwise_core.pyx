"""The loops around the correlate kernel."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.vector cimport vector

from ..._core.boxes cimport pieces
from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport BrgemmArgs, CorrelateArgs, NativeKernel
from .cores cimport Tap, TapCore, Work, adding_to, clip, dot

cdef double ONE_DOUBLE = 1
cdef float ONE_FLOAT = 1


cdef class CorrelatingCore(TapCore):
    """Its kernels walk along one axis, for `together` taps of that axis and up to `bands` of another."""

    cdef vector[NativeKernel] kernels  # by stretch of boxes, block of taps, and number of bands
    cdef vector[int64_t] stretches
    cdef int64_t bands, together, blocks

    def __init__(self, plan, taps, block, stretches, kernels):
        cdef Kernel kernel
        TapCore.__init__(self, plan, plan.x, plan.dy, taps)
        (self.bands, self.together), self.stretches = block, stretches
        self.blocks = len(kernels) // len(stretches) // (self.bands + 1)
        for kernel in kernels:
            self.kernels.push_back(kernel.native)

    @cython.final
    cdef const NativeKernel* kernels_from(self, int64_t first) noexcept nogil:
        cdef int64_t stretch = self.stretches.size() - 1
        while self.stretches[stretch] > first:
            stretch -= 1
        return &self.kernels[stretch * self.blocks * (self.bands + 1)]

    @cython.final
    cdef inline void correlate(
        self, const NativeKernel* kernels, int64_t bands, CorrelateArgs* args, int64_t tap_bytes
    ) noexcept nogil:
        """All blocks of taps. Only the first call sums the totals."""
        cdef int64_t block
        for block in range(self.blocks):
            kernels[block * (self.bands + 1) + bands].call(args)
            args.sums += self.together * tap_bytes
            args.totals = NULL


@cython.final
cdef class DepthwiseCore(CorrelatingCore):
    """Lanes are channels. A call takes a few rows of dy that meet x at the same taps."""

    cdef int64_t most_rows, group
    cdef int64_t x_ahead, dy_ahead  # from a call's input to what it fetches

    def __init__(self, plan, taps, block, stretches, kernels, most_rows, bint fetches):
        CorrelatingCore.__init__(self, plan, taps, block, stretches, kernels)
        self.most_rows, self.group, self.fetches = most_rows, plan.sums.ic, fetches
        # The first row of x that a row of dy does not share with the one before.
        first_new = max(taps[1][-1].offset - self.x_steps[2] + self.x_steps[2] // plan.x.stride[1], 0)
        axis, count = (2, most_rows) if plan.request.problem.extent[2] > 1 else (3, plan.box[3])
        self.x_ahead, self.dy_ahead = first_new + count * self.x_steps[axis], count * self.dy_steps[axis]

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef const NativeKernel* kernels = self.kernels_from(work.box.first[3])
        cdef int64_t n, z, y
        for n in range(work.box.count[0]):
            for z in range(work.box.count[1]):
                y = 0
                while y < work.box.count[2]:
                    y += self.sum_rows(work, kernels, n, z, y)
        return True

    cdef int64_t sum_rows(
        self, const Work* work, const NativeKernel* kernels, int64_t n, int64_t z, int64_t y
    ) noexcept nogil:
        """Returns how many rows it took."""
        cdef int64_t height = self.taps[1].size(), low = height, high = 0, row = work.box.first[2] + y
        cdef int64_t k, band, bands, tap_bytes = self.tap_size * self.size, member
        cdef const char* x = work.x + dot(self.x_steps, n, z, y)
        cdef const Tap* tap
        cdef CorrelateArgs args
        args.rows, args.n, args.member = min(self.most_rows, work.box.count[2] - y), work.oc, 0
        args.b, args.totals, args.runs = work.dy + dot(self.dy_steps, n, z, y), work.totals, work.runs
        for k in range(height):
            tap = &self.taps[1][k]
            if tap.low <= row < tap.high:
                low, high = min(low, k), k + 1
            if row < max(tap.low, tap.high):
                args.rows = min(args.rows, (tap.low if row < tap.low else tap.high) - row)
        args.a_ahead, args.b_ahead = x, args.b + self.dy_ahead
        for k in range(<int64_t>self.taps[0].size()):
            tap, band = &self.taps[0][k], low
            while band < high and tap.low <= work.box.first[1] + z < tap.high:
                bands, args.a = min(self.bands, high - band), x + tap.offset + self.taps[1][band].offset
                args.a_ahead = x + tap.offset + self.x_ahead
                for member in range(self.group):
                    args.sums = work.sums + (k * height + band) * self.taps[2].size() * tap_bytes
                    args.sums, args.member = args.sums + member * self.panel * self.size, member
                    self.correlate(kernels, bands, &args, tap_bytes)
                band += bands
        if args.totals:
            kernels[0].call(&args)
        return args.rows


@cython.final
cdef class PlanarCore(CorrelatingCore):
    """Lanes are the pixels of a row, and a call walks down one plane, into columns[channel][tap][x].

    A lane whose tap meets padding reads the neighbouring row instead. Adding up the columns leaves it out. At a
    stride of two, a band's odd lanes belong to the next tap.
    """

    cdef Kernel add_columns
    cdef int64_t row_bytes, channel_bytes, columns_at, x_plane, dy_plane, last_image, last_channel, stride

    def __init__(self, plan, taps, block, stretches, kernels, Kernel add_columns, int64_t row_bytes):
        CorrelatingCore.__init__(self, plan, taps, block, stretches, kernels)
        x, dy = plan.x.image, plan.dy.image
        self.add_columns, self.row_bytes, self.channel_bytes = add_columns, row_bytes, (plan.sums.taps + 1) * row_bytes
        self.x_plane, self.dy_plane = x.c_stride * x.dtype.itemsize, dy.c_stride * dy.dtype.itemsize
        self.last_image, self.last_channel, self.stride = x.n - 1, x.channels - 1, plan.x.stride[2]
        self.columns_at = self.reserve(plan.sums.panel * self.channel_bytes + 64)

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef const NativeKernel* kernels = self.kernels_from(work.box.first[2])
        cdef int64_t n, c, tap, low, odd, taps = self.taps[1].size() * self.taps[2].size()
        cdef char* columns = work.scratch + self.columns_at
        cdef BrgemmArgs args
        memset(columns, 0, work.oc * self.channel_bytes)
        for n in range(work.box.count[0]):
            for c in range(work.oc):
                self.sum_plane(work, kernels, n, c, columns + c * self.channel_bytes)
        args.b, args.batch, args.m = <char*>&ONE_FLOAT if self.size == 4 else <char*>&ONE_DOUBLE, 1, work.oc
        for tap in range(taps):
            args.k = clip(&self.taps[2][tap % self.taps[2].size()], &work.box, 3, &low)
            odd = tap % <int64_t>self.taps[2].size() % self.stride
            args.a = columns + (tap - odd) * self.row_bytes + (low * self.stride + odd) * self.size
            args.output = adding_to(&work.sums, tap * self.panel)
            self.add_columns.native.call(&args)
        args.a, args.k, args.output = columns + taps * self.row_bytes, work.box.count[3], adding_to(&work.totals, 0)
        self.add_columns.native.call(&args)
        return True

    cdef void sum_plane(
        self, const Work* work, const NativeKernel* kernels, int64_t n, int64_t c, char* columns
    ) noexcept nogil:
        cdef const char* x = work.x + n * self.x_steps[0] + c * self.x_plane
        cdef const char* dy = work.dy + n * self.dy_steps[0] + c * self.dy_plane
        cdef int64_t image = work.box.first[0] + n, channel = work.channel + c, width = self.taps[2].size()
        cdef int64_t tap, bands
        cdef CorrelateArgs args
        args.rows, args.n, args.b = 1, work.box.count[3] * self.stride, dy
        args.totals = columns + self.channel_bytes - self.row_bytes
        args.a_ahead, args.b_ahead = x + self.x_plane, dy + self.dy_plane
        if image == channel == 0 or (image == self.last_image and channel == self.last_channel):
            kernels[0].call(&args)
            args.totals = NULL
            for tap in range(pieces(width, self.stride)):
                self.sum_band_within_rows(work, kernels, args, x, tap * self.stride, columns)
            return
        tap = 0
        while tap < width:
            bands = min(self.bands, pieces(width - tap, self.stride))
            args.a, args.sums = x + self.taps[2][tap].offset, columns + tap * self.row_bytes
            self.correlate(kernels, bands, &args, width * self.row_bytes)
            tap += bands * self.stride

    cdef void sum_band_within_rows(
        self, const Work* work, const NativeKernel* kernels, CorrelateArgs args, const char* x, int64_t tap,
        char* columns
    ) noexcept nogil:
        """For the first and last planes, beyond which there is nothing to read."""
        cdef const char* dy = args.b
        cdef int64_t width = self.taps[2].size(), first = args.n, end = 0, odd, low, count
        for odd in range(min(self.stride, width - tap)):
            count = clip(&self.taps[2][tap + odd], &work.box, 3, &low)
            if count > 0:
                first, end = min(first, low * self.stride + odd), max(end, (low + count - 1) * self.stride + odd + 1)
        while first < end:
            args.n = 1 if first % self.stride else end - first  # an odd first lane has an element of dy to itself
            args.a = x + self.taps[2][tap].offset + first * self.x_steps[3] // self.stride
            args.b = dy + first // self.stride * self.dy_steps[3]
            args.sums = columns + tap * self.row_bytes + first * self.size
            self.correlate(kernels, 1, &args, width * self.row_bytes)
            first += args.n
