"""The CUDA scheduler in plain NumPy, for valid batches. The tests compare the device's schedule with this one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nojit_aot import ITEMSIZES
from nojit_kernels.attention.triton.capacity import Capacity
from nojit_kernels.attention.triton.config import Config
from nojit_kernels.attention.triton.scheduler import cost_model, decodes, tree
from nojit_kernels.attention.triton.work import SHARED, UNSHARED, WHOLE


class Span(NamedTuple):
    """Some tokens and a range of keys that they attend to."""

    # Tokens of the batch. A shared span's come from several sequences.
    tokens: tuple[int, ...]
    seq: int
    first_position: int
    kv_begin: int
    kv_end: int
    kind: int = WHOLE.value


class Split(NamedTuple):
    """The part of a span that one program attends to, for each KV head."""

    span: Span
    number: int
    num_splits: int


class Schedule(NamedTuple):
    # Each is the chain of one Stream-K range.
    ranges: list[list[Split]]
    prefills: list[Split]
    # The programs that start on a range.
    decode_programs: int


class _Node(NamedTuple):
    """Sequences that share their keys up to `kv_end`. The device keeps it in the lane `place`."""

    place: int
    members: list[int]
    parent_end: int
    kv_end: int


def whole_spans(config: Config, q_lens: Sequence[int], kv_lens: Sequence[int]) -> list[Span]:
    """Return one span for each sequence."""
    starts = [0, *itertools.accumulate(q_lens)]
    return [
        Span(tuple(range(start, start + q_len)), seq, kv_len - (q_len if config.causal else 1), 0, kv_len)
        for seq, (start, q_len, kv_len) in enumerate(zip(starts, q_lens, kv_lens, strict=False))
    ]


def share_prefixes(config: Config, spans: list[Span], tables: Any, max_tokens: int, max_rows: int) -> list[Span]:
    """Move the keys that sequences share out of their `whole_spans`, for at most so many tokens and partial rows."""
    unit = config.segment_keys if config.batch_invariant else config.kv_tokens
    begins, ends = zip(*(_shareable_keys(config, span, unit) for span in spans), strict=True)
    first_pages = [begin // config.page_size for begin in begins]
    pages = [
        list(row[first : -(-end // config.page_size)])
        for row, first, end in zip(tables, first_pages, ends, strict=False)
    ]
    order = sorted(range(len(spans)), key=lambda seq: (begins[seq], pages[seq]))

    def shared_end(one: int, other: int) -> int:
        equal = len(
            list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(pages[one], pages[other], strict=False)))
        )
        end = min(ends[one], ends[other], (first_pages[one] + equal) * config.page_size // unit * unit)
        return int(end) if begins[one] == begins[other] and end > begins[one] else 0

    def tokens_of(seqs: Sequence[int]) -> tuple[int, ...]:
        return tuple(token for seq in seqs if ends[seq] for token in spans[seq].tokens)

    def pays(node: _Node) -> bool:
        tokens, keys = len(tokens_of(node.members)), node.kv_end - max(node.parent_end, begins[node.members[0]])
        saved = (len(node.members) - math.ceil(tokens / config.decode_tokens)) * keys
        fits = len(tokens_of(order[: order.index(node.members[-1]) + 1])) <= max_tokens
        return bool(fits and saved >= tree.MIN_SAVED_KEYS.value + tree.PARTIAL_ROW_KEYS.value * tokens)

    def covered(seq: int, limit: float = math.inf) -> int:
        return max((node.kv_end for node in kept if seq in node.members and node.kv_end < limit), default=0)

    def begin_of(node: _Node) -> int:
        return max(covered(node.members[0], node.kv_end), int(begins[node.members[0]]))

    def rows_of(node: _Node) -> int:
        return len(tokens_of(node.members)) * ((node.kv_end - begin_of(node)) // unit if config.batch_invariant else 1)

    shared_ends = [0, *itertools.starmap(shared_end, itertools.pairwise(order))]
    kept = sorted(filter(pays, _nodes(order, shared_ends, 0, len(order), 0)))
    while (row_ends := np.cumsum([0, *map(rows_of, kept)]))[-1] > max_rows:
        kept = kept[: np.searchsorted(row_ends, max_rows, "right") - 1]

    own, fronts, shared = list(spans), [], []
    for seq in filter(covered, order):
        own[seq] = spans[seq]._replace(kv_begin=covered(seq), kind=UNSHARED.value)
        if (first := _first_visible(config, spans[seq].first_position) // unit * unit) < begins[seq]:
            fronts.append(own[seq]._replace(kv_begin=first, kv_end=begins[seq]))
    for node in kept:
        tokens, keys = tokens_of(node.members), (node.kv_end - 1, begin_of(node), node.kv_end)
        for first in range(0, len(tokens), config.decode_tokens):
            shared.append(Span(tokens[first : first + config.decode_tokens], order[node.place], *keys, SHARED.value))
    return own + fronts + shared


def _shareable_keys(config: Config, span: Span, unit: int) -> tuple[int, int]:
    begin = math.ceil(_first_visible(config, span.kv_end - 1) / unit) * unit
    end = (span.kv_end - len(span.tokens)) // unit * unit
    refused = config.alibi or (config.batch_invariant and begin > 0)
    return (begin, end) if 0 < 2 * len(span.tokens) <= config.decode_tokens and begin < end and not refused else (0, 0)


def _nodes(order: list[int], shared_ends: list[int], left: int, right: int, parent_end: int) -> list[_Node]:
    """Return the nodes among the places from `left` up to `right`."""
    if right - left < 2:
        return []
    end = min(shared_ends[left + 1 : right])
    cuts = [place for place in range(left + 1, right) if shared_ends[place] == end]
    below = [_nodes(order, shared_ends, *part, end) for part in itertools.pairwise([left, *cuts, right])]
    return [_Node(cuts[0], order[left:right], parent_end, end)] * (end > 0) + [*itertools.chain(*below)]


def schedule(config: Config, capacity: Capacity, spans: Sequence[Span]) -> Schedule:
    """Cut `spans` into splits. The device queues the prefills' splits longest first; here they are in no order."""
    if config.batch_invariant:
        return Schedule([], _segment_splits(config, capacity, spans), 0)
    programs, max_ranges = int(capacity.programs), int(capacity.ranges)
    short = [span for span in spans if 0 < len(span.tokens) <= config.decode_tokens]
    long = [span for span in spans if len(span.tokens) > config.decode_tokens]
    decode_tiles = max(sum(len(_kv_tiles(config, span)) + config.start_tiles for span in short) - config.start_tiles, 0)
    shortest = int(math.sqrt(decode_tiles * decodes.MERGE_COST.value)) + 1

    range_tiles = max(math.ceil(decode_tiles / (max_ranges // config.ranges_per_program)), shortest)
    decode_programs, prefills = programs, []
    if long:
        weighed, prefill_tiles = (
            decode_tiles * config.decode_percent / 100,
            sum(math.prod(_extent(config, it)) for it in long),
        )
        decode_programs = int(programs * weighed / (weighed + prefill_tiles) + 0.5)
        one_each = math.ceil(decode_tiles / max(decode_programs // config.kv_heads, 1))
        range_tiles = max(math.ceil(decode_tiles / max_ranges), shortest)
        range_tiles = max(range_tiles, min(one_each, decodes.SHORT_RANGE_KEYS.value // config.kv_tokens))
        load = decode_tiles, math.ceil(decode_tiles / range_tiles), decode_programs
        split_tiles, decode_programs = _choose_prefill_splits(config, capacity, long, *load)
        for tile in (tile for span in long for tile in _query_tiles(config, span)):
            prefills += _cut(config, tile, _kv_tiles(config, tile)[::split_tiles])

    ranges: list[list[Split]] = [[] for _ in range(math.ceil(decode_tiles / range_tiles))]
    before = 0
    for span in short:
        tiles = _kv_tiles(config, span)
        firsts = [tile for at, tile in enumerate(tiles) if at == 0 or (before + at) % range_tiles == 0]
        for split in _cut(config, span, firsts):
            ranges[before // range_tiles + split.number].append(split)
        before += len(tiles) + config.start_tiles
    idle = programs - len(prefills) * config.kv_heads
    return Schedule(ranges, prefills, min(max(decode_programs, idle), len(ranges) * config.kv_heads))


def _segment_splits(config: Config, capacity: Capacity, spans: Sequence[Span]) -> list[Split]:
    """With `batch_invariant`, cut a span at every segment or not at all."""
    splits, rows = [], 0
    for span in filter(lambda span: span.tokens, spans):
        wanted = len(span.tokens) * len(_segment_starts(config, span))
        is_cut, tiles = span.kind == SHARED.value, _query_tiles(config, span)
        if (
            not is_cut
            and len(span.tokens) < wanted <= capacity.partial_rows
            and len(tiles) * config.kv_heads < capacity.programs
        ):
            rows += wanted
            is_cut = rows <= int(capacity.partial_rows)
        for tile in tiles:
            splits += _cut(config, tile, _segment_starts(config, tile)[: None if is_cut else 1])
    return splits


def _segment_starts(config: Config, span: Span) -> list[int]:
    first, *others = _kv_tiles(config, span)
    return [first, *(tile for tile in others if tile * config.kv_tokens % config.segment_keys == 0)]


def _first_visible(config: Config, position: int) -> int:
    return max(position - config.window + 1, 0) if config.window else 0


def _kv_tiles(config: Config, span: Span) -> range:
    first = max(_first_visible(config, span.first_position), span.kv_begin) // config.kv_tokens
    return range(first, max(math.ceil(span.kv_end / config.kv_tokens), first + 1))


def _query_tiles(config: Config, span: Span) -> list[Span]:
    tiles = []
    for offset in range(0, len(span.tokens), config.tile_tokens):
        tile = span._replace(tokens=span.tokens[offset : offset + config.tile_tokens])
        if config.causal and span.kind == WHOLE.value:
            position = span.first_position + offset
            tile = tile._replace(first_position=position, kv_end=position + len(tile.tokens))
        tiles.append(tile)
    return tiles


def _cut(config: Config, span: Span, first_tiles: Sequence[int]) -> list[Split]:
    """Cut `span` into splits that begin with these KV tiles."""
    edges = itertools.pairwise([*(tile * config.kv_tokens for tile in first_tiles), span.kv_end])
    return [
        Split(span._replace(kv_begin=begin, kv_end=end), at, len(first_tiles)) for at, (begin, end) in enumerate(edges)
    ]


def _extent(config: Config, span: Span) -> tuple[int, int]:
    """Return a prefill's query tiles, and an upper bound on the KV tiles of each."""
    keys = min(span.kv_end, config.window + config.tile_tokens + config.kv_tokens - 2 if config.window else span.kv_end)
    return math.ceil(len(span.tokens) / config.tile_tokens), max(math.ceil(keys / config.kv_tokens), 1)


def _choose_prefill_splits(
    config: Config, capacity: Capacity, prefills: list[Span], decode_tiles: int, ranges: int, decode_programs: int
) -> tuple[int, int]:
    """Return the most KV tiles in a split, and the programs that start on decodes. Times are in KV tiles."""
    model: Any = cost_model
    programs, heads, kv_tokens = int(capacity.programs), config.kv_heads, config.kv_tokens
    query_tiles, last = np.array([_extent(config, span) for span in prefills]).T
    if (longest := int(last.max())) <= 2 * model.PARTIAL_COST.value // kv_tokens:
        return longest, decode_programs
    first = np.array([-(-(span.kv_end - len(span.tokens) + config.tile_tokens) // kv_tokens) for span in prefills])
    first, each = np.minimum(first, last) if config.causal else last, np.where(2 * last > longest, query_tiles, 0)
    long_tiles, others = each.sum(), ((query_tiles - each) * last).sum()
    spread = 2 * longest - (each * (first + last)).sum() / long_tiles
    per_decode_tile = model.DECODE_COST.value + ranges * model.PARTIAL_COST.value / kv_tokens / max(decode_tiles, 1)
    decode_rate = programs / max(per_decode_tile, model.CROWDED_DECODE_COST.value * ITEMSIZES[config.cache_dtype])
    read = model.READ_COST_SHARED.value if config.hopper or config.step else model.READ_COST_ALONE.value

    choices = []
    for splits, fills_waves in itertools.product(range(1, model.MAX_SPLITS.value + 1), (False, True)):
        split_tiles = math.ceil(longest / splits)
        items = math.floor((long_tiles * splits + others / split_tiles) * heads)
        busy = max(programs - decode_programs, math.ceil(items / math.ceil(items / programs)) if fills_waves else 1)
        overhead = (model.PARTIAL_COST.value if splits > 1 else model.WHOLE_COST.value) / kv_tokens
        waves, full_item = math.ceil(items / busy), split_tiles + overhead
        middle, final = (
            full_item - spread * max(1 - after / (long_tiles * heads), 0)
            for after in (items - waves * busy / 2, items - (waves - 1) * busy)
        )
        mean = ((long_tiles * (longest - spread / 2) + others) * heads + items * overhead) / busy
        decoded = mean * min((programs - busy) / per_decode_tile, decode_rate)
        time = max(full_item, (waves - 1) * middle + final, mean + max(decode_tiles * heads - decoded, 0) / decode_rate)
        time += (model.MERGE_COST.value + read * splits) / kv_tokens * (splits > 1)
        if splits == 1 or long_tiles * splits + 2 * others / split_tiles <= int(capacity.slots):
            choices.append((np.float32(time), splits, busy))
    _, splits, busy = min(choices)
    return math.ceil(longest / splits), programs - busy
