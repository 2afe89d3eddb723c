"""A block's rank is its uint32 sort key: the lower, the better.

A score of 0 or more has the rank `ZERO - bits`, and a negative score has its own bits. The special ranks differ from
each other and from every score's in their high 16 bits, so a search among bfloat16 scores can stop there.
"""

NEWEST = 0
NAN = 1 << 16
ZERO = 2**31 - 1
# A block that scores -inf, or has no columns.
NEVER = 2**32 - 1


def significant_bits(dtype: str) -> int:
    """Return how many high bits distinguish any two ranks, for logits of `dtype`."""
    return 16 if dtype == "bfloat16" else 32
