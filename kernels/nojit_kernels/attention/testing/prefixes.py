"""Describe which sequences of a batch begin with the same pages."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# For each sequence, the (id, tokens) of the segments that it begins with. Sequences that list an id hold the same pages
# for it. Those past the end of the list share nothing.
Prefixes = Sequence[Sequence[Sequence[int]]]


def number_pages(kv_lens: Sequence[int], prefixes: Prefixes, page_size: int) -> list[NDArray[np.int64]]:
    """Return each sequence's page table, with the batch's distinct pages numbered from 0."""
    first_pages: dict[int, int] = {}
    used, tables = 0, []
    for kv_len, segments in zip(kv_lens, itertools.chain(prefixes, itertools.repeat(())), strict=False):
        runs, length = [], 0
        for segment, tokens in segments:
            # A page that two segments share belongs to the later one.
            count = (length + tokens) // page_size - length // page_size
            if segment not in first_pages:
                first_pages[segment], used = used, used + count
            runs.append(first_pages[segment] + np.arange(count))
            length += tokens
        own = max(math.ceil(kv_len / page_size) - length // page_size, 0)
        tables.append(np.concatenate([*runs, used + np.arange(own)])[: math.ceil(kv_len / page_size)])
        used += own
    return tables
