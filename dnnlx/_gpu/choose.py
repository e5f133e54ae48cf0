"""Lists the plans that fit a device, and chooses the cheapest."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, prod

from .._core.sizes import ceil_div, round_up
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
    heights, widths = (
        range(1, min(axis.grid, most) + 1) if axis.adjacent else [1]
        for axis, most in ((h, 8), (w, 16 if problem.x.strides[4] == 1 else 8))
    )
    for tile in product(heights, widths):
        for images in (1, 2, 4, 8) if tile == (h.grid, w.grid) else (1,):
            plan = Plan(problem, target, "depthwise", merge=problem.groups, bk=4, tile=tile, images=images)
            if (
                images <= problem.batch
                and images * prod(tile) <= 32
                and images * prod(plan.window) <= MOST_UNROLLED_LOADS
            ):
                yield plan


def first_layer_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    _, h, w = problem.axes
    even = (round_up(ceil_div(w.grid, ceil_div(w.grid, most)), gcd(w.grid, 4)) for most in (32, 128, 1024))
    for unit, bn, pieces, width, points in product(
        target.multipliers, (16, 32, 64), (1, 2), sorted({min(w.grid, 16), *even}), (64, 128, 256, 512, 1024)
    ):
        if points >= width:
            tile = min(h.grid, points // width), width
            images = min(problem.batch, points // prod(tile)) if tile == (h.grid, w.grid) else 1
            yield Plan(problem, target, "first", unit, pieces=pieces, bn=bn, resident=True, tile=tile, images=images)


def may_use_strips(plan: Plan) -> bool:
    # Tap by tap, copies of single bytes are slow, and so are any that narrow products cannot hide.
    needed = plan.x_vector == plan.x_points == 1 or (plan.x_vector > 1 and plan.columns <= 32)
    alternates = plan.unit != "wgmma" or plan.bk > 32  # between two sets of registers, within a step
    return needed and alternates and plan.problem.padding_mode == "zeros" and plan.problem.axes[2].size > 0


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
                if may_use_strips(plan):
                    yield replace(plan, in_strips=True, resident=True)
                    yield from (replace(plan, in_strips=True, stages=n) for n in depths[:2] if plan.terms > n * bk)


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
