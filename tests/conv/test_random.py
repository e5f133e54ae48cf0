"""Random convolutions against the reference. Every array touches an inaccessible page."""

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded, small_integers

import dnnlx
from dnnlx import Quant, post, reference
from dnnlx._conv import plan, restating
from dnnlx._core import cpu

from .cases import (
    BF16,
    BYTE_PAIRS,
    FLOAT_PAIRS,
    FUNCTIONS,
    MIXED_PAIRS,
    Case,
    choose_layout,
    exact_epilogue,
    normal,
    operands,
    pick,
    random_case,
    zero_points,
)


@pytest.fixture
def any_plan(isa, seed, rng, monkeypatch):
    """For odd seeds, any candidate may win, on a CPU whose caches may be tiny: every plan must be right."""
    if seed % 2 == 0:
        return
    monkeypatch.setattr(plan, "min", lambda *terms, key=None: pick(rng, *terms) if key else min(*terms), raising=False)
    l1_bytes, l2_bytes = pick(rng, [(4 << 10, 16 << 10), (32 << 10, 256 << 10), (48 << 10, 2 << 20)])
    machine = cpu.machine()._replace(l1_bytes=l1_bytes, l2_bytes=l2_bytes, cores=pick(rng, [1, 2, 7, 64]))
    machine = machine._replace(l3_bytes=l2_bytes, spare_adders=True, half_width=rng.random() < 0.5)
    monkeypatch.setattr(cpu, "_machine", machine)


def assert_exact(case, src, w, out=None, algorithm="direct", **options):
    outs = [None if out is None else guarded(out, case.side) for _ in range(2)]
    print(case, src.dtype, w, options)
    expected = case.run(reference, src, w, out=outs[0], **options)
    assert_same(case.run(dnnlx, src, w, out=outs[1], algorithm=algorithm, **options), expected)


@pytest.mark.parametrize("seed", range(40))
def test_small_integers_are_exact(any_plan, rng):
    case, types = random_case(rng), pick(rng, FLOAT_PAIRS * 3 + MIXED_PAIRS)
    assert_exact(case, *operands(rng, case, types, small_integers), fpmath=pick(rng, ["strict", "strict", "bf16"]))


@pytest.mark.parametrize("seed", range(30))
def test_bytes_are_exact_over_their_whole_range(any_plan, rng):
    case, types = random_case(rng), pick(rng, BYTE_PAIRS)
    quant = pick(rng, [None, Quant(**zero_points(rng, case, types)), Quant(src_zero_point=rng.integers(-300, 300))])
    assert_exact(case, *operands(rng, case, types, full_range), quant=quant, algorithm="auto")


@pytest.mark.parametrize("seed", range(10))
def test_deep_byte_layers_are_exact_at_their_extremes(any_plan, rng):
    """Where integer Winograd applies, and its sums are largest."""

    def extreme(rng, shape, dtype):
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        return np.broadcast_to(rng.choice(ends, pick(rng, [(), shape[2:], shape])), shape)

    case, types = random_case(rng, channels=600, work=3e7, kernels=(3,), steps=False), pick(rng, BYTE_PAIRS)
    quant = pick(rng, [None, Quant(**zero_points(rng, case, types))])
    assert_exact(case, *operands(rng, case, types, pick(rng, [extreme, full_range])), quant=quant, algorithm="auto")


@pytest.mark.parametrize("seed", range(20))
def test_small_groups_of_narrow_types_are_exact(any_plan, rng):
    types = pick(rng, [*BYTE_PAIRS[:3], (BF16, BF16)])
    cases = iter(lambda: random_case(rng, channels=80), None)
    case = next(c for c in cases if c.w_shape[1] in (2, 4, 8, 16) and c.src_shape[1] == c.dst_shape[1])
    if BF16 in types:
        return assert_exact(case, *operands(rng, case, types, small_integers))
    quant = pick(rng, [None, Quant(src_zero_point=full_range(rng, (), types[0]))])
    assert_exact(case, *operands(rng, case, types, full_range), quant=quant)


@pytest.mark.parametrize("seed", range(10))
def test_planes_padded_only_across_their_rows_are_exact(any_plan, rng):
    kernel, padding = (*rng.integers(1, 6, 2).tolist(), 1), [*rng.integers(0, 6, (2, 2)).tolist(), (0, 0)]
    x, w = (guarded(small_integers(rng, shape, "f4")) for shape in ((2, 19, 5, 7, 37), (3, 19, *kernel)))
    options = {"padding": padding, "stride": (1, pick(rng, [1, 2]), 1)}
    assert_same(dnnlx.conv(x, w, algorithm="direct", **options), reference.conv(x, w, **options))


