"""The loops around brgemm and brdgmm that compute one phase of one task."""

cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .._core.boxes cimport pieces
from .._core.dnnlx_jit cimport Kernel
from .._core.native cimport BrdgmmArgs, BrgemmArgs, NativeKernel


cdef struct Taps:
    # The taps [low, high) along each axis that meet the source and not its padding.
    int64_t low[3]
    int64_t high[3]


cdef class Core:
    """`pairs` is the kernel's batch, and `places` each entry's tap (z, y, x). On the axes that it `skips`, a core
    leaves out the taps that meet padding.
    """

    def __init__(self, request, plan, phase, Packer packer, pairs=(), places=(), skips=(False,) * 3, scratch_bytes=0):
        p, window, size = request.problem, plan.window, plan.window.image.dtype.itemsize
        self.packer, self.ic, self.oc, self.panel = packer, p.ic, p.oc, plan.panel
        self.panels_in_group, self.offset = pieces(p.oc, plan.panel), phase.origin(plan.tile)
        dst, self.src_channel_bytes = plan.tile.image, window.image.c_stride * size
        whole_blocks = dst.blocked and p.oc % dst.block * (p.groups - 1) == plan.panel % dst.block == 0
        self.dst_channel = dst.block_stride // dst.block if whole_blocks else dst.c_stride
        self.box, self.size = plan.box, (p.dst.n, *phase.size)
        self.src_steps, self.dst_steps = [step * size for step in window.steps], plan.tile.steps
        self.kernel, self.stride, self.dilation, self.before = phase.kernel, p.stride, p.dilation, phase.before
        self.src_size, self.skips = p.src.size, [skip and p.pads(axis) for axis, skip in enumerate(skips)]
        self.pairs = [offset for pair in pairs for offset in pair]
        self.places = [k for place in places for k in place]
        self.table_bytes = 40 * len(pairs)
        self.scratch_bytes = (16 * len(pairs) + 63) // 64 * 64 + scratch_bytes

    cdef bint run(self, const Work* work) noexcept nogil:
        """Returns false if it refuses the input, having stored nothing."""
        return False


cdef inline void find_taps(Core c, int axis, int64_t output, Taps* taps) noexcept nogil:
    cdef int64_t start = output * c.stride[axis] - c.before[axis], step = c.dilation[axis]
    taps.low[axis], taps.high[axis] = 0, c.kernel[axis]
    if not c.skips[axis]:
        return
    if start < 0:
        taps.low[axis] = min(pieces(-start, step), c.kernel[axis])
    if start + (c.kernel[axis] - 1) * step >= c.src_size[axis]:
        taps.high[axis] = max(pieces(c.src_size[axis] - start, step), 0)


