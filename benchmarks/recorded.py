"""Record other people's Triton kernels, build them, and serve lengths that were not recorded, beside Triton's JIT.

python benchmarks/recorded.py FOLDER record    # and time the first result with an empty Triton cache
python benchmarks/recorded.py FOLDER check     # serve with gcc and ptxas failing; warm the JIT's cache
python benchmarks/recorded.py FOLDER time      # needs the GPU to itself

It needs fla-core, liger-kernel and vLLM. On Hopper, fla's backward pass needs Triton 3.7.1 or newer.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NOJIT = [sys.executable, "-m", "nojit_aot"]
RECORDED = [1, 100, 512, 1000, 2048, 3001, 4096]
OTHERS = random.Random(0).sample(sorted({*range(2, 4097)} - {*RECORDED}), 200)
FIRST = 1000


def without_compilers(folder: Path) -> dict[str, str]:
    """Variables under which gcc and ptxas fail, and Triton's cache is empty and cannot be written."""
    # Triton falls back on its own ptxas unless this one gives a version.
    (ptxas := folder / "failing-ptxas").write_text('#!/bin/sh\n[ "$1" = --version ] && echo "release 12.8"\n')
    ptxas.chmod(0o755)
    return {"CC": "/bin/false", "TRITON_PTXAS_PATH": str(ptxas), "TRITON_CACHE_DIR": "/proc/no-cache"}


def run_lengths(name: str, lengths: list[int]) -> list[list[int]]:
    """Return a checksum of the bits of each result."""
    return [[checksum(each) for each in call()] for call in calls(name, lengths)]


def calls(name: str, lengths: list[int]):
    import torch

    from recorded_programs import PROGRAMS

    program = PROGRAMS[name]()
    for length in lengths:
        torch.manual_seed(length)
        yield program(length)


def checksum(tensor) -> int:
    import torch

    words = tensor.contiguous().view(-1).view(torch.int16).long()
    return int((words * torch.arange(1, len(words) + 1, device=words.device)).sum())


def first_seconds(name: str) -> float:
    """From a process with its imports done and CUDA up, to the first results."""
    import torch

    call = next(calls(name, [FIRST]))
    # Neither side can spare torch's own first calls, which load its kernels and start autograd's thread.
    with skipping_launches():
        call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


@contextlib.contextmanager
def skipping_launches():
    from triton.runtime import Autotuner, Heuristics, JITFunction, KernelInterface

    # While nojit serves, each of the first three has a `__getitem__` of its own.
    kinds = Autotuner, Heuristics, JITFunction, KernelInterface
    patched = [(kind, kind.__getitem__) for kind in kinds if "__getitem__" in vars(kind)]
    for kind, _ in patched:
        kind.__getitem__ = lambda kernel, grid: lambda *args, **kwargs: None
    yield
    for kind, original in patched:
        kind.__getitem__ = original


