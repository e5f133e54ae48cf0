"""The problems that the asv suite and the peer comparison time: their data, their cost, and dnnlx's call for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

import dnnlx

Call = Callable[[], Any]
Shape = tuple[int, ...]
DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in dict(f64="f8", f32="f4", bf16=ml_dtypes.bfloat16, f16="f2", u8="u1", s8="i1", s16="i2").items()
}


@cache
def noise(dtype: str) -> np.ndarray:
    """A prime number of random values, which tensors repeat: drawing each afresh would take longer than timing it."""
    rng, count = np.random.default_rng(0), 1_000_003
    if DTYPES[dtype].kind in "iu":
        info = np.iinfo(DTYPES[dtype])
        return rng.integers(info.min, info.max, count, DTYPES[dtype], endpoint=True)
    return rng.standard_normal(count).astype(DTYPES[dtype])


def aligned(data: np.ndarray) -> np.ndarray:
    """A copy on a cache-line boundary, as the native peers' buffers are."""
    raw = np.empty(data.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: data.nbytes].view(data.dtype).reshape(data.shape)
    copy[...] = data
    return copy


def tensor(shape: Shape, dtype: str, last: bool = False, seed: int = 0) -> np.ndarray:
    """Random data of shape (N, C, *spatial), stored channels-last if `last`."""
    data = aligned(np.resize(noise(dtype)[seed * 1000 :], math.prod(shape)))
    return np.moveaxis(data.reshape(shape[0], *shape[2:], shape[1]), -1, 1) if last else data.reshape(shape)


