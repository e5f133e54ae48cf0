import itertools

import numpy as np
import pytest
from helpers import assert_same, guarded, poisoned, small_integers, stored

from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F16, F32, F64, NATIVE, S8, S32
from dnnlx._core.kernels import Dot, EpilogueSpec, Operand, RowRange, Spread, plain_store
from dnnlx._core.products import tile_rows
from dnnlx._core.program import lower, maximum, read

from .calls import lanes
from .products import Product, has_instruction, prefetch_runs

pytestmark = pytest.mark.usefixtures("any_isa")
every_dot = pytest.mark.parametrize("dot", Dot, ids=lambda dot: dot.name)


@every_dot
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_column_tail(dot, side):
    for n in range(1, 2 * lanes(dot.sum_dtype) + 2):
        product = Product(dot, 3, n, 2, side=side)
        assert_same(product.run(), product.sums)


@every_dot
@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
def test_every_row_tail(dot, vectors):
    most = tile_rows(cpu.machine(), dot, vectors)
    for m in range(1, 2 * most + 3):
        product = Product(dot, m, vectors * lanes(dot.sum_dtype) - 1, 1, vectors=vectors)
        assert_same(product.run(), product.sums)
        assert_same(product.run({"m": 0}, m=m), product.sums)


@every_dot
@pytest.mark.parametrize("vectors", [2, 3, 4])
def test_rows_share_a_mostly_empty_vector(dot, vectors):
    most, width = tile_rows(cpu.machine(), dot, vectors), lanes(dot.sum_dtype)
    for m, last in [(most, width // 2), (most + 1, 1), (2 * most - 1, width // 2 - 1), (most, width // 3)]:
        product = Product(dot, m, (vectors - 1) * width + last, 5, batch=2, vectors=vectors)
        assert_same(product.run(), product.sums)


@pytest.mark.parametrize("b_type", [F16, BF16], ids=str)
@pytest.mark.parametrize(("m", "vectors"), [(1, 7), (3, 2)])
def test_a_narrow_b_is_widened_at_every_tail(b_type, m, vectors):
    for n in range((vectors - 1) * lanes(F32), (vectors + 1) * lanes(F32) + 2):
        product = Product(Dot.F32, m, n, 5, batch=2, vectors=vectors)
        halved = {name: getattr(product.spec, name) // 2 for name in ("b_batch_stride", "b_k_stride", "b_tile_stride")}
        assert_same(product.run({"b_type": b_type, **halved}, b=guarded(product.b.astype(b_type))), product.sums)


@pytest.mark.parametrize(("m", "vectors"), [(1, 4), (5, 2)])
def test_a_padded_b_of_bytes_is_widened(m, vectors):
    for n in (1, vectors * lanes(F32), vectors * lanes(F32) + 3):
        product = Product(Dot.S16, m, n, 5, batch=2, vectors=vectors, b_type=S8).pack_b()
        assert_same(product.run({"b_type": S8}), product.sums)


@every_dot
def test_every_depth(dot):
    for k in [*range(1, 14), 37]:
        product = Product(dot, 2, 19, k, batch=2, column_major=k % 2)
        assert_same(product.run(), product.sums)
        assert_same(product.run({"k": 0}, k=k), product.sums)


@every_dot
def test_nothing_to_do(dot):
    product = Product(dot, 5, 19, 3)
    zeros = np.zeros_like(product.sums)
    assert_same(product.run(a=0, b=0, batch=0), zeros)
    assert_same(product.run({"k": 0}, a=0, b=0, k=0), zeros)
    assert_same(product.run({"m": 0}, a=0, b=0, m=0), poisoned(zeros.shape, zeros.dtype))


@pytest.mark.parametrize(("k", "batch"), [(1, 1), (3, 2), (16, 1), (21, 3), (5, 0)])
def test_a_lagging_epilogue_finishes_every_row(k, batch):
    vectors = cpu.machine().registers // 8
    sums, n = read(0, True), (vectors + 1) * lanes(S32)
    program, operands = lower([sums + read(1, True) - read(2, True)], sums), [Spread.PER_COLUMN, Spread.FULL]
    epilogue = EpilogueSpec(program, tuple(Operand(S32, spread) for spread in operands), S32, S32, n)
    for m in (1, 3, 4, 11):
        product = Product(Dot.S16, m, n, k, batch or 1, vectors)
        offsets = guarded(np.outer(np.arange(batch or 1), [product.a.strides[0], product.b.strides[0]]))
        across, full = guarded(np.arange(n, dtype=S32)), guarded(np.arange(m * n, dtype=S32).reshape(m, n) * 3)
        changes = {"lags": True, "tile_rows": vectors - 1, "offsets": True, "epilogue": epilogue, "m": m % 2 * m}
        result = product.run(changes, operands=[across, full], offsets=offsets, batch=batch, m=m)
        assert_same(result, product.sums * bool(batch) + across - full)


@every_dot
def test_offset_batch(dot):
    product, order = Product(dot, 9, 37, 5, batch=4), np.array([3, 0, 3])
    offsets = guarded(np.outer(order - 1, [product.a.strides[0], product.b.strides[0]]))
    result = product.run({"offsets": True}, a=product.a[1], b=product.b[1], offsets=offsets, batch=3)
    assert_same(result, product.terms[order].sum(0).astype(dot.sum_dtype))


@every_dot
def test_packed_padded_b_with_prefetches(dot):
    product = Product(dot, 7, 5 * lanes(dot.sum_dtype) - 3, 9).pack_b()
    assert_same(product.run({"prefetch_bytes": 40, "prefetch_dst": True}, prefetch=product.b), product.sums)


@every_dot
@pytest.mark.parametrize("m, k", [(7, 3), (37, 16)])
def test_partial_sums(dot, m, k):
    product = Product(dot, m, 35, k, batch=3)
    partial, untouched = poisoned((m, 35), dot.sum_dtype), poisoned((m, 35), dot.sum_dtype)
    for i, links in enumerate([{"suspend": partial}, {"resume": partial, "suspend": partial}, {"resume": partial}]):
        result = product.run({"partial_stride": partial.strides[0]}, a=product.a[i], b=product.b[i], batch=1, **links)
        assert_same(result, product.sums if i == 2 else untouched)


@every_dot
@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
def test_full_tiles_leave_registers_for_any_epilogue(dot, vectors):
    m, n = tile_rows(cpu.machine(), dot, vectors), vectors * lanes(dot.sum_dtype) - 1
    product, sums = Product(dot, m, n, 2, vectors=vectors), dot.sum_dtype
    real = F64 if sums == F64 else F32
    rng = np.random.default_rng(0)
    operands = [guarded(small_integers(rng, shape, sums)) for shape in [(n,), (m, 1), (m, n)]]
    x = read(0, sums == S32)
    by_column, by_row, full = (read(number, sums == S32) for number in (1, 2, 3))
    program = lower([maximum(-40, x + by_column - by_row + full) * 0.5], x)
    forms = tuple(Operand(sums, spread) for spread in (Spread.PER_COLUMN, Spread.PER_ROW, Spread.FULL))
    expected = np.maximum(-40, product.sums + operands[0] - operands[1] + operands[2]).astype(real) * 0.5
    for dst in [t for t in NATIVE if t != F64 or sums == F64]:
        changes = {"epilogue": EpilogueSpec(program, forms, sums, dst, n), "partial_stride": n * sums.itemsize}
        assert_same(product.run(changes, operands=operands), stored(expected, dst))


@pytest.mark.parametrize("vectors", [1, 2, 3])
@pytest.mark.parametrize("m", range(1, 6))
def test_narrow_results_of_several_rows_are_packed_together(vectors, m):
    n = vectors * lanes(F32)
    for dot in (Dot.F32, Dot.S16):
        product = Product(dot, m, n, 2, vectors=vectors)
        for dst, gap in itertools.product([t for t in NATIVE if t.itemsize < 4], [0, 3]):
            rows = poisoned((m, n + gap), dst)
            product.run({"epilogue": plain_store(dot.sum_dtype, dst, n + gap)}, rows)
            assert_same(rows[:, :n], stored(product.sums, dst))
            assert_same(rows[:, n:], poisoned((m, gap), dst))


@every_dot
def test_writes_only_its_own_block(dot):
    product, expected = Product(dot, 5, 19, 2), poisoned((8, 30), dot.sum_dtype)
    expected[2:7, 4:23] = product.sums
    changes = {"epilogue": plain_store(dot.sum_dtype, dot.sum_dtype, 30)}
    assert_same(product.run(changes, poisoned((8, 30), dot.sum_dtype), offset=2 * 30 + 4), expected)


@every_dot
def test_streaming_stores(dot):
    product = Product(dot, 5, 32, 2)
    assert_same(product.run({"epilogue": product.spec.epilogue._replace(stream=True)}), product.sums)


@every_dot
def test_folded_columns(dot):
    width = lanes(dot.sum_dtype)
    widest = {fold: width if fold == 2 else width // fold for fold in (2, 4, 8, 16) if fold <= width}
    for fold, last in sorted({(f, n) for f, most in widest.items() for n in (1, most // 2, most - 1, most) if n}):
        for m, n, k in [(15, last, 2 * fold + 1), (2, width + last, fold), (1, 2 * width + last, fold - 1)]:
            product = Product(dot, m, n, k, batch=2)
            assert_same(product.run({"fold": fold}), product.sums)
            assert_same(product.run({"fold": fold, "k": 0}, k=k), product.sums)


@pytest.mark.parametrize("a_type", [F16, BF16], ids=str)
def test_a_narrow_a_is_widened_for_one_column(a_type):
    fold = lanes(F32)
    for m, k in [(1, 1), (3, fold - 1), (15, fold), (40, 3 * fold + 2)]:
        product = Product(Dot.F32, m, 1, k, batch=2)
        halved = {name: getattr(product.spec, name) // 2 for name in ("a_batch_stride", "a_row_stride", "a_k_stride")}
        changes, a = {"a_type": a_type, "fold": fold, **halved}, guarded(product.a.astype(a_type))
        assert_same(product.run(changes, a=a), product.sums)
        assert_same(product.run(changes | {"k": 0}, a=a, k=k), product.sums)
        a[0, 0, -1], product.b[0, -1] = np.inf, 1
        assert product.run(changes, a=a)[0] == np.inf


@every_dot
def test_adjacent_rows_share_a_half_empty_vector(dot):
    for m, n in [(1, 3), (2, 1), (13, lanes(dot.sum_dtype) // 2), (57, 3), (6, lanes(dot.sum_dtype) + 1)]:
        product = Product(dot, m, n, 9, batch=3, column_major=True)
        assert_same(product.run(), product.sums)
        assert_same(product.run({"m": 0}, m=m), product.sums)


@pytest.mark.parametrize("k", [1, 3, 7, 8, 13])
def test_overlapping_rows_share_their_loads(k):
    for m, n in [(1, 3), (2, 4), (7, lanes(F32) // 2), (29, 3), (56, lanes(F32) // 2)]:
        product, signal = Product(Dot.F32, m, n, k), guarded(np.arange(m + k - 1, dtype=F32) % 11)
        expected = np.lib.stride_tricks.sliding_window_view(signal, k) @ product.b[0, ..., 0]
        for rows in (m, 0):
            assert_same(product.run({"a_row_stride": 4, "m": rows}, a=signal, m=m), expected)


@every_dot
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("repeats", [1, 15])
def test_one_epilogue_finishes_two_rows_of_half_a_vector(dot, folded, repeats):
    n, sums, rng = lanes(dot.sum_dtype) // 2, dot.sum_dtype, np.random.default_rng(0)
    x = value = read(0, sums == S32)
    for _ in range(repeats):
        value = value + read(1, sums == S32) - read(2, sums == S32)
    forms = (Operand(sums, Spread.PER_COLUMN), Operand(sums, Spread.FULL))
    changes = {"fold": 1 + folded, "epilogue": EpilogueSpec(lower([value], x), forms, sums, sums, n)}
    for m in (1, 2, 5, 37):
        product = Product(dot, m, n, 5, column_major=not folded)
        across, full = (guarded(small_integers(rng, shape, sums)) for shape in [(n,), (m, n)])
        assert_same(product.run(changes, operands=[across, full]), product.sums + repeats * (across - full))


@pytest.mark.parametrize("folded", [False, True])
def test_paired_rows_leave_registers_for_a_long_epilogue(folded):
    n, x = lanes(F32) // 2, read(0)
    terms = [x * i for i in range(1, 10)]
    changes = {"fold": 1 + folded, "epilogue": EpilogueSpec(lower([sum(terms[::-1])], x), (), F32, F32, n)}
    for m in range(1, 32):
        product = Product(Dot.F32, m, n, 2, column_major=not folded)
        assert_same(product.run(changes), product.sums * 45)


@pytest.mark.parametrize(("n", "fold"), [(1, 4), (2, 2), (4, 2)])
def test_a_folded_infinity_stays_infinite(n, fold):
    product = Product(Dot.F32, 1, n, 5)
    product.a[...], product.b[...], product.a[0, 0, -1] = 1, 1, np.inf
    assert np.isposinf(product.run({"fold": fold})).all()


@pytest.mark.parametrize("batch", [0, 2, 3, 7])
def test_an_unrolled_batch(batch):
    product = Product(Dot.F32, 3, 5, 2, batch=7)
    assert_same(product.run({"batch_unroll": 3}, batch=batch), product.terms[:batch].sum(0).astype(F32))


@every_dot
@pytest.mark.parametrize("n", [1, 20, 32])
@pytest.mark.parametrize("column_major", [False, True])
def test_rows_in_bands(dot, n, column_major):
    product = Product(dot, 5, n, 6, column_major=column_major)
    rows = min(product.spec.tile_rows, 4)
    bands = {"m": rows, "a_band": 2, "a_band_stride": 3 * product.spec.a_row_stride}
    assert_same(product.run(bands, poisoned((rows, n), dot.sum_dtype)), product.sums[[0, 1, 3, 4][:rows]])


def test_prefetching_uses_up_its_runs_and_stops():
    product, runs = Product(Dot.F32, 9, 20, 64), prefetch_runs(np.zeros((3, 100), F32))
    assert_same(product.run({"run_lines": 3}, runs=runs), product.sums)
    assert (runs[:, 0] == runs[:, 1]).all() == (cpu.machine().isa != "portable")


@every_dot
def test_a_stack(dot):
    product = Product(dot, 3, 5, 2, batch=4)
    strides = {"a_stack_stride": product.a.strides[0], "b_stack_stride": product.b.strides[0], "dst_stack_stride": 15}
    result = product.run(strides, poisoned((4, 3, 5), dot.sum_dtype), batch=1, stack=4)
    assert_same(result, product.terms.astype(dot.sum_dtype))


@every_dot
@pytest.mark.parametrize("m", [1, 2, 7, 40])
@pytest.mark.parametrize("fold", [1, 2])
def test_terms_may_lack_rows(dot, m, fold):
    product = Product(dot, m, lanes(dot.sum_dtype) + 3, 9, batch=6)
    present = (RowRange(2, m + 5), RowRange(-1, m), RowRange(0, m - 3))
    rows, offsets = np.arange(m)[:, None], np.outer(range(6), [product.a.strides[0], product.b.strides[0]])
    terms = [term * ((rows >= p.first) & (rows < p.end)) for term, p in zip(product.terms, present * 2, strict=True)]
    changes = {"offsets": True, "present": present, "fold": fold}
    assert_same(product.run(changes, offsets=offsets), sum(terms).astype(dot.sum_dtype))


@pytest.mark.parametrize(("dot", "elements"), [(Dot.BF16, 1), (Dot.S16, 1), *((Dot.U8S8, n) for n in (1, 2, 3))])
@pytest.mark.parametrize(("k", "fold"), [(1, 1), (9, 1), (1, 2), (9, 2), (12, 4)])
def test_the_last_group_may_be_partial(dot, elements, k, fold):
    product = Product(dot, 5, lanes(dot.sum_dtype) + 3, k)
    product.b[:, -1, :, elements:] = 0
    expected = np.einsum("imkg,ikng->mn", product.a.astype(np.int64), product.b.astype(np.int64))
    a = guarded(product.a.reshape(5, -1)[:, : (k - 1) * dot.group + elements].copy())
    changes = {"a_row_stride": a.strides[0], "last_bytes": elements * a.itemsize, "fold": fold}
    generated = has_instruction(dot) and cpu.machine().has("avx512")
    assert_same(product.run(changes, a=a, generated=generated), expected.astype(dot.sum_dtype))


def test_an_infinity_in_a_folded_partial_group_stays_infinite():
    product = Product(Dot.BF16, 1, 3, 5)
    product.a[...], product.b[...], product.b[:, -1, :, 1], product.a[0, 0, -1] = 1, 1, 0, np.inf
    generated = has_instruction(Dot.BF16)
    assert np.isposinf(product.run({"fold": 4, "last_bytes": 2}, generated=generated)).all()


@every_dot
@pytest.mark.parametrize("vectors", [1, 2])
def test_a_blocked_result(dot, vectors):
    block = vectors * lanes(dot.sum_dtype)
    product = Product(dot, 3, 3 * block, 2)
    store = plain_store(dot.sum_dtype, dot.sum_dtype, block)._replace(block=block, block_stride=3 * block)
    result = product.run({"epilogue": store}, poisoned((3, 3, block), dot.sum_dtype))
    assert_same(result, product.sums.reshape(3, 3, block).swapaxes(0, 1))
