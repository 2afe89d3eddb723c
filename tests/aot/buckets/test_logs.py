import gzip
import json
import tomllib
import tracemalloc
from pathlib import Path

import pytest

import nojit
from nojit_aot.authoring.step_logs import read_steps
from nojit_aot.buckets.logs import default_units, read_logs
from nojit_aot.errors import LogError
from nojit_kernels.attention.step_logs import STEP_LOG, Step
from support.xla_ops import store_example

STEPS = """\
{"q_lens": [1, 1, 30], "kv_lens": [17, 5, 30]}
{"q_lens": [1], "kv_lens": [200]}
{"q_lens": [100], "kv_lens": [100]}
{"q_lens": [1, 1], "kv_lens": [16, 3]}
"""
TABLE = "tokens,seqs,pages_per_seq\n32,3,2\n1,1,13\n100,1,7\n2,2,1\n"
SIZES = {"tokens": [[1, 1], [2, 1], [32, 1], [100, 1]], "seqs": [[1, 2], [2, 1], [3, 1]]}
SIZES["pages_per_seq"] = [[1, 1], [2, 1], [7, 1], [13, 1]]
STATS = {"format": 1, "ops": {"m/idle": {"hits": 0}, "m/attention": {"hits": 4, "sizes": SIZES, "params": {}}}}