@pytest.mark.parametrize("seed", range(40))
def test_epilogues_are_exact(any_plan, rng):
    case, types = random_case(rng, work=3e5), pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    options, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **options)


@pytest.mark.parametrize("seed", range(6))
def test_large_problems_are_exact(any_plan, rng):
    case, types = random_case(rng, channels=600, work=4e7), pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    assert_exact(case, *operands(rng, case, types, small_integers))


@pytest.mark.parametrize("seed", range(20))
def test_winograd_keeps_the_promised_accuracy(any_plan, rng):
    while True:
        case, types = random_case(rng, kernels=(1, 2, 3, 3, 3, 3, 4, 5, 7, 9, 14, 29)), pick(rng, FLOAT_PAIRS)
        src, w = operands(rng, case, types, normal)
        options, out = exact_epilogue(rng, case, types) if rng.random() < 0.5 else ({}, None)
        print(case, src.dtype, w, options)
        try:
            with dnnlx.verify():
                result = case.run(dnnlx, src, w, algorithm="winograd", out=out, **options)
        except ValueError as error:
            assert "algorithm 'winograd'" in str(error)
        else:
            assert np.isfinite(result.astype(np.float64)).all()
            return


@pytest.mark.parametrize("seed", range(32))
def test_a_dilated_axis_may_be_taken_apart(any_plan, rng, monkeypatch):
    monkeypatch.setattr(plan, "parts", lambda r, _: restating.undilated(r.problem))
    axes, function, types = pick(rng, [1, 2, 2]), pick(rng, FUNCTIONS), pick(rng, FLOAT_PAIRS[:4] + BYTE_PAIRS[:3])
    step, taps, groups, ic, oc = rng.integers([2, 2, 1, 1, 1], [12, 5, 3, 12, 40]).tolist()
    pads, size = rng.integers(taps, size=2) * step, rng.integers((taps + 1) * step, 9 * step, axes)
    x_shape = (pick(rng, [1, 2]), groups * 2 * ic, *size.tolist())
    y_shape = (x_shape[0], groups * 2 * oc, *(size + pads.sum() - (taps - 1) * step).tolist())
    shapes = (x_shape, y_shape)[:: 1 if function == "conv" else -1]
    options = {"dilation": step, "padding": [pads.tolist()] * axes, "groups": groups}
    case = Case(function, shapes[0], (y_shape[1], 2 * ic, *[taps] * axes), shapes[1], options)
    choose_layout(rng, case)
    epilogue, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **epilogue)
    src, w = operands(rng, case, types, full_range if types in BYTE_PAIRS else normal)
    if types not in BYTE_PAIRS:
        src.flat[rng.integers(src.size, size=3)] = np.nan
    with dnnlx.verify():
        case.run(dnnlx, src, w, algorithm="winograd")


@pytest.mark.parametrize("seed", range(32))
def test_a_batch_may_serve_as_the_rows(any_plan, rng, monkeypatch):
    monkeypatch.setattr(plan, "parts", lambda r, _: restating.across_images(r.problem) or [r.problem])
    case = next(c for c in iter(lambda: random_case(rng, work=3e4), None) if c.src_shape[0] > 1 and len(c.w_shape) < 5)
    n, types = int(rng.integers(2, 40)), pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    case.src_shape, case.dst_shape = (n, *case.src_shape[1:]), (n, *case.dst_shape[1:])
    epilogue, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **epilogue)
    with dnnlx.verify():
        case.run(dnnlx, *operands(rng, case, types, full_range if types in BYTE_PAIRS else normal))


def test_a_deep_layer_keeps_winograd_at_a_wide_dilation():
    x, w = np.zeros((1, 1024, 65, 65), "f4"), dnnlx.Weights(np.zeros((64, 1024, 3, 3), "f4"))
    assert dnnlx.Conv(dnnlx.ConvDesc(x, w, dilation=12, padding=12)).impl.startswith("winograd")


