"""What normalization means, judged by PyTorch and by calculus."""

import numpy as np
import pytest

import dnnlx


def pytorch_within_channel(torch, x, size, alpha, beta, k):
    average = getattr(torch.nn.functional, f"avg_pool{x.ndim - 2}d")
    return x * (k + alpha * average(x * x, size, 1, size // 2)) ** -beta


@pytest.mark.parametrize("library", [dnnlx, dnnlx.reference])
@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("extents", [(23,), (9, 12), (7, 8, 9)])
def test_agrees_with_pytorch(library, within, extents):
    """With odd windows: PyTorch's even ones lean the other way."""
    torch = pytest.importorskip("torch")
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 6, *extents))
    for size, beta in [(1, 2), (3, 0.6), (5, 0.75), (7, 0.5)]:
        tensor, arguments = torch.tensor(x, requires_grad=True), (size, 1.5, beta, 2.0)
        across = torch.nn.functional.local_response_norm
        y = pytorch_within_channel(torch, tensor, *arguments) if within else across(tensor, *arguments)
        y.backward(torch.tensor(dy))
        options = {"alpha": 1.5, "beta": beta, "k": 2.0, "within_channel": within}
        np.testing.assert_allclose(library.lrn(x, size, **options), y.detach(), atol=1e-13)
        np.testing.assert_allclose(library.lrn_backward(x, dy, size, **options), tensor.grad, atol=1e-13)


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_backward_is_the_adjoint_of_the_finite_differences(isa, size, within):
    x, dy = np.random.default_rng(1).standard_normal((2, 1, 5, 3, 4))
    options = {"size": size, "alpha": 3.0, "beta": 0.6, "within_channel": within}
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-5
    jacobian = np.stack([(dnnlx.lrn(x + h, **options) - dnnlx.lrn(x - h, **options)).ravel() / 2e-5 for h in steps])
    np.testing.assert_allclose(dnnlx.lrn_backward(x, dy, **options).ravel(), jacobian @ dy.ravel(), atol=1e-8)
