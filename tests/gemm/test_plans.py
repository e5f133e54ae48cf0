"""Plans, and the paths that only large problems take, reached by pretending that the caches are tiny."""

import itertools

import numpy as np
import pytest

import dnnlx
from dnnlx import TensorDesc
from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F32, F64, S8
from dnnlx._gemm import blocking, plan

from . import test_brgemm, test_matmul
from .cases import TYPES, pick


def test_tiny_caches_change_no_result(isa, monkeypatch):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l2_bytes=8192))
    monkeypatch.setattr(blocking, "THREAD_CYCLES", 1)
    monkeypatch.setattr(blocking, "MERGE_CYCLES", 0)
    for name, value in {"PACK_AHEAD_ROWS": 30, "LAST_CACHE_SHARE": 1, "STACK_CYCLES": 300}.items():
        monkeypatch.setattr(plan, name, value)
    rng = np.random.default_rng(len(isa))
    for _ in range(60):
        test_matmul.check(*test_matmul.random_call(rng, pick(rng, TYPES), 90))
        name = pick(rng, ["brgemm", "brgemm", "brdgmm"])
        test_brgemm.check(rng, name, *test_brgemm.random_call(rng, pick(rng, TYPES), 90, name == "brdgmm"))


@pytest.mark.parametrize("dtype", [F32, F64, BF16, S8], ids=str)
def test_every_width_has_a_plan(dtype):
    for isa, n, m in itertools.product(["avx2", "amx"], range(1, 70), [7, 150]):
        problem = dnnlx.MatmulDesc(TensorDesc((m, 160), dtype), TensorDesc((160, n), dtype)).problem
        blocks = plan.Plan(cpu.Machine(isa, 32 << 10, 1 << 20), problem, False).blocks
        assert 0 < blocks.rows <= m and 0 < blocks.columns <= n and blocks.cycles > 0


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=str)
@pytest.mark.parametrize(
    "shape", [(2**20, 2**14, 2**14), (2**30, 3, 3), (3, 3, 2**30), (1, 2**20, 2**12), (40, 40, 2**24), (300, 2**24, 64)]
)
def test_scratch_and_code_do_not_grow_with_the_problem(dtype, shape):
    m, n, k = shape
    for primitive in (
        dnnlx.Matmul(dnnlx.MatmulDesc(TensorDesc((m, k), dtype), TensorDesc((k, n), dtype))),
        dnnlx.Brgemm(dnnlx.BrgemmDesc(TensorDesc((999, m, k), dtype), TensorDesc((999, k, n), dtype))),
    ):
        assert primitive.scratch_bytes < 4 * cpu.machine().l2_bytes + (1 << 20)
        assert sum(kernel.code_bytes for kernel in primitive.kernels) < 400_000


def test_offsets_beyond_32_bits(isa):
    memory = np.zeros(2**32 + 2**31 + 8, S8)  # its pages are touched only here and there
    a = np.lib.stride_tricks.as_strided(memory, (2, 3, 8), (2**32, 2**30, 1))
    a[...] = np.arange(6).reshape(2, 3, 1)
    assert dnnlx.matmul(a, np.ones((8, 1), S8)).ravel().tolist() == [0, 8, 16, 24, 32, 40]
    assert dnnlx.brgemm(a, np.ones((2, 8, 1), S8)).ravel().tolist() == [24, 40, 56]
