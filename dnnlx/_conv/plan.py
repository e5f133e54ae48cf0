"""Chooses among the algorithms' candidates by their estimated cycles."""

from . import depthwise, direct, winograd
from .request import Plan, Request


def choose(r: Request, algorithm: str) -> Plan:
    """`algorithm` is "auto", "direct" or "winograd"."""
    p = r.problem
    many_channels = min(p.ic, p.oc) >= winograd.MANY_CHANNELS
    plans: list[Plan] = []
    if (algorithm == "winograd" or (algorithm == "auto" and many_channels)) and winograd.applies(r):
        plans += winograd.candidates(r)
    # Planning takes time too, so the direct plans are left unmade where they could not win.
    if algorithm != "winograd" and (not plans or min(plan.cycles for plan in plans) > direct.least_cycles(r)):
        plans += [*direct.candidates(r), *depthwise.candidates(r)]
    if not plans:
        raise ValueError(
            "algorithm 'winograd' needs an axis with several outputs and, for floats of 16 or 32 bits, 2 to 8 taps "
            "to a stride; for bytes, 3 taps, stride 1, even channels and int8 weights with no zero point; use 'auto' "
            "or 'direct'"
        )
    return min(plans, key=lambda plan: plan.cycles)
