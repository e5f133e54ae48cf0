"""Rounding counts, and cutting them into parts."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def odd_lines(count: int, line: int) -> int:
    """Rounds up to an odd number of cache lines, of `line` elements each. Rows so far apart use every set of L1."""
    return (ceil_div(count, line) | 1) * line


def even_part(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, of the fewest nearly equal parts of at most `most` that cover `total`."""
    units = max(ceil_div(total, unit), 1)
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit


def part_sizes(total: int, part: int) -> tuple[int, int]:
    """Of the first and the last of the parts that cover `total`."""
    return min(total, part), total % part or part
