"""The element types that kernels read and write, and the rules that choose among them."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

# In the order of Type in kernel.hpp.
NATIVE: tuple[DType, ...] = tuple(map(np.dtype, ("f4", "f8", ml_dtypes.bfloat16, "f2", "i4", "i2", "u2", "i1", "u1")))
F32, F64, BF16, F16, S32, S16, U16, S8, U8 = NATIVE
FLOATS = (F32, F64, BF16, F16)
BYTES = (U8, S8)
BITS = {1: U8, 2: U16, 4: S32, 8: F64}  # for each size, a type that kernels copy unchanged


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def real_dtype(dtype: Any, name: str) -> DType:
    """`dtype` in native byte order, if it is a real or bool type."""
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must have a NumPy type such as np.float32, got {dtype!r}") from None
    if dtype.kind not in "fiub" and not (dtype.type.__module__ == "ml_dtypes" and np.can_cast(dtype, F32)):
        raise TypeError(f"{name} must have a real number type, got {dtype}")
    return np.dtype(dtype.type)


def promoted(*dtypes: DType) -> DType:
    """The float type in which a mix of types is computed: float32 or float64."""
    common = np.result_type(*(F16 if t.type.__module__ == "ml_dtypes" else t for t in dtypes), F32)
    return F32 if common == F32 else F64


def product_types(x: DType, w: DType) -> tuple[DType, DType]:
    """The type of the sums of x * w, and of the result if nothing else decides it."""
    if x in BYTES and w in BYTES:
        return S32, S32
    if x == w and x in (BF16, F16):
        return F32, x
    return promoted(x, w), promoted(x, w)


def gradient_types(x: DType, dy: DType) -> tuple[DType, DType]:
    """As `product_types`, for the gradient of a function of x alone."""
    return promoted(x, dy), x if x == dy and x in FLOATS else promoted(x, dy)


def readable(dtype: DType, sums: DType) -> DType:
    """The type in which kernels that sum in `sums` read an array of `dtype`: its own, where that is possible."""
    if sums == F64:
        return F64
    return dtype if dtype in NATIVE and dtype != F64 else F32
