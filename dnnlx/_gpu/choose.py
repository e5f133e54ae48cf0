"""Lists the plans that fit a device, and chooses the cheapest."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from .._core.panels import ceil_div, round_up
from .cost import cost
from .plan import Plan, Target
from .problem import Problem

#: For each unit: (warps_m, warps_k, pieces), tile widths, step lengths and stages.
GEMM_SHAPES = {
    "dot": ([(1, 4, 1), (2, 1, 1), (4, 1, 1), (4, 1, 2), (8, 1, 2)], (16, 32, 64), (32, 64), (2,)),
    "mma": (
        [(1, 4, 1), (1, 8, 1), (2, 2, 1), (2, 4, 1), (4, 1, 1), (4, 1, 2), (8, 1, 2)],
        (16, 32, 64, 128),
        (64, 128, 256, 512),
        (3, 4),
    ),
    "wgmma": (
        [(4, 1, 1), (4, 1, 2), (8, 1, 1), (8, 1, 2), (12, 1, 1)],
        (16, 32, 64, 128, 256),
        (32, 64, 128),
        (3, 4, 5),
    ),
}
MOST_UNROLLED_LOADS = 256


def depthwise_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    _, h, w = problem.axes
    heights, widths = (range(1, min(axis.grid, 8) + 1) if axis.adjacent else [1] for axis in (h, w))
    for tile in product(heights, widths):
        plan = Plan(problem, target, "depthwise", merge=problem.groups, bk=4, tile=tile)
        if prod(tile) <= 32 and prod(plan.window) <= MOST_UNROLLED_LOADS:
            yield plan


def first_layer_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    _, h, w = problem.axes
    widths = sorted({min(w.grid, 16), *(ceil_div(w.grid, ceil_div(w.grid, most)) for most in (32, 128, 1024))})
    for unit, bn, pieces, width, points in product(
        target.multipliers, (16, 32, 64), (1, 2), widths, (64, 128, 256, 512, 1024)
    ):
        if points >= width:
            tile = min(h.grid, points // width), width
            yield Plan(problem, target, "first", unit, pieces=pieces, bn=bn, resident=True, tile=tile)


def gemm_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    # Narrow groups are merged, with zeros between them, until they fill a 32-byte sector of memory.
    merges = [m for m in range(1, 33) if problem.groups % m == 0 and (m == 1 or m * problem.ic <= 64)]
    merge = min(merges, key=lambda m: round_up(m * problem.ic, 32) * round_up(m * problem.oc, 32) / m)
    for unit in target.multipliers:
        shapes, widths, lengths, depths = GEMM_SHAPES[unit]
        for (warps_m, warps_k, pieces), bn, bk in product(shapes, widths, lengths):
            plan = Plan(problem, target, "gemm", unit, merge, warps_m, warps_k, pieces, bn, bk)
            if warps_m > 8 and bn < 128:  # three warpgroups pay only on wide tiles
                continue
            if bk % (warps_k * (16 if unit == "dot" else 32)) == 0 and bn < 2 * max(plan.columns, 16):
                for stages in depths:
                    yield (streamed := replace(plan, stages=stages))
                    if streamed.walkers < streamed.row_tiles or streamed.terms < stages * bk:
                        yield replace(streamed, resident=True)


def candidates(problem: Problem, target: Target) -> list[Plan]:
    """The plans of the most special kernel that has any."""
    kinds = {
        depthwise_plans: problem.ic == 1 and problem.groups > 1,
        first_layer_plans: problem.ic <= 4 and problem.groups == 1,
        gemm_plans: True,
    }
    for kind, applies in kinds.items():
        if applies and (plans := [plan for plan in kind(problem, target) if plan.fits]):
            return plans
    raise RuntimeError(f"the device has too little local memory or too small work-groups: {target}")


def choose(problem: Problem, target: Target) -> Plan:
    return min(candidates(problem, target), key=cost)
