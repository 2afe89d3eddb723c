"""Time each `nojit` command, on a small input and a large one. `nojit tune` needs a GPU, and is left out.

python benchmarks/commands.py

Small is shapes/nsa.toml, and large all of shapes/. TPU targets are lowered only.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

ROOT = Path(__file__).parents[1]


class Size(NamedTuple):
    manifests: str
    # The manifest to verify. All of shapes/ would take an hour on `cpu`.
    verified: str
    logged_steps: int
    layers: int


SIZES = {"small": Size("nsa.toml", "nsa.toml", 12, 2), "large": Size("*", "llama3-8b.toml", 1_000_003, 127)}


def write_inputs(folder: Path, size: Size) -> None:
    (folder / "shapes").mkdir()
    for path in (ROOT / "shapes").glob(size.manifests):
        shutil.copy(path, folder / "shapes")
    steps = (ROOT / "examples/steps.jsonl").read_text().splitlines(keepends=True)
    (folder / "steps.jsonl").write_text("".join(itertools.islice(itertools.cycle(steps), size.logged_steps)))
    config = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": size.layers}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))


def timings(folder: Path, size: Size) -> Iterator[tuple[str, float]]:
    def seconds(line: str, runs: int = 5) -> float:
        samples, environment = [], os.environ | {"NOJIT_CACHE": str(folder / "cache")}
        for _ in range(runs):
            start, command = time.perf_counter(), [sys.executable, "-m", "nojit_aot", *line.split()]
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
            samples.append(time.perf_counter() - start)
            if done.returncode:
                raise click.ClickException(f"nojit {line}: {done.stderr}")
        return statistics.median(samples)

    yield "--help", seconds("--help")
    yield "init", seconds("init config.json --out -")
    yield "plan", seconds("plan steps.jsonl --buckets 8", 3)
    yield "build, cold", seconds("build --lower-only --out old", 1)
    yield "build, unchanged", seconds("build --lower-only --out old")
    shutil.copytree(folder / "old", folder / "new")
    edited = folder / "shapes/nsa.toml"
    edited.write_text(edited.read_text().replace("selected = 16", "selected = 13", 1))
    yield "build, one key edited", seconds("build --lower-only --out new", 1)
    yield "inspect", seconds("inspect new")
    yield "diff", seconds("diff old new")
    yield "pack", seconds("pack new")
    yield "cache prune", seconds("cache prune")
    seconds(f"build shapes/{size.verified} --target cpu --out verified", 1)
    yield "verify, on cpu", seconds("verify verified", 1)


@click.command(help=__doc__)
@click.argument("names", metavar="[small] [large]", nargs=-1, type=click.Choice(list(SIZES)))
def main(names: tuple[str, ...]) -> None:
    for name in names or SIZES:
        print(f"{name}, with a load average of {os.getloadavg()[0]:.2f} at the start")
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), SIZES[name])
            for command, seconds in timings(Path(folder), SIZES[name]):
                print(f"  {command:24}{seconds:8.2f} s", flush=True)


if __name__ == "__main__":
    main()
