"""Writes the part of an axis's matrix that one tile needs, with offsets from the first cell that the tile reads."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport rint
from libc.stdint cimport INT64_MAX, int16_t, int64_t, uint8_t
from libc.string cimport memmove, memset

from .._core.arrays cimport data_of
from .matrix cimport reach, total_weight, weight

import numpy as np

from . import bands

cdef enum:
    ONE = 1 << 15  # as a weight in fixed point
    CHUNK = 1 << 16  # taps of a long axis that are taken at once


cdef void to_fixed_point(Tap* entry) noexcept nogil:
    """Rounds the weights by largest remainders, which keeps their sum at one."""
    cdef int64_t t, largest, whole, lack = ONE
    for t in range(1, 1 + entry.offset):
        entry[t].f64 *= ONE
        lack -= <int64_t>rint(entry[t].f64)
    cdef int64_t step = 1 if lack > 0 else -1
    for _ in range(lack * step):
        largest = 1
        for t in range(2, 1 + entry.offset):
            if (entry[t].f64 - rint(entry[t].f64)) * step > (entry[largest].f64 - rint(entry[largest].f64)) * step:
                largest = t
        entry[largest].f64 = rint(entry[largest].f64) + step
    t = 0
    while t < entry.offset:
        t += 1
        whole = <int64_t>rint(entry[t].f64)
        if whole > ONE:  # only where an edge cuts a cubic short, which leaves room to split the tap
            memmove(entry + t + 1, entry + t, (entry.offset - t + 1) * sizeof(Tap))
            entry.offset += 1
            entry[t + 1].f64, whole = whole // 2, whole - whole // 2
        entry[t].fixed[0] = entry[t].fixed[1] = min(whole, ONE - 1)  # no product can tell that from ONE


cdef int64_t list_taps(
    const Band* b, int64_t result, Range cells, int64_t origin, int64_t stride, Tap* taps, double scale=1
) noexcept nogil:
    """Those among `cells` whose weight is not zero. Returns their count."""
    cdef double value, total = total_weight(b, result) if b.antialias and not b.adjoint else 1
    cdef int64_t cell, count = 0
    for cell in range(cells.first, cells.first + cells.count):
        value = weight(b, cell, result) if b.adjoint else weight(b, result, cell) / total
        if value:
            taps[count].offset, taps[count].f64 = (cell - origin) * stride, value * scale
            count += 1
    return count


cdef object resize_in_chunks(x, int axis, Band b):
    """In float64, for results with so many taps that a table of them would be huge."""
    cdef int64_t result, first, count
    cdef Range cells
    x, taps = np.moveaxis(x, axis, -1), np.empty(CHUNK, [("cell", np.int64), ("weight", float)])
    resized, step = np.zeros((*x.shape[:-1], b.writes)), max(min(CHUNK, 16 * CHUNK * b.reads // x.size), 1)
    for result in range(b.writes):
        cells = reach(&b, result, result)
        for first in range(cells.first, cells.first + cells.count, step):
            count = min(step, cells.first + cells.count - first)
            count = list_taps(&b, result, Range(first, count), 0, 1, <Tap*>data_of(taps))
            chunk = taps[:count]
            resized[..., result] += np.einsum("...t,t", x[..., chunk["cell"]].astype(float), chunk["weight"])
            PyErr_CheckSignals()
    return np.moveaxis(resized, -1, axis)


cdef int64_t list_joint_taps(const Band* h, const Band* w, int64_t result, int64_t stride, Tap* taps) noexcept nogil:
    cdef int64_t row = result // w.writes, column = result % w.writes, cell, count = 0
    cdef Range rows = reach(h, row, row)
    cdef Tap outer
    for cell in range(rows.first, rows.first + rows.count):
        if list_taps(h, row, Range(cell, 1), 0, 1, &outer):
            count += list_taps(w, column, reach(w, column, column), -cell * w.reads, stride, taps + count, outer.f64)
    return count


cdef void write_taps(
    const Band* b, const Band* factors, const Form* form, const Piece* piece, Tap* entry
) noexcept nogil:
    cdef int64_t result, cell
    for result in range(piece.written.first, piece.written.first + piece.written.count):
        if factors.reads:
            entry.offset = list_joint_taps(factors, factors + 1, result, form.stride, entry + 1)
        else:
            entry.offset = list_taps(b, result, reach(b, result, result), piece.read.first, form.stride, entry + 1)
        if form.weight_bytes == 4:
            for cell in range(1, 1 + entry.offset):
                entry[cell].f32 = <float>entry[cell].f64
        elif form.weight_bytes == 2:
            to_fixed_point(entry)
        entry += 1 + form.taps


cdef struct Lane:
    # The taps that one lane of a vector still lacks, and its channel's offset within their pixels.
    const Tap* tap
    const Tap* end
    int64_t channel


cdef inline int64_t next_offset(const Lane* lane) noexcept nogil:
    return lane.tap.offset + lane.channel if lane.tap < lane.end else INT64_MAX


cdef inline int64_t write_round(const Form* form, Lane* lanes, int64_t start, char* table) noexcept nogil:
    """Gives each lane its next tap, if that is in the window at `start`. Returns the lowest offset that is left."""
    cdef int64_t j, place, lowest = INT64_MAX, end = start + form.window * form.itemsize
    cdef uint8_t* picks = <uint8_t*>table + form.lanes * form.weight_bytes
    memset(table, 0, form.round_bytes)
    for j in range(form.lanes):
        if next_offset(lanes + j) < end:
            place = <unsigned>(next_offset(lanes + j) - start) // <unsigned>form.itemsize
            if form.weight_bytes == 8:
                (<double*>table)[j] = lanes[j].tap.f64
                picks[2 * j], picks[2 * j + 1] = PICKED + 2 * place, PICKED + 2 * place + 1
            elif form.weight_bytes == 4:
                (<float*>table)[j], picks[j] = lanes[j].tap.f32, PICKED + place
            else:
                (<int16_t*>table)[j], picks[j] = lanes[j].tap.fixed[0], PICKED + place
            lanes[j].tap += form.parts
        lowest = min(lowest, next_offset(lanes + j))
    return lowest


cdef char* write_vector(const Form* form, Lane* lanes, int64_t last_start, char* table) noexcept nogil:
    """Covers the lanes' taps with windows, each of which starts at the lowest tap left. Returns their end."""
    cdef int64_t j, lowest = INT64_MAX
    cdef Window* window
    for j in range(form.lanes):
        lowest = min(lowest, next_offset(lanes + j))
    while True:
        window, table = <Window*>table, table + sizeof(Window)
        window.offset, window.rounds = min(0 if lowest == INT64_MAX else lowest, last_start), 0
        while lowest < window.offset + form.window * form.itemsize:
            lowest = write_round(form, lanes, window.offset, table)
            table += form.round_bytes
            window.rounds += 1
        window.last = lowest == INT64_MAX
        if window.last:
            return table


