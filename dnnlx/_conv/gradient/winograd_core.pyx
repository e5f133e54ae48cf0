"""One box: V = transformed x, U = transformed dy, M = V.T @ U at each point, sums += transformed M."""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset
from libcpp.vector cimport vector

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport BrgemmArgs, NativeKernel, TransformArgs, plain_output
from ..tiles cimport HUGE, LONGEST_SIDE, OUTLIER, TINY, Cursor, Side, Tiler, is_loud
from .cores cimport Core, Work, adding_to, dot, is_narrow, panels_of

from ..._core.staging import buffer_bytes
from .cores import byte_steps

cdef uint32_t LARGEST = HUGE - (4 << 23)  # leaves room for the sum over the tiles
cdef uint32_t ALIKE = 1 << 23  # a tile within this factor, 2, of the latest even one needs no probes


cdef struct Guard:
    # A tile's rounding errors reach all taps. They are in scale if it is even, with values near its largest wherever
    # a tap or an output reads, or else if an even tile next to it in the walk is nearly as large.
    uint32_t even  # the magnitude of the latest even tile
    uint32_t unproven  # the largest of the uneven tiles before the first even one


cdef inline bint admits(Guard* guard, uint32_t magnitude, bint even) noexcept nogil:
    if not TINY <= magnitude < LARGEST:
        return magnitude == 0
    if even:
        guard.even = magnitude
        magnitude, guard.unproven = guard.unproven, 0
    elif not guard.even:
        guard.unproven = max(guard.unproven, magnitude)
        return True
    return magnitude <= guard.even + OUTLIER


cdef struct Operand:
    # How x or dy is transformed.
    int spacing[3]  # of the pixels that the guard looks at
    int64_t size  # of an element
    int64_t block, block_bytes, at  # channels that lie together in the scratch, and where


cdef bint is_even(Tiler t, const Operand* o, const TransformArgs* tile, const Side* s, uint32_t least) noexcept nogil:
    cdef int probes[3][LONGEST_SIDE]
    cdef int count[3]
    cdef int axis, z, y, x, row, spacing
    for axis in range(3):
        if s[axis].high <= s[axis].low:
            return False
        # In x, any `spacing` pixels hold a probe. In dy, the probes are the corners.
        # A tile that the image cuts short gives each tap fewer pixels.
        spacing = min(o.spacing[axis], s[axis].outputs) if t.size[axis] > 1 and t.taps[axis] > 1 else o.spacing[axis]
        x = max(spacing - 1, s[axis].low) if t.inputs[axis] > t.size[axis] else s[axis].low
        count[axis] = 0
        while x < s[axis].high - 1:
            probes[axis][count[axis]] = x
            count[axis] += 1
            x += spacing
        probes[axis][count[axis]] = s[axis].high - 1
        count[axis] += 1
    for z in range(count[0]):
        for y in range(count[1]):
            row = (probes[0][z] * t.inputs[1] + probes[1][y]) * t.inputs[2]
            for x in range(count[2]):
                if not is_loud(t, tile.src + tile.src_offsets[row + probes[2][x]], tile.n, NULL, least):
                    return False
    return True


cdef inline bint meets_every_tap(Tiler t, const Side* s) noexcept nogil:
    """Whether no tap sees padding alone in this tile of x."""
    cdef int axis
    for axis in range(3):
        if s[axis].high < t.taps[axis] or s[axis].low > (s[axis].outputs - 1) * t.stride[axis]:
            if t.size[axis] > 1:
                return False
    return True


