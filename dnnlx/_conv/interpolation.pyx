"""The arithmetic behind toom_cook.py's matrices. It is compiled because a first call waits for it."""

from libc.math cimport sqrt
from libcpp.vector cimport vector


def interpolation(vector[double] points, int size, int taps):
    """The rows for inputs, weights and outputs, at these points and infinity.

    The inputs' rows are the coefficients of P(x) / (x - p) for each point, then of P(x), whose roots are the points.
    """
    cdef int n = points.size() + 1, i
    cdef vector[double] whole = vector[double](n), quotient = vector[double](n)
    cdef list inputs = [], weights = []
    cdef double p, value
    whole[0] = 1
    for p in points:
        for i in range(n - 1, -1, -1):
            whole[i] = (whole[i - 1] if i else 0) - p * whole[i]
    for p in points:
        value = 0  # of the quotient at its own point
        for i in range(n - 2, -1, -1):  # exact, since the points are short binary fractions
            quotient[i] = whole[i + 1] + p * quotient[i + 1]
            value = value * p + quotient[i]
        inputs.append(tuple(quotient))
        weights.append(tuple([p**i / value for i in range(taps)]))
    inputs.append(tuple(whole))
    weights.append((0.0,) * (taps - 1) + (1.0,))
    outputs = [tuple([p**i for p in points] + [1.0 if i == size - 1 else 0.0]) for i in range(size)]
    return tuple(inputs), tuple(weights), tuple(outputs)


cdef double power(tuple row) except -1:
    cdef double x, total = 0
    for x in row:
        total += x * x
    return total


def rounding_error(tuple inputs, tuple weights, tuple outputs):
    """On random data, that of the worst output over that of the direct sum."""
    cdef vector[double] products = [power(inputs[i]) * power(weights[i]) for i in range(len(inputs))]
    cdef double factor, total, worst = 0
    cdef size_t k
    for row in outputs:
        total = 0
        for k in range(products.size()):
            factor = row[k]
            total += factor * factor * products[k]
        worst = max(worst, total)
    return sqrt(worst / len(weights[0]))
