"""Each family on drawn shapes, strides, types and bad arguments.

A sound call must agree with the reference. With one argument spoiled it must still agree, or else raise ValueError or
TypeError and leave `out` alone.
"""

import ml_dtypes
import numpy as np
from helpers import small_integers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import dnnlx

drawn = settings(max_examples=120, deadline=None, derandomize=True, database=None)
FLOATS = st.sampled_from(["f4", "f4", "f8", "f2", ml_dtypes.bfloat16])
REALS = FLOATS | st.sampled_from(["u1", "i1", "i2", "i4"])
PAIRS = (
    FLOATS.map(lambda t: (t, t)) | st.sampled_from([("u1", "i1"), ("i1", "i1"), ("u1", "u1")]) | st.tuples(REALS, REALS)
)
CHANNELS = st.sampled_from([1, 2, 3, 8, 17])
JUNK = st.sampled_from(
    [
        *(
            None,
            -1,
            0,
            1,
            2**31,
            2**70,
            0.5,
            float("nan"),
            1j,
            "",
            "nhwc",
            b"x",
            {},
            object,
            (),
            (1,) * 6,
            [[1], [1, 2]],
        ),
        *(np.ones(()), np.ones(0), np.ones((2,) * 7), np.ones(3, complex), np.array(["a"]), np.ma.ones((1, 1, 3))),
    ]
)


def sizes(axes, least, most):
    return st.tuples(*[st.integers(least, most)] * axes)


def image_shapes(least=1):
    spatial = st.one_of(sizes(1, least, 40), sizes(2, least, 11), sizes(3, least, 6))
    return st.builds(lambda n, c, size: (n, c, *size), st.sampled_from([1, 1, 2, 3, 0]), CHANNELS, spatial)


@st.composite
def arrays(draw, shape, dtype, writable=False):
    """In any axis order, with gaps, reversed, repeated, unaligned or byte-swapped."""
    values = small_integers(np.random.default_rng(draw(st.integers(0, 9))), shape, dtype)
    form = draw(st.sampled_from(["dense", "strided", "odd bytes", *["repeated"] * (not writable)]))
    if form == "repeated" and shape:
        return np.broadcast_to(values[..., :1], shape)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, -1, 2])) if form == "strided" else 1 for _ in shape]
    room = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    odd = form == "odd bytes"
    dtype = values.dtype.newbyteorder() if odd and values.dtype != ml_dtypes.bfloat16 else values.dtype
    memory = np.ndarray(room, dtype, bytearray(int(np.prod(room)) * dtype.itemsize + 1), int(odd))
    array = memory[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    array[...] = values
    return array


def check(data, function, **arguments):
    """Returns the result of the sound call."""
    with dnnlx.verify():
        result = function(**arguments)
        outs = [data.draw(arrays(r.shape, r.dtype, True)) for r in (result if type(result) is tuple else [result])]
        arguments["out"] = tuple(outs) if type(result) is tuple else outs[0]
        function(**arguments)
        before = [out.tobytes() for out in outs]
        try:
            function(**arguments | {data.draw(st.sampled_from(sorted(arguments))): data.draw(JUNK)})
        except (ValueError, TypeError):
            assert [out.tobytes() for out in outs] == before
    return result


@drawn
@given(st.data(), image_shapes(), PAIRS, st.integers(1, 3), CHANNELS)
def test_convolution(data, shape, types, groups, oc):
    draw, (n, ic, *size) = data.draw, shape
    kernel, stride, dilation = (draw(sizes(len(size), 1, most)) for most in (3, 3, 2))
    padding = [
        (before := draw(st.integers(0, 3)), max((k - 1) * d + 1 - i - before, draw(st.integers(0, 3))))
        for i, k, d in zip(size, kernel, dilation, strict=True)
    ]
    geometry = dict(stride=stride, dilation=dilation, groups=groups, padding=padding, algorithm="auto")
    x, w = draw(arrays((n, ic * groups, *size), types[0])), draw(arrays((oc * groups, ic, *kernel), types[1]))
    bias, mode = draw(st.none() | arrays((oc * groups,), "f4")), draw(st.sampled_from(["zeros", "reflect", "wrap"]))
    y = check(data, dnnlx.conv, x=x, w=w, bias=bias, padding_mode=mode, **geometry)
    dy = draw(arrays(y.shape, types[0]))
    check(data, dnnlx.conv_backward_data, dy=dy, w=w, x_shape=x.shape, **geometry)
    check(data, dnnlx.conv_transpose, x=dy, w=w, output_padding=0, **geometry | {"padding": "same"})
    if x.dtype.kind not in "iu":
        check(data, dnnlx.conv_backward_weights, x=x, dy=dy, w_shape=w.shape, **geometry)


@drawn
@given(st.data(), sizes(4, 0, 19), PAIRS, mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3))
def test_matrix_products(data, shape, types, stacks):
    draw, (batch, m, n, k), (a_type, b_type) = data.draw, shape, types
    bias, (a_stack, b_stack) = draw(st.none() | arrays((n,), "f4")), stacks.input_shapes
    a, b = draw(arrays((*a_stack, m, k), a_type)), draw(arrays((*b_stack, k, n), b_type))
    check(data, dnnlx.matmul, a=a, b=b, bias=bias, post_ops=(), dtype=None)
    a, b = draw(arrays((batch, m, k), a_type)), draw(arrays((batch, k, n), b_type))
    check(data, dnnlx.brgemm, a=a, b=b, bias=bias, c=None, alpha=1, skip_rows=None, row_mask=None, quant=None)
    a, b = draw(arrays((batch, m, n), a_type)), draw(arrays((batch, n), b_type))
    check(data, dnnlx.brdgmm, a=a, b=b, bias=bias, c=None, skip_rows=None)


