"""Moves a box's input into a thread's buffer and its output out of one, as staging.py lays them out."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from .boxes cimport Range, add_runs, pieces
from .native cimport Output, ReorderArgs, Run

from . import kernels, staging
from .sizes import round_up

cdef int64_t MOST_LISTED = staging.MOST_RUNS

cdef enum:
    CHANNEL, ROW, PIXEL  # as in staging.py

cdef enum:
    ZEROS, REFLECT, SYMMETRIC, EDGE, WRAP  # as PADDING_MODES


cdef Strides strides_of(image):
    cdef Strides strides
    strides.axes = [image.n_stride, *image.strides]
    strides.channel, strides.block_stride, strides.start = image.c_stride, image.block_stride, image.start
    strides.block = image.block if image.blocked else 2**62
    return strides


cdef inline int64_t channel_offset(const Strides* s, int64_t channel) noexcept nogil:
    if not s.block_stride:
        return channel * s.channel
    return channel // s.block * s.block_stride + channel % s.block * s.channel


cdef inline int64_t left_in_block(const Strides* s, int64_t channel) noexcept nogil:
    return s.block - channel % s.block if s.block_stride else s.block


@cython.final
cdef class Mover:
    """Copies blocks (c, y, x) as a staging.Move says, through the epilogue that `store(row_stride, spread)` gives."""

    def __init__(self, move, store):
        self.src, self.dst, self.src_size = strides_of(move.src), strides_of(move.dst), move.src.dtype.itemsize
        self.rows, self.columns, self.flat, self.single, self.woven = move[2:]
        strides = move.stride(move.src, move.rows), move.stride(move.src, move.columns)
        epilogue = store(move.stride(move.dst, move.rows), move.channel_spread)
        if strides[1] != 1 or epilogue.dst_type != move.src.dtype or epilogue.program.length > 2 or move.single:
            self.kernel = kernels.make(kernels.ReorderSpec(move.src.dtype, *strides, epilogue))
        self.src_row_bytes, self.dst_row_bytes = strides[0] * self.src_size, epilogue.row_stride * self.src_size

    cdef void copy(
        self, const char* src, int64_t src_channel, void* dst, int64_t offset, int64_t dst_channel,
        const void* const* operands, int64_t channel, int64_t channels, int64_t height, int64_t width,
    ) noexcept nogil:
        """`src` and `dst[offset]` are the first pixel's channel 0; `channel` is the first one's number for operands."""
        cdef int64_t extent[3]
        cdef int64_t c = 0, _y
        cdef ReorderArgs args
        if width * self.src.axes[3] == self.src.axes[2] and width * self.dst.axes[3] == self.dst.axes[2]:
            width, height = width * height, 1
        extent[ROW], extent[PIXEL] = height, width * (channels if self.flat else 1)
        while c < channels:
            extent[CHANNEL] = min(
                channels - c, left_in_block(&self.src, src_channel + c), left_in_block(&self.dst, dst_channel + c)
            )
            if self.single or not (self.flat or self.rows == CHANNEL or self.columns == CHANNEL):
                extent[CHANNEL] = 1
            args.m, args.n = extent[self.rows], extent[self.columns]
            args.src = src + channel_offset(&self.src, src_channel + c) * self.src_size
            args.output = Output(
                dst, operands, offset + channel_offset(&self.dst, dst_channel + c), channel + c, channel + c
            )
            for _y in range(1 if self.rows == ROW else height):
                self.copy_rows(&args)
                args.src += self.src.axes[2] * self.src_size
                args.output.offset += self.dst.axes[2]
            c += extent[CHANNEL]

    cdef inline void copy_rows(self, const ReorderArgs* args) noexcept nogil:
        """Rows that need no kernel move as bytes, which is several times faster for narrow types."""
        cdef char* dst = <char*>args.output.dst + args.output.offset * self.src_size
        cdef int64_t m
        if self.kernel is not None:
            self.kernel.native.call(args)
            return
        for m in range(args.m):
            memcpy(dst + m * self.dst_row_bytes, args.src + m * self.src_row_bytes, args.n * self.src_size)


cdef struct Stretch:
    # `length` pixels of one axis go from `source` on to `place` on. The next starts at `place + length`.
    int64_t place, source, length
    bint absent


cdef inline int64_t folded(int64_t i, int64_t size, int mode) noexcept nogil:
    """The pixel that np.pad puts at index i."""
    cdef int64_t period = size if mode == WRAP else 2 * size if mode == SYMMETRIC else max(2 * size - 2, 1)
    if mode == EDGE:
        return 0 if i < 0 else size - 1
    i = (i % period + period) % period
    return i if i < size else period - i - (mode == SYMMETRIC)


@cython.final
cdef class Source:
    """The input of a box, in place or staged, as a staging.Window says. `store` is as for Mover."""

    def __init__(self, src, window, str padding_mode, store, bint by_channel=False):
        self.image, self.buffer, self.extent = strides_of(src), strides_of(window.image), src.size
        self.src_size, self.size = src.dtype.itemsize, window.image.dtype.itemsize
        self.stride, self.dilation, self.before = window.stride, window.dilation, window.before
        self.reach, self.strip, self.mode = window.reach, window.strip, staging.PADDING_MODES.index(padding_mode)
        self.staged, self.padded, self.spare_channel = window.staged, window.padded, window.spare_channel
        self.x_phases, self.phase_stride = window.x_phases, window.phase_stride
        if window.staged:
            self.mover = Mover(staging.source_move(src, window, by_channel), store)
            self.nbytes = staging.buffer_bytes(window.image)

    cdef const char* origin(self, const char* src, const Box* box, int64_t channel, const char* buffer) noexcept nogil:
        """The address of the window's first pixel at `channel`. Unless it is padded, that may lie outside."""
        cdef int64_t offset = 0 if self.staged else self.image.start + box.first[0] * self.image.axes[0]
        cdef int64_t start
        cdef int axis
        offset += 0 if self.staged else channel_offset(&self.image, channel)
        for axis in range(0 if self.padded else 3):
            start = box.first[1 + axis] * self.stride[axis] - self.before[axis]
            offset += (min(start, 0) if self.staged else start) * self.buffer.axes[1 + axis]
        return (buffer if self.staged else src) + offset * self.size

    cdef void stage(
        self, const char* src, const Box* box, int64_t channel, int64_t channels, const int32_t* zero_points,
        int zero_byte, Held* held, char* buffer,
    ) noexcept nogil:
        """Fills the buffer. Padding is bytes of `zero_byte`; `zero_points` is the move's one operand."""
        cdef Stretch z, y, x
        cdef int64_t n, depth, first, offset
        cdef const char* pixel
        if self.padded and self.mode == ZEROS and needs_clearing(self, box, held):
            memset(buffer, zero_byte, self.nbytes)
        elif self.spare_channel and held.key == 0:
            memset(buffer, 0, self.nbytes)
        src += self.image.start * self.src_size
        z = Stretch(0, 0, 0, False)
        while next_stretch(self, box, 0, &z):
            y = Stretch(0, 0, 0, False)
            while not z.absent and next_stretch(self, box, 1, &y):
                x = Stretch(0, 0, 0, False)
                while not y.absent and next_stretch(self, box, 2, &x):
                    for n in range(0 if x.absent else box.count[0]):
                        for depth in range(z.length):
                            pixel = src + self.src_size * (
                                (box.first[0] + n) * self.image.axes[0] + (z.source + depth) * self.image.axes[1]
                                + y.source * self.image.axes[2] + x.source * self.image.axes[3]
                            )
                            offset = (
                                n * self.buffer.axes[0] + (z.place + depth) * self.buffer.axes[1]
                                + y.place * self.buffer.axes[2]
                            )
                            for first in range(min(self.x_phases, x.length)):
                                if is_unread(self, x.place + first):
                                    continue
                                self.mover.copy(
                                    pixel + first * self.image.axes[3] * self.src_size, channel, buffer,
                                    offset + x_offset(self, x.place + first), 0, <const void* const*>&zero_points,
                                    channel, channels, y.length,
                                    x.length if self.x_phases == 1 else pieces(x.length - first, self.x_phases),
                                )

    cdef Run* list_runs(
        self, const char* src, const Box* box, int64_t channel, int64_t channels, Run* last
    ) noexcept nogil:
        """Appends what the box reads, unless its runs could be too many."""
        cdef Range[4] spans  # along c, z, y and x
        cdef int[3] order = [0, 2, 3]  # adjacent elements last
        cdef int64_t[3] strides
        cdef int64_t first, end, n, z, count
        cdef int axis
        if self.image.channel == 1:
            order = [2, 3, 0]
        spans[0] = Range(channel, channels)
        for axis in range(3):
            first = box.first[1 + axis] * self.stride[axis] - self.before[axis]
            end = min(first + (box.count[1 + axis] - 1) * self.stride[axis] + self.reach[axis], self.extent[axis])
            spans[1 + axis] = Range(max(first, 0), max(end - max(first, 0), 0))
            strides[axis] = (self.image.axes[order[axis]] if order[axis] else self.image.channel) * self.src_size
        cdef Range outer = spans[order[0]], middle = spans[order[1]], inner = spans[order[2]]
        count = outer.count * middle.count
        if inner.count * strides[2] == strides[1]:
            count = 1 if middle.count * strides[1] == strides[0] else outer.count
        count *= box.count[0] * spans[1].count
        if self.image.block_stride or count > MOST_LISTED:
            return last
        for n in range(box.first[0], box.first[0] + box.count[0]):
            for z in range(spans[1].first, spans[1].first + spans[1].count):
                first = (self.image.start + n * self.image.axes[0] + z * self.image.axes[1]) * self.src_size
                last = add_runs(last, src + first, outer, middle, inner, strides)
        return last