cdef inline int64_t same_taps(Core c, int axis, int64_t output, int64_t most, const Taps* taps) noexcept nogil:
    """How many of `most` outputs from this one on have the same taps along the axis, at least."""
    if not c.skips[axis]:
        return most
    cdef int64_t start = output * c.stride[axis] - c.before[axis], room = 1LL << 62
    if taps.low[axis] > 0:
        room = -1 - (start + (taps.low[axis] - 1) * c.dilation[axis])
    if taps.high[axis] > 0:
        room = min(room, c.src_size[axis] - 1 - (start + (taps.high[axis] - 1) * c.dilation[axis]))
    return min(most, 1 + (room if c.stride[axis] == 1 else room // c.stride[axis]))


cdef inline const int64_t* select_taps(
    Core c, const Taps* taps, int64_t first, int64_t count, int64_t* table, int64_t* batch
) noexcept nogil:
    """Of `count` entries of the batch from `first` on, those within `taps`. `table` is room for them."""
    cdef const int64_t* place = c.places.data() + 3 * first
    cdef int64_t i, kept = 0
    if (taps.low[0] | taps.low[1] | taps.low[2]) == 0 and (
        taps.high[0] == c.kernel[0] and taps.high[1] == c.kernel[1] and taps.high[2] == c.kernel[2]
    ):
        batch[0] = count
        return c.pairs.data() + 2 * first
    for i in range(first, first + count):
        table[2 * kept], table[2 * kept + 1] = c.pairs[2 * i], c.pairs[2 * i + 1]
        kept += (
            (taps.low[0] <= place[0]) & (place[0] < taps.high[0]) & (taps.low[1] <= place[1])
            & (place[1] < taps.high[1]) & (taps.low[2] <= place[2]) & (place[2] < taps.high[2])
        )
        place += 3
    batch[0] = kept
    return table


cdef struct Chunk:
    # Some entries of the batch and a slice of k, for one panel.
    const NativeKernel* kernel
    const char* src
    const char* weights
    int64_t first_tap, taps, steps, channel, channels
    bint resumes, suspends


@cython.final
cdef class DirectCore(Core):
    cdef Kernel whole, last  # the last panel or, along rows, the last box may be narrower
    cdef bint along_rows, stacks  # a kernel that stacks does all the rows that have the same taps
    cdef int64_t steps, slice_steps, chunk_taps, src_k_bytes, partial_row_bytes, partial_stride
    cdef int64_t stretch  # if not 0, the window has its padding, and so many outputs take the taps that any one needs
    cdef int64_t row_share  # of a box, in 65536ths

    def finish(self, kernels, spec, along_rows, chunks, partial_row_bytes, stretch):
        (self.whole, self.last), self.stretch = kernels, stretch
        self.steps, self.slice_steps, self.chunk_taps = chunks
        self.along_rows, self.stacks, self.partial_stride = along_rows, spec.dst_stack_stride != 0, spec.partial_stride
        self.src_k_bytes, self.partial_row_bytes = spec.b_k_stride if along_rows else spec.a_k_stride, partial_row_bytes
        self.row_share = 65536 // (self.box[0] * self.box[1] * self.box[2])
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t taps = self.pairs.size() // 2, group = 0, within = work.first_panel, panel, step
        cdef Chunk chunk
        cdef bint narrow
        if within >= self.panels_in_group:
            within %= self.panels_in_group
        chunk.channel = 0
        for panel in range(work.first_panel, work.first_panel + work.panels):
            chunk.channels = min(self.panel, self.oc - within * self.panel)
            narrow = work.box.count[3] < self.box[3] if self.along_rows else chunk.channels < self.panel
            chunk.kernel = &self.last.native if narrow else &self.whole.native
            step = 0
            while step == 0 or step < self.steps:
                chunk.src = work.src + group * self.ic * self.src_channel_bytes + step * self.src_k_bytes
                chunk.weights = work.weights + panel * self.packer.panel_bytes + step * self.packer.step_bytes
                chunk.steps, chunk.first_tap = min(self.slice_steps, self.steps - step), 0
                while chunk.first_tap == 0 or chunk.first_tap < taps:
                    chunk.taps = min(self.chunk_taps, taps - chunk.first_tap)
                    chunk.resumes = step or chunk.first_tap
                    chunk.suspends = step + chunk.steps < self.steps or chunk.first_tap + chunk.taps < taps
                    self.run_rows(work, &chunk)
                    chunk.first_tap += self.chunk_taps
                step += self.slice_steps
            chunk.channel += chunk.channels
            within += 1
            if within == self.panels_in_group:
                group, within = group + 1, 0
        return True

    cdef inline int64_t take_stretch(self, int64_t first, int64_t most, Taps* taps) noexcept nogil:
        """Returns how many outputs along x share the taps that it finds."""
        cdef Taps last
        find_taps(self, 2, first, taps)
        if not self.stretch:
            return same_taps(self, 2, first, most, taps)
        most = min(most, self.stretch)
        find_taps(self, 2, first + most - 1, &last)
        taps.low[2] = last.low[2]
        return most

    cdef void run_rows(self, const Work* work, const Chunk* chunk) noexcept nogil:
        """One kernel call for each row of the box, or each stretch of it that has the same taps."""
        cdef char* partial = work.scratch + (8 * self.pairs.size() + 63) // 64 * 64
        cdef int64_t n, z, y, x, width, offset
        cdef const char* src
        cdef BrgemmArgs args
        cdef Taps taps
        args.k, args.stack, args.output, args.runs = chunk.steps, 1, work.output, work.runs
        args.output.row = args.output.column = work.output.column + chunk.channel
        # The rows share the fetching of the weights that follow these: in a network, they are seldom in a cache.
        cdef int64_t chunk_bytes = chunk.taps * chunk.steps * self.packer.step_bytes
        cdef int64_t row_share = self.row_share * chunk_bytes >> 16
        args.prefetch = chunk.weights + chunk.first_tap * self.steps * self.packer.step_bytes + chunk_bytes
        args.prefetch = to_prefetch(self, work, args.prefetch, chunk_bytes)
        for n in range(work.box.count[0]):
            for z in range(work.box.count[1]):
                find_taps(self, 0, work.box.first[1] + z, &taps)
                y = 0
                while y < work.box.count[2]:
                    find_taps(self, 1, work.box.first[2] + y, &taps)
                    if self.stacks:
                        args.stack = same_taps(self, 1, work.box.first[2] + y, work.box.count[2] - y, &taps)
                    src = chunk.src + n * self.src_steps[0] + z * self.src_steps[1] + y * self.src_steps[2]
                    offset = n * self.dst_steps[0] + z * self.dst_steps[1] + y * self.dst_steps[2]
                    offset += work.output.offset + chunk.channel * self.dst_channel
                    x = 0
                    while x < work.box.count[3]:
                        width = self.take_stretch(work.box.first[3] + x, work.box.count[3] - x, &taps)
                        args.offsets = select_taps(
                            self, &taps, chunk.first_tap, chunk.taps, <int64_t*>work.scratch, &args.batch
                        )
                        if self.along_rows:
                            args.a, args.b, args.m = chunk.weights, src, chunk.channels
                        else:
                            args.a, args.b, args.m = src + x * self.src_steps[3], chunk.weights, width
                        args.output.offset = offset + x * self.dst_steps[3]
                        args.resume = partial + x * self.partial_stride if chunk.resumes else NULL
                        args.suspend = partial + x * self.partial_stride if chunk.suspends else NULL
                        chunk.kernel.call(&args)
                        x += width
                    partial += self.partial_row_bytes
                    args.prefetch += row_share * args.stack
                    y += args.stack


@cython.final
cdef class DepthwiseCore(Core):
    # Kernels for the first box along the sliding axis, the middle ones, and the last two; each in two widths.
    # Then the same for the lines that are left at the bottom.
    cdef list owned
    cdef const NativeKernel* kernels[16]
    cdef int64_t skipped_bytes[16]
    cdef int axis
    cdef bint by_plane
    cdef int64_t boxes, weight_size, channels, row_channels, lines, terms
    cdef vector[int64_t] shifts  # the same for each plane of taps, so leaving some planes out keeps them valid

    def finish(self, kernels, int axis, spec, int64_t boxes, int64_t channels, shifts, int row_channels):
        cdef Kernel kernel
        self.owned, self.axis, self.by_plane, self.boxes = kernels, axis, spec.b_period == 1, boxes
        self.weight_size, self.channels = self.packer.size * self.packer.group, channels
        self.shifts, self.row_channels, self.lines = shifts, row_channels, spec.lines.outputs
        self.terms = self.pairs.size() // 2 - spec.short_terms - spec.odd_terms
        for i, (kernel, skipped) in enumerate(kernels):
            self.kernels[i], self.skipped_bytes[i] = &kernel.native, skipped
        return self

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t box = work.box.first[1 + self.axis] // self.box[1 + self.axis], plane, n, z, y
        cdef int which = 6 if box == self.boxes - 1 else 4 if box == self.boxes - 2 else 2 if box else 0
        cdef BrdgmmArgs args
        cdef Taps taps
        which += work.panels * self.oc < self.channels if self.axis == 2 else work.box.count[3] < self.box[3]
        args.output, args.runs, args.zero_points = work.output, work.runs, work.zero_points + work.output.column
        args.shifts, args.first_column = self.shifts.data(), work.box.first[3] * self.row_channels
        find_taps(self, 2, 0, &taps)
        for plane in range(work.panels if self.by_plane else 1):
            args.b = work.weights + (work.output.column + plane) * self.weight_size
            args.output.row = work.output.row + plane
            for n in range(work.box.count[0]):
                for z in range(work.box.count[1]):
                    find_taps(self, 0, work.box.first[1] + z, &taps)
                    y = 0
                    while y < (work.box.count[2] if self.axis == 2 else 1):
                        args.first_line = (work.box.first[2] + y) * self.stride[1] - self.before[1]
                        find_taps(self, 1, work.box.first[2] + y, &taps)
                        args.offsets = select_taps(self, &taps, 0, self.terms, <int64_t*>work.scratch, &args.batch)
                        args.a = work.src + self.skipped_bytes[which] + plane * self.src_channel_bytes + (
                            n * self.src_steps[0] + z * self.src_steps[1] + y * self.src_steps[2]
                        )
                        args.output.offset = work.output.offset + plane * self.dst_channel + (
                            n * self.dst_steps[0] + z * self.dst_steps[1] + y * self.dst_steps[2]
                        )
                        y += self.lines
                        self.kernels[which + 8 * (y > work.box.count[2])].call(&args)
        return True
