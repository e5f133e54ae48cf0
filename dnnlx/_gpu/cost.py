"""Ranks plans by the time of one multiprocessor, in rough cycles.

A plan's blocks keep the instruction issue, the multiplier and shared memory busy, and each also waits on its own
loads and barriers, which other blocks can hide. The constants are fitted to the order of plans timed on an H100.
"""

from math import prod
from typing import NamedTuple

from .._core.sizes import ceil_div
from .plan import Plan

PRODUCTS_PER_CYCLE = {"dot": 256, "mma": 1900, "wgmma": 4096}
SHARED_BYTES_PER_CYCLE = 150
CYCLES_PER_INSTRUCTION = 1.8  # of a warp that runs alone
LOAD_CYCLES, BARRIER_CYCLES, BAND_CYCLES = 1400, 54, 170
# Instructions of a thread: for a block, a step of the GEMM, a copy of input, a word of a patch, a row of results.
PER_BLOCK, PER_STEP, PER_COPY, PER_WORD, PER_ROW = 120, 120, 25, 8, 28
# With strips: for a tile, a step that copies weights, the address of a row, and a copy of input.
PER_STRIP, PER_STRIP_STEP, PER_ADDRESS, PER_STRIP_COPY = 310, 70, 24, 80
# Where channels come first: for 16 loads, for each chunk made of them, and for the exchange of a run.
PER_GATHER, PER_CHUNK, PER_EXCHANGE = 58, 23, 9
GATHER_CYCLES, STRIP_CYCLES = 3200, 3150  # the wait for such loads, in a step and in a strip
LOAD_REQUEST_CYCLES, STORE_REQUEST_CYCLES, LINE_CYCLES = 1.7, 4.7, 3.5  # for each cache line that a warp touches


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
    per_value = plan.problem.epilogue.length + 1 + 8 / plan.run + plan.exchanges * PER_EXCHANGE / plan.y_points
    return 2 * plan.pieces * (PER_ROW + plan.bn / 4 * per_value)


def scattering(plan: Plan) -> float:
    """The cycles of a tile's stores, unless they are of whole runs."""
    together = 32 * plan.y_points if plan.exchanges else 8
    return 0 if plan.y_vector else STORE_REQUEST_CYCLES * plan.bm * plan.bn / together


def gathering(plan: Plan, inputs: float) -> tuple[float, float]:
    """A thread's instructions, and the cycles of memory, to fetch so many bytes of which no channels lie together."""
    loads = inputs / plan.x_points
    return (PER_GATHER * loads + PER_CHUNK * inputs) / 16 / plan.threads, LOAD_REQUEST_CYCLES * loads / 32


def gemm(plan: Plan) -> Work:
    share = prod(axis.kernel / (axis.taps * axis.phases) for axis in plan.problem.axes) if plan.skips_steps else 1
    steps, ahead = share * plan.terms / plan.bk, max(1, plan.stages - 1 - (plan.unit == "wgmma"))
    inputs = plan.strip.length * plan.ic_padded if plan.in_strips else share * plan.terms * plan.bm
    weights = share * plan.terms * plan.bn / (plan.walks if plan.resident else 1)
    loop, multiplying, moving = products(plan, share, inputs + weights)
    loop += 3 * weights / 16 / plan.threads
    rest = storing(plan) + PER_BLOCK / plan.walks + plan.pieces * plan.bn * (plan.warps_k - 1)
    gathers, per_copy = plan.x_vector == 1, PER_STRIP_COPY if plan.in_strips else PER_COPY
    copying, requests = gathering(plan, inputs) if gathers else (per_copy * inputs / plan.x_vector / plan.threads, 0)
    moving += requests + scattering(plan)
    if plan.in_strips:  # nothing overlaps their copying, and with resident weights a step waits for nothing
        addresses = steps if plan.ic_padded % plan.bk == 0 else steps * plan.bk / 32 / plan.warps_k
        steps *= not plan.resident
        loop, rest = loop + PER_STRIP_STEP * steps + PER_ADDRESS * plan.pieces * addresses, rest + copying + PER_STRIP
        rounds = inputs / (16 * (plan.x_points if gathers else 4) * plan.strip_loads * plan.threads)
        waiting, before = LOAD_CYCLES * steps / ahead, STRIP_CYCLES * max(rounds, 1)
    else:
        loop += copying + PER_STEP * steps
        waiting, before = steps * (GATHER_CYCLES if gathers else LOAD_CYCLES / ahead), 0
    issuing = CYCLES_PER_INSTRUCTION * loop + BARRIER_CYCLES * steps
    alone = before + blend(waiting, issuing, multiplying, moving) + LOAD_CYCLES / plan.walks
    return Work(loop + rest, multiplying, moving, alone + rest * max(CYCLES_PER_INSTRUCTION, plan.warps_m / 4))


def first(plan: Plan) -> Work:
    passes, words = ceil_div(plan.images * prod(plan.tile), plan.bm), ceil_div(plan.patch, plan.threads)
    instructions, multiplying, moving = products(plan, passes, plan.bn * plan.terms + 4 * plan.patch)
    instructions += passes * (plan.pieces * plan.terms / 8 + storing(plan)) + PER_WORD * words + PER_BLOCK
    alone = CYCLES_PER_INSTRUCTION * instructions + LOAD_CYCLES * ceil_div(words, 8) + multiplying
    return Work(instructions, multiplying, moving + passes * scattering(plan), alone)


def depthwise(plan: Plan) -> Work:
    (rows, columns), points = plan.window, plan.images * prod(plan.tile)
    bands = plan.terms / plan.taps_w_padded / plan.band
    loads = columns if plan.x_vector > 1 else 4 * ceil_div(columns + plan.x_points - 1, plan.x_points)
    instructions = PER_BLOCK + plan.images * bands * rows * (loads + 1.5 * plan.tile[1] * plan.taps_w_padded)
    instructions += points * (plan.terms + 8 + 4 * plan.problem.epilogue.length)
    accesses = plan.images * bands * rows * loads + 4 * points / plan.y_points
    lines = 1 + points / 4 if plan.point_words == 1 else 0  # neighbouring threads are then a tile apart
    moving = LINE_CYCLES * lines * accesses * plan.threads / 32
    return Work(instructions, 0, moving, CYCLES_PER_INSTRUCTION * instructions + BAND_CYCLES * bands)


def cost(plan: Plan) -> float:
    work = {"gemm": gemm, "first": first, "depthwise": depthwise}[plan.kernel](plan)
    blocks = ceil_div(plan.blocks, plan.target.units)
    tiles, together = blocks * plan.walks, min(blocks, plan.blocks_per_unit)
    busy = blend(work.instructions * plan.threads / 128, work.multiplying, work.moving)
    return blend(tiles * busy, tiles / together**0.7 * work.alone)  # each further block hides less
