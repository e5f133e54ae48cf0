"""Ranks plans by the time of one multiprocessor, in rough cycles.

A plan's blocks keep the instruction issue, the multiplier and shared memory busy, and each also waits on its own
loads and barriers, which other blocks can hide. The constants are fitted to the order of plans timed on an H100.
"""

from math import prod
from typing import NamedTuple

from .._core.panels import ceil_div
from .plan import Plan

PRODUCTS_PER_CYCLE = {"dot": 256, "mma": 1900, "wgmma": 4096}
SHARED_BYTES_PER_CYCLE = 150
CYCLES_PER_INSTRUCTION = 1.8  # of a warp that runs alone
LOAD_CYCLES, BARRIER_CYCLES, BAND_CYCLES = 1400, 54, 170
# Instructions of a thread: for a block, a step of the GEMM, a copy of input, a word of a patch, a row of results.
PER_BLOCK, PER_STEP, PER_COPY, PER_WORD, PER_ROW = 120, 120, 25, 8, 28


class Work(NamedTuple):
    """What one tile takes."""

    instructions: float  # of a thread
    multiplying: float  # cycles
    moving: float  # cycles of shared memory
    alone: float  # cycles from start to end, with the multiprocessor to itself


def blend(*times: float) -> float:
    """The time of things that overlap, though never fully."""
    return float(sum(time**1.4 for time in times) ** (1 / 1.4))


def products(plan: Plan, share: float, fetched: float) -> tuple[float, float, float]:
    """The first three of `Work`, for a share of a tile's products and the bytes fetched for them."""
    count = share * plan.bm * plan.bn * plan.terms
    rows = 64 if plan.unit == "wgmma" else 16 * plan.pieces  # that one read of the weights serves
    read = count / rows + count / plan.bn
    instructions = {"dot": count / 4 + read / 3, "mma": count / 128 + read / 16, "wgmma": count / plan.bn / 4}[
        plan.unit
    ]
    moved = read * (2 if plan.unit == "dot" else 1) + 1.5 * fetched
    return instructions / plan.threads, count / PRODUCTS_PER_CYCLE[plan.unit], moved / SHARED_BYTES_PER_CYCLE


def storing(plan: Plan) -> float:
    """A thread's instructions to finish a tile."""
    return 2 * plan.pieces * (PER_ROW + plan.bn / 4 * (plan.problem.epilogue.length + 1 + 8 / plan.run))


def gemm(plan: Plan) -> Work:
    share = prod(axis.kernel / (axis.taps * axis.phases) for axis in plan.problem.axes) if plan.skips_steps else 1
    steps, ahead = share * plan.terms / plan.bk, plan.stages - 1 - (plan.unit == "wgmma")
    inputs = share * plan.terms * plan.bm
    weights = share * plan.terms * plan.bn / (plan.walks if plan.resident else 1)
    loop, multiplying, moving = products(plan, share, inputs + weights)
    loop += (PER_COPY * inputs / max(plan.x_vector, 4) + 3 * weights / 16) / plan.threads + PER_STEP * steps
    rest = storing(plan) + PER_BLOCK / plan.walks + plan.pieces * plan.bn * (plan.warps_k - 1)
    issuing = CYCLES_PER_INSTRUCTION * loop + BARRIER_CYCLES * steps
    alone = blend(LOAD_CYCLES * steps / ahead, issuing, multiplying, moving) + LOAD_CYCLES / plan.walks
    return Work(loop + rest, multiplying, moving, alone + rest * max(CYCLES_PER_INSTRUCTION, plan.warps_m / 4))


def first(plan: Plan) -> Work:
    passes, words = ceil_div(prod(plan.tile), plan.bm), ceil_div(plan.patch, plan.threads)
    instructions, multiplying, moving = products(plan, passes, plan.bn * plan.terms + 4 * plan.patch)
    instructions += passes * (plan.pieces * plan.terms / 8 + storing(plan)) + PER_WORD * words + PER_BLOCK
    alone = CYCLES_PER_INSTRUCTION * instructions + LOAD_CYCLES * ceil_div(words, 8) + multiplying
    return Work(instructions, multiplying, moving, alone)


def depthwise(plan: Plan) -> Work:
    rows, columns = plan.window
    bands = plan.terms / plan.taps_w_padded / plan.band
    instructions = PER_BLOCK + bands * rows * (columns + 1.5 * plan.tile[1] * plan.taps_w_padded)
    instructions += prod(plan.tile) * (plan.terms + 8 + 4 * plan.problem.epilogue.length)
    return Work(instructions, 0, 0, CYCLES_PER_INSTRUCTION * instructions + BAND_CYCLES * bands)


def cost(plan: Plan) -> float:
    work = {"gemm": gemm, "first": first, "depthwise": depthwise}[plan.kernel](plan)
    blocks = ceil_div(plan.blocks, plan.target.units)
    tiles, together = blocks * plan.walks, min(blocks, plan.blocks_per_unit)
    busy = blend(work.instructions * plan.threads / 128, work.multiplying, work.moving)
    return blend(tiles * busy, tiles / together**0.7 * work.alone)  # each further block hides less
