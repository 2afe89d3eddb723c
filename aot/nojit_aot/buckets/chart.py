"""Draw each axis: its traffic with the buckets' edges, and padding against the number of buckets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nojit_aot.buckets.axis import AxisPlan

_BARS, _SHORTEST_CURVE = 120, 16


def draw(plans: Sequence[AxisPlan], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2 * len(plans)), layout="constrained")
    rows = figure.subplots(len(plans), 2, squeeze=False, width_ratios=[2, 1])
    for plan, (left, right) in zip(plans, rows, strict=True):
        _draw_traffic(left, plan)
        _draw_curve(right, plan)
    figure.savefig(path, dpi=120)


def _draw_traffic(axes: Axes, plan: AxisPlan) -> None:
    sizes = np.maximum(list(plan.counts), 1)
    # Bars hold whole sizes, and end at the buckets' edges.
    ends = np.union1d(np.geomspace(sizes.min(), sizes.max(), _BARS).round(), plan.buckets)
    edges = np.append(min(sizes.min(), ends[0]) - 0.5, ends + 0.5)
    axes.hist(sizes, edges.tolist(), weights=list(plan.counts.values()), color="0.65")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.10g}"))
    for bound in plan.buckets:
        axes.axvline(bound + 0.5, color="C0", linewidth=1)
    axes.secondary_xaxis("top").set_xticks(plan.buckets, map(str, plan.buckets), color="C0", rotation=90)
    axes.set(xlabel=plan.axis, ylabel="calls")


def _draw_curve(axes: Axes, plan: AxisPlan) -> None:
    counts, planned, doubling = zip(*plan.curve(max(_SHORTEST_CURVE, len(plan.buckets))), strict=True)
    axes.plot(counts, doubling, ".-", color="0.5", label="powers of two")
    axes.plot(counts, planned, ".-", color="C0", label="planned")
    axes.axvline(len(plan.buckets), color="C0", linewidth=1, linestyle=":")
    axes.set_yscale("symlog", linthresh=0.1)
    axes.set_ylim(0, 1.5 * max(*doubling, *planned, 0.1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel="buckets", ylabel=f"padding of {plan.axis}")
    axes.legend(frameon=False)
