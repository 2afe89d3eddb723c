"""Find the ops that cover a vLLM server, or write the manifest's tables for them. This needs no vLLM."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from nojit.attention_layers import AttentionLayer, manifest_lines, mismatches
from nojit.errors import IncompatibleBundleError
from nojit.op import LoadedOp

KERNEL = "ragged_paged_attention_readonly"
# vLLM splits a larger block of its cache, such as a hybrid model's, into pages of this size.
PAGE_SIZE = 16
DTYPES = ("bfloat16", "float16")

_ARRAYS = ["q", "k_pages", "v_pages", "kv_lens", "page_indices", "cu_q_lens", "num_seqs"]
_FIXED_KEYS = {"causal": True, "schedule": True, "return_lse": False, "q_scale": None}
# A server's limit is the last bound of each axis, after those of these that are smaller.
_BOUNDS = {"tokens": (16, 64, 256, 2048), "seqs": (8, 256), "pages_per_seq": (1024,)}


class Limits(NamedTuple):
    """The largest batch of a server: its `--max-model-len`, `--max-num-batched-tokens` and `--max-num-seqs`."""

    context: int
    # These two are the largest of vLLM's defaults.
    tokens: int = 16_384
    seqs: int = 1024


class ServedLayer(NamedTuple):
    """A layer on one rank, with the server's settings that choose its op."""

    attention: AttentionLayer
    dtype: str
    # None for a cache of `dtype`.
    kv_dtype: str | None
    batch_invariant: bool
    page_size: int = PAGE_SIZE

    def manifest_keys(self) -> dict[str, Any]:
        keys = self._asdict()
        return dict(keys.pop("attention")._asdict(), **keys)

    def sizes(self, limits: Limits) -> dict[str, int]:
        """Return the size that each bucket axis must reach."""
        pages = math.ceil(limits.context / self.page_size)
        return {"tokens": limits.tokens, "seqs": limits.seqs, "pages_per_seq": pages}

    def manifest_table(self, name: str, limits: Limits) -> str:
        """Return the lines of a manifest that build the op `name` for this layer."""
        keys = {key: value for key, value in self.manifest_keys().items() if value is not False}
        buckets = {
            f"buckets.{axis}": [*(bound for bound in _BOUNDS[axis] if bound < size), size]
            for axis, size in self.sizes(limits).items()
        }
        return f"[ops.{name}]\n{manifest_lines({'kernel': KERNEL} | keys | buckets)}"


def page_sizes(bundle: Mapping[str, LoadedOp]) -> list[int]:
    """Return the page sizes that the bundle's ops can read."""
    return sorted({op.params["page_size"] for op in _candidates(bundle)}) or [PAGE_SIZE]


def find_op(bundle: Mapping[str, LoadedOp], layer: ServedLayer, limits: Limits) -> LoadedOp | None:
    """Return an op that serves `layer` in every batch within `limits`. Any of several gives the same attention."""
    return next((op for op in _candidates(bundle) if not _shortfalls(op, layer, limits)), None)


def refusal(
    bundle: Mapping[str, LoadedOp], layers: Mapping[str, ServedLayer], limits: Limits
) -> IncompatibleBundleError:
    """Return the error that names the `layers` with no op, and gives the lines that would build one for each kind."""
    missing: dict[ServedLayer, list[str]] = {}
    for name, layer in layers.items():
        if find_op(bundle, layer, limits) is None:
            missing.setdefault(layer, []).append(name)
    lines = ["the bundle does not cover this server."]
    for layer, names in missing.items():
        lines.append(f"No op fits {names[0]}" + (f" and {len(names) - 1} more like it:" if names[1:] else ":"))
        reasons = [f"  {op.name}: {'; '.join(_shortfalls(op, layer, limits))}" for op in _candidates(bundle)]
        lines += reasons or [f"  the bundle has no {KERNEL} op"]
    tables = (layer.manifest_table(name, limits) for layer, name in zip(missing, _unused_names(bundle), strict=False))
    return IncompatibleBundleError("\n".join([*lines, "Add this to the manifest, and build again:\n", *tables]))


def _candidates(bundle: Mapping[str, LoadedOp]) -> list[LoadedOp]:
    return [op for op in bundle.values() if [array.name for array in op.signature.arrays[:-1]] == _ARRAYS]


def _shortfalls(op: LoadedOp, layer: ServedLayer, limits: Limits) -> list[str]:
    built = dict(op.params)
    if built["kv_dtype"] == built["dtype"]:
        built["kv_dtype"] = None
    return mismatches(built, layer.manifest_keys() | _FIXED_KEYS) + [
        f"its buckets end at {axis} = {op.buckets[axis][-1]}, and the server needs {size}"
        for axis, size in layer.sizes(limits).items()
        if op.buckets[axis][-1] < size
    ]


def _unused_names(ops: Collection[str]) -> Iterable[str]:
    taken = {name.rpartition("/")[2] for name in ops}
    return (name for number in itertools.count(1) if (name := f"vllm_attention_{number}") not in taken)
