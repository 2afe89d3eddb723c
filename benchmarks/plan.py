"""Measure `nojit plan` on a step log: padding on held-out traffic, time and memory, and the cost of counting a call.

python benchmarks/plan.py steps.jsonl
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import click

from nojit.stats import CallStats
from nojit_aot.buckets.axis import choose_buckets, padding
from nojit_kernels.attention.step_logs import STEP_LOG, count_steps

PAGE_SIZE = 16


def held_out(steps, count):
    half = len(steps) // 2
    seen, unseen = (count_steps(part, PAGE_SIZE)["tokens"] for part in (steps[:half], steps[half:]))
    choice = choose_buckets("tokens", seen, count, multiple=8, limit=max(seen | unseen))
    ours, theirs = padding(unseen, choice.buckets), padding(unseen, choice.baseline)
    return f"{count:7}  {ours:7.1%}  {theirs:13.1%}  {ours / theirs:5.2f}  {list(choice.buckets)}"


def whole_command(log, steps):
    """Time the command in a fresh process, on `log` repeated to this many `steps`."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        lines = [line + "\n" for line in log.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        file.writelines(itertools.islice(itertools.cycle(lines), steps))
        file.flush()
        counts = ["--buckets", "8", "--buckets", "seqs=4", "--buckets", "pages_per_seq=2"]
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "nojit_aot", "plan", file.name, *counts], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - started
        if status:
            raise click.ClickException("nojit plan failed")
        busy, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        return f"{steps:,} steps ({file.tell() / 1e6:.0f} MB): {wall:.1f} s, {busy:.1f} s of CPU time, {peak:.0f} MB"


def counting_cost():
    stats, sizes = (
        CallStats("op", ("tokens", "seqs", "pages_per_seq")),
        {"tokens": 45, "seqs": 42, "pages_per_seq": 187},
    )
    names = {"stats": stats, "sizes": sizes, "counter": stats.counter(sizes, sizes)}
    steady, new = (
        min(timeit.repeat(statement, globals=names, number=20_000)) / 20_000 * 1e6
        for statement in ("counter.calls += 1", "stats.counter(sizes, sizes).calls += 1")
    )
    return f"recording a call: {steady:.3f} µs; one of shapes that the op has not seen: {new:.1f} µs"


@click.command(help=__doc__)
@click.argument("log", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--steps", default=1_000_000, show_default=True, help="To time the command on.")
def main(log, steps):
    # First, because a child's peak memory starts from its parent's.
    print(whole_command(log, steps))
    print(counting_cost())
    print("Padding of the second half's tokens, planned on the first:")
    print("buckets  planned  powers of two  ratio")
    batches = list(STEP_LOG.read(log))
    for count in (2, 4, 6, 8, 12):
        print(held_out(batches, count))


if __name__ == "__main__":
    main()
