"""Offer a process's hits, padding and misses to Prometheus. This needs the `prometheus` extra."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from nojit import startup
from nojit.bundle import Bundle

if TYPE_CHECKING:
    from nojit.triton.serving import TritonServing

_OUTCOMES = {"hits": "hit", "slow": "slow", "misses": "miss"}


class StatsCollector(Collector):
    """Reads the counts that nojit keeps anyway at each scrape, so calls cost no more.

    Args:
        bundle: the bundle whose ops to report.
        serving: what `Bundle.serve_triton` returned. In a process of `nojit run`, it is found by itself.
    """

    def __init__(self, bundle: Bundle | None = None, serving: "TritonServing | None" = None) -> None:
        self._bundle, self._serving = bundle, serving

    def collect(self) -> Iterator[Metric]:
        """Yield every metric, even one with no samples, so that a registry knows all of their names."""
        serving = self._serving or startup.serving
        yield from _op_metrics(self._bundle)
        yield from _kernel_metrics(serving.stats() if serving else None)


def _op_metrics(bundle: Bundle | None) -> list[Metric]:
    info = InfoMetricFamily("nojit_bundle", "The bundle that is loaded.")
    hits = CounterMetricFamily("nojit_op_hits", "Calls that ran in a bucket.", labels=["op", "bucket"])
    misses = CounterMetricFamily("nojit_op_misses", "Calls that were larger than every bucket.", labels=["op"])
    used = CounterMetricFamily("nojit_op_size", "The sum of the hits' sizes on an axis.", labels=["op", "axis"])
    padding = CounterMetricFamily("nojit_op_padding", "What their buckets add to those sizes.", labels=["op", "axis"])
    if bundle is not None:
        info.add_metric([], {"digest": bundle.digest, "target": bundle.target})
    for name, op in (bundle or {}).items():
        stats = op.stats()
        misses.add_metric([name], stats["misses"])
        for each in stats["buckets"]:
            hits.add_metric([name, ",".join(f"{axis}={size}" for axis, size in each["bucket"].items())], each["hits"])
        for axis, totals in stats["totals"].items():
            used.add_metric([name, axis], totals["size"])
            padding.add_metric([name, axis], totals["padding"])
    return [info, hits, misses, used, padding]


def _kernel_metrics(stats: dict[str, Any] | None) -> list[Metric]:
    launches = CounterMetricFamily("nojit_kernel_launches", "Triton launches.", labels=["kernel", "outcome"])
    inductor = CounterMetricFamily("nojit_inductor_kernels", "Kernels that torch.compile passed to Triton's compiler.")
    if stats:
        inductor.add_metric([], stats["inductor"])
        for name, counts in stats["kernels"].items():
            for key, outcome in _OUTCOMES.items():
                launches.add_metric([name, outcome], counts[key])
    return [launches, inductor]
