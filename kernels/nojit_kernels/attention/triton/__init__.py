"""Attention on NVIDIA GPUs.

The scheduler cuts a batch into KV splits, each a tile of queries and a range of keys, and queues them. `attend` is a
persistent kernel whose programs take splits, one KV head at a time, until none is left. See docs/attention-kernels.md.

    a single call:    prepare (write the cache, and schedule)  ->  attend (and merge the splits)
    once a step:      the launches of `scheduler.step`
    each layer of it: write  ->  attend  ->  finish (merge the splits)
"""

from nojit_aot import Tuner

TUNER = Tuner(knobs=f"{__name__}.tiling:knobs", batches="nojit_kernels.attention.tuning:batches")
