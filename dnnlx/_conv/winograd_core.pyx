"""One phase of one Winograd task: V = transformed tiles, M = V @ U at each point, output = transformed M.

The last tile along y or x may have fewer outputs than the others, and then has no use for some points. The tiles are
taken in four parts, in an order that leaves each point one run of them.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport BrgemmArgs, NativeKernel, TransformArgs, plain_output
from .cores cimport Core, Work, to_prefetch
from .._core.moves cimport Box
from .tiles cimport Cursor, Tiler


cdef struct Part:
    # Tiles of one shape.
    Box box
    int64_t src, dst  # offsets from the whole box
    bint early[2]  # along y and x: the tile starts one output early, since the first needs a point of its own


cdef struct State:
    # Of the box whose tiles the scratch holds.
    bint accepted  # by the guard
    int64_t ends[4]  # output tiles, up to the end of each part
    uint32_t wanted[2]  # along y and x: a bit for each output of the short tiles


cdef enum:
    TABLE_AT = 64  # after the State


@cython.final
cdef class WinogradCore(Core):
    cdef Tiler tiler
    cdef Kernel back, whole, last, late
    cdef vector[int64_t] weight_offsets  # of each point
    cdef vector[int64_t] sums  # for each point of V, the point of M to which it adds
    cdef vector[bint] adds  # whether an earlier one has
    cdef vector[uint32_t] feeds  # for each point, along y and x: a bit for each output that needs it
    cdef int64_t trims[2]  # along y and x: a tile's size, or 1 if short tiles take every point
    cdef int64_t v_row, v_point, m_point, planes, steps, slice_steps, v_at, m_at, u_at

    def finish(self, Tiler tiler, kernels, weight_offsets, sums, feeds, trims, strides, steps, bint overlaid):
        self.tiler, self.weight_offsets, self.feeds, self.trims = tiler, weight_offsets, feeds, trims
        self.sums, self.adds = sums, [sums.index(number) < point for point, number in enumerate(sums)]
        self.planes, self.steps, self.slice_steps = steps
        self.back, self.whole, self.last, self.late = kernels
        self.v_row, self.v_point, self.m_point = strides
        # The scratch holds the State, a table, M, V and any late U.
        self.m_at = TABLE_AT + (8 * max(<int64_t>tiler.offsets.size(), 2 * self.planes) + 63) // 64 * 64
        self.v_at = self.m_at + (1 if overlaid else max(sums) + 1) * self.m_point
        self.scratch_bytes = self.u_at = self.v_at + len(weight_offsets) * self.v_point
        if self.late is not None:
            self.scratch_bytes += max(weight_offsets) + self.slice_steps * self.packer.step_bytes
        self.keeps_scratch = True
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef State* state = <State*>work.scratch
        cdef int64_t channels = min(self.panel, self.oc - work.first_panel % self.panels_in_group * self.panel)
        if work.fresh:
            state.accepted = self.transform_input(work, state)
        if not state.accepted:
            return False
        cdef const NativeKernel* kernel = &self.whole.native if channels == self.panel else &self.last.native
        if self.late is None:
            self.multiply(work, kernel)
        else:
            self.multiply_late(work, kernel)
        self.transform_output(work, channels)
        return True

    cdef bint cut(self, const Box* box, int number, Part* part) noexcept nogil:
        """The tiles that are short along both axes, along y, along neither, or along x. False if there are none."""
        cdef int64_t rest, start
        cdef int i
        part.box, part.src, part.dst, part.early = box[0], 0, 0, [False, False]
        for i in range(2):
            rest = box.count[2 + i] % self.trims[i]
            part.box.count[2 + i] = start = box.count[2 + i] - rest
            if (number < 2 if i == 0 else number % 3 == 0):
                part.early[i] = start > 0 and 0 < rest < self.trims[i] - 1
                part.box.count[2 + i] = rest + part.early[i]
                start -= part.early[i]
                part.box.first[2 + i] += start
                part.src += start * self.src_steps[2 + i]
                part.dst += start * self.dst_steps[2 + i]
        return part.box.count[2] > 0 and part.box.count[3] > 0

    cdef bint transform_input(self, const Work* work, State* state) noexcept nogil:
        cdef int64_t tiles = 0, first_panel = work.first_panel - work.first_panel % self.panels_in_group
        cdef const uint32_t* masks = <const uint32_t*>(work.weights + self.packer.sums_at) + first_panel * self.ic
        cdef int64_t* table = <int64_t*>(work.scratch + TABLE_AT)
        cdef char* v = work.scratch + self.v_at
        cdef Box box = work.box
        cdef Cursor tile
        cdef Part part
        cdef int number, i
        cdef bint more
        box.count[1] += (self.planes - 1) * self.dilation[0]
        for number in range(4):
            more = self.cut(&box, number, &part)
            for i in range(2 if number == 0 else 0):
                state.wanted[i] = (1 << part.box.count[2 + i]) - 1 - part.early[i]
            self.tiler.first(&part.box, &tile)
            while more:
                if not self.tiler.transform(work.src + part.src, &tile, table, masks, v + tiles * self.v_row):
                    return False
                tiles, more = tiles + 1, self.tiler.next(&part.box, &tile)
            state.ends[number] = tiles * work.box.count[1] // box.count[1]
        return True

    cdef inline void select_tiles(self, const Work* work, int64_t point, BrgemmArgs* args) noexcept nogil:
        """Points `args` at the rows of V and M of the tiles that need the point."""
        cdef const State* state = <State*>work.scratch
        cdef bint y = self.feeds[2 * point] & state.wanted[0], x = self.feeds[2 * point + 1] & state.wanted[1]
        cdef int64_t first = state.ends[1] if not y else state.ends[0] if not x else 0
        args.m, args.runs = state.ends[3 if x else 2] - first, work.runs
        args.a = work.scratch + self.v_at + point * self.v_point + first * self.v_row
        args.output = plain_output(work.scratch + self.m_at + self.sums[point] * self.m_point, 0)
        args.output.dst = <char*>args.output.dst + first * 4 * self.panel

    cdef void multiply(self, const Work* work, const NativeKernel* kernel) noexcept nogil:
        """Each call fetches the weights of the next."""
        cdef const char* weights = work.weights + work.first_panel * self.packer.panel_bytes
        cdef int64_t points = self.weight_offsets.size(), tiles = (<State*>work.scratch).ends[3], point, k
        cdef BrgemmArgs args
        cdef int64_t* batch = <int64_t*>(work.scratch + TABLE_AT)
        for k in range(self.planes):
            batch[2 * k] = k * self.dilation[0] * tiles // work.box.count[1] * self.v_row
            batch[2 * k + 1] = k * self.packer.panel_bytes // self.planes
        args.offsets, args.batch, args.suspend = batch, self.planes, NULL
        for point in range(points):
            self.select_tiles(work, point, &args)
            k = 0
            while k < self.steps:
                args.b = weights + self.weight_offsets[point] + k * self.packer.step_bytes
                args.k = min(self.slice_steps, self.steps - k)
                args.resume = args.output.dst if k or self.adds[point] else NULL
                k += args.k
                args.prefetch = args.b + args.k * self.packer.step_bytes
                if k == self.steps:
                    args.prefetch = weights + (
                        self.weight_offsets[point + 1] if point + 1 < points else self.packer.panel_bytes
                    )
                args.prefetch = to_prefetch(self, work, args.prefetch, args.k * self.packer.step_bytes)
                kernel.call(&args)
                args.a += 4 * args.k

    cdef void multiply_late(self, const Work* work, const NativeKernel* kernel) noexcept nogil:
        """The first calls of each slice fetch the taps of the next."""
        cdef int64_t point, k = 0, nbytes
        cdef const char* following
        cdef TransformArgs taps
        cdef BrgemmArgs args
        taps.src = work.weights + work.first_panel * self.packer.panel_bytes
        taps.output = plain_output(work.scratch + self.u_at, 0)
        args.batch, args.suspend = 1, NULL
        while k < self.steps:
            args.k = min(self.slice_steps, self.steps - k)
            taps.n, nbytes = args.k * self.panel, args.k * self.packer.step_bytes
            self.late.native.call(&taps)
            taps.src += nbytes
            for point in range(<int64_t>self.weight_offsets.size()):
                self.select_tiles(work, point, &args)
                args.a, args.b = args.a + 4 * k, work.scratch + self.u_at + self.weight_offsets[point]
                args.resume = args.output.dst if k or self.adds[point] else NULL
                following = taps.src + point * self.packer.point_bytes
                args.prefetch = to_prefetch(self, work, following, nbytes) if point < self.packer.points else args.b
                kernel.call(&args)
            k += args.k

    cdef void transform_output(self, const Work* work, int64_t channels) noexcept nogil:
        cdef int64_t* table = <int64_t*>(work.scratch + TABLE_AT)
        cdef TransformArgs args
        cdef Cursor tile
        cdef Part part
        cdef int number, shape
        cdef bint more
        args.src, args.dst_offsets, args.n, args.output = work.scratch + self.m_at, table, channels, work.output
        for number in range(4):
            shape, more = 0, self.cut(&work.box, number, &part)
            self.tiler.first(&part.box, &tile)
            while more:
                args.output.offset = work.output.offset + part.dst
                args.output.offset += self.tiler.place(&tile, part.early, self.dst_steps, table, &shape)
                self.back.native.call(&args)
                args.src += 4 * self.panel
                more = self.tiler.next(&part.box, &tile)