@pytest.mark.parametrize(("groups", "stride", "spoilt"), [(1, 1, 1), (2, 1, np.inf), (1, 2, 1e20)])
def test_winograd_may_transform_plain_weights_in_each_task(isa, rng, monkeypatch, groups, stride, spoilt):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0, cores=1))
    plans, choose = [], plan.choose
    monkeypatch.setattr(plan, "choose", lambda *request: plans.append(choose(*request)) or plans[-1])
    x, w = normal(rng, (1, 70 * groups, 9, 10), "f4"), normal(rng, (75 * groups, 70, 3, 3), "f4")
    for weight in (1, spoilt):
        w[3, 5, 1, 2] = weight
        with dnnlx.verify():
            dnnlx.conv(guarded(x), guarded(w), padding=1, stride=stride, groups=groups, algorithm="winograd")
    assert plans[0].detail.late


@pytest.mark.parametrize("seed", range(20))
def test_nan_and_inf_spoil_only_the_windows_that_hold_them(any_plan, rng):
    def spotted(rng, shape, dtype):
        values = normal(rng, shape, dtype)
        values.flat[rng.integers(values.size, size=pick(rng, [0, 1, 2]))] = pick(rng, [np.nan, np.inf, -np.inf])
        return values

    case = random_case(rng)
    src, w = operands(rng, case, pick(rng, FLOAT_PAIRS), spotted)
    print(case, src.dtype, w)
    with dnnlx.verify():
        result = case.run(dnnlx, src, w, post_ops=pick(rng, [[], [post.relu()], [post.silu()]]))
    assert result.dtype == src.dtype


@pytest.mark.parametrize("seed", range(10))
def test_a_fill_value_spoils_only_the_windows_that_hold_it(any_plan, rng):
    case = random_case(rng, channels=96, work=1e7, kernels=(2, 3, 3, 3, 3, 5))
    src, w = (
        pick(rng, [normal(rng, case.src_shape, "f4"), rng.random(case.src_shape, "f4")]),
        normal(rng, case.w_shape, "f4"),
    )
    block = tuple(slice(at := rng.integers(extent), at + pick(rng, [1, 1, 3, extent])) for extent in src.shape)
    src[block] = fill = np.float32(pick(rng, [-1e3, 1e4, 1e6, 1e30]))
    print(case, block, fill)
    clean = case.run(reference, case.arrange(src == fill), np.ones(w.shape)) == 0
    y, exact = (case.run(module, case.arrange(src), w)[clean] for module in (dnnlx, reference))
    assert np.abs(y - exact).max(initial=0) <= 2e-5 * np.abs(exact).max(initial=0)


@pytest.mark.parametrize("seed", range(8))
def test_equal_bits_at_any_thread_count(isa, seed, rng):
    case = random_case(rng, channels=150, work=1e8)
    src, w = operands(rng, case, pick(rng, FLOAT_PAIRS), normal)
    before, results = dnnlx.get_num_threads(), set()
    try:
        for threads in (1, 2, 3, 5):
            dnnlx.set_num_threads(threads)
            dnnlx.cache_clear()
            results.add(case.run(dnnlx, src, w).tobytes())
    finally:
        dnnlx.set_num_threads(before)
    assert len(results) == 1, case


@pytest.mark.parametrize("groups", [1, 8, 32])
@pytest.mark.parametrize("misalignment", [0, 1, 8])
def test_a_streamed_result_may_start_anywhere(isa, rng, monkeypatch, groups, misalignment):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    x = small_integers(rng, (2, 9, 20, 32), "f4")
    w = small_integers(rng, (32, 32 // groups, *[3 if groups > 1 else 1] * 2), "f4")
    room = dnnlx.TensorDesc((x.size + 8,), "f4").empty()
    out = room[misalignment : misalignment + x.size].reshape(x.shape)
    options = {"padding": "same", "groups": groups, "layout": "nhwc"}
    assert_same(dnnlx.conv(x, w, out=out, **options), reference.conv(x, w, **options))


@pytest.mark.parametrize("dtype", ["u1", "i2", BF16])
@pytest.mark.parametrize("channels", [48, 96, 192, 320])
def test_a_narrow_result_is_streamed_only_in_aligned_vectors(isa, rng, monkeypatch, dtype, channels):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l3_bytes=0))
    x, w = small_integers(rng, (2, 5, 9, 8), "u1"), small_integers(rng, (channels, 8, 1, 1), "i1")
    assert_same(*(module.conv(x, w, layout="nhwc", dtype=dtype) for module in (dnnlx, reference)))


@pytest.mark.parametrize("seed", range(16))
def test_phases_interleave_into_planes(any_plan, rng):
    channels, stride, taps, width = rng.integers([1, 2, 2, 1], [5, 6, 8, 70]).tolist()
    dst_shape = (2, channels, 4 + taps, (width - 1) * stride + taps)
    case = Case("conv_transpose", (2, 9, 3, width), (9, channels, taps, taps), dst_shape, {"stride": [2, stride]})
    types = pick(rng, FLOAT_PAIRS)
    epilogue, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **epilogue)


