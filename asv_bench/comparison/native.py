"""oneDNN and LIBXSMM, through native.cpp."""

import ctypes
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.problems import Call, Conv, Gemm, Lrn, Pool, Problem, Reorder, Resample

FOLDER = Path.home() / ".cache/dnnlx-peers"
CXX_RUNTIME = FOLDER / "onednn/lib/libstdc++.so.6"  # oneDNN needs a newer one than NumPy would load


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(FOLDER / "native.so"))


def converted(value: Any) -> Any:
    if isinstance(value, tuple):
        return (ctypes.c_int64 * (len(value) + 1))(len(value), *value)
    return {str: str.encode, float: ctypes.c_double}.get(type(value), ctypes.c_int64)(value)


def job(maker: str, *arguments: Any) -> Iterator[Call]:
    make = getattr(library(), maker)
    make.restype = ctypes.c_void_p
    if made := ctypes.c_void_p(make(*map(converted, arguments))):
        yield partial(library().run, made)
        library().destroy(made)


def onednn(p: Problem) -> Iterator[Call]:
    """On channels-last problems it may also use its own blocked layouts, the conversion not counted."""
    if p.dtype in ("f64", "s16"):
        return
    own_layouts = ("any",) if isinstance(p, Conv) else ("by8", "by16")
    layouts = ("last", *own_layouts) if p.last else ("first",)
    match p:
        case Conv():
            maker, shape = "conv", (*p.shapes, p.pad, p.stride, p.dilation, p.groups)
        case Lrn():
            maker, shape = "lrn", (p.shapes[0], p.window, p.beta)
        case Resample(mode="linear" | "nearest", antialias=False):
            maker, shape = "resample", (*p.shapes, p.mode == "linear")
        case Pool():
            maker, shape = "pool", (*p.shapes[:2], p.window, p.stride, p.pad, p.mode == "max")
        case Reorder():
            return (yield from job("transpose", p.dtype, *("last", "first")[:: 1 if p.last else -1], p.shapes[0]))
        case Gemm(step="matmul"):
            return (yield from job("gemm", p.dtype, p.batch, p.m, p.n, p.k, p.batch == 1))
        case Gemm(step="brgemm"):
            return (yield from job("gemm", p.dtype, 1, p.m, p.n, p.k * p.batch, True))
        case _:
            return
    for layout in layouts:
        yield from job(maker, p.step, p.dtype, layout, *shape)


def libxsmm(p: Problem) -> Iterator[Call]:
    """Its kernel runs on one thread."""
    if isinstance(p, Gemm) and (p.step, p.dtype) == ("brgemm", "f32"):
        yield from job("brgemm", p.batch, p.m, p.n, p.k)
