"""The `work` array: a header, then the records of the pieces.

There are two queues. An entry of the wide queue is a piece; one of the narrow queue is a run, a chain of pieces.
An item is a piece and a KV head, named `record * kv_heads + kv_head`. A program takes from one queue until that is
empty, and then from the other.
"""

from typing import NamedTuple

import triton
import triton.language as tl

RECORD = tl.constexpr(16)  # int32s for a piece, and for the header
# The header. The first two each have a word for the narrow queue and then one for the wide.
_END_ITEM, _NEXT_ITEM = tl.constexpr(0), tl.constexpr(2)
_FIRST_WIDE_ITEM, _NARROW_PROGRAMS = tl.constexpr(4), tl.constexpr(5)
NO_ITEM = tl.constexpr(-1)


class Room(NamedTuple):
    """What the scratch has room for. Records go: each run's first piece, other narrow pieces, wide pieces."""

    runs: tl.tensor
    first_wide_record: tl.tensor
    records: tl.tensor
    # For the pieces of split wide tiles.
    slots: tl.tensor
    # Of `attend`.
    programs: tl.tensor
    counters: tl.tensor


class Piece(NamedTuple):
    first_token: tl.tensor
    token_count: tl.tensor
    seq: tl.tensor
    first_position: tl.tensor
    kv_begin: tl.tensor
    kv_end: tl.tensor
    # The record of the run's next piece, or 0.
    successor: tl.tensor
    # The piece is number `split` of the `splits` that its tile was cut into.
    split: tl.tensor
    splits: tl.tensor
    # If there are several: the tile's partial rows, `token_count` for each piece, and where it counts those done.
    first_row: tl.tensor
    counter: tl.tensor


@triton.jit
def store_pieces(work: tl.tensor, record: tl.tensor, piece: Piece, mask: tl.tensor) -> None:
    for field in tl.static_range(len(piece)):
        tl.store(work + (record + 1) * RECORD + field, piece[field], mask)


@triton.jit
def locate_record(work: tl.tensor, item: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return work + (item // config.kv_heads + 1) * RECORD


@triton.jit
def load_item(work: tl.tensor, item: tl.tensor, config: tl.constexpr) -> tuple[Piece, tl.tensor]:
    """The piece and the KV head."""
    record = locate_record(work, item, config)
    piece = Piece(
        tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3), tl.load(record + 4),
        tl.load(record + 5), tl.load(record + 6), tl.load(record + 7), tl.load(record + 8), tl.load(record + 9),
        tl.load(record + 10),
    )  # fmt: skip
    return piece, item % config.kv_heads


@triton.jit
def open_queues(
    work: tl.tensor,
    runs: tl.tensor,
    wide_pieces: tl.tensor,
    narrow_programs: tl.tensor,
    room: Room,
    config: tl.constexpr,
) -> None:
    """Each program's first item is dealt out here, so that it need not wait for an atomic."""
    narrow_items, wide_items = runs * config.kv_heads, wide_pieces * config.kv_heads
    narrow_programs = tl.minimum(tl.maximum(narrow_programs, room.programs - wide_items), narrow_items)
    first_wide = room.first_wide_record * config.kv_heads
    tl.store(work + _FIRST_WIDE_ITEM, first_wide)
    tl.store(work + _END_ITEM, narrow_items)
    tl.store(work + _END_ITEM + 1, first_wide + wide_items)
    tl.store(work + _NEXT_ITEM, narrow_programs)
    tl.store(work + _NEXT_ITEM + 1, first_wide + room.programs - narrow_programs)
    tl.store(work + _NARROW_PROGRAMS, narrow_programs)


@triton.jit
def first_item(work: tl.tensor) -> tl.tensor:
    program, narrow_programs = tl.program_id(0), tl.load(work + _NARROW_PROGRAMS)
    wide = tl.load(work + _FIRST_WIDE_ITEM) + program - narrow_programs
    return tl.where(program < narrow_programs, program, tl.where(wide < tl.load(work + _END_ITEM + 1), wide, NO_ITEM))


@triton.jit
def _take(work: tl.tensor, queue: tl.tensor) -> tl.tensor:
    item = tl.atomic_add(work + _NEXT_ITEM + queue, 1, sem="relaxed")
    return tl.where(item < tl.load(work + _END_ITEM + queue), item, NO_ITEM)


@triton.jit
def take_item(work: tl.tensor, done: tl.tensor) -> tl.tensor:
    """From the queue of the item that is `done`, or else from the other."""
    queue = (done >= tl.load(work + _FIRST_WIDE_ITEM)).to(tl.int32)
    item = _take(work, queue)
    if item == NO_ITEM:
        item = _take(work, 1 - queue)
    return item
