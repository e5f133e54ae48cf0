"""Convolution and its data gradient: by shape, layout, type and epilogue."""

from dataclasses import replace

import numpy as np

import dnnlx
from dnnlx import Quant, Weights, post

from .measured import Measured
from .problems import Conv

LAYERS = {
    "stem 7x7/2": Conv(1, 3, (224, 224), 64, (7, 7), stride=2),
    "1x1 64-256": Conv(4, 64, (56, 56), 256, (1, 1)),
    "1x1 1024-256": Conv(4, 1024, (14, 14), 256, (1, 1)),
    "3x3 64": Conv(4, 64, (56, 56), 64, (3, 3)),
    "3x3 512": Conv(4, 512, (7, 7), 512, (3, 3)),
    "3x3/2": Conv(4, 128, (56, 56), 128, (3, 3), stride=2),
    "depthwise": Conv(4, 144, (56, 56), 144, (3, 3), groups=144),
    "depthwise 7x7, 512": Conv(4, 512, (14, 14), 512, (7, 7), groups=512),
    "grouped": Conv(4, 128, (56, 56), 128, (3, 3), groups=32),
    "dilated 1-D": Conv(4, 64, (4000,), 64, (3,), dilation=8),
    "3x3x3": Conv(1, 32, (24, 24, 24), 32, (3, 3, 3)),
    "image filter": Conv(1, 1, (512, 512), 1, (5, 5)),
    "colour filter, 1024 wide": Conv(1, 3, (1024, 1024), 3, (7, 7), groups=3),
    "filter along z": Conv(1, 1, (100, 100, 100), 1, (9, 1, 1)),
    "one output channel": Conv(1, 32, (200, 200), 1, (3, 3)),
    "into three channels": Conv(1, 128, (128, 128), 3, (3, 3)),
    "large image filter": Conv(1, 1, (512, 512), 1, (31, 31)),
    "long filter": Conv(1, 1, (200_000,), 1, (1023,)),
}
RESNET_LAYERS = ["1x1 64-256", "3x3 64", "3x3/2"]


class Convolution(Measured):
    params = (list(LAYERS), ["fwd", "bwd_d"], ["last", "first"])
    param_names = ("layer", "step", "channels")

    def problem(self, layer: str, step: str, channels: str) -> Conv:
        return replace(LAYERS[layer], step=step, last=channels == "last")


class ConvolutionTypes(Measured):
    params = ([*RESNET_LAYERS, "stem 7x7/2", "depthwise"], ["f32", "bf16", "f16", "f64", "u8"])
    param_names = ("layer", "dtype")

    def problem(self, layer: str, dtype: str) -> Conv:
        return replace(LAYERS[layer], dtype=dtype)


class ConvolutionPlainArrays(Measured):
    """The weights are packed and the result is allocated on each call."""

    params = (RESNET_LAYERS,)
    param_names = ("layer",)

    def problem(self, layer: str) -> Conv:
        return replace(LAYERS[layer], plain=True)


class ConvolutionEpilogue:
    """What finishing a result adds to the bare sums. A residual is bias, add, ReLU and, in int8, requantization."""

    params = (RESNET_LAYERS, ["f32", "u8"], ["none", "residual", "gelu"])
    param_names = ("layer", "dtype", "epilogue")

    def setup(self, layer: str, dtype: str, epilogue: str) -> None:
        p = replace(LAYERS[layer], dtype=dtype)
        x, w, y, bias = p.arrays()
        self.arguments = (x, Weights(w), None if epilogue == "none" else bias)
        self.options = dict(stride=p.stride, padding=p.pad, out=y)
        skip = post.add(y.copy("K"), scale=0.5) if dtype == "u8" else post.add(y.copy("K"))
        self.options["post_ops"] = {"none": [], "residual": [skip, post.relu()], "gelu": [post.gelu()]}[epilogue]
        if dtype == "u8" and epilogue != "none":
            self.options["quant"] = Quant(0.5, 3, np.ones(p.oc, np.float32), dst_scale=p.scale)
        self.time_call()

    def time_call(self, *params: str) -> None:
        dnnlx.conv(*self.arguments, **self.options)
