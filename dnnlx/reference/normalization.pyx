"""Local response normalization, one window at a time."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

import numpy as np

from .._lrn.descriptor import LrnDesc
from .._lrn.drivers import Lrn, LrnBackward
from .frame import Sums, answer, largest, oracle, planes


cdef object window_sums(object terms, object desc, bint mirrored):
    """The sum of (n, c, d, h, w) `terms` over each element's window, or over the windows that hold it."""
    cdef const double[:, :, :, :, ::1] x = terms
    cdef int64_t before = (desc.size - 1) // 2, after = desc.size // 2, n, c, d, h, w, i, j, k
    cdef bint within = desc.within_channel
    result = np.zeros_like(terms)
    cdef double[:, :, :, :, ::1] sums = result
    if mirrored:
        before, after = after, before
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            for d in range(x.shape[2]):
                for h in range(x.shape[3]):
                    for w in range(x.shape[4]):
                        PyErr_CheckSignals()
                        if not within:
                            for i in range(max(c - before, 0), min(c + after + 1, x.shape[1])):
                                sums[n, c, d, h, w] += x[n, i, d, h, w]
                            continue
                        for i in range(max(d - before, 0), min(d + after + 1, x.shape[2])):
                            for j in range(max(h - before, 0), min(h + after + 1, x.shape[3])):
                                for k in range(max(w - before, 0), min(w + after + 1, x.shape[4])):
                                    sums[n, c, d, h, w] += x[n, c, i, j, k]
    return result


def scale_of(desc):
    return desc.arguments["alpha"] / desc.size ** (len(desc.layout.spatial_axes) if desc.within_channel else 1)


def base_of(x, desc):
    return desc.k + scale_of(desc) * window_sums(x * x, desc, False)


@oracle(Lrn)
def lrn_sums(call):
    x = planes(call.inputs[0], call.desc.layout)
    return Sums(x * base_of(x, call.desc) ** -call.desc.beta, call.desc.layout)


@oracle(LrnBackward)
def lrn_backward_sums(call):
    desc = call.desc
    x, dy = [planes(value, desc.layout) for value in call.inputs]
    base = base_of(x, desc)
    direct = dy * base**-desc.beta
    through_sums = 2 * scale_of(desc) * desc.beta * x * window_sums(direct * x / base, desc, True)
    return Sums(direct - through_sums, desc.layout, magnitude=largest(direct))


def lrn(x, size=5, *, out=None, **options):
    """The reference for `dnnlx.lrn`."""
    return answer(lrn_sums, LrnDesc(x, size, out=out, dy=None, **options), x, out=out)


def lrn_backward(x, dy, size=5, *, out=None, **options):
    """The reference for `dnnlx.lrn_backward`."""
    return answer(lrn_backward_sums, LrnDesc(x, size, out=out, dy=dy, **options), x, dy, out=out)
