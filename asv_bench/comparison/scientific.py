"""NumPy, SciPy and OpenCV, on the problems that their users would give them."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from benchmarks.problems import Call, Conv, Gemm, Problem, Reorder, Resample

from dnnlx import get_num_threads


def widened(p: Problem) -> list[np.ndarray]:
    return [np.ascontiguousarray(array, "f8" if p.dtype == "f64" else "f4") for array in p.arrays()]


def filtered_planes(p: Problem) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The source, kernel and result of each output plane, if the problem is a bank of filters on a few planes."""
    is_bank = isinstance(p, Conv) and p.ic == p.groups and p.n * p.oc <= 32 and p.padded
    if not is_bank or (p.step, p.stride, p.dilation) != ("fwd", 1, 1) or p.dtype == "u8":
        return []
    x, w, y, _ = widened(p)
    return [(x[i, c * p.ic // p.oc], w[c, 0], y[i, c]) for i in range(p.n) for c in range(p.oc)]


def numpy(p: Problem) -> Iterator[Call]:
    if isinstance(p, Reorder):
        yield partial(np.copyto, *p.arrays()[::-1])
    elif isinstance(p, Gemm) and p.dtype != "u8":
        a, b, c = widened(p)
        if p.step == "brgemm":
            a, b = np.concatenate(a, axis=1), np.concatenate(b)
        product = partial(np.einsum, "imn,in->mn") if p.step == "brdgmm" else np.matmul
        yield partial(product, a, b, out=None if p.plain else c)
    elif (planes := filtered_planes(p)) and len(p.size) == 1:
        yield lambda: [np.correlate(x, w, "same") for x, w, _ in planes]


def scipy(p: Problem) -> Iterator[Call]:
    from scipy import fft, signal

    if planes := filtered_planes(p):
        with fft.set_workers(get_num_threads()):
            yield lambda: [signal.oaconvolve(x, w, "same") for x, w, _ in planes]
            yield lambda: [signal.fftconvolve(x, w, "same") for x, w, _ in planes]


def opencv(p: Problem) -> Iterator[Call]:
    import cv2

    cv2.setNumThreads(get_num_threads())
    if (planes := filtered_planes(p)) and len(p.size) == 2:
        yield lambda: [cv2.filter2D(x, -1, w, y, borderType=cv2.BORDER_CONSTANT) for x, w, y in planes]
    match p:
        case Resample(step="fwd", size=(_, _), antialias=False, dtype="f64" | "f32" | "u8" | "s16"):
            x, y = (np.moveaxis(a, 1, -1) if p.last else a.reshape(-1, *a.shape[2:]) for a in p.arrays())
            how = {"nearest": cv2.INTER_NEAREST_EXACT, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}[p.mode]
            if p.c <= 128:
                yield lambda: [
                    cv2.resize(*pair, interpolation=how) for pair in zip(x, [p.out[::-1]] * len(x), y, strict=True)
                ]
