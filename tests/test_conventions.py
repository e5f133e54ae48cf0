"""What every family does alike with numbers, flags, descriptors and extreme values."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, run_python

import dnnlx
from dnnlx import post

X = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4)
W = np.ones((2, 2, 1, 1), np.float32)
TAKING_A_NUMBER = {
    "alpha": lambda value: dnnlx.brgemm(X[0], X[0], alpha=value),
    "k": lambda value: dnnlx.lrn(X, k=value),
    "scale": lambda value: dnnlx.resample(X, scale=value),
    "slope": lambda value: dnnlx.conv(-X, W, post_ops=[post.relu(value)]),
    "operand": lambda value: dnnlx.pool(X, 2, post_ops=[post.add(value)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TAKING_A_NUMBER)
def test_a_number_may_have_any_real_type(name):
    call = TAKING_A_NUMBER[name]
    for two in (2, np.uint8(2), np.float16(2), ml_dtypes.bfloat16(2), np.array(2.0)):
        assert_same(call(two), call(2.0))
    with pytest.raises(ValueError, match=f"{name} must be within"):
        call(10**400)


def test_a_flag_may_be_one():
    assert_same(dnnlx.resample(X, (3, 3), antialias=1), dnnlx.resample(X, (3, 3), antialias=True))
    assert_same(dnnlx.pool(X, 3, ceil_mode=1), dnnlx.pool(X, 3, ceil_mode=True))


@pytest.mark.parametrize(
    ("kind", "arguments", "attribute"),
    [
        (dnnlx.ConvDesc, (X, W), "src"),
        (dnnlx.ConvBackwardWeightsDesc, (X, X, W.shape), "geometry"),
        (dnnlx.MatmulDesc, (X, X), "problem"),
        (dnnlx.LrnDesc, (X,), "size"),
        (dnnlx.PoolDesc, (X, 2), "axes"),
        (dnnlx.ResampleDesc, (X, (3, 3)), "adjoint"),
    ],
)
def test_a_descriptor_cannot_be_changed(kind, arguments, attribute):
    desc = kind(*arguments)
    with pytest.raises(AttributeError, match="cannot be changed"):
        setattr(desc, attribute, 1)
    with pytest.raises(AttributeError, match="cannot be changed"):
        delattr(desc, attribute)


@pytest.mark.parametrize("large", [np.int64(2**40), np.uint32(2**31)])
def test_an_integer_addend_beyond_int32_is_refused(large):
    x, w = X.astype(np.uint8), W.astype(np.int8)
    assert_same(dnnlx.conv(x, w, np.full(2, 7, large.dtype)), dnnlx.conv(X, W) + 7)
    with pytest.raises(ValueError, match=r"bias must .* fit int32"):
        dnnlx.conv(x, w, np.full(2, large))
    with pytest.raises(ValueError, match=r"bias must .* fit int32"):
        dnnlx.matmul(x, x, np.full(4, large))
    with pytest.raises(ValueError, match=r"c must .* fit int32"):
        dnnlx.brgemm(x[0], x[0], c=np.full((4, 4), large))


def test_too_many_axes_are_refused():
    with pytest.raises(ValueError, match="at most 32 axes"):
        dnnlx.matmul(np.ones((1,) * 40), np.ones((1, 1)))


def test_an_option_that_holds_itself_is_refused():
    source = """
        import dnnlx
        stride = []
        stride.append(stride)
        try:
            dnnlx.conv([[[1.0]]], [[[1.0]]], stride=stride)
        except TypeError as error:
            print(error)
    """
    assert run_python(source).startswith("stride must be an integer")


def test_a_lazily_negated_tensor_is_refused():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1j, 2j]).conj().imag
    with pytest.raises(TypeError, match="resolve_neg"):
        dnnlx.matmul(negated, [1.0, 1.0])
    assert dnnlx.matmul(negated.resolve_neg(), [1.0, 1.0]) == -3


@pytest.mark.parametrize(("x_scale", "w_scale"), [(1e18, 1e18), (1e27, 1e9), (1e9, 1e27), (1e12, 1e12)])
def test_winograd_does_not_overflow_where_the_sum_does_not(x_scale, w_scale):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((1, 64, 16, 16)) * x_scale)
    w = np.float32(rng.standard_normal((64, 64, 3, 3)) * w_scale)
    exact = dnnlx.reference.conv(x.astype(float), w.astype(float), padding=1)
    y = dnnlx.conv(x, dnnlx.Weights(w), padding=1, algorithm="winograd")
    assert np.abs(y - exact).max() <= 2e-5 * np.abs(exact).max()


def test_weights_first_used_under_flushing_keep_their_denormals():
    x, w = np.full((1, 32, 8, 8), 1e10, np.float32), np.full((32, 32, 3, 3), 2e-38, np.float32)
    weights = dnnlx.Weights(w)
    with dnnlx.flush_denormals():
        dnnlx.conv(x, weights, algorithm="winograd")
    assert_same(dnnlx.conv(x, weights, algorithm="winograd"), dnnlx.conv(x, dnnlx.Weights(w), algorithm="winograd"))


def test_planning_a_data_gradient_does_not_grow_with_the_stride():
    dy, w = (dnnlx.TensorDesc(shape, np.float32) for shape in ((1, 1, 2), (1, 1, 3)))
    source = f"""
        import tracemalloc
        from dnnlx import ConvBackwardData, ConvTransposeDesc, TensorDesc
        tracemalloc.start()
        ConvBackwardData(ConvTransposeDesc({dy!r}, {w!r}, stride=10**6))
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(source)) < 20 << 20


