"""The order of query blocks and KV tiles, which the scalar unit derives from the batch's lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from nojit_kernels.attention.pallas.machine import Int, Ref
from nojit_kernels.attention.pallas.tiles import Tile

T = TypeVar("T")

# Sums and differences of positions and windows up to this stay within int32.
MAX_KV_LEN = 2**30 - 1


def select(condition: jax.Array, chosen: T, other: T) -> T:
    """Apply `jnp.where` to two tuples of scalars."""
    result: T = jax.tree.map(lambda *pair: jnp.where(condition, *pair), chosen, other)
    return result


class BatchIndices(NamedTuple):
    """The index arrays, in scalar memory. `of` clamps them, so that no DMA goes out of bounds."""

    live: Ref  # [1]
    starts: Ref  # [seqs + 1], ascending, and constant past the live sequences
    kv_lens: Ref  # [seqs]
    max_kv_len: Ref  # [1]: what the caller's table holds. Later tokens have no page, and are dropped
    pages: Ref  # [seqs * pages_per_seq]; flat, since scalar memory pads each row of a table

    @staticmethod
    def of(
        live: jax.Array, starts: jax.Array, kv_lens: jax.Array, tables: jax.Array, tokens: int, page_size: int
    ) -> "BatchIndices":
        seqs, pages_per_seq = tables.shape
        live = jnp.clip(live, 0, seqs)
        starts = lax.cummax(jnp.where(jnp.arange(seqs + 1) <= live, jnp.clip(starts, 0, tokens), 0))
        # The loader pads the table to the bucket's width with -1.
        width = jnp.where(tables >= 0, jnp.arange(1, pages_per_seq + 1, dtype=jnp.int32), 0).max()
        max_kv_len = jnp.minimum(width, MAX_KV_LEN // page_size) * page_size
        return BatchIndices(live.reshape(1), starts, jnp.maximum(kv_lens, 0), max_kv_len.reshape(1), tables.reshape(-1))

    @property
    def seqs(self) -> int:
        return int(self.kv_lens.shape[0])

    def kv_len(self, seq: Int) -> jax.Array:
        return jnp.minimum(self.kv_lens[seq], self.max_kv_len[0])

    def end(self, seq: Int) -> jax.Array:
        """Return the row after the sequence's last token that has a page."""
        dropped = jnp.maximum(self.kv_lens[seq] - self.max_kv_len[0], 0)
        return jnp.maximum(self.starts[seq + 1] - dropped, self.starts[seq])

    def q_len(self, seq: Int) -> jax.Array:
        return jnp.asarray(self.end(seq) - self.starts[seq])

    def for_each_page(
        self, seq: Int, start: Int, count: Int, page_size: int, visit: Callable[[Int, Int, Int, Int, T], T], carry: T
    ) -> T:
        """Call `visit(page id, first slot, tokens before, tokens, carry)` for the pages of a range of `seq`."""
        row = seq * (self.pages.shape[0] // self.seqs)

        def step(page: Int, carry: T) -> T:
            low = jnp.maximum(page * page_size, start)
            high = jnp.minimum((page + 1) * page_size, start + count)
            return visit(self.pages[row + page], low - page * page_size, low - start, high - low, carry)

        end = jnp.where(count > 0, lax.div(start + count + page_size - 1, page_size), 0)
        result: T = lax.fori_loop(lax.div(start, page_size), end, step, carry)
        return result


class KvRange(NamedTuple):
    """The positions of a sequence that one KV tile holds."""

    seq: jax.Array
    start: jax.Array
    tokens: jax.Array


class Block(NamedTuple):
    """Queries of one sequence that share each KV fetch, and the KV tiles that they see."""

    seq: jax.Array
    row: jax.Array  # of its first query in the batch
    queries: jax.Array  # 0 once the work has ended
    position: jax.Array  # of its first query in the sequence
    kv_start: jax.Array  # of its first tile
    kv_len: jax.Array
    tiles: jax.Array  # at least 1, since each tile's step starts the next fetch
    kept: jax.Array  # leading tiles that are still in VMEM from the previous block
    slot: jax.Array  # of its first tile; the others follow in the ring buffer


class Core(NamedTuple):
    """This TensorCore's number, and how many the device has."""

    number: Int
    num_cores: int


@dataclass(frozen=True)
class Schedule:
    """The blocks of the sequences that use one tile shape, in batch order. Cores take them round-robin."""

    batch: BatchIndices
    tile: Tile
    window: int | None
    core: Core
    # Tiles start at multiples of this.
    tile_alignment: int
    causal: bool

    def first(self) -> Block:
        return self._block_from(0, self.batch.starts[0])

    def after(self, block: Block) -> Block:
        row = jnp.minimum(block.row + self.core.num_cores * self.tile.block_queries, self.batch.end(block.seq))
        following = self._block_from(block.seq, row)
        shared = jnp.maximum(block.tiles - lax.div(following.kv_start - block.kv_start, self.tile.keys), 0)
        continues = (following.seq == block.seq) & (following.queries > 0)
        kept = jnp.where(continues & (shared <= self.tile.slots), shared, 0)
        return following._replace(kept=kept, slot=self.slot(block, block.tiles - kept))

    def part(self, block: Block, number: Int) -> Block:
        """Return part `number` of `block`, which is one tile of queries. Past the last part it has none."""
        if self.tile.parts == 1:
            return block
        before = number * self.tile.queries
        queries = jnp.clip(block.queries - before, 0, self.tile.queries)
        return block._replace(row=block.row + before, queries=queries, position=block.position + before)

    def part_after(self, block: Block, number: Int, following: Block) -> Block:
        if self.tile.parts == 1:
            return following
        part = self.part(block, number + 1)
        return select(part.queries > 0, part, self.part(following, 0))

    def for_each_part(self, block: Block, visit: Callable[[Int, T], T], carry: T, seeing: KvRange | None = None) -> T:
        """Call `visit(number, carry)` for each part of `block`, except those that end before `seeing` starts."""
        size = self.tile.queries
        if self.tile.parts == 1:
            return visit(0, carry)
        first = 0 if seeing is None or not self.causal else lax.div(jnp.maximum(seeing.start - block.position, 0), size)
        result: T = lax.fori_loop(first, lax.div(block.queries + size - 1, size), visit, carry)
        return result

    def slot(self, block: Block, index: Int) -> jax.Array:
        return lax.rem(block.slot + index, self.tile.slots)

    def kv_range(self, block: Block, index: Int) -> KvRange:
        start = block.kv_start + index * self.tile.keys
        return KvRange(block.seq, start, jnp.clip(block.kv_len - start, 0, self.tile.keys))

    def range_to_fetch(self, block: Block, index: Int) -> KvRange:
        """Return the range of KV tile `index`, or an empty one if the tile is still in VMEM."""
        kv_range = self.kv_range(block, index)
        return kv_range._replace(tokens=jnp.where(index < block.kept, 0, kv_range.tokens))

    def first_visible(self, kv_range: KvRange) -> jax.Array | None:
        """Return how many leading keys of `kv_range` are outside every window, or None if that cannot happen."""
        return self._window_start(kv_range.seq) - kv_range.start if self.window and self.tile_alignment > 1 else None

    def sees_all(self, block: Block, kv_range: KvRange) -> jax.Array:
        """Say whether `kv_range` fills a tile and every query of `block` sees all of it, so that no mask is needed."""
        seen = kv_range.tokens == self.tile.key_rows
        if self.causal:
            seen &= kv_range.start + kv_range.tokens - 1 <= block.position
        return seen & (kv_range.start > block.position + block.queries - 1 - self.window) if self.window else seen

    def _window_start(self, seq: Int) -> jax.Array:
        assert self.window
        return jnp.maximum(self.batch.kv_len(seq) - self.batch.q_len(seq) - self.window + 1, 0)

    def _row_in(self, seq: Int, row: jax.Array) -> jax.Array:
        """Return where this core's next block of `seq` starts, once the rows before `row` are done."""
        turn = lax.rem(seq + self.core.number, self.core.num_cores) if self.core.num_cores > 1 else 0
        return jnp.maximum(row, self.batch.starts[seq] + turn * self.tile.block_queries)

    def _next_sequence(self, seq: Int, row: jax.Array) -> jax.Array:
        """Return the first sequence from `seq` on that uses this tile and has a block left for this core."""
        batch, tile = self.batch, self.tile

        def is_skipped(seq: Int) -> jax.Array:
            clamped = jnp.minimum(seq, batch.seqs - 1)
            end, kv_len = batch.end(clamped), batch.kv_len(clamped)
            q_len = end - batch.starts[clamped]
            served = (q_len >= tile.min_q_len) & (q_len <= tile.max_q_len)
            if tile.contexts:
                served &= (kv_len >= tile.contexts.start) & (kv_len < tile.contexts.stop)
            served &= self._row_in(clamped, row) < end
            return jnp.asarray((seq < batch.live[0]) & ~served)

        # The answer is carried, since Pallas's simulator cannot read a ref in a loop's condition.
        start = seq, is_skipped(seq)
        return jnp.asarray(lax.while_loop(lambda at: at[1], lambda at: (at[0] + 1, is_skipped(at[0] + 1)), start)[0])

    def _block_from(self, seq: Int, row: jax.Array) -> Block:
        batch, keys, none = self.batch, self.tile.keys, jnp.int32(0)
        seq = self._next_sequence(seq, row)
        ended, seq = seq >= batch.live[0], jnp.minimum(seq, batch.seqs - 1)
        row, end = self._row_in(seq, row), batch.end(seq)
        queries = jnp.where(ended, 0, jnp.minimum(end - row, self.tile.block_queries))
        kv_len = jnp.where(ended, 0, batch.kv_len(seq))
        position, kv_start = kv_len - (end - row), none
        if self.window:
            # All blocks of a sequence share tile boundaries, counted from the first key that any query sees.
            origin, seen = jnp.where(ended, 0, self._window_start(seq)), jnp.maximum(position - self.window + 1, 0)
            if self.tile_alignment > 1:
                origin -= lax.rem(origin, self.tile_alignment)
            kv_start = seen - lax.rem(seen - origin, keys)
        kv_end = position + queries if self.causal else kv_len
        tiles = jnp.maximum(lax.div(kv_end - kv_start + keys - 1, keys), 1)
        return Block(seq, row, queries, position, kv_start, kv_len, tiles, kept=none, slot=none)
