"""brgemm and brdgmm."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, guarded, poisoned, small_integers

import dnnlx
from dnnlx import Brgemm, BrgemmDesc, BrgemmHints, Quant, TensorDesc, Weights, post, reference
from dnnlx._core.dtypes import BF16, F32, F64, S8, S32, U8

from .cases import TYPES, extent, is_bytes, laid_out, pick, type_id, values, zero_points


def batch_of(rng, array):
    if len(array) and rng.random() < 0.3:
        return [laid_out(rng, term) for term in array]
    return laid_out(rng, array)


def random_call(rng, types, most, diagonal):
    batch, m, n, k = pick(rng, [0, 1, 2, 3, 7]), extent(rng, most), extent(rng, 2 * most), extent(rng, most)
    shapes = ((batch, m, n), (batch, n)) if diagonal else ((batch, m, k), (batch, k, n))
    a, b = (values(rng, shape, dtype, types) for shape, dtype in zip(shapes, types, strict=True))
    dtype = (dnnlx.BrdgmmDesc if diagonal else BrgemmDesc)(a, b).dst_dtype
    options = {"out": poisoned((m, n), dtype), "dtype": dtype}
    options["out"][...] = small_integers(rng, (m, n), dtype)
    if rng.random() < (0.7 if is_bytes(types) else 0.2):
        options["quant"] = zero_points(rng, m, n, k, diagonal)
    if rng.random() < 0.4:
        options["c"] = laid_out(rng, small_integers(rng, (m, n), pick(rng, [dtype, S8, np.int64])))
    if rng.random() < 0.4:
        options["skip_rows"] = rng.integers(0, m + 1, (batch, 2)) // pick(rng, [1, 3])
    if rng.random() < 0.3:
        options |= {
            "bias": small_integers(rng, n, S32),
            "post_ops": [post.sum(), post.add(small_integers(rng, (m, 1), S32))],
        }
    if not diagonal and rng.random() < 0.4:
        options |= {"alpha": pick(rng, [1, -2]), "beta": pick(rng, [0, 1, 3])}
    if not diagonal and rng.random() < 0.3:
        options["row_mask"] = rng.random(m) < 0.7
    return batch_of(rng, a), Weights(b) if rng.random() < 0.3 else batch_of(rng, b), options


def check(rng, name, a, b, options):
    expected = getattr(reference, name)(a, b, **options | {"out": options["out"].copy()})
    out = laid_out(rng, options["out"])
    assert getattr(dnnlx, name)(a, b, **options | {"out": out}) is out
    assert_same(out.astype(expected.dtype), expected)


@pytest.mark.parametrize("name", ["brgemm", "brdgmm"])
@pytest.mark.parametrize("types", TYPES, ids=type_id)
def test_random_problems_are_exact(isa, types, name):
    rng = np.random.default_rng([TYPES.index(types), len(isa)])
    for _ in range(20):
        check(rng, name, *random_call(rng, types, 40, name == "brdgmm"))


@pytest.mark.parametrize("name", ["brgemm", "brdgmm"])
@pytest.mark.parametrize("types", TYPES[:6], ids=type_id)
def test_small_problems_at_every_instruction_set(any_isa, types, name):
    rng = np.random.default_rng(TYPES.index(types))
    for _ in range(3):
        check(rng, name, *random_call(rng, types, 10, name == "brdgmm"))


@pytest.fixture
def ab():
    rng = np.random.default_rng(0)
    return small_integers(rng, (5, 13, 9), F32), small_integers(rng, (5, 9, 21), F32)


def test_the_reference_is_the_formula(ab):
    a, b = ab
    c = np.arange(13 * 21, dtype=F32).reshape(13, 21)
    skips, present = [(0, 0), (2, 0), (0, 3), (13, 0), (7, 7)], a.copy()
    present[1, :2] = present[2, 10:] = present[3:] = 0
    expected = 0.5 * (present @ b).sum(0) - 2 * c
    assert_same(reference.brgemm(a, b, c=c, alpha=0.5, beta=-2, skip_rows=skips), expected)
    assert_same(reference.brdgmm(a, b[:, :, 0], skip_rows=skips), (present * b[:, None, :, 0]).sum(0))


@pytest.mark.parametrize("types", [TYPES[0], TYPES[2], TYPES[5]], ids=type_id)
@pytest.mark.parametrize("shape", [(300, 6, 16, 48), (3, 5, 9, 2500), (9, 40, 100, 130)])
def test_long_batches(isa, types, shape):
    rng, (batch, m, n, k) = np.random.default_rng(0), shape
    a, b = values(rng, (batch, m, k), types[0], types), values(rng, (batch, k, n), types[1], types)
    with dnnlx.verify():
        results = [dnnlx.brgemm(a, b), dnnlx.brgemm(list(a), Weights(b))]
        dnnlx.brgemm(a, b, skip_rows=rng.integers(0, 3, (batch, 2)), row_mask=np.arange(m) != 2, out=results[0].copy())
        dnnlx.brdgmm(a, b[:, :, 0], skip_rows=rng.integers(0, 3, (batch, 2)))
    for result in results:
        assert_same(result, (a.astype(F64) @ b.astype(F64)).sum(0).astype(result.dtype))


@pytest.mark.parametrize("shape", [(3, 65, 300), (130, 3, 4200)])
def test_diagonals_of_long_rows(isa, shape):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, shape, F32), small_integers(rng, shape[::2], F32)
    assert_same(dnnlx.brdgmm(a, b, out=poisoned(shape[1:], F32)), np.einsum("imn,in->mn", a, b))


@pytest.mark.parametrize("shape", [(128, 6, 16, 48), (16, 32, 32, 32), (4, 100, 200, 300)])
def test_bits_do_not_depend_on_the_thread_count(shape):
    rng, (batch, m, n, k) = np.random.default_rng(0), shape
    a, b = rng.standard_normal((batch, m, k), F32), rng.standard_normal((batch, k, n), F32)
    threads, results = dnnlx.get_num_threads(), []
    for count in (1, 2, 5):
        dnnlx.set_num_threads(count)
        dnnlx.cache_clear()
        results.append(dnnlx.brgemm(a, b).tobytes())
    dnnlx.set_num_threads(threads)
    assert len(set(results)) == 1


@pytest.mark.parametrize("types", [TYPES[0], TYPES[2], TYPES[5]], ids=type_id)
def test_blocked_operands_are_read_from_their_strides(isa, types):
    rng = np.random.default_rng(0)
    a = values(rng, (3, 2, 7, 10), types[0], types).transpose(1, 0, 2, 3)  # stored as (M / 7, batch, 7, K)
    b = values(rng, (2, 3, 10, 20), types[1], types).transpose(0, 2, 1, 3)  # stored as (batch, N / 20, K, 20)
    quant = Quant(src_zero_point=rng.integers(0, 3, (21, 1)), weight_zero_point=rng.integers(0, 3, 60))
    for options in ({}, {"quant": quant, "skip_rows": [(3, 8), (9, 0)]}):
        expected = reference.brgemm(a.reshape(2, 21, 10), b.reshape(2, 10, 60), np.arange(60), **options)
        for right in (b, Weights(b)):
            assert_same(dnnlx.brgemm(a, right, np.arange(60), **options), expected)


@pytest.mark.parametrize("dtype", [F32, BF16, S8], ids=str)
def test_skipped_rows_are_not_read(isa, dtype):
    present, b = np.ones((4, 6), dtype), np.ones((1, 6, 6), dtype)
    for side, skips in (("start", (3, 0)), ("end", (0, 3))):
        a = np.lib.stride_tricks.as_strided(guarded(present, side), (7, 6))
        if side == "start":
            a = np.lib.stride_tricks.as_strided(a[3::-1], (7, 6), (-a.strides[0], a.strides[1]))[::-1]
        rows = [0] * skips[0] + [1] * 4 + [0] * skips[1]
        assert dnnlx.brgemm(a[None], b, skip_rows=[skips]).astype(F32).tolist() == [[6 * r] * 6 for r in rows]
        assert dnnlx.brdgmm(a[None], b[:, 0], skip_rows=[skips]).astype(F32).tolist() == [[r] * 6 for r in rows]


def test_c_is_only_read_and_not_even_that_without_beta(ab):
    a, b = ab
    total, c = (a @ b).sum(0), np.ones((13, 21), F32)
    assert_same(dnnlx.brgemm(a, b, c=c, alpha=0.5, beta=2), total / 2 + 2)
    assert (c == 1).all()
    assert_same(dnnlx.brgemm(a, b, c=np.full_like(c, np.nan), beta=0), total)
    assert_same(dnnlx.brgemm(a, b, c=c, out=c), total + 1)
    expected = total + c[::-1]
    assert_same(dnnlx.brgemm(a, b, c=c[::-1], out=c), expected)


def test_integer_factors_are_exact_and_others_give_floats(isa):
    a, b, c = np.full((1, 1, 1041), 127, S8), np.full((1, 1041, 1), 127, S8), np.array([[2**24 + 1]], S32)
    assert_same(dnnlx.brgemm(a, b, c=c, alpha=3, beta=-1), np.array([[3 * 16790289 - 2**24 - 1]], S32))
    with dnnlx.verify():
        assert_same(dnnlx.brgemm(a[..., :1], b[:, :1], alpha=0.5), np.array([[8064.5]], F32))


def test_an_empty_batch_runs_only_the_epilogue(isa, ab):
    a, b = ab
    bias, c = np.arange(21, dtype=F32), np.ones((13, 21), F32)
    assert_same(dnnlx.brgemm(a[:0], b[:0], bias, c=c), bias + c)
    assert_same(dnnlx.brgemm([], [], bias, c=c), bias + c)
    assert_same(dnnlx.brdgmm([], [], bias, out=c.copy()), bias + 0 * c)
    assert_same(dnnlx.brgemm(a[:, :, :0], b[:, :0], bias), bias + 0 * c)


@pytest.mark.parametrize("types", [TYPES[0], TYPES[2], TYPES[5]], ids=type_id)
def test_the_batch_may_change_from_call_to_call(isa, types):
    rng = np.random.default_rng(0)
    a, b = values(rng, (200, 7, 10), types[0], types), values(rng, (200, 10, 70), types[1], types)
    primitive = Brgemm(BrgemmDesc(a[:3], b[:3]))
    for count in (0, 1, 200):
        expected = reference.brgemm(a[:count], b[:count])
        for right in (b[:count], list(b[:count]), Weights(b[:count]), np.asfortranarray(b[:count])):
            assert_same(primitive(a[:count], right), expected)
    assert_same(primitive(a[::-7], b[::7]), reference.brgemm(a[::-7], b[::7]))


def test_offsets_pick_blocks_of_larger_matrices(isa):
    rng = np.random.default_rng(0)
    a, b = guarded(small_integers(rng, (12, 20), F32)), guarded(small_integers(rng, (20, 30), F32))
    primitive = Brgemm(BrgemmDesc(a[None, :4, :5], b[None, :5, :10]))
    offsets = np.array([(8 * 20 + k, k * 30 + 20) for k in range(0, 20, 5)])
    with dnnlx.verify():
        assert_same(primitive(a, b, offsets=offsets), a[8:] @ b[:, 20:])
        assert_same(primitive(a, Weights(b), offsets=offsets), a[8:] @ b[:, 20:])
    for shift in ((1, 0), (0, 1), (-161, 0), (2**62, 0)):
        with pytest.raises(ValueError, match=r"offsets\[\d\] puts a term .* outside"):
            primitive(a, b, offsets=offsets + shift)


@pytest.mark.parametrize("types", [TYPES[0], TYPES[2], TYPES[4]], ids=type_id)
def test_partial_sums_continue_to_the_same_result(isa, types):
    rng = np.random.default_rng(0)
    a, b = values(rng, (6, 9, 40), types[0], types), values(rng, (6, 40, 20), types[1], types)
    bias, options = np.arange(20, dtype=F32), {"post_ops": [post.relu()], "quant": Quant(0.25, 2)}
    primitive = Brgemm(BrgemmDesc(a, b, bias, **options))
    with dnnlx.verify():
        partial = primitive(a[:2], b[:2], epilogue=False)
        assert partial.dtype == (S32 if is_bytes(types) else F32)
        primitive(a[2:5], b[2:5], c=partial, out=partial, epilogue=False)
        assert_same(primitive(a[5:], b[5:], bias, c=partial), primitive(a, b, bias))


@pytest.mark.parametrize(
    "hints",
    [
        BrgemmHints(tile_rows=3, tile_columns=1),
        BrgemmHints(tile_rows=99, tile_columns=999),
        BrgemmHints(block_rows=5, block_columns=20, loop_order="nm"),
        BrgemmHints(block_rows=999, loop_order="mn", prefetch=True),
        BrgemmHints(non_temporal=True, prefetch=False),
        BrgemmHints(unroll_batch=4),
    ],
)
def test_hints_change_no_bit(isa, hints):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((11, 23, 30), F32), rng.standard_normal((11, 30, 80), F32)
    plain, hinted = Brgemm(BrgemmDesc(a, b)), Brgemm(BrgemmDesc(a, b, hints=hints))
    for right in (b, Weights(b)):
        assert_same(hinted(a, right), plain(a, right))
    misaligned = TensorDesc((23 * 80 + 1,), F32).empty()[1:].reshape(23, 80)
    assert_same(hinted(a, b, out=misaligned), plain(a, b))


def test_descriptors_and_primitives_pickle(ab):
    a, b = ab
    out = np.zeros((13, 21), F32)
    options = {"c": out, "alpha": 2, "skip_rows": [(1, 0)] * 5, "row_mask": np.arange(13) < 9}
    desc = BrgemmDesc(a[:, ::-1], list(b), hints=BrgemmHints(tile_rows=2), **options)
    primitive = pickle.loads(pickle.dumps(Brgemm(desc)))
    assert (primitive.desc, hash(primitive.desc)) == (desc, hash(desc))
    assert_same(primitive(a, b, c=out, out=out.copy()), reference.brgemm(a, b, **options, out=out.copy()))
    diagonal = pickle.loads(pickle.dumps(dnnlx.Brdgmm(dnnlx.BrdgmmDesc(a, b[:, :, 0]))))
    assert_same(diagonal(a[:2], b[:2, :, 0]), reference.brdgmm(a[:2], b[:2, :, 0]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones((3, 4), U8)}, ValueError, r"a must have shape \(batch, M, K\)"),
        ({"b": np.ones((3, 4, 5), S8)}, ValueError, r"b \(batch, K, N\)"),
        ({"a": [np.ones((3, 4), U8), np.ones((3, 5), U8)]}, ValueError, r"a must have shape \(3, 4\)"),
        ({"a": [np.ones((3, 4), U8), np.ones((3, 4), S8)]}, TypeError, "a must have type uint8"),
        ({"c": np.ones((5, 3))}, ValueError, "c must have the result's shape"),
        ({"alpha": "1"}, TypeError, "alpha must be a real number"),
        ({"beta": np.nan}, ValueError, "beta must be finite"),
        ({"skip_rows": [(0, 0)]}, ValueError, "skip_rows must have 2 pairs"),
        ({"skip_rows": [(0, 0), (4, 0)]}, ValueError, "from 0 to M = 3"),
        ({"skip_rows": [(0, -1), (0, 0)]}, ValueError, "from 0 to M = 3"),
        ({"skip_rows": [(0, 0.5), (0, 0)]}, TypeError, "skip_rows must hold integers"),
        ({"row_mask": [1, 0, 1]}, TypeError, "row_mask must have type bool"),
        ({"row_mask": [True]}, ValueError, r"row_mask must have shape \(3,\)"),
        ({"row_mask": [True] * 3, "out": None}, ValueError, "out must be given"),
        ({"a": [], "b": [], "out": None}, ValueError, "an empty sequence"),
    ],
)
def test_bad_arguments_are_refused_and_leave_out_untouched(changes, error, message):
    out = np.full((3, 5), 7, S32)
    good = {"a": np.ones((2, 3, 4), U8), "b": np.ones((2, 4, 5), S8), "skip_rows": [(0, 0)] * 2, "row_mask": [True] * 3}
    dnnlx.brgemm(**good, out=out.copy())  # a cached primitive must check as well
    with pytest.raises(error, match=message):
        dnnlx.brgemm(**good | {"out": out} | changes)
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", ["f2", BF16, "i2", "u1", "i4", "f4"], ids=str)
@pytest.mark.parametrize("n", [64, 96, 192, 320])
def test_any_result_may_be_asked_to_bypass_the_cache(isa, dtype, n):
    a, b = np.ones((1, 8, 16), F32), np.ones((1, 16, n), F32)
    primitive = Brgemm(BrgemmDesc(a, b, dtype=dtype, hints=BrgemmHints(non_temporal=True)))
    assert_same(primitive(a, b), np.full((8, n), 16, dtype))
