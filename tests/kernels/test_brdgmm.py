import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, poisoned, small_integers, stored

from dnnlx._conv.arrangements import TapsInWords
from dnnlx._core import cpu
from dnnlx._core.dtypes import BF16, F16, F32, F64, S8, S16, S32, U8
from dnnlx._core.kernels import BrdgmmLines, BrdgmmSpec, plain_store

from .calls import call, lanes
from .products import prefetch_runs

pytestmark = pytest.mark.usefixtures("any_isa")
TYPES = [(F32, F32, F32), (F64, F64, F64), (BF16, BF16, F32), (F16, F32, F32), (U8, F16, F32)]
TYPES += [(U8, S8, S32), (S8, U8, S32), (S8, S16, S32), (F32, F32, F64)]
every_type = pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(str, types)))
every_sum = pytest.mark.parametrize("types", [TYPES[0], TYPES[1], TYPES[5]], ids=lambda types: str(types[2]))


def check(
    types, m, n, *, batch=2, side="end", dst=None, run_time_m=False, split=False, in_words=False, first_line=0, **fields
):
    (a_type, b_type, sums), runs = types, fields.pop("runs", 0)
    s = BrdgmmSpec(a_type, b_type, m, n, n * a_type.itemsize, plain_store(sums, dst or sums, n), **fields)
    rng, draw, terms = (
        np.random.default_rng([m, n]),
        full_range if sums == S32 else small_integers,
        batch + s.short_terms,
    )
    rows = np.add.outer(np.arange(m) * s.stride, np.arange(s.taps) * s.dilation) - s.padding
    lines = np.add.outer(np.arange(s.lines.outputs) * s.lines.stride, np.arange(s.lines.taps) * s.lines.dilation)
    lines += first_line
    a = guarded(draw(rng, (terms, s.lines.present or lines.max() + 1, s.a_rows or rows.max() + 1, n), a_type), side)
    b = guarded(draw(rng, (terms, s.lines.taps, s.taps, s.group, s.b_period or n), b_type), side)
    zero_points = guarded(full_range(rng, n, a_type).astype(S32) if s.zero_points else np.zeros(n, S32), side)
    zero_points[:] = zero_points[0] if in_words else zero_points

    windows = a.astype(np.int64) - zero_points
    for axis, places in ((2, rows), (1, lines)):
        present = (places >= 0) & (places < a.shape[axis])
        windows = np.pad(windows, [(0, int(other == axis)) for other in range(windows.ndim)])
        windows = windows.take(np.where(present, places, -1), axis)
    members = np.add.outer(np.arange(s.group), np.arange(n) // s.group * s.group)
    weights = b.astype(np.int64)[..., np.arange(n) % b.shape[-1]]
    weights[batch:, :, -1] = 0
    expected = np.einsum("ihkmtjn,iktjn->hmn", windows[..., members], weights)

    expected = expected.astype(S32) if a_type == S16 else expected  # sums wrap
    if in_words and s.group > 1:
        words = np.moveaxis(b.reshape(*b.shape[:3], -1, 4 // b.itemsize, n), 4, -1)
        s, b = s._replace(b_type=S32, word_groups=True), guarded(np.ascontiguousarray(words).view(S32)[..., 0], side)
    elif in_words:
        words = TapsInWords(tuple(range(b.size // n)), s.taps)(b.reshape(-1, n).T).reshape(n, *b.shape[:2], -1, 1)
        b = np.pad(np.moveaxis(words, 0, -1), [(0, 0)] * 4 + [(0, -n % 16)]).copy()
        s = s._replace(b_type=S32, byte_taps=True)
    s = s._replace(
        m=0 if run_time_m else m,
        b_tap_stride=b.strides[2] // b.shape[3],
        lines=s.lines._replace(a_step=a.strides[1], b_step=b.strides[1], dst_step=m * n),
        partial_stride=split * n * sums.itemsize,
    )
    offsets = guarded(
        np.outer(np.arange(terms), [a.strides[0], b.strides[0]]) + np.array([first_line * a.strides[1], 0])
    )
    args = {"a": a, "b": b, "offsets": offsets, "batch": batch, "m": m, "zero_points": zero_points}
    args |= {"first_line": first_line, "runs": runs}
    args["generated"] = s.group <= lanes(sums) and (
        cpu.machine().has("avx512_vnni" if sums == S32 else "avx512_bf16") or not in_words or a_type == S16
    )
    if split:
        partial = poisoned((m, n), sums, side)
        call(s, 0, **args | {"batch": 1, "suspend": partial})
        args |= {"offsets": offsets[1:], "batch": batch - 1, "resume": partial}
    assert_same(call(s, poisoned(expected.shape, dst or sums, side), **args), stored(expected, dst or sums))


@every_type
@pytest.mark.parametrize("side", ["start", "end"])
def test_every_column_tail(types, side):
    for n in [*range(1, lanes(types[2]) + 3), 32, 63, 81]:
        check(types, 2, n, taps=2, side=side)


@every_sum
def test_every_row_tail(types):
    for m in range(1, 35):
        check(types, m, 3, taps=3, run_time_m=m % 2)


@every_sum
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 7, 9, 17])
def test_absent_rows_are_never_read(types, taps):
    rng = np.random.default_rng(taps)
    for side in ["start", "end"] * 3:
        stride, dilation, m = rng.integers(1, [4, 3, 60]).tolist()
        span = (m - 1) * stride + (taps - 1) * dilation + 1
        before, after = rng.integers(0, taps * dilation + 2, 2).tolist()
        geometry = {"stride": stride, "dilation": dilation, "padding": before, "a_rows": max(span - before - after, 1)}
        check(types, m, 5, taps=taps, side=side, zero_points=types[2] == S32, **geometry)


@pytest.mark.parametrize("a_type", [U8, S8], ids=str)
@pytest.mark.parametrize("zero_points", [False, True])
def test_taps_of_bytes(a_type, zero_points):
    rng = np.random.default_rng(zero_points)
    for taps in range(2, 10):
        stride, dilation, m, n, before = rng.integers([1, 1, 1, 1, 0], [4, 4, 20, 140, 4]).tolist()
        geometry = {"stride": stride, "dilation": dilation, "padding": before, "a_rows": m * stride + 1}
        check((a_type, S8, S32), m, n, taps=taps, zero_points=zero_points, in_words=True, **geometry)


@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=str)
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("step", [1, 2])
def test_columns_beyond_a_row_are_zeros_and_never_read(dtype, side, step):
    rng, shifts, sums = np.random.default_rng(0), np.array([-19, -2, 0, 1, 23]), F32 if dtype == BF16 else dtype
    for width, first in [
        (1, 0),
        (5, 0),
        (16, 0),
        (37, 0),
        (37, 20),
        (56, 0),
        (70, 6),
        (150, 3),
        (1024, 0),
        (1024, 941),
    ]:
        n, size = len(range(first, width, step)), dtype.itemsize
        a, b = guarded(small_integers(rng, (4, width), dtype), side), small_integers(rng, (5, 2), sums)
        padded = np.pad(a, ((0, 0), (32, 32)))
        terms = [
            padded[t : t + 3, 32 + first + s :: step][:, :n] * b[i, t] for i, s in enumerate(shifts) for t in (0, 1)
        ]
        spec = BrdgmmSpec(dtype, sums, 3, n, width * size, plain_store(sums, sums, n), taps=2, a_columns=width)
        spec = spec._replace(strips=4 // step if width == 1024 else 1, column_step=step)
        offsets = np.stack([(first + shifts) * size, np.arange(5) * b.strides[0]], axis=1)
        args = {"a": a, "b": b, "offsets": offsets, "batch": 5, "shifts": shifts, "first_column": first}
        args["generated"] = dtype != BF16 or cpu.machine().has("avx512")
        got = call(spec._replace(b_tap_stride=b.itemsize, b_period=1), poisoned((3, n), sums, side), **args)
        assert_same(got, sum(terms))


@every_type
@pytest.mark.parametrize("group", [2, 4, 8])
def test_groups(types, group):
    for taps in (3, 5):
        check(types, 17, 3 * group, taps=taps, group=group, zero_points=types[2] == S32)


@every_type
def test_periodic_b(types):
    for period in (1, lanes(types[2]), 3 * lanes(types[2])):
        check(types, 3, 101, taps=2, b_period=period)


@every_type
def test_wide_tiles(types):
    for n, period in [(3, 1), (33, 1), (64, 0), (117, 0), (117, 1), (117, 3 * lanes(types[2]))]:
        geometry = {"taps": 3, "stride": 1 + n % 2, "padding": 2, "a_rows": 13, "b_period": period}
        check(types, 9, n, strips=3, a_ahead=4096, zero_points=types[2] == S32, **geometry)


@every_sum
def test_prefetching_uses_up_its_runs_and_stops(types):
    runs = prefetch_runs(np.zeros((3, 100), F32))
    check(types, 9, 100, taps=3, run_bytes=64, runs=runs)
    assert (runs[:, 0] == runs[:, 1]).all() == (cpu.machine().isa != "portable")


@every_sum
def test_short_terms_lack_the_last_tap(types):
    for taps, batch in [(2, 3), (9, 1), (5, 0)]:
        check(types, 19, 5, taps=taps, dilation=2, batch=batch, short_terms=2, b_period=1)


@pytest.mark.parametrize(
    ("types", "options"),
    [
        *((types, {}) for types in TYPES[:3]),
        (TYPES[0], {"group": 2, "dst": BF16}),
        (TYPES[5], {"zero_points": True}),
        (TYPES[5], {"in_words": True}),
        (TYPES[5], {"in_words": True, "zero_points": True}),
        (TYPES[5], {"in_words": True, "group": 4}),
        ((S8, S8, S32), {"in_words": True}),
    ],
)
def test_lines_share_their_loads_and_absent_ones_are_never_read(types, options):
    rng = np.random.default_rng(0)
    for side in ["start", "end"] * 2:
        taps, stride, dilation, present, first_line, m = rng.integers([1, 1, 1, 1, -3, 1], [4, 3, 3, 6, 1, 9]).tolist()
        lines = BrdgmmLines(3 if lanes(F32) > 8 else 2, taps, stride, dilation, present)
        geometry = {"taps": 3, "padding": 1, "a_rows": m, "lines": lines, "first_line": first_line}
        check(types, m, 84 if "in_words" in options else 20, side=side, **geometry, **options)


@every_sum
def test_partial_sums_prefetches_and_an_empty_batch(types):
    check(types, 19, 21, taps=3, batch=3, split=True, a_ahead=4096, dst_ahead=4096)
    clipped = {"lines": BrdgmmLines(2, 3, 1, 1, 3), "first_line": -1}
    check(types, 19, 21, taps=3, a_ahead=4096, fetches_in_terms=True, **clipped)
    check(types, 3, 21, batch=0)


@pytest.mark.parametrize("dst", [BF16, F16, S32, S8, U8], ids=str)
@pytest.mark.parametrize("types", [TYPES[0], TYPES[5]], ids=lambda types: str(types[2]))
def test_full_tiles_leave_registers_for_any_store(types, dst):
    for m in (11, 12, 16):
        check(types, m, 7, dst=dst, split=True)


@pytest.mark.parametrize("types", [TYPES[5], TYPES[2], (S16, S16, S32)], ids=["bytes", "bfloat16", "int16"])
@pytest.mark.parametrize("group", [4, 8, 16])
@pytest.mark.parametrize("side", ["start", "end"])
def test_groups_in_words(types, group, side):
    for groups in (1, 3, 5):
        check(types, 19, group * groups, taps=3, padding=1, a_rows=19, group=group, in_words=True, side=side)