def compare(name: str, bundle: Path) -> dict:
    """In one process: each length's error against the JIT, and the GPU time of its Triton kernels on both sides."""
    import torch

    import nojit
    from nojit.format.index import Index

    names = {kernel.name for entry in Index(bundle).values() for kernel in entry.kernels()}
    lengths, serve = RECORDED + OTHERS, nojit.load(bundle).serve_triton
    errors = []
    for start in range(0, len(lengths), 16):
        batch = list(calls(name, lengths[start : start + 16]))
        expected = [[each.clone() for each in call()] for call in batch]
        with serve(strict=True):
            for call, theirs in zip(batch, expected, strict=True):
                pairs = [(ours.float(), their.float()) for ours, their in zip(call(), theirs, strict=True)]
                errors.append(max(float((a - b).norm() / b.norm().clamp(1e-30)) for a, b in pairs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for serving in (contextlib.nullcontext, lambda: serve(strict=True)) * 3:
            with serving():
                for call in calls(name, lengths):
                    torch.cuda._sleep(1)  # marks the start of a length
                    call()
        torch.cuda.synchronize()
    times = []
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if "spin_kernel" in event.name():
            times.append(0.0)
        elif event.name() in names:
            times[-1] += event.duration_ns() / 1000
    rounds = [times[at : at + len(lengths)] for at in range(0, len(times), len(lengths))]
    jit, ours = ([*map(statistics.median, zip(*rounds[side::2], strict=True))] for side in (0, 1))
    return {"lengths": lengths, "errors": errors, "jit_us": jit, "nojit_us": ours}


def host_times(bundle: Path) -> dict:
    """The median host time of a launch on both sides, by turns, with one count and with one that changes each time."""
    import torch

    import nojit
    from recorded_programs import launch_functions

    serve, found = nojit.load(bundle).serve_triton, {}
    patterns = {"the same integers": [1000] * 48, "changing integers": [*range(1000, 1048)]}
    for _, (side, serving) in itertools.product(range(7), [("jit", contextlib.nullcontext), ("nojit", serve)]):
        with serving():
            for (kernel, launch), (pattern, counts) in itertools.product(launch_functions().items(), patterns.items()):
                for _ in range(6):
                    torch.cuda.synchronize()
                    began = time.perf_counter()
                    for count in counts:
                        launch(count)
                    micros = (time.perf_counter() - began) / len(counts) * 1e6
                    found.setdefault(f"{kernel}, {pattern}", {}).setdefault(side, []).append(micros)
    return {case: {side: statistics.median(times) for side, times in sides.items()} for case, sides in found.items()}


class Program:
    """Runs each step of one program in a process of its own."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.folder = name, folder / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.recording, self.bundle = self.folder / f"{name}.toml", self.folder / "bundle"

    def step(self, step: str, *wrapper: object, **variables: str):
        # The JIT keeps its autotuner's choices on disk, so that a warm cache is wholly warm.
        variables = {"TRITON_CACHE_DIR": str(self.folder / "triton"), "TRITON_CACHE_AUTOTUNING": "1"} | variables
        command = [*wrapper, sys.executable, __file__, self.folder.parent, step, "--programs", self.name]
        output = subprocess.check_output(list(map(str, command)), env=os.environ | variables, text=True)
        return json.loads(output.splitlines()[-1])

    def served(self, step: str):
        return self.step(step, *NOJIT, "run", "--strict", self.bundle, "--", **without_compilers(self.folder))

    def record(self) -> dict:
        with tempfile.TemporaryDirectory() as empty, ThreadPoolExecutor() as beside:
            cold = beside.submit(self.step, "_first", TRITON_CACHE_DIR=empty)
            checksums = self.step("_recorded", *NOJIT, "record", "--out", self.recording, "--")
            subprocess.run(
                [*NOJIT, "build", self.recording, "--out", self.bundle], check=True, stderr=subprocess.DEVNULL
            )
        (self.folder / "checksums.json").write_text(json.dumps(checksums))
        return {"first result, empty cache, s": cold.result()}

    def check(self) -> dict:
        with ThreadPoolExecutor() as beside:
            jit, served = beside.submit(self.step, "_all"), self.served("_all")
        recorded = json.loads((self.folder / "checksums.json").read_text())
        same = [ours == theirs for ours, theirs in zip(served, jit.result(), strict=True)]
        return {
            "recorded lengths with the bits of the recorded run": served[: len(RECORDED)] == recorded,
            "other lengths with the JIT's bits": sum(same[len(RECORDED) :]),
        }

    def time(self) -> dict:
        if self.name == "launches":
            return self.step("_host")
        found, split = self.step("_compare"), len(RECORDED)
        (self.folder / "lengths.json").write_text(json.dumps(found))
        ratios = [ours / jit for ours, jit in zip(found["nojit_us"], found["jit_us"], strict=True)]
        return {
            "first result, warm cache, s": self.step("_first"),
            "first result, served, s": self.served("_first"),
            "largest relative error": {
                "recorded": max(found["errors"][:split]),
                "others": max(found["errors"][split:]),
            },
            "GPU time over the JIT's, recorded": {
                "mean": statistics.mean(ratios[:split]),
                "worst": max(ratios[:split]),
            },
            "GPU time over the JIT's, others": {"mean": statistics.mean(ratios[split:]), "worst": max(ratios[split:])},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", metavar="{record,check,time}")
    parser.add_argument("--programs", nargs="+", default=["fla", "liger", "vllm", "launches"])
    options = parser.parse_args()
    programs = [Program(options.folder.absolute(), name) for name in options.programs]
    name, bundle = programs[0].name, programs[0].bundle
    inner = {
        "_recorded": lambda: run_lengths(name, RECORDED),
        "_all": lambda: run_lengths(name, RECORDED + (OTHERS if name != "launches" else [])),
        "_first": lambda: first_seconds(name),
        "_compare": lambda: compare(name, bundle),
        "_host": lambda: host_times(bundle),
    }
    if options.step in inner:
        print(json.dumps(inner[options.step]()))
        return
    with ThreadPoolExecutor(1 if options.step == "time" else len(programs)) as threads:
        futures = {program.name: threads.submit(getattr(program, options.step)) for program in programs}
        for name, future in futures.items():
            print(name, future.exception() or json.dumps(future.result(), indent=1), flush=True)
    sys.exit(any(future.exception() for future in futures.values()))


if __name__ == "__main__":
    main()
