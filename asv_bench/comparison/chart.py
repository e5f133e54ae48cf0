"""A dot for each problem and a bar at each family's geometric mean."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from . import report

LEAST, MOST = 0.25, 16  # ratios beyond these are drawn at the edge
FASTER, SLOWER = "#2a78b5", "#d1495b"


def draw(panels: dict[str, dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        families = report.summaries(results["rows"])
        for place, family in enumerate(families):
            ratios = np.clip(family.ratios, LEAST, MOST)
            heights = place + np.linspace(-0.2, 0.2, len(ratios))
            axes.scatter(ratios, heights, 12, np.where(ratios < 1, SLOWER, FASTER), alpha=0.6, linewidths=0)
            axes.vlines(np.clip(family.mean, LEAST, MOST), place - 0.38, place + 0.38, "black", linewidth=2)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set_xticks([LEAST, 0.5, 1, 2, 4, 8, MOST], [f"≤{LEAST}", "0.5", "1", "2", "4", "8", f"≥{MOST}"])
        axes.set_yticks(range(len(families)), [family.family for family in families])
        axes.set(
            title=title, xlabel="fastest peer's time / dnnlx's (bar: geometric mean)", ylim=(len(families) - 0.4, -0.6)
        )
        axes.set_xlim(LEAST / 1.1, MOST * 1.1)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(results["machine"])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dnnlx"}):
        figure.savefig(file, metadata={"Date": None})
