"""Each post-op on one float64, by its textbook formula and the C library."""

cimport libc.math as c

import numpy as np


cpdef enum Op:
    RELU, LEAKY_RELU, CLIP, LINEAR, ABS, SQUARE, SQRT, POW, EXP, LOG, TANH, SIGMOID, SOFTPLUS, ELU, GELU, GELU_TANH
    SILU, MISH, HARDSIGMOID, HARDSWISH, ROUND
    ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM, PRELU, GT, GE, LT, LE, EQ, NE, RELU_BACKWARD, SUM


cdef double clip(double x, double low, double high) noexcept:
    return low if x < low else high if x > high else x


cdef long double sigmoid(double x) noexcept:
    cdef long double small = c.expl(-c.fabs(x))
    return (small if x < 0 else 1) / (1 + small)


cdef long double softplus(double x) noexcept:
    return c.log1pl(c.expl(x)) if x < 0 else x + c.log1pl(c.expl(-x))


cdef double gated(double x, long double gate) noexcept:
    """x * gate, with its limit where x is -Inf and the gate is shut. A double gate would underflow too early."""
    return -0.0 if x == -c.INFINITY else x * gate


cdef double post_op(Op op, double x, double a, double b) noexcept:
    if op == GT:
        return x > a
    if op == GE:
        return x >= a
    if op == LT:
        return x < a
    if op == LE:
        return x <= a
    if op == EQ:
        return x == a
    if op == NE:
        return x != a
    if op == RELU_BACKWARD:
        return 0 if a <= 0 else x
    if c.isnan(x):
        return x
    if op == RELU:
        return 0 if x < 0 else x
    if op == LEAKY_RELU or op == PRELU:
        return a * x if x < 0 else x
    if op == CLIP:
        return clip(x, a, b)
    if op == LINEAR:
        return c.fma(a, x, b)
    if op == ABS:
        return c.fabs(x)
    if op == SQUARE:
        return x * x
    if op == SQRT:
        return c.sqrt(x)
    if op == POW:
        return c.pow(x, a)
    if op == EXP:
        return c.exp(x)
    if op == LOG:
        return c.log(x)
    if op == TANH:
        return c.tanh(x)
    if op == SIGMOID:
        return sigmoid(x)
    if op == SOFTPLUS:
        return softplus(x)
    if op == ELU:
        return a * c.expm1(x) if x < 0 else x
    if op == GELU:
        return gated(x, c.erfcl(-x * c.M_SQRT1_2) / 2)
    if op == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        return gated(x, sigmoid(2 * c.sqrt(2 / c.M_PI) * (x + 0.044715 * x * x * x)))
    if op == SILU:
        return gated(x, sigmoid(x))
    if op == MISH:
        return gated(x, c.tanhl(softplus(x)))
    if op == HARDSIGMOID:
        return clip(x + 3, 0, 6) / 6
    if op == HARDSWISH:
        return gated(x, clip(x + 3, 0, 6) / 6)
    if op == ROUND:
        return c.nearbyint(x)
    if op == SUB:
        return x - a
    if op == MUL:
        return x * a
    if op == DIV:
        return x / a
    if op == MINIMUM:
        return x if x < a else a
    if op == MAXIMUM:
        return x if x > a else a
    return x + a


def apply(name, x, a=0.0, double b=0.0):
    """The post-op `name` on each element of `x`; `a` is its operand or first parameter, and `b` its second."""
    cdef Op op = Op[name.upper()]
    cdef const double[:] operand = np.broadcast_to(np.asarray(a, np.float64), np.shape(x)).reshape(-1)
    result = np.array(x, np.float64, order="C")
    cdef double[:] values = result.reshape(-1)
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        values[i] = post_op(op, values[i], operand[i], b)
    return result
