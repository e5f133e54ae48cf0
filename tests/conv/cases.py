"""Seeded random convolutions, in each direction."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from helpers import full_range, guarded, poisoned, small_integers

import dnnlx
from dnnlx import Quant, post

BF16 = ml_dtypes.bfloat16
FUNCTIONS = ("conv", "conv_backward_data", "conv_transpose")
FLOAT_PAIRS = [("f4", "f4")] * 4 + [("f8", "f8"), ("f2", "f2"), (BF16, BF16)]
BYTE_PAIRS = [("u1", "i1"), ("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")]
MIXED_PAIRS = [("u1", "f4"), ("f4", "f8"), ("f2", BF16), ("i2", "i1"), ("i8", "f4"), ("f4", BF16), ("?", "f2")]
RESULT_TYPES = ["f4", "f8", "f2", BF16, "i4", "i2", "u2", "i1", "u1"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_channels(rng, most):
    """Groups, and one group's input and output channels."""

    def count(high):
        return int(pick(rng, [rng.integers(1, high + 1), rng.integers(1, high + 1), 2 ** int(math.log2(high))]))

    square = pick(rng, [2, 3, 4, 8, 16])
    return pick(
        rng,
        [
            (1, count(most), count(most)),
            (1, count(most), count(most)),
            (1, count(4), count(most)),
            (1, count(most), count(4)),
            (1, count(3), count(3)),
            (count(most), 1, 1),
            (count(most // 3), 1, count(4)),
            (count(most // max(square, 4)), square, square),
            (count(4), count(most // 2), count(most // 2)),
        ],
    )


@dataclass
class Case:
    """Shapes are (N, C, *spatial); `arrange` puts an array in the case's layout and memory order."""

    function: str
    src_shape: tuple
    w_shape: tuple
    dst_shape: tuple
    options: dict
    layout: str | None = None
    order: tuple = ()
    side: str = "end"

    def arrange(self, array, filler=0):
        names = "nc" + "dhw"[5 - array.ndim :]
        if self.layout and self.layout.endswith(("8c", "16c")):
            block = int(self.layout[len(names) : -1])
            spare = np.full((len(array), -array.shape[1] % block, *array.shape[2:]), filler).astype(array.dtype)
            blocks = np.concatenate([array, spare], axis=1).reshape(len(array), -1, block, *array.shape[2:])
            return guarded(np.ascontiguousarray(np.moveaxis(blocks, 2, -1)), self.side)
        kept = self.layout or names
        array = array.reshape([extent for name, extent in zip(names, array.shape, strict=True) if name in kept])
        array = array.transpose([[name for name in names if name in kept].index(name) for name in kept])
        order = self.order or range(array.ndim)
        return guarded(np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)), self.side)

    def run(self, module, src, w, **options):
        if self.function == "conv_backward_data":
            options["x_shape"] = self.arrange(np.zeros(self.dst_shape, bool)).shape
        return getattr(module, self.function)(src, w, layout=self.layout, **self.options, **options)


def random_case(
    rng, function=None, *, channels=40, work=2e6, layouts=True, steps=True, kernels=(1, 1, 2, 3, 3, 3, 4, 5, 7)
):
    """A case of at most `work` products. Without `steps`, stride and dilation are 1."""
    function = function or pick(rng, ("conv", *FUNCTIONS))
    while True:
        case = _geometry(rng, function, channels, kernels, steps)
        y_shape = case.dst_shape if function == "conv" else case.src_shape
        sizes = (*case.src_shape, *case.dst_shape)
        if min(sizes) > 0 and math.prod(y_shape) * math.prod(case.w_shape[1:]) <= work:
            break
    case.side = pick(rng, ["end", "end", "start"])
    if layouts:
        choose_layout(rng, case)
    return case


def _geometry(rng, function, channels, kernels, steps):
    axes = pick(rng, [1, 2, 2, 2, 3])

    def per_axis(choices):
        return np.broadcast_to(rng.choice(choices, pick(rng, [1, axes])), axes)

    groups, ic, oc = random_channels(rng, channels)
    n, size = pick(rng, [1, 1, 2, 3]), rng.integers(1, pick(rng, [0.3, 1, 1, 2]) * (150, 32, 12)[axes - 1], axes)
    kernel, stride, dilation = per_axis(kernels), per_axis([1, 1, 1, 1, 2, 2, 3, 4]), per_axis([1] * 6 + [2, 3])
    stride, dilation = (stride, dilation) if steps else np.ones((2, axes), int)
    window = (kernel - 1) * dilation + 1
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups}
    total = np.maximum((-(-size // stride) - 1) * stride + window - size, 0)
    one, each, pairs = int(rng.integers(3)), window // 2, rng.integers(0, window[:, None] + 2, (axes, 2))
    forms = [("valid", 0), ("same", total), (one, 2 * one), (each.tolist(), 2 * each), (pairs.tolist(), pairs.sum(1))]
    options["padding"], added = pick(rng, forms)
    out = (size + added - window) // stride + 1
    if function == "conv":
        options["padding_mode"] = pick(rng, ["zeros"] * 8 + ["reflect", "symmetric", "edge", "wrap"])
    if function == "conv_transpose":
        extra = rng.integers(0, np.maximum(stride, dilation))
        same = options["padding"] == "same"
        size = extra + (out * stride if same else (out - 1) * stride + window - added)
        options["output_padding"] = extra.tolist()
    x_shape, y_shape = (n, groups * ic, *size.tolist()), (n, groups * oc, *out.tolist())
    src_shape, dst_shape = (x_shape, y_shape) if function == "conv" else (y_shape, x_shape)
    return Case(function, src_shape, (groups * oc, ic, *kernel.tolist()), dst_shape, options)


def choose_layout(rng, case):
    rank = len(case.src_shape)
    spatial = "dhw"[5 - rank :]
    layouts = [None, None, None, f"n{spatial}c", f"n{spatial}c", f"nC{spatial}8c", f"nC{spatial}16c"]
    layouts += ["".join(rng.permutation(list("nc" + spatial)))]
    if case.src_shape[0] == 1:
        layouts += [f"{spatial}c", f"c{spatial}", *[spatial] * 4 * (case.src_shape[1] == case.dst_shape[1] == 1)]
    case.layout = pick(rng, layouts)
    if case.layout is None:
        case.order = pick(rng, [(), (), (), (0, *range(2, rank), 1), (0, *range(2, rank), 1), tuple(range(rank))[::-1]])


def operands(rng, case, types, draw):
    """The source and weights. Unused lanes of a blocked source hold rubbish."""
    src = case.arrange(draw(rng, case.src_shape, types[0]), 77 if np.dtype(types[0]).kind in "iub" else np.nan)
    w = guarded(draw(rng, case.w_shape, types[1]), case.side)
    return src, pick(rng, [w, dnnlx.Weights(w)])


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype)


def zero_points(rng, case, types, draw=full_range):
    """Each absent, a scalar, or one for each channel."""
    counts = {"src_zero_point": case.src_shape[1], "weight_zero_point": case.dst_shape[1]}
    return {
        name: pick(rng, [None, draw(rng, (), dtype), draw(rng, count, dtype)])
        for (name, count), dtype in zip(counts.items(), types, strict=True)
    }


def exact_epilogue(rng, case, types):
    """Options under which small integers still give exact results, and what `out` should hold, or None."""
    channels, quant = case.dst_shape[1], {}

    def per_channel(draw):
        return draw(pick(rng, [(), channels]))

    def powers(shape):
        return 2.0 ** rng.integers(-1, 2, shape)

    def operand(dtype):
        values = small_integers(rng, case.dst_shape, dtype, 9)
        some = [slice(pick(rng, [1, None, None])) if axis != 1 else slice(None) for axis in range(values.ndim)]
        return pick(
            rng, [case.arrange(values), case.arrange(values[tuple(some)]), values[0].reshape(channels, -1)[:, 0]]
        )

    if types in BYTE_PAIRS:
        quant = zero_points(rng, case, types, small_integers)
    if rng.random() < 0.5:
        quant |= {"src_scale": pick(rng, [None, powers(())]), "weight_scale": per_channel(powers)}
    if rng.random() < 0.3:
        quant |= {"dst_scale": per_channel(powers), "dst_zero_point": per_channel(lambda s: rng.integers(-9, 9, s))}
    steps = [
        post.relu(),
        post.relu(0.5),
        post.clip(-20, 30),
        post.add(operand(pick(rng, ["f4", "f8", BF16]))),
        post.sub(operand("u1"), scale=per_channel(powers), zero_point=3),
        post.relu_backward(operand("f4")),
        post.maximum(operand("f2")),
        post.sum(pick(rng, [1, 2])),
    ]
    post_ops = [pick(rng, steps) for _ in range(pick(rng, [0, 1, 2, 2, 3, 9]))]
    bias = guarded(small_integers(rng, channels, pick(rng, ["f4", "f4", "f8", BF16]), 9))
    dtype = pick(rng, ["f4", "f4", pick(rng, RESULT_TYPES)])
    held = small_integers(rng, case.dst_shape, dtype, 9)
    out = case.arrange(held if steps[-1] in post_ops else poisoned(held.shape, dtype), 5)
    options = {"bias": pick(rng, [None, bias, bias]), "post_ops": post_ops, "quant": Quant(**quant), "dtype": dtype}
    return options, out if steps[-1] in post_ops or rng.random() < 0.7 else None
