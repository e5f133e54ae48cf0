"""`dnnlx demo`: a problem from each family on seeded random data, checked and then timed."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import dnnlx
from dnnlx import Quant, Weights, post
from dnnlx.reference import MismatchError

SECONDS_EACH = 0.05


class Job(NamedTuple):
    name: str
    call: Callable[[], Any]
    products: int = 0  # multiplications by the definition, whatever the algorithm saves
    read_bytes: int = 0  # given for the jobs that memory limits


def jobs() -> Iterator[Job]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    x, w, bias, pixels = normal(1, 56, 56, 64), normal(64, 64, 3, 3), normal(64), 56 * 56
    same: dict[str, Any] = {"padding": "same", "layout": "nhwc"}
    conv, products = partial(dnnlx.conv, post_ops=[post.relu()], **same), pixels * w.size
    yield Job("conv 3x3, 64 channels at 56x56", partial(conv, x, Weights(w), bias), products)
    halves = x.astype(ml_dtypes.bfloat16), Weights(w, ml_dtypes.bfloat16)
    yield Job("  in bfloat16", partial(conv, *halves, bias), products)
    integers = rng.integers(0, 256, x.shape, np.uint8), Weights(rng.integers(-128, 128, w.shape, np.int8))
    yield Job("  in int8", partial(conv, *integers, quant=Quant(dst_scale=4000), dtype=np.uint8), products)
    yield Job("  data gradient", partial(dnnlx.conv_backward_data, x, Weights(w), x.shape, **same), products)
    yield Job("  weight gradient", partial(dnnlx.conv_backward_weights, x, x, w.shape, **same), products)
    yield Job("conv 1x1, 64 to 256 channels", partial(conv, x, Weights(normal(256, 64, 1, 1))), pixels * 256 * 64)
    yield Job("conv 3x3, depthwise", partial(conv, x, Weights(normal(64, 1, 3, 3)), groups=64), x.size * 9)
    yield Job("brgemm, 32 of 64x64x64", partial(dnnlx.brgemm, normal(32, 64, 64), normal(32, 64, 64)), 32 * 64**3)
    yield Job("brdgmm, 9 of 56x256", partial(dnnlx.brdgmm, normal(9, 56, 256), normal(9, 256)), 9 * 56 * 256)
    yield Job("matmul 384x384x384", partial(dnnlx.matmul, normal(384, 384), Weights(normal(384, 384))), 384**3)
    for name, call in {
        "resample to 112x112, linear": partial(dnnlx.resample, x, (112, 112), layout="nhwc"),
        "pool 3x3, maximum": partial(dnnlx.pool, x, 3, stride=2, **same),
        "lrn over 5 channels": partial(dnnlx.lrn, x, layout="nhwc"),
        "reorder nhwc to nchw": partial(dnnlx.reorder, x, "nhwc", "nchw"),
    }.items():
        yield Job(name, call, read_bytes=x.nbytes)


def best_seconds(call: Callable[[], Any]) -> float:
    once = timeit.timeit(call, number=1)
    return min(timeit.repeat(call, number=1, repeat=max(3, int(SECONDS_EACH / once))))


def run() -> bool:
    """Prints a line for each job, and tells whether all were right."""
    print(f"dnnlx {dnnlx.__version__} on {dnnlx.isa()}, threads: {dnnlx.get_num_threads()}")
    wrong = 0
    for job in jobs():
        print(f"{job.name:<32}", end="", flush=True)
        try:
            with dnnlx.verify():
                result = job.call()
        except MismatchError as error:
            wrong += 1
            print(f"WRONG: {error}")
            continue
        seconds = best_seconds(job.call)
        work, unit = (2 * job.products, "GFLOP/s") if job.products else (job.read_bytes + result.nbytes, "GB/s")
        print(f"{seconds * 1e6:9.1f} us {work / seconds / 1e9:8.1f} {unit:<7}  ok")
    print(f"Results that differ from the reference: {wrong}" if wrong else "Every result agrees with the reference.")
    return not wrong
