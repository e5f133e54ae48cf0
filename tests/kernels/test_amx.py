"""The brgemm kernel at the sizes that reach AMX's tiles."""

import re
from pathlib import Path

import emulator
import numpy as np
import pytest
from helpers import assert_same, guarded, poisoned, small_integers, stored

from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F32, S8, S32
from dnnlx._core.kernels import BrgemmSpec, Dot, EpilogueSpec, Operand, Spread
from dnnlx._core.program import lower, read

from .products import Product, prefetch_runs

pytestmark = pytest.mark.skipif(not emulator.AVAILABLE, reason="the emulator needs Linux on x86-64")
both_dots = pytest.mark.parametrize("dot", [Dot.U8S8, Dot.BF16], ids=lambda dot: dot.name)


@pytest.fixture(autouse=True)
def used():
    with emulator.running("amx", emulate="amx" not in cpu.usable_isas()) as features:
        yield features


@pytest.fixture
def on_tiles(used):
    """Runs a product, which must use tiles."""

    def run(product, *args, **kwargs):
        used.clear()
        result = product.run(*args, **kwargs)
        assert "AMX_TILE" in used
        return result

    return run


@both_dots
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_row_tail(on_tiles, dot, side):
    for m in [*range(1, 36), 47, 48, 49, 64, 65]:
        product = Product(dot, m, 32, 32, side=side).pack_b()
        assert_same(on_tiles(product, {"m": 0}, m=m), product.sums)
        if m >= 4:
            assert_same(on_tiles(product), product.sums)


@both_dots
@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
def test_column_tails_in_panels_of_any_width(on_tiles, dot, vectors):
    for n in [1, 15, 16, 17, 31, 32, 33, 48, 50, 64, 81, 113]:
        product = Product(dot, 37, n, 16, vectors=vectors).pack_b()
        assert_same(on_tiles(product), product.sums)


@both_dots
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_depth(on_tiles, dot, side):
    for k in [*range(1, 36), 47, 64, 80, 83, 150]:
        product = Product(dot, 35, 20, k, batch=2, side=side).pack_b()
        assert_same(on_tiles(product, {"k": 0}, k=k), product.sums)
        if k >= 4:
            assert_same(on_tiles(product), product.sums)


@both_dots
def test_short_tiles_with_a_tail_of_k(on_tiles, dot):
    product = Product(dot, 5, 48, 19, side="start")
    assert_same(on_tiles(product, {"m": 0, "k": 0}, m=5, k=19), product.sums)


@both_dots
def test_nothing_to_do(on_tiles, dot):
    product = Product(dot, 35, 32, 16)
    zeros = np.zeros_like(product.sums)
    assert_same(on_tiles(product, a=0, b=0, batch=0), zeros)
    assert_same(on_tiles(product, {"k": 0}, a=0, b=0, k=0), zeros)
    assert_same(on_tiles(product, {"m": 0}, a=0, b=0, m=0), poisoned(zeros.shape, zeros.dtype))


@both_dots
def test_offset_batch_with_reversed_rows_and_prefetches(on_tiles, dot):
    product, order = Product(dot, 40, 37, 17, batch=4).pack_b(), np.array([3, 0, 3])
    offsets = guarded(np.outer(order, [product.a.strides[0], product.b.strides[0]]))
    changes = {"offsets": True, "a_row_stride": -product.a.strides[1], "prefetch_bytes": 16, "prefetch_dst": True}
    result = on_tiles(product, changes, a=product.a[0, -1], offsets=offsets, batch=3)
    assert_same(result, product.terms[order].sum(0).astype(dot.sum_dtype)[::-1])


