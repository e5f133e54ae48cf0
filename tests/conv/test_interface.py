"""Arrays as people hold them, descriptors and primitives, and bad arguments."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, small_integers

import dnnlx
from dnnlx import Quant, TensorDesc, Weights, post, reference

from .cases import normal

BF16 = ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
X, W, BIAS, SKIP = (small_integers(RNG, shape, "f4") for shape in [(2, 5, 6, 7), (5, 5, 3, 3), 5, (2, 5, 6, 7)])
DIRECTIONS = {
    "conv": lambda module, x, w, *bias, **options: module.conv(x, w, *bias, **{"padding": 1} | options),
    "data": lambda module, x, w, *bias, **options: module.conv_backward_data(
        x, w, X.shape, *bias, **{"padding": 1} | options
    ),
    "transpose": lambda module, x, w, *bias, **options: module.conv_transpose(x, w, *bias, **{"padding": 1} | options),
}


@pytest.fixture(params=DIRECTIONS)
def run(request):
    """A direction whose result has the shape of X."""
    return DIRECTIONS[request.param]


class Exporter:
    """Offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(array):
    return np.frombuffer(bytearray(b"." + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


WRITABLE = {
    "fortran": lambda a: np.array(a, order="F"),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "stepped": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "cropped": lambda a: np.pad(a, 1)[(slice(1, -1),) * a.ndim],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field_of_records,
    "memoryview": lambda a: memoryview(a.copy()),
}
READABLE = WRITABLE | {
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "list": lambda a: a.tolist(),
    "dlpack": Exporter,
}


@pytest.mark.parametrize("form", READABLE)
def test_any_form_of_an_input_gives_the_same_result(run, form):
    expected = run(reference, X, W, BIAS, post_ops=[post.add(SKIP)])
    for odd in range(4):
        x, w, bias, skip = (READABLE[form](a) if i == odd else a for i, a in enumerate((X, W, BIAS, SKIP)))
        with dnnlx.verify():
            np.testing.assert_array_equal(run(dnnlx, x, w, bias, post_ops=[post.add(skip)]), expected)


@pytest.mark.parametrize("form", WRITABLE)
def test_any_form_of_out_is_filled_and_returned(run, form):
    out = WRITABLE[form](SKIP)
    with dnnlx.verify():
        assert run(dnnlx, X, W, post_ops=[post.sum(), post.mul(X)], out=out) is out
    np.testing.assert_array_equal(out, (run(reference, X, W) + SKIP) * X)


def test_negative_and_zero_strides(run):
    assert dnnlx.conv(np.arange(4.0)[::-1], [[[1.0, 10.0]]], layout="w").tolist() == [23, 12, 1]
    x, w = np.broadcast_to(X[:1, :, :1], X.shape), np.broadcast_to(W[:, :1], W.shape)
    assert_same(run(dnnlx, x, w), run(reference, x.copy(), w.copy()))


def test_memory_maps(run, tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.memmap(tmp_path / "out", "f4", "w+", shape=X.shape)
    assert run(dnnlx, np.load(tmp_path / "x.npy", mmap_mode="r"), W, out=out) is out
    assert_same(np.asarray(out), run(reference, X, W))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensors(run, dtype):
    torch = pytest.importorskip("torch")
    x, w, out = (torch.tensor(a).to(getattr(torch, dtype)) for a in (X, W, SKIP))
    expected = run(reference, X, W, dtype=dtype)
    assert_same(run(dnnlx, x.contiguous(memory_format=torch.channels_last), Weights(w)), expected)
    assert run(dnnlx, x, w, out=out) is out
    assert_same(out.float().numpy(), expected.astype("f4"))
    with pytest.raises(TypeError, match=r"w cannot be read.*detach"):
        run(dnnlx, x, w.requires_grad_())


def test_out_may_overlap_any_input(run):
    expected = run(reference, X, W, BIAS, post_ops=[post.add(SKIP)])
    for shared, shift in np.ndindex(4, 2):
        memory, inputs = np.zeros(X.size + 1, "f4"), [X, W, BIAS, SKIP]
        view = memory[shift:][: inputs[shared].size].reshape(inputs[shared].shape)
        view[...], inputs[shared] = inputs[shared], view
        with dnnlx.verify():
            result = run(dnnlx, *inputs[:3], post_ops=[post.add(inputs[3])], out=memory[:-1].reshape(X.shape))
        assert_same(result, expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_a_new_result_is_aligned_and_has_the_memory_order_of_the_input(run, order):
    x = X.transpose(order).copy().transpose(np.argsort(order))
    y = run(dnnlx, x, W)
    assert y.strides == x.strides and y.ctypes.data % 64 == 0 and y.flags.writeable


@pytest.mark.parametrize(
    ("x", "w", "options", "result"),
    [
        ("f2", "f2", {"bias": BIAS.astype("f8")}, "f2"),
        (BF16, BF16, {"bias": BIAS}, BF16),
        (BF16, "f2", {}, "f4"),
        ("u1", "f2", {}, "f4"),
        ("i2", "i2", {}, "f4"),
        ("i4", "f4", {}, "f8"),
        ("f4", "f8", {}, "f8"),
        ("?", "?", {}, "f4"),
        ("u1", "i1", {"quant": Quant(src_zero_point=1, dst_zero_point=2)}, "i4"),
        ("u1", "i1", {"quant": Quant(weight_scale=2)}, "f4"),
        ("i1", "u1", {"bias": BIAS.astype("i4")}, "f4"),
        ("u1", "u1", {"post_ops": [post.relu()]}, "f4"),
    ],
)
def test_result_types(run, x, w, options, result):
    with dnnlx.verify():
        assert run(dnnlx, abs(X).astype(x), abs(W).astype(w), **options).dtype == result


def test_an_array_is_read_afresh_and_weights_are_a_copy(run):
    w = W.copy()
    kept, first = Weights(w), run(dnnlx, X, w)
    assert_same(run(dnnlx, X, kept), first)
    w *= 2
    assert_same(run(dnnlx, X, w), 2 * first)
    assert_same(run(dnnlx, X, kept), first)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(kept)[0] = 0


def test_one_weights_object_serves_every_problem():
    w = small_integers(RNG, (20, 20, 3, 3), "i1")
    kept = Weights(w)
    for dtype, quant in [("f4", None), ("u1", None), ("i1", Quant(src_zero_point=3)), ("f8", None)] + [
        ("u1", Quant(src_zero_point=2, weight_zero_point=zero)) for zero in (0, 1, 2, np.arange(20))
    ]:
        for function in ("conv", "conv_transpose"):
            for options in ({}, {"stride": 2}, {"dilation": 2, "layout": "nhwc"}):
                x = small_integers(RNG, (1, 20, 20, 20), dtype)
                results = (
                    getattr(m, function)(x, kept, algorithm="direct", quant=quant, **options)
                    for m in (dnnlx, reference)
                )
                assert_same(*results)


def test_new_quantization_values_compile_nothing():
    x, w = abs(X).astype("u1"), Weights(W, "i1")
    dnnlx.cache_clear()
    for value in (1, 2, 200):
        quant = Quant(value / 2, value, np.full(5, 0.25 * value), dst_zero_point=value)
        assert_same(*(module.conv(x, w, padding=1, quant=quant) for module in (dnnlx, reference)))
    assert dnnlx.cache_info()[:3] == (2, 1, 1)


def test_descriptors_and_primitives():
    options = {"padding": "same", "post_ops": [post.add(SKIP), post.relu()]}
    desc = dnnlx.ConvDesc(TensorDesc(X.shape, "f4"), TensorDesc(W.shape, "f4"), BIAS, **options)
    assert (desc.dst_shape, desc.dst_dtype) == (X.shape, np.float32)
    assert len({desc, dnnlx.ConvDesc(X, W, BIAS, **options | {"padding": 1}), dnnlx.ConvDesc(X, W, BIAS)}) == 2
    forward, backward = dnnlx.Conv(desc), dnnlx.ConvBackwardData(desc)
    assert forward.impl.endswith(":" + dnnlx.isa()) and forward.scratch_bytes >= 0
    with dnnlx.verify():
        assert_same(forward(X, W, BIAS), reference.conv(X, W, BIAS, **options))
        assert_same(forward(np.asfortranarray(X), Weights(W), BIAS), reference.conv(X, W, BIAS, **options))
        assert_same(backward(X, W), reference.conv_backward_data(X, W, X.shape, padding=1))
        assert not forward(X, W, BIAS, post_ops=[post.add(SKIP - 999), post.relu()]).any()
    for call, error, message in [
        (lambda: forward(X[1:], W, BIAS), ValueError, r"x must have shape \(2, 5, 6, 7\)"),
        (lambda: forward(X, Weights(W[1:]), BIAS), ValueError, "w must have shape"),
        (lambda: forward(X, W.astype("f8"), BIAS), TypeError, "w must have type float32"),
        (lambda: forward(X, W, BIAS[1:]), ValueError, "bias must have shape"),
        (lambda: forward(X, W), ValueError, "bias must be given"),
        (lambda: forward(X, None, BIAS), TypeError, "w must be an array"),
        (lambda: forward(X, W, BIAS, post_ops=[]), ValueError, "post_ops and quant must have the kinds"),
        (lambda: dnnlx.Conv(X), TypeError, "built from a ConvDesc"),
        (lambda: dnnlx.ConvBackwardData(X), TypeError, "built from a ConvDesc"),
        (lambda: desc.__init__(X, W), TypeError, "cannot be changed"),
        (lambda: setattr(desc, "algorithm", "direct"), AttributeError, "cannot be changed"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_weights_may_stand_for_any_input():
    assert_same(dnnlx.conv(Weights(X), W), reference.conv(X, W))
    assert_same(dnnlx.Conv(dnnlx.ConvDesc(X, W))(Weights(X), W), reference.conv(X, W))


def test_a_descriptor_does_not_change_with_its_arguments():
    stride, post_ops = [1, 2], [post.relu()]
    desc = dnnlx.ConvDesc(X, W, stride=stride, post_ops=post_ops)
    before = hash(desc)
    stride[0] = 3
    post_ops.clear()
    assert hash(desc) == before and desc == dnnlx.ConvDesc(X, W, stride=(1, 2), post_ops=[post.relu()])


@pytest.mark.parametrize("clone", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy])
def test_pickles_hold_arguments_and_plain_arrays(clone):
    x, w = normal(RNG, (1, 9, 9, 32), "f4"), Weights(normal(RNG, (32, 32, 3, 3), "f4"))
    desc = dnnlx.ConvDesc(x, w, padding=1, layout="nhwc", post_ops=[post.add(x)], quant=Quant(dst_scale=2))
    size = len(pickle.dumps(w))
    assert clone(desc) == desc
    for primitive in (dnnlx.Conv(desc), dnnlx.ConvBackwardData(desc)):
        assert_same(primitive(x, w), clone(primitive)(x, clone(w)))
    assert len(pickle.dumps(w)) == size < 1000 + 32 * 32 * 9 * 4


def test_threads_share_a_primitive_and_its_weights_while_the_cache_is_cleared():
    xs, w = normal(RNG, (8, 1, 32, 20, 20), "f4"), normal(RNG, (32, 32, 3, 3), "f4")
    xs[::2, 0, 0, 5, 5] = np.nan
    expected = [dnnlx.conv(x, Weights(w), padding=1) for x in xs]
    shared = Weights(w)
    primitive = dnnlx.Conv(dnnlx.ConvDesc(xs[0], shared, padding=1))

    def work(i):
        for _ in range(5):
            assert_same(primitive(xs[i], shared), expected[i])
            assert_same(dnnlx.conv(xs[i], shared, padding=1), expected[i])
            dnnlx.cache_clear()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": True}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be one integer, or one for each of the 2"),
        ({"stride": 2**64 + 1}, ValueError, "stride must be from 1"),
        ({"dilation": 0}, ValueError, "dilation must be from 1"),
        ({"groups": 0}, ValueError, "groups must be from 1"),
        ({"groups": 2}, ValueError, "groups must divide"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": "full"}, ValueError, "padding must be one of"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "padding must be an integer"),
        ({"padding": None}, TypeError, "padding must be an integer"),
        ({"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        ({"fpmath": "fast"}, ValueError, "fpmath must be one of"),
        ({"layout": "nwc"}, ValueError, "layout 'nwc' needs 3 axes"),
        ({"layout": 4}, TypeError, "layout must be a string"),
        ({"bias": BIAS[1:]}, ValueError, r"bias must have shape \(5,\)"),
        ({"bias": BIAS.astype("i4"), "quant": Quant(2)}, TypeError, r"bias \* src_scale \* weight_scale"),
        ({"quant": Quant(src_scale=np.ones(5))}, ValueError, "src_scale must be a scalar"),
        ({"quant": Quant(weight_scale=np.ones(4))}, ValueError, "weight_scale must be a scalar"),
        ({"quant": Quant(src_zero_point=1)}, TypeError, "src_zero_point"),
        ({"post_ops": [post.add(SKIP[0])]}, ValueError, r"post_ops\[0\] must be"),
        ({"dtype": "f8"}, TypeError, "out has type float32"),
        ({"dtype": "text"}, TypeError, "dtype must"),
        ({"x": X.astype(complex)}, TypeError, "must have a real number type"),
        ({"x": np.ma.masked_less(X, 0)}, TypeError, "masked array"),
        ({"x": "image.png"}, TypeError, "must have a real number type"),
        ({"x": [[1.0], [1.0, 2.0]]}, TypeError, "cannot be read as an array"),
        ({"x": X[:, 1:]}, ValueError, "must have (5 channels|shape)"),
        ({"x": np.broadcast_to(X[..., :1], (2, 5, 6, 2**31))}, ValueError, r"2\*\*31"),
        ({"w": None}, TypeError, "w must be an array"),
        ({"w": W[0]}, ValueError, "w must have two channel axes"),
        ({"w": W[..., :0]}, ValueError, "non-empty spatial axes"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_out_untouched(run, options, error, message):
    out, options = SKIP.copy(), dict(options)
    x, w = options.pop("x", X), options.pop("w", W)
    run(dnnlx, X, W, out=out.copy())  # a warm cache must not let it through
    for module in (dnnlx, reference):
        with pytest.raises(error, match=message):
            run(module, x, w, out=out, **options)
    assert_same(out, SKIP)


def test_bad_outs(run):
    for out, error, message in [
        (SKIP[1:].copy(), ValueError, r"out must have shape \(2, 5, 6, 7\)"),
        (READABLE["read-only"](SKIP), ValueError, "out must be writable"),
        (SKIP.tolist(), TypeError, "out must be a writable array"),
        (SKIP.astype("i8"), TypeError, "out must be one of"),
    ]:
        for module in (dnnlx, reference):
            with pytest.raises(error, match=message):
                run(module, X, W, out=out)


def test_impossible_geometry():
    with pytest.raises(ValueError, match=r"w spans \(3, 3\), but x spans only \(2, 2\)"):
        dnnlx.conv(X[..., :2, :2], W)
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 5, 4, 5\)"):
        dnnlx.conv_backward_data(X, W, X.shape)
    with pytest.raises(ValueError, match="output_padding must be below"):
        dnnlx.conv_transpose(X, W, output_padding=1)
    with pytest.raises(ValueError, match="padding_mode must be one of"):
        dnnlx.conv(X, W, padding_mode="circular")
    with pytest.raises(ValueError, match="algorithm 'winograd'"):
        dnnlx.conv(X, W[..., :1, :1], algorithm="winograd")


def test_a_result_too_large_for_memory():
    for padding in (2**22, 2**29):
        with pytest.raises(MemoryError):
            dnnlx.conv(X, W, padding=padding)
    with pytest.raises(MemoryError):
        dnnlx.conv_transpose(X, W, stride=2**21)
    with pytest.raises(ValueError, match=r"2\*\*31"):
        dnnlx.conv(X, W, padding=2**30)


@pytest.mark.parametrize("huge", [1000, 2**29])
def test_huge_steps_cost_nothing(isa, huge):
    for layout, x in [("nchw", X), ("nhwc", np.moveaxis(X, 1, -1).copy())]:
        strided = dnnlx.conv(x, W, stride=huge, layout=layout)
        assert_same(strided, reference.conv(x, W, stride=9, layout=layout))
        dilated = dnnlx.conv(x, W, dilation=huge, padding=huge, layout=layout)
        assert_same(dilated, reference.conv(x, W[..., 1:2, 1:2], layout=layout))
        back = dnnlx.conv_backward_data(strided, W, x.shape, stride=huge, layout=layout)
        assert_same(back, reference.conv_backward_data(strided, W, x.shape, stride=9, layout=layout))