cdef int64_t runs_bytes(int tensors) except -1:
    """Of a list that holds a box of so many."""
    return round_up((tensors * MOST_LISTED + 2) * sizeof(Run), 64)


cdef inline bint is_unread(Source s, int64_t place) noexcept nogil:
    """A stride longer than the kernel leaves phases that no tap meets."""
    return s.x_phases > s.reach[2] and s.padded and place % s.x_phases >= s.reach[2]


cdef inline int64_t x_offset(Source s, int64_t place) noexcept nogil:
    return place * s.buffer.axes[3] if s.x_phases == 1 else place % s.x_phases * s.phase_stride + place // s.x_phases


cdef bint next_stretch(Source s, const Box* box, int axis, Stretch* stretch) noexcept nogil:
    """Steps to the stretch after `stretch`; false at the end of the window."""
    cdef int64_t start = box.first[1 + axis] * s.stride[axis] - s.before[axis], size = s.extent[axis]
    cdef int64_t span = (box.count[1 + axis] - 1) * s.stride[axis] + 1, end = start + span + s.reach[axis] - 1
    stretch.place += stretch.length
    if not s.padded:
        start, end = max(start, 0), min(end, size)
    elif s.strip[axis]:
        if stretch.place % s.strip[axis] >= span:
            stretch.place += s.strip[axis] - span
        if stretch.place // s.strip[axis] * s.dilation[axis] >= s.reach[axis]:
            return False
        end = start + stretch.place // s.strip[axis] * s.dilation[axis] + span
        start += stretch.place // s.strip[axis] * (s.dilation[axis] - s.strip[axis])
    stretch.source = start + stretch.place
    if stretch.source >= end:
        return False
    stretch.length, stretch.absent = min(end, size) - stretch.source, False
    if 0 <= stretch.source < size:
        return True
    if s.mode == ZEROS:
        stretch.length, stretch.absent = (min(end, 0) if stretch.source < 0 else end) - stretch.source, True
    else:
        stretch.length, stretch.source = 1, folded(stretch.source, size, s.mode)
    return True


