import mmap
import sys

import pytest
from helpers import run_python

from . import REUSING_MEMORY

SCRIPT = """
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, dnnlx
from dnnlx import post

dnnlx.set_num_threads(3)
rng = np.random.default_rng(0)
x, w = rng.random((1, 16, 12, 12), np.float32), rng.random((16, 16, 3, 3), np.float32)
a, u8, s8 = x.reshape(48, 48), (x * 255).astype(np.uint8), dnnlx.Weights((w * 100).astype(np.int8))

def refused():
    try:
        dnnlx.conv(x, w, stride=0)
    except ValueError:
        return np.zeros(1)

calls = [
    lambda: dnnlx.conv(x, w, padding=1, post_ops=[post.relu()]),
    lambda: dnnlx.conv(u8, s8, quant=dnnlx.Quant(0.5, 3, dst_scale=900), dtype=np.uint8),
    lambda: dnnlx.conv(x[..., ::-2], w[:, :1], groups=16),
    lambda: dnnlx.conv_backward_data(x, w, x.shape, padding=1),
    lambda: dnnlx.conv_backward_weights(x, x, w.shape, padding=1)[0],
    lambda: dnnlx.matmul(a, dnnlx.Weights(a)),
    lambda: dnnlx.brgemm([a, a], [a.T, a.T], a[0]),
    lambda: dnnlx.pool(x, 2, post_ops=[post.add(1.0)]),
    lambda: dnnlx.lrn(x),
    lambda: dnnlx.resample(x, scale=2),
    lambda: dnnlx.reorder(x, "nchw", "nChw8c", dtype=np.float16),
    refused,
]
expected = [call().tobytes() for call in calls]
column, heights = np.ones((1, 1, 9000, 2), np.float32), itertools.count(2)

def mix(seed):
    for turn, choice in enumerate(np.random.default_rng(seed).integers(len(calls), size=2500)):
        assert calls[choice]().tobytes() == expected[choice]
        if turn % 33 == 0:  # a new problem: some 3000 in all, which is more than the cache holds
            assert dnnlx.pool(column[:, :, : next(heights)], 2).all()

with ThreadPoolExecutor(4) as callers:
    for round in range(10):
        list(callers.map(mix, range(4 * round, 4 * round + 4)))
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        print(resident, len(Path("/proc/self/maps").read_text().splitlines()), dnnlx.cache_info().bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_level_over_100_000_mixed_calls_from_four_threads():
    """The cache is full before the half-way mark, and from there 4 MiB would be a leak of 84 bytes a call."""
    printed = run_python(SCRIPT, timeout=900, **REUSING_MEMORY)
    pages, mappings, cached = zip(*(map(int, line.split()) for line in printed.splitlines()), strict=True)
    assert max(cached) <= 32 << 20
    assert (pages[-1] - pages[4]) * mmap.PAGESIZE < 4 << 20
    assert mappings[-1] - mappings[4] < 100