@pytest.mark.parametrize(("taps", "stride"), [(40, 5), (24, 4), (16, 8), (7, 2), (63, 16), (97, 1)])
def test_long_strided_filters_get_transforms_that_fit_the_registers(isa, rng, taps, stride):
    x, w = normal(rng, (2, 32, 900), "f4"), dnnlx.Weights(normal(rng, (32, 32, taps), "f4"))
    desc = dnnlx.ConvDesc(x, w, stride=stride, algorithm="winograd")
    primitive, gradient = dnnlx.Conv(desc), dnnlx.ConvBackwardWeights(desc)
    with dnnlx.verify():
        y = primitive(x, w)
        gradient(x, y)
    assert all(kernel.code_bytes for kernel in (*primitive.kernels, *gradient.kernels)) == (isa != "portable")


@pytest.mark.parametrize("seed", range(6))
def test_integer_winograd_shares_the_planes_of_a_volume(any_plan, rng):
    types, taps, dilation = pick(rng, BYTE_PAIRS[:3]), rng.integers(1, 5), (rng.integers(1, 4), 1, 1)
    x, w = full_range(rng, (2, 21, 6, 9, 6), types[0]), full_range(rng, (20, 6, taps, 3, 3), types[1])
    options = {"padding": rng.integers(0, 4, (3, 2)).tolist(), "dilation": dilation, "layout": "ndhwc"}
    options["stride"] = (pick(rng, [1, 1, 2]), 1, 1)
    assert_same(dnnlx.conv(x, w, algorithm="winograd", **options), reference.conv(x, w, **options))


@pytest.mark.parametrize("seed", range(32))
def test_phases_of_few_channels_are_exact_as_one(any_plan, rng):
    """All positions within the stride of a transposed convolution read the same pixels of a row."""
    channels, stride, height, taps, before = rng.integers([1, 2, 1, 1, 0], [6, 15, 4, 4, 2]).tolist()
    stride, layout = pick(rng, [stride, stride, 16, 32, 48]), pick(rng, ["nhwc", "nchw", "nchw"])
    options = {"stride": [pick(rng, [1, height]), stride], "padding": [(pick(rng, [0, 1]), 0), (before * stride, 0)]}
    size = 4 * options["stride"][0] + height - options["padding"][0][0], (2 + taps - before) * stride
    options["output_padding"] = pick(rng, [[0, 0], rng.integers(options["stride"]).tolist()])
    w_shape, size = (9, channels, height, taps * stride), np.add(size, options["output_padding"]).tolist()
    case = Case("conv_transpose", (2, 9, 5, 3), w_shape, (2, channels, *size), options, layout)
    types = pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    epilogue, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **epilogue)


@pytest.mark.parametrize(
    ("size", "w_shape"),
    [
        ((20, 20), (256, 256, 3, 3)),
        ((7, 7), (512, 2048, 1, 1)),
        ((8, 8, 8), (256, 256, 3, 3, 3)),
        ((80, 80), (64, 64, 3, 3)),
    ],
)
def test_a_machine_with_many_cores_gets_work_for_them(isa, monkeypatch, size, w_shape):
    def spy(r, algorithm):
        chosen = choose(r, algorithm)
        tasks.append(r.tasks(chosen))
        return chosen

    choose, tasks = plan.choose, []
    monkeypatch.setattr(plan, "choose", spy)
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(cores=64))
    x, w = dnnlx.TensorDesc((1, *size, w_shape[1]), "f4"), dnnlx.Weights(np.zeros(w_shape, "f4"))
    dnnlx.Conv(dnnlx.ConvDesc(x, w, padding="same", layout="n" + "dhw"[-len(size) :] + "c"))
    assert tasks[0] >= 56


@pytest.mark.parametrize("src_type", ["?", "u1", "i1", "u2", "i2", "f2", BF16])
@pytest.mark.parametrize("w_type", ["f4", "f2", "i2"])
def test_winograd_takes_any_mix_of_types(isa, rng, src_type, w_type):
    x, w = rng.integers(0, 99, (2, 9, 9, 32)).astype(src_type), rng.integers(-9, 9, (32, 32, 3, 3)).astype(w_type)
    x[-1, -1, -1] = 0  # the guard then reads all of the last pixel
    x, options = guarded(x), {"padding": 1, "layout": "nhwc", "algorithm": "winograd"}
    with dnnlx.verify():
        y = dnnlx.conv(x, w, **options)
        dnnlx.conv_transpose(x, w, **options)
        dw, _ = dnnlx.conv_backward_weights(x, (x[::-1] % 9).astype(w_type), w.shape, **options)
    assert np.isfinite(y).all() and dw.any()


