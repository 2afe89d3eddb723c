"""Count the operations and bytes of our TPU kernel and of JAX's ragged paged attention kernel. Nothing is timed.

Run `make check-tpu` once, for its second interpreter, and then `python -m benchmarks.tpu_counts`.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as theirs
from rich import box
from rich.console import Console
from rich.table import Table

from nojit.format.dtypes import ITEMSIZES
from nojit_aot import Target
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.ragged import tiling_for, write_and_attend
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.params import RaggedParams
from tools.mosaic.layout import CHECKED_CHIPS, Layout, export_for, kernels_in, lay_out
from tools.traffic import bytes_moved

LLAMA = RaggedParams(dtype="bfloat16", q_heads=32, kv_heads=8, head_dim=128, page_size=128, softmax_scale=128**-0.5)
MODELS = {
    "32/8 x 128, bf16": LLAMA,
    "32/8 x 128, fp8": dataclasses.replace(LLAMA, kv_dtype="float8_e4m3fn"),
    "32/8 x 128, f32": dataclasses.replace(LLAMA, dtype="float32"),
    "8/1 x 128, bf16": dataclasses.replace(LLAMA, q_heads=8, kv_heads=1),
    "8/8 x 128, bf16": dataclasses.replace(LLAMA, q_heads=8),
    "32/16 x 128, bf16, window, cap": dataclasses.replace(
        LLAMA, kv_heads=16, sliding_window=4096, logits_soft_cap=50.0
    ),
}
TILE_KEYS, TILE_QUERIES = 512, {"decode": 1, "prefill": 64}
# (q_len, kv_len) of each sequence.
BATCHES = {
    "64 decodes, contexts 100 to 4,000": [(1, int(kv_len)) for kv_len in np.linspace(100, 4000, 64)],
    "prefill of 2,048": [(2048, 2048)],
    "chunk of 512 at 8,192": [(512, 8192)],
    "32 decodes and a chunk of 480": [(1, 1000 + 37 * seq) for seq in range(32)] + [(480, 2000)],
    "chunk of 512 at 32,768": [(512, 32768)],
    "chunk of 1,024 at 32,768": [(1024, 32768)],
    "chunk of 2,048 at 32,768": [(2048, 32768)],
}


def arguments_for(params: RaggedParams, lengths: list[tuple[int, int]]) -> dict[str, Any]:
    """Return all-zero arguments for the (q_len, kv_len) pairs `lengths`, on which alone the counts depend."""
    q_lens, kv_lens = np.array(lengths, np.int32).T
    new = np.zeros((q_lens.sum(), params.kv_heads, params.head_dim), params.cache_dtype)
    return {
        "queries": np.zeros((q_lens.sum(), params.q_heads, params.head_dim), params.dtype),
        "keys": new,
        "values": new,
        "kv_cache": np.zeros((2, params.page_size, *params.slot_shape), params.cache_dtype),
        "kv_lens": kv_lens,
        "block_tables": np.zeros((len(lengths), math.ceil(kv_lens.max() / params.page_size)), np.int32),
        "query_start_loc": np.cumsum([0, *q_lens], dtype=np.int32),
        "distribution": np.array([0, 0, len(lengths)], np.int32),
        "attention_sink": None,
        **{name: np.float32(value) for name, value in (("k_scale", 1), ("v_scale", 1), ("q_scale", 0))},
    }


def our_layout(params: RaggedParams, chip: str, tile: Tile) -> Layout:
    function = functools.partial(write_and_attend, Machine(chip), params, Tiling((tile,)))
    exported = export_for(chip, lambda arguments: function(**arguments), arguments_for(params, [(256, 4096)]))
    return lay_out(kernels_in(exported), chip)[-1]


def their_layout(params: RaggedParams, chip: str, tile: Tile) -> Layout:
    given = arguments_for(params, [(256, 4096)])
    scale = 1.5 if params.kv_dtype else None
    function = functools.partial(
        theirs.ragged_paged_attention,
        sm_scale=params.softmax_scale,
        sliding_window=params.sliding_window,
        soft_cap=params.logits_soft_cap,
        k_scale=scale,
        v_scale=scale,
        num_kv_pages_per_block=tile.keys // params.page_size,
        num_queries_per_block=tile.queries,
    )
    pages = given["kv_cache"].reshape(2, params.page_size, -1, params.head_dim)
    indices = given["kv_lens"], given["block_tables"], given["query_start_loc"], given["distribution"][2:]
    return lay_out(kernels_in(export_for(chip, function, given["queries"], pages, *indices)), chip)[-1]


def their_head_blocks(params: RaggedParams) -> int:
    """Return how many blocks of heads JAX's grid steps over. Our tile holds all heads."""
    rows = 2 * params.kv_heads
    return rows // theirs.kernel.get_min_heads_per_blk(params.q_heads, rows, params.dtype, params.cache_dtype)[1]


