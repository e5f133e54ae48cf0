"""Plain weights give the same bits whoever packs them."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_same, full_range, guarded

import dnnlx
from dnnlx import Quant, post, reference
from dnnlx._conv import plan
from dnnlx._conv.request import Packing, Request
from dnnlx._core import cpu

from .cases import BYTE_PAIRS, FLOAT_PAIRS, normal, pick, random_case


@pytest.fixture
def packed_by(isa, monkeypatch):
    """Returns what `call` gives under each way to pack that its plan permits."""
    choose = plan.choose
    monkeypatch.setattr(
        Request, "packing", lambda r, nbytes, box, window=None: Packing(r.fresh_weights * (1 + bool(window)))
    )

    def at_most(wanted, r, algorithm):
        chosen = choose(r, algorithm)
        return chosen._replace(packing=min(chosen.packing, wanted))

    def each(call):
        for wanted in Packing:
            monkeypatch.setattr(plan, "choose", partial(at_most, wanted))
            dnnlx.cache_clear()
            yield call()

    return each


@pytest.mark.parametrize("seed", range(30))
def test_random_layers(packed_by, rng, seed):
    case, types = random_case(rng, channels=150, work=1e7), pick(rng, FLOAT_PAIRS + BYTE_PAIRS[:3])
    draw = full_range if types in BYTE_PAIRS else normal
    src, w = case.arrange(draw(rng, case.src_shape, types[0])), guarded(draw(rng, case.w_shape, types[1]), case.side)
    quant = Quant(src_zero_point=pick(rng, [None, 5])) if types in BYTE_PAIRS else None
    shared, *others = packed_by(lambda: case.run(dnnlx, src, w, quant=quant))
    for result in others:
        assert_same(result, shared)


@pytest.mark.parametrize("w_shape", [(128, 128, 1000), (128, 4096, 9), (4096, 64, 9)])
@pytest.mark.parametrize("l2_bytes", [512 << 10, 1 << 20, 2 << 20])
def test_a_thread_holds_a_bounded_share_of_large_weights(isa, monkeypatch, w_shape, l2_bytes):
    monkeypatch.setattr(cpu, "_machine", cpu.machine()._replace(l2_bytes=l2_bytes))
    x, w = np.empty((1, 1800, w_shape[1]), "f4"), np.empty(w_shape, "f4")
    primitive = dnnlx.Conv(dnnlx.ConvDesc(x, w, layout="nwc", algorithm="direct"))
    assert primitive.scratch_bytes < 2 * l2_bytes + (1 << 20)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("groups", [1, 32])
def test_nothing_is_stored_before_an_infinite_weight_is_found(packed_by, rng, algorithm, groups):
    x, w = np.abs(normal(rng, (2, 32, 30, 30), "f4")), normal(rng, (32, 32 // groups, 3, 3), "f4")
    w[31, -1, 0, 0] = np.inf
    options = {"padding": 1, "groups": groups, "post_ops": [post.sum()]}
    expected = reference.conv(x, w, out=np.ones_like(x), **options)
    for result in packed_by(lambda: dnnlx.conv(x, w, out=np.ones_like(x), algorithm=algorithm, **options)):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)
