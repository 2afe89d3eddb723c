"""Draw each axis: its traffic with the buckets' edges, and padding against the number of buckets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nojit_aot.buckets.axis import AxisBuckets

_BARS, _SHORTEST_CURVE = 120, 16


def draw(choices: Sequence[AxisBuckets], path: Path) -> None:
    """Draw a row for each of `choices`, in the image format that the suffix of `path` names."""
    figure = Figure(figsize=(11, 3.2 * len(choices)), layout="constrained")
    rows = figure.subplots(len(choices), 2, squeeze=False, width_ratios=[2, 1])
    for choice, (left, right) in zip(choices, rows, strict=True):
        _draw_traffic(left, choice)
        _draw_padding(right, choice)
    figure.savefig(path, dpi=120)


def _draw_traffic(axes: Axes, choice: AxisBuckets) -> None:
    sizes = np.maximum(list(choice.counts), 1)
    # Bars hold whole sizes, and end at the buckets' edges.
    ends = np.union1d(np.geomspace(sizes.min(), sizes.max(), _BARS).round(), choice.buckets)
    edges = np.append(min(sizes.min(), ends[0]) - 0.5, ends + 0.5)
    axes.hist(sizes, edges.tolist(), weights=list(choice.counts.values()), color="0.65")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.10g}"))
    for bound in choice.buckets:
        axes.axvline(bound + 0.5, color="C0", linewidth=1)
    axes.secondary_xaxis("top").set_xticks(choice.buckets, map(str, choice.buckets), color="C0", rotation=90)
    axes.set(xlabel=choice.axis, ylabel="calls")


def _draw_padding(axes: Axes, choice: AxisBuckets) -> None:
    counts, chosen, baseline = zip(*choice.padding_curve(max(_SHORTEST_CURVE, len(choice.buckets))), strict=True)
    axes.plot(counts, baseline, ".-", color="0.5", label="powers of two")
    axes.plot(counts, chosen, ".-", color="C0", label="chosen")
    axes.axvline(len(choice.buckets), color="C0", linewidth=1, linestyle=":")
    axes.set_yscale("symlog", linthresh=0.1)
    axes.set_ylim(0, 1.5 * max(*baseline, *chosen, 0.1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel="buckets", ylabel=f"padding of {choice.axis}")
    axes.legend(frameon=False)
