"""Measure a build: clean on one core and on two, unchanged, and with ten times the artifacts.

python benchmarks/build.py

Linux only. TPU targets are lowered only, so that the figures do not depend on libtpu.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import tomlkit

from nojit.format.index import Index


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    # Resident, at its peak: of the build's own process, and with its workers.
    own_megabytes: float
    all_megabytes: float
    artifacts: int


def measure(manifests, out, cache, cores):
    """Measure one `nojit build`, pinned to `cores`. XLA would otherwise use a second even under `--jobs 1`."""
    command = [sys.executable, "-m", "nojit_aot", "build", manifests, "--lower-only", "--out", out, "--cache", cache]
    before, peaks = os.times(), []
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        build = subprocess.Popen(["taskset", "--cpu-list", ",".join(map(str, cores)), *command], stdout=log, stderr=log)
        while build.poll() is None:
            with contextlib.suppress(psutil.Error):
                own = psutil.Process(build.pid)
                peaks.append([process.memory_info().rss / 1e6 for process in (own, *own.children(recursive=True))])
            with contextlib.suppress(subprocess.TimeoutExpired):
                build.wait(0.2)
        seconds = time.perf_counter() - started
        log.seek(0)
        if build.returncode:
            raise click.ClickException(log.read())
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    artifacts = len({blob for target in Index(out).values() for blob in target.blobs()})
    return Cost(seconds, cpu_seconds, max(peak[0] for peak in peaks), max(map(sum, peaks)), artifacts)


def write_models(manifest, folder, count):
    """Write `count` copies of `manifest` into `folder`. They differ in a constant, so each has its own artifacts."""
    folder.mkdir()
    for at in range(count):
        document = tomlkit.parse(manifest.read_text())
        for op in document["ops"].values():
            if "softmax_scale" in op:
                op["softmax_scale"] *= 1 + at / 100
        (folder / f"model{at}.toml").write_text(tomlkit.dumps(document))
    return folder


def show(name, cost):
    click.echo(f"{name:30}" + "".join(f"{figure:>14.{0 if figure > 99 else 2}f}" for figure in cost[:-1]), nl=False)
    click.echo(f"{cost.artifacts:>14}")
    return cost


@click.command()
@click.argument("manifest", default="shapes/llama3-8b.toml", type=click.Path(exists=True, path_type=Path))
@click.option("--models", default=10, show_default=True, help="The size of the large build; 0 leaves it out.")
def main(manifest, models):
    cores = sorted(os.sched_getaffinity(0))[:2]
    click.echo(f"Load average at the start: {os.getloadavg()[0]:.2f}")
    click.echo(" " * 30 + "".join(f"{field:>14}" for field in Cost._fields))
    with tempfile.TemporaryDirectory() as scratch:

        def clean_and_unchanged(name, manifests, cores):
            arguments = manifests, Path(scratch, name, "out"), Path(scratch, name, "cache"), cores
            clean = show(f"{name}, clean", measure(*arguments))
            show(f"{name}, unchanged", statistics.median_high(measure(*arguments) for _ in range(5)))
            return clean

        def on_two_cores(name, manifests):
            one = clean_and_unchanged(f"{name}, 1 core", manifests, cores[:1])
            two = clean_and_unchanged(f"{name}, 2 cores", manifests, cores)
            click.echo(f"Two cores are {one.seconds / two.seconds:.2f}x as fast as one.")
            return two

        base = on_two_cores("1 model", manifest)
        if models:
            large = on_two_cores(f"{models} models", write_models(manifest, Path(scratch, "in"), models))
            ratios = (f"{name} {big / small:.2f}x" for name, big, small in zip(Cost._fields, large, base, strict=True))
            click.echo(f"From one model to {models}: {', '.join(ratios)}.")


if __name__ == "__main__":
    main()
