import pickle

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned, small_integers

import dnnlx
from dnnlx import Quant, Weights, post, reference
from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, S32, U8

from .cases import TYPES, extent, is_bytes, laid_out, pick, type_id, values, zero_points

STACKS = [((), ()), ((), ()), ((3,), (3,)), ((4,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((2, 3), (2, 1))]


def random_call(rng, types, most):
    m, n, k = extent(rng, most), extent(rng, 2 * most), extent(rng, most)
    a_stack, b_stack = pick(rng, STACKS)
    a_shape, b_shape = (*a_stack, m, k), (*b_stack, k, n)
    if rng.random() < 0.15:
        a_shape, m = (k,), 1
    if rng.random() < 0.15:
        b_shape, n = (k,), 1
    a, b = (laid_out(rng, values(rng, shape, t, types)) for shape, t in zip((a_shape, b_shape), types, strict=True))
    options = {"quant": zero_points(rng, m, n, k)} if rng.random() < (0.7 if is_bytes(types) else 0.2) else {}
    desc = dnnlx.MatmulDesc(a, b)
    shape = desc.dst_shape
    if shape and rng.random() < 0.4:
        operand = [extent if rng.random() < 0.6 else 1 for extent in shape]
        options["post_ops"] = [post.add(small_integers(rng, operand, S32)), post.relu()]
        options["bias"] = small_integers(rng, shape[-1:] if a.ndim + b.ndim > 2 else 1, S32)
        options["dtype"] = desc.dst_dtype
    if shape and rng.random() < 0.6:
        options["out"] = laid_out(rng, poisoned(shape, desc.dst_dtype))
    return a, Weights(b) if rng.random() < 0.3 else b, options


def check(a, b, options):
    expected = reference.matmul(a, b, **options | {"out": None})
    result = np.asarray(dnnlx.matmul(a, b, **options))
    assert_same(result.astype(result.dtype.newbyteorder("=")), np.asarray(expected))


@pytest.mark.parametrize("types", TYPES, ids=type_id)
def test_random_problems_are_exact(isa, types):
    rng = np.random.default_rng([TYPES.index(types), len(isa)])
    for _ in range(25):
        check(*random_call(rng, types, 45))


@pytest.mark.parametrize("types", TYPES[:6], ids=type_id)
def test_small_problems_at_every_instruction_set(any_isa, types):
    rng = np.random.default_rng(TYPES.index(types))
    for _ in range(4):
        check(*random_call(rng, types, 12))


@pytest.mark.parametrize("types", [TYPES[0], TYPES[1], TYPES[2], TYPES[5]], ids=type_id)
@pytest.mark.parametrize(
    "shape", [(530, 70, 20), (40, 300, 300), (3, 1100, 130), (5, 7, 9001), (70, 1, 2500), (1, 1, 5003)]
)
def test_blocks_pieces_and_slices(isa, types, shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b = values(rng, (m, k), types[0], types), values(rng, (k, n), types[1], types)
    quant = Quant(src_zero_point=rng.integers(-9, 9, (m, 1))) if is_bytes(types) else None
    exact = (a.astype(F64) - (quant.src_zero_point if quant else 0)) @ b.astype(F64)
    for left, right in [(a, b), (a, Weights(b)), (np.asfortranarray(a), np.asfortranarray(b))]:
        result = dnnlx.matmul(left, right, quant=quant)
        assert_same(result, exact.astype(result.dtype))


@pytest.mark.parametrize("types", TYPES[:9], ids=type_id)
def test_random_stacks_of_tiny_matrices(any_isa, types):
    rng = np.random.default_rng(TYPES.index(types))
    plain = dnnlx.Matmul(dnnlx.MatmulDesc(*(np.ones((3, 2, 2), dtype) for dtype in types)))
    assert plain.impl.startswith("tiny_gemm") == (any_isa != "portable")
    for _ in range(12):
        m, n, k = (int(pick(rng, [1, 2, 2, 3, 4, 7, 16])) for _ in "mnk")
        a, b = values(rng, (2, 3, m, k), types[0], types), values(rng, (3, k, n), types[1], types)
        a, b = laid_out(rng, a), laid_out(rng, b)
        operand = small_integers(rng, pick(rng, [(), (n,), (m, 1), (3, m, n)]), F32)
        desc = dnnlx.MatmulDesc(a, b, post_ops=[post.add(operand)])
        check(a, b, {"post_ops": desc.post_ops, "out": poisoned(desc.dst_shape, desc.dst_dtype)})


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 9, 17])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_long_stacks_of_tiny_matrices(isa, size, dtype):
    rng = np.random.default_rng(size)
    a, b = (small_integers(rng, (1003, size, size), dtype) for _ in "ab")
    assert_same(dnnlx.matmul(a, b, out=poisoned(a.shape, dtype)), a @ b)
    assert_same(dnnlx.matmul(a[0], b), a[0] @ b)
    assert_same(dnnlx.matmul(a, b[:, :, :1], post_ops=[post.add(a[:, :, :1])]), a @ b[:, :, :1] + a[:, :, :1])


@pytest.mark.parametrize(
    "shapes",
    [
        ((3,), (3,)),
        ((2, 3), (3,)),
        ((3,), (4, 3, 2)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 5)),
        ((0, 2, 3), (3, 4)),
        ((2, 3), (3, 0)),
        ((0,), (0,)),
        ((5, 1, 2, 3), (4, 3, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [F32, S8], ids=str)
def test_shapes_are_numpys(shapes, dtype):
    a, b = (small_integers(np.random.default_rng(0), shape, dtype) for shape in shapes)
    expected = a @ b if dtype == F32 else a.astype(S32) @ b
    for result in (dnnlx.matmul(a, b), dnnlx.matmul(a, Weights(b)), reference.matmul(a, b)):
        assert type(result) is type(expected)
        assert_same(result, expected)


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        (F16, F16, {}, F16),
        (BF16, BF16, {}, BF16),
        (BF16, F16, {}, F32),
        (F32, S32, {}, F64),
        (U8, F16, {}, F32),
        (U8, S8, {"quant": Quant(src_zero_point=1)}, S32),
        (U8, S8, {"quant": Quant(src_scale=2)}, F32),
        (U8, S8, {"post_ops": [post.relu()]}, F32),
        (F32, F32, {"bias": np.ones(2)}, F32),
    ],
)
def test_result_types(a, b, options, expected):
    assert dnnlx.matmul(np.ones((2, 2), a), np.ones((2, 2), b), **options).dtype == expected


def test_integer_sums_are_exact(any_isa):
    assert dnnlx.matmul(np.array([255, 255], U8), np.array([127, 127], S8)) == 64770
    assert dnnlx.matmul(np.ones(1, S8), np.ones(1, S8)) == 1
    assert dnnlx.matmul(np.full(1041, 127, S8), np.full(1041, 127, S8)) == 16790289


def test_integer_results_round_to_even_and_saturate_last(any_isa):
    ties, one = np.array([[1, 3, 5, -1, -3, -5]], S8).T, np.ones((1, 1), S8)
    assert dnnlx.matmul(ties, one, quant=Quant(dst_scale=2), dtype=S8).ravel().tolist() == [0, 2, 2, 0, -2, -2]
    assert dnnlx.matmul(127 * one, 127 * one, quant=Quant(dst_scale=1e-6), dtype=S8).item() == 127
    assert dnnlx.matmul(100 * one, 2 * one, post_ops=[post.sum()], out=-100 * one).item() == 100


def test_integer_sums_wrap(isa):
    k = 70000
    assert dnnlx.matmul(np.full(k, 255, U8), np.full(k, -128, S8)) == -255 * 128 * k + 2**32


def test_scales_in_all_their_broadcasts(isa):
    rng = np.random.default_rng(0)
    a, b = full_range(rng, (2, 19, 33), U8), full_range(rng, (33, 21), S8)
    quant = Quant(rng.random((19, 1)), rng.integers(0, 255, (19, 1)), rng.random(21), None, 200 + rng.random(21), 100)
    with dnnlx.verify():
        result = dnnlx.matmul(a, b, rng.random(21), quant=quant, dtype=U8)
    assert len(np.unique(result)) > 50


def test_packed_weights_follow_a_new_zero_point(isa):
    a, b = np.ones((2, 3), U8), Weights(np.ones((3, 4), S8))
    for zero_point in (3, -2, 3):
        assert (dnnlx.matmul(a, b, quant=Quant(weight_zero_point=zero_point)) == 3 * (1 - zero_point)).all()


@pytest.mark.parametrize("shape", [(2, 2, 3_000_000), (1, 1, 3_000_000), (64, 64, 20_000)])
def test_long_sums_are_accurate(shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b = rng.random((m, k), F32), rng.random((k, n), F32)
    np.testing.assert_allclose(dnnlx.matmul(a, b), a.astype(F64) @ b.astype(F64), rtol=5e-6)


def test_sixteen_bit_floats_are_rounded_once(any_isa):
    assert dnnlx.matmul(np.ones((1, 1600), BF16), np.ones((1600, 1), BF16)).item() == 1600
    assert dnnlx.matmul(np.ones((1, 4096), F16), np.ones((4096, 1), F16)).item() == 4096


def test_fpmath_allows_bfloat16_and_strict_does_not(any_isa):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((20, 34), F32), rng.standard_normal((34, 19), F32)
    with dnnlx.verify():
        strict, relaxed = dnnlx.matmul(a, b), dnnlx.matmul(a, b, fpmath="bf16")
    assert np.array_equal(strict, relaxed) == (any_isa not in ("avx512_bf16", "avx512_fp16", "amx"))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 24, 24), (1, 37, 19), (1, 1, 300)])
