"""Resampling and its gradient: by shape, layout, mode and type."""

from dataclasses import replace

from .measured import Measured
from .problems import Resample

SHAPES = {
    "double 256": Resample(1, 256, (50, 50), (100, 100)),
    "shrink 64": Resample(4, 64, (128, 128), (75, 75)),
    "class scores": Resample(1, 21, (65, 65), (513, 513), last=False),
    "volume 16": Resample(1, 16, (32, 32, 32), (64, 64, 64)),
    "scan": Resample(1, 1, (96, 256, 256), (192, 180, 180), dtype="s16", last=False),
    "audio": Resample(1, 2, (441_000,), (480_000,), last=False),
    "decimation": Resample(8, 1, (400_000,), (4000,), antialias=True, last=False),
    "small planes": Resample(8, 512, (7, 7), (14, 14), last=False),
    "beyond the cache": Resample(4, 3, (1080, 1920), (720, 1280)),
}
PHOTOGRAPHS = {
    "nearest": Resample(1, 3, (720, 1280), (1080, 1920), mode="nearest"),
    "linear": Resample(1, 3, (720, 1280), (1080, 1920)),
    "cubic": Resample(1, 3, (720, 1280), (1080, 1920), mode="cubic"),
    "thumbnail": Resample(1, 3, (1080, 1920), (224, 398), antialias=True),
}


class Resampling(Measured):
    params = (list(SHAPES), ["fwd", "bwd"])
    param_names = ("shape", "step")

    def problem(self, shape: str, step: str) -> Resample:
        return replace(SHAPES[shape], step=step)


class ResamplingPhotographs(Measured):
    params = (list(PHOTOGRAPHS), ["u8", "bf16", "f32"])
    param_names = ("job", "dtype")

    def problem(self, job: str, dtype: str) -> Resample:
        return replace(PHOTOGRAPHS[job], dtype=dtype)