cdef class WinogradCore(Core):
    cdef Tiler x_tiler, dy_tiler
    cdef Operand x, dy
    cdef Kernel total, back
    cdef NativeKernel products[2]  # for a whole panel and for a narrow one
    cdef vector[int64_t] terms, first_terms  # pairs of offsets into V and U, and each point's first
    cdef vector[int64_t] places  # in a panel's sums, of each phase's taps
    cdef int64_t phases, rows, table_at, m_point, m_at

    def __init__(self, plan, tiling, Tiler x_tiler, Tiler dy_tiler, kernels):
        Core.__init__(self, plan, tiling.fetches)
        terms, places = tiling.terms, tiling.places
        self.x_tiler, self.dy_tiler, self.rows = x_tiler, dy_tiler, tiling.rows
        self.total, self.back, self.places, self.phases = kernels[0], kernels[1], sum(places, []), len(places)
        for i in range(2):
            self.products[i] = (<Kernel>kernels[2 + i]).native
        self.x.block_bytes, self.dy.block_bytes, self.m_point = tiling.strides
        self.x.block, self.x.size = tiling.block, plan.x.image.dtype.itemsize
        self.dy.block, self.dy.size = self.panel, plan.dy.image.dtype.itemsize
        for axis, size in enumerate(tiling.sizes):
            self.x.spacing[axis] = min(size, x_tiler.taps[axis]) if size > 1 else x_tiler.taps[axis]
            self.dy.spacing[axis] = size
        self.first_terms.push_back(0)
        for pairs in terms:
            for offset in sum(pairs, ()):
                self.terms.push_back(offset)
            self.first_terms.push_back(self.terms.size() // 2)
        self.table_at = self.reserve(8 * x_tiler.inputs[0] * x_tiler.inputs[1] * x_tiler.inputs[2])
        self.x.at = self.reserve((plan.part.ic * self.phases + self.x.block - 1) // self.x.block * self.x.block_bytes)
        self.dy.at = self.reserve(plan.part.panels * self.dy.block_bytes)
        self.m_at, self.table_bytes = self.reserve(len(terms) * self.m_point), 12 * self.terms.size()

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t tiles, panel, first
        memset(work.scratch, 0, work.oc * 4)
        if work.fresh and is_narrow(self, work, 0):  # the way back takes whole rows, and rubbish could slow it
            memset(work.scratch + self.m_at, 0, (self.first_terms.size() - 1) * self.m_point)
        tiles = self.transform_box(work)
        for panel in range(panels_of(self, work) if tiles else 0):
            first = 0
            while first < work.ic * self.phases:
                self.multiply(work, tiles, panel, first)
                first += self.rows
        if tiles and work.totals:
            self.add_totals(work)
        return tiles > 0

    @cython.final
    cdef int64_t transform_box(self, const Work* work) noexcept nogil:
        """The number of tiles, or 0 if the guard refuses them."""
        cdef Guard x_guard = Guard(0, 0), dy_guard = Guard(0, 0)
        cdef Cursor x, dy
        cdef int64_t tiles = 0, ic = work.ic * self.phases
        cdef bint whole
        self.x_tiler.first(&work.box, &x)
        self.dy_tiler.first(&work.box, &dy)
        while True:
            whole = meets_every_tap(self.x_tiler, x.sides)
            if not (
                self.transform(work, self.x_tiler, &self.x, work.x, ic, &x, tiles, whole, &x_guard)
                and self.transform(work, self.dy_tiler, &self.dy, work.dy, work.oc, &dy, tiles, whole, &dy_guard)
            ):
                return 0
            tiles += 1
            self.dy_tiler.next(&work.box, &dy)
            if not self.x_tiler.next(&work.box, &x):
                return 0 if x_guard.unproven or dy_guard.unproven else tiles

    @cython.final
    cdef bint transform(
        self, const Work* work, Tiler tiler, const Operand* o, const char* src, int64_t channels, const Cursor* tile,
        int64_t number, bint whole, Guard* guard,
    ) noexcept nogil:
        cdef char* to = work.scratch + o.at + 4 * number * o.block
        cdef int64_t* table = <int64_t*>(work.scratch + self.table_at)
        cdef uint32_t magnitude, largest = 0
        cdef int64_t first = 0
        cdef TransformArgs args
        tiler.locate(src, tile, table, &args)
        src, args.magnitude = args.src, &magnitude
        while first < channels:
            args.src, args.n = src + first * o.size, min(o.block, channels - first)
            args.output = plain_output(to, 0)
            tiler.forward.native.call(&args)
            largest = max(largest, magnitude)
            first, to = first + o.block, to + o.block_bytes
        args.src, args.n = src, channels
        if work.totals and o == &self.dy:
            args.output = adding_to(&work.scratch, 0)
            self.total.native.call(&args)
        if guard.even and <uint32_t>(largest + ALIKE - guard.even) <= 2 * ALIKE and TINY <= largest < LARGEST:
            return True
        cdef bint even = whole and largest >= TINY and is_even(tiler, o, &args, tile.sides, largest - OUTLIER)
        return admits(guard, largest, even)

    @cython.final
    cdef void multiply(self, const Work* work, int64_t tiles, int64_t panel, int64_t first) noexcept nogil:
        """The input channels from `first` on, as many as M holds."""
        cdef BrgemmArgs args
        cdef TransformArgs back
        cdef size_t point
        cdef int64_t phase
        args.a = work.scratch + self.x.at + first // self.x.block * self.x.block_bytes + first % self.x.block * 4
        args.b = work.scratch + self.dy.at + panel * self.dy.block_bytes
        args.m, args.k, args.runs = min(self.rows, work.ic * self.phases - first), tiles, work.runs
        for point in range(self.first_terms.size() - 1):
            args.offsets = self.terms.data() + 2 * self.first_terms[point]
            args.batch = self.first_terms[point + 1] - self.first_terms[point]
            args.output = plain_output(work.scratch + self.m_at + point * self.m_point, 0)
            self.products[is_narrow(self, work, panel)].call(&args)
        back.n, back.output = args.m // self.phases * self.panel, adding_to(&work.sums, panel * self.panel_size)
        back.output.offset += first * self.panel
        for phase in range(self.phases):
            back.src = work.scratch + self.m_at + 4 * phase * back.n
            back.dst_offsets = self.places.data() + phase * self.places.size() // self.phases
            self.back.native.call(&back)


@cython.final
cdef class PhasedCore(WinogradCore):
    """First makes the pixels within each stride of x the channels of one."""

    cdef int64_t stride[3]
    cdef int64_t src_steps[5]
    cdef int64_t dst_steps[5]
    cdef int64_t run_bytes, at

    def __init__(self, plan, tiling, x_tiler, dy_tiler, kernels, image):
        WinogradCore.__init__(self, plan, tiling, x_tiler, dy_tiler, kernels)
        staged, self.stride = plan.x.image, plan.x.stride
        self.run_bytes, self.at = 4 * self.stride[2] * staged.channels, self.reserve(buffer_bytes(image))
        self.src_steps = byte_steps(staged)
        self.dst_steps = byte_steps(image)

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef Work gathered = work[0]
        cdef int64_t extent[3]
        cdef int64_t n, z, y, phase
        cdef char* dst
        cdef int axis
        for axis in range(3):
            extent[axis] = work.box.count[1 + axis] + self.x_tiler.taps[axis] - 1
        gathered.x = work.scratch + self.at
        for n in range(work.box.count[0]):
            for z in range(extent[0] * self.stride[0]):
                for y in range(extent[1] * self.stride[1]):
                    phase = z % self.stride[0] * self.stride[1] + y % self.stride[1]
                    dst = work.scratch + self.at + dot(self.dst_steps, n, z // self.stride[0], y // self.stride[1])
                    self.spread(work.x + dot(self.src_steps, n, z, y), dst + phase * self.run_bytes, extent[2])
        return WinogradCore.run(self, &gathered)

    cdef inline void spread(self, const char* src, char* dst, int64_t pixels) noexcept nogil:
        """In pieces of 16 bytes. The last may reach into the next phase, which comes later, or the gap after them."""
        cdef int64_t x, at = 0, run = self.run_bytes, step = self.dst_steps[3]
        while at < run:
            for x in range(pixels):
                memcpy(dst + x * step + at, src + x * run + at, 16)
            at += 16