@drawn
@given(st.data(), image_shapes(), FLOATS, st.integers(1, 6), st.sampled_from([0.5, 0.6, 0.75, 1]), st.booleans())
def test_lrn(data, shape, dtype, size, beta, within_channel):
    x, dy = (data.draw(arrays(shape, dtype)) for _ in range(2))
    options = dict(size=size, alpha=0.3, beta=beta, k=2, within_channel=within_channel, layout=None)
    check(data, dnnlx.lrn, x=x, **options)
    check(data, dnnlx.lrn_backward, x=x, dy=dy, **options)


@drawn
@given(st.data(), image_shapes(), REALS, st.sampled_from(["nearest", "linear", "cubic"]), st.booleans(), st.booleans())
def test_resampling(data, shape, dtype, mode, align_corners, antialias):
    x, size, weighted = data.draw(arrays(shape, dtype)), data.draw(sizes(len(shape) - 2, 1, 13)), mode != "nearest"
    options = dict(mode=mode, align_corners=align_corners and weighted, antialias=antialias and weighted, layout=None)
    y = check(data, dnnlx.resample, x=x, size=size, scale=None, **options)
    check(data, dnnlx.resample_backward, dy=data.draw(arrays(y.shape, dtype)), size=shape[2:], **options)


@drawn
@given(st.data(), image_shapes(least=3), REALS, st.sampled_from(["max", "avg"]), st.booleans(), st.booleans())
def test_pooling(data, shape, dtype, mode, ceil_mode, count_include_pad):
    x, size, stride = (data.draw(each) for each in (arrays(shape, dtype), *[sizes(len(shape) - 2, 1, 3)] * 2))
    options = dict(size=size, stride=stride, padding=data.draw(st.sampled_from([0, "same", [k // 2 for k in size]])))
    options |= dict(mode=mode, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    y = check(data, dnnlx.pool, x=x, **options)
    check(data, dnnlx.pool_backward, x=x, dy=data.draw(arrays(y.shape, data.draw(FLOATS))), **options)


@drawn
@given(st.data(), image_shapes(), REALS, REALS, st.sampled_from(["nc{}", "n{}c", "nC{}8c", "nC{}16c"]))
def test_reorder(data, shape, src_type, dst_type, pattern):
    axes = "dhw"[5 - len(shape) :]
    plain, other, x = f"nc{axes}", pattern.format(axes), data.draw(arrays(shape, src_type))
    y = check(data, dnnlx.reorder, x=x, src_layout=plain, dst_layout=other, dtype=dst_type, quant=None)
    check(data, dnnlx.reorder, x=y, src_layout=other, dst_layout=plain, channels=shape[1])
