"""Readies packed weights for crossed products, which balance.hpp describes.

Each k gives a power of two, its gain, to the data, so that a channel weighs as much as it adds to the results. Each
slice of a column is then scaled to a largest magnitude in [2, 4). The gains' signs are scrambled, so that the terms
a0 * a1 and b0 * b1 do not pile up where data or weights are all positive.
"""

from libc.math cimport fabsf, ldexp
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset
from libcpp.numeric cimport accumulate
from libcpp.vector cimport vector

from .boxes cimport pieces
from .dnnlx_jit cimport parallel_for
from .native cimport CROSS_SPAN, opens_pair

cdef enum:
    WIDEST = 64  # columns in a block
    GREATEST_GAIN = 30  # as a power of two; gains mostly exceed 1, so that no denormal datum loses bits

cdef float LEAST_COLUMN = 1e-22  # as a sum of magnitudes; smaller weights would underflow as they give up the gains

# A datum leaves its rounding error in every column, however little it weighs there. So weights are refused if many in a
# row or a column are faint beside the column's largest, or if zeros, which may be meant to shut a channel out, are more
# than chance would give.
cdef float FAINT = 1.0 / 512, ZERO = 2e-7  # the second once it is scaled
cdef int64_t FAINT_ONE_IN = 4, ZERO_ONE_IN = 1 << 17


cdef struct Job:
    const Blocks* blocks
    float* rows  # [block][k]: a row's share of its columns' magnitude, and later its count of faint weights
    const float* inverses  # of the gains: [matrix][k]
    float* zeros  # in each block
    bint uneven


cdef inline float* block_at(const Blocks* b, int64_t index) noexcept nogil:
    return <float*>(b.data + index * b.pitch)


cdef inline float power_below(float value) noexcept nogil:
    """The greatest power of two that is at most |value|; 0 for a denormal."""
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    bits &= 0x7f800000u
    memcpy(&value, &bits, 4)
    return value


cdef inline float total(const float* lanes) noexcept nogil:
    cdef float sum = 0
    cdef int i
    for i in range(4):
        sum += (lanes[i] + lanes[4 + i]) + (lanes[8 + i] + lanes[12 + i])
    return sum


# The loops over a block's columns go 16 at a time, which compilers turn into vectors with no code for a tail.


