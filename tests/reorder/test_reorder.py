"""reorder: layouts, conversions and arguments."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned, small_integers, stored

import dnnlx
from dnnlx import Quant, TensorDesc, post, reference, reorder
from dnnlx._core.dtypes import NATIVE

BF16 = ml_dtypes.bfloat16
LAYOUTS = ["nchw", "nhwc", "chwn", "wcnh", "nChw8c", "nChw16c"]


def laid_out(nchw, layout, filler=0):
    if not layout.endswith(("8c", "16c")):
        return np.ascontiguousarray(np.einsum(f"nchw->{layout}", nchw))
    (n, c, h, w), block = nchw.shape, int(layout[4:-1])
    padded = np.concatenate([nchw, np.full((n, -c % block, h, w), filler, nchw.dtype)], axis=1)
    return np.ascontiguousarray(np.moveaxis(padded.reshape(n, -1, block, h, w), 2, -1))


@pytest.mark.parametrize(("src", "dst"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_layouts_with_values_for_each_channel(isa, src, dst):
    rng = np.random.default_rng(0)
    for channels, side in zip((1, 3, 9, 17, 32, 43), itertools.cycle(("end", "start"))):
        x = small_integers(rng, (2, channels, *rng.integers(1, 8, 2)), np.float32, 99)
        shift = small_integers(rng, channels, np.float32, 99)
        given = guarded(laid_out(x, src, np.nan), side)
        for ops, expected in [([], x), ([post.add(guarded(shift))], x + shift[:, None, None])]:
            expected = laid_out(expected, dst)
            for function in (reorder, reference.reorder):
                out = poisoned(expected.shape, np.float32, side)
                assert function(given, src, dst, channels=channels, post_ops=ops, out=out) is out
                assert_same(out, expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_views_of_many_tiles(isa, seed):
    rng = np.random.default_rng(seed)
    spatial = rng.choice(["w", "hw", "dhw"])
    names = ["".join(rng.permutation(list("nc" + spatial))) for _ in range(4)] + [f"nc{spatial}8c", f"nc{spatial}16c"]
    src, dst = rng.choice(names[:4]), str(rng.choice(names))
    extents = {axis: rng.integers(1, 4) for axis in src} | {"c": rng.integers(1, 300), "w": rng.integers(1, 300)}
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(src))
    x = small_integers(rng, [extents[axis] + 1 for axis in src], NATIVE[rng.integers(len(NATIVE))], 100)
    x = x[tuple(slice(rng.integers(2), None) for _ in src)][tuple(slice(None, None, step) for step in steps)]
    scales = 2.0 ** rng.integers(-2, 3, x.shape[src.index("c")])
    options = {"dtype": NATIVE[rng.integers(len(NATIVE))], "quant": Quant(dst_scale=scales) if seed % 2 else None}
    y = reorder(x, str(src), dst, **options)
    assert y.flags.c_contiguous and y.ctypes.data % 64 == 0
    assert_same(y, reference.reorder(x, str(src), dst, **options))


def edge_values(dtype):
    if dtype.kind in "iu":
        return full_range(np.random.default_rng(0), 150, dtype)
    sizes = [0, 0.5, 1.5, 2.5, 0.49999997, 126.5, 127.5, 128.5, 255.5, 32767.5, 65504, 65519.9, 65520, 65535.5]
    sizes += [2**31 - 128, 2**31, 2**32, 1e20, 3.39e38, 3.4e38, 1e-40, 2.0**-24, 2.0**-25, 1.5 * 2**-24, np.inf, np.nan]
    sizes += [1 + 2.0**-bits * odd for bits in (8, 11) for odd in (1, 3)]
    return stored([*sizes, *np.negative(sizes)], dtype)


@pytest.mark.parametrize("dst", NATIVE, ids=str)
@pytest.mark.parametrize("src", NATIVE, ids=str)
def test_conversions_round_half_to_even_and_saturate(isa, src, dst):
    x = np.tile(edge_values(src), (17, 1))
    with np.errstate(invalid="ignore"):
        expected = stored(x.astype(np.float64), dst)
    assert_same(reference.reorder(x, "hw", "hw", dtype=dst), expected)
    assert_same(reorder(guarded(x), "hw", "hw", out=poisoned(x.shape, dst)), expected)
    assert_same(reorder(guarded(x), "hw", "wh", out=poisoned(x.T.shape, dst)), expected.T)


@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 11), (BF16, 8)])
def test_float64_is_rounded_once_to_16_bits(isa, dtype, bits):
    tie, nudge = 1 + 2.0**-bits, 2.0**-40
    x = np.array([tie + nudge, tie - nudge, -tie - nudge, tie + 2 * 2.0**-bits - nudge, 1e300, 1e-300])
    step = 1 + 2 * 2.0**-bits
    for function in (reorder, reference.reorder):
        assert_same(function(x, "w", "w", dtype=dtype), np.array([step, 1, -step, step, np.inf, 0]).astype(dtype))


@pytest.mark.parametrize("dtype", [*NATIVE, bool, np.int64, np.uint64, np.uint32, ml_dtypes.float8_e4m3fn], ids=str)
def test_a_plain_copy_keeps_every_bit(isa, dtype):
    size = np.dtype(dtype).itemsize
    x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (70, 37 * size), np.uint8).view(dtype)
    with dnnlx.verify():
        assert reorder(x, "hw", "wh").tobytes() == x.T.tobytes()


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint32, np.longdouble, ml_dtypes.float8_e4m3fn], ids=str)
def test_other_types_are_converted_but_not_produced(dtype):
    x = np.eye(3).astype(dtype)
    assert_same(reorder(x, "hw", "wh", dtype=np.float32), np.eye(3, dtype=np.float32))
    with pytest.raises(TypeError, match="needs a dtype"):
        reorder(x, "hw", "wh", post_ops=[post.relu()])


def test_integers_with_only_a_source_scale_become_float32():
    x = np.array([0, 128, 255], np.uint8)
    assert_same(reorder(x, "w", "w", quant=Quant(0.5, 128)), np.array([-64, 0, 63.5], np.float32))
    assert_same(reorder(x, "w", "w", quant=Quant(0.5, dst_scale=2)), np.array([0, 32, 64], np.uint8))


def test_axes_of_length_one_come_and_go():
    x = np.arange(24.0).reshape(2, 4, 3)
    assert_same(reorder(x, "HWC", "nchw"), x.transpose(2, 0, 1)[None])
    assert_same(reorder(x[None, None, 0], "nchw", "wh"), x[0].T)
    assert reorder(np.zeros((0, 3, 4, 4)), "nchw", "nChw8c").shape == (0, 1, 4, 4, 8)
    assert reorder(np.zeros((2, 0, 4, 4, 8)), "nChw8c", "nhwc").shape == (2, 4, 4, 0)


def test_odd_arrays_and_outs(isa):
    x = np.arange(400, dtype=np.float32).reshape(20, 20)
    for given in (x.astype(">f4"), x.tolist(), memoryview(x), np.frombuffer(b"." + x.tobytes(), "f4", offset=1)):
        given = given.reshape(x.shape) if isinstance(given, np.ndarray) else given
        assert_same(reorder(given, "hw", "wh", dtype=np.float32), x.T)
    assert_same(reorder(np.broadcast_to(x[0], x.shape), "hw", "wh"), np.tile(x[0], (20, 1)).T)
    for out in (np.zeros_like(x).T, np.zeros((40, 40), np.float32)[::-2, ::2], np.zeros(x.shape, ">f4")):
        np.testing.assert_array_equal(reorder(x, "hw", "wh", out=out), x.T)
    same = x.copy()
    with dnnlx.verify():
        assert_same(reorder(same, "hw", "wh", out=same), x.T)


def test_a_primitive_pickles_and_takes_new_values():
    desc = dnnlx.ReorderDesc(TensorDesc((2, 3), "f4"), "hw", "wh", quant=Quant(dst_scale=2), dtype=np.int8)
    assert (desc.dst_shape, desc.dst_dtype) == ((3, 2), np.int8)
    primitive = pickle.loads(pickle.dumps(dnnlx.Reorder(desc)))
    assert primitive.desc == desc and hash(primitive.desc) == hash(desc)
    x = np.arange(6, dtype=np.float32).reshape(2, 3) * 4
    assert_same(primitive(x), (x.T / 2).astype(np.int8))
    assert_same(primitive(x, quant=Quant(dst_scale=4)), (x.T / 4).astype(np.int8))
    with pytest.raises(ValueError, match=r"x must have shape \(2, 3\)"):
        primitive(x.T)


@pytest.mark.parametrize(
    ("src", "dst", "options", "message"),
    [
        ("nchw", "nhwc", {}, "src_layout 'nchw' needs 4 axes"),
        ("nChw16c", "nhwc", {}, "the last of length 16"),
        ("nChw8c", "nxyc", {}, "dst_layout must order"),
        ("nChw8c", "ncw", {}, "2 spatial axes"),
        ("nChw8c", "hwc", {}, "no axis for the batch of 2"),
        ("nChw8c", "nhw", {}, "no axis for the result's 16 channels"),
        ("nChw8c", "nhwc", {"channels": 8}, "channels must be from 9 to 16"),
        ("ncdhw", "ndhwc", {"channels": 3}, "channels must be 2"),
        ("nChw8c", "nchw", {}, r"out must have shape \(2, 16, 3, 3\)"),
        ("nChw8c", "nhwc", {"quant": Quant(weight_scale=2)}, "no weights"),
    ],
)
def test_bad_arguments_leave_out_untouched(src, dst, options, message):
    out = np.full((2, 3, 3, 16), 7, np.float32)
    for function in (reorder, reference.reorder):
        with pytest.raises(ValueError, match=message):
            function(np.zeros((2, 2, 3, 3, 8), np.float32), src, dst, out=out, **options)
    assert (out == 7).all()


def test_int32_is_rounded_to_bfloat16_once(isa):
    x = np.int32([2**26 + 2**18 + 1, 2**26 + 3 * 2**18 - 1])
    assert_same(reorder(x, "w", "w", dtype=BF16), np.full(2, 2**26 + 2**19, BF16))
