"""What all cores share, and the loops around the kernels of the plain sum."""

cimport cython
from libc.math cimport isfinite
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.string cimport string

import numpy as np

from ..._core.native cimport BrgemmArgs, NativeKernel, PairArgs, PairExtremes, ReorderArgs
from ..moves cimport Held, Source

from ..._core import kernels
from ..._core.dtypes import S32
from .. import staging


cdef enum:
    LINE = 64
    NOT_FINITE = 0xff00  # the least such bfloat16, as PairExtremes has it
    # The last bit of a product is 2 ** (the sum of two biased exponents - 2 * (127 + 7)), and must reach 2 ** -126.
    LEAST_EXPONENTS = 142


cdef class Core:
    """Adds a box's products to the sums. Its scratch opens with `abreast` rows that add up to the box's totals."""

    def __init__(self, plan, fetched=0, abreast=1):
        self.abreast, sums = abreast, plan.sums
        self.size, self.panel, self.fetched = sums.dtype.itemsize, sums.panel, fetched
        self.tap_size, self.panel_size = plan.part.ic * sums.panel, sums.taps * plan.part.ic * sums.panel
        if plan.stores:
            self.panel_size = sums.panel
        self.add_row = kernels.make(kernels.ReorderSpec(sums.dtype, plan.part.oc(sums), 1, sums.adding(0)))
        self.reserve(abreast * plan.part.panels * sums.panel * self.size)

    cdef int64_t reserve(self, int64_t nbytes) noexcept:
        """Returns where in the scratch."""
        cdef int64_t at = self.scratch_bytes
        self.scratch_bytes += (nbytes + LINE - 1) // LINE * LINE
        return at

    cdef bint run(self, const Work* work) noexcept nogil:
        """False, with nothing added, if the box holds a value that this core would spread or flush."""
        return False

    cdef void add_totals(self, const Work* work) noexcept nogil:
        cdef ReorderArgs args
        args.src, args.m, args.n, args.output = work.scratch, self.abreast, work.oc, adding_to(&work.totals, 0)
        self.add_row.native.call(&args)


cdef class TapCore(Core):
    """Reads the windows `x` and `dy` tap by tap."""

    def __init__(self, plan, x, dy, taps, *more):
        Core.__init__(self, plan, *more)
        for axis in range(3):
            for offset, low, high in taps[axis]:
                self.taps[axis].push_back(Tap(offset, low, high))
        self.x_steps = [step * x.image.dtype.itemsize for step in x.steps]
        self.dy_steps = [step * dy.image.dtype.itemsize for step in dy.steps]
        self.table_bytes = sizeof(Tap) * sum(map(len, taps))


cdef Tap EVERYWHERE = Tap(0, 0, 1LL << 62)


