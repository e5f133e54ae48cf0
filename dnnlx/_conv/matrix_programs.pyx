"""Turns a transform's matrix into a short program. It is compiled because a first call waits for it."""

from functools import cache

from .._core.kernels import TransformAxis
from .._core.program import fma, lower, read


cdef bint mirrored(a, b) except -1:
    """Whether the two are equal but for some signs, so that a sum and a difference serve both."""
    cdef double x, y
    cdef bint same = False, opposite = False
    for x, y in zip(a, b):
        if abs(x) != abs(y):
            return False
        same, opposite = same or x == y != 0, opposite or x != y
    return same and opposite


cdef list part(a, b, bint same):
    """The entries of `a` whose signs in `b` are the same, or else opposite."""
    return [x if (x == y) == same else 0.0 for x, y in zip(a, b)]


cdef object times(x, long n):
    return x if n == 1 else x << int(n).bit_length() - 1 if n > 0 and n & (n - 1) == 0 else x * n


cdef object combine(row, list values, bint integer):
    """row @ values"""
    cdef double factor
    cdef list ranks = [[], [], []]  # the terms that need no product come first, and an integer's negative ones last
    for factor, x in zip(row, values):
        if factor:
            (<list>ranks[2 if integer and factor < 0 else factor != 1]).append((factor, x))
    total = None
    for factor, x in ranks[0] + ranks[1] + ranks[2]:
        if integer:
            x, factor = (times(x, <long>factor), 1) if total is None or factor > 0 else (times(x, <long>-factor), -1)
        if factor == 1 or (factor == -1 and total is not None):
            total = x if total is None else total + x if factor == 1 else total - x
            continue
        total = x * factor if total is None else fma(x, factor, total)
    return total


cdef list blocks(matrix):
    """The numbers of the rows and of the columns of each part of the matrix that shares none with the others."""
    cdef list found = []
    cdef set rows, columns
    for number, row in enumerate(matrix):
        rows, columns = {number}, {i for i, x in enumerate(row) if x}
        for block in [block for block in found if not columns.isdisjoint(block[1])]:
            found.remove(block)
            rows, columns = rows | block[0], columns | block[1]
        found.append((rows, columns))
    return [(sorted(rows), sorted(columns)) for rows, columns in found]


cdef list product(list rows, list values, bint integer, after):
    cdef Py_ssize_t i
    cdef list columns = list(zip(*rows)), results = []
    for i in range(len(values) - 1 if len(rows) < len(values) else 0):
        if mirrored(a := columns[i], b := columns[i + 1]):
            values[i : i + 2] = values[i] + values[i + 1], values[i] - values[i + 1]
            columns[i : i + 2] = part(a, b, True), part(a, b, False)
    rows = list(zip(*columns))
    while (i := len(results)) < len(rows):
        if i + 1 < len(rows) and mirrored(rows[i], rows[i + 1]) and len(values) - rows[i].count(0) > 2:
            even, odd = [combine(part(rows[i], rows[i + 1], same), values, integer) for same in (True, False)]
            results += [finished(even + odd, after), finished(even - odd, after)]
        else:
            results.append(finished(combine(rows[i], values, integer), after))
    return results


@cache
def transform_axis(matrix, bint integer=False, after=None):
    """The program for `after(matrix @ x)`. It takes one block at a time, so that few values are live."""
    cdef list results = [None] * len(matrix)
    for rows, columns in blocks(matrix):
        block = [[matrix[i][j] for j in columns] for i in rows]
        for number, value in zip(rows, product(block, [read(j, integer) for j in columns], integer, after)):
            results[number] = value
    return TransformAxis(len(matrix[0]), len(matrix), lower(results))


cdef object finished(value, after):
    return after(value) if after else value
