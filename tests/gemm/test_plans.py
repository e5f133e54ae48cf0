"""Plans, and the paths that only large problems take, reached by pretending that the caches are tiny."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, guarded, small_integers

import dnnlx
from dnnlx import TensorDesc
from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F32, F64, S8, U8
from dnnlx._gemm import blocking, driver, plan

from . import test_brgemm, test_matmul
from .cases import TYPES, pick

LARGE_SHAPES = [(1, 2048, 1024, 1024), (1, 3, 3, 2**27), (1, 1, 2**14, 2**15), (1, 2**22, 8, 64), (9999, 64, 64, 64)]
LARGE_SHAPES += [(10**6, 6, 16, 48), (9999, 23, 300, 64), (1, 100, 100, 10**6)]


def test_tiny_caches_change_no_result(isa, monkeypatch):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l2_bytes=8192))
    monkeypatch.setattr(blocking, "THREAD_CYCLES", 1)
    monkeypatch.setattr(blocking, "MERGE_CYCLES", 0)
    monkeypatch.setattr(blocking, "SLICE_CYCLES", 0)
    for name, value in {"PACK_AHEAD_ROWS": 30, "LAST_CACHE_SHARE": 1, "STACK_CYCLES": 300}.items():
        monkeypatch.setattr(plan, name, value)
    rng = np.random.default_rng(len(isa))
    for _ in range(60):
        test_matmul.check(*test_matmul.random_call(rng, pick(rng, TYPES), 90))
        name = pick(rng, ["brgemm", "brgemm", "brdgmm"])
        test_brgemm.check(rng, name, *test_brgemm.random_call(rng, pick(rng, TYPES), 90, name == "brdgmm"))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(37, 3, 1024), (21, 1024, 2), (30, 1024, 17), (520, 128, 70)])
def test_rows_that_crowd_the_cache_change_no_result(isa, dtype, m, n, k):
    rng = np.random.default_rng(m)
    a, b = (guarded(small_integers(rng, shape, dtype)) for shape in ((m, k), (k, n)))
    for weights in (b, dnnlx.Weights(b)):
        assert_same(dnnlx.matmul(a, weights), a @ b)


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


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=str)
@pytest.mark.parametrize("shape", [(700, 5, 20, 9), (3, 30, 70, 5000), (40, 150, 200, 130)])
def test_rounds_change_no_bit(isa, dtype, shape):
    rng, (batch, m, n, k) = np.random.default_rng(0), shape
    a, b = ((30 * rng.standard_normal(s, F32)).astype(dtype) for s in ((batch, m, k), (batch, k, n)))
    expected, longest = dnnlx.brgemm(a, b), driver.set_longest_task(1)
    try:
        assert_same(dnnlx.brgemm(a, b), expected)
    finally:
        driver.set_longest_task(longest)


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=str)
@pytest.mark.parametrize("shape", LARGE_SHAPES)
def test_large_problems_have_work_for_64_threads(dtype, shape):
    batch, m, n, k = shape
    problem = dnnlx.BrgemmDesc(TensorDesc((batch, m, k), dtype), TensorDesc((batch, k, n), dtype)).problem
    for isa in ("avx2", "avx512_bf16", "amx"):
        blocks = plan.Plan(cpu.Machine(isa, 32 << 10, 1 << 20), problem, False).blocks
        assert -(-m // blocks.rows) * -(-n // blocks.columns) * blocks.slices >= min(blocks.cycles / 4e5, 56), (
            isa,
            blocks,
        )


@pytest.mark.parametrize("order", "CF")
def test_an_odd_depth_meets_nothing_that_an_earlier_call_left(isa, order):
    for k, value in ((40, np.nan), (39, 1)):
        a, b = np.full((20, k), value, BF16, order), np.ones((k, 20), BF16)
        assert_same(dnnlx.matmul(a, b), np.full((20, 20), k * value, BF16))


def test_offsets_beyond_32_bits(isa):
    memory = np.zeros(2**32 + 2**31 + 8, S8)  # its pages are touched only here and there
    a = np.lib.stride_tricks.as_strided(memory, (2, 3, 8), (2**32, 2**30, 1))
    a[...] = np.arange(6).reshape(2, 3, 1)
    assert dnnlx.matmul(a, np.ones((8, 1), S8)).ravel().tolist() == [0, 8, 16, 24, 32, 40]
    assert dnnlx.brgemm(a, np.ones((2, 8, 1), S8)).ravel().tolist() == [24, 40, 56]


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (U8, S8)], ids=str)
@pytest.mark.parametrize("shape", [(3, 9, 48, 1), (3, 9, 48, 6), (2, 20, 64, 13), (1, 7, 32, 23), (1, 7, 32, 4999)])
def test_a_partial_group_of_k_is_all_that_is_read(isa, dtypes, shape):
    rng, (batch, m, n, k) = np.random.default_rng(0), shape
    a, b = small_integers(rng, (batch, m, k), dtypes[0]), small_integers(rng, (batch, k, n), dtypes[1])
    if a.dtype == BF16:
        a[:, 1::2] = np.nan  # each follows a row that must stay finite
    assert_same(dnnlx.brgemm(guarded(a), guarded(b)), dnnlx.reference.brgemm(a, b))
