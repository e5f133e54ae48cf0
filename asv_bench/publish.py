"""Measures every suite, and rewrites the figures in README.md and docs/performance.md and the chart beside it.

Other options, such as --seed, --count, --rounds and --reuse, go to compare.py.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import compare
from comparison import chart, report

ROOT = Path(__file__).parents[1]
RESULTS = compare.RESULTS / "published"
SLOWEST = 10  # problems of the sweep to name


def table(header: str, rows: list[list[Any]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def families(results: dict[str, Any]) -> str:
    summaries = [*report.summaries(results["rows"]), report.overall(results["rows"])]
    rows = [[s.family, len(s.ratios), f"{s.mean:.2f}", f"{min(s.ratios):.2f}", s.slower] for s in summaries]
    return table("Family, Problems, Geometric mean, Worst, Slower than a peer", rows)


def problems(rows: list[report.Row]) -> str:
    def milliseconds(seconds: float | None) -> str:
        return f"{seconds * 1e3:.3g}" if seconds else "failed"

    def cells(row: report.Row) -> list[str]:
        peers = ", ".join(f"{name} {milliseconds(seconds)}" for seconds, name in report.ranked_peers(row)[:3])
        return [f"`{row['problem']}`", milliseconds(row["seconds"].get("dnnlx")), peers, f"{report.ratio(row):.2f}"]

    return table("Problem, dnnlx (ms), Peers (ms), Ratio", [cells(row) for row in rows])


def sections(standard: dict[str, Any], sweep: dict[str, Any], applications: dict[str, Any]) -> dict[str, str]:
    raced = sorted((row for row in sweep["rows"] if report.ratio(row) is not None), key=report.ratio)
    fixed, drawn = report.overall(standard["rows"]), report.overall(sweep["rows"])
    return {
        "headline": (
            f"Measured on {sweep['machine']}, as the fastest peer's time over dnnlx's, without LRN:\n\n"
            f"- {len(fixed.ratios)} standard problems: {fixed}.\n"
            f"- {len(drawn.ratios)} problems drawn at random: {drawn}."
        ),
        "chart": "![Each problem's ratio, by family](performance.svg)",
        "standard": families(standard),
        "sweep": f"Seed {sweep['seed']}. {report.describe_limits(sweep['limits'])}.\n\n{families(sweep)}",
        "slowest": problems(raced[:SLOWEST]),
        "applications": problems([row for row in applications["rows"] if report.ratio(row) is not None]),
    }


def fill(page: Path, texts: dict[str, str]) -> None:
    """Replaces what lies between `<!-- NAME -->` and `<!-- end -->`."""
    marked = re.compile(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->")
    text = marked.sub(lambda found: f"<!-- {found[1]} -->\n{texts[found[1]]}\n\n<!-- end -->", page.read_text("utf-8"))
    page.write_text(text, "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--saved", nargs="*", choices=compare.SUITES, help="keep these suites' last results (none: all)"
    )
    args, others = parser.parse_known_args()
    kept = () if args.saved is None else args.saved or compare.SUITES
    options = ["--results", str(RESULTS), "--worst", str(SLOWEST), *others]
    failures = [compare.main([suite, *options]) for suite in compare.SUITES if suite not in kept]
    results = {suite: json.loads((RESULTS / f"{suite}.json").read_text()) for suite in compare.SUITES}
    panels = {"Standard problems": results["standard"], "Drawn problems": results["sweep"]}
    chart.draw(panels, ROOT / "docs/performance.svg")
    for page in ("README.md", "docs/performance.md"):
        fill(ROOT / page, sections(**results))
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
