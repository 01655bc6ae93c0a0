"""Draws the README's chart from what `collectives.py --save` wrote: chart.py RESULTS OUTPUT."""

import json
import statistics
import sys
from pathlib import Path

from collectives import SCENARIOS, compute_speedup
from harness.formatting import format_size
from matplotlib.figure import Figure

PLOTTED_SCENARIOS = ("pooled", "pooled-rewritten", "ordinary", "rewritten")


def main(results: str, output_path: str) -> None:
    cells = json.loads(Path(results).read_text())
    sizes = sorted({cell["bytes"] for cell in cells})
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in PLOTTED_SCENARIOS:
        scenario = SCENARIOS[name]
        means = [
            statistics.geometric_mean(
                compute_speedup(cell) for cell in cells if (cell["scenario"], cell["bytes"]) == (name, size)
            )
            for size in sizes
        ]
        style = "o--" if scenario.mode.rewrites else "o-"
        axes.plot(
            sizes,
            means,
            style,
            color="C0" if scenario.mode.pooled else "C1",
            markersize=4,
            label=scenario.title,
        )
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(sizes, [format_size(size) for size in sizes])
    axes.minorticks_off()
    axes.set(xlabel="Bytes a rank", ylabel="Fastest peer's time over ours", ylim=0)
    axes.set_title(
        "Nine collectives on 2 CPU ranks, against the best of Open MPI, Intel MPI and Gloo", fontsize=10
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