cdef char* write_windows(const Band* b, const Form* form, const Piece* piece, Tap* entry, char* table) noexcept nogil:
    cdef Lane lanes[MOST_LANES]
    cdef const Tap* end = entry + piece.written.count * (1 + form.taps)
    cdef int64_t j, vectors = 0, channel = 0, last_start = INT64_MAX
    if form.bounded:
        last_start = (b.reads - piece.read.first) * form.stride - form.window * form.itemsize
    while entry != end or vectors % form.parts:
        for j in range(form.lanes):
            lanes[j] = Lane(NULL, NULL, 0)
            if entry == end:
                continue
            lanes[j] = Lane(entry + 1 + (j & form.parts - 1), entry + 1 + entry.offset, channel)
            channel += form.itemsize if (j + 1) & form.parts - 1 == 0 else 0
            if channel == form.stride:
                channel, entry = 0, entry + 1 + form.taps
        table, vectors = write_vector(form, lanes, last_start, table), vectors + 1
    return table


cdef bint is_inside(const Band* b, const Form* form, const Piece* piece) noexcept nogil:
    """Whether no edge of the axis bears on the piece's table."""
    cdef int64_t margin = (b.high - b.low) // b.spacing + 2 if b.adjoint else 0
    return (
        0 < piece.read.first and piece.read.first + piece.read.count + form.window < b.reads
        and margin <= piece.written.first <= b.writes - form.tile - margin
    )


