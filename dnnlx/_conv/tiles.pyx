"""Walks the Winograd tiles of a box, transforms their inputs, and guards against values that would spread."""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t

from .._core.native cimport TransformArgs, plain_output

from .._core.dtypes import BF16, F16, F32

cdef enum:
    FLOAT32, BFLOAT16, FLOAT16, UNGUARDED


@cython.final
cdef class Tiler:
    """Tiles of `size` outputs. A dilated axis is cut into blocks, each of `dilation` interleaved tiles.

    `integer` sums take their channels in pairs and need no guard; all others need a window of floats.
    """

    def __init__(self, problem, window, phase, sizes, Kernel forward, bint integer=False):
        image, item = window.image, window.image.dtype.itemsize
        self.forward, self.size, self.taps = forward, sizes, phase.kernel
        self.stride, self.dilation, self.before = problem.stride, problem.dilation, phase.before
        self.inputs = [(size - 1) * stride + taps for size, stride, taps in zip(sizes, problem.stride, phase.kernel)]
        self.step = [dilation if size > 1 else 1 for size, dilation in zip(sizes, problem.dilation)]
        self.src_size, self.src_strides = problem.src.size, [stride * item for stride in image.strides]
        self.n_bytes, self.padded, self.zeros = image.n_stride * item, window.padded, bytes((problem.ic + 1) * item)
        z, y, x = [self.dilation[axis] * self.src_strides[axis] for axis in range(3)]
        self.offsets = [
            k * z + j * y + i * x
            for k in range(self.inputs[0]) for j in range(self.inputs[1]) for i in range(self.inputs[2])
        ]
        self.origin_bytes = sum([phase.tap_offsets(window, axis)[0] for axis in range(3)]) * item
        self.channels = (problem.ic + 1) // 2 if integer else problem.ic
        self.kind = UNGUARDED if integer else (F32, BF16, F16).index(image.dtype)

    cdef void first(self, const Box* box, Cursor* tile) noexcept nogil:
        cdef int axis
        tile.n = 0
        for axis in range(3):
            start_side(self, box, axis, 0, &tile.sides[axis])

    cdef bint next(self, const Box* box, Cursor* tile) noexcept nogil:
        """False after the last tile."""
        cdef int64_t start
        cdef int axis
        for axis in range(2, -1, -1):
            start = tile.sides[axis].start + 1
            if self.step[axis] == 1 or start % self.step[axis] == 0:
                start += (self.size[axis] - 1) * self.step[axis]
            start_side(self, box, axis, start if start < box.count[1 + axis] else 0, &tile.sides[axis])
            if start < box.count[1 + axis]:
                return True
        tile.n += 1
        return tile.n < box.count[0]

    cdef void locate(self, const char* src, const Cursor* tile, int64_t* table, TransformArgs* args) noexcept nogil:
        """Points `args` at the tile's inputs in the window at `src`. One that lacks some has its offsets in `table`."""
        cdef const Side* s = &tile.sides[0]
        cdef const int64_t* offsets = self.offsets.data()
        cdef int64_t absent
        cdef bint whole = True
        cdef int axis, z, y, x, low, high
        src += self.origin_bytes + tile.n * self.n_bytes
        for axis in range(3):
            src += s[axis].start * self.stride[axis] * self.src_strides[axis]
            whole &= s[axis].low == 0 and s[axis].high == self.inputs[axis]
        args.src, args.src_offsets = src, offsets if whole else table
        if whole:
            return
        absent = self.zeros.data() - src
        for z in range(self.inputs[0]):
            for y in range(self.inputs[1]):
                low, high = s[2].low, s[2].high if s[0].low <= z < s[0].high and s[1].low <= y < s[1].high else 0
                for x in range(self.inputs[2]):
                    table[x] = offsets[x] if (low <= x) & (x < high) else absent
                table, offsets = table + self.inputs[2], offsets + self.inputs[2]

    cdef bint transform(
        self, const char* src, const Cursor* tile, int64_t* table, const uint32_t* masks, char* to
    ) noexcept nogil:
        """Transforms one tile of the window at `src`, with `table` as room. False if the guard refuses it."""
        cdef const Side* s = &tile.sides[0]
        cdef uint32_t magnitude = 0
        cdef TransformArgs args
        self.locate(src, tile, table, &args)
        args.n, args.magnitude, args.output = self.channels, &magnitude, plain_output(to, 0)
        self.forward.native.call(&args)
        if not TINY <= magnitude < HUGE:
            return magnitude == 0
        return is_even(self, args.src, args.src_offsets, s, masks, magnitude - OUTLIER)

    cdef int64_t place(
        self, const Cursor* tile, const bint* early, const int64_t* steps, int64_t* table, int* shape
    ) noexcept nogil:
        """The offset of the tile's first output, given the `steps` along n, z, y and x. `table` gets the offsets of all
        from there, unless it already holds those of this `shape`: -1 beyond the box, and for the first along y or x
        if the tile starts `early`.
        """
        cdef const Side* s = &tile.sides[0]
        cdef int64_t row, pixel = self.step[2] * steps[3]
        cdef int z, y, x, present, own = s[0].outputs << 16 | s[1].outputs << 8 | s[2].outputs
        for z in range(0 if own == shape[0] else self.size[0]):
            for y in range(self.size[1]):
                row = z * self.step[0] * steps[1] + y * self.step[1] * steps[2]
                present = s[2].outputs if z < s[0].outputs and early[0] <= y < s[1].outputs else 0
                for x in range(self.size[2]):
                    table[x] = row + x * pixel if early[1] <= x < present else -1
                table += self.size[2]
        shape[0] = own
        return tile.n * steps[0] + s[0].start * steps[1] + s[1].start * steps[2] + s[2].start * steps[3]


