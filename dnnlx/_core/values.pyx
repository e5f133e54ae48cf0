"""The run-time values of an epilogue: post-ops and quantization. Their shapes and types enter keys; they do not."""

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite
from libcpp.string cimport string

import numpy as np

from .arrays cimport as_array, on_gpu
from .keys cimport key_int, key_option

from . import checks
from .dtypes import F32, F64, S32, real_dtype

cnp.import_array()

QUANT_FIELDS = ("src_scale", "src_zero_point", "weight_scale", "weight_zero_point", "dst_scale", "dst_zero_point")
# Positions of what Quant.values holds after those, so that float32 epilogues need not work it out for each result.
BOTH_SCALES, INVERSE_HIGH, INVERSE_LOW = range(6, 9)

cdef int LARGEST_ZERO_POINT = 32512  # of 8-bit products: its difference from any byte fits int16
cdef double EXTREME_SCALE = 2.0**100, JUST_UNDER_ONE = 1 - 2.0**-22


cdef int key_form(string& key, object value) except -1:
    cdef int axis
    if type(value) is not cnp.ndarray:
        key.push_back(c"N" if value is None else c"f" if type(value) is float else c"G")  # G: on a GPU
        return 0
    key.push_back(c"A")
    key_int(key, cnp.PyArray_TYPE(<cnp.ndarray>value))
    key.push_back(cnp.PyArray_NDIM(<cnp.ndarray>value))
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>value)):
        key_int(key, cnp.PyArray_DIM(<cnp.ndarray>value, axis))
    return 0


cdef bint same_values(tuple these, tuple those) except -1:
    for this, that in zip(these, those):
        if this is not that and not np.array_equal(this, that, equal_nan=True):
            return False
    return True


cdef str show(object value):
    return f"<{value.dtype} {value.shape}>" if hasattr(value, "shape") else repr(value)


@cython.final
cdef class PostOp:
    """One step of an epilogue; the functions of `dnnlx.post` make them.

    Each of `values` is None, a float or an array. With `has_operand` they are (operand, scale, zero_point); the
    operand of "sum" is None, and `read_as` may name its type.
    """

    def __cinit__(self, str name not None, tuple values not None=(), bint has_operand=False, read_as=None):
        self.name, self.values, self.has_operand, self.read_as = name, values, has_operand, read_as
        self.key = name.encode()
        self.key.push_back(c":")
        key_option(self.key, read_as)
        for value in values:
            key_form(self.key, value)
        self.key.push_back(c",")

    def __reduce__(self):
        return PostOp, (self.name, self.values, self.has_operand, self.read_as)

    def __eq__(self, other):
        return type(other) is PostOp and self.key == (<PostOp>other).key and same_values(self.values, other.values)

    def __hash__(self):
        return hash(bytes(self.key))

    def __repr__(self):
        return f"{self.name}({', '.join([show(value) for value in self.values if value is not None])})"


cpdef object checked_scale(object value, str name):
    """None, a float, or a read-only float64 copy."""
    if value is None or (type(value) is float and isfinite(value) and value != 0):
        return value
    array = as_array(value, name)
    real_dtype(array.dtype, name)
    array = array.astype(F64, order="C")
    if not np.isfinite(array).all() or (name == "dst_scale" and not array.all()):
        raise ValueError(f"{name} must be finite{' and not zero' if name == 'dst_scale' else ''}, got {value!r}")
    array.flags.writeable = False
    return array.item() if array.size == 1 else array


cpdef object checked_zero_point(object value, str name):
    """None, a float that holds an integer, or a read-only int32 copy."""
    if value is None:
        return None
    if type(value) is int and -2147483647 <= value <= 2147483647:
        return float(value)
    real = checked_scale(value, name)
    if np.any(real != np.rint(real)) or np.any(np.abs(real) >= 2**31):
        raise ValueError(f"{name} must hold integers that fit int32, got {value!r}")
    if type(real) is not float:
        real = real.astype(S32)
        real.flags.writeable = False
    return real


cdef int check_byte_zero_points(const int32_t* values, Py_ssize_t count, str name) except -1:
    cdef int32_t value
    for value in values[:count]:
        if not -LARGEST_ZERO_POINT <= value <= LARGEST_ZERO_POINT:
            raise ValueError(f"{name} must be from -{LARGEST_ZERO_POINT} to {LARGEST_ZERO_POINT}, got {value}")
    return 0


