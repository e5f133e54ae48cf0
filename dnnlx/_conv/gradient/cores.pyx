"""What all cores share, and the loops around the kernels of the plain sum."""

from libc.math cimport isfinite
from libc.stdint cimport int64_t

from ..._core.native cimport BrgemmArgs, ReorderArgs, plain_output

from ..._core import kernels


cdef enum:
    LINE = 64


cdef class Core:
    """Adds a box's products to the sums. Its scratch opens with `abreast` rows that add up to the box's totals."""

    def __init__(self, plan, fetches=False, abreast=1):
        self.abreast, sums = abreast, plan.sums
        self.size, self.panel, self.fetches = sums.dtype.itemsize, sums.panel, fetches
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

    def __init__(self, plan, x, dy, taps, fetches=False, abreast=1):
        Core.__init__(self, plan, fetches, abreast)
        for axis in range(3):
            for offset, low, high in taps[axis]:
                self.taps[axis].push_back(Tap(offset, low, high))
        self.x_steps = [step * x.image.dtype.itemsize for step in x.steps]
        self.dy_steps = [step * dy.image.dtype.itemsize for step in dy.steps]
        self.table_bytes = sizeof(Tap) * sum(map(len, taps))


cdef Tap EVERYWHERE = Tap(0, 0, 1LL << 62)


cdef class DirectCore(TapCore):
    """One brgemm call for each tap and panel, whose batch is the rows of the box."""

    def __init__(self, plan, x, dy, taps, calls):
        TapCore.__init__(self, plan, x, dy, taps, calls.fetches, calls.abreast)
        for i in range(2):
            self.products[i] = (<Kernel>kernels.make(calls.products[i])).native
            self.column_sums[i] = (<Kernel>kernels.make(calls.column_sums[i])).native
        self.folds, self.bands, self.multiplies_padding = calls.folds, calls.bands, calls.multiplies_padding
        self.part_oc, self.one, self.dy_panel = plan.part.oc(plan.sums), calls.one, self.panel * byte_steps(dy.image)[4]
        self.table_at = self.reserve(16 * plan.box[0] * plan.box[1] * plan.box[2])

    cdef bint run(self, const Work* work) noexcept nogil:
        cdef BrgemmArgs args
        cdef int64_t z, c
        args.offsets, args.runs = <int64_t*>(work.scratch + self.table_at), work.runs
        if work.totals or self.multiplies_padding:
            args.a, args.b, args.k = self.one.data(), work.dy, work.box.count[3] // self.abreast
            args.batch = list_rows(self, work, &EVERYWHERE, &EVERYWHERE, False)
            args.output = plain_output(work.scratch, 0)
            self.column_sums[work.oc < self.part_oc].call(&args)
        for c in range(self.abreast * work.oc if self.multiplies_padding else 0):
            if not isfinite((<float*>work.scratch)[c]):
                return False
        if work.totals:
            self.add_totals(work)
        for z in range(<int64_t>self.taps[0].size()):
            multiply_plane(self, work, &args, z)
        return True


cdef int64_t list_rows(DirectCore c, const Work* work, const Tap* z_tap, const Tap* y_tap, bint with_x) noexcept nogil:
    cdef int64_t* pair = <int64_t*>(work.scratch + c.table_at)
    cdef int64_t n, z, y, z_low, y_low
    cdef int64_t depth = clip(z_tap, &work.box, 1, &z_low), height = clip(y_tap, &work.box, 2, &y_low)
    for n in range(work.box.count[0]):
        for z in range(z_low, z_low + depth):
            for y in range(y_low, y_low + height):
                pair[0] = dot(c.x_steps, n, z, y) + z_tap.offset + y_tap.offset if with_x else 0
                pair[1] = dot(c.dy_steps, n, z, y)
                pair += 2
    return work.box.count[0] * depth * height


cdef struct Stretch:
    # The outputs [low, high) of one axis meet x at the taps [first, last).
    int64_t low, high, first, last


cdef inline bint next_stretch(const Tap* taps, int64_t end, Stretch* s) noexcept nogil:
    """Later taps start and end earlier."""
    s.low = s.high
    while s.first and taps[s.first - 1].low <= s.low:
        s.first -= 1
    while s.last and taps[s.last - 1].high <= s.low:
        s.last -= 1
    s.high = min(end, taps[s.first - 1].low if s.first else end, taps[s.last - 1].high if s.last else end)
    return s.low < end


cdef void multiply_plane(DirectCore c, const Work* work, BrgemmArgs* args, int64_t z) noexcept nogil:
    """All taps along y, a few bands at a time."""
    cdef int64_t height = c.taps[1].size(), y = 0, bands, tap
    cdef Stretch s
    cdef Tap rows
    while y < height:
        bands = min(c.bands, height - y)
        s = Stretch(0, work.box.first[2], bands, bands)
        while next_stretch(&c.taps[1][y], work.box.first[2] + work.box.count[2], &s):
            if s.first < s.last:
                tap, rows = z * height + y + s.first, Tap(c.taps[1][y + s.first].offset, s.low, s.high)
                args.batch = list_rows(c, work, &c.taps[0][z], &rows, True)
                multiply(c, work, args, tap * c.taps[2].size() * c.tap_size, work.ic * (s.last - s.first))
        y += bands


cdef void multiply(DirectCore c, const Work* work, BrgemmArgs* args, int64_t at, int64_t rows) noexcept nogil:
    """All taps along x, of so many rows each."""
    cdef int64_t width = c.taps[2].size(), origin = work.box.first[3], panel, tap, low
    cdef Stretch s
    for panel in range(panels_of(c, work) if args.batch else 0):
        s = Stretch(0, origin, width, width)
        while c.folds and next_stretch(c.taps[2].data(), origin + work.box.count[3], &s):
            args.m, args.k = rows * (s.last - s.first), s.high - s.low
            multiply_run(c, work, args, at, panel, s.first, s.low - origin)
        for tap in range(0 if c.folds else width):
            args.m, args.k = rows, clip(&c.taps[2][tap], &work.box, 3, &low)
            multiply_run(c, work, args, at, panel, tap, low)


cdef inline void multiply_run(
    DirectCore c, const Work* work, BrgemmArgs* args, int64_t at, int64_t panel, int64_t tap, int64_t low
) noexcept nogil:
    if args.m > 0 and args.k > 0:
        args.a = work.x + c.taps[2][tap].offset + low * c.x_steps[3]
        args.b = work.dy + panel * c.dy_panel + low * c.dy_steps[3]
        args.output = adding_to(&work.sums, panel * c.panel_size + at + tap * c.tap_size)
        c.products[is_narrow(c, work, panel)].call(args)


def byte_steps(image):
    """Along n, z, y, x and c."""
    return [image.dtype.itemsize * step for step in (image.n_stride, *image.strides, image.c_stride)]
