"""A fixed set of problems, with shapes from ResNet-50, VGG, MobileNetV2, 3D U-Net, WaveNet, AlexNet and Mask R-CNN."""

from dataclasses import replace

from benchmarks.problems import Conv, Gemm, Lrn, Pool, Problem, Resample


def having(problems: list[Problem], **changes: object) -> list[Problem]:
    return [replace(p, **changes) for p in problems]


CONV_3X3 = [
    *(Conv(8, c, (side, side), c, (3, 3)) for c, side in ((64, 56), (128, 28), (256, 14), (512, 7))),
    Conv(1, 128, (112, 112), 128, (3, 3)),
    Conv(1, 256, (56, 56), 256, (3, 3)),
    Conv(1, 32, (32, 32, 32), 32, (3, 3, 3)),
]
CONV_OTHER = [
    Conv(8, 3, (224, 224), 64, (7, 7), stride=2),
    Conv(8, 64, (56, 56), 256, (1, 1)),
    Conv(8, 1024, (14, 14), 256, (1, 1)),
    Conv(8, 128, (56, 56), 128, (3, 3), stride=2),
    Conv(8, 144, (56, 56), 144, (3, 3), groups=144),
    Conv(8, 576, (14, 14), 576, (3, 3), groups=576),
    Conv(8, 128, (56, 56), 128, (3, 3), groups=32),
    Conv(1, 256, (33, 33), 256, (3, 3), dilation=2),
    Conv(4, 64, (4000,), 64, (3,), dilation=8),
    Conv(8, 48, (28, 28), 64, (5, 5)),
]
CONV_SMALL = [
    Conv(1, 1, (28, 28), 8, (3, 3)),
    Conv(1, 8, (14, 14), 16, (3, 3)),
    Conv(1, 16, (8, 8), 16, (1, 1)),
    Conv(1, 4, (128,), 8, (5,)),
    Conv(1, 1, (512, 512), 1, (5, 5), last=False),
    Conv(1, 3, (256, 256), 3, (7, 7), groups=3),
]
CONV_MIX = CONV_3X3[:3] + CONV_3X3[-1:] + CONV_OTHER[:5]
BRGEMM = [(16, 32, 32, 32), (32, 64, 64, 64), (9, 56, 64, 64), (64, 23, 37, 19), (128, 6, 16, 48), (8, 128, 128, 128)]
MATMUL = [
    *(Gemm(batch, side, side, side) for batch, side in ((10000, 4), (4000, 9), (1000, 24), (1, 1024))),
    Gemm(96, 128, 128, 64),
    Gemm(1, 8, 1000, 2048),
    Gemm(1, 512, 512, 512, dtype="bf16"),
    Gemm(1, 512, 512, 512, dtype="u8"),
]
LRN = [
    Lrn(16, 96, (55, 55)),
    Lrn(16, 256, (27, 27)),
    Lrn(1, 192, (57, 57)),
    Lrn(4, 96, (112, 112), window=3),
    Lrn(8, 64, (57, 57), beta=0.6),
    Lrn(16, 96, (55, 55), last=False),
    Lrn(16, 96, (55, 55), dtype="bf16"),
]
RESAMPLE = [
    Resample(1, 256, (50, 50), (100, 100), mode="nearest"),
    Resample(1, 256, (50, 50), (100, 100)),
    Resample(4, 64, (64, 64), (128, 128)),
    Resample(4, 64, (128, 128), (75, 75)),
    Resample(1, 21, (65, 65), (513, 513), last=False),
    Resample(1, 16, (32, 32, 32), (64, 64, 64)),
    Resample(1, 1, (96, 96, 96), (160, 160, 160), last=False),
    Resample(4, 64, (64, 64), (128, 128), dtype="bf16"),
]
PHOTOGRAPHS = [
    Resample(1, 3, (1080, 1080), (224, 224), dtype="u8"),
    Resample(1, 3, (512, 512), (1024, 1024), dtype="u8"),
]
POOL = [
    Pool(8, 64, (112, 112), 3, 2, pad=1),
    Pool(8, 128, (56, 56), 2, 2),
    Pool(8, 256, (35, 35), 3, 1, pad=1, mode="avg"),
    Pool(8, 2048, (7, 7), 7, 1, mode="avg"),
    Pool(8, 64, (112, 112), 3, 2, pad=1, last=False),
    Pool(1, 32, (64, 64, 64), 2, 2),
]

FAMILIES: dict[str, list[Problem]] = {
    "conv-3x3": CONV_3X3,
    "conv-other": CONV_OTHER,
    "conv-nchw": having(CONV_MIX, last=False),
    "conv-plain": having(CONV_MIX, plain=True),
    "conv-small": CONV_SMALL,
    "conv-bf16": having(CONV_MIX, dtype="bf16"),
    "conv-int8": having(CONV_MIX, dtype="u8"),
    "conv-bwd-data": having(CONV_MIX, step="bwd_d"),
    "conv-bwd-weights": having(CONV_MIX, step="bwd_w"),
    "conv-bwd-weights-bf16": having(CONV_MIX, step="bwd_w", dtype="bf16"),
    "brgemm": [Gemm(*shape, step="brgemm") for shape in BRGEMM],
    "matmul": MATMUL,
    "resample-fwd": RESAMPLE + PHOTOGRAPHS,
    "resample-bwd": having(RESAMPLE, step="bwd"),
    "pool-fwd": POOL,
    "pool-bwd": having(POOL, step="bwd"),
    "lrn-fwd": LRN,
    "lrn-bwd": having(LRN, step="bwd"),
}