cdef class DirectCore(TapCore):
    """One brgemm call for each tap and panel, whose batch is the rows of the box."""

    cdef NativeKernel products[2]  # for a whole panel and for a narrow one
    cdef NativeKernel column_sums[2]  # for a whole part and for a narrow one
    cdef int64_t part_oc, table_at
    cdef bint folds, multiplies_padding
    cdef string one

    def __init__(self, plan, x, dy, taps, calls):
        TapCore.__init__(self, plan, x, dy, taps, calls.fetched, calls.abreast)
        for i in range(2):
            self.products[i] = (<Kernel>kernels.make(calls.products[i])).native
            self.column_sums[i] = (<Kernel>kernels.make(calls.column_sums[i])).native
        self.folds, self.multiplies_padding = calls.folds, calls.multiplies_padding
        self.part_oc = plan.part.oc(plan.sums)
        self.one = np.ones(calls.products[0].dot.group, calls.products[0].dot.a_dtype).tobytes()
        self.table_at = self.reserve(16 * plan.box[0] * plan.box[1] * plan.box[2])

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef BrgemmArgs args
        cdef size_t z, y
        cdef int64_t at = 0, c
        args.offsets = <int64_t*>(work.scratch + self.table_at)
        if work.totals or self.multiplies_padding:
            args.a, args.b, args.k = self.one.data(), work.dy, work.box.count[3] // self.abreast
            args.batch = self.list_rows(work, &EVERYWHERE, &EVERYWHERE, False)
            args.output = Output(work.scratch, NULL, 0, 0, 0)
            self.column_sums[work.oc < self.part_oc].call(&args)
        for c in range(self.abreast * work.oc if self.multiplies_padding else 0):
            if not isfinite((<float*>work.scratch)[c]):
                return False
        if work.totals:
            self.add_totals(work)
        for z in range(self.taps[0].size()):
            for y in range(self.taps[1].size()):
                args.batch = self.list_rows(work, &self.taps[0][z], &self.taps[1][y], True)
                if args.batch:
                    self.multiply(work, &args, at)
                at += self.taps[2].size() * self.tap_size
        return True

    @cython.final
    cdef int64_t list_rows(self, const Work* work, const Tap* z_tap, const Tap* y_tap, bint with_x) noexcept nogil:
        cdef int64_t* pair = <int64_t*>(work.scratch + self.table_at)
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
    cdef void multiply(self, const Work* work, BrgemmArgs* args, int64_t at) noexcept nogil:
        """All taps along x."""
        cdef int64_t panel, tap, low, count
        for panel in range(panels_of(self, work)):
            if self.folds:
                self.multiply_folded(work, args, at, panel)
            for tap in range(0 if self.folds else <int64_t>self.taps[2].size()):
                count = clip(&self.taps[2][tap], &work.box, 3, &low)
                self.multiply_run(work, args, at, panel, tap, 1, low, count)

    @cython.final
    cdef void multiply_folded(self, const Work* work, BrgemmArgs* args, int64_t at, int64_t panel) noexcept nogil:
        """One call for each run of pixels that meet x at the same taps. Later taps start and end earlier."""
        cdef int64_t origin = work.box.first[3], x = origin, end, first = self.taps[2].size(), last = first
        while x < origin + work.box.count[3]:
            while first and self.taps[2][first - 1].low <= x:
                first -= 1
            while last and self.taps[2][last - 1].high <= x:
                last -= 1
            end = min(origin + work.box.count[3], self.taps[2][first - 1].low if first else EVERYWHERE.high)
            end = min(end, self.taps[2][last - 1].high if last else end)
            self.multiply_run(work, args, at, panel, first, last - first, x - origin, end - x)
            x = end

    @cython.final
    cdef inline void multiply_run(
        self, const Work* work, BrgemmArgs* args, int64_t at, int64_t panel, int64_t tap, int64_t taps, int64_t low,
        int64_t pixels,
    ) noexcept nogil:
        if taps > 0 and pixels:
            args.m, args.k, args.a = work.ic * taps, pixels, work.x + self.taps[2][tap].offset + low * self.x_steps[3]
            args.b = work.dy + panel * self.panel * self.size + low * self.dy_steps[3]
            args.output = adding_to(&work.sums, panel * self.panel_size + at + tap * self.tap_size)
            args.prefetch = prefetch_for(self, work, args.batch * pixels)
            self.products[is_narrow(self, work, panel)].call(args)


def byte_steps(image):
    """Along n, z, y, x and c."""
    return [image.dtype.itemsize * step for step in (image.n_stride, *image.strides, image.c_stride)]