@both_dots
@pytest.mark.parametrize("repeats", [1, 12], ids=["unrolled", "looped"])
@pytest.mark.parametrize("dst", [F32, BF16, S32, S8], ids=str)
def test_each_sum_meets_the_epilogue_once(on_tiles, dot, dst, repeats):
    m, n, sums, rng = 71, 45, dot.sum_dtype, np.random.default_rng(0)
    product, partial = Product(dot, m, n, 80, batch=3).pack_b(), poisoned((m, n), sums)
    operands = [guarded(small_integers(rng, shape, t)) for shape, t in [((n,), sums), ((m, 1), sums), ((m, n), dst)]]
    x, by_column, by_row = (read(number, sums == S32) for number in range(3))
    program = lower([sum([by_column, by_row] * repeats, x) * 2**-9 + read(3)], x)
    forms = (Operand(sums, Spread.PER_COLUMN), Operand(sums, Spread.PER_ROW), Operand(dst, Spread.FULL))
    expected = (product.sums + repeats * (operands[0] + operands[1])).astype(F32) * 2**-9 + operands[2].astype(F32)
    changes = {"epilogue": EpilogueSpec(program, forms, sums, dst, n), "partial_stride": partial.strides[0]}
    for i, links in enumerate([{"suspend": partial}, {"resume": partial, "suspend": partial}, {"resume": partial}]):
        on_tiles(product, changes, operands[2], operands=operands, a=product.a[i], b=product.b[i], batch=1, **links)
    assert_same(operands[2], stored(expected, dst))


@both_dots
def test_a_stack(on_tiles, dot):
    product = Product(dot, 35, 20, 19, batch=3).pack_b()
    strides = {"a_stack_stride": product.a.strides[0], "b_stack_stride": product.b.strides[0], "dst_stack_stride": 700}
    hints = {"fold": 4, "batch_unroll": 2}
    result = on_tiles(product, strides | hints, poisoned((3, 35, 20), dot.sum_dtype), batch=1, stack=3)
    assert_same(result, product.terms.astype(dot.sum_dtype))


def test_prefetching_uses_up_its_runs_and_stops(on_tiles):
    product, runs = Product(Dot.BF16, 40, 32, 64, batch=2).pack_b(), prefetch_runs(np.zeros((3, 100), F32))
    assert_same(on_tiles(product, {"run_lines": 2}, runs=runs), product.sums)
    assert (runs[:, 0] == runs[:, 1]).all()


def test_the_generator_knows_every_field_of_the_spec():
    """A new field must be served in amx.cpp, refused there, or listed here as only for vectors."""
    folder = Path(__file__).parents[2] / "dnnlx/_jit/x86"
    read_there = re.findall(r"\bs\.(\w+)", (folder / "amx.cpp").read_text() + (folder / "stack.hpp").read_text())
    assert set(BrgemmSpec._fields) - set(read_there) == {
        "prefetch_dst",
        "batch_unroll",
        "fold",
        "present",
        "last_bytes",
        "a_band",
        "a_band_stride",
        "crossed",
        "woven",
        "a_type",
        "b_type",
        "lags",
    }


def test_a_tail_of_k_keeps_infinities_in_their_rows_and_columns(on_tiles):
    product = Product(Dot.BF16, 20, 32, 19)
    product.a[...], product.b[...] = 1, 1
    product.a[0, 7, 15], product.b[0, 14, 9] = np.inf, np.inf
    expected = np.full((20, 32), 38, F32)
    expected[7], expected[:, 9] = np.inf, np.inf
    assert_same(on_tiles(product, {"k": 0}, k=19), expected)


def test_integer_sums_wrap(on_tiles):
    product = Product(Dot.U8S8, 16, 16, 1024)
    product.a[...], product.b[...] = 255, -128
    result = on_tiles(product, {"a_batch_stride": 0, "b_batch_stride": 0}, batch=17)
    assert_same(result, np.full((16, 16), 17 * 4096 * 255 * -128 + 2**32, S32))


@both_dots
@pytest.mark.parametrize(
    "shape", [(2, 64, 64), (64, 64, 2), (4, 16, 16), (64, 19, 64), (64, 64, 64, 1, 2, "end", True)], ids=str
)
def test_vectors_serve_what_tiles_cannot(used, dot, shape):
    product = Product(dot, *shape)
    assert_same(product.run(), product.sums)
    assert "AMX_TILE" not in used


def test_tiles_are_configured_once_for_many_calls():
    from emulator.machine import shared_machine

    with emulator.running("amx", emulate=True):
        product, tiles = Product(Dot.U8S8, 70, 48, 19), shared_machine().tiles
        tiles.configure(bytes(64))
        before = tiles.configurations
        for m in (17, 16, 49, 70):
            result = product.run({"m": 0, "k": 0}, m=m, k=19)
    assert tiles.configurations == before + 1
    assert_same(result, product.sums)
