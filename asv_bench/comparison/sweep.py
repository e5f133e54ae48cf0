"""Problems drawn from a seed, across every function, direction, type, layout and interface.

Each family has a stream of its own, so a narrower or shorter sweep is part of the full one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

from benchmarks.problems import Conv, Gemm, Lrn, Pool, Problem, Reorder, Resample, Shape

USUAL_FLOPS, USUAL_BYTES = 3e9, 40e6  # the most, but for the few problems of ten times the size
BATCHES = (1, 1, 1, 1, 2, 4, 8, 8, 16, 32)
ODD_CHANNELS = (3, 5, 7, 13, 17, 19, 21, 31, 33, 47, 67, 85, 100, 129, 191, 255)
PRIMES = (7, 11, 13, 17, 23, 29, 37, 43, 53, 61, 71, 97, 113, 149, 211)


def layer(ic: int, side: int, oc: int, k: int, axes: int = 2, **options: int) -> Conv:
    return Conv(1, ic, (side,) * axes, oc, (k,) * axes, **options)


def depthwise(c: int, side: int, k: int, **options: int) -> Conv:
    return layer(c, side, c, k, groups=c, **options)


# fmt: off
MODELS = {
    "MobileNetV3": [
        layer(3, 224, 16, 3, stride=2), depthwise(16, 112, 3), layer(16, 112, 64, 1), depthwise(64, 112, 3, stride=2),
        layer(72, 56, 24, 1), depthwise(72, 56, 5, stride=2), depthwise(120, 28, 5), layer(40, 28, 240, 1),
        layer(184, 14, 80, 1), depthwise(672, 14, 3), depthwise(960, 7, 5), layer(960, 1, 240, 1),
    ],
    "MobileNet and ShuffleNet": [
        depthwise(128, 56, 3, stride=2), depthwise(256, 28, 3), depthwise(512, 14, 3), depthwise(1024, 7, 3),
        layer(240, 28, 60, 1, groups=3),
    ],
    "EfficientNet": [
        layer(3, 300, 40, 3, stride=2), depthwise(144, 150, 3, stride=2), layer(32, 75, 192, 1), depthwise(288, 38, 5),
        layer(816, 19, 136, 1), depthwise(1392, 10, 5), layer(384, 10, 1536, 1), layer(48, 56, 192, 3),
    ],
    "ConvNeXt": [
        layer(3, 224, 96, 4, stride=4, padded=False), depthwise(96, 56, 7), depthwise(192, 28, 7),
        depthwise(384, 14, 7), depthwise(768, 7, 7), layer(96, 56, 384, 1), layer(1536, 14, 384, 1),
        layer(192, 28, 384, 2, stride=2),
    ],
    "ViT": [
        layer(3, 224, 768, 16, stride=16, padded=False), layer(3, 224, 384, 14, stride=14, padded=False),
        layer(3, 384, 768, 32, stride=32, padded=False),
    ],
    "YOLO": [
        layer(3, 640, 32, 6, stride=2), layer(16, 320, 32, 3, stride=2), layer(32, 160, 32, 3), layer(64, 80, 64, 3),
        layer(128, 80, 256, 3, stride=2), layer(384, 40, 128, 1), layer(256, 20, 256, 3), layer(128, 80, 255, 1),
    ],
    "DeepLab": [
        layer(512, 33, 256, 3, dilation=6), layer(512, 33, 256, 3, dilation=12), layer(320, 33, 256, 3, dilation=18),
        layer(256, 65, 128, 3, dilation=24), depthwise(728, 33, 3, dilation=2), layer(256, 129, 21, 1),
    ],
    "3D U-Net": [
        layer(1, 64, 32, 3, 3), layer(32, 32, 64, 3, 3), layer(128, 16, 128, 3, 3), layer(256, 8, 256, 3, 3),
        layer(32, 48, 64, 3, 3, stride=2), layer(64, 32, 128, 2, 3, stride=2), layer(32, 64, 3, 1, 3),
    ],
    "wav2vec 2.0 and Whisper": [
        layer(1, 80000, 512, 10, 1, stride=5, padded=False), layer(512, 3199, 512, 3, 1, stride=2, padded=False),
        layer(512, 999, 512, 2, 1, stride=2), layer(768, 249, 768, 128, 1, groups=16), layer(80, 3000, 384, 3, 1),
        layer(384, 3000, 384, 3, 1, stride=2),
    ],
    "Stable Diffusion's decoder": [
        layer(4, 64, 512, 3), layer(512, 64, 512, 3), layer(256, 128, 256, 3), layer(256, 256, 128, 1),
        layer(128, 256, 128, 3), layer(128, 512, 3, 3),
    ],
    "ResNet, ResNeXt and Inception": [
        layer(3, 224, 64, 7, stride=2), layer(256, 56, 512, 1, stride=2), layer(512, 7, 512, 3), layer(2048, 7, 512, 1),
        layer(256, 28, 256, 3, groups=32), layer(48, 35, 64, 5), Conv(1, 128, (17, 17), 192, (1, 7)),
        Conv(1, 160, (17, 17), 160, (7, 1)),
    ],
}
# fmt: on


def odd_layer(rng: Random) -> Conv:
    kernel = rng.choice([(1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1)])
    size = rng.choice(PRIMES), rng.choice(PRIMES)
    return Conv(1, rng.choice(ODD_CHANNELS), size, rng.choice(ODD_CHANNELS), kernel, stride=rng.choice((1, 1, 1, 2)))


def sized(rng: Random, p: Problem) -> Problem:
    """Gives it a batch and an interface, and shrinks it to the usual size; a few get batch 256 or 10 times the data."""
    kind = rng.choices(("usual", "many", "large"), (88, 7, 5))[0]
    p = replace(p, n=256 if kind == "many" else rng.choice(BATCHES), last=rng.random() < 0.65)
    room = 3 if kind == "many" else 1
    while p.flops > room * USUAL_FLOPS or p.bytes > room * USUAL_BYTES:
        smaller = {name: tuple((i + 1) // 2 for i in getattr(p, name)) for name in ("size", "out") if hasattr(p, name)}
        can_shrink = min(min(replace(p, **smaller).shapes[-1]), min(smaller["size"]) - 6) > 0
        if p.n == 1 and not can_shrink:
            break
        p = replace(p, **smaller) if can_shrink and (p.n == 1 or kind == "many") else replace(p, n=p.n // 2)
    if kind == "large":
        longer = {
            name: (10 * getattr(p, name)[0], *getattr(p, name)[1:]) for name in ("size", "out") if hasattr(p, name)
        }
        p = replace(p, **longer)
    return replace(p, plain=p.dtype != "u8" and p.step != "bwd_w" and rng.random() < 0.2)


def conv(rng: Random, step: str = "fwd", dtypes: tuple[str, ...] = ("f32",)) -> Problem:
    p = odd_layer(rng) if rng.random() < 0.2 else rng.choice(rng.choice(list(MODELS.values())))
    p = sized(rng, replace(p, step=step, dtype=rng.choice(dtypes)))
    can_block = step == "fwd" and p.last and len(p.size) == 2 and p.ic % 16 == p.oc % 16 == 0
    return replace(p, blocked=can_block and rng.random() < 0.15)


def filters(rng: Random) -> Problem:
    """Signals, pictures and volumes with a few channels, each filtered alone."""
    size, kernel = rng.choice(
        [
            ((rng.randrange(50_000, 1_000_000),), (rng.choice((15, 63, 255, 1023)),)),
            ((rng.randrange(300, 1100), rng.randrange(300, 1950)), (rng.choice((3, 5, 7, 11, 15, 31)),) * 2),
            ((rng.randrange(300, 1100), rng.randrange(300, 1950)), rng.choice([(1, 9), (9, 1), (1, 25), (25, 1)])),
            (tuple(rng.randrange(40, 130) for _ in range(3)), (rng.choice((3, 5, 7)),) * 3),
        ]
    )
    ic, oc = rng.choice([(1, 1), (1, 1), (3, 3), (1, 8)])
    dtype, last, plain = rng.choice(("f32", "f32", "f32", "f64")), rng.random() < 0.5, rng.random() < 0.5
    return Conv(1, ic, size, oc, kernel, groups=ic, dtype=dtype, last=last, plain=plain)


def matmul(rng: Random) -> Problem:
    shape = rng.choice(
        [
            (rng.choice((500, 4000, 20000)), *(rng.randrange(2, 25) for _ in range(3))),
            (rng.choice((12, 32, 96)), *rng.choice([(197, 197, 64), (197, 64, 197), (128, 128, 64), (1, 512, 64)])),
            (1, rng.choice((1, 2, 8, 32)), rng.choice((768, 1000, 3072)), rng.choice((768, 2048, 4096))),
            (1, *(rng.randrange(30, 1200) for _ in range(3))),
        ]
    )
    dtype = rng.choice(("f32", "f32", "f32", "f64", "bf16", "f16", "u8"))
    return Gemm(*shape, dtype=dtype, plain=dtype != "u8" and rng.random() < 0.3)


def brgemm(rng: Random) -> Problem:
    sides = [rng.choice((6, 13, 16, 23, 32, 37, 48, 64, 96, 128)) for _ in range(3)]
    dtype = rng.choice(("f32", "f32", "f32", "f64", "bf16", "u8"))
    return Gemm(rng.choice((1, 4, 9, 27, 64)), *sides, step="brgemm", dtype=dtype)


def brdgmm(rng: Random) -> Problem:
    shape = rng.choice((3, 9, 25, 49)), rng.choice((7, 28, 56, 113)), rng.choice((19, 32, 96, 255, 576)), 1
    return Gemm(*shape, step="brdgmm", dtype=rng.choice(("f32", "f32", "f64", "bf16")))


def feature_map(rng: Random, axes: tuple[int, ...] = (1, 2, 2, 2, 2, 3)) -> tuple[int, Shape]:
    sides = {1: (1000, 4001, 16000), 2: (*PRIMES[2:], 28, 56, 64, 112, 128), 3: (16, 23, 32, 48)}
    count = rng.choice(axes)
    size = [rng.choice(sides[count]) for _ in range(count)]
    return rng.choice((1, 3, 16, 21, 32, 64, 85, 96, 128, 256)), tuple(size if rng.random() < 0.4 else size[:1] * count)


def direction_and_type(rng: Random, *integers: str) -> dict[str, str]:
    step = rng.choice(("fwd", "fwd", "bwd"))
    return {"step": step, "dtype": rng.choice(("f32",) * 5 + ("bf16", "f16", "f64") + integers * (step == "fwd"))}


def resample(rng: Random) -> Problem:
    c, size = feature_map(rng)
    scale = rng.choice((2, 2, 2, 4, 0.5, 0.5, rng.uniform(0.3, 1), rng.uniform(1, 2.5)))
    mode = rng.choice(("nearest", "linear", "linear", "cubic" if len(size) == 2 else "linear"))
    antialias = len(size) == 2 and scale < 1 and mode != "nearest" and rng.random() < 0.5
    out = tuple(round(i * scale) for i in size)
    options = direction_and_type(rng, "u8", "u8", "s16")
    return sized(rng, Resample(1, c, size, out, mode=mode, antialias=antialias, **options))


def pool(rng: Random) -> Problem:
    window, stride, pad = rng.choice([(2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2), (7, 7, 0)])
    options = direction_and_type(rng, "u8") | {"pad": pad, "mode": rng.choice(("max", "avg"))}
    return sized(rng, Pool(1, *feature_map(rng), window, stride, **options))


def lrn(rng: Random) -> Problem:
    options = direction_and_type(rng) | {"window": rng.choice((3, 5, 5, 9)), "beta": rng.choice((0.75, 0.75, 0.5, 0.6))}
    return sized(rng, Lrn(1, rng.choice((21, 64, 96, 192, 256)), feature_map(rng, (2,))[1], **options))


def reorder(rng: Random) -> Problem:
    c, size = feature_map(rng)
    return replace(sized(rng, Reorder(1, max(c, 2), size, dtype=rng.choice(("f32", "f32", "bf16", "u8")))), plain=False)


MOSTLY_F32 = ("f32", "f32", "f32", "bf16")
# Each family's share of a sweep, and how it draws a problem.
FAMILIES: dict[str, tuple[int, Callable[[Random], Problem]]] = {
    "conv-f32": (110, conv),
    "conv-16bit": (25, partial(conv, dtypes=("bf16", "bf16", "f16"))),
    "conv-f64": (10, partial(conv, dtypes=("f64",))),
    "conv-int8": (35, partial(conv, dtypes=("u8",))),
    "conv-filter": (20, filters),
    "conv-bwd-data": (35, partial(conv, step="bwd_d", dtypes=MOSTLY_F32)),
    "conv-transpose": (10, partial(conv, step="transpose")),
    "conv-bwd-weights": (40, partial(conv, step="bwd_w", dtypes=MOSTLY_F32)),
    "matmul": (30, matmul),
    "brgemm": (15, brgemm),
    "brdgmm": (5, brdgmm),
    "resample": (35, resample),
    "pool": (25, pool),
    "reorder": (10, reorder),
    "lrn": (15, lrn),
}


def draw(seed: int, families: list[str], count: int | None = None) -> dict[str, list[Problem]]:
    """About `count` different problems in all; by default, each family's full share."""
    shares = sum(FAMILIES[name][0] for name in families)
    drawn = {}
    for name in families:
        (share, one), rng, problems = FAMILIES[name], Random(f"{seed} {name}"), {}
        wanted = max(round(share * (count or shares) / shares), 1)
        for _ in range(20 * wanted):  # a small family can run out
            if len(problems) < wanted:
                problems[one(rng)] = None
        drawn[name] = list(problems)
    return drawn
