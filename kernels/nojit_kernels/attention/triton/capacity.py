"""The room that a schedule and its partial results can need. The ops' signatures use this, so it needs no Triton."""

from typing import NamedTuple

from nojit_aot import Size, cdiv, maximum, minimum
from nojit_kernels.attention.params import AttentionParams

# The int32 words of a split's record, and of a token's.
RECORD_WORDS, TOKEN_WORDS = 16, 8
# With `batch_invariant`, keys are split only at multiples of this position.
SEGMENT_KEYS = 1024
MAX_PROGRAMS, MAX_RANGES_PER_PROGRAM = 512, 4
MIN_TILE_ROWS, MAX_TILE_ROWS = 16, 128
# Only this many sequences of a batch, from its first on, can share a prefix.
MAX_SHARING_SEQS = 1024

# The last programs start late, where the scheduler was in their way. Memory is kept busy without them.
_LATE_PROGRAMS = 4
# More waves of prefill splits than this would gain little.
_SLOTS_PER_PROGRAM = 4
# With `batch_invariant`: the most partial rows for shared prefixes, and for other splits.
_SEGMENT_ROWS = 4096


class TileSizes(NamedTuple):
    """The constants of a bucket that its capacity depends on. See `Config`."""

    ranges_per_program: int
    tile_tokens: int
    decode_tokens: int
    slot_tokens: int


class Capacity(NamedTuple):
    """What the scheduler may use. Records are in this order: each Stream-K range's first, other decodes, prefills."""

    ranges: Size
    first_prefill_record: Size
    records: Size
    # Each holds the partial rows of one split of a prefill's tile.
    slots: Size
    # Of `attend`.
    programs: Size
    # A partial row holds one token's result over one split.
    partial_rows: Size


class StepCapacity(NamedTuple):
    """What a step may use. Rows for shared prefixes follow the scheduler's own, and `partial_rows` counts both."""

    scheduler: Capacity
    spans: Size
    sharing_tokens: Size
    shared_rows: Size
    partial_rows: Size


def batch_capacity(params: AttentionParams, sizes: TileSizes, programs: Size, tokens: Size, seqs: Size) -> Capacity:
    """Return the capacity for `tokens` in `seqs` sequences, when `attend` has this many `programs`."""
    ranges = maximum((programs - _LATE_PROGRAMS) // params.kv_heads, 1) * sizes.ranges_per_program
    slots = cdiv(programs * _SLOTS_PER_PROGRAM, params.kv_heads)
    records = ranges + 2 * seqs + tokens // sizes.tile_tokens + slots
    rows = 2 * ranges * sizes.decode_tokens + slots * sizes.slot_tokens
    return Capacity(ranges, ranges + seqs, records, slots, programs, rows)


def step_capacity(
    params: AttentionParams, sizes: TileSizes, programs: Size, tokens: Size, seqs: Size, pages_per_seq: Size
) -> StepCapacity:
    """Return the capacity of a step. The arguments are those of `batch_capacity`, and the width of the tables."""
    sharing_tokens = minimum(tokens, 4 * seqs + 256)
    segment_rows = minimum(tokens * cdiv(pages_per_seq * params.page_size, SEGMENT_KEYS), _SEGMENT_ROWS)
    shared_rows = segment_rows if params.batch_invariant else sharing_tokens + 2 * seqs + 256
    # A sequence's own keys follow those that it shares. With a window, some also come before them.
    own_spans = 2 if params.sliding_window else 1
    spans = (own_spans + 1) * seqs + shared_rows // sizes.tile_tokens
    if params.batch_invariant:
        scheduler = Capacity(0, 0, spans + tokens // sizes.tile_tokens + 2 * segment_rows, 0, programs, segment_rows)
    else:
        scheduler = batch_capacity(params, sizes, programs, tokens, spans)
    rows = scheduler.partial_rows + own_spans * sharing_tokens + shared_rows
    return StepCapacity(scheduler, spans, sharing_tokens, shared_rows, rows)


def step_shapes(params: AttentionParams, tokens: Size, seqs: Size, pages_per_seq: Size) -> dict[str, tuple[Size, ...]]:
    """Return the shapes of the int32 arrays that hold a step of at most these sizes, on any GPU and with any tuning."""
    fewest, most = (max(rows // params.group, 1) for rows in (MIN_TILE_ROWS, MAX_TILE_ROWS))
    sizes = TileSizes(MAX_RANGES_PER_PROGRAM, fewest, most, most)
    capacity = step_capacity(params, sizes, MAX_PROGRAMS, tokens, seqs, pages_per_seq)
    return {
        # A copy of the page table.
        "step_tables": (seqs, pages_per_seq),
        "step_tokens": (tokens, TOKEN_WORDS),
        # A header, the records, and then the lists of the partial rows to merge.
        "step_work": ((1 + capacity.scheduler.records) * RECORD_WORDS + capacity.partial_rows,),
    }