cdef void weigh_rows(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Blocks* b = (<Job*>context).blocks
    cdef const float* w = block_at(b, index)
    cdef float columns[WIDEST]
    cdef float lanes[16]
    cdef int64_t k, n, i
    memset(columns, 0, sizeof(columns))
    for k in range(b.steps):
        for n in range(0, b.width, 16):
            for i in range(16):
                columns[n + i] += fabsf(w[k * b.width + n + i])
    for n in range(b.width):
        if 0 < columns[n] < LEAST_COLUMN:
            (<Job*>context).uneven = True
        columns[n] = 1 / max(columns[n], LEAST_COLUMN)
    for k in range(b.steps):
        memset(lanes, 0, sizeof(lanes))
        for n in range(0, b.width, 16):
            for i in range(16):
                lanes[i] += fabsf(w[k * b.width + n + i]) * columns[n + i]
        (<Job*>context).rows[index * b.steps + k] = total(lanes)


cdef void scale_block(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef const Blocks* b = job.blocks
    cdef float* terms = block_at(b, index) + b.steps * b.width
    cdef int64_t first = 0, n
    while first < b.steps:
        for n in range(0, b.width, 16):
            if not scale_columns(
                block_at(b, index) + first * b.width + n, b.width, min(b.slice, b.steps - first),
                job.inverses + index // b.count * b.steps + first, job.rows + index * b.steps + first,
                job.zeros + index, terms + n,
            ):
                job.uneven = True
        first, terms = first + b.slice, terms + 2 * b.width


cdef bint scale_columns(
    float* w, int64_t width, int64_t steps, const float* inverses, float* faint_in_row, float* zeros, float* terms
) noexcept nogil:
    """Scales a slice of 16 columns, and writes its terms. False if a column is out of range or largely faint."""
    cdef float largest[16]
    cdef float factors[16]
    cdef float corrections[16]
    cdef float faint_in_column[16]
    cdef float zeros_in_column[16]
    cdef float row[16]
    cdef float faint[16]
    cdef float inverse, scale
    cdef int64_t k, i, live = 0
    for i in range(16):
        largest[i] = corrections[i] = faint_in_column[i] = zeros_in_column[i] = 0
    for k in range(steps):
        inverse = inverses[k]
        for i in range(16):
            largest[i] = max(largest[i], fabsf(w[k * width + i] * inverse))
    for i in range(16):
        scale = power_below(largest[i])
        factors[i], terms[width + i] = 2 / scale if scale > 1e-37 else 0, scale / 4
        if largest[i] and not 1e-37 < scale < 1e37:
            return False
    for k in range(steps):
        inverse = inverses[k]
        memcpy(row, w + k * width, sizeof(row))
        for i in range(0 if inverse else 16):
            if row[i]:  # so small that it weighed nothing
                return False
        for i in range(16):
            row[i] = row[i] * inverse * factors[i]
            faint[i] = <float>1 if fabsf(row[i]) < largest[i] * factors[i] * FAINT else <float>0
        memcpy(w + k * width, row, sizeof(row))
        if inverse:
            live += 1
            faint_in_row[k] += total(faint)
            for i in range(16):
                faint_in_column[i] += faint[i]
                zeros_in_column[i] += faint[i] if fabsf(row[i]) < ZERO else <float>0
        if 0 < k < steps - steps % CROSS_SPAN and opens_pair(k - 1):
            for i in range(16):
                corrections[i] -= w[(k - 1) * width + i] * row[i]
    zeros[0] += total(zeros_in_column)
    memcpy(terms, corrections, sizeof(corrections))
    for i in range(16):
        if faint_in_column[i] * FAINT_ONE_IN > live + 8:
            return False
    return True


cdef inline double row_sum(const Blocks* b, const float* rows, int64_t matrix, int64_t k) noexcept nogil:
    cdef double sum = 0
    cdef int64_t block
    for block in range(matrix * b.count, (matrix + 1) * b.count):
        sum += rows[block * b.steps + k]
    return sum


cdef bint balance(const Blocks* b) except -1:
    """False, with the weights spoilt, if crossed products would be less accurate on them than is usual."""
    cdef int64_t blocks = b.matrices * b.count, spans = pieces(b.steps, CROSS_SPAN), matrix, k
    cdef vector[float] rows = vector[float](blocks * b.steps), inverses = vector[float](b.matrices * b.steps)
    cdef vector[float] zeros = vector[float](blocks)
    cdef Job job = Job(b, rows.data(), inverses.data(), zeros.data(), False)
    cdef float* gains
    cdef double share
    parallel_for(weigh_rows, &job, blocks, 0, 0.1 * blocks * b.pitch)
    memset(b.gains, 0, 4 * b.matrices * spans * CROSS_SPAN)
    for matrix in range(b.matrices):
        gains = b.gains + matrix * spans * CROSS_SPAN
        for k in range(b.steps):
            share = row_sum(b, rows.data(), matrix, k) / (b.count * b.width)
            if not share < 2:  # a weight is not finite
                return False
            if share:
                gains[k] = power_below(max(<float>ldexp(share, GREATEST_GAIN), <float>1e-30))
                gains[k] *= -1 if <uint32_t>(k * k * k) * 0x9e3779b1u >> 31 else 1
                inverses[matrix * b.steps + k] = 1 / gains[k]
    memset(rows.data(), 0, 4 * rows.size())
    parallel_for(scale_block, &job, blocks, 0, 0.2 * blocks * b.pitch)
    for matrix in range(b.matrices):
        for k in range(b.steps):
            job.uneven |= row_sum(b, rows.data(), matrix, k) * FAINT_ONE_IN > b.count * b.width + 8
    return not job.uneven and accumulate(zeros.begin(), zeros.end(), 0.0) * ZERO_ONE_IN <= blocks * b.steps * b.width
