"""Time calls for the GPU benchmarks. The contenders take turns, so that clock drift and heat affect all alike."""

import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from nojit_aot.tuning.batches import ROTATION_BYTES
from nojit_aot.tuning.timing import Call, samples_us

__all__ = ["ROTATION_BYTES", "Call", "gpu_us", "host_us"]


def gpu_us(contenders: Mapping[str, Sequence[Call]], rounds: int = 7) -> dict[str, float]:
    """Return each contender's median GPU time per call, from graph replays. It has a call per set of inputs."""
    return {name: statistics.median(times) for name, times in samples_us(contenders, rounds).items()}


def host_us(contenders: Mapping[str, Call], rounds: int = 21, calls: int = 50) -> dict[str, float]:
    """Return each contender's median host time per call. A burst of `calls` is too short to fill the launch queue."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