SAME = {
    "steps": STEPS,
    "steps from Windows": "\ufeff" + STEPS.replace("\n", "\r\n"),
    "steps with gaps": "\n " + STEPS.replace("\n", " \n\n"),
    "steps with other keys": STEPS.replace("{", '{"at": "2024-01-01", '),
    "table": TABLE,
    "table with semicolons": "\ufeff" + TABLE.replace(",", ";").replace("32", "32,00").replace("\n", ";\r\n"),
    "table with tabs": "\n" + TABLE.replace(",", "\t") + "\t\t\n",
    "table from pandas": ",tokens,seqs,pages_per_seq\n0,32.0,3,2\n1,1.0,1,13\n2,100.0,1,7\n3,2.0,2,1",
    "typed table": TABLE.replace("tokens", "Tokens ").replace("pages_per_seq", '"Pages per seq"').replace(",", ", "),
    "stats": json.dumps(STATS),
    "stats of an op named like a step's key": json.dumps(STATS).replace("m/attention", "m/mask_seq_lens"),
    "stats with a step's key further in": json.dumps(STATS).replace('"params": {}', '"params": {"kv_lens": [1]}'),
    "indented stats": json.dumps(STATS, indent=2),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_of_a_log_gives_the_same_buckets(plan, form):
    found = json.loads(plan(SAME[form], "--buckets", 2, "--buckets", "pages_per_seq=2", "--json").stdout)
    assert found["buckets"] == {"tokens": [32, 104], "seqs": [8], "pages_per_seq": [8, 16]}
    assert found["padding"] == {"tokens": 65 / 135, "seqs": 25 / 7, "pages_per_seq": 17 / 23}
    assert found["powers_of_two_padding"]["tokens"] == 185 / 135
    assert (found["calls"], found["artifacts"]) == (4, 4)


FAULTS = [
    ("\n", "the file is empty"),
    ("tokens\n", "no call"),
    (STEPS.encode("utf-16"), "not UTF-8"),
    (gzip.compress(STEPS.encode(), mtime=0), "not UTF-8"),
    (STEPS[:-9], "line 4: expected one whole JSON object"),
    (STEPS.replace("\n", "", 1), "line 1: expected one whole JSON object"),
    ("\n" + STEPS.replace("[200]", "[-200]"), "line 3: expected q_lens and kv_lens"),
    (STEPS.replace("[200]", "[200, 1]"), "found 1 and 2 lengths"),
    (STEPS.replace("[200]", "[2.5]"), "integers from 0; found 2.5"),
    (STEPS.replace("[200]", '["200"]'), "line 2: expected q_lens and kv_lens"),
    (STEPS + "null\n", "line 5: expected q_lens and kv_lens"),
    (STEPS.replace("_lens", "_lengths"), "one step with q_lens and kv_lens a line"),
    (f"[{STEPS}]", "found a list"),
    ("Traffic, March 2024\n" + TABLE, "line 2: expected no more cells than the header"),
    ("32,3\n1,1\n", "line 1: expected a header"),
    ("tokens,Tokens\n1,2\n", "a name twice"),
    (
        "\n" + TABLE.replace("100", "1.000"),
        "line 5: tokens: expected a size in plain digits, such as 2048, found '1.000'",
    ),
    ("tokens\n1,024\n", "without thousands separators"),
    (TABLE + "7\n", "line 6: seqs: expected a size"),
    ("time,tokens\n12:00,5\n", "--ignore time"),
    (json.dumps(STATS | {"format": 2}), "upgrade nojit"),
    (json.dumps(STATS).replace('"hits": 0', '"hits": 1'), "choose one with --op"),
    (json.dumps(STATS).replace("[32, 1]", "[32]"), "ops.m/attention.sizes.tokens: expected a list of [size, calls]"),
    ('{"targets": {}}', "found other JSON"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_bad_log_is_refused_with_the_cause(plan, content, message):
    error = plan(content, "--buckets", 2, status=1).stderr
    assert error.startswith("Error: log: ")
    assert message in error


def test_options_apply_to_their_own_axes(plan):
    options = ["--buckets", 3, "--multiple", 16, "--limit", 40, "--buckets", "seqs=2", "--multiple", "seqs=1"]
    text = plan(STEPS, *options, "--page-size", 4, "--op", "a.b", "--on", "tpu:v6e").stdout
    buckets = {"tokens": [16, 32, 48], "seqs": [1, 3], "pages_per_seq": [56]}
    assert tomllib.loads(text) == {"ops": {"a.b": {"on": {"tpu:v6e": {"buckets": buckets}}}}}
    assert "1 calls would miss: tokens reaches 100" in text
    assert "Artifacts for each target: 6" in text


def test_a_wrong_option_is_named(plan):
    assert "did you mean 'seqs'" in plan(STEPS, "--buckets", "seq=2", status=1).stderr
    assert "a positive integer" in plan(STEPS, "--buckets", 0, status=2).stderr


def test_a_column_can_be_ignored_and_the_first_axis_is_the_main_one(plan):
    result = plan("Time,rows,width\n12:00,5,9\n12:01,70,9\n", "--buckets", 2, "--ignore", "Time", "--json")
    assert json.loads(result.stdout)["buckets"] == {"rows": [8, 72], "width": [16]}


def test_logs_add_up_if_they_are_alike(plan):
    Path("more").write_text('{"q_lens": [500], "kv_lens": [500]}')
    found = json.loads(plan(STEPS, "more", "--buckets", 1, "--json").stdout)
    assert (found["calls"], found["buckets"]["tokens"]) == (5, [504])
    assert "more: expected the axes rows, as in log" in plan("rows\n1", "more", "--buckets", 1, status=1).stderr


@pytest.mark.parametrize(
    ("other", "options", "is_told"),
    [("m/attention", [], False), ("m/local", [], True), ("n/attention", ["--op", "attention"], True)],
)
def test_adding_up_the_stats_of_different_ops_is_announced(plan, other, options, is_told):
    Path("more").write_text(SAME["stats"].replace("m/attention", other))
    result = plan(SAME["stats"], "more", "--buckets", 1, "--json", *options)
    assert json.loads(result.stdout)["calls"] == 8
    assert result.stderr == f"Added up the stats of different ops: m/attention, {other}.\n" * is_told


def test_tuning_does_not_take_stats_for_steps(tmp_path):
    (tmp_path / "log").write_text(SAME["stats with a step's key further in"])
    with pytest.raises(LogError, match="expected steps, found none"):
        next(read_steps(tmp_path / "log"))


def test_a_loaded_bundle_s_stats_plan_for_its_misses_too(plan, store_folder):
    bundle = nojit.load(store_folder)
    bundle["toy/store"](**store_example(3, 3))
    with pytest.raises(nojit.NoBucketError):
        bundle["toy/store"](**store_example(11, 2))
    text = plan(json.dumps(bundle.stats()), "--buckets", 2, "--multiple", 1).stdout
    assert tomllib.loads(text) == {"ops": {"store": {"buckets": {"rows": [3, 11], "picks": [8]}}}}


@pytest.mark.parametrize("content", [STEPS * 4000, TABLE + "100,200,300\n" * 50_000], ids=["steps", "table"])
def test_a_log_is_read_in_a_stream(tmp_path, content):
    (tmp_path / "log").write_text(content)
    units = default_units()
    tracemalloc.start()
    read_logs([tmp_path / "log"], None, units)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 4


def test_a_step_log_gives_the_lengths(tmp_path):
    (tmp_path / "log").write_text(STEPS + '{"q_lens": [], "kv_lens": []}')
    first, *_, last = STEP_LOG.read(tmp_path / "log")
    assert (first, last) == (Step(q_lens=[1, 1, 30], kv_lens=[17, 5, 30]), Step([], []))


def test_the_chart_has_each_axis_and_its_edges(plan):
    plan(STEPS, "--buckets", 2, "--plot", "chart.svg")
    chart = Path("chart.svg").read_text()
    assert all(f"<!-- {text} -->" in chart for text in ("104", "padding of tokens", "pages_per_seq", "powers of two"))
