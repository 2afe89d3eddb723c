"""How the GPU benchmarks time a call. Rivals are timed by turns, so that drift and heat fall on all alike."""

import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from nojit_aot.tuning.batches import ROTATION_BYTES
from nojit_aot.tuning.timing import Call, samples_us

__all__ = ["ROTATION_BYTES", "Call", "gpu_us", "host_us"]


def gpu_us(rivals: Mapping[str, Sequence[Call]], rounds: int = 7) -> dict[str, float]:
    """Each rival's median GPU time for a call, from CUDA graph replays. Its calls are one for each set of inputs."""
    return {name: statistics.median(times) for name, times in samples_us(rivals, rounds).items()}


def host_us(rivals: Mapping[str, Call], rounds: int = 21, calls: int = 50) -> dict[str, float]:
    """Each rival's median host time for a call. The bursts are too short to fill the launch queue."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
