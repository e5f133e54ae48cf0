"""Programs that sum windows by shifts and apply one or both formulas, as a pipeline over whole periods of vectors."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from .._core.program import Program, Value, lower, read, schedule, to_float
from .formulas import TABLE_POWER
from .programs import Formula

LOOP_START, LOOP_END = -100, -101  # as in lrn.hpp
LATENCIES = {"add": 2, "mul": 3, "fma": 4, "div": 10, "sqrt": 14}  # cycles; others take about 5
PACES = (4, 3, 2.5, 2, 1, 0)  # steps in a cycle, for which a pipeline is laid out; best first


class Unit(NamedTuple):
    """Some periods, each of `parts` groups of `lanes` elements in every strand."""

    periods: int
    strands: int
    parts: int
    lanes: int

    @property
    def run(self) -> int:
        """Vectors in a strand."""
        return self.periods * self.parts


def _applied(formula: Formula, *inputs: Value) -> Formula:
    @cache
    def copy(x: Value) -> Value:
        if x.args:
            return Value(x.op, tuple(map(copy, x.args)), x.value, x.integer)
        return inputs[int(x.value)] if x.op == "input" else x

    return [*map(copy, formula)]


def _lane_sums(terms: list[Value], before: int, after: int, inner: int, lanes: int) -> list[Value]:
    """The windows along a period. Each run of taps is two of half its length, or a shorter one and a tap."""
    zeros = to_float(0)

    def moved(low: int, high: int, v: int, cells: int) -> Value:
        whole, part = divmod(cells * inner, lanes)
        first, second = run(low, high, v + whole), run(low, high, v + whole + 1) if part else zeros
        return first if not part or first is second is zeros else Value("input", (first, second), TABLE_POWER - part)

    @cache
    def run(low: int, high: int, v: int) -> Value:
        half, odd = divmod(high - low + 1, 2)
        if not half:
            return terms[v] if 0 <= v < len(terms) else zeros
        if odd and -low > high:
            own, other = run(low + 1, high, v), moved(0, 0, v, low)
        elif odd:
            own, other = run(low, high - 1, v), moved(0, 0, v, high)
        else:
            taps, cells = ((low, high - half), half) if high >= half else ((low + half, high), -half)
            own, other = run(*taps, v), moved(*taps, v, cells)
        return other if own is zeros else own if other is zeros else own + other

    return [run(-before, after, v) for v in range(len(terms))]


def _turns(
    stages: list[Formula], squares: bool, window: tuple[int, int, int], unit: Unit, pairs: bool
) -> dict[Value, int]:
    """A unit's outputs in the order of their numbers, and the turn at which each is due."""
    (before, after, inner), (periods, strands, parts, lanes) = window, unit
    vectors, together = strands * unit.run, 2 if pairs and parts == 1 and periods % 2 == 0 else 1
    outputs: dict[int, tuple[Value, int]] = {}
    for p in range(periods):
        places = [(strand * periods + p) * parts + part for strand in range(strands) for part in range(parts)]
        terms = [x * x if squares else x for x in map(read, places)]
        others = [read(2 * vectors + v) for v in places]
        for formula, (low, high) in zip(stages, ((before, after), (after, before)), strict=False):
            given = zip(_lane_sums(terms, low, high, inner, lanes), places, others, strict=True)
            found = [_applied(formula, total, read(vectors + v), other) for total, v, other in given]
            others, terms = [each[0] for each in found], [each[-1] for each in found]  # g and t
        for i, v in enumerate(places):
            turn = (p // together * len(places) + i) * together + p % together
            outputs |= {number * vectors + v: (value, turn) for number, value in enumerate(found[i])}
    return dict(outputs[number] for number in sorted(outputs))


def _overlapped(outputs: list[Value], due: dict[Value, float], unit: Unit) -> tuple[Program, int]:
    """A program for as many units as are under way at once. Its middle, which has every step once, can repeat."""
    vectors = unit.strands * unit.run
    units = 1 - math.floor(min(due.values()) / vectors)
    begins = {step: units - 1 + math.floor(turn / vectors) for step, turn in due.items()}  # rounds after its unit
    ends = {arg: 0 for step in due for arg in step.args if arg in due}
    for step in due:
        ends |= {arg: max(ends[arg], begins[step]) for arg in step.args if arg in due}
    order = sorted(due, key=lambda step: due[step] % vectors)
    copies: dict[tuple[Value, int], Value] = {}

    def made(x: Value, u: int) -> Value:
        """Inputs and constants are loaded at each use, which leaves the registers to the pipeline."""
        if x.op == "input" and not x.args:
            row, v = divmod(int(x.value), unit.run)
            return read((row * units + u) * unit.run + v)
        args = {arg: copies[arg, u] if arg in due else made(arg, u) for arg in x.args}
        return Value(x.op, tuple([args[arg] for arg in x.args]), x.value, x.integer)

    stored = {}
    for now in range(2 * units - 1):
        if now in (units - 1, units):
            for step, end in ends.items():
                for u in range(now - end, now - begins[step]):
                    copies[step, u] = Value("input", (copies[step, u],), LOOP_START if now < units else LOOP_END)
        for step in order:
            if 0 <= (u := now - begins[step]) < units:
                stored[step, u] = copies[step, u] = made(step, u)
    rows = [outputs[first : first + unit.run] for first in range(0, len(outputs), unit.run)]
    return lower([stored[output, u] for row in rows for u in range(units) for output in row]), units


def choices(
    stages: list[Formula], squares: bool, window: tuple[int, int, int], unit: Unit, pairs: bool, loops: bool
) -> Iterator[tuple[Program, int]]:
    """Programs and their counts of units, best first: each step comes as late as its users allow, and a faster pace
    takes more registers. With `pairs`, two results that are adjacent in memory come together.
    """
    turns = _turns(stages, squares, window, unit, pairs)
    steps = [value for value in schedule([*turns]) if (value.args and value.op != "output") or value in turns]
    for pace in PACES:
        due: dict[Value, float] = dict.fromkeys(steps, math.inf) | turns
        for step in reversed(steps):
            for arg in filter(due.__contains__, step.args):
                lead = LATENCIES.get(arg.op, 5) * pace * unit.strands * unit.run / len(steps)
                due[arg] = min(due[arg], due[step] - lead)
        if not loops:  # squeezed into one round
            first, last = min(due.values()), max(due.values())
            due = {step: (turn - first) / (last - first + 1) for step, turn in due.items()}
        with suppress(ValueError):  # more slots than any back end has
            yield _overlapped([*turns], due, unit)
