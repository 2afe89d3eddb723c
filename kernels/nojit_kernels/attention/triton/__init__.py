"""Attention on NVIDIA GPUs, in two launches.

1. `prepare` writes the new tokens into the cache. Beside that, a few programs cut the batch into pieces, each a tile
   of queries and a range of keys, and queue them. Sequences with few queries are narrow; the others are wide.
2. `attend` has one program for each place on the GPU. They take pieces, a KV head at a time, until none is left.
   Where a tile's keys were split, the program that finishes last merges the partial results.
"""

from nojit_aot import Tuner

TUNER = Tuner(knobs=f"{__name__}.schedule:knobs", batches="nojit_kernels.attention.tuning:batches")
