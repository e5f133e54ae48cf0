"""The plan that multiplies first, forced wherever it applies."""

import numpy as np
import pytest
from helpers import assert_same, guarded, small_integers

import dnnlx
from dnnlx import reference
from dnnlx._conv import plan, shifted
from dnnlx._core import cpu

from .cases import FLOAT_PAIRS, MIXED_PAIRS, Case, exact_epilogue, operands, pick, random_case


@pytest.fixture
def taken(isa, rng, monkeypatch):
    """The names of the plans that calls take, on a CPU whose caches may be tiny."""
    choose, names = plan.choose, []

    def prefer(r, algorithm):
        offered = list(shifted.candidates(r._replace(most_pixels=pick(rng, [7, 150, 1 << 62]))))
        chosen = pick(rng, offered) if offered else choose(r, "direct")  # Winograd would not be exact
        names.append(chosen.name)
        return chosen

    l1_bytes, l2_bytes = pick(rng, [(4 << 10, 8 << 10), (32 << 10, 512 << 10)])
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l1_bytes=l1_bytes, l2_bytes=l2_bytes))
    monkeypatch.setattr(shifted, "_is_promising", lambda _: True)
    monkeypatch.setattr(plan, "choose", prefer)
    return names


def assert_exact(rng, case, types):
    src, w = operands(rng, case, types, small_integers)
    options, out = exact_epilogue(rng, case, types) if types in FLOAT_PAIRS else ({}, None)
    print(case, types, options)
    outs = [None if out is None else guarded(out, case.side) for _ in range(2)]
    assert_same(*(case.run(m, src, w, out=o, **options) for m, o in zip((dnnlx, reference), outs, strict=True)))


@pytest.mark.parametrize("seed", range(60))
def test_small_integers_are_exact(taken, rng, seed):
    for _ in range(60):
        assert_exact(rng, random_case(rng, work=2e5), pick(rng, FLOAT_PAIRS * 3 + MIXED_PAIRS))
        if "direct_shifted" in taken:
            return
    pytest.fail("no case took the plan")


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(("channels", "stride"), [(1, 2), (3, 2), (1, 4), (2, 4)])
def test_joined_phases_are_exact(taken, rng, channels, stride, layout):
    options = {"stride": stride, "padding": stride}
    shapes = (2, 20, 6, 9), (20, channels, 2 * stride, 2 * stride), (2, channels, 5 * stride, 8 * stride)
    assert_exact(rng, Case("conv_transpose", *shapes, options, layout), pick(rng, FLOAT_PAIRS))
    assert taken == ["direct_shifted"]


@pytest.mark.parametrize("layout", ["ndhwc", "ncdhw"])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_an_infinity_meets_no_padding_and_no_other_window(taken, rng, layout, spoilt):
    arrays = [small_integers(rng, shape, "f4") for shape in ((1, 5, 4, 6, 21), (2, 5, 3, 3, 3))]
    arrays[1 - spoilt][arrays[1 - spoilt] == 0] = 1
    arrays[spoilt][0, 2, 0, 0, 0] = np.inf
    x, w = guarded(np.moveaxis(arrays[0], 1, layout.index("c")).copy()), arrays[1]
    assert_same(*(module.conv(x, w, padding=1, layout=layout) for module in (dnnlx, reference)))
    assert set(taken) == {"direct_shifted"}
