"""Describe a model's attention layers, and match each to the op that was built for it. No framework is needed."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nojit.errors import ArgumentError, IncompatibleBundleError
from nojit.op import LoadedOp

_ARRAYS = ["queries", "keys", "values", "kv_cache", "kv_lens", "block_tables", "query_start_loc", "distribution"]


class AttentionLayer(NamedTuple):
    """What a layer computes, under the names of the manifest's keys."""

    q_heads: int
    kv_heads: int
    head_dim: int
    softmax_scale: float
    sliding_window: int | None = None
    logits_soft_cap: float | None = None
    attention_sink: bool = False


class ModelAttention(NamedTuple):
    """A model's attention, over all of its ranks."""

    layers: tuple[AttentionLayer, ...]
    # The longest sequence and the dtype, if the model's configuration gives them.
    context: int | None
    dtype: str | None


class AttentionOps:
    """The `ragged_paged_attention` ops of a bundle. `how_to_choose` tells the user how to leave some of them out."""

    def __init__(self, ops: Mapping[str, LoadedOp], how_to_choose: str) -> None:
        self._ops = [op for op in ops.values() if [array.name for array in op.signature.arrays[:-1]] == _ARRAYS]
        self._how_to_choose = how_to_choose
        self._found: dict[tuple[AttentionLayer, str], LoadedOp] = {}
        if not self._ops:
            raise IncompatibleBundleError(
                f"expected a ragged_paged_attention op, found {', '.join(ops) or 'none'}; `nojit init` writes one"
            )

    def find(self, layer: AttentionLayer, dtype: str) -> LoadedOp:
        """Return the one op that was built for `layer` with queries, keys and values of `dtype`."""
        if (layer, dtype) not in self._found:
            self._found[layer, dtype] = self._only_match({"dtype": dtype, "causal": True} | layer._asdict())
        return self._found[layer, dtype]

    def _only_match(self, needs: Mapping[str, Any]) -> LoadedOp:
        shortfalls = {op: _shortfalls(op, needs) for op in self._ops}
        matches = [op for op in self._ops if not shortfalls[op]]
        if len(matches) > 1:
            names = ", ".join(op.name for op in matches)
            raise ArgumentError(f"{names} all fit a layer; choose with {self._how_to_choose}")
        if not matches:
            reasons = "".join(f"\n  {op.name}: {'; '.join(shortfalls[op])}" for op in self._ops)
            raise IncompatibleBundleError(f"no op fits a layer; `nojit init` writes the model's manifest:{reasons}")
        return matches[0]


def mismatches(params: Mapping[str, Any], needs: Mapping[str, Any]) -> list[str]:
    """Describe each manifest key in which an op's `params` differ from what a layer `needs`."""
    built = {"causal": True} | dict(params)  # older bundles lack this key
    return [
        f"built with {key} = {built.get(key)}, and the layer has {need}"
        for key, need in needs.items()
        if not _same(built.get(key), need)
    ]


def manifest_lines(keys: Mapping[str, Any]) -> str:
    """Write the `keys` that are not None as lines of a manifest."""
    # These values are spelt the same in JSON and TOML.
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)


def _shortfalls(op: LoadedOp, needs: Mapping[str, Any]) -> list[str]:
    found = mismatches(op.params, needs)
    queries, keys, *_ = op.signature.arrays
    return found if keys.dtype == queries.dtype else [*found, "its fp8 cache needs quantize_on_write = true"]


def _same(built: Any, need: Any) -> bool:
    if isinstance(built, float) and need is not None:
        return math.isclose(built, need, rel_tol=1e-6)  # kernels hold it as a float32
    return bool(built == need)