def test_weights_do_not_keep_a_form_for_every_image_size():
    w = np.ones((256, 256, 3, 3), np.float32)
    weights = dnnlx.Weights(w)
    for size in [(height, width) for height in (2, 3, 4, 5, 12) for width in (2, 3, 4, 5, 12)]:
        y = dnnlx.conv(np.ones((4, 256, *size), np.float32), weights, padding=1, algorithm="winograd")
        np.testing.assert_allclose(y[:, :, 0, 0], 4 * 256, rtol=2e-5)
    assert sum(form.nbytes for form in weights.packed.values()) <= 20 * w.nbytes + (4 << 20)


def test_the_verbose_line_names_the_epilogue():
    source = """
        import sys
        import dnnlx
        sys.stderr = sys.stdout
        dnnlx.matmul([[1.0]], [[1.0]], post_ops=[dnnlx.post.relu()], quant=dnnlx.Quant(dst_scale=2))
    """
    assert "post_ops=(relu(),) quant=Quant(dst_scale=2.0)" in run_python(source, DNNLX_VERBOSE="1")


@pytest.mark.parametrize("groups", [1, 2])
def test_a_loud_channel_with_faint_weights_hides_no_fill_value(groups):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 64 * groups, 24, 24), "f4"), rng.standard_normal((96 * groups, 64, 3, 3), "f4")
    x[:, -3] *= 1e5
    w[-96:, -3] *= 1e-5
    clean = dnnlx.reference.conv(x, w, groups=groups)
    x[0, -9, 9, 9] = 1e6
    y = dnnlx.conv(x, w, groups=groups)
    y[..., 7:10, 7:10] = clean[..., 7:10, 7:10]
    assert np.abs(y - clean).max() <= 2e-5 * np.abs(clean).max()


def test_tiny_weights_keep_their_accuracy():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 64, 24, 24), "f4") * 1e9, rng.standard_normal((64, 64, 3, 3), "f4") * 1e-38
    exact = dnnlx.reference.conv(x, w)
    assert np.abs(dnnlx.conv(x, w) - exact).max() <= 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize("offset", [0, 16, 64, 2688, 4092])
def test_a_large_result_is_aligned_and_out_of_step_with_its_source(offset):
    raw = np.zeros(1 << 18, np.uint8)
    x = raw[(offset - raw.ctypes.data) % 4096 :][: 1 << 17].view("f4").reshape(1, 1, 32, 1024)
    w = np.ones((1, 1, 3, 3), "f4")
    for result in [dnnlx.lrn(x), dnnlx.pool(x, 1), *(dnnlx.conv(x, w, padding=1) for _ in range(3))]:
        assert result.ctypes.data % 64 == 0
        assert 256 <= (result.ctypes.data - x.ctypes.data) % 1024 <= 768


def test_a_large_result_is_reused_only_once_nothing_refers_to_it():
    dnnlx.cache_clear()
    x = np.zeros(1 << 19, np.float32)
    slices = [dnnlx.reorder(x + i, "w", "w")[5:9] for i in range(6)]
    assert [part[0] for part in slices] == list(range(6))
    address = slices.pop(3).base.ctypes.data
    weights = dnnlx.Weights(x)
    assert weights.array.base.ctypes.data == address
    del weights
    result = dnnlx.reorder(x, "w", "w")
    assert result.base.ctypes.data == address
    result.flags.writeable = False
    result.flags.writeable = True
    del result
    assert dnnlx.reorder(x[: 1 << 18], "w", "w").base.ctypes.data == address


@pytest.mark.parametrize(("repeats", "most"), [(1, 0), (3, 64)])
def test_dropped_results_leave_little_memory_behind(repeats, most):
    dnnlx.cache_clear()
    tracemalloc.start()
    for size in range(9 << 20, (9 << 20) + 30):
        for _ in range(repeats):
            dnnlx.TensorDesc((size,), "u1").empty()
    held = tracemalloc.get_traced_memory()[0]
    dnnlx.cache_clear()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (held >> 20 <= most, left >> 20) == (True, 0)


@pytest.mark.parametrize("earlier", [(), (60, 60)])
def test_a_network_that_fits_the_kept_memory_soon_takes_no_fresh_memory(earlier):
    def results(*mebibytes):
        return [dnnlx.TensorDesc((size << 20,), "u1").empty() for size in mebibytes]

    def network():
        for live_at_once in ((6, 6, 6), (24, 6, 6, 6), (24, 12, 12, 3)):
            results(*live_at_once)

    dnnlx.cache_clear()
    for size in earlier:
        results(size)
    for _ in range(10):
        network()
    tracemalloc.start()
    network()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