@cython.final
cdef class Axis:
    """An axis cut into tiles. It keeps their tables if the plan says so; otherwise each task writes its own."""

    def __init__(self, band, form):
        cdef vector[char] memory
        cdef Piece piece
        cdef int64_t tile, size, shared = -1
        if isinstance(band, bands.Joint):
            self.factors[0], self.factors[1] = band.height._asdict(), band.width._asdict()
            band = bands.Band(band.reads, band.writes)
        self.band, self.form = band._asdict(), form._asdict()
        self.tiles = (self.band.writes + self.form.tile - 1) // self.form.tile
        if not self.form.kept:
            self.scratch_bytes = self.form.taps_bytes + self.form.windows_bytes
            return
        memory.resize(self.form.taps_bytes + self.form.windows_bytes)
        for tile in range(self.tiles):
            piece = self.piece(tile)
            repeats = self.form.repeats and is_inside(&self.band, &self.form, &piece)
            if repeats and shared >= 0:
                self.starts.push_back(shared)
                continue
            self.starts.push_back(self.tables.size())
            shared = self.starts.back() if repeats else shared
            size = self.write_table(&piece, memory.data())
            self.tables.insert(self.tables.end(), <char*>piece.table, <char*>piece.table + size)
        self.tables.shrink_to_fit()

    cdef int64_t write_table(self, Piece* piece, char* memory) noexcept nogil:
        """Points the piece to its table, within `memory`, and returns the table's size."""
        write_taps(&self.band, self.factors, &self.form, piece, <Tap*>memory)
        if not self.form.window:
            piece.table = memory
            return self.form.taps_bytes
        piece.table = memory + self.form.taps_bytes
        return write_windows(&self.band, &self.form, piece, <Tap*>memory, <char*>piece.table) - piece.table

    cdef Piece piece(self, int64_t tile) noexcept nogil:
        cdef Piece piece
        cdef int64_t first = tile * self.form.tile, end = min(first + self.form.tile, self.band.writes)
        if self.form.even:
            first, end = tile * self.band.writes // self.tiles, (tile + 1) * self.band.writes // self.tiles
        piece.tile, piece.written = tile, Range(first, end - first)
        if self.tiles == 1:
            piece.read = Range(0, self.band.reads)
        elif not self.form.taps:
            piece.read = piece.written
        else:
            piece.read = reach(&self.band, first, end - 1)
        piece.table = NULL
        return piece

    cdef int64_t needed(self, const Piece* piece, int64_t results) noexcept nogil:
        """How many of the cells that a piece reads must be ready for so many of its results."""
        cdef Range cells = reach(&self.band, piece.written.first, piece.written.first + results - 1)
        return min(cells.first + cells.count - piece.read.first, piece.read.count)

    cdef int64_t clusters(self, const Piece* piece) noexcept nogil:
        """Into how many ranges the cells fall that a piece really reads."""
        return piece.written.count if self.form.sparse else 1

    cdef Range cluster(self, const Piece* piece, int64_t number) noexcept nogil:
        cdef int64_t result = piece.written.first + number
        return reach(&self.band, result, result) if self.form.sparse else piece.read

    cdef char* supply_table(self, Piece* piece, char* scratch) noexcept nogil:
        """Returns the end of the scratch memory that it may have used."""
        if self.form.kept:
            piece.table = self.tables.data() + self.starts[piece.tile]
        elif self.form.taps:
            self.write_table(piece, scratch)
        return scratch + self.scratch_bytes