@pytest.mark.parametrize("channels", [3, 4, 6, 8])
def test_pixels_that_share_a_vector_keep_a_nan_to_themselves(isa, rng, channels):
    for width, taps in [(28, 3), (31, 5), (61, 2)]:
        x, w = small_integers(rng, (2, 9, width, 1), "f4"), small_integers(rng, (channels, 1, taps, taps), "f4")
        x[0, 4, 7], x[1, 0, -1] = np.nan, np.inf
        options = {"padding": "same", "layout": "nhwc", "post_ops": [post.add(np.arange(channels))]}
        assert_same(dnnlx.conv(x, w, **options), reference.conv(x, w, **options))


def test_the_plan_for_infinite_weights_gets_its_own_bias(isa, rng):
    """It sees a row of pixels as one, where the plan that refused the weights did not."""
    x, w = small_integers(rng, (1, 40, 70, 3), "f4"), small_integers(rng, (3, 1, 3, 3), "f4")
    w[0, 0, 0, 0], bias = np.inf, guarded(np.float32([1, 2, 3]))
    options = {"padding": 1, "padding_mode": "reflect", "groups": 3, "layout": "nhwc"}
    assert_same(dnnlx.conv(x, w, bias, algorithm="winograd", **options), reference.conv(x, w, bias, **options))


@pytest.mark.parametrize(("ic", "taps", "layout"), [(64, 1, "nhwc"), (70, 1, "nchw"), (3, 7, "nhwc")])
def test_epilogues_may_lag_behind_byte_products(isa, rng, monkeypatch, ic, taps, layout):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(spare_adders=True, cores=1))
    dnnlx.cache_clear()
    x, w = full_range(rng, (2, 5, 29, ic), "u1"), full_range(rng, (128, ic, taps, taps), "i1")
    x = guarded(x if layout == "nhwc" else np.moveaxis(x, -1, 1).copy())
    quant = Quant(0.5, 3, 2.0 ** -rng.integers(7, 10, 128), dst_scale=2, dst_zero_point=9)
    skip = reference.conv(x, w, padding="same", layout=layout, quant=quant, dtype="u1")
    options = {"padding": "same", "layout": layout, "quant": quant, "post_ops": [post.add(skip, scale=1), post.relu()]}
    assert_same(dnnlx.conv(x, w, dtype="u1", **options), reference.conv(x, w, dtype="u1", **options))


@pytest.mark.parametrize("seed", range(12))
def test_tiles_leave_out_taps_that_meet_only_padding(any_plan, rng):
    taps, stride, dilation, length = pick(rng, [33, 48]), pick(rng, [1, 1, 2]), pick(rng, [1, 1, 2]), 90
    before, after = rng.integers(32, 55, 2).tolist()
    size = (length + before + after - (taps - 1) * dilation - 1) // stride + 1
    options = {"stride": stride, "dilation": dilation, "padding": [(before, after)]}
    case = Case("conv", (2, 64, length), (20, 64, taps), (2, 20, size), options, pick(rng, ["nwc", "ncw"]))
    types = pick(rng, FLOAT_PAIRS + BYTE_PAIRS)
    epilogue, out = exact_epilogue(rng, case, types)
    assert_exact(case, *operands(rng, case, types, small_integers), out, **epilogue)


@pytest.mark.parametrize("seed", range(12))
def test_planes_whose_stride_is_longer_than_the_kernel(any_plan, rng):
    """Staging leaves out the columns that no tap meets."""
    stride, channels = int(rng.integers(2, 6)), pick(rng, [3, 20])
    taps, groups, dtype = int(rng.integers(1, stride)), pick(rng, [1, channels]), pick(rng, ["f4", "f8", BF16])
    x = guarded(small_integers(rng, (2, channels, 7, rng.integers(40, 200)), dtype))
    w = small_integers(rng, (channels, channels // groups, 2, taps), dtype)
    options = {"stride": stride, "groups": groups, "padding": [(0, 0), tuple(rng.integers(0, 4, 2).tolist())]}
    assert_same(dnnlx.conv(x, w, algorithm="direct", **options), reference.conv(x, w, **options))
