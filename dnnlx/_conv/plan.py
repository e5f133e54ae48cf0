"""Chooses among the algorithms' candidates by their estimated cycles."""

from . import depthwise, direct, winograd
from .request import Plan, Request


def choose(r: Request, algorithm: str) -> Plan:
    """`algorithm` is "auto", "direct" or "winograd"."""
    p = r.problem
    many_channels = min(p.ic, p.oc) >= winograd.MANY_CHANNELS
    plans = []
    if (algorithm == "winograd" or (algorithm == "auto" and many_channels)) and winograd.applies(r):
        plans += winograd.candidates(r)
    if algorithm != "winograd":
        plans += [*direct.candidates(r), *depthwise.candidates(r)]
    if not plans:
        raise ValueError(
            "algorithm 'winograd' needs float32, bfloat16 or float16 data and, on some axis with several outputs, 2 to "
            "8 taps to a stride; use 'auto' or 'direct'"
        )
    return min(plans, key=lambda plan: plan.cycles)