def test_nan_spoils_only_its_row_or_column(isa, dtype, shape):
    copies, n, k = shape
    a, b = np.ones((copies, 23, k), dtype), np.ones((copies, k, n), dtype)
    a[0, 5, -1], b[0, 0, -1] = np.nan, np.inf
    assert_same(dnnlx.matmul(a, b), np.einsum("smk,skn->smn", a.astype(F32), b.astype(F32)).astype(dtype))


def test_an_out_that_overlaps_an_input():
    a, b = (small_integers(np.random.default_rng(seed), (90, 90), F32) for seed in (0, 1))
    for overwritten in (0, 1):
        operands = [a.copy(), b.copy()]
        assert_same(dnnlx.matmul(*operands, out=operands[overwritten]), a @ b)


def test_an_out_with_a_leading_dimension_is_written_in_place():
    whole = np.full((8, 40), 7, F32)
    primitive = dnnlx.Matmul(dnnlx.MatmulDesc(np.ones((8, 3), F32), np.ones((3, 20), F32), out=whole[:, 10:30]))
    primitive(np.ones((8, 3), F32), np.ones((3, 20), F32), out=whole[:, 10:30])
    assert primitive.dst.strides == (40, 1)
    assert whole.tolist() == [[7] * 10 + [3] * 20 + [7] * 10] * 8


