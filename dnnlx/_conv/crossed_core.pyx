"""One phase of one task on crossed products: gathers and balances each window, then multiplies slice by slice."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from .._core.boxes cimport pieces
from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport CROSS_SPAN, BalanceArgs, BrgemmArgs, NativeKernel
from .cores cimport Core, Work, to_prefetch


@cython.final
cdef class CrossedCore(Core):
    """The scratch holds whether the input was refused, then A[slice][pixel][k], then the partial sums."""

    cdef Kernel balance, whole, last
    cdef int64_t depth, slices, a_row, a_slice, partial_at, partial_row
    cdef bint flat  # a box's outputs are evenly spaced, so that one call does them all

    def finish(self, kernels, int64_t a_row, int64_t partial_row, bint flat):
        cdef int64_t pixels = self.box[0] * self.box[1] * self.box[2] * self.box[3]
        self.balance, self.whole, self.last = kernels
        self.a_row, self.a_slice, self.partial_row, self.flat = a_row, pixels * a_row, partial_row, flat
        self.slices = self.packer.panels.slices
        self.depth, self.partial_at = self.packer.points * self.ic, 64 + self.slices * self.a_slice
        self.scratch_bytes, self.keeps_scratch = self.partial_at + pixels * partial_row, True
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t panel
        if work.fresh:
            self.balance_input(work)
        if (<int32_t*>work.scratch)[0]:
            return False
        for panel in range(work.panels):
            self.multiply(work, panel)
        return True

    cdef void balance_input(self, const Work* work) noexcept nogil:
        cdef const int64_t* count = &work.box.count[0]
        cdef int64_t group = work.first_panel // self.panels_in_group, row
        cdef int64_t spans = pieces(self.depth, CROSS_SPAN)
        cdef const float* gains = <const float*>(work.weights + self.packer.sums_at) + group * spans * CROSS_SPAN
        cdef BalanceArgs args = BalanceArgs(NULL, NULL, count[3], gains, <int32_t*>work.scratch)
        args.refused[0] = 0
        for row in range(count[0] * count[1] * count[2]):
            args.src = work.src + row_offset(row, count, self.src_steps)
            args.dst = work.scratch + 64 + row * count[3] * self.a_row
            self.balance.native.call(&args)

    cdef void multiply(self, const Work* work, int64_t number) noexcept nogil:
        """For one of the task's panels."""
        cdef const int64_t* count = &work.box.count[0]
        cdef int64_t panel = work.first_panel + number, rows = count[0] * count[1] * count[2], part, row, nbytes
        cdef bint narrow = (panel + 1) % self.panels_in_group == 0
        cdef const NativeKernel* kernel = &self.last.native if narrow else &self.whole.native
        cdef const char* weights = work.weights + panel * self.packer.panel_bytes
        cdef char* partial
        cdef BrgemmArgs args
        args.batch, args.m, args.output, args.runs = 1, count[3] * (rows if self.flat else 1), work.output, work.runs
        args.output.row = args.output.column = work.output.column + number * self.panel
        rows = 1 if self.flat else rows
        for part in range(self.slices):
            args.a = work.scratch + 64 + part * self.a_slice
            args.b = weights + part * self.packer.slice_steps * self.packer.step_bytes
            args.k = min(self.packer.slice_steps, self.depth - part * self.packer.slice_steps)
            args.column_terms = weights + (self.depth + 2 * part) * self.packer.step_bytes
            nbytes = args.k * self.packer.step_bytes
            args.prefetch = to_prefetch(self, work, args.b + nbytes, nbytes)
            for row in range(rows):
                partial = work.scratch + self.partial_at + row * args.m * self.partial_row
                args.resume = partial if part else NULL
                args.suspend = partial if part + 1 < self.slices else NULL
                args.output.offset = work.output.offset + number * self.panel * self.dst_channel
                args.output.offset += row_offset(row, count, self.dst_steps)
                kernel.call(&args)
                args.a += args.m * self.a_row
                args.prefetch += nbytes // rows


cdef inline int64_t row_offset(int64_t row, const int64_t* count, const int64_t* steps) noexcept nogil:
    """Of a box's row, given the `steps` along n, z and y."""
    cdef int64_t plane = row // count[2]
    return plane // count[1] * steps[0] + plane % count[1] * steps[1] + row % count[2] * steps[2]
