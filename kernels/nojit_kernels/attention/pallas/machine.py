"""The steps that differ between a TPU and a CPU: copies and strided access."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit_aot import Target
from nojit_kernels.attention.pallas.floats import as_bits, unsigned, widen
from nojit_kernels.attention.params import LANES

Ref: TypeAlias = Any
Int: TypeAlias = jax.Array | int

HBM = pl.BlockSpec(memory_space=pl.ANY)


class Rows(NamedTuple):
    """The rows of `ref[*outer]` from `first` on."""

    ref: Ref
    first: Int = 0
    outer: tuple[Int, ...] = ()

    def take(self, count: Int) -> Ref:
        return self.ref.at[*self.outer, pl.ds(self.first, count)]


@dataclass(frozen=True)
class Machine:
    """Where the kernel runs: a TPU, or with `interpret` XLA's CPU back end (True) or Pallas's TPU simulator."""

    chip: str
    interpret: bool | pltpu.InterpretParams = False

    @staticmethod
    def of(target: Target) -> "Machine":
        return Machine(target.chip, interpret=target.platform == "cpu")

    @property
    def is_cpu(self) -> bool:
        return self.interpret is True

    @property
    def compares_16_bits(self) -> bool:
        """Whether the vector unit can compare 16-bit integers, as it can from generation 6 on."""
        return self.chip in ("v6e", "7x")

    def buffer_dtype(self, dtype: Any) -> Any:
        """Return the dtype for a buffer of `dtype`. XLA's CPU back end widens a whole float array to slice it."""
        return unsigned(dtype) if self.is_cpu else jnp.dtype(dtype)

    def start_copy(self, source: Rows, target: Rows, count: Int, semaphore: Ref) -> None:
        """Start copying `count` rows, which may be 0, from `source` to `target`."""
        if self.is_cpu:
            _copy_on_cpu(source, target, count)
        else:
            pl.when(count > 0)(lambda: pltpu.make_async_copy(source.take(count), target.take(count), semaphore).start())

    def await_copies(self, like: Rows, count: Int, semaphore: Ref) -> None:
        """Wait until `count` rows like those of `like` have arrived. One wait serves many copies."""
        if not self.is_cpu:
            pl.when(count > 0)(lambda: pltpu.make_async_copy(like.take(count), like.take(count), semaphore).wait())

    def load_strided(self, ref: Ref, outer: Int, first: Int, stride: int) -> jax.Array:
        """Return `ref[outer, first::stride]` of a float32 [any, rows, 128]."""
        if self.is_cpu:  # the interpreter would gather element by element
            return jnp.asarray(ref[...].reshape(ref.shape[0], -1, stride, LANES)[outer, :, first])
        return jnp.asarray(ref[outer, _every(ref, first, stride)])

    def store_strided(self, ref: Ref, outer: Int, first: Int, stride: int, rows: jax.Array) -> None:
        if self.is_cpu:
            split = ref[...].reshape(ref.shape[0], -1, stride, LANES)
            ref[...] = lax.dynamic_update_slice(split, rows[None, :, None], (outer, 0, first, 0)).reshape(ref.shape)
        else:
            ref[outer, _every(ref, first, stride)] = rows

    def load_packed(self, ref: Ref, slot: Int, first: Int, count: int) -> list[jax.Array]:
        """Load `count` rows from row `first` of each token in `ref[slot]`, [tokens, rows, lanes].

        The rows may be [words, pack]. Each result is uint32 [tokens, lanes], with garbage above the value's bits.
        """
        if not self.interpret:
            return load_words(ref, slot, first, count)
        rows, pack = (first + row for row in range(count)), ref.shape[-2]
        places = [(row,) if ref.ndim == 4 else (lax.div(row, pack), lax.rem(row, pack)) for row in rows]
        return [as_bits(ref[slot, :, *place]).astype(jnp.uint32) for place in places]

    def store_packed(self, ref: Ref, token: Int, first: Int, rows: list[jax.Array]) -> None:
        """Store `rows`, which fill whole words, at `token` and row `first` of `ref`, [tokens, words, pack, lanes]."""
        if not self.interpret:
            return store_words(ref, token, first, rows)
        pack = ref.shape[2]
        for at, row in enumerate(rows):
            value = lax.bitcast_convert_type(row.astype(unsigned(ref.dtype)), ref.dtype)
            ref[pl.ds(token, len(row)), lax.div(first + at, pack), at % pack] = value

    def load_bits(self, ref: Ref, index: tuple[Any, ...]) -> jax.Array:
        """Return `ref[index]` as unsigned integers, since a TPU cannot load every float dtype."""
        return as_bits(ref[index]) if self.interpret else jnp.asarray(ref.bitcast(unsigned(ref.dtype))[index])

    def to_operand(self, words: jax.Array, stored: Any, operand: Any) -> jax.Array:
        """Convert `words` from `load_packed` or `load_bits`, which hold the dtype `stored`, to the dtype `operand`."""
        if self._cannot_convert(stored) or (stored == jnp.bfloat16 and operand == jnp.float32):
            return widen(words.astype(jnp.uint32), stored).astype(operand)
        return lax.bitcast_convert_type(words.astype(unsigned(stored)), stored).astype(operand)

    def _cannot_convert(self, dtype: Any) -> bool:
        """No TPU converts from float16, and none before generation 5 converts from fp8."""
        return not self.is_cpu and (dtype == jnp.float16 or (dtype.itemsize == 1 and self.chip == "v4"))


