"""Chooses among the algorithms' candidates by their estimated cycles."""

from heapq import nsmallest

from ..request import Request
from ..winograd import MANY_CHANNELS
from . import depthwise, direct, split, winograd
from .split import Plan

FINALISTS = 64  # candidates for which it is worth trying each number of slices


def choose(r: Request, algorithm: str) -> Plan:
    """`algorithm` is "auto", "direct" or "winograd"."""
    plans: list[Plan] = []
    if algorithm == "winograd" or (algorithm == "auto" and min(r.problem.ic, r.problem.oc) >= MANY_CHANNELS):
        plans += winograd.candidates(r)
    if algorithm != "winograd":
        plans += [*direct.candidates(r), *depthwise.candidates(r)]
    if not plans:
        raise ValueError(
            "algorithm 'winograd' needs float32, bfloat16 or float16 data and, on some axis with several outputs, 2 to "
            "8 taps to a stride; use 'auto' or 'direct'"
        )
    finalists = nsmallest(FINALISTS, plans, key=lambda plan: plan.cycles)
    return min((split.sliced(r, plan) for plan in finalists), key=lambda plan: plan.rating)
