"""The `work` array, through which the scheduler tells `attend` what to do: a header, and a record for each split.

There are two queues. An entry of the prefill queue is one split. An entry of the decode queue is a Stream-K range,
which is a chain of splits. A work item is a split and a KV head, numbered `record * kv_heads + kv_head`. A program
takes from one queue until that is empty, and then from the other.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nojit_kernels.attention.triton.capacity import RECORD_WORDS, TOKEN_WORDS, Capacity

RECORD = tl.constexpr(RECORD_WORDS)
NO_ITEM = tl.constexpr(-1)

# The header. The first two fields each have a word for the decode queue and then one for the prefill queue.
_END_ITEM, _NEXT_ITEM = tl.constexpr(0), tl.constexpr(2)
_FIRST_PREFILL_ITEM, _DECODE_PROGRAMS = tl.constexpr(4), tl.constexpr(5)
# Only a step has the rest: its tokens, its spans, and the lengths of three lists.
TOKEN_COUNT, SPAN_COUNT = tl.constexpr(6), tl.constexpr(7)
PARTIAL_TILE_COUNT, MERGE_COUNT, LISTED_ROW_COUNT = tl.constexpr(8), tl.constexpr(9), tl.constexpr(10)

# A step's `tokens` array holds three tables side by side.
TOKEN_RECORD = tl.constexpr(TOKEN_WORDS)
# By token: where its key and value go.
PAGE, SLOT = tl.constexpr(0), tl.constexpr(1)
# The tokens in an order in which those that share a prefix are neighbours.
SORTED_TOKEN = tl.constexpr(2)
# The tokens that `finish` completes, each with its stretch of the list of partial rows.
MERGED_TOKEN, FIRST_LISTED, ROW_COUNT = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)

# A split's keys come from: all that its sequence sees, what it does not share, or a prefix that several share.
WHOLE, UNSHARED, SHARED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Split(NamedTuple):
    """A tile of queries and a range of keys."""

    # For a SHARED split, a place among the sorted tokens.
    first_token: tl.tensor
    token_count: tl.tensor
    # The row of the page table.
    seq: tl.tensor
    first_position: tl.tensor
    kv_begin: tl.tensor
    kv_end: tl.tensor
    # The next split of its Stream-K range, or 0.
    next_record: tl.tensor
    # Its number among the splits that its tile's keys were cut into.
    number: tl.tensor
    num_splits: tl.tensor
    # If its result is partial: the tile's partial rows, `token_count` for each split, and its counter of those done.
    first_row: tl.tensor
    counter: tl.tensor
    kind: tl.tensor


@triton.jit
def is_partial(split: Split, config: tl.constexpr) -> tl.tensor:
    """Say whether other splits add to the result of this one's queries."""
    partial = split.num_splits != 1
    if config.step:
        partial |= split.kind != WHOLE
    return partial


@triton.jit
def locate_record(work: tl.tensor, record: tl.tensor) -> tl.tensor:
    return work + (record + 1) * RECORD


@triton.jit
def store_splits(work: tl.tensor, record: tl.tensor, split: Split, mask: tl.tensor) -> None:
    for field in tl.static_range(len(split)):
        tl.store(locate_record(work, record) + field, split[field], mask)


@triton.jit
def _load(pointer: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.load(pointer, cache_modifier=config.schedule_cache)


@triton.jit
def load_splits(work: tl.tensor, record: tl.tensor, config: tl.constexpr) -> Split:
    at = locate_record(work, record)
    return Split(
        _load(at, config), _load(at + 1, config), _load(at + 2, config), _load(at + 3, config),
        _load(at + 4, config), _load(at + 5, config), _load(at + 6, config), _load(at + 7, config),
        _load(at + 8, config), _load(at + 9, config), _load(at + 10, config), _load(at + 11, config),
    )  # fmt: skip


@triton.jit
def load_item(work: tl.tensor, item: tl.tensor, config: tl.constexpr) -> tuple[Split, tl.tensor]:
    """Return the split and the KV head of a work item."""
    return load_splits(work, item // config.kv_heads, config), item % config.kv_heads


@triton.jit
def open_queues(
    work: tl.tensor,
    ranges: tl.tensor,
    prefill_splits: tl.tensor,
    decode_programs: tl.tensor,
    capacity: Capacity,
    config: tl.constexpr,
) -> None:
    """Write the header. About `decode_programs` programs start on the decode queue, and the others on prefills."""
    decode_items, prefill_items = ranges * config.kv_heads, prefill_splits * config.kv_heads
    decode_programs = tl.minimum(tl.maximum(decode_programs, capacity.programs - prefill_items), decode_items)
    first_prefill = capacity.first_prefill_record * config.kv_heads
    tl.store(work + _FIRST_PREFILL_ITEM, first_prefill)
    tl.store(work + _END_ITEM, decode_items)
    tl.store(work + _END_ITEM + 1, first_prefill + prefill_items)
    tl.store(work + _DECODE_PROGRAMS, decode_programs)
    _skip_first_items(work, decode_programs, first_prefill, capacity.programs)


@triton.jit
def _skip_first_items(
    work: tl.tensor, decode_programs: tl.tensor, first_prefill: tl.tensor, programs: tl.tensor
) -> None:
    """Each program knows its first item without an atomic, so the queues start behind those."""
    tl.store(work + _NEXT_ITEM, decode_programs)
    tl.store(work + _NEXT_ITEM + 1, first_prefill + programs - decode_programs)


@triton.jit
def rewind_queues(work: tl.tensor, programs: tl.tensor) -> None:
    """Put the queues back as the scheduler left them, for the step's next layer."""
    _skip_first_items(work, tl.load(work + _DECODE_PROGRAMS), tl.load(work + _FIRST_PREFILL_ITEM), programs)


@triton.jit
def first_item(work: tl.tensor, config: tl.constexpr) -> tl.tensor:
    program, decode_programs = tl.program_id(0), _load(work + _DECODE_PROGRAMS, config)
    prefill = _load(work + _FIRST_PREFILL_ITEM, config) + program - decode_programs
    prefill = tl.where(prefill < _load(work + _END_ITEM + 1, config), prefill, NO_ITEM)
    return tl.where(program < decode_programs, program, prefill)


@triton.jit
def _take(work: tl.tensor, queue: tl.tensor) -> tl.tensor:
    item = tl.atomic_add(work + _NEXT_ITEM + queue, 1, sem="relaxed")
    return tl.where(item < tl.load(work + _END_ITEM + queue), item, NO_ITEM)


@triton.jit
def take_item(work: tl.tensor, done: tl.tensor) -> tl.tensor:
    """Take an item from the queue of the one that is `done`, or else from the other queue."""
    queue = (done >= tl.load(work + _FIRST_PREFILL_ITEM)).to(tl.int32)
    item = _take(work, queue)
    if item == NO_ITEM:
        item = _take(work, 1 - queue)
    return item
