"""Declare other packages' Triton kernels as ops over named sizes, and time them beside Triton's JIT.

python benchmarks/declared_ops.py FOLDER [--programs liger fla vllm]

It tunes, builds, verifies and times each program in turn, and needs the GPU to itself. The ops are in declared/, and
need liger-kernel, fla-core and vLLM. The JIT runs the same host functions, with its own hints and its own autotuner.
"""

import argparse
import functools
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import triton

import nojit
import timing
from nojit.tensors import to_torch
from nojit_aot import input_sets
from nojit_aot.backends import as_tuple
from nojit_aot.backends.cuda.jit import bind_jit, current_gpu
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.backends.cuda.triton_private import intercept_launches
from nojit_aot.manifest import read_manifest
from nojit_aot.workers.pool import cores


@dataclass(frozen=True)
class Program:
    # The manifest's tables. The first op is compared with the JIT, and any others are only timed.
    tables: dict[str, str]
    # The JIT autotunes at the first of these.
    sizes: list[dict[str, int]]
    has_configs: bool = False


_TOKENS = 'buckets.tokens = 2048\nopen_ended = ["tokens"]'
PROGRAMS = {
    "liger": Program(
        {"rms_norm": f'kernel = "declared:RMS_NORM"\n{_TOKENS}\nbuckets.width = 4096'},
        [{"tokens": tokens, "width": width} for tokens, width in ((2048, 4096), (1000, 2880), (10001, 4096))],
    ),
    "fla": Program(
        {"delta_rule": f'kernel = "declared:DELTA_RULE"\n{_TOKENS}'},
        [{"tokens": tokens} for tokens in (2048, 1000, 5001)],
        has_configs=True,
    ),
    "vllm": Program(
        {
            "moe": f'kernel = "declared:MOE"\n{_TOKENS}',
            "moe_without_multiples": f'kernel = "declared:MOE"\n{_TOKENS}\ndeclares_multiples = false',
        },
        [{"tokens": tokens, "experts": 16, "hidden": 1536, "width": 2048} for tokens in (512, 131, 5001)],
    ),
}


def write_manifest(folder: Path, name: str, target: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tables = "".join(f"[ops.{op}]\n{keys}\n" for op, keys in PROGRAMS[name].tables.items())
    (manifest := folder / f"{name}.toml").write_text(f'targets = ["{target}"]\n{tables}')
    return manifest


def run_nojit(*arguments: object) -> None:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "nojit_aot", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


class Comparison:
    """The inputs of one program on the GPU, and the JIT's calls on them."""

    def __init__(self, manifest: Path) -> None:
        self.specs, self.sizes = read_manifest(manifest), PROGRAMS[manifest.stem].sizes
        spec = self.specs[0]
        gpu = current_gpu(spec, next(spec.variants()).bucket)
        self.inputs = [self._input_sets(sizes) for sizes in self.sizes]
        self.jit_calls = [[bind_jit(spec, gpu, named) for named in sets] for sets in self.inputs]
        self._compile_jit(1 + max((max(knob) for knob in trace(spec, gpu.bucket).knobs.values()), default=0))

    def rows(self, folder: Path):
        """Yield the figures at each size, for the bundle in `folder`."""
        bundle = nojit.load(folder)
        op, *others = (bundle[spec.name] for spec in self.specs)
        for sizes, sets, jit in zip(self.sizes, self.inputs, self.jit_calls, strict=True):
            ours, *more = ([functools.partial(it, *named.values()) for named in sets] for it in (op, *others))
            pairs = [(a.float(), b.float()) for a, b in zip(as_tuple(ours[0]()), jit[0](), strict=True)]
            error = float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
            gpu = timing.gpu_us({"nojit": ours, "JIT": jit})
            host = timing.host_us({"nojit": ours[0], "JIT": jit[0]}, rounds=11)
            rest = timing.gpu_us({it.name: calls for it, calls in zip(others, more, strict=True)}, rounds=3)
            figures = [f"GPU {_beside(gpu)}", f"host {_beside(host)}", f"relative difference {error:.1e}"]
            yield f"{op.name} at {sizes}: " + "; ".join([*figures, *(f"{it} {us:.1f} µs" for it, us in rest.items())])

    def _input_sets(self, sizes: dict[str, int]) -> list[dict[str, torch.Tensor]]:
        spec = self.specs[0]
        example = spec.op.arguments(spec.params, sizes, np.random.default_rng(0))
        named = {array.name: to_torch(example[array.name], "cuda") for array in spec.signature.inputs}
        count = input_sets(sum(tensor.nbytes for tensor in named.values()))
        return [{name: tensor.clone() for name, tensor in named.items()} for _ in range(count)]

    def _compile_jit(self, configs: int) -> None:
        """Compile up to this many `configs` of each kernel in parallel. The autotuner would do one at a time."""

        def compile_only(kernel, grid, args, kwargs):
            kernel.run(*args, grid=grid, warmup=True, **kwargs)

        with ThreadPoolExecutor(cores()) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            for at in range(configs):
                with intercept_launches(compile_only, lambda tuner, *_, at=at: tuner.configs[at % len(tuner.configs)]):
                    for call, *_ in self.jit_calls:
                        call()


def _beside(micros: dict[str, float]) -> str:
    return f"{micros['nojit']:.2f} µs against the JIT's {micros['JIT']:.2f} ({micros['nojit'] / micros['JIT']:.3f}x)"


def measure(folder: Path, name: str) -> None:
    manifest = write_manifest(folder, name, "cuda:sm{}{}".format(*torch.cuda.get_device_capability()))
    if PROGRAMS[name].has_configs:
        run_nojit("tune", manifest)
    run_nojit("build", manifest, "--out", folder / name)
    run_nojit("verify", folder / name, "--target", "cuda")
    for row in Comparison(manifest).rows(folder / name):
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--programs", nargs="+", default=list(PROGRAMS), choices=list(PROGRAMS))
    options, failed = parser.parse_args(), []
    for name in options.programs:
        try:
            measure(options.folder, name)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
