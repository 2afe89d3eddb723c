"""Shared memory as an array of int32, for scatters and histograms, which Triton's language cannot express.

The caller orders accesses with `tl.debug_barrier`. Triton repeats a tensor that has fewer elements than the program has
threads, so `increment` needs a tensor at least that large.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.constexpr_function
def _predicated(instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p {instruction}; }}"


@triton.jit
def allocate(words: tl.constexpr) -> tl.tensor:
    """Allocate `words` uninitialized int32s. Call this at the top of a kernel."""
    return tl.inline_asm_elementwise(_declaration(words), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def read(array: tl.tensor, index: tl.tensor) -> tl.tensor:
    address = array + 4 * index
    return tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _update(instruction: tl.constexpr, array: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    operands = [array + 4 * index.to(tl.int32), tl.cast(value, tl.int32), tl.cast(mask, tl.int32)]
    tl.inline_asm_elementwise(_predicated(instruction), "=r,r,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def write(array: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    _update("st.shared.b32 [$1], $2", array, index, value, mask)


@triton.jit
def increment(array: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    # With a literal 1, lanes that hit the same word are added at once instead of serially.
    _update("red.shared.add.u32 [$1], 1", array, index, 1, mask)


@triton.jit
def set_bits(array: tl.tensor, index: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    _update("red.shared.or.b32 [$1], $2", array, index, bits, mask)


@triton.jit
def clear(array: tl.tensor, words: tl.constexpr) -> None:
    tl.debug_barrier()
    write(array, tl.arange(0, words), 0, 1)
    tl.debug_barrier()
