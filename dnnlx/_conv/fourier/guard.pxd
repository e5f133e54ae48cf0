"""A transform's rounding error is about the same in every output of a box, and in scale with the box's largest value.

An output is a suspect if its own window is far below that on average, or if it is so small that the error could be all
of it. Suspects are summed directly, which keeps fill values within their windows, zeros exact and signs right.
"""

from libc.math cimport fabs, rint
from libc.stdint cimport int64_t

from .transform cimport real


cdef enum:
    PROBES = 32
    SEARCH_COST = 16  # products, for a cell that is searched in vain: most such boxes are refused in the end


cdef struct Cells:
    # Along z, y and x.
    int64_t first[3]
    int64_t end[3]


cdef struct Field:
    # A box within its flat window. An output has the index of its window's first cell.
    Cells outputs, data  # beyond the data lie zeros of padding
    int64_t kernel[3]
    int64_t strides[3]


cdef struct Suspects:
    int64_t count, most
    int64_t products  # that their sums may still take
    int64_t* indices


cdef inline int64_t index_of(const Field* f, int64_t z, int64_t y, int64_t x) noexcept nogil:
    return z * f.strides[0] + y * f.strides[1] + x


cdef inline Cells output_at(const Field* f, int64_t index) noexcept nogil:
    cdef Cells output
    cdef int axis
    for axis in range(3):
        output.first[axis], index = index // f.strides[axis], index % f.strides[axis]
        output.end[axis] = output.first[axis] + 1
    return output


cdef inline Cells shared_data(const Field* f, const Cells* outputs) noexcept nogil:
    """What the windows of all these outputs hold."""
    cdef Cells shared
    cdef int axis
    for axis in range(3):
        shared.first[axis] = max(outputs.end[axis] - 1, f.data.first[axis])
        shared.end[axis] = min(outputs.first[axis] + f.kernel[axis], f.data.end[axis])
    return shared


cdef inline int64_t count_of(const Cells* cells) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(3):
        count *= max(cells.end[axis] - cells.first[axis], 0)
    return count


cdef inline bint suspect(const Field* f, const Cells* output, Suspects* suspects, int64_t known) noexcept nogil:
    """Unless it is among the first `known`. False if there are too many."""
    cdef Cells window = shared_data(f, output)
    cdef int64_t index = index_of(f, output.first[0], output.first[1], output.first[2]), i
    for i in range(known):
        if suspects.indices[i] == index:
            return True
    suspects.products -= count_of(&window)
    if suspects.count == suspects.most or suspects.products < 0:
        return False
    suspects.indices[suspects.count] = index
    suspects.count += 1
    return True


cdef inline bint find_quiet(
    const Field* f, const real* signal, const Cells* outputs, double least, Suspects* suspects
) noexcept nogil:
    """Suspects those of `outputs` whose windows average below `least`. Loud enough cells clear all that share them."""
    cdef Cells shared = shared_data(f, outputs), part = outputs[0]
    cdef int64_t z, y, x, length, longest = 1
    cdef double lacking = least * count_of(&shared)
    cdef int axis, cut = 0
    for z in range(shared.first[0], shared.end[0]):
        for y in range(shared.first[1], shared.end[1]):
            for x in range(shared.first[2], shared.end[2]):
                lacking -= fabs(signal[index_of(f, z, y, x)])
                if lacking <= 0:
                    return True
    suspects.products -= SEARCH_COST * count_of(&shared)
    for axis in range(3):
        length = outputs.end[axis] - outputs.first[axis]
        if (length - 1) * f.kernel[cut] > (longest - 1) * f.kernel[axis]:
            cut, longest = axis, length
    if longest == 1:
        return suspect(f, outputs, suspects, suspects.count)
    length = min(longest // 2, f.kernel[cut] - f.kernel[cut] // 8)
    while part.first[cut] < outputs.end[cut]:
        part.end[cut] = min(part.first[cut] + length, outputs.end[cut])
        if not find_quiet(f, signal, &part, least, suspects):
            return False
        part.first[cut] += length
    return True


cdef inline bint find_faint(
    const Field* f, const real* sums, const real* smallest, int64_t lanes, int64_t scanned, double least,
    Suspects* suspects,
) noexcept nogil:
    """Suspects the sums below `least`, given the `smallest` in each lane of each run of `scanned` vectors."""
    cdef int64_t end = index_of(f, f.outputs.end[0] - 1, f.outputs.end[1] - 1, f.outputs.end[2]), i, vector, index
    cdef Cells output
    for i in range(((end - 1) // (lanes * scanned) + 1) * lanes):
        for vector in range(scanned if smallest[i] < least else 0):
            index = (i // lanes * scanned + vector) * lanes + i % lanes
            if index < end and fabs(sums[index]) < least:
                output = output_at(f, index)
                if output.end[1] <= f.outputs.end[1] and output.end[2] <= f.outputs.end[2]:
                    if not suspect(f, &output, suspects, 0):
                        return False
    return True


cdef inline double dot(const real* a, const real* b, int64_t n) noexcept nogil:
    """In four parts, which do not wait for each other."""
    cdef double[4] parts = [0, 0, 0, 0]
    cdef int64_t i
    for i in range(n // 4):
        parts[0] += <double>a[4 * i] * b[4 * i]
        parts[1] += <double>a[4 * i + 1] * b[4 * i + 1]
        parts[2] += <double>a[4 * i + 2] * b[4 * i + 2]
        parts[3] += <double>a[4 * i + 3] * b[4 * i + 3]
    for i in range(max(n, 0) // 4 * 4, n):
        parts[0] += <double>a[i] * b[i]
    return (parts[0] + parts[1]) + (parts[2] + parts[3])


cdef inline double direct_sum(const Field* f, const real* signal, const real* taps, int64_t index) noexcept nogil:
    cdef Cells output = output_at(f, index), cells = shared_data(f, &output)
    cdef int64_t z, y, x = cells.first[2], tap
    cdef double total = 0
    for z in range(cells.first[0], cells.end[0]):
        for y in range(cells.first[1], cells.end[1]):
            tap = ((z - output.first[0]) * f.kernel[1] + y - output.first[1]) * f.kernel[2] + x - output.first[2]
            total += dot(signal + index_of(f, z, y, x), taps + tap, cells.end[2] - x)
    return total


cdef inline bint is_mostly_whole(const real* signal, int64_t length) noexcept nogil:
    """By a few probes, among which zeros do not count."""
    cdef int64_t i, majority = 0
    cdef real probe
    for i in range(PROBES):
        probe = signal[i * (length // PROBES - 1)]
        if probe != 0:
            majority += 1 if probe == rint(probe) else -1
    return majority >= 0