def test_a_primitive_pickles_and_takes_weights_or_other_strides():
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (3, 5, 70), F32), small_integers(rng, (70, 90), F32)
    desc = dnnlx.MatmulDesc(a, dnnlx.TensorDesc(b.shape, F32), post_ops=[post.relu()])
    primitive = pickle.loads(pickle.dumps(dnnlx.Matmul(desc)))
    assert (primitive.desc, hash(primitive.desc), desc.dst_shape) == (desc, hash(desc), (3, 5, 90))
    for right in (b, Weights(b), np.asfortranarray(b)):
        assert_same(primitive(a, right), np.maximum(a @ b, 0))


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((2, 3), (4, 2), {}, "b must have 3 rows"),
        ((), (2, 2), {}, "at least one axis"),
        ((2, 2, 3), (3, 3, 2), {}, "must broadcast"),
        ((2, 3), (3, 2), {"bias": np.ones(3)}, r"bias must have shape \(2,\)"),
        ((2, 3), (3, 2), {"fpmath": "tf32"}, "fpmath must be one of"),
        ((2, 3), (3, 2), {"quant": Quant(src_zero_point=[1, 2])}, r"src_zero_point .* \(2, 1\) or \(1, 3\)"),
        ((2, 3), (3, 2), {"quant": Quant(weight_zero_point=[1, 2, 3])}, r"weight_zero_point .* \(3, 1\)"),
        ((2, 3), (3, 2), {"quant": Quant(src_zero_point=40000)}, "src_zero_point must be from"),
    ],
)
def test_bad_arguments_are_refused_and_leave_out_untouched(a, b, options, message):
    out = np.full((2, 2), 7, S32)
    with pytest.raises(ValueError, match=message):
        dnnlx.matmul(np.ones(a, U8), np.ones(b, S8), out=out, **options)
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_few_rows_meet_a_wide_matrix(isa, dtype, rows):
    rng = np.random.default_rng(rows)
    a, b = small_integers(rng, (2, rows, 70), dtype), guarded(small_integers(rng, (2, 70, 301), dtype))
    for given in (b, b[1], dnnlx.Weights(b)):
        assert_same(dnnlx.matmul(a, given), (a.astype(F64) @ np.asarray(given).astype(F64)).astype(dtype))


@pytest.mark.parametrize("keep", [np.asarray, np.asfortranarray, dnnlx.Weights])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1001, 1203), (7, 3000, 400), (3, 17, 70_001)])
def test_few_rows_meet_many_bytes(isa, m, n, k, keep):
    rng = np.random.default_rng(m)
    a, b = full_range(rng, (m, k), "u1"), guarded(full_range(rng, (k, n), "i1"))
    assert_same(dnnlx.matmul(a, keep(b)), (a.astype("f8") @ b).astype("i4"))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(("m", "k"), [(1, 70), (37, 131), (300, 2048), (5, 40_003)])
def test_a_narrow_matrix_meets_a_vector(isa, dtype, m, k):
    rng = np.random.default_rng(m)
    a, v = guarded(small_integers(rng, (2, m, k), dtype)), guarded(small_integers(rng, (k, 1), dtype))
    for given in (a, a[1], a[:, ::-1], a[:, ::2]):
        expected = (given.astype(F64) @ v.astype(F64)).astype(F32)
        assert_same(dnnlx.matmul(given, v, dtype=F32), expected)
        assert_same(dnnlx.matmul(given, dnnlx.Weights(v), dtype=F32), expected)
        assert_same(dnnlx.matmul(v.T, given.swapaxes(-1, -2), dtype=F32), expected.swapaxes(-1, -2))
