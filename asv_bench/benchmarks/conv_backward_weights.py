"""The weight gradient: by shape, type, layout and algorithm."""

from dataclasses import replace

import dnnlx

from .convolution import LAYERS
from .measured import Measured
from .problems import Conv, relative_error


class ConvBackwardWeights(Measured):
    params = (list(LAYERS), ["f32", "bf16"], ["last", "first"])
    param_names = ("layer", "dtype", "channels")

    def problem(self, layer: str, dtype: str, channels: str) -> Conv:
        return replace(LAYERS[layer], step="bwd_w", dtype=dtype, last=channels == "last")

    def track_error(self, *params: str) -> float:
        return max(map(relative_error, self.call(), self.problem(*params).call(dnnlx.reference)()))

    track_error.unit = Measured.track_error.unit


class ConvBackwardWeightsGuard:
    """What Winograd gains over the direct sum, and what a value that it must not spread takes back."""

    params = (["direct", "winograd"], ["none", "fill", "nan"])
    param_names = ("algorithm", "outlier")

    def setup(self, algorithm: str, outlier: str) -> None:
        self.x, self.w, self.dy, _ = LAYERS["3x3 64"].arrays()
        self.x[0, 0, 0, 0] = {"none": 0, "fill": 1e8, "nan": float("nan")}[outlier]
        self.time_call(algorithm, outlier)

    def time_call(self, algorithm: str, outlier: str) -> None:
        dnnlx.conv_backward_weights(self.x, self.dy, self.w.shape, padding=1, algorithm=algorithm)