@dataclass(frozen=True, kw_only=True, repr=False)
class Problem:
    step: str = "fwd"
    dtype: str = "f32"
    last: bool = True  # channels-last in memory
    plain: bool = False  # the everyday call: no `Weights` and no `out`

    def __repr__(self) -> str:
        """The shortest expression that makes this problem."""
        given = [(f, getattr(self, f.name)) for f in sorted(fields(self), key=lambda f: f.kw_only)]
        words = [f"{f.name}={v!r}" if f.kw_only else repr(v) for f, v in given if v != f.default]
        return f"{type(self).__name__}({', '.join(words)})"

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Of the tensors that a call must read or write."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        """By the definition, whatever an algorithm saves; 0 where memory is the only limit."""
        return 0

    @property
    def bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * DTYPES[self.dtype].itemsize

    def arrays(self) -> list[np.ndarray]:
        return [tensor(shape, self.dtype, self.last, seed) for seed, shape in enumerate(self.shapes)]

    def call(self, library: Any = dnnlx) -> Call:
        """`library` is dnnlx or dnnlx.reference."""
        raise NotImplementedError

    def into(self, out: np.ndarray, function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
        return partial(function, *arguments, **options, out=None if self.plain else out)


problem = partial(dataclass, frozen=True, repr=False)


def option(default: Any) -> Any:
    return field(default=default, kw_only=True)


@problem
class Conv(Problem):
    """`step` is fwd, bwd_d, transpose or bwd_w. Type u8 is u8 by s8 to u8, with a scale for each channel."""

    n: int
    ic: int
    size: Shape
    oc: int
    kernel: Shape
    stride: int = option(1)
    groups: int = option(1)
    dilation: int = option(1)
    padded: bool = option(True)
    blocked: bool = option(False)  # dnnlx gets nChw16c, and peers their best

    @property
    def pad(self) -> Shape:
        return tuple(self.dilation * (k - 1) // 2 * self.padded for k in self.kernel)

    @property
    def slack(self) -> Shape:
        """How far the first window can move along each axis."""
        return tuple(
            i + 2 * p - self.dilation * (k - 1) - 1 for i, p, k in zip(self.size, self.pad, self.kernel, strict=True)
        )

    @property
    def output_padding(self) -> Shape:
        return tuple(room % self.stride for room in self.slack)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        out = (room // self.stride + 1 for room in self.slack)
        return (self.n, self.ic, *self.size), (self.oc, self.ic // self.groups, *self.kernel), (self.n, self.oc, *out)

    @property
    def flops(self) -> int:
        _, w, y = self.shapes
        return 2 * math.prod(y) * math.prod(w[1:])

    @property
    def scale(self) -> float:
        """Keeps most integer results within a byte."""
        return 200.0 * math.prod(self.shapes[1][1:]) ** 0.5

    def arrays(self) -> list[np.ndarray]:
        """x, w, y and the bias."""
        x, w, y = self.shapes
        return [
            tensor(x, self.dtype, self.last, 1),
            tensor(w, "s8" if self.dtype == "u8" else self.dtype, seed=2),
            tensor(y, self.dtype, self.last, 3),
            tensor((self.oc,), "f64" if self.dtype == "f64" else "f32", seed=4),
        ]

    def call(self, library: Any = dnnlx) -> Call:
        x, w, y, bias = self.arrays()
        options: dict[str, Any] = dict(stride=self.stride, padding=self.pad, dilation=self.dilation, groups=self.groups)
        if self.step == "bwd_w":
            return partial(library.conv_backward_weights, x, y, w.shape, **options)
        weights = w if self.plain else dnnlx.Weights(w)
        if self.step == "bwd_d":
            return self.into(x, library.conv_backward_data, y, weights, x.shape, **options)
        if self.step == "transpose":
            return self.into(x, library.conv_transpose, y, weights, output_padding=self.output_padding, **options)
        if self.dtype == "u8":
            options |= dict(quant=dnnlx.Quant(weight_scale=np.ones(self.oc, "f"), dst_scale=self.scale), dtype="u1")
        if self.blocked:
            x, y = (dnnlx.reorder(array, "nchw", "nChw16c") for array in (x, y))
            options["layout"] = "nChw16c"
        return self.into(y, library.conv, x, weights, bias, **options)


@problem
class Gemm(Problem):
    """`step` is matmul (keeps the batch), brgemm (sums over it) or brdgmm (k is 1). Type u8 is u8 by s8 to int32."""

    batch: int
    m: int
    n: int
    k: int
    step: str = option("matmul")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        batch = () if self.step == "matmul" and self.batch == 1 else (self.batch,)
        if self.step == "brdgmm":
            return (*batch, self.m, self.n), (*batch, self.n), (self.m, self.n)
        return (*batch, self.m, self.k), (*batch, self.k, self.n), (*batch * (self.step == "matmul"), self.m, self.n)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def arrays(self) -> list[np.ndarray]:
        a, b, c = self.shapes
        if self.dtype == "u8":
            return [tensor(a, "u8", seed=1), tensor(b, "s8", seed=2), aligned(np.zeros(c, np.int32))]
        return [tensor(shape, self.dtype, seed=seed) for seed, shape in enumerate(self.shapes)]

    def call(self, library: Any = dnnlx) -> Call:
        a, b, c = self.arrays()
        constant = (self.step == "brgemm" or self.shapes[1] == (self.k, self.n)) and not self.plain
        return self.into(c, getattr(library, self.step), a, dnnlx.Weights(b) if constant else b)


@problem
class Lrn(Problem):
    """`step` is fwd or bwd. The window is odd, since PyTorch, the judge, mirrors an even one."""

    n: int
    c: int
    size: Shape
    window: int = option(5)
    beta: float = option(0.75)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((self.n, self.c, *self.size),) * (2 if self.step == "fwd" else 3)

    def call(self, library: Any = dnnlx) -> Call:
        *inputs, out = self.arrays()
        function = library.lrn if self.step == "fwd" else library.lrn_backward
        return self.into(out, function, *inputs, self.window, alpha=1.0, beta=self.beta)


@problem
class Resample(Problem):
    """`step` is fwd or bwd."""

    n: int
    c: int
    size: Shape
    out: Shape
    mode: str = option("linear")
    antialias: bool = option(False)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (self.n, self.c, *self.size), (self.n, self.c, *self.out)

    def call(self, library: Any = dnnlx) -> Call:
        x, y = self.arrays()
        function, src, dst = (library.resample, x, y) if self.step == "fwd" else (library.resample_backward, y, x)
        return self.into(dst, function, src, dst.shape[2:], mode=self.mode, antialias=self.antialias)


@problem
class Pool(Problem):
    """`step` is fwd or bwd."""

    n: int
    c: int
    size: Shape
    window: int
    stride: int
    pad: int = option(0)
    mode: str = option("max")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """x and y, and then dx in a backward pass."""
        x = (self.n, self.c, *self.size)
        y = (self.n, self.c, *((i + 2 * self.pad - self.window) // self.stride + 1 for i in self.size))
        return (x, y) if self.step == "fwd" else (x, y, x)

    def call(self, library: Any = dnnlx) -> Call:
        *inputs, out = self.arrays()
        function = library.pool if self.step == "fwd" else library.pool_backward
        return self.into(out, function, *inputs, self.window, mode=self.mode, stride=self.stride, padding=self.pad)


@problem
class Reorder(Problem):
    """From channels-last if `last`, else from channels-first, to the other. With one channel it is a copy."""

    n: int
    c: int
    size: Shape

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((self.n, self.c, *self.size),) * 2

    def arrays(self) -> list[np.ndarray]:
        return [tensor(self.shapes[0], self.dtype, last) for last in (self.last, not self.last)]

    def call(self, library: Any = dnnlx) -> Call:
        x, y = self.arrays()
        axes = "dhw"[-len(self.size) :]
        if self.last:
            return self.into(y, library.reorder, np.moveaxis(x, 1, -1), f"n{axes}c", f"nc{axes}")
        return self.into(np.moveaxis(y, 1, -1), library.reorder, x, f"nc{axes}", f"n{axes}c")


def relative_error(result: np.ndarray, exact: np.ndarray) -> float:
    """The largest error over the largest exact value."""
    exact = np.asarray(exact, np.float64)
    return float(np.abs(np.asarray(result, np.float64) - exact).max() / np.abs(exact).max())
