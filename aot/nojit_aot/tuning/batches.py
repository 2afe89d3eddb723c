"""What a bucket's candidates are checked and timed on.

An op's `Tuner.batches` takes its params, the range of sizes that the bucket serves on each axis, and the steps of a
traffic log, which may be empty. It returns `Batches`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# Timed calls rotate through this many bytes of inputs, so that none is still in L2 when its turn comes again.
ROTATION_BYTES = 420e6
MOST_INPUT_SETS = 100

Arguments = dict[str, Any]


class Batches(NamedTuple):
    """Each batch is made when it is needed. Buckets that give a batch the same name share its checks and times."""

    # () -> NumPy arguments, small enough for the reference.
    checked: Mapping[str, Callable[[], Arguments]]
    # (device) -> sets of arguments on that device, which are called in turn; see `input_sets`.
    timed: Mapping[str, Callable[[str], Sequence[Arguments]]]


def input_sets(bytes_read: float) -> int:
    """Return how many sets of inputs to rotate through, if a call reads `bytes_read`."""
    return min(math.ceil(ROTATION_BYTES / max(bytes_read, 1)), MOST_INPUT_SETS)
