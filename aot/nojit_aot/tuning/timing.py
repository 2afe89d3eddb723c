"""Time calls on a GPU. The calls to compare take turns, so that clock drift and heat affect all alike."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Call = Callable[[], object]
K = TypeVar("K")

# Sustained load lowers the clocks, so time is taken in short bursts with rests between.
BURST_US = 3000
REST_S = 0.02


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same, since torch reuses memory only within a stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def capture(calls: Sequence[Call], repeats: int, pool: Any = None) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would also empty the allocator's cache, which takes far longer than the timing."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(pool)
        for call in list(calls) * repeats:
            call()
        graph.capture_end()
    return graph


@functools.cache
def _pool_keeper(device: int) -> torch.cuda.CUDAGraph:
    """Timed graphs never run together, so all share this one's memory. Torch does not reuse a pool with no graph."""
    return capture([functools.partial(torch.zeros, 1, device=device)], 1)


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(200_000)  # type: ignore[no-untyped-call]  # cycles; the graph is queued before the clock starts
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def samples_us(
    contenders: Mapping[K, Sequence[Call]], rounds: int, burst_us: float = BURST_US, rest_s: float = REST_S
) -> dict[K, list[float]]:
    """Return each contender's GPU time per call in each round, from graph replays. It has a call per set of inputs."""
    pool = _pool_keeper(torch.cuda.current_device()).pool()
    graphs = {}
    for name, calls in contenders.items():
        for call in calls:
            call()
        once = capture(calls, 1, pool)
        repeats = max(1, min(int(burst_us / replay_us(once)), 200 // len(calls)))
        graphs[name] = (once if repeats == 1 else capture(calls, repeats, pool)), repeats * len(calls)
    samples: dict[K, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (graph, count) in graphs.items():
            time.sleep(rest_s)
            samples[name].append(replay_us(graph) / count)
    return samples
