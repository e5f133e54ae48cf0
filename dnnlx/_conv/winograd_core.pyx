"""One phase of one Winograd task: V = transformed tiles, M = V @ U at each point, output = transformed M."""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport BrgemmArgs, NativeKernel, Output, TransformArgs
from .cores cimport Core, Work, to_prefetch
from .moves cimport Box
from .tiles cimport Cursor, Tiler


@cython.final
cdef class WinogradCore(Core):
    cdef Tiler tiler
    cdef Kernel back, whole, last, late
    cdef vector[int64_t] weight_offsets  # of each point
    cdef int64_t v_row, v_point, m_point, planes, steps, slice_steps, v_at, m_at, u_at

    def finish(self, Tiler tiler, kernels, weight_offsets, strides, steps, bint overlaid):
        self.tiler, self.weight_offsets = tiler, weight_offsets
        self.planes, self.steps, self.slice_steps = steps
        self.back, self.whole, self.last, self.late = kernels
        self.v_row, self.v_point, self.m_point = strides
        # The scratch holds the count of output tiles (0 if the guard refused one), a table, M, V and any late U.
        self.m_at = 64 + (8 * max(<int64_t>tiler.offsets.size(), 2 * self.planes) + 63) // 64 * 64
        self.v_at = self.m_at + (1 if overlaid else len(weight_offsets)) * self.m_point
        self.scratch_bytes = self.u_at = self.v_at + len(weight_offsets) * self.v_point
        if self.late is not None:
            self.scratch_bytes += max(weight_offsets) + self.slice_steps * self.packer.step_bytes
        self.keeps_scratch = True
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t* tiles = <int64_t*>work.scratch
        cdef int64_t channels = min(self.panel, self.oc - work.first_panel % self.panels_in_group * self.panel)
        if work.fresh:
            tiles[0] = self.transform_input(work)
        if not tiles[0]:
            return False
        cdef const NativeKernel* kernel = &self.whole.native if channels == self.panel else &self.last.native
        if self.late is None:
            self.multiply(work, tiles[0], kernel)
        else:
            self.multiply_late(work, tiles[0], kernel)
        self.transform_output(work, channels)
        return True

    cdef int64_t transform_input(self, const Work* work) noexcept nogil:
        cdef int64_t tiles = 0, first_panel = work.first_panel - work.first_panel % self.panels_in_group
        cdef const uint32_t* masks = <const uint32_t*>(work.weights + self.packer.sums_at) + first_panel * self.ic
        cdef Box box = work.box
        cdef Cursor tile
        box.count[1] += (self.planes - 1) * self.dilation[0]
        self.tiler.first(&box, &tile)
        while self.tiler.transform(
            work.src, &tile, <int64_t*>(work.scratch + 64), masks, work.scratch + self.v_at + tiles * self.v_row
        ):
            tiles += 1
            if not self.tiler.next(&box, &tile):
                return tiles * work.box.count[1] // box.count[1]
        return 0

    cdef void multiply(self, const Work* work, int64_t tiles, const NativeKernel* kernel) noexcept nogil:
        """Each call fetches the weights of the next."""
        cdef const char* weights = work.weights + work.first_panel * self.packer.panel_bytes
        cdef int64_t points = self.weight_offsets.size(), point, k
        cdef BrgemmArgs args
        cdef int64_t* batch = <int64_t*>(work.scratch + 64)
        for k in range(self.planes):
            batch[2 * k] = k * self.dilation[0] * tiles // work.box.count[1] * self.v_row
            batch[2 * k + 1] = k * self.packer.panel_bytes // self.planes
        args.offsets, args.batch, args.m, args.suspend = batch, self.planes, tiles, NULL
        for point in range(points):
            args.output = Output(work.scratch + self.m_at + point * self.m_point, NULL, 0, 0, 0)
            k = 0
            while k < self.steps:
                args.a = work.scratch + self.v_at + point * self.v_point + 4 * k
                args.b = weights + self.weight_offsets[point] + k * self.packer.step_bytes
                args.k, args.resume = min(self.slice_steps, self.steps - k), args.output.dst if k else NULL
                k += args.k
                args.prefetch = args.b + args.k * self.packer.step_bytes
                if k == self.steps:
                    args.prefetch = weights + (
                        self.weight_offsets[point + 1] if point + 1 < points else self.packer.panel_bytes
                    )
                args.prefetch = to_prefetch(self, work, args.prefetch, args.k * self.packer.step_bytes)
                kernel.call(&args)

    cdef void multiply_late(self, const Work* work, int64_t tiles, const NativeKernel* kernel) noexcept nogil:
        """The first calls of each slice fetch the taps of the next."""
        cdef int64_t point, k = 0, nbytes
        cdef const char* following
        cdef TransformArgs taps
        cdef BrgemmArgs args
        taps.src = work.weights + work.first_panel * self.packer.panel_bytes
        taps.output = Output(work.scratch + self.u_at, NULL, 0, 0, 0)
        args.batch, args.m, args.suspend = 1, tiles, NULL
        while k < self.steps:
            args.k = min(self.slice_steps, self.steps - k)
            taps.n, nbytes = args.k * self.panel, args.k * self.packer.step_bytes
            self.late.native.call(&taps)
            taps.src += nbytes
            for point in range(<int64_t>self.weight_offsets.size()):
                args.a = work.scratch + self.v_at + point * self.v_point + 4 * k
                args.b = work.scratch + self.u_at + self.weight_offsets[point]
                args.output = Output(work.scratch + self.m_at + point * self.m_point, NULL, 0, 0, 0)
                args.resume, following = args.output.dst if k else NULL, taps.src + point * self.packer.point_bytes
                args.prefetch = to_prefetch(self, work, following, nbytes) if point < self.packer.points else args.b
                kernel.call(&args)
            k += args.k

    cdef void transform_output(self, const Work* work, int64_t channels) noexcept nogil:
        cdef int64_t* table = <int64_t*>(work.scratch + 64)
        cdef int shape = 0
        cdef TransformArgs args
        cdef Cursor tile
        args.src, args.dst_offsets, args.n, args.output = work.scratch + self.m_at, table, channels, work.output
        self.tiler.first(&work.box, &tile)
        while True:
            args.output.offset = work.output.offset + self.tiler.place(&tile, self.dst_steps, table, &shape)
            self.back.native.call(&args)
            args.src += 4 * self.panel
            if not self.tiler.next(&work.box, &tile):
                return
