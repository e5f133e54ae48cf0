"""Chooses among the algorithms' candidates by their estimated cycles."""

from dataclasses import replace

from ..._core import staging
from ..._core.dtypes import F64
from ..._core.sizes import round_up
from ..problem import Phase
from ..request import Request
from ..restating import channels_as_planes
from ..tiling import NEEDS
from . import crossed, depthwise, direct, rows, split, winograd
from .split import Plan

FEW_PLANES = 4
SECOND_PASS = 8000  # cycles to begin the pass for the bias


def _products(r: Request, algorithm: str, rivals: list[Plan]) -> list[Plan]:
    return [*direct.candidates(r, rivals), *(crossed.candidates(r) if algorithm == "auto" else ())]


def _swapped(r: Request, algorithm: str, rivals: list[Plan]) -> list[Plan]:
    """At stride 1, x and dy can change places if the taps are reversed.

    Then the input channels fill the lanes, and 1x1 sums lie as dw does. dbias needs a pass of its own.
    """
    p, phase = r.problem, r.problem.phases[0]
    z, y, x = (reach - 1 - before for reach, before in zip(p.in_place().reach, phase.before, strict=True))
    fills_lanes = p.oc * round_up(p.ic, r.lanes) < 0.9 * p.ic * round_up(p.oc, r.lanes)
    may_store = p.taps == 1 and p.pixels <= direct.LONGEST_SUM
    possible = p.groups == 1 < p.ic and p.stride == (1, 1, 1) and min(z, y, x) >= 0
    if not possible or (r.sums == F64) > (p.dst.dtype == F64) or not (fills_lanes or may_store):
        return []
    q = p._replace(src=p.dst, dst=p.src, phases=(Phase((0, 0, 0), p.src.size, phase.kernel, (z, y, x), phase.taps),))
    bias = SECOND_PASS + 3 * p.pixels * round_up(p.oc, r.lanes) / r.lanes
    plans = _products(r._replace(problem=q), algorithm, rivals)
    return [replace(plan, swapped=True, cycles=plan.cycles + bias) for plan in plans]


def _in_planes(r: Request, algorithm: str, rivals: list[Plan]) -> list[Plan]:
    """A few planes of x need no transposing if they count as taps."""
    if not (1 < r.problem.ic <= FEW_PLANES and r.problem.phases[0].kernel[2] > 1):
        return []
    q = channels_as_planes(r.problem)
    return _products(r._replace(problem=q), algorithm, rivals) if q.ic == 1 else []


def choose(r: Request, algorithm: str) -> Plan:
    """`algorithm` is "auto", "direct" or "winograd"."""
    r = r._replace(problem=depthwise.facing_taps(r.problem))
    plans = [] if algorithm == "direct" else list(winograd.candidates(r, algorithm == "winograd"))
    if algorithm != "winograd":
        plans += [*depthwise.candidates(r), *rows.candidates(r)]
        plans += _products(r, algorithm, plans)
        plans += _swapped(r, algorithm, plans) + _in_planes(r, algorithm, plans)
    if not plans:
        raise ValueError(
            f"algorithm 'winograd' needs {NEEDS}; and float32, bfloat16 or float16 data; use 'auto' or 'direct'"
        )
    plan = best(plans)
    too_large = staging.staged_bytes(plan.x, plan.dy) > staging.MOST_SCRATCH
    return choose(r.with_smaller_boxes(plan.box), algorithm) if too_large and r.most_pixels > 1 else plan


def best(plans: list[Plan]) -> Plan:
    """Slices only add to the cycles, so most plans need not try them."""
    first, *others = sorted(plans, key=lambda plan: plan.cycles)
    chosen = split.sliced(first)
    for plan in others:
        if plan.cycles < chosen.rating:
            chosen = min(chosen, split.sliced(plan), key=lambda plan: plan.rating)
    return chosen
