"""The machine's limits, as the best that any contender does on a large matrix product and on a plain copy."""

import numpy as np
from benchmarks.problems import Gemm, Problem, Reorder

PRODUCTS = {dtype: Gemm(1, 1536, 1024, 512, dtype=dtype) for dtype in ("f64", "f32", "bf16", "u8")}
COPIES = [Reorder(1, 1, (4**power,), last=False) for power in range(7, 14)]  # 128 KiB to 512 MiB read and written
PROBES: list[Problem] = [*PRODUCTS.values(), *COPIES]


def from_times(best: dict[Problem, float]) -> dict:
    """`best` has the least time of each probe."""
    flops = {dtype: p.flops / best[p] for dtype, p in PRODUCTS.items()}
    return {"flops": flops, "bandwidth": [(p.bytes, p.bytes / best[p]) for p in COPIES]}


def floor(limits: dict, dtype: str, flops: int, moved: int) -> tuple[float, str]:
    """The seconds that a direct algorithm needs at least, and the limit that sets them."""
    sizes, rates = zip(*limits["bandwidth"], strict=True)
    memory = moved / np.interp(np.log(moved), np.log(sizes), rates)
    single = limits["flops"]["f32"]
    peak = limits["flops"]["f64"] if dtype == "f64" else max(limits["flops"].get(dtype, 0), single)
    return max((flops / peak, "arithmetic"), (float(memory), "memory"))
