# cython: boundscheck=False, wraparound=False
"""The sums of the matrix functions."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t


ctypedef fused number:
    double
    int64_t


def add_product(number[:, ::1] sums, const number[:, ::1] a, const number[:, ::1] b, Py_ssize_t top, Py_ssize_t end):
    """sums[m, n] += a[m, k] * b[k, n], for the rows from `top` to `end`."""
    cdef Py_ssize_t m, n, k
    if top < 0 or not end <= a.shape[0] == sums.shape[0] or (a.shape[1], sums.shape[1]) != (b.shape[0], b.shape[1]):
        raise ValueError("the matrices do not fit together")
    for m in range(top, end):
        PyErr_CheckSignals()
        with nogil:
            for k in range(a.shape[1]):
                for n in range(b.shape[1]):
                    sums[m, n] += a[m, k] * b[k, n]


def add_scaled(number[:, ::1] sums, const number[:, ::1] a, const number[::1] b, Py_ssize_t top, Py_ssize_t end):
    """sums[m, n] += a[m, n] * b[n], for the rows from `top` to `end`."""
    cdef Py_ssize_t m, n
    if top < 0 or not end <= a.shape[0] == sums.shape[0] or not a.shape[1] == b.shape[0] == sums.shape[1]:
        raise ValueError("the matrices do not fit together")
    with nogil:
        for m in range(top, end):
            for n in range(b.shape[0]):
                sums[m, n] += a[m, n] * b[n]
