"""The shapes of the sparse benchmark, and inputs for them."""

from dataclasses import dataclass
from typing import Literal

import torch

MEMORY_BYTES_PER_US = 3.0e6


@dataclass(frozen=True)
class Logits:
    rows: int
    width: int
    topk_blocks: int = 2048
    block_size: int = 8
    dtype: str = "float32"
    # ragged: random ends. packed: four causal requests side by side. skewed: one full row, and the rest 1/64 full.
    bounds: Literal["full", "ragged", "packed", "skewed"] = "full"

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width:,}, {self.topk_blocks:,} of {self.block_size}, {self.dtype}, {self.bounds}"

    @property
    def keys(self) -> dict:
        names = "dtype", "block_size", "topk_blocks"
        return {name: getattr(self, name) for name in names} | {"row_starts": self.bounds == "packed"}

    @property
    def bytes(self) -> int:
        return self.rows * self.width * getattr(torch, self.dtype).itemsize

    def inputs(self, device: str = "cuda") -> tuple:
        logits = torch.randn(self.rows, self.width, dtype=getattr(torch, self.dtype), device=device)
        row = torch.arange(self.rows, device=device)
        request = row * 4 // self.rows
        ends = {
            "full": torch.full_like(row, self.width),
            "ragged": torch.randint_like(row, 1, self.width + 1),
            "packed": (request + 1) * self.width // 4 - ((request + 1) * self.rows // 4 - 1 - row).clamp(min=0),
            "skewed": torch.where(row == 0, self.width, self.width // 64),
        }
        starts = (request * self.width // 4).int() if self.bounds == "packed" else None
        return logits, starts, ends[self.bounds].int()


@dataclass(frozen=True)
class Lists:
    batch: int
    tokens: int
    heads: int = 4
    selected: int = 16
    block_size: int = 64
    per_token_counts: bool = False
    max_seqlen: int | None = None

    def __str__(self) -> str:
        notes = ", counts" * self.per_token_counts + (f", max_seqlen {self.max_seqlen:,}" if self.max_seqlen else "")
        return f"{self.batch} x {self.tokens:,}, {self.heads} heads, {self.selected} of {self.block_size}{notes}"

    @property
    def keys(self) -> dict:
        return {name: getattr(self, name) for name in ("heads", "selected", "block_size", "per_token_counts")}

    @property
    def blocks(self) -> int:
        return -(-(self.max_seqlen or self.tokens) // self.block_size)

    @property
    def bytes(self) -> int:
        return self.batch * self.tokens * self.heads * (self.blocks + 4 * self.selected + 4 * self.per_token_counts)

    def inputs(self, device: str = "cuda") -> tuple:
        """Return arguments on `device`, in which each query picks among the blocks that it can see."""
        rows = self.batch, self.tokens, self.heads
        visible = (torch.arange(self.tokens, device=device) // self.block_size + 1).clamp(max=self.blocks)
        ids = (torch.rand(*rows, self.selected, device=device) * visible[:, None, None]).int()
        counts = torch.randint(1, self.selected + 1, rows, dtype=torch.int32, device=device)
        return ids, counts if self.per_token_counts else self.selected, self.max_seqlen or self.tokens


LOGITS = {
    "tuned": (
        Logits(1, 131072),
        Logits(64, 131072),
        Logits(256, 32768),
        Logits(8, 1048576),
        Logits(2048, 65536),
        Logits(4096, 32768, 16, 64),
    ),
    "held out": (
        Logits(1, 1000003),
        Logits(4, 6000),
        Logits(48, 163840, bounds="ragged"),
        Logits(128, 524288, bounds="skewed"),
        Logits(1000, 90001, bounds="packed"),
        Logits(96, 100003, dtype="bfloat16", bounds="ragged"),
        Logits(512, 50000, 512, 16),
        Logits(24, 70000, 16, 64, bounds="ragged"),
    ),
}

LISTS = {
    "tuned": (Lists(1, 8192), Lists(4, 8192), Lists(1, 65536)),
    "held out": (
        Lists(2, 1000),
        Lists(16, 3000, per_token_counts=True),
        Lists(1, 40000, max_seqlen=9000),
        Lists(1, 100000, heads=2, selected=8, block_size=32),
    ),
}
