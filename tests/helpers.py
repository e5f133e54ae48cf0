"""What tests of every family share. Import it as `from helpers import guarded`."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(array, side="end"):
    """A copy, in the same memory order, whose "end" or "start" touches an inaccessible page."""
    dense = np.array(array, order="K")
    inside = -(-dense.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        if _libc.mprotect(pages.ctypes.data + guard, mmap.PAGESIZE, 0):
            raise OSError(ctypes.get_errno(), "mprotect")
    offset = mmap.PAGESIZE + {"start": 0, "end": inside - dense.nbytes}[side]
    copy = np.ndarray(dense.shape, dense.dtype, pages, offset, dense.strides)
    copy[...] = dense
    return copy


def guarded_like(array, side="end"):
    """A guarded output, with the shape, type and memory order of `array`, that is full of 91."""
    return guarded(np.full_like(array, 91), side)


def poisoned(shape, dtype, side="end"):
    """A guarded output full of NaN, or of 91 for an integer type, so that a missed store shows."""
    return guarded(np.full(shape, 91 if np.dtype(dtype).kind in "iu" else np.nan, dtype), side)


def channels_last(array):
    """A copy of an (N, C, ...) array, of the same shape, whose channels are adjacent in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def small_integers(rng, shape, dtype, most=3):
    """Data whose sums are exact in every type, and so need no tolerance."""
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -most, most + 1, shape).astype(dtype)


def full_range(rng, shape, dtype):
    """Integers from all of an integer type's range, a quarter of them at its ends."""
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.25, rng.choice([info.min, info.max], shape), values).astype(dtype)


def stored(values, dtype):
    """Exact values as a kernel stores them: integers round half to even and saturate, and NaN becomes 0."""
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(np.asarray(values, np.float64))), info.min, info.max).astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype)


def assert_same(actual, expected):
    """Equal shapes, types and values, NaN equalling NaN in bfloat16 too."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype == ml_dtypes.bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    if not np.array_equal(actual, expected, equal_nan=True):  # the quick way first
        np.testing.assert_array_equal(actual, expected)


def run_python(source, timeout=60, **environment):
    """Runs a script in a new interpreter that can import these helpers, and returns what it printed."""
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()
