"""Turns a formula for one vector into a program for several: along a row, or in a stack of neighbouring rows."""

from collections.abc import Callable
from functools import cache

from .._core.program import Program, Value, lower, read, schedule

SKEW = 2  # steps of a program by which each vector follows the last
MOST_CONSTANTS = 8  # that can wait in registers for the later vectors; with more, all go in step

Reader = Callable[[int], Value]  # of a row
Formula = list[Value]  # its outputs; input 0 is the sum


def _staggered(formula: Formula, vectors: int, given: Callable[[int, int], Value]) -> list[Value]:
    """The outputs for several vectors, each some steps behind the last, which hides latency. They share constants.

    `given(i, v)` is input i of vector v.
    """
    values = [value for value in schedule(formula) if value.op != "output"]
    steps = [value for value in values if value.args]
    copies = [
        {x: given(int(x.value), v) if x.op == "input" and not x.args else x for x in values} for v in range(vectors)
    ]
    skew = SKEW * (sum(value.op == "constant" for value in values) <= MOST_CONSTANTS)
    for _, v, number in sorted((number + skew * v, v, number) for v in range(vectors) for number in range(len(steps))):
        step = steps[number]
        copies[v][step] = Value(step.op, tuple(copies[v][arg] for arg in step.args), step.value, step.integer)
    return [copy[output] for output in formula for copy in copies]


def along_row(formula: Formula, vectors: int) -> Program:
    sums = [read(v) for v in range(vectors)]
    return lower(_staggered(formula, vectors, lambda i, v: read(i * vectors + v) if i else sums[v]), *sums)


def _total(term: Callable[[int], Value], low: int, high: int) -> Value:
    middle = (low + high) // 2
    return term(low) if low == middle else _total(term, low, middle) + _total(term, middle, high)


def _window_sums(term: Callable[[int], Value], rows: int, halo: int) -> list[Value]:
    """Neighbouring windows share a core. Each is the core and the terms before it, plus the terms after it."""
    sums: list[Value] = []
    for first in range(0, rows, halo + 1):
        last = min(first + halo, rows - 1)
        group = [_total(term, last, first + halo + 1)]
        for row in reversed(range(first, last)):
            group.insert(0, group[0] + term(row))
        later = None
        for row in range(first + 1, last + 1):
            later = later + term(row + halo) if later else term(row + halo)
            group[row - first] += later
        sums += group
    return sums


def _stacked(formula: Formula, squares: bool, rows: int, before: int, after: int, source: Reader) -> list[Value]:
    def given(number: int, v: int) -> Value:
        if number == 1 and squares:
            return source(before + v)
        return read(1 + halo + number * rows + v) if number else sums[v]

    halo = before + after
    sums = _window_sums(lambda row: (x := source(row)) * x if squares else source(row), rows, halo)
    return _staggered(formula, rows, given)


def _reader(keeps: bool) -> Reader:
    return (cache if keeps else lambda f: f)(lambda row: read(1 + row))


def stacked(formula: Formula, squares: bool, rows: int, before: int, after: int, keeps: bool) -> Program:
    """Its arrays are the rows that the windows cover, and then `rows` for each of the formula's.

    If it `keeps` them in registers, rows of x are read but once.
    """
    return lower(_stacked(formula, squares, rows, before, after, _reader(keeps)))


def both_stages(first: Formula, second: Formula, rows: int, before: int, after: int, keeps: bool) -> Program:
    """The gradient of a stack, `before` rows behind its g and t.

    It reads as `stacked` does, and then the earlier rows of t and of g. It writes the rows of t and of g that later
    stacks need, in the places of the earliest, and then dx.
    """
    halo, x = before + after, _reader(keeps)
    terms = _stacked(first, True, rows, before, after, x)
    g, t = terms[:rows], terms[rows:]
    old = cache(lambda row: read(1 + halo + 3 * rows + row))
    sums = _window_sums(lambda row: old(row) if row < halo else t[row - halo], rows, halo)

    def given(number: int, v: int) -> Value:
        if number < 2:
            return x(v) if number else sums[v]
        return old(halo + v) if v < before else g[v - before]

    replaced = map(old, [*range(min(halo, rows)), *range(halo, halo + min(before, rows))])
    outputs = [*t[max(rows - halo, 0) :], *g[max(rows - before, 0) :], *_staggered(second, rows, given)]
    return lower(outputs, *replaced)
