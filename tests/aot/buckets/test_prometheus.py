"""The collector, read through the text that Prometheus scrapes."""

import types

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import nojit
from nojit import startup
from nojit.prometheus import StatsCollector
from nojit.stats import CallStats
from nojit.triton.misses import Misses
from support.xla_ops import store_example


def registered(collector):
    (registry := CollectorRegistry(auto_describe=True)).register(collector)
    return registry


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *(each.labels[key] for key in sorted(each.labels))): each.value for each in samples}


def test_each_scrape_has_the_hits_padding_and_misses_so_far(store_folder):
    registry = registered(StatsCollector(bundle := nojit.load(store_folder)))
    assert scrape(registry)["nojit_op_misses_total", "toy/store"] == 0
    for rows, picks in [(1, 3), (3, 1), (1, 3), (7, 3)]:
        bundle["toy/store"](**store_example(rows, picks))
    with pytest.raises(nojit.NoBucketError):
        bundle["toy/store"](**store_example(11, 3))
    assert scrape(registry) == {
        ("nojit_bundle_info", bundle.digest, "cpu"): 1,
        ("nojit_op_hits_total", "rows=4,picks=3", "toy/store"): 3,
        ("nojit_op_hits_total", "rows=8,picks=3", "toy/store"): 1,
        ("nojit_op_misses_total", "toy/store"): 1,
        ("nojit_op_size_total", "rows", "toy/store"): 12,
        ("nojit_op_size_total", "picks", "toy/store"): 10,
        ("nojit_op_padding_total", "rows", "toy/store"): 8,
        ("nojit_op_padding_total", "picks", "toy/store"): 2,
    }


def test_a_size_past_an_open_ended_bucket_does_not_lower_the_padding():
    stats = CallStats("op", ("rows",))
    for rows in (5, 100):
        stats.counter({"rows": rows}, {"rows": 8}).calls += 1
    assert stats.summary()["totals"] == {"rows": {"size": 105, "padding": 3}}


def test_under_nojit_run_launches_appear_once_triton_is_served(monkeypatch):
    registry = registered(StatsCollector())
    assert scrape(registry) == {}
    misses, name = Misses(strict=False, path=None), 'a "kernel"\\\n} 1'
    counts = misses.counts(name)
    counts.hits.calls, counts.slow.calls, counts.misses, misses.inductor = 5, 3, 2, 7
    monkeypatch.setattr(startup, "serving", types.SimpleNamespace(stats=misses.summary))
    assert scrape(registry) == {
        ("nojit_kernel_launches_total", name, "hit"): 5,
        ("nojit_kernel_launches_total", name, "slow"): 3,
        ("nojit_kernel_launches_total", name, "miss"): 2,
        ("nojit_inductor_kernels_total",): 7,
    }