def count_except_matmuls(counts: dict[str, int]) -> int:
    return sum(count for name, count in counts.items() if name != "tpu.matmul")


def vector_row(params: RaggedParams, chip: str, tile: Tile) -> list[str]:
    ours, other = our_layout(params, chip, tile), their_layout(params, chip, tile)
    counts = sorted(map(count_except_matmuls, ours.per_tile[0]))
    compared = ["refused", ""]
    if not other.error:
        other_count = count_except_matmuls(other.per_tile[0][0]) * their_head_blocks(params)
        compared = [f"{other_count:,}", " / ".join(f"{count / other_count:.2f}" for count in counts)]
    return [" / ".join(f"{count:,}" for count in counts), *compared, f"{count_except_matmuls(ours.per_block[0]):,}"]


def vector_table() -> Table:
    table = Table("chip", "heads", "tile", "ours, inner / edge", "JAX's", "ratio", "ours, a block", box=box.MARKDOWN)
    older = [(chip, next(iter(MODELS))) for chip in CHECKED_CHIPS[:-1]]
    for chip, name in (*older, *((CHECKED_CHIPS[-1], name) for name in MODELS)):
        for phase, queries in TILE_QUERIES.items():
            table.add_row(chip, name, phase, *vector_row(MODELS[name], chip, Tile(queries, TILE_KEYS, 1, 256)))
    return table


def their_kv_tokens(lengths: list[tuple[int, int]], tile: Tile) -> int:
    """Count the KV tokens that JAX's kernel fetches: for each block of rows, whole tiles of each sequence in it."""
    row = fetched = 0
    for q_len, kv_len in lengths:
        blocks = math.ceil((row + q_len) / tile.block_queries) - row // tile.block_queries
        row, fetched = row + q_len, fetched + blocks * math.ceil(kv_len / tile.keys) * tile.keys
    return fetched


def our_bytes(tiling: Tiling, arguments: dict[str, Any]) -> int:
    moved = bytes_moved(LLAMA, tiling, arguments)
    # Where XLA interleaves the new tokens, it reads and writes them once.
    by_xla = 0 if tiling.held_tokens else 2 * (arguments["keys"].nbytes + arguments["values"].nbytes)
    return by_xla + sum(route.count("HBM") * count for route, count in moved.items())


def bytes_table() -> Table:
    table = Table("batch", "least MB", "ours", "ours, with write_kv", "JAX's, with no write", box=box.MARKDOWN)
    token_bytes = math.prod(LLAMA.slot_shape) * ITEMSIZES[LLAMA.cache_dtype]
    for name, lengths in BATCHES.items():
        arguments = arguments_for(LLAMA, lengths)
        tokens, (seqs, pages_per_seq) = len(arguments["queries"]), arguments["block_tables"].shape
        sizes = {"tokens": tokens, "seqs": seqs, "pages_per_seq": pages_per_seq}
        tiling = tiling_for(LLAMA, Target("tpu", "v6e"), sizes)
        rows_bytes = 2 * arguments["queries"].nbytes
        least_read = rows_bytes + sum(kv_len for _, kv_len in lengths) * token_bytes
        least = least_read + tokens * token_bytes
        ours = (our_bytes(each, arguments) / least for each in (tiling, dataclasses.replace(tiling, held_tokens=0)))
        other = (rows_bytes + their_kv_tokens(lengths, tiling.tiles[-1]) * token_bytes) / least_read
        table.add_row(name, f"{least / 1e6:.0f}", *(f"{ratio:.2f}" for ratio in (*ours, other)))
    return table


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    console = Console(width=120)
    console.print(f"Vector-register operations other than matrix products, for a tile of {TILE_KEYS} keys:")
    console.print(vector_table())
    console.print("HBM bytes on a v6e, over the least possible:")
    console.print(bytes_table())
