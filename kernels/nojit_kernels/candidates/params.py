"""The manifest keys that `select_candidate_blocks` and `apply_candidate_mask` share."""

from dataclasses import dataclass
from typing import Annotated

from nojit_aot import Count, SchemaError, dtype_among

MAX_BLOCK_SIZE = 1024
# Keeps columns, ids and their sums within int32.
MAX_WIDTH = 2**29


@dataclass(frozen=True, kw_only=True)
class CandidateParams:
    dtype: Annotated[str, dtype_among("float32", "bfloat16")]
    block_size: Count
    topk_blocks: Count
    row_repeat: Count = 1
    row_starts: bool = False
    index_dtype: Annotated[str, dtype_among("int32", "int64")] = "int32"

    def __post_init__(self) -> None:
        for key, limit in (("block_size", MAX_BLOCK_SIZE), ("topk_blocks", MAX_WIDTH)):
            if (found := getattr(self, key)) > limit:
                raise SchemaError(key, f"expected at most {limit}, found {found}")