def _every(ref: Ref, first: Int, stride: int) -> Any:
    count = ref.shape[1] // stride
    return pl.ds(first, count, stride=stride if count > 1 else 1)


def load_words(ref: Ref, slot: Int, first: Int, count: int) -> list[jax.Array]:
    """Implement `Machine.load_packed` on a TPU, whose strided loads take 32-bit words from rows of 128 lanes."""
    _, tokens, *rows, lanes = ref.shape
    pack = 4 // ref.dtype.itemsize
    words, chunks = math.prod(rows) // pack, lanes // LANES
    flat = ref.bitcast(jnp.uint32).at[slot].reshape(tokens * words * chunks, LANES)

    def load(word: Int) -> jax.Array:
        return jnp.hstack([flat[pl.ds(word * chunks + at, tokens, stride=words * chunks), :] for at in range(chunks)])

    if pack == 1:
        return [load(first + row) for row in range(count)]
    # The rows share a word: `first` is a multiple of `count`, which divides `pack`.
    loaded, bits = load(lax.div(first, pack)), 32 // pack
    if count < pack:
        loaded >>= (lax.rem(first, pack) * bits).astype(jnp.uint32)
    return [loaded >> row * bits if row else loaded for row in range(count)]


def store_words(ref: Ref, token: Int, first: Int, rows: list[jax.Array]) -> None:
    """Implement `Machine.store_packed` on a TPU, through the same view as `load_words`."""
    tokens, words, pack, lanes = ref.shape
    chunks, bits = lanes // LANES, 32 // pack
    flat = ref.bitcast(jnp.uint32).reshape(tokens * words * chunks, LANES)
    for at in range(0, len(rows), pack):
        word = rows[at]
        for above, row in enumerate(rows[at + 1 : at + pack], 1):
            word = word & (1 << above * bits) - 1 | row << above * bits
        start = (token * words + lax.div(first + at, pack)) * chunks
        for chunk in range(chunks):
            channels = word[:, chunk * LANES : (chunk + 1) * LANES]
            flat[pl.ds(start + chunk, len(word), stride=words * chunks), :] = channels


def _copy_on_cpu(source: Rows, target: Rows, count: Int) -> None:
    """Copy row by row. The interpreter has no DMA of a run-time size, and widens a whole cache to slice it."""

    def corner(rows: Rows, offset: Int) -> Sequence[Int]:
        return (*rows.outer, rows.first + offset, *[0] * (rows.ref.ndim - len(rows.outer) - 1))

    @pl.loop(0, count)
    def _(offset: Int) -> None:
        shape = source.ref.shape[len(source.outer) + 1 :]
        # The barrier keeps the bit cast in the loop, where it fuses with the slice; hoisted, it is a copy.
        whole, offset = lax.optimization_barrier((source.ref[...], offset))
        row = lax.dynamic_slice(
            as_bits(whole), corner(source, offset), (1,) * (len(source.outer) + 1) + shape, allow_negative_indices=False
        )
        row = row.reshape((1,) * (len(target.outer) + 1) + shape)
        updated = lax.dynamic_update_slice(
            as_bits(target.ref[...]), row, corner(target, offset), allow_negative_indices=False
        )
        target.ref[...] = lax.bitcast_convert_type(updated, target.ref.dtype)
