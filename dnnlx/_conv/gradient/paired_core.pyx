"""Pairs a box's bfloat16 pixels for the plain sum, and checks that the CPU's products of pairs get them right."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from ..._core.dnnlx_jit cimport Kernel
from ..._core.denormals cimport LEAST_EXPONENTS
from ..._core.native cimport NativeKernel, PairArgs, PairExtremes
from ..._core.moves cimport Box, Held, Source
from .cores cimport DirectCore, Work

from ..._core import kernels
from ..._core.dtypes import S32
from ..._core import staging
from .cores import byte_steps

cdef enum:
    NOT_FINITE = 0xff00  # the least such bfloat16, as PairExtremes has it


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
        paired.box = halves[0]
        return DirectCore.run(self, &paired)
