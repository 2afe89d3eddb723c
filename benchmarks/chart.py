"""Draw the README's chart: python benchmarks/chart.py FIGURES.json CHART.svg, from `attention.py --json`."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures: Path, chart: Path) -> None:
    run = json.loads(figures.read_text())
    name, results = next(iter(run["ops"].items()))
    groups = {workload: [row] for workload, row in results["workloads"].items()}
    groups |= {workload: [row] for workload, row in results.get("shared", {}).items()}
    groups |= {f"{len(steps)} samples of {log}": steps for log, steps in results["samples"].items()}
    ratios = [
        statistics.geometric_mean(row["FlashAttention-3"] / row["nojit"] for row in rows) for rows in groups.values()
    ]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nojit"})
    figure, axes = plt.subplots(figsize=(8, 0.9 + 0.27 * len(groups)), layout="constrained")
    axes.bar_label(axes.barh(list(groups), ratios, color="#2a6fbb"), fmt="%.2fx", padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(xlim=(0, max(ratios) * 1.12), xlabel="speed over FlashAttention-3, cache write included on both sides")
    axes.set_title(f"{name} on {run['device']}", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
