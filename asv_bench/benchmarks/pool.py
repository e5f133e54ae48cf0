"""Pooling: by shape, direction, memory order and type."""

from dataclasses import replace

from .measured import Measured
from .problems import Pool

LAYERS = {
    "max 3/2, 64 at 112": Pool(8, 64, (112, 112), 3, 2, pad=1),
    "max 2/2, 128 at 112": Pool(8, 128, (112, 112), 2, 2),
    "max 2/2, volume": Pool(2, 32, (32, 64, 64), 2, 2),
    "avg 3/1, 256 at 35": Pool(8, 256, (35, 35), 3, 1, pad=1, mode="avg"),
    "avg 3/1, 2048 at 8": Pool(8, 2048, (8, 8), 3, 1, pad=1, mode="avg"),
    "avg global, 2048 at 7": Pool(32, 2048, (7, 7), 7, 7, mode="avg"),
    "avg 2/2, photograph": Pool(1, 3, (1080, 1920), 2, 2, mode="avg"),
}


class Pooling(Measured):
    params = (list(LAYERS), ["last", "first"], ["f32", "bf16", "u8"])
    param_names = ("layer", "channels", "dtype")
    step = "fwd"

    def problem(self, layer: str, channels: str, dtype: str) -> Pool:
        return replace(LAYERS[layer], step=self.step, last=channels == "last", dtype=dtype)


class PoolingBackward(Pooling):
    params = (list(LAYERS), ["last", "first"], ["f32", "bf16"])
    step = "bwd"
