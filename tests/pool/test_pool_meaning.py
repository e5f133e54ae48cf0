"""What pooling means, judged by PyTorch and by calculus."""

import itertools

import numpy as np
import pytest

import dnnlx

OPTIONS = {"size": (3, 2), "stride": (2, 1), "padding": [(2, 1), (0, 1)], "ceil_mode": True}


@pytest.mark.parametrize("library", [dnnlx, dnnlx.reference])
@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("extents", [(23,), (9, 12), (5, 6, 7)])
def test_agrees_with_pytorch(library, mode, extents):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn.functional, f"{mode}_pool{len(extents)}d")
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 4, (2, 3, *extents)).astype(np.float64)
    geometries = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 1), (4, 3, 2)]
    for (size, stride, padding), ceil_mode, counts in itertools.product(geometries, [False, True], [False, True]):
        options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        options |= {"count_include_pad": counts} if mode == "avg" else {}
        tensor = torch.tensor(x, requires_grad=True)
        y = theirs(tensor, size, **options)
        dy = rng.standard_normal(y.shape)
        y.backward(torch.tensor(dy))
        np.testing.assert_allclose(library.pool(x, size, mode=mode, **options), y.detach(), atol=1e-13)
        np.testing.assert_allclose(library.pool_backward(x, dy, size, mode=mode, **options), tensor.grad, atol=1e-13)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_backward_is_the_adjoint(isa, mode):
    """A maximum is linear too, once its cell is known."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2, 5, 11, 9))
    y = dnnlx.pool(x, mode=mode, **OPTIONS)
    dy = rng.standard_normal(y.shape)
    assert np.vdot(dnnlx.pool_backward(x, dy, mode=mode, **OPTIONS), x) == pytest.approx(np.vdot(dy, y), rel=1e-12)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_backward_matches_finite_differences(isa, mode):
    rng = np.random.default_rng(2)
    x = rng.permutation(60).reshape(1, 2, 6, 5).astype(np.float64)
    dy = rng.standard_normal(dnnlx.pool(x, **OPTIONS).shape)
    steps = np.eye(x.size).reshape(-1, *x.shape) / 4
    slopes = [2 * (dnnlx.pool(x + h, mode=mode, **OPTIONS) - dnnlx.pool(x - h, mode=mode, **OPTIONS)) for h in steps]
    expected = [np.vdot(slope, dy) for slope in slopes]
    np.testing.assert_allclose(dnnlx.pool_backward(x, dy, mode=mode, **OPTIONS).ravel(), expected, atol=1e-12)
