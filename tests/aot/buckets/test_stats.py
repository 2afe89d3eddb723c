import json
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch

import nojit
from nojit.cuda import torch_private
from nojit.stats import CallStats
from support.xla_ops import store_example


@pytest.fixture
def bundle(store_folder):
    return nojit.load(store_folder)


def miss(op, rows):
    with pytest.raises(nojit.NoBucketError):
        op(**store_example(rows, 3))


def test_stats_give_hits_padding_misses_and_sizes(bundle):
    op = bundle["toy/store"]
    for rows, picks in [(1, 3), (3, 1), (1, 3), (8, 3)]:
        op(**store_example(rows, picks))
    miss(op, 11)
    miss(op, 11)
    assert json.loads(json.dumps(bundle.stats())) == {
        "format": 1,
        "target": "cpu",
        "digest": bundle.digest,
        "ops": {
            "toy/store": {
                "hits": 4,
                "misses": 2,
                "buckets": [
                    {"bucket": {"rows": 4, "picks": 3}, "hits": 3, "padding": {"rows": 7 / 5, "picks": 2 / 7}},
                    {"bucket": {"rows": 8, "picks": 3}, "hits": 1, "padding": {"rows": 0, "picks": 0}},
                ],
                "totals": {"rows": {"size": 13, "padding": 7}, "picks": {"size": 10, "padding": 2}},
                "sizes": {"rows": [[1, 2], [3, 1], [8, 1], [11, 2]], "picks": [[1, 1], [3, 5]]},
                "params": {"heads": 4, "slots": 16, "biased": False},
            }
        },
    }


def test_only_calls_that_ran_or_missed_are_counted(store_folder):
    op = nojit.load(store_folder, check=True)["toy/store"]
    op.bucket(rows=3)
    with pytest.raises(nojit.NoBucketError):
        op.require(rows=99)
    arguments = store_example(2, 3)
    with pytest.raises(nojit.ArgumentError):
        op(**arguments | {"table": arguments["table"] + 99})
    stats = op.stats()
    assert (stats["hits"], stats["misses"], stats["buckets"], stats["sizes"]["rows"]) == (0, 0, [], [])


def test_counts_outlive_the_forms_that_an_op_forgets(bundle, monkeypatch):
    monkeypatch.setattr("nojit.xla.dispatch._MAX_CALLS", 2)
    op = bundle["toy/store"]
    for rows in [1, 2, 3, 4, 5] * 3:
        op(**store_example(rows, 3))
        op.stats()
    assert op.stats()["sizes"]["rows"] == [[rows, 3] for rows in range(1, 6)]


def test_threads_lose_no_count():
    record = CallStats("op", ("rows",))

    def serve(_):
        for rows in range(500):
            record.counter({"rows": rows}, {"rows": 512}).calls += 2
            if rows % 100 == 0:
                record.summary()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert record.summary()["sizes"]["rows"] == [[rows, 8] for rows in range(500)]


def test_memory_does_not_grow_with_the_number_of_forms():
    record = CallStats("op", ("rows", "width"))

    def serve(widths):
        for width in widths:
            record.counter({"rows": width % 7, "width": width}, {"rows": 8, "width": 2**21}).calls += 1

    tracemalloc.start()
    serve(range(2**20, 2**20 + 10_000))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000
    widths = dict(record.summary()["sizes"]["width"])
    assert sum(widths.values()) == 10_000
    assert 2**20 + 9_999 <= max(widths) <= (2**20 + 9_999) * 1.0005


def test_logging_tells_of_the_load_new_sizes_and_ever_fewer_misses(store_folder, caplog):
    with caplog.at_level(logging.DEBUG, "nojit"):
        op = nojit.load(store_folder)["toy/store"]
        for _ in range(5):
            op(**store_example(3, 3))
            miss(op, 9)
    records = [record for record in caplog.records if record.name == "nojit"]
    assert [record.levelname for record in records] == ["INFO", "DEBUG", "WARNING", "WARNING", "WARNING"]
    assert all("toy/store" in record.getMessage() for record in records)
    assert "rows = 9" in records[-1].getMessage()


def test_a_jax_trace_names_the_op(bundle, tmp_path):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, profiler_options=options):
        bundle["toy/store"](**store_example(3, 3))
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert b"toy/store" in trace.read_bytes()


def test_a_jitted_caller_names_the_op(bundle):
    lowered = jax.jit(lambda arrays: bundle["toy/store"](**arrays)).lower(store_example(3, 3))
    assert "toy/store" in lowered.as_text(debug_info=True)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_torch_still_says_when_it_profiles():
    assert not torch_private.is_profiling()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch_private.is_profiling()
