"""A small and a large call of each op. The sizes are odd, so they fill no tile and no bucket."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nojit import Bundle, LoadedOp
from nojit.format.schema import decode
from nojit_aot import Op
from nojit_kernels.attention import paged, ragged, readonly
from nojit_kernels.attention.testing import batches
from nojit_kernels.candidates.ops import MASK, SELECT
from nojit_kernels.nsa.op import OP as NSA

# Attention's sizes are (q_lens, kv_lens). The `cpu` target has smaller buckets, and is slow.
STEPS = {
    "small": ([1] * 5, [771, 35, 402, 119, 263]),
    "large": ([1] * 22 + [1203], [*range(1001, 3200, 100), 2501]),
    "large on cpu": ([1] * 10 + [203], [*range(101, 1100, 100), 501]),
}
DECODES = {size: ([1] * len(kv_lens), kv_lens) for size, (_, kv_lens) in STEPS.items()}
LOGITS = {
    "small": {"rows": 5, "width": 20011},
    "large": {"rows": 301, "width": 100003},
    "large on cpu": {"rows": 53, "width": 100003},
}
LISTS = {
    "small": {"batch": 3, "tokens": 301},
    "large": {"batch": 3, "tokens": 20011},
    "large on cpu": {"batch": 3, "tokens": 7001},
}
# By their names in a bundle of shapes/.
OPS: dict[str, tuple[Op[Any], dict[str, Any]]] = {
    "llama3-8b/attention": (ragged.OP, STEPS),
    "llama3-8b-vllm/attention": (readonly.OP, STEPS),
    "llama3-8b-vllm/decode": (paged.OP, DECODES),
    "deepseek-sparse/select": (SELECT, LOGITS),
    "deepseek-sparse/mask": (MASK, LOGITS),
    "nsa/block_mask": (NSA, LISTS),
}
TABLE_PAGES = 301


class Case(NamedTuple):
    op: LoadedOp
    size: str
    # NumPy arrays and numbers, by name.
    arguments: dict[str, Any]

    def narrower(self, by: int) -> "Case":
        """Return this case with its last axis (spare pages, columns or tokens) shorter `by` so many entries."""
        axis, arguments = list(self.op.buckets)[-1], dict(self.arguments)
        for array in self.op.signature.inputs:
            if axis in array.shape:
                kept = tuple(slice(-by if size == axis else None) for size in array.shape)
                arguments[array.name] = arguments[array.name][kept].copy()
        return self._replace(arguments=arguments)


def cases(bundle: Bundle, name: str) -> Iterator[Case]:
    op, (declared, sizes) = bundle[name], OPS[name]
    params, rng = decode(declared.params, dict(op.params)), np.random.default_rng(0)
    on_cpu = bundle.target == "cpu"
    for size, chosen in ("small", sizes["small"]), ("large", sizes["large on cpu" if on_cpu else "large"]):
        if isinstance(chosen, dict):
            yield Case(op, size, declared.arguments(params, chosen, rng) | {"max_seqlen": None})
            continue
        padded = {"pages_per_seq": TABLE_PAGES} | ({"num_pages": params.num_pages} if on_cpu else {})
        yield Case(op, size, batches.batch_for(params, *chosen, rng, padded))
