"""Turn a padded batch into ragged calls. Lengths and page tables are kept on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nojit.errors import ArgumentError
from nojit.op import LoadedOp

_UNUSED = -1


class Call(NamedTuple):
    rows: slice
    # (queries, keys, values, kv_cache, sinks) -> the op's results.
    layer: Callable[..., Any]


class OpCalls(NamedTuple):
    """The calls that run a batch through one op, and the pages that its cache needs."""

    pages: int
    calls: list[Call]


class PageTable:
    """Allocates pages as sequences grow. Padding takes none."""

    def __init__(self, sequences: int) -> None:
        self.ids, self.pages = np.full((sequences, 1), _UNUSED, np.int32), 0

    def grow(self, page_counts: NDArray[Any]) -> None:
        """Give each sequence at least its number of pages."""
        if (more := page_counts.max(initial=0) - self.ids.shape[1]) > 0:
            self.ids = np.pad(self.ids, [(0, 0), (0, more)], constant_values=_UNUSED)
        missing = (np.arange(self.ids.shape[1]) < page_counts[:, None]) & (self.ids == _UNUSED)
        first, self.pages = self.pages, self.pages + int(missing.sum())
        self.ids[missing] = np.arange(first, self.pages)


class PaddedBatch:
    """The new tokens of one forward pass, which all layers share."""

    def __init__(self, live: NDArray[np.bool_], past: int, tables: dict[str, PageTable]) -> None:
        self.live, self.past, self.length = live, past, int(live.shape[1])
        self._new, self._past_lens, self._tables = live[:, past:], live[:, :past].sum(axis=1), tables
        self._rows = None if self._new.all() else torch.from_numpy(np.flatnonzero(self._new))
        self._calls: dict[tuple[str, torch.device], OpCalls] = {}

    def pack(self, states: Tensor) -> Tensor:
        """Turn [batch, heads, new tokens, head_dim] into [tokens, heads, head_dim], without the padding."""
        flat = states.transpose(1, 2).flatten(0, 1)
        if self._rows is None:
            return flat.contiguous()
        self._rows = self._rows.to(flat.device)
        return flat.index_select(0, self._rows)

    def unpack(self, out: Tensor) -> Tensor:
        """Turn [tokens, heads, head_dim] into [batch, new tokens, heads, head_dim], with zeros for the padding."""
        if self._rows is not None:
            out = out.new_zeros(self._new.size, *out.shape[1:]).index_copy_(0, self._rows, out)
        return out.view(*self._new.shape, *out.shape[1:])

    def calls(self, op: LoadedOp, device: torch.device) -> OpCalls:
        """Return the calls for `op`, with their index arrays on `device`."""
        if (op.name, device) not in self._calls:
            self._calls[op.name, device] = self._make_calls(op, device)
        return self._calls[op.name, device]

    def _make_calls(self, op: LoadedOp, device: torch.device) -> OpCalls:
        q_lens = self._new.sum(axis=1)
        table = self._tables.setdefault(op.name, PageTable(len(q_lens)))
        table.grow(-(-(self._past_lens + q_lens) // op.params["page_size"]))
        starts = np.concatenate([[0], np.cumsum(q_lens)])
        # A prefill that is longer than the largest bucket goes in chunks.
        tokens, size = int(starts[-1]), op.buckets["tokens"][-1]
        chunks = [slice(first, min(first + size, tokens)) for first in range(0, max(tokens, 1), size)]
        calls = [_schedule(op, rows, _to_device(self._indices(rows, starts, table), device)) for rows in chunks]
        return OpCalls(table.pages, calls)

    def _indices(self, rows: slice, starts: NDArray[Any], table: PageTable) -> list[NDArray[Any]]:
        kv_lens = self._past_lens + np.clip(rows.stop - starts[:-1], 0, np.diff(starts))
        offsets = np.clip(starts, rows.start, rows.stop) - rows.start
        decodes = np.cumprod(np.diff(offsets) == 1).sum()
        return [kv_lens, table.ids, offsets, np.array([decodes, decodes, len(kv_lens)])]


class Sequences:
    """The attention mask and the page tables that a cache's layers share."""

    def __init__(self) -> None:
        self._live: NDArray[np.bool_] = np.zeros((0, 0), bool)
        self._tables: dict[str, PageTable] = {}

    def extend(self, live: NDArray[np.bool_], past: int) -> PaddedBatch:
        """Start a forward pass. `live` is its attention mask, whose first `past` columns are already cached."""
        if not past:
            self._tables = {}
        elif not np.array_equal(live[:, :past], self._live[:, :past]):
            raise ArgumentError(
                f"attention_mask: expected its first {past} columns to be those that the cache was filled with; "
                "pass the same batch and mask, or a new cache"
            )
        self._live = live
        return PaddedBatch(live, past, self._tables)


def _schedule(op: LoadedOp, rows: slice, indices: list[Tensor]) -> Call:
    """Schedule `rows` once for all layers, unless the op was built without `schedule`."""
    if op.can_schedule:
        return Call(rows, op.schedule(*indices, tokens=rows.stop - rows.start))
    return Call(rows, lambda queries, keys, values, cache, sinks: op(queries, keys, values, cache, *indices, sinks))


def _to_device(arrays: list[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Move int32 arrays to `device` in one copy."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int32)).to(device)
    parts = joined.split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