cdef bint needs_clearing(Source s, const Box* box, Held* held) noexcept nogil:
    """Whether the buffer holds data where this box has padding. Notes what the box will fill."""
    cdef bint stale = held.key == 0, pads = False
    cdef int64_t start, length, low, high
    cdef int axis
    for axis in range(3):
        start = box.first[1 + axis] * s.stride[axis] - s.before[axis]
        length = (box.count[1 + axis] - 1) * s.stride[axis] + s.reach[axis]
        low, high = max(-start, 0), min(s.extent[axis] - start, length)
        pads |= low > 0 or high < length
        stale |= held.low[axis] < low or held.high[axis] > high or s.strip[axis] > 0
        held.low[axis], held.high[axis] = low, high
    if stale and not pads:  # what is left of earlier boxes stays until one has padding
        held.low[0] = -1
    return stale and pads


@cython.final
cdef class Sink:
    """The output of a box, in place or staged, as a staging.Tile says. `store` is as for Mover."""

    def __init__(self, tile, dst, store):
        self.image, self.buffer, self.extent = strides_of(dst), strides_of(tile.image), dst.size
        self.size, self.interleave, self.staged = tile.image.dtype.itemsize, tile.interleave, tile.staged
        self.x_phases, self.phase_stride = tile.x_phases, tile.phase_stride
        if tile.staged:
            self.mover = Mover(staging.sink_move(tile, dst), store)
            self.nbytes = staging.buffer_bytes(tile.image)

    cdef int64_t offset(self, const Box* box, int64_t channel) noexcept nogil:
        """Of the box's first output in the result."""
        cdef int64_t offset = self.image.start + channel_offset(&self.image, channel)
        cdef int axis
        offset += box.first[0] * self.image.axes[0]
        for axis in range(3):
            offset += box.first[1 + axis] * self.interleave[axis] * self.image.axes[1 + axis]
        return offset

    cdef void flush(
        self, const char* buffer, const Box* box, int64_t channel, int64_t channels, void* dst,
        const void* const* operands,
    ) noexcept nogil:
        cdef int64_t count[3]
        cdef int64_t origin = self.offset(box, 0), n, z, first, offset
        cdef const char* plane
        cdef int axis
        for axis in range(3):
            first = box.first[1 + axis] * self.interleave[axis]
            count[axis] = min(box.count[1 + axis] * self.interleave[axis], self.extent[axis] - first)
        for n in range(box.count[0]):
            for z in range(count[0]):
                plane = buffer + (n * self.buffer.axes[0] + z * self.buffer.axes[1]) * self.size
                offset = origin + n * self.image.axes[0] + z * self.image.axes[1]
                if self.mover.woven:
                    weave(self, plane, dst, offset, operands, channel, channels, count[1], count[2])
                    continue
                for first in range(min(self.x_phases, count[2])):
                    self.mover.copy(
                        plane + first * self.phase_stride * self.size, 0, dst, offset + first * self.image.axes[3],
                        channel, operands, channel, channels, count[1], pieces(count[2] - first, self.x_phases),
                    )


cdef void weave(
    Sink s, const char* src, void* dst, int64_t offset, const void* const* operands, int64_t first, int64_t channels,
    int64_t height, int64_t width,
) noexcept nogil:
    """Interleaves the phases of each channel's rows, whose last stride may be cut short."""
    cdef int64_t whole = width // s.x_phases, rest = width % s.x_phases, channel, at
    for channel in range(first, first + channels):
        at = offset + channel * s.image.channel
        s.mover.copy(src, 0, dst, at, 0, operands, channel, s.x_phases, height, whole)
        s.mover.copy(src + whole * s.size, 0, dst, at + width - rest, 0, operands, channel, rest, height, 1)
        src += s.buffer.channel * s.size
