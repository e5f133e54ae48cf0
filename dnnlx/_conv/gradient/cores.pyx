"""The loops around the kernels of the plain sum."""

cimport cython
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

import numpy as np

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport BrgemmArgs, CorrelateArgs, TransformArgs
from ..moves cimport Held, Source

from .. import staging


cdef class Core:
    """Adds a box's products to the sums."""

    def __init__(self, sums, kernels=()):
        cdef Kernel kernel
        for i, kernel in enumerate(kernels):
            if i < 2:
                self.products[i] = kernel.native
            else:
                self.column_sums[i - 2] = kernel.native
        self.size, self.panel, self.panel_size = sums.dtype.itemsize, sums.panel, sums.panel_size
        self.tap_size = sums.ic * sums.panel

    cdef bint run(self, const Work* work) noexcept nogil:
        """False, with nothing added, if the box holds a value that this core would spread."""
        return False


cdef struct Tap:
    # Along one axis.
    int64_t offset  # in bytes
    int64_t low, high  # the outputs for which it reads no padding


cdef Tap EVERYWHERE = Tap(0, 0, 1LL << 62)


cdef inline int64_t clip(const Tap* tap, const Box* box, int axis, int64_t* low) noexcept nogil:
    """How many of the box's outputs the tap serves, and from which on."""
    low[0] = max(tap.low - box.first[axis], 0)
    return max(min(tap.high - box.first[axis], box.count[axis]) - low[0], 0)


cdef struct Ahead:
    # What is left to fetch of the next box's x and dy.
    const char* start[2]
    int64_t left[2]


cdef inline const char* take(Ahead* ahead, int64_t nbytes, const char* otherwise) noexcept nogil:
    cdef int i = ahead.left[1] > ahead.left[0]
    if ahead.left[i] <= 0:
        return otherwise
    ahead.start[i] += nbytes
    ahead.left[i] -= nbytes
    return ahead.start[i] - nbytes


cdef class TapCore(Core):
    """Reads the windows `x` and `dy` tap by tap."""

    cdef vector[Tap] taps[3]
    cdef int64_t x_steps[4]
    cdef int64_t dy_steps[4]

    def __init__(self, sums, x, dy, taps, kernels=()):
        Core.__init__(self, sums, kernels)
        for axis in range(3):
            for offset, low, high in taps[axis]:
                self.taps[axis].push_back(Tap(offset, low, high))
        self.x_steps = [step * x.image.dtype.itemsize for step in x.steps]
        self.dy_steps = [step * dy.image.dtype.itemsize for step in dy.steps]
        self.table_bytes = sizeof(Tap) * sum(map(len, taps))


