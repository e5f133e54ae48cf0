"""Reads saved results. A ratio is the fastest peer's time over dnnlx's; a wrong or failed result scores 0."""

import math
from collections import Counter
from typing import Any, NamedTuple

from . import limits

Row = dict[str, Any]


class Summary(NamedTuple):
    family: str
    ratios: list[float]

    @property
    def mean(self) -> float:
        return math.prod(ratio ** (1 / len(self.ratios)) for ratio in self.ratios)

    @property
    def slower(self) -> int:
        return sum(ratio < 1 for ratio in self.ratios)

    def __str__(self) -> str:
        return f"geometric mean {self.mean:.2f}, worst {min(self.ratios):.2f}, slower than a peer on {self.slower}"


def ranked_peers(row: Row) -> list[tuple[float, str]]:
    return sorted((seconds, name) for name, seconds in row["seconds"].items() if seconds and name != "dnnlx")


def ratio(row: Row) -> float | None:
    """None if no peer solves the problem."""
    if row.get("right") is False or not row["seconds"].get("dnnlx"):
        return 0.0
    return next((seconds / row["seconds"]["dnnlx"] for seconds, _ in ranked_peers(row)), None)


def summaries(rows: list[Row]) -> list[Summary]:
    families: dict[str, list[float]] = {}
    for row in rows:
        if (value := ratio(row)) is not None:
            families.setdefault(row["family"], []).append(value)
    return [Summary(*item) for item in families.items()]


def overall(rows: list[Row]) -> Summary:
    """LRN is left out: peers are so slow at it that it would flatter the mean."""
    counted = (family for family in summaries(rows) if not family.family.startswith("lrn"))
    return Summary("all but LRN", [value for family in counted for value in family.ratios])


def describe(row: Row, machine_limits: dict) -> str:
    ours, value = row["seconds"].get("dnnlx"), ratio(row)
    facts = ["WRONG"] * (row.get("right") is False)
    if ours:
        facts.append(f"dnnlx {ours * 1e6:.1f} us, {row['impl']}")
    if ours and row["bytes"]:
        least, limit = limits.floor(machine_limits, row["dtype"], row["flops"], row["bytes"])
        facts.append(f"{least / ours:.0%} of the {limit} limit")
    facts.append(", ".join(f"{name} {seconds * 1e6:.1f}" for seconds, name in ranked_peers(row)[:3]) or "no peer")
    facts += [f"{name} FAILED: {error}" for name, error in row["errors"].items()]
    return f"{'     -' if value is None else f'{value:5.2f}x'} {row['problem']}\n       {' | '.join(facts)}"


def describe_limits(machine_limits: dict) -> str:
    peaks = ", ".join(f"{dtype} {rate / 1e9:.0f}" for dtype, rate in machine_limits["flops"].items())
    rates = [rate / 1e9 for _, rate in machine_limits["bandwidth"]]
    return f"Limits in GFLOP/s: {peaks}; copies at {rates[-1]:.0f} GB/s in memory and up to {max(rates):.0f} in cache"


def text(results: dict[str, Any], worst: int | None = None) -> str:
    """The problems, worst first, and then each family."""
    rows, machine_limits = results["rows"], results["limits"]
    ordered = sorted(rows, key=lambda row: math.inf if ratio(row) is None else ratio(row))
    lines = [describe(row, machine_limits) for row in ordered[:worst]]
    lines += ["", results["machine"], describe_limits(machine_limits)]
    lines.append(f"{'family':<24}{'count':>6}{'mean':>8}{'worst':>8}{'under 1':>9}")
    for s in (*summaries(rows), overall(rows)):
        if s.ratios:
            lines.append(f"{s.family:<24}{len(s.ratios):>6}{s.mean:>8.2f}{min(s.ratios):>8.2f}{s.slower:>9}")
    if failures := Counter(name for row in rows for name in row["errors"]):
        lines.append("Failures: " + ", ".join(f"{name} {count}" for name, count in failures.items()))
    return "\n".join(lines)
