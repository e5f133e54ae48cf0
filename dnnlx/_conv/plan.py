"""Chooses among the algorithms' candidates by their estimated cycles."""

import math
from functools import partial

from .._core import staging
from .._core.sizes import ceil_div
from . import crossed, depthwise, direct, rows, shifted, tiling, winograd
from .fourier import plan as fourier
from .problem import Problem
from .request import MANY_CHANNELS, SMALLEST_TASK, Plan, Request
from .restating import across_images, undilated

IDLE_SHARE = 0.1  # of the cores' time, beyond which a finer cut is worth planning
RESTATED_SHARE = 0.95  # of the time, under which another form of the problem is taken
SHORT_ROW = 4  # pixels


def choose(r: Request, algorithm: str) -> Plan:
    """`algorithm` is "auto", "direct" or "winograd"."""
    plans = _lean_candidates(r, algorithm)
    if not plans and r.large_sums:  # the weights' values are to blame, not the layer
        return choose(r, "direct")
    if not plans:
        raise ValueError(
            f"algorithm 'winograd' needs {tiling.NEEDS}; in a transpose, no kernel shorter than its stride; and floats "
            "of 16 or 32 bits, or else bytes with int8 weights that have no zero point; "
            "use 'auto' or 'direct'"
        )
    cheapest = min(plans, key=lambda plan: plan.cycles)
    if _core_cycles(r, cheapest) * (1 - IDLE_SHARE) > cheapest.cycles and not r.box:
        plans += filter(_is_lean, _candidates(_finer(r, cheapest), algorithm))
    return min(plans, key=partial(_core_cycles, r, cores=_cores(r, cheapest)))


def parts(r: Request, algorithm: str) -> list[Problem]:
    """The problem, or others that make the same sums faster."""

    def cycles(problems: list[Problem]) -> float:
        found = (_lean_candidates(r._replace(problem=each), algorithm) for each in problems)
        return sum(min((plan.cycles for plan in plans), default=math.inf) for plans in found)

    others = _restated(r, algorithm)
    return others if others and cycles(others) < RESTATED_SHARE * cycles([r.problem]) else [r.problem]


def _restated(r: Request, algorithm: str) -> list[Problem]:
    """Rows may be too short for a tile. And a box of Winograd's spans whole dilations, which may be far too large."""
    p = r.problem
    if p.dst.n >= 3 * SHORT_ROW and min(p.src.size[2], p.extent[3]) <= SHORT_ROW:
        gathers_slowly = not p.src.channels_last and p.oc < 4 * MANY_CHANNELS
        return [] if p.ic == p.oc < MANY_CHANNELS <= p.dst.channels or gathers_slowly else across_images(p)
    axis = 1 if p.dilation[1] > 1 else 2
    least_box = p.dilation[axis] * math.prod(p.extent[2 + axis :]) * p.ic * r.sums.itemsize
    return undilated(p) if least_box >= r.machine.l2_bytes // 4 and _tries_winograd(r, algorithm) else []


def _tries_winograd(r: Request, algorithm: str) -> bool:
    return (algorithm == "winograd" or (algorithm == "auto" and r.has_many_channels)) and winograd.applies(r)


def _is_lean(plan: Plan) -> bool:
    return staging.staged_bytes(plan.window, plan.tile) <= staging.MOST_SCRATCH


def _lean_candidates(r: Request, algorithm: str) -> list[Plan]:
    """Boxes shrink until some plan's buffers are small enough, as wide strides and large kernels may need."""
    plans = _candidates(r, algorithm)
    while plans and not any(map(_is_lean, plans)):
        least = min(plans, key=lambda plan: staging.staged_bytes(plan.window, plan.tile))
        if r.box or r.most_pixels == 1:
            return [least]
        r = r.with_smaller_boxes(least.box)
        plans = _candidates(r, algorithm)
    return list(filter(_is_lean, plans))


def _candidates(r: Request, algorithm: str) -> list[Plan]:
    plans = list(winograd.candidates(r)) if _tries_winograd(r, algorithm) else []
    if algorithm == "auto":
        plans += filter(_is_lean, fourier.candidates(r))
    if algorithm == "auto" and all(plan.cycles > crossed.SHARE * direct.least_cycles(r) for plan in plans):
        plans += filter(_is_lean, crossed.candidates(r))
    # Planning takes time too, so the direct plans are left unmade where they could not win.
    if algorithm != "winograd" and (not plans or min(map(partial(_core_cycles, r), plans)) > direct.least_cycles(r)):
        plans += [*direct.candidates(r), *rows.candidates(r), *depthwise.candidates(r), *shifted.candidates(r)]
    return plans


def _cores(r: Request, plan: Plan) -> int:
    """As many as the job can keep busy."""
    return min(r.machine.cores, max(int(plan.cycles / SMALLEST_TASK), 1))


def _core_cycles(r: Request, plan: Plan, cores: int = 0) -> float:
    """With the time for which cores wait for the last tasks."""
    tasks, cores = r.tasks(plan), cores or _cores(r, plan)
    return plan.cycles * ceil_div(tasks, cores) * cores / tasks


def _finer(r: Request, plan: Plan) -> Request:
    """Asks for enough tasks. Panels narrow first, since smaller boxes read the weights more often."""
    tasks, cores, vectors = r.tasks(plan), _cores(r, plan), ceil_div(plan.panel, r.lanes)
    if plan.per_task > 1 and r.problem.groups == 1:  # a task has all the panels
        narrower, boxes = vectors, 2 if tasks > cores else ceil_div(cores, tasks)
    elif tasks > cores:
        narrower, boxes = max(vectors - 1, 1), 1 + (vectors <= 2)
    else:
        shortage = max(ceil_div(cores, tasks), 2)
        narrower = min(vectors, 2 if shortage <= 8 else 1)
        boxes = ceil_div(shortage * narrower, vectors)
    return r._replace(most_vectors=narrower, most_pixels=ceil_div(math.prod(plan.box), boxes))
