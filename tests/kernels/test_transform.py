import numpy as np
import pytest
from helpers import assert_same, guarded, poisoned, small_integers, stored

from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, S16, S32, U8, U16
from dnnlx._core.kernels import TransformAxis, TransformSpec, plain_store
from dnnlx._core.program import lower, read

from .calls import call, lanes

pytestmark = pytest.mark.usefixtures("any_isa")
TYPES = [(F32, F32, F32), (F64, F64, F64), (BF16, F32, F16), (F16, F32, BF16), (U8, S32, S16), (S32, S32, S8)]
TYPES += [(S8, S32, F32), (S8, F32, S32)]
every_type = pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(str, types)))


def linear_axis(matrix, integer):
    """Each output is the one before plus a sum of inputs, so a store that overwrites its value shows."""
    inputs = [read(number, integer) for number in range(matrix.shape[1])]
    outputs = []
    for row in np.diff(matrix, axis=0, prepend=0).tolist():
        outputs.append(sum((x * weight for x, weight in zip(inputs, row, strict=True)), *outputs[-1:]))
    return TransformAxis(len(inputs), len(outputs), lower(outputs))


def problem(types, shapes, n, side="end"):
    src_type, sums, dst = types
    rng = np.random.default_rng(n)
    matrices = [rng.integers(-2, 3, shape) for shape in shapes]
    whole = matrices[0]
    for matrix in matrices[1:]:
        whole = np.kron(whole, matrix)
    src = guarded(small_integers(rng, (whole.shape[1], n), src_type), side)
    axes = tuple(linear_axis(matrix, sums == S32) for matrix in matrices)
    spec = TransformSpec(src_type, axes, n * src_type.itemsize, n, plain_store(sums, dst, 0), n % lanes(sums))
    return spec, src, stored(whole @ src.astype(np.int64), dst)


@every_type
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_tail(types, side):
    for n in range(1, lanes(types[1]) + 3):
        spec, src, expected = problem(types, [(2, 3)], n, side)
        assert_same(call(spec, poisoned(expected.shape, types[2], side), src=src, n=n), expected)


@every_type
@pytest.mark.parametrize("shapes", [[(6, 6), (6, 6)], [(4, 6), (6, 3)], [(2, 4), (1, 1), (4, 3)], [(8, 8)]], ids=str)
def test_several_axes(types, shapes):
    spec, src, expected = problem(types, shapes, 67)
    assert_same(call(spec, poisoned(expected.shape, types[2]), src=src, n=67), expected)


@every_type
def test_tables_of_points(types):
    spec, src, expected = problem(types, [(2, 3), (2, 2)], 19)
    reversed_src, src_offsets = guarded(src[::-1].copy()), guarded(np.arange(6)[::-1] * src.strides[0])
    dst, wanted = poisoned((5, 19), types[2]), poisoned((5, 19), types[2])
    wanted[[4, 1, 2]] = expected[[0, 2, 3]]
    tables = {"src_offsets": src_offsets, "dst_offsets": guarded(np.array([3 * 19, -1, 0, 19]))}
    call(spec._replace(src_point_stride=0, dst_point_stride=0), dst, offset=19, src=reversed_src, n=19, **tables)
    assert_same(dst, wanted)


@pytest.mark.parametrize(("element", "pair"), [(U8, U16), (S16, S32)], ids=str)
@pytest.mark.parametrize("n", [3, 16, 21])
def test_halves_of_a_lane_are_mapped_apart(element, pair, n):
    rng = np.random.default_rng(n)
    matrices = rng.integers(-3, 4, (2, 4, 3))
    src = guarded(rng.integers(-255 * (element == S16), 256, (9, 2 * n)).astype(element))
    axes = tuple(linear_axis(matrix, True) for matrix in matrices)
    spec = TransformSpec(pair, axes, src.strides[0], n, plain_store(S32, S32, 0), n % lanes(S32), halves=True)
    assert_same(call(spec, poisoned((16, 2 * n), S16), src=src, n=n), (np.kron(*matrices) @ src).astype(S16))


@pytest.mark.parametrize("largest", [-1e8, np.inf, np.nan])
def test_magnitude_sees_every_lane(largest):
    spec, src, expected = problem(TYPES[0], [(2, 2), (2, 2)], 21)
    for column in range(21):
        spiked, magnitude = guarded(src), guarded(np.zeros(1, F32))
        spiked[column % 4, column] = largest
        call(spec._replace(measure=True), poisoned(expected.shape, F32), src=spiked, n=21, magnitude=magnitude)
        assert_same(magnitude, np.abs(np.array([largest], F32)))