def binary(str name, operand, scale, zero_point):
    """The post-op `name` on an operand. An array is not copied: each call reads it afresh."""
    if isinstance(operand, (float, bool)):
        value = float(operand)
    elif isinstance(operand, int):
        value = checks.real(operand, "operand")
    else:
        value = operand if on_gpu(operand) else as_array(operand, "operand")
    values = (value, checked_scale(scale, "scale"), checked_zero_point(zero_point, "zero_point"))
    return PostOp.__new__(PostOp, name, values, True)


cdef object single(object value):
    """Rounds a float or a float64 array to float32's precision."""
    return <double><float>value if type(value) is float else value.astype(F32).astype(F64)


cdef object product(object src_scale, object weight_scale):
    return single(src_scale) * single(weight_scale) if type(src_scale) is float and weight_scale is not None else None


cdef tuple split_inverse(object scale):
    """high + low is 1 / scale to 44 bits, so a quotient that is a tie stays one. One sign keeps infinities from NaN.

    Both are None where either would not be a normal float32.
    """
    if scale is None:
        return None, None
    least, most = (abs(scale),) * 2 if type(scale) is float else (abs(scale).min(initial=1), abs(scale).max(initial=1))
    if least < 1 / EXTREME_SCALE or most > EXTREME_SCALE:
        return None, None
    inverse = 1 / single(scale)
    high = single(inverse * JUST_UNDER_ONE)
    return high, inverse - high


@cython.final
cdef class Quant:
    """Scales and zero points, given at run time: new values compile nothing.

    A real number is `scale * (stored - zero_point)`. A scale that is left out is 1, and a zero point 0.
    """

    def __cinit__(
        self, src_scale=None, src_zero_point=None, weight_scale=None, weight_zero_point=None, dst_scale=None,
        dst_zero_point=None,
    ):
        given = (
            checked_scale(src_scale, "src_scale"), checked_zero_point(src_zero_point, "src_zero_point"),
            checked_scale(weight_scale, "weight_scale"), checked_zero_point(weight_zero_point, "weight_zero_point"),
            checked_scale(dst_scale, "dst_scale"), checked_zero_point(dst_zero_point, "dst_zero_point"),
        )
        self.values = (*given, product(given[0], given[2]), *split_inverse(given[4]))
        self.singles = tuple([
            value.astype(F32) if type(value) is cnp.ndarray and value.dtype == F64 else value for value in self.values
        ])
        for value in self.values:
            key_form(self.key, value)

    def __getattr__(self, name):
        if name not in QUANT_FIELDS:
            raise AttributeError(f"Quant has no attribute {name!r}")
        value = self.values[QUANT_FIELDS.index(name)]
        if name.endswith("scale"):
            return 1.0 if value is None else value
        return 0 if value is None else int(value) if type(value) is float else value

    def __reduce__(self):
        return Quant, self.values[: len(QUANT_FIELDS)]

    def __eq__(self, other):
        return type(other) is Quant and self.key == (<Quant>other).key and same_values(self.values, other.values)

    def __hash__(self):
        return hash(bytes(self.key))

    def __repr__(self):
        given = [f"{name}={show(value)}" for name, value in zip(QUANT_FIELDS, self.values) if value is not None]
        return f"Quant({', '.join(given)})"


cdef tuple as_post_ops(object post_ops):
    if type(post_ops) is PostOp:
        return (post_ops,)
    if post_ops is None:
        return ()
    if not isinstance(post_ops, (tuple, list)):
        raise TypeError(f"post_ops must be a list of post-ops, such as [dnnlx.post.relu()]; got {post_ops!r}")
    return tuple(post_ops)


cdef int key_values(string& key, tuple post_ops, object quant) except -1:
    """Checks the types of both, and adds their forms."""
    for op in post_ops:
        if type(op) is not PostOp:
            raise TypeError(f"post_ops must hold results of dnnlx.post's functions, such as post.relu(); got {op!r}")
        key.append((<PostOp>op).key)
    key.push_back(c";")
    if quant is not None:
        if type(quant) is not Quant:
            raise TypeError(f"quant must be a dnnlx.Quant or None, got {quant!r}")
        key.append((<Quant>quant).key)
    return 0
