"""Compare an attention op with FlashAttention-3 and the hardware's limit, on one GPU in one run.

    python benchmarks/attention.py BUNDLE [--op NAME]... [--traffic STEPS.jsonl]... [--more] [--jit] [--json FILE]

FlashAttention-3 comes from vLLM's wheel, which must be importable. It writes the cache if our op does.
"nojit" is one layer of a step, plus its share of the schedule.
"""

import argparse
import functools
import itertools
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
from nojit_kernels.attention.testing.prefixes import number_pages
from timing import gpu_us, host_us
from workloads import SHARED, SPECULATIVE, STANDARD, Case, Server, sample_chunks, sample_traffic

# Each side is accurate to 1e-2. Over an fp8 cache FlashAttention-3 also rounds queries and weights to fp8.
AGREEMENT = {2: 1e-2, 1: 1e-1}
LAYERS = 32
FLASH, CASCADE = "FlashAttention-3", "cascade"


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

    def floor_us(self, case: Case) -> float:
        """Return the time to move each key, query and result once, or to do the products, whichever is longer."""
        params, (workload, prefixes), tokens = self._spec.params, case, sum(case.workload.q_lens)
        stored = 1 + max(int(row.max(initial=0)) for row in number_pages(workload.kv_lens, prefixes, params.page_size))
        keys = min(workload.keys_read(params.sliding_window), stored * params.page_size)
        token_bytes = 2 * params.kv_heads * params.head_dim * ITEMSIZES[params.cache_dtype]
        moved = (keys + tokens * ("kv_cache" in self.server.arrays)) * token_bytes
        moved += 2 * tokens * params.q_heads * params.head_dim * ITEMSIZES[params.dtype]
        operations = 4 * workload.scores(params.sliding_window) * params.q_heads * params.head_dim
        return max(moved / self._ceilings[0], operations / self._ceilings[1])

    def gpu_times(self, case: Case, rounds: int) -> dict[str, float]:
        workload, flash, batches = case.workload, self._flash, self.server.batches(*case)
        schedules, layers = zip(*map(self.server.staged, batches), strict=True)
        calls = {"layer": layers, "one call": [functools.partial(self.op, *batch.values()) for batch in batches]}
        if self._with_jit:
            calls["JIT"] = [self._jit(batch) for batch in batches]
        rivals = {FLASH: functools.partial(flash.attention, workload)}
        if case.prefixes:
            rivals[CASCADE] = functools.partial(flash.cascade, case)
        for (rival, attention), splits in itertools.product(rivals.items(), SPLIT_SETTINGS):
            calls[f"{rival} {splits}"] = [flash.with_write(attention(it, splits), workload, it) for it in batches]
        if self._spec.params.batch_invariant:  # FlashAttention-3 is invariant only if it does not split
            calls["one split"] = [flash.with_write(flash.attention(workload, it, 1), workload, it) for it in batches]
        expected = calls[f"{FLASH} 0"][0]().float()
        for name, (call, *_) in calls.items():
            found = found[0] if isinstance(found := call(), tuple) else found
            difference = (found[: len(expected)] - expected).norm() / expected.norm()
            if not difference < AGREEMENT[ITEMSIZES[self._spec.params.cache_dtype]]:
                raise SystemExit(f"the outputs of {name} and {FLASH} differ by {difference:.1e} on {workload}")
        times = gpu_us(calls | {"schedule": schedules[:1]}, rounds)
        for rival in rivals:
            times[rival] = min(times.pop(f"{rival} {splits}") for splits in SPLIT_SETTINGS)
        return {"nojit": times.pop("layer") + times["schedule"] / LAYERS, **times, "floor": self.floor_us(case)}

    def host_times(self) -> dict[str, float]:
        workload = STANDARD["decode 1 x 1k"]
        first, second = self.server.batches(workload)[:2]
        (schedule, layer), attention = self.server.staged(first), self._flash.attention(workload, second, 0)
        calls = {
            "layer": layer,
            "schedule": schedule,
            "one call": functools.partial(self.op, *first.values()),
            FLASH: self._flash.with_write(attention, workload, second, stand_in=True),
            "without a write": attention,
        }
        return host_us(calls | ({"JIT": self._jit(first)} if self._with_jit else {}))


def speedups(rows: list[dict[str, float]], rival: str = FLASH, ours: str = "nojit") -> str:
    ratios = [row[rival] / row[ours] for row in rows]
    return f"{statistics.geometric_mean(ratios):.2f}x (from {min(ratios):.2f}x to {max(ratios):.2f}x)"


def print_summary(name: str, rows: list[dict[str, float]]) -> None:
    means = {column: round(statistics.geometric_mean(row[column] for row in rows), 1) for column in rows[0]}
    print(f"{len(rows)} {name}, geometric mean: {means}")
    print(f"  over {FLASH}: {speedups(rows)}; in one call: {speedups(rows, ours='one call')}")
    if CASCADE in means:
        print(f"  over the {CASCADE}: {speedups(rows, CASCADE)}")


def print_table(rows: dict[str, dict[str, float]]) -> None:
    print(f"{'':32}" + "".join(f"{column:>17}" for column in [*next(iter(rows.values())), "speed-up"]))
    for name, row in rows.items():
        print(f"{name:32}{''.join(f'{time:17.1f}' for time in row.values())}{row[FLASH] / row['nojit']:16.2f}x")


def report(comparison: Comparison, options: argparse.Namespace) -> dict[str, Any]:
    print(f"\n{comparison.op.name} on {torch.cuda.get_device_name()}, GPU µs")
    tables = {"workloads": {name: Case(workload) for name, workload in STANDARD.items()}}
    samples = {path.stem: sample_traffic(path, options.steps, options.seed) for path in options.traffic}
    if options.more:
        tables |= {"speculative": {name: Case(each) for name, each in SPECULATIVE.items()}, "shared": SHARED}
        samples["chunks"] = [*map(Case, sample_chunks(options.steps, options.seed))]
    serves, results = comparison.server.serves, dict[str, Any](samples={})
    for title, cases in tables.items():
        results[title] = {
            name: comparison.gpu_times(it, options.rounds) for name, it in cases.items() if serves(it.workload)
        }
        if results[title]:
            print_table(results[title])
            print_summary(title, list(results[title].values()))
    for name, steps in samples.items():
        if rows := [comparison.gpu_times(case, 3) for case in steps if serves(case.workload)]:
            results["samples"][name] = rows
            print_summary(f"of {name}", rows)
    results["host"] = comparison.host_times()
    print("host µs:", {name: round(us, 1) for name, us in results["host"].items()})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--op", action="append", help="by default, llama3-8b/attention")
    parser.add_argument("--traffic", type=Path, action="append", default=[], help="also time steps of this log")
    parser.add_argument("--more", action="store_true", help="also time speculation, shared prefixes and random chunks")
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
