"""Serve ragged batches from a bundle, on a GPU if there is one and otherwise on the CPU. Nothing compiles.

python examples/serve.py [BUNDLE] [--traffic STEPS.jsonl] [--steps N]
"""

import argparse
import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import nojit

# Each step's first and last sequence are checked against attention in float64.
TOLERANCE = 1e-2


class Arrays:
    """CUDA targets take torch tensors, and the others NumPy or JAX arrays."""

    def __init__(self, target: str) -> None:
        self._torch: Any = __import__("torch") if target.startswith("cuda") else None
        self._noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(ml_dtypes.bfloat16)

    def normal(self, *shape: int) -> Any:
        if self._torch:
            return self._torch.randn(shape, dtype=self._torch.bfloat16, device="cuda")
        self._noise = np.roll(self._noise, 12345)
        return np.resize(self._noise, shape)

    def indices(self, values: Any) -> Any:
        values = np.asarray(values, np.int32)
        return self._torch.from_numpy(values).cuda() if self._torch else values

    def place(self, array: Any) -> Any:
        """On the device, once. A NumPy array would be copied there within a step."""
        return array if self._torch else __import__("jax").device_put(array).block_until_ready()

    def read(self, array: Any, rows: Any) -> np.ndarray:
        return array[rows].double().cpu().numpy() if self._torch else np.asarray(array)[rows].astype(np.float64)


def expected_row(params: Any, query: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """For one token's `query` [q_heads, head_dim], over its `slots` [kv_len, kv_heads, K and V, head_dim]."""
    keys, values = (slots[:, :, part].transpose(1, 0, 2) for part in (0, 1))
    scores = query.reshape(params["kv_heads"], -1, params["head_dim"]) @ keys.transpose(0, 2, 1)
    weights = np.exp((scores - scores.max(axis=-1, keepdims=True)) * params["softmax_scale"])
    return (weights @ values / weights.sum(axis=-1, keepdims=True)).reshape(query.shape)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", nargs="?", default="artifacts")
    parser.add_argument("--traffic", type=Path, default=Path(__file__).with_name("steps.jsonl"))
    parser.add_argument("--steps", type=int, default=20, help="so many, spread evenly over the log")
    parser.add_argument("--target", help="by default, the best for this machine")
    options = parser.parse_args()
    lines = options.traffic.read_text(encoding="utf-8-sig").strip().splitlines()
    steps = [json.loads(line) for line in lines[:: math.ceil(len(lines) / options.steps)]]

    bundle = nojit.load(options.bundle, target=options.target)
    bundle.preload()
    attention = bundle["llama3-8b/attention"]
    params, arrays = attention.params, Arrays(bundle.target)
    page_size, kv_heads, head_dim = params["page_size"], params["kv_heads"], params["head_dim"]
    page_counts = [[math.ceil(kv_len / page_size) for kv_len in step["kv_lens"]] for step in steps]
    width = max(map(max, page_counts))
    # A batch that no bucket holds is refused now, and not in the middle of serving.
    attention.require(
        tokens=max(sum(step["q_lens"]) for step in steps), seqs=max(map(len, page_counts)), pages_per_seq=width
    )
    # An executable is built for the manifest's cache sizes. A cubin takes any.
    on_gpu = bundle.target.startswith("cuda")
    num_pages = max(map(sum, page_counts)) if on_gpu else int(np.max(params["num_pages"]))
    kv_cache = arrays.place(arrays.normal(num_pages, page_size, kv_heads, 2, head_dim))  # the requests' pasts
    print(f"{bundle.target}: {len(steps)} steps over a cache of {num_pages} pages")

    rng, worst = np.random.default_rng(0), 0.0
    for step, counts in zip(steps, page_counts, strict=True):
        q_lens, kv_lens = step["q_lens"], step["kv_lens"]
        seqs, tokens, starts = len(q_lens), sum(q_lens), [0, *itertools.accumulate(q_lens)]
        if sum(counts) > num_pages:
            print(f"{seqs:4} sequences: skipped, they need {sum(counts)} pages")
            continue
        tables = np.zeros((seqs, width), np.int32)
        tables[np.arange(width) < np.array(counts)[:, None]] = rng.permutation(num_pages)[: sum(counts)]
        queries = arrays.normal(tokens, params["q_heads"], head_dim)
        keys, values = (arrays.normal(tokens, kv_heads, head_dim) for _ in range(2))
        indices = [arrays.indices(entries) for entries in (kv_lens, tables, starts, [0, 0, seqs])]

        began = time.perf_counter()
        scheduled = attention.schedule(*indices, tokens=tokens)  # once for all of a model's layers
        out, kv_cache = scheduled(queries, keys, values, kv_cache)  # in each layer
        arrays.read(out, 0)  # waits for the result
        elapsed = time.perf_counter() - began

        for seq in (0, seqs - 1):
            new = slice(starts[seq], starts[seq + 1])
            slots = arrays.read(kv_cache, tables[seq, : counts[seq]]).reshape(-1, kv_heads, 2, head_dim)[: kv_lens[seq]]
            slots[-q_lens[seq] :] = np.stack([arrays.read(keys, new), arrays.read(values, new)], axis=2)
            expected = expected_row(params, arrays.read(queries, new.stop - 1), slots)
            error = np.linalg.norm(arrays.read(out, new.stop - 1) - expected) / np.linalg.norm(expected)
            worst = np.maximum(worst, error)
        bucket = attention.bucket(tokens=tokens, seqs=seqs, pages_per_seq=width)
        print(f"{seqs:4} sequences, {tokens:5} tokens: {elapsed * 1e3:7.2f} ms in the bucket {bucket}")
    print(f"largest relative error: {worst:.1e}")
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (nojit.Error, OSError) as error:
        sys.exit(f"error: {error}")
