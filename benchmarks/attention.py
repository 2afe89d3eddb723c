"""Compare an attention op with FlashAttention-3 and the hardware's limit, on one GPU in one run.

    python benchmarks/attention.py BUNDLE [--op NAME]... [--traffic STEPS.jsonl] [--chunks] [--jit] [--json FILE]

FlashAttention-3 comes from vLLM's wheel, which must be importable. It writes the cache if our op does.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flash_attention import SPLIT_SETTINGS, FlashAttention
from nojit import binding
from nojit.format.dtypes import ITEMSIZES
from nojit_aot.backends.cuda.jit import bind_jit, current_gpu
from timing import gpu_us, host_us
from workloads import STANDARD, Server, Workload, sample_chunks, sample_traffic

# Each side is accurate to 1e-2. Over an fp8 cache FlashAttention-3 also rounds queries and weights to fp8.
AGREEMENT = {2: 1e-2, 1: 1e-1}


def measure_ceilings() -> tuple[float, float]:
    """Return the bytes per microsecond of a large copy, and the operations per microsecond of a large matmul."""
    source = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    copy, square = torch.empty_like(source), source[: 8192 * 8192].view(8192, 8192)
    times = gpu_us({"copy": [lambda: torch.neg(source, out=copy)], "product": [lambda: square @ square]})
    return 2 * source.nbytes / times["copy"], 2 * 8192**3 / times["product"]


class Comparison:
    def __init__(self, folder: Path, name: str, with_jit: bool, ceilings: tuple[float, float]) -> None:
        self.server = Server(folder, name)
        self.op, self._spec, self._with_jit, self._ceilings = self.server.op, self.server.spec, with_jit, ceilings
        self._flash = FlashAttention(self.server)

    def _jit(self, batch: dict[str, Any]) -> Callable[[], Any]:
        sizes = binding.bind(self._spec.signature, batch)
        bucket = self.op.bucket(**{axis: sizes[axis] for axis in self.op.buckets})
        return bind_jit(self._spec, current_gpu(self._spec, bucket), batch)

    def floor_us(self, workload: Workload) -> float:
        params, tokens = self._spec.params, sum(workload.q_lens)
        token_bytes = 2 * params.kv_heads * params.head_dim * ITEMSIZES[params.cache_dtype]
        moved = (workload.keys_read(params.sliding_window) + tokens * ("kv_cache" in self.server.arrays)) * token_bytes
        moved += 2 * tokens * params.q_heads * params.head_dim * ITEMSIZES[params.dtype]
        operations = 4 * workload.scores(params.sliding_window) * params.q_heads * params.head_dim
        return max(moved / self._ceilings[0], operations / self._ceilings[1])

    def gpu_times(self, workload: Workload, rounds: int) -> dict[str, float]:
        batches = self.server.batches(workload)
        calls = {"nojit": [functools.partial(self.op, *batch.values()) for batch in batches]}
        calls |= {f"{n}": [self._flash.bind(workload, batch, n) for batch in batches] for n in SPLIT_SETTINGS}
        if self._with_jit:
            calls["JIT"] = [self._jit(batch) for batch in batches]
        ours, theirs = calls["nojit"][0](), calls["0"][0]().float()
        difference = ((ours[0] if isinstance(ours, tuple) else ours)[: len(theirs)] - theirs).norm() / theirs.norm()
        if not difference < AGREEMENT[ITEMSIZES[self._spec.params.cache_dtype]]:
            raise SystemExit(f"the outputs differ by {difference:.1e} on {workload}")
        times = gpu_us(calls, rounds)
        times["FlashAttention-3"] = min(times.pop(f"{n}") for n in SPLIT_SETTINGS)
        return times | {"floor": self.floor_us(workload)}

    def host_times(self) -> dict[str, float]:
        workload = STANDARD["decode 1 x 1k"]
        first, second = self.server.batches(workload)[:2]
        arrays = tuple(first.values())
        calls = {
            "nojit": lambda: self.op(*arrays),
            "FlashAttention-3": self._flash.bind(workload, second, 0, stand_in=True),
            "without a write": self._flash.attention(workload, second, 0),
        }
        return host_us(calls | ({"JIT": self._jit(first)} if self._with_jit else {}))


def speedups(rows: list[dict[str, float]], rival: str = "FlashAttention-3") -> str:
    ratios = [row[rival] / row["nojit"] for row in rows]
    return f"{statistics.geometric_mean(ratios):.2f}x (from {min(ratios):.2f}x to {max(ratios):.2f}x)"


def report(comparison: Comparison, options: argparse.Namespace) -> dict[str, Any]:
    print(f"\n{comparison.op.name} on {torch.cuda.get_device_name()}, GPU µs")
    rows = {
        name: comparison.gpu_times(workload, options.rounds)
        for name, workload in STANDARD.items()
        if comparison.server.serves(workload)
    }
    print(f"{'':28}" + "".join(f"{column:>18}" for column in [*next(iter(rows.values())), "speed-up"]))
    for name, row in rows.items():
        cells = "".join(f"{time:18.1f}" for time in row.values())
        print(f"{name:28}{cells}{row['FlashAttention-3'] / row['nojit']:17.2f}x")
    print(f"geometric mean: {speedups(list(rows.values()))}")
    results: dict[str, Any] = {"workloads": rows}
    samples = {"traffic": sample_traffic(options.traffic, options.steps, options.seed)} if options.traffic else {}
    samples |= {"chunks": sample_chunks(options.steps, options.seed)} if options.chunks else {}
    for name, workloads in samples.items():
        results[name] = steps = [
            comparison.gpu_times(workload, 3) for workload in workloads if comparison.server.serves(workload)
        ]
        print(f"{len(steps)} steps of {name}: {speedups(steps)}; the floor is at {speedups(steps, 'floor')}")
        if options.jit:
            print(f"  against the JIT: {speedups(steps, 'JIT')}")
    results["host"] = comparison.host_times()
    print("host µs:", {name: round(us, 1) for name, us in results["host"].items()})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--op", action="append", help="by default, llama3-8b/attention")
    parser.add_argument("--traffic", type=Path, help="also time steps sampled from this log")
    parser.add_argument("--chunks", action="store_true", help="also time random chunks over long contexts")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--jit", action="store_true", help="also time the same kernels through Triton's JIT")
    parser.add_argument("--json", type=Path, help="write all figures here")
    options = parser.parse_args()
    ceilings = measure_ceilings()
    print(f"ceilings: a copy at {ceilings[0] / 1e6:.2f} TB/s, a matrix product at {ceilings[1] / 1e6:.0f} TFLOP/s")
    names = options.op or ["llama3-8b/attention"]
    results = {name: report(Comparison(options.bundle, name, options.jit, ceilings), options) for name in names}
    if options.json:
        options.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "ops": results}))


if __name__ == "__main__":
    main()