@cython.final
cdef class Pairer:
    """Interleaves the windows of a box's two halves, so that a tap moves both members of a pair alike.

    The words keep the order of the source. If the core wants another, they are transposed afterwards.
    """

    cdef NativeKernel kernels[4]  # by the halves that are present, a bit for each
    cdef Source transposer
    cdef readonly int64_t nbytes
    cdef int64_t words_bytes
    cdef int64_t src_steps[5]
    cdef int64_t dst_steps[5]
    cdef int64_t size[4]
    cdef int64_t stride[4]
    cdef int64_t before[4]
    cdef int64_t reach[4]
    cdef int order[3]  # of the last three axes, adjacent elements first

    def __init__(self, problem, source, words, wanted):
        for halves in range(4):
            self.kernels[halves] = (<Kernel>kernels.make(kernels.PairSpec(halves % 2 > 0, halves > 1))).native
        self.src_steps = byte_steps(source.image)
        self.dst_steps = byte_steps(words.image)
        self.size, self.stride = [problem.src.n, *problem.src.size], [1, *source.stride]
        self.before, self.reach = [0, *source.before], [1, *source.reach]
        order = [4, 3, 2] if words.image.c_stride == 1 else [3, 2, 4]
        self.order = order
        self.nbytes = self.words_bytes = staging.buffer_bytes(words.image)
        if wanted != words:  # which hold the padding already
            self.transposer = Source(
                words.image, wanted._replace(before=(0, 0, 0)), "zeros",
                lambda stride, _: kernels.plain_store(S32, S32, stride),
            )
            self.nbytes += self.transposer.nbytes

    cdef int pair(self, const char* src, const Box* halves, int64_t channels, char* dst) noexcept nogil:
        """Returns the least biased exponent of what is not zero, or -1 if something is not finite.

        What a half lacks, padding included, becomes zero.
        """
        cdef Box held[2]  # of each half's window
        cdef Box block
        cdef PairExtremes extremes
        cdef PairArgs args
        cdef int64_t extent[4]
        cdef int64_t start, length, apart = 0
        cdef int axis, half, i, least = 0xfffe, greatest = 0
        for axis in range(4):
            apart += (halves[1].first[axis] - halves[0].first[axis]) * self.stride[axis] * self.src_steps[axis]
            for half in range(1, -1, -1):
                start = halves[half].first[axis] * self.stride[axis] - self.before[axis]
                extent[axis] = (halves[half].count[axis] - 1) * self.stride[axis] + self.reach[axis]
                length = min(self.size[axis] - start, extent[axis]) if halves[half].count[axis] else 0
                held[half].first[axis] = max(-start, 0)
                held[half].count[axis] = max(length - held[half].first[axis], 0)
        memset(extremes.least, 0xff, sizeof(extremes.least))
        memset(extremes.greatest, 0, sizeof(extremes.greatest))
        args.first, args.second, args.dst, args.extremes = src, src + apart, dst, &extremes
        self.cut(args, held, extent, channels, &block, 0, 3)
        for i in range(32):
            least, greatest = min(least, extremes.least[i]), max(greatest, extremes.greatest[i])
        return (least + 1) >> 8 if greatest < NOT_FINITE else -1

    cdef void cut(
        self, PairArgs args, const Box* held, const int64_t* extent, int64_t channels, Box* block, int axis, int halves
    ) noexcept nogil:
        """Cuts the window into blocks that each half holds wholly or not at all."""
        cdef int64_t at = 0, end, low, high
        cdef int half, present
        if axis == 4:
            self.pair_block(&args, block, channels, &self.kernels[halves])
            return
        while at < extent[axis]:
            end, present = extent[axis] if axis > 1 else at + 1, 0
            for half in range(2):
                low, high = held[half].first[axis], held[half].first[axis] + held[half].count[axis]
                present |= (low <= at < high) << half
                if at < high and halves >> half & 1:
                    end = min(end, low if at < low else high)
            block.first[axis], block.count[axis] = at, end - at
            self.cut(args, held, extent, channels, block, axis + 1, halves & present)
            at = end

    cdef void pair_block(self, PairArgs* args, const Box* block, int64_t channels, NativeKernel* kernel) noexcept nogil:
        cdef int64_t[5] count = [1, 1, block.count[2], block.count[3], channels]
        cdef int inner = self.order[0], rows = self.order[1], outer = self.order[2], axis
        cdef int64_t _
        for axis in range(4):
            self.advance(args, axis, block.first[axis])
        args.n = count[inner]
        if count[rows] == 1 or (self.src_steps[rows] == 2 * args.n and self.dst_steps[rows] == 4 * args.n):
            args.n, count[rows], rows, outer = args.n * count[rows], 1, outer, rows
        args.m, args.src_stride, args.dst_stride = count[rows], self.src_steps[rows], self.dst_steps[rows]
        for _ in range(count[outer]):
            kernel.call(args)
            self.advance(args, outer, 1)

    cdef inline void advance(self, PairArgs* args, int axis, int64_t count) noexcept nogil:
        args.first += count * self.src_steps[axis]
        args.second += count * self.src_steps[axis]
        args.dst += count * self.dst_steps[axis]

    cdef const char* arranged(self, char* words, const Box* box, int64_t channels) noexcept nogil:
        cdef Held held
        if self.transposer is None:
            return words
        held.key = 0
        self.transposer.stage(words, box, 0, channels, NULL, 0, &held, words + self.words_bytes)
        return words + self.words_bytes


@cython.final
cdef class PairedCore(DirectCore):
    """For instructions that multiply two pixels of bfloat16 at once, and take denormals for zero."""

    cdef Pairer x, dy
    cdef int axis
    cdef int64_t x_at, dy_at

    def __init__(self, plan, x, dy, taps, calls, int axis, Pairer x_pairer, Pairer dy_pairer):
        DirectCore.__init__(self, plan, x, dy, taps, calls)
        self.axis, self.x, self.dy = axis, x_pairer, dy_pairer
        self.x_at, self.dy_at = self.reserve(x_pairer.nbytes), self.reserve(dy_pairer.nbytes)

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef Work paired = work[0]
        cdef Box halves[2]
        cdef int axis, x_least, dy_least
        halves[0] = halves[1] = work.box
        halves[1].count[self.axis] //= 2
        halves[0].count[self.axis] -= halves[1].count[self.axis]
        halves[1].first[self.axis] += halves[0].count[self.axis]
        x_least = min(self.x.pair(work.x, halves, work.ic, work.scratch + self.x_at), 127)  # the bias multiplies by 1
        dy_least = self.dy.pair(work.dy, halves, work.oc, work.scratch + self.dy_at)
        if min(x_least, dy_least) < (0 if work.flushes else 1):
            return False
        if x_least + dy_least < LEAST_EXPONENTS and not work.flushes:
            return False
        for axis in range(4):
            paired.box.first[axis], paired.box.count[axis] = 0, halves[0].count[axis]
        paired.x = self.x.arranged(work.scratch + self.x_at, &paired.box, work.ic)
        paired.dy = self.dy.arranged(work.scratch + self.dy_at, &paired.box, work.oc)
        return DirectCore.run(self, &paired)
