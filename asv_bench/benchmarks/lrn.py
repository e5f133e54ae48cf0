"""Local response normalization: by shape, direction, memory order and type."""

from dataclasses import replace

from .measured import Measured
from .problems import Lrn

LAYERS = {
    "96 at 55": Lrn(16, 96, (55, 55)),
    "192 at 57, one image": Lrn(1, 192, (57, 57)),
    "96 at 112, size 3": Lrn(4, 96, (112, 112), window=3),
    "64 at 57, beta 0.6": Lrn(8, 64, (57, 57), beta=0.6),
    "100 at 28, size 9": Lrn(8, 100, (28, 28), window=9),
    "3 at 512": Lrn(4, 3, (512, 512)),
}


class Normalization(Measured):
    params = (list(LAYERS), ["fwd", "bwd"], ["last", "first"], ["f32", "bf16"])
    param_names = ("layer", "step", "channels", "dtype")

    def problem(self, layer: str, step: str, channels: str, dtype: str) -> Lrn:
        return replace(LAYERS[layer], step=step, last=channels == "last", dtype=dtype)
