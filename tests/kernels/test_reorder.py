import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned, small_integers, stored

from dnnlx._core.dtypes import BF16, F16, F32, F64, NATIVE, S8, S16, S32, U8, is_integer
from dnnlx._core.kernels import ReorderSpec, carrier, plain_store

from .calls import call, lanes

pytestmark = pytest.mark.usefixtures("any_isa")
every_size = pytest.mark.parametrize("dtype", [F32, F64, BF16, S16, U8], ids=str)


def check(src, dst, side="end", generated=True):
    row_stride, column_stride = (stride // src.itemsize for stride in src.strides)
    epilogue = plain_store(carrier(src.dtype, dst), dst, src.shape[1])
    spec = ReorderSpec(src.dtype, row_stride, column_stride, epilogue)
    result = call(spec, poisoned(src.shape, dst, side), src=src, m=len(src), n=src.shape[1], generated=generated)
    with np.errstate(invalid="ignore"):
        assert_same(result, stored(src.astype(F64), dst))


def awkward_values(dtype):
    rng = np.random.default_rng(0)
    if is_integer(dtype):
        return full_range(rng, 200, dtype)
    ends = [127, 128, 255, 32767, 32768, 65504, 65519, 65520, 65535, 2**31 - 128, 2**31, 2**32, 3e38, np.inf, np.nan]
    ties = [0, 0.5, 1.5, 2.5, 127.5, 254.5, 257, 259, 2049, 2051, 2**-24, 2**-25, 3 * 2**-25, 2**-127, 3 * 2**-134]
    values = np.array([*ends, *ties, *np.exp(rng.uniform(-20, 25, 70))], F32)
    return stored(np.concatenate([values, -values]), dtype)


@pytest.mark.parametrize("src", NATIVE, ids=str)
def test_every_conversion(src):
    values = guarded(awkward_values(src).reshape(8, 25))
    for dst in NATIVE:
        if (src, dst) != (S32, BF16):  # through float32, as in every kernel, it is rounded twice
            check(values, dst, generated=dst != F64 or src.itemsize >= 4)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_sixteen_bit_float_there_and_back(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, -1)
    check(values, F32)
    check(values.astype(F32), dtype)


@pytest.mark.parametrize("dropped", [1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], ids=hex)
def test_rounding_to_bfloat16_around_each_tie(dropped):
    kept = np.arange(0, 2**16, 127, dtype=np.uint32)  # odd and even in turn
    check((np.insert(kept, 0, 0x7F7F) << 16 | dropped).view(F32).reshape(1, -1), BF16)


@pytest.mark.parametrize("dtype", [BF16, F16, S32, S8], ids=str)
def test_nan_of_any_payload(dtype):
    check(np.array([[0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF808000]], np.uint32).view(F32), dtype)


@every_size
@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, -1, 0])
def test_every_tail_of_a_strided_row(dtype, step):
    rng = np.random.default_rng(0)
    for n in range(2, 2 * lanes(dtype) + 2):
        side = ("start", "end")[n == 3 or n % 5 != 0]
        base = guarded(small_integers(rng, (2, (n - 1) * abs(step) + 1 + (step == 0)), dtype, 100), side)
        src = base[:, ::step] if step else np.broadcast_to(base[:, :1], (2, n))
        check(src, dtype, side, generated=1 <= step <= 4)


@every_size
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_tail_of_a_transpose(dtype, side):
    rng = np.random.default_rng(0)
    for extent in range(2, lanes(F32) + 3):
        for shape in [(extent, 2 * lanes(F32) + 1), (2 * lanes(F32) + 1, extent)]:
            check(guarded(small_integers(rng, shape, dtype, 100), side).T, dtype, side)


@pytest.mark.parametrize(
    ("src", "dst"), [(U8, F32), (F32, U8), (BF16, F32), (U8, S16), (F64, F16), (F32, F64)], ids=str
)
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_are_converted_into_short_pixels(src, dst, channels):
    for pixels, side in [(3, "end"), (16, "start"), (37, "end")]:
        check(guarded(np.arange(channels * pixels).reshape(channels, pixels).astype(src), side).T, dst, side)


@pytest.mark.parametrize("dtype", [F32, F64, BF16, U8], ids=str)
@pytest.mark.parametrize("side", ["start", "end"])
def test_planes_to_pixels_and_back(dtype, side):
    rng = np.random.default_rng(0)
    shapes = [(c, int(rng.choice([16, 21, 32, 45, 64, 150]))) for c in range(2, 16 // dtype.itemsize + 3)]
    for channels, pixels in [*shapes, (130, 200)]:
        planes = small_integers(rng, (channels, pixels), dtype, 100)
        check(guarded(planes, side).T, dtype, side)
        check(guarded(planes.T.copy(), side).T, dtype, side)
        if channels > 2:
            check(guarded(planes.T.copy(), side).T[1:], dtype, side)


@pytest.mark.parametrize(("dst", "digits", "least"), [(F16, 11, 2.0**-24), (BF16, 8, 2.0**-133)], ids=str)
def test_float64_is_rounded_once_into_16_bits(dst, digits, least):
    step, hair = 2.0 ** (1 - digits), 1 + 2.0**-50
    ties, below, above = np.array([(1 + step / 2, 1, 1 + step), (1 + 1.5 * step, 1 + step, 1 + 2 * step)]).T
    ties, below, above = np.r_[ties, least / 2, 2.5 * least], np.r_[below, 0, 2 * least], np.r_[above, least, 3 * least]
    values, expected = np.r_[ties / hair, ties * hair, np.inf], np.r_[below, above, np.inf]
    src = guarded(np.array([values, -values]))
    result = call(ReorderSpec(F64, 9, 1, plain_store(F64, dst, 9)), poisoned(src.shape, dst), src=src, m=2, n=9)
    assert_same(result.astype(F64), np.array([expected, -expected]))


@pytest.mark.parametrize("dst", [t for t in NATIVE if t != F64], ids=str)
def test_a_transpose_leaves_registers_for_any_store(dst):
    check(guarded(np.resize(awkward_values(F32), (19, 21))).T, dst)