cdef inline int64_t steps_within(int64_t length, int64_t step, int64_t most) noexcept nogil:
    """How many of 0, step, 2 * step... are below `length`, up to `most`."""
    return 0 if length <= 0 else most if length > (most - 1) * step else (length + step - 1) // step


cdef inline void start_side(Tiler t, const Box* box, int axis, int64_t start, Side* side) noexcept nogil:
    cdef int64_t first = (box.first[1 + axis] + start) * t.stride[axis] - t.before[axis]
    side.start = start
    side.outputs = steps_within(box.count[1 + axis] - start, t.step[axis], t.size[axis])
    side.low, side.high = 0, (side.outputs - 1) * t.stride[axis] + t.taps[axis]
    if not t.padded:
        side.low = steps_within(-first, t.dilation[axis], side.high)
        side.high = steps_within(t.src_size[axis] - first, t.dilation[axis], side.high)


cdef bint is_loud(Tiler t, const char* pixel, int64_t channels, const uint32_t* masks, uint32_t least) noexcept nogil:
    """Whether a channel of the pixel reaches the float32 with these bits. Any `masks` are 0 for channels to ignore."""
    cdef const uint32_t* singles = <const uint32_t*>pixel
    cdef const uint16_t* halves = <const uint16_t*>pixel
    cdef int64_t c = 0, i
    cdef uint32_t bits
    cdef bint loud = False
    if t.kind != FLOAT32:
        least = least >> 16 if t.kind == BFLOAT16 else (max(least, 113u << 23) - (112u << 23)) >> 13
    while c < channels and not loud:
        for i in range(c, min(c + 8, channels)):  # some at a time, since a branch on each would often mispredict
            bits = singles[i] & 0x7fffffffu if t.kind == FLOAT32 else halves[i] & 0x7fffu
            loud |= (bits & masks[i] if masks else bits) >= least
        c += 8
    return loud


cdef bint is_even(
    Tiler t, const char* src, const int64_t* table, const Side* s, const uint32_t* masks, uint32_t least
) noexcept nogil:
    """Whether each output's window holds a value near the tile's largest, so that its rounding error is in scale.

    A few pixels, one a window's length after another, lie in all the windows; mostly they settle it.
    """
    cdef int anchors[3][LONGEST_SIDE]
    cdef int count[3]
    cdef int axis, z, y, x, first
    cdef bint settled = True
    for axis in range(3):
        count[axis] = 0
        for x in range(s[axis].outputs):
            first = x * t.stride[axis]
            if count[axis] == 0 or anchors[axis][count[axis] - 1] < first:
                anchors[axis][count[axis]] = min(first + t.taps[axis], s[axis].high) - 1
                if anchors[axis][count[axis]] < max(first, s[axis].low):
                    return False  # a window of padding alone
                count[axis] += 1
    for z in range(count[0]):
        for y in range(count[1]):
            first = (anchors[0][z] * t.inputs[1] + anchors[1][y]) * t.inputs[2]
            for x in range(count[2]):
                settled = settled and is_loud(t, src + table[first + anchors[2][x]], t.channels, masks, least)
    if settled:
        return True
    for z in range(s[0].outputs):
        for y in range(s[1].outputs):
            for x in range(s[2].outputs):
                first = (z * t.stride[0] * t.inputs[1] + y * t.stride[1]) * t.inputs[2] + x * t.stride[2]
                if not window_is_loud(t, src, table + first, masks, least):
                    return False
    return True


cdef bint window_is_loud(
    Tiler t, const char* src, const int64_t* table, const uint32_t* masks, uint32_t least
) noexcept nogil:
    cdef int z, y, x
    for z in range(t.taps[0]):
        for y in range(t.taps[1]):
            for x in range(t.taps[2]):
                if is_loud(t, src + table[(z * t.inputs[1] + y) * t.inputs[2] + x], t.channels, masks, least):
                    return True
    return False
