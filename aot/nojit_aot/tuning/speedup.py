"""Decide whether a candidate is faster than the default by more than the noise."""

import math
import statistics
from typing import NamedTuple

# For each batch, the microseconds of a call in each round.
Samples = list[list[float]]

# Two graphs of one program can differ steadily, which no number of rounds would show.
LEAST_GAIN = 1.01
# A bucket serves every batch, so a gain on the whole may not cost any one more than this.
MOST_LOSS = 1.05
_STANDARD_ERRORS = 3
# The standard error of the median of n normal samples is this times their median deviation, over the root of n.
_MEDIAN_ERROR = 1.858


class Speedup(NamedTuple):
    """Ratios of the default's time to the candidate's."""

    # The geometric mean over the batches.
    mean: float
    # The speedup that chance could give.
    noise: float
    worst: float

    @property
    def wins(self) -> bool:
        return self.mean > self.noise and self.worst * MOST_LOSS >= 1


def estimate_speedup(default: Samples, candidate: Samples) -> Speedup:
    """Compare rounds in pairs, which cancels drift, and by their medians, which ignore a disturbed round."""
    gains, errors = [], []
    for theirs, ours in zip(default, candidate, strict=True):
        rounds = [math.log(before / after) for before, after in zip(theirs, ours, strict=True)]
        gains.append(gain := statistics.median(rounds))
        errors.append(_MEDIAN_ERROR * statistics.median(abs(each - gain) for each in rounds) / math.sqrt(len(rounds)))
    noise = math.exp(_STANDARD_ERRORS * math.hypot(*errors) / len(errors))
    return Speedup(math.exp(statistics.mean(gains)), max(noise, LEAST_GAIN), math.exp(min(gains)))


def typical_us(samples: Samples) -> float:
    return statistics.geometric_mean(map(statistics.median, samples))
