"""The attention batches that the benchmarks time."""

import functools
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import nojit
from nojit.format.index import Index
from nojit_aot.spec import OpSpec
from nojit_kernels.attention.testing.prefixes import Prefixes
from nojit_kernels.attention.testing.workloads import PagedCache, Workload, decodes
from timing import Call

STANDARD = {
    "decode 1 x 1k": decodes(1, 1024),
    "decode 1 x 32k": decodes(1, 32768),
    "decode 8 x 4k": decodes(8, 4096),
    "decode 64 x 4k": decodes(64, 4096),
    "decode 256 x 1k": decodes(256, 1024),
    "decode 63 x 256 + 1 x 64k": Workload([1] * 64, [256] * 63 + [65536]),
    "prefill 1 x 8k": Workload([8192], [8192]),
    "prefill 16 x 512": Workload([512] * 16, [512] * 16),
    "63 decodes of 2k + 2k of 8k": Workload([1] * 63 + [2048], [2048] * 63 + [8192]),
}
SPECULATIVE = {
    f"{seqs} x {queries} queries on {keys // 1024}k": Workload([queries] * seqs, [keys] * seqs)
    for seqs, queries, keys in [(64, 2, 2048), (32, 5, 4096), (8, 16, 8192), (4, 33, 12288), (16, 64, 6144)]
}


class Case(NamedTuple):
    workload: Workload
    prefixes: Prefixes = ()


def groups(count: int, members: int, shared: int, own: int) -> Case:
    """Return `count` groups of decodes. Each group has one prefix, and each member about `own` keys more."""
    rng, seqs = random.Random(0), count * members
    kv_lens = [shared + rng.randint(own // 2, own * 3 // 2) for _ in range(seqs)]
    return Case(Workload([1] * seqs, kv_lens), [[(seq // members, shared)] for seq in range(seqs)])


SHARED = {
    "64 decodes on a prefix of 4k": groups(1, 64, 4096, 300),
    "32 decodes on a prefix of 15k": groups(1, 32, 15360, 550),
    "32 groups of 8 on 1k": groups(32, 8, 1024, 500),
    "16 groups of 4 on 4k": groups(16, 4, 4096, 200),
}


def sample_traffic(path: Path, count: int, seed: int) -> list[Case]:
    """Sample a log's steps. One may have the key "shared", with the `Prefixes` of its sequences."""
    lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
    steps = map(json.loads, random.Random(seed).sample(lines, min(count, len(lines))))
    return [Case(Workload(step["q_lens"], step["kv_lens"]), step.get("shared", ())) for step in steps]


def sample_chunks(count: int, seed: int) -> list[Workload]:
    """Draw `count` log-uniform chunks of 8 to 2,048 queries after 1k to 30k keys, half with up to 100 decodes."""
    rng, workloads = random.Random(seed), []

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    for at in range(count):
        queries, beside = between(8, 2048), [between(300, 3000) for _ in range(at % 2 * between(1, 100))]
        workloads.append(Workload([1] * len(beside) + [queries], [*beside, queries + between(1000, 30000)]))
    return workloads


class Server(PagedCache):
    """An attention op of a bundle, with tables as large as its largest bucket."""

    def __init__(self, folder: Path, name: str) -> None:
        bundle = nojit.load(folder)
        self.op, self.spec = (
            bundle[name],
            OpSpec.from_entry(name, bundle.target, Index(folder)[bundle.target].ops[name]),
        )
        super().__init__(self.spec.params, self.spec.signature, bundle.target.partition(":")[0])
        self._largest = {axis: bounds[-1] for axis, bounds in self.op.buckets.items()}

    def serves(self, workload: Workload) -> bool:
        longest, seqs = self._largest["pages_per_seq"] * self.spec.params.page_size, self._largest["seqs"]
        fits = (
            sum(workload.q_lens) <= self._largest["tokens"] if "tokens" in self._largest else max(workload.q_lens) == 1
        )
        return fits and len(workload.q_lens) <= seqs and max(workload.kv_lens) <= longest

    def keys_and_values(self) -> tuple[Any, Any]:
        """Return copies of the cache, as [pages, page_size, kv_heads, head_dim]."""
        params, arrays = self.spec.params, self.arrays
        if "kv_cache" in arrays:
            rows = arrays["kv_cache"].flatten(2, 3)[:, :, : 2 * params.kv_heads, : params.head_dim]
            keys, values = rows[:, :, 0::2], rows[:, :, 1::2]
        elif "k_cache" in arrays:
            keys, values = arrays["k_cache"].permute(0, 3, 1, 2, 4).flatten(3), arrays["v_cache"].permute(0, 3, 1, 2)
        else:
            keys, values = arrays["k_pages"], arrays["v_pages"]
        return keys.contiguous(), values.contiguous()

    def batches(self, workload: Workload, prefixes: Prefixes = ()) -> list[dict[str, Any]]:
        return self.argument_sets(workload, self._largest, prefixes)

    def staged(self, batch: dict[str, Any]) -> tuple[Call, Call]:
        """Schedule `batch`. Return a call that schedules it again, and one that runs a layer."""
        indices = [batch[name] for name in self.spec.stage.arrays]
        layer = [array for name, array in batch.items() if name not in self.spec.stage.arrays]
        sizes = {"tokens": len(layer[0])} if "tokens" in self._largest else {}
        step = self.op.schedule(*indices, **sizes)
        return functools.partial(self.op.schedule, *indices, **sizes, out=step), functools.partial(step, *layer)
