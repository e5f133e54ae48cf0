import ctypes

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned

from dnnlx._core import kernels
from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, S16, U8, is_integer

pytestmark = pytest.mark.usefixtures("any_isa")
KINDS = [(F32, F32, 1), (F64, F64, 1), (F16, F32, 1), (BF16, F32, 1), (BF16, BF16, 1), (BF16, BF16, 2)]
KINDS += [(U8, S16, 1), (S8, S16, 2), (S8, U8, 1), (S8, S8, 2), (S8, S8, 4)]


def run(spec, *words):
    args = (ctypes.c_int64 * len(words))(*(w.ctypes.data if isinstance(w, np.ndarray) else w for w in words))
    kernels.make(spec)(ctypes.addressof(args))


@pytest.mark.parametrize(("src_type", "dst_type", "group"), KINDS, ids=str)
def test_packing_pads_with_zeros_and_stays_inside_both_arrays(src_type, dst_type, group):
    rng = np.random.default_rng(group)
    for n in (1, 3, 8, 15, 16, 23, 32, 47, 64, 300):
        rows, width = int(rng.integers(1, 9)), n + int(rng.choice([0, 0, 5, -n % 64]))
        shape, steps = (2, rows, n), -(-rows // group)
        src = guarded(full_range(rng, shape, src_type) if is_integer(src_type) else rng.random(shape).astype(src_type))
        dst = poisoned((2, steps, width, group), dst_type)
        spec = kernels.PackSpec(src_type, dst_type, group, n, width, src.strides[1], dst.strides[1])
        run(spec, src, np.array([src.strides[0], 0, 0]), 2, rows, dst, dst.strides[0])
        padded = np.pad(src[::-1].astype(F64), [(0, 0), (0, -rows % group), (0, width - n)]) + 128 * (dst_type == U8)
        assert_same(dst, padded.reshape(2, steps, group, width).swapaxes(2, 3).astype(dst_type))


@pytest.mark.parametrize("n", [0, 1, 31, 32, 33, 127, 128, 129, 500])
def test_the_least_magnitude_is_found_anywhere(n):
    rng, least = np.random.default_rng(n), np.ones(1, np.uint16)
    for bits in (0, 1, 0x8001, 0x7F, 0x8080, 0x7FFF):
        values = guarded(rng.choice(np.uint16([0, 0x8000, *[0xFFFF] * bool(bits)]), n + 1))[1:]
        values[rng.integers(n or 1) :][:1] = bits
        run(kernels.LeastSpec(0), values.ctypes.data, n, least)
        assert least[0] == (bits & 0x7FFF if n else 0)