cdef class DirectCore(TapCore):
    """One brgemm call for each tap and panel, whose batch is the rows of the box."""

    cdef int64_t run_length  # taps along x that one call covers
    cdef int64_t ahead[2][2]  # see split.next_box
    cdef int64_t fetched  # bytes for each pixel of a call
    cdef string one

    def __init__(self, sums, box, x, dy, taps, bint folds, dot, kernels, ahead, fetched):
        TapCore.__init__(self, sums, x, dy, taps, kernels)
        self.ahead, self.fetched = ahead, fetched
        self.run_length, self.one = len(taps[2]) if folds else 1, np.ones(dot.group, dot.a_dtype).tobytes()
        self.scratch_bytes = (16 * box[0] * box[1] * box[2] + 63) // 64 * 64

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef BrgemmArgs args
        cdef size_t z, y
        cdef int64_t row = self.taps[2].size() * self.tap_size, at = 0
        cdef Ahead ahead
        cdef int i
        for i in range(2):
            ahead.start[i], ahead.left[i] = work.sources[i] + self.ahead[i][0], self.ahead[i][1]
        args.offsets, args.m = <int64_t*>work.scratch, work.ic * self.run_length
        for z in range(self.taps[0].size()):
            for y in range(self.taps[1].size()):
                args.batch = self.list_rows(work, &self.taps[0][z], &self.taps[1][y], True)
                if args.batch:
                    self.multiply(work, &args, at, &ahead)
                at += row
        if work.bias:
            self.sum_bias(work, &args)
        return True

    @cython.final
    cdef int64_t list_rows(self, const Work* work, const Tap* z_tap, const Tap* y_tap, bint with_x) noexcept nogil:
        cdef int64_t* pair = <int64_t*>work.scratch
        cdef int64_t n, z, y, z_low, y_low
        cdef int64_t depth = clip(z_tap, &work.box, 1, &z_low), height = clip(y_tap, &work.box, 2, &y_low)
        for n in range(work.box.count[0]):
            for z in range(z_low, z_low + depth):
                for y in range(y_low, y_low + height):
                    pair[0] = dot(self.x_steps, n, z, y) + z_tap.offset + y_tap.offset if with_x else 0
                    pair[1] = dot(self.dy_steps, n, z, y)
                    pair += 2
        return work.box.count[0] * depth * height

    @cython.final
    cdef void multiply(self, const Work* work, BrgemmArgs* args, int64_t at, Ahead* ahead) noexcept nogil:
        """All taps along x."""
        cdef int64_t panel, x, low
        for panel in range(panels_of(self, work)):
            for x in range(<int64_t>self.taps[2].size() // self.run_length):
                args.k = clip(&self.taps[2][x], &work.box, 3, &low)
                args.a = work.x + self.taps[2][x].offset + low * self.x_steps[3]
                args.b = work.dy + panel * self.panel * self.size + low * self.dy_steps[3]
                args.output = adding_to(work, panel * self.panel_size + at + x * self.tap_size)
                args.prefetch = take(ahead, args.batch * args.k * self.fetched, args.b)
                if args.k:
                    self.products[is_narrow(self, work, panel)].call(args)

    @cython.final
    cdef void sum_bias(self, const Work* work, BrgemmArgs* args) noexcept nogil:
        cdef int64_t panel
        args.a, args.k = self.one.data(), work.box.count[3]
        args.batch = self.list_rows(work, &EVERYWHERE, &EVERYWHERE, False)
        for panel in range(panels_of(self, work)):
            args.b = work.dy + panel * self.panel * self.size
            args.output = adding_to(work, (panel + 1) * self.panel_size - self.panel)
            self.column_sums[is_narrow(self, work, panel)].call(args)


@cython.final
cdef class Pairer:
    """Interleaves the windows of a box's two halves, so that a tap moves both members of a pair alike."""

    cdef Kernel interleave
    cdef string zeros
    cdef readonly int64_t nbytes
    cdef int64_t src_steps[4]  # in bytes
    cdef int64_t dst_steps[4]  # in words
    cdef int64_t size[4]
    cdef int64_t stride[4]
    cdef int64_t before[4]
    cdef int64_t reach[4]

    def __init__(self, problem, source, paired, Kernel interleave):
        self.src_steps = [2 * step for step in (source.image.n_stride, *source.image.strides)]
        self.dst_steps = [paired.image.n_stride, *paired.image.strides]
        self.size, self.stride = [problem.src.n, *problem.src.size], [1, *source.stride]
        self.before, self.reach = [0, *source.before], [1, *source.reach]
        self.interleave, self.nbytes = interleave, staging.buffer_bytes(paired.image)
        self.zeros = bytes(2 * paired.image.strides[1])

    cdef void pair(self, const char* src, const Box* halves, int64_t channels, char* dst) noexcept nogil:
        """What a half lacks, padding included, becomes zero."""
        cdef Box held[2]  # of each half's window
        cdef const char* rows[2]
        cdef int64_t extent[4]
        cdef int64_t start, length, n, z, y, apart = 0
        cdef int axis, half
        for axis in range(4):
            apart += (halves[1].first[axis] - halves[0].first[axis]) * self.stride[axis] * self.src_steps[axis]
            for half in range(1, -1, -1):
                start = halves[half].first[axis] * self.stride[axis] - self.before[axis]
                extent[axis] = (halves[half].count[axis] - 1) * self.stride[axis] + self.reach[axis]
                length = min(self.size[axis] - start, extent[axis]) if halves[half].count[axis] else 0
                held[half].first[axis] = max(-start, 0)
                held[half].count[axis] = max(length - held[half].first[axis], 0)
        for n in range(extent[0]):
            for z in range(extent[1]):
                for y in range(extent[2]):
                    for half in range(2):
                        rows[half] = src + half * apart + dot(self.src_steps, n, z, y)
                        if not (holds(held + half, 0, n) and holds(held + half, 1, z) and holds(held + half, 2, y)):
                            rows[half] = NULL
                    self.pair_row(rows, held, extent[3], channels, dst + 4 * dot(self.dst_steps, n, z, y))

    cdef void pair_row(
        self, const char** rows, const Box* held, int64_t width, int64_t channels, char* dst
    ) noexcept nogil:
        cdef const char* zeros = self.zeros.data()
        cdef bint dense = self.src_steps[3] == 2 * channels and self.dst_steps[3] == channels
        cdef int64_t offsets[2]
        cdef int64_t x = 0, end
        cdef int half
        cdef TransformArgs args
        args.src, args.src_offsets = zeros, offsets
        while x < width:
            end = width if dense else x + 1
            for half in range(2):
                offsets[half] = 0
                if rows[half] and holds(held + half, 3, x):
                    offsets[half] = rows[half] + x * self.src_steps[3] - zeros
                    end = min(end, held[half].first[3] + held[half].count[3])
                elif x < held[half].first[3]:
                    end = min(end, held[half].first[3])
            args.n, args.output = (end - x) * channels, Output(dst, NULL, x * self.dst_steps[3], 0, 0)
            self.interleave.native.call(&args)
            x = end


cdef inline int64_t dot(const int64_t* steps, int64_t n, int64_t z, int64_t y) noexcept nogil:
    return n * steps[0] + z * steps[1] + y * steps[2]


cdef inline bint holds(const Box* box, int axis, int64_t place) noexcept nogil:
    return box.first[axis] <= place < box.first[axis] + box.count[axis]


@cython.final
cdef class PairedCore(DirectCore):
    """For instructions that multiply two pixels of bfloat16 at once."""

    cdef Pairer x, dy
    cdef Source transposer
    cdef int axis
    cdef int64_t x_at, dy_at, transposed_at

    def pairing(self, int axis, Pairer x, Pairer dy, Source transposer):
        self.axis, self.x, self.dy, self.transposer = axis, x, dy, transposer
        self.x_at = self.scratch_bytes
        self.dy_at = self.x_at + x.nbytes
        self.transposed_at = self.dy_at + dy.nbytes
        self.scratch_bytes = self.transposed_at + (0 if transposer is None else transposer.nbytes)
        self.table_bytes += x.zeros.size() + dy.zeros.size()
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef Work paired = work[0]
        cdef Box halves[2]
        cdef Held held
        cdef int axis
        halves[0] = halves[1] = work.box
        halves[1].count[self.axis] //= 2
        halves[0].count[self.axis] -= halves[1].count[self.axis]
        halves[1].first[self.axis] += halves[0].count[self.axis]
        self.x.pair(work.x, halves, work.ic, work.scratch + self.x_at)
        self.dy.pair(work.dy, halves, work.oc, work.scratch + self.dy_at)
        paired.x, paired.dy = work.scratch + self.x_at, work.scratch + self.dy_at
        for axis in range(4):
            paired.box.first[axis], paired.box.count[axis] = 0, halves[0].count[axis]
        if self.transposer is not None:
            held.key = 0
            self.transposer.stage(paired.x, &paired.box, 0, work.ic, NULL, 0, &held, work.scratch + self.transposed_at)
            paired.x = work.scratch + self.transposed_at
        return DirectCore.run(self, &paired)


@cython.final
cdef class DepthwiseCore(TapCore):
    """One call for a block of taps and a few rows of dy that meet x at the same taps."""

    cdef vector[NativeKernel] kernels  # by stretch of boxes along x, block of taps along x, and number of bands
    cdef vector[int64_t] stretches
    cdef int64_t bands, together, blocks, most_rows

    def __init__(self, sums, x, dy, taps, block, stretches, kernels):
        cdef Kernel kernel
        TapCore.__init__(self, sums, x, dy, taps)
        self.bands, self.together, self.most_rows = block
        self.stretches, self.blocks = stretches, (len(taps[2]) + self.together - 1) // self.together
        for kernel in kernels:
            self.kernels.push_back(kernel.native)

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t stretch = self.stretches.size() - 1, n, z, y
        while self.stretches[stretch] > work.box.first[3]:
            stretch -= 1
        for n in range(work.box.count[0]):
            for z in range(work.box.count[1]):
                y = 0
                while y < work.box.count[2]:
                    y += self.sum_rows(work, &self.kernels[stretch * self.blocks * (self.bands + 1)], n, z, y)
        return True

    cdef int64_t sum_rows(
        self, const Work* work, const NativeKernel* kernels, int64_t n, int64_t z, int64_t y
    ) noexcept nogil:
        """Returns how many rows it took."""
        cdef int64_t height = self.taps[1].size(), low = height, high = 0, row = work.box.first[2] + y
        cdef int64_t k, band, bands, block
        cdef const char* x = work.x + dot(self.x_steps, n, z, y)
        cdef const Tap* tap
        cdef CorrelateArgs args
        args.rows, args.n = min(self.most_rows, work.box.count[2] - y), work.oc
        args.b = work.dy + dot(self.dy_steps, n, z, y)
        for k in range(height):
            tap = &self.taps[1][k]
            if tap.low <= row < tap.high:
                low, high = min(low, k), k + 1
            if row < max(tap.low, tap.high):
                args.rows = min(args.rows, (tap.low if row < tap.low else tap.high) - row)
        args.totals = work.sums + (self.panel_size - self.panel) * self.size
        args.a_ahead, args.b_ahead = x, args.b + args.rows * self.dy_steps[2]
        for k in range(<int64_t>self.taps[0].size()):
            tap, band = &self.taps[0][k], low
            while band < high and tap.low <= work.box.first[1] + z < tap.high:
                bands, args.a = min(self.bands, high - band), x + tap.offset + self.taps[1][band].offset
                args.a_ahead = x + tap.offset + self.taps[1][height - 1].offset + args.rows * self.x_steps[2]
                for block in range(self.blocks):
                    args.sums = work.sums + self.panel * self.size * (
                        (k * height + band) * self.taps[2].size() + block * self.together
                    )
                    kernels[block * (self.bands + 1) + bands].call(&args)
                    args.totals = NULL
                band += bands
        if args.totals:
            kernels[0].call(&args)
        return args.rows
