"""One box: V = transformed x, U = transformed dy, M = V.T @ U at each point, sums += transformed M."""

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset
from libcpp.vector cimport vector

from ..._core.dnnlx_jit cimport Kernel
from ..._core.native cimport BrgemmArgs, Output, TransformArgs
from ..tiles cimport HUGE, LONGEST_SIDE, OUTLIER, TINY, Cursor, Side, Tiler, is_loud
from .cores cimport Core, Work, adding_to, is_narrow, panels_of

cdef float ONE = 1


cdef struct Guard:
    # A tile's rounding errors reach all taps. They are in scale if it is even, with values near its largest wherever
    # a tap or an output reads, or else if an even tile next to it in the walk is nearly as large.
    uint32_t even  # the magnitude of the latest even tile
    uint32_t unproven  # the largest of the uneven tiles before the first even one


cdef inline bint admits(Guard* guard, uint32_t magnitude, bint even) noexcept nogil:
    if not TINY <= magnitude < HUGE:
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


@cython.final
cdef class WinogradCore(Core):
    cdef Tiler x_tiler, dy_tiler
    cdef Operand x, dy
    cdef Kernel total, back
    cdef vector[int64_t] terms, first_terms  # pairs of offsets into V and U, and each point's first
    cdef int64_t rows, totals_at, m_point, m_at

    def __init__(self, plan, Tiler x_tiler, Tiler dy_tiler, kernels, terms, strides):
        Core.__init__(self, plan.sums, kernels[2:])
        self.x_tiler, self.dy_tiler, self.rows = x_tiler, dy_tiler, plan.detail.rows
        self.total, self.back = kernels[:2]
        self.x.block_bytes, u_point, self.dy.block_bytes, self.m_point = strides
        self.x.block, self.x.size = plan.detail.block, plan.x.image.dtype.itemsize
        self.dy.block, self.dy.size = self.panel, plan.dy.image.dtype.itemsize
        for axis, size in enumerate(plan.detail.sizes):
            self.x.spacing[axis] = min(size, x_tiler.taps[axis]) if size > 1 else x_tiler.taps[axis]
            self.dy.spacing[axis] = size
        self.first_terms.push_back(0)
        for pairs in terms:
            for offset in sum(pairs, ()):
                self.terms.push_back(offset)
            self.first_terms.push_back(self.terms.size() // 2)
        # The scratch holds a table of offsets, V, U and M. Each panel of U ends in the totals of its tiles.
        self.x.at = (8 * x_tiler.inputs[0] * x_tiler.inputs[1] * x_tiler.inputs[2] + 63) // 64 * 64
        self.dy.at = self.x.at + (plan.part.ic + self.x.block - 1) // self.x.block * self.x.block_bytes
        self.m_at, self.totals_at = self.dy.at + plan.part.panels * self.dy.block_bytes, self.dy.block_bytes - u_point
        self.scratch_bytes, self.table_bytes = self.m_at + len(terms) * self.m_point, 12 * self.terms.size()

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef int64_t tiles = self.transform_box(work), panel, first
        for panel in range(panels_of(self, work) if tiles else 0):
            if is_narrow(self, work, panel):  # the way back takes whole rows
                memset(work.scratch + self.m_at, 0, self.scratch_bytes - self.m_at)
            first = 0
            while first < work.ic:
                self.multiply(work, tiles, panel, first)
                first += self.rows
            if work.bias:
                self.sum_bias(work, tiles, panel)
        return tiles > 0

    cdef int64_t transform_box(self, const Work* work) noexcept nogil:
        """The number of tiles, or 0 if the guard refuses them."""
        cdef Guard x_guard = Guard(0, 0), dy_guard = Guard(0, 0)
        cdef Cursor x, dy
        cdef int64_t tiles = 0
        cdef bint whole
        self.x_tiler.first(&work.box, &x)
        self.dy_tiler.first(&work.box, &dy)
        while True:
            whole = meets_every_tap(self.x_tiler, x.sides)
            if not (
                self.transform(work, self.x_tiler, &self.x, work.x, work.ic, &x, tiles, whole, &x_guard)
                and self.transform(work, self.dy_tiler, &self.dy, work.dy, work.oc, &dy, tiles, whole, &dy_guard)
            ):
                return 0
            tiles += 1
            self.dy_tiler.next(&work.box, &dy)
            if not self.x_tiler.next(&work.box, &x):
                return 0 if x_guard.unproven or dy_guard.unproven else tiles

    cdef bint transform(
        self, const Work* work, Tiler tiler, const Operand* o, const char* src, int64_t channels, const Cursor* tile,
        int64_t number, bint whole, Guard* guard,
    ) noexcept nogil:
        cdef char* to = work.scratch + o.at + 4 * number * o.block
        cdef uint32_t magnitude, largest = 0
        cdef int64_t first = 0
        cdef TransformArgs args
        src = tiler.locate(src, tile, <int64_t*>work.scratch)
        args.src_offsets, args.magnitude = <int64_t*>work.scratch, &magnitude
        while first < channels:
            args.src, args.n = src + first * o.size, min(o.block, channels - first)
            args.output = Output(to, NULL, 0, 0, 0)
            tiler.forward.native.call(&args)
            largest = max(largest, magnitude)
            if work.bias and o == &self.dy:
                args.output.dst = to + self.totals_at
                self.total.native.call(&args)
            first, to = first + o.block, to + o.block_bytes
        args.src, args.n = src, channels
        cdef bint even = whole and largest >= TINY and is_even(tiler, o, &args, tile.sides, largest - OUTLIER)
        return admits(guard, largest, even)

    cdef void multiply(self, const Work* work, int64_t tiles, int64_t panel, int64_t first) noexcept nogil:
        """The input channels from `first` on, as many as M holds."""
        cdef BrgemmArgs args
        cdef TransformArgs back
        cdef size_t point
        args.a = work.scratch + self.x.at + first // self.x.block * self.x.block_bytes + first % self.x.block * 4
        args.b = work.scratch + self.dy.at + panel * self.dy.block_bytes
        args.m, args.k = min(self.rows, work.ic - first), tiles
        for point in range(self.first_terms.size() - 1):
            args.offsets = self.terms.data() + 2 * self.first_terms[point]
            args.batch = self.first_terms[point + 1] - self.first_terms[point]
            args.output = Output(work.scratch + self.m_at + point * self.m_point, NULL, 0, 0, 0)
            self.products[is_narrow(self, work, panel)].call(&args)
        back.src, back.n = work.scratch + self.m_at, args.m * self.panel
        back.output = adding_to(work, panel * self.panel_size + first * self.panel)
        self.back.native.call(&back)

    cdef void sum_bias(self, const Work* work, int64_t tiles, int64_t panel) noexcept nogil:
        cdef BrgemmArgs args
        args.a, args.b = <char*>&ONE, work.scratch + self.dy.at + panel * self.dy.block_bytes + self.totals_at
        args.batch, args.k, args.output = 1, tiles, adding_to(work, (panel + 1) * self.panel_size - self.panel)
        self.column_sums[is_narrow(self, work, panel)].call(&args)
