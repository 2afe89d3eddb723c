"""Time the three attention ops on the same batches, at each head size.

python benchmarks/layouts.py FOLDER [--build-only]      builds its own bundle in FOLDER, unless one is there
"""

import argparse
import functools
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import nojit
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest
from timing import gpu_us
from workloads import STANDARD, Server, Workload

HEAD_DIMS = (64, 80, 96, 112, 128, 192, 256)
KERNELS = {
    "ragged": "ragged_paged_attention",
    "readonly": "ragged_paged_attention_readonly",
    "paged": "paged_attention",
}
WORKLOADS = {
    "decode 8 x 4k": STANDARD["decode 8 x 4k"],
    "48 uneven decodes": Workload([1] * 48, random.Random(0).choices(range(50, 3000), k=48)),
    "mixed": Workload([1] * 32 + [1500], [1500] * 32 + [2500]),
}


def build_bundle(folder: Path) -> None:
    lines = ['targets = ["cuda:sm90"]']
    for head_dim in HEAD_DIMS:
        for name, kernel in KERNELS.items():
            lines += [f"[ops.{name}-{head_dim}]", f'kernel = "{kernel}"', 'dtype = "bfloat16"', "q_heads = 32"]
            lines += ["kv_heads = 8", f"head_dim = {head_dim}", "page_size = 16", f"softmax_scale = {head_dim**-0.5}"]
            lines += ["buckets.seqs = 256", "buckets.pages_per_seq = 1024"]
            lines += [] if name == "paged" else ["buckets.tokens = [256, 2048]"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "layouts.toml").write_text("\n".join(lines))
    build(read_manifest(folder / "layouts.toml"), folder, jobs=os.cpu_count() or 1)


def time_head_size(folder: Path, head_dim: int) -> None:
    bundle, server = nojit.load(folder), Server(folder, f"layouts/ragged-{head_dim}")
    ragged, readonly, paged = (bundle[f"layouts/{name}-{head_dim}"] for name in KERNELS)
    for label, workload in WORKLOADS.items():
        batches = server.batches(workload)
        expected = [ragged(**batch)[0] for batch in batches][0]  # noqa: RUF015 (all must write before the copies)
        keys, values = server.keys_and_values()
        calls: dict[str, list[Callable[[], Any]]] = {"ragged": [functools.partial(ragged, **b) for b in batches]}
        calls["readonly"] = [
            functools.partial(
                readonly, b["queries"], keys, values, b["kv_lens"], b["block_tables"], b["query_start_loc"],
                b["distribution"][2:],
            )
            for b in batches
        ]  # fmt: skip
        if max(workload.q_lens) == 1:
            caches = (
                keys.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous(),
                values.permute(0, 2, 3, 1).contiguous(),
            )
            rows = len(expected)
            calls["paged"] = [
                functools.partial(paged, b["queries"], *caches, b["block_tables"][:rows], b["kv_lens"][:rows])
                for b in batches
            ]
        for name in list(calls)[1:]:
            torch.testing.assert_close(calls[name][0](), expected, atol=1e-2, rtol=1e-2)
        times = gpu_us(calls, rounds=3)
        ratios = "".join(f"  {name} {time / times['ragged']:.2f}" for name, time in list(times.items())[1:])
        print(f"head size {head_dim:3}, {label:18} ragged {times['ragged']:6.1f} µs; time over that:{ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--build-only", action="store_true", help="needs no GPU")
    options = parser.parse_args()
    if not (options.folder / "index.json").exists():
        build_bundle(options.folder)
    if not options.build_only:
        for head_dim in HEAD_DIMS:
            time_head_size(options.folder, head_dim)


if __name__ == "__main__":
    main()
