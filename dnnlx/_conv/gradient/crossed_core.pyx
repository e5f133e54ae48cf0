"""One box on crossed products: balances dy and each tap of x, checks their magnitudes, and multiplies."""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from ..._core.boxes cimport pieces
from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport BalanceColumnsArgs, BrgemmArgs, Magnitudes, NativeKernel
from .cores cimport TapCore, Work, adding_to, dot, is_narrow, panels_of

cdef uint32_t LEAST = (127 - 60) << 23, GREATEST = (127 + 50) << 23  # so that no product of scales leaves the range
cdef uint32_t OUTLIER = 6 << 23  # a factor of 64
cdef uint32_t FAINT = 9 << 23  # 512: after a ReLU, some channel is often a hundred times below the rest


cdef struct Operand:
    NativeKernel* kernels  # for a whole part and for a narrow one
    int64_t* steps
    int64_t channels, block_bytes, tap_bytes, at
    bint guarded


cdef inline bint admits(const Magnitudes* sizes, bint guarded) noexcept nogil:
    """A channel's largest value sets the rounding error of all its sums, even where zeros of dy hide it. So a fill
    value in x must be refused. It leaves some pixel or some other channel far below it.
    """
    if sizes.largest > GREATEST or sizes.least_column < LEAST:
        return False
    return not guarded or min(sizes.least_row + OUTLIER, sizes.least_column + FAINT) >= sizes.largest


@cython.final
cdef class CrossedCore(TapCore):
    cdef NativeKernel kernels[6]  # balance x, balance dy and multiply; each for a whole part or panel and for the last
    cdef vector[int64_t] offsets  # of the taps
    cdef Operand x, dy
    cdef int64_t rows, row_stride, table_at

    def __init__(self, plan, offsets, specs, kernels):
        TapCore.__init__(self, plan, plan.x, plan.dy, [(), (), ()], specs[4].run_lines)
        for i in range(6):
            self.kernels[i] = (<Kernel>kernels[i]).native
        self.offsets, self.rows, self.row_stride = offsets, specs[0].width, specs[4].epilogue.row_stride
        self.reserve(4 * specs[0].n)  # the totals of x, which those of dy overwrite
        self.x = self.operand(specs[0], &self.kernels[0], self.x_steps, len(offsets), not plan.swapped)
        self.dy = self.operand(specs[2], &self.kernels[2], self.dy_steps, 1, plan.swapped)
        self.table_at = self.reserve(8 * plan.box[0] * plan.box[1] * plan.box[2] * plan.box[3])

    cdef Operand operand(self, spec, NativeKernel* kernels, int64_t* steps, int64_t taps, bint guarded):
        cdef int64_t tap_bytes = pieces(spec.n, spec.width) * spec.block_stride
        return Operand(kernels, steps, spec.n, spec.block_stride, tap_bytes, self.reserve(taps * tap_bytes), guarded)

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t panel, tap, taps = self.offsets.size()
        for tap in range(taps):
            if not self.balance(work, &self.x, work.x + self.offsets[tap], work.ic, tap):
                return False
        if not self.balance(work, &self.dy, work.dy, work.oc, 0):
            return False
        if work.totals:
            self.add_totals(work)
        for panel in range(panels_of(self, work)):
            for tap in range(taps):
                self.multiply(work, panel, tap)
        return True

    cdef bint balance(
        self, const Work* work, const Operand* o, const char* src, int64_t channels, int64_t tap
    ) noexcept nogil:
        cdef int64_t* offsets = <int64_t*>(work.scratch + self.table_at)
        cdef char* dst = work.scratch + o.at + tap * o.tap_bytes
        cdef Magnitudes sizes
        cdef BalanceColumnsArgs args = BalanceColumnsArgs(src, offsets, 0, dst, <float*>work.scratch, &sizes)
        cdef int64_t n, z, y, x, row, width = work.box.count[3], step = o.steps[3]
        for n in range(work.box.count[0]):
            for z in range(work.box.count[1]):
                for y in range(work.box.count[2]):
                    row = dot(o.steps, n, z, y)
                    for x in range(width):
                        offsets[x] = row + x * step
                    offsets, args.k = offsets + width, args.k + width
        o.kernels[channels < o.channels].call(&args)
        return admits(&sizes, o.guarded)

    cdef void multiply(self, const Work* work, int64_t panel, int64_t tap) noexcept nogil:
        """Each block opens with two rows of terms."""
        cdef int64_t block, at = panel * self.panel_size + tap * self.tap_size
        cdef BrgemmArgs args
        args.batch, args.k = 1, work.box.count[0] * work.box.count[1] * work.box.count[2] * work.box.count[3]
        args.runs, args.column_terms = work.runs, work.scratch + self.dy.at + panel * self.dy.block_bytes
        args.a = work.scratch + self.x.at + tap * self.x.tap_bytes + 8 * self.rows
        args.b = args.column_terms + 8 * self.panel
        for block in range(pieces(work.ic, self.rows)):
            args.m = min(self.rows, work.ic - block * self.rows)
            args.output = adding_to(&work.sums, at + block * self.rows * self.row_stride)
            self.kernels[4 + is_narrow(self, work, panel)].call(&args)
            args.a += self.x.block_bytes
