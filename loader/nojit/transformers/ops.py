"""Choose the op that was built for a layer."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from nojit.errors import ArgumentError, IncompatibleBundleError
from nojit.op import LoadedOp

_ARRAYS = ["queries", "keys", "values", "kv_cache", "kv_lens", "block_tables", "query_start_loc", "distribution"]


class LayerConfig(NamedTuple):
    """What a layer computes, under the names of the manifest's keys."""

    dtype: torch.dtype
    q_heads: int
    kv_heads: int
    head_dim: int
    softmax_scale: float
    sliding_window: int | None
    logits_soft_cap: float | None
    attention_sink: bool


class AttentionOps:
    """The `ragged_paged_attention` ops of a bundle."""

    def __init__(self, ops: Mapping[str, LoadedOp]) -> None:
        self._ops = [op for op in ops.values() if [array.name for array in op.signature.arrays[:-1]] == _ARRAYS]
        self._found: dict[LayerConfig, LoadedOp] = {}
        if not self._ops:
            raise IncompatibleBundleError(
                f"expected a ragged_paged_attention op, found {', '.join(ops) or 'none'}; `nojit init` writes one"
            )

    def find(self, layer: LayerConfig) -> LoadedOp:
        """Return the one op that was built for `layer`."""
        if layer not in self._found:
            self._found[layer] = self._only_match(layer)
        return self._found[layer]

    def _only_match(self, layer: LayerConfig) -> LoadedOp:
        mismatches = {op: _mismatches(op, layer) for op in self._ops}
        matches = [op for op in self._ops if not mismatches[op]]
        if len(matches) > 1:
            raise ArgumentError(
                f"{', '.join(op.name for op in matches)} all fit a layer; choose with attach(ops=[...])"
            )
        if not matches:
            reasons = "".join(f"\n  {op.name}: {'; '.join(mismatches[op])}" for op in self._ops)
            raise IncompatibleBundleError(f"no op fits a layer; `nojit init` writes the model's manifest:{reasons}")
        return matches[0]


def _mismatches(op: LoadedOp, layer: LayerConfig) -> list[str]:
    needs = layer._asdict() | {"dtype": str(layer.dtype).removeprefix("torch.")}
    mismatches = [
        f"built with {key} = {op.params[key]}, and the layer has {need}"
        for key, need in needs.items()
        if not _same(op.params[key], need)
    ]
    queries, keys, *_ = op.signature.arrays
    return mismatches if keys.dtype == queries.dtype else [*mismatches, "its fp8 cache needs quantize_on_write = true"]


def _same(built: Any, need: Any) -> bool:
    if isinstance(built, float) and need is not None:
        return math.isclose(built, need, rel_tol=1e-6)  # kernels hold it as a float32
    return bool(built == need)
