"""What resampling computes: PyTorch's values, an exact adjoint, and none of the usual faults."""

import numpy as np
import pytest
from helpers import assert_same

import dnnlx
from dnnlx import reference

SMOOTH = [
    {"mode": mode, "align_corners": align, "antialias": antialias}
    for mode in ("linear", "cubic")
    for align in (False, True)
    for antialias in (False, True)
]
OPTIONS = [{"mode": "nearest"}, *SMOOTH]
SIZES = [((7, 12), (19, 5)), ((30, 3), (4, 8)), ((1, 9), (5, 2)), ((6, 6), (6, 12)), ((5, 8), (1, 3))]


def label(options):
    return "-".join(str(value) if key == "mode" else key for key, value in options.items() if value)


def in_pytorch(x, dy, mode, **options):
    torch = pytest.importorskip("torch")
    names = {"nearest": ["nearest-exact"] * 3, "linear": ["linear", "bilinear", "trilinear"], "cubic": ["bicubic"] * 2}
    x = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(x, dy.shape[2:], mode=names[mode][x.ndim - 3], **options)
    y.backward(torch.tensor(dy))
    return y.detach().numpy(), x.grad.numpy()


def check_against_pytorch(before, after, options):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 3, *before)), rng.standard_normal((2, 3, *after))
    y, dx = in_pytorch(x, dy, **options)
    for module in (reference, dnnlx):
        np.testing.assert_allclose(module.resample(x, after, **options), y, atol=1e-12)
        np.testing.assert_allclose(module.resample_backward(dy, before, **options), dx, atol=1e-12)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_images_match_pytorch(options):
    for before, after in SIZES:
        check_against_pytorch(before, after, options)


@pytest.mark.parametrize("options", [*OPTIONS[:2], OPTIONS[3]], ids=label)
def test_signals_and_volumes_match_pytorch(options):
    check_against_pytorch((23,), (50,), options)
    check_against_pytorch((4, 9, 5), (7, 4, 11), options)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_backward_is_the_adjoint(isa, options):
    rng = np.random.default_rng(1)
    for before, after in [*SIZES[:2], ((100,), (7,)), ((3, 11, 4), (8, 4, 9))]:
        x, dy = rng.standard_normal((1, 3, *before)), rng.standard_normal((1, 3, *after))
        y, dx = dnnlx.resample(x, after, **options), dnnlx.resample_backward(dy, before, **options)
        assert np.vdot(y, dy) == pytest.approx(np.vdot(x, dx), abs=1e-11)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_gradient_matches_finite_differences(isa, options):
    x, step = np.random.default_rng(2).standard_normal((3, 7)), 1e-5
    forward = dnnlx.Resample(dnnlx.ResampleDesc(x, (5, 3), **options))
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(np.sin(forward(x + nudge)) - np.sin(forward(x - nudge))).sum() / (2 * step) for nudge in nudges]
    np.testing.assert_allclose(dnnlx.ResampleBackward(forward.desc)(np.cos(forward(x))).ravel(), slopes, atol=1e-8)


def test_nearest_indices_are_exact(any_isa):
    assert dnnlx.resample(np.arange(20), (6,), mode="nearest")[4] == 15
    assert dnnlx.resample(np.arange(26), (11,), mode="nearest")[5] == 13


def test_backward_uses_the_forward_indices(any_isa):
    dx = dnnlx.resample_backward(np.ones(2, np.float32), (28,), mode="nearest")
    assert_same(dx, np.isin(np.arange(28), (7, 21)).astype(np.float32))


def test_integers_round_and_saturate(any_isa):
    assert_same(dnnlx.resample(np.uint8([1, 2]), (6,)), np.uint8([1, 1, 1, 2, 2, 2]))
    assert_same(dnnlx.resample(np.int8([0, 1, 1, 2, -2, -3]), (3,)), np.int8([0, 2, -2]))
    overshoot = dnnlx.resample(np.uint8([0, 0, 255, 255]), (8,), mode="cubic")
    assert_same(overshoot, np.uint8([0, 0, 0, 58, 197, 255, 255, 255]))


def test_int32_keeps_its_low_bits(any_isa):
    assert_same(dnnlx.resample(np.int32([2**30 + 1, 2**30 + 5]), (4,)), 2**30 + np.int32([1, 2, 4, 5]))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32])
def test_wider_integers_saturate_where_a_cubic_overshoots(any_isa, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.tile(np.array([[low], [low], [high], [high]], dtype), 75)
    assert_same(dnnlx.resample(x, (8, 75), mode="cubic")[[1, 2, 5, 6]], x)
    assert_same(dnnlx.resample(x.T.copy(), (75, 8), mode="cubic")[:, [1, 2, 5, 6]], x.T)


def test_size_from_a_scale():
    assert dnnlx.resample(np.zeros(88), scale=120 / 88).shape == (120,)
    assert dnnlx.resample(np.zeros((1, 2, 7, 9)), scale=(0.5, 1.5)).shape == (1, 2, 3, 13)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_an_axis_that_keeps_its_size_is_copied(options):
    x = np.float32([[1, np.inf, -0.0, 1e-45]] * 2)
    assert dnnlx.resample(x, (2, 4), **options).tobytes() == x.tobytes()


def test_offsets_beyond_32_bits(isa):
    x = np.zeros((1, 33, 512, 512, 512), np.uint8)  # its pages stay untouched
    x[0, -1, 256, 256, 256] = 7
    assert dnnlx.resample(x, 1, mode="nearest").ravel().tolist() == [0] * 32 + [7]
    volume = x.reshape(33 * 512, 512, 512)
    assert dnnlx.resample(volume, (33, 1, 1), mode="nearest").ravel().tolist() == [0] * 32 + [7]


@pytest.mark.parametrize("length", [3 << 20, (3 << 20) + 1])
def test_long_signals_stay_in_the_cache(length):
    dnnlx.cache_clear()
    y = dnnlx.resample(np.arange(length, dtype=np.float32), (1 << 21,))
    np.testing.assert_allclose(y, (np.arange(1 << 21) + 0.5) * length / (1 << 21) - 0.5, rtol=1e-6)
    assert dnnlx.cache_info().entries == 1
    assert dnnlx.cache_info().bytes < y.nbytes / 4


def test_scratch_is_a_few_rows():
    desc = dnnlx.ResampleDesc(dnnlx.TensorDesc((300, 500, 500), np.int16), (700, 400, 900), mode="cubic")
    assert 0 < dnnlx.Resample(desc).scratch_bytes < 4 << 20
    assert 0 < dnnlx.ResampleBackward(desc).scratch_bytes < 4 << 20
