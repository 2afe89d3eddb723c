"""`nojit tune`."""

import heapq
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from nojit.cuda import driver
from nojit_aot.authoring.step_logs import read_steps
from nojit_aot.authoring.targets import CUDA_ARCHS, Target
from nojit_aot.cli.build import show_progress
from nojit_aot.cli.cache import cache_option
from nojit_aot.cli.numbers import NumberRange
from nojit_aot.errors import TuningError
from nojit_aot.spec.tunings import spell
from nojit_aot.tuning import search
from nojit_aot.workers.pool import cores

_MAX_STEPS = 4096
_MAX_REASON_CHARS = 300


@click.command()
@click.argument("manifests", metavar="MANIFEST_OR_DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--traffic", metavar="LOG", type=click.Path(dir_okay=False, path_type=Path), help="Tune on this log.")
@click.option("--budget", metavar="SECONDS", type=NumberRange(0, 1e6), help="Time limit. A later run resumes.")
@click.option("--jobs", type=click.IntRange(1), help="Compiles to run at once.  [default: one for each core]")
@cache_option
def tune(
    manifests: tuple[Path, ...], traffic: Path | None, budget: float | None, jobs: int | None, location: str
) -> None:
    """Find each bucket's fastest config on this GPU, and save it beside the manifest for builds to use."""
    started = time.monotonic()
    steps, target = _sample(traffic) if traffic else [], _own_target()
    with show_progress() as report:
        buckets = search.tune(
            manifests, target, steps=steps, budget=budget, jobs=jobs or cores(), cache=location, progress=report
        )
    for line in _summary(buckets, bool(steps)):
        click.echo(line)
    finished, failed = sum(each.finished for each in buckets), sum(bool(each.failure) for each in buckets)
    paths = ", ".join(dict.fromkeys(click.format_filename(bucket.path) for bucket in buckets))
    seconds = time.monotonic() - started
    click.echo(f"{finished} of {len(buckets)} buckets are tuned for {target} in {paths}, after {seconds:.1f} s.")
    if finished + failed < len(buckets):
        click.echo("The budget is spent; run it again to go on.")
    if failed:
        raise click.ClickException(f"{failed} of the buckets could not be tuned")


def _sample(log: Path) -> list[Any]:
    """Sample the same steps each time, so that a run can resume an earlier one."""
    rng = random.Random(0)
    return heapq.nsmallest(_MAX_STEPS, read_steps(log), key=lambda step: rng.random())


def _own_target() -> Target:
    """Return the newest target that this GPU can run."""
    major, minor = driver.device(0).capability
    chips = [chip for chip, arch in CUDA_ARCHS.items() if arch.runs_on(major, minor)]
    if not chips:
        raise TuningError(f"expected a GPU of {', '.join(CUDA_ARCHS)}, found compute capability {major}.{minor}")
    return Target("cuda", chips[-1])


def _summary(buckets: list[search.BucketSearch], with_traffic: bool) -> Iterator[str]:
    width = max(len(spell(bucket.bounds)) for bucket in buckets)
    for name, spec in {bucket.spec.name: bucket.spec for bucket in buckets}.items():
        own = [bucket for bucket in buckets if bucket.spec is spec]
        yield f"{name:{width + 2}}  default us   tuned us  speedup"
        yield from (f"  {spell(bucket.bounds):{width}}  {_result(bucket)}" for bucket in own)
        skipped = {knobs: reason for bucket in own for knobs, reason in bucket.skipped.items()}
        yield from (f"  skipped {knobs}: {_brief(reason)}" for knobs, reason in skipped.items())
        if with_traffic and not (spec.op.tuner and spec.op.tuner.batches):
            yield "  its tuner makes no batches from a log, so it was timed on its examples"


def _result(bucket: search.BucketSearch) -> str:
    if bucket.failure:
        return f"FAILED: {_brief(bucket.failure)}"
    if not (bucket.finished and (tuning := bucket.tuning)):
        return "not finished"
    speedup = tuning.default_us / tuning.tuned_us if tuning.tuned_us else 1
    return f"{tuning.default_us:10.1f} {tuning.tuned_us:10.1f} {speedup:7.2f}x  {spell(tuning.knobs) or 'default'}"


def _brief(reason: str) -> str:
    return " ".join(reason.split())[:_MAX_REASON_CHARS]
