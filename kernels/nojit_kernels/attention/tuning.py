"""The batches on which `nojit tune` checks and times a bucket of an attention op."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nojit_aot import Arguments, Batches, Signature
from nojit_kernels.attention import paged, ragged, readonly
from nojit_kernels.attention.params import AttentionParams, PagedParams, RaggedParams, ReadonlyParams
from nojit_kernels.attention.step_logs import Step
from nojit_kernels.attention.testing.batches import batch_for
from nojit_kernels.attention.testing.workloads import PagedCache, Workload, decodes

_LOGGED_STEPS_PER_BUCKET = 5
# Longer prefills behave alike, and only take longer to time.
_MAX_PREFILL = 8192
_CHECKED_TOKENS = 160
# Such a chunk is bound by the matrix units, while all the steps that are sampled from a log may be bound by memory.
_LONG_CHUNK, _LONG_CONTEXT = 1024, 16384

_SIGNATURES: dict[type, Callable[[Any], Signature]] = {
    RaggedParams: ragged.signature,
    ReadonlyParams: readonly.signature,
    PagedParams: paged.signature,
}


@functools.lru_cache(maxsize=2)
def _cache_of(params: AttentionParams, device: str) -> PagedCache:
    return PagedCache(params, _SIGNATURES[type(params)](params), device)


def batches(params: AttentionParams, sizes: Mapping[str, range], steps: Sequence[Step]) -> Batches:
    """Return the batches to check and to time for a bucket that serves `sizes`, timing logged `steps` if any fit.

    Servers pad their tables, so any bucket also gets few and short sequences. Only `tokens` has a lower bound.
    """
    bucket = {axis: values[-1] for axis, values in sizes.items()}
    tokens = sizes.get("tokens", sizes["seqs"])
    seqs, max_kv_len = bucket["seqs"], bucket["pages_per_seq"] * params.page_size

    def on_host(workload: Workload) -> Arguments:
        return batch_for(params, *workload, np.random.default_rng(0))

    def on_device(workload: Workload, device: str) -> list[Arguments]:
        return _cache_of(params, device).argument_sets(workload, bucket)

    def is_supported(workload: Workload) -> bool:
        return "tokens" in sizes or all(q_len == 1 for q_len in workload.q_lens)

    checked = [_clip(workload, seqs, max_kv_len) for workload in _check_workloads(tokens[-1]) if is_supported(workload)]
    timed = _logged_workloads([step for step in steps if is_supported(Workload(*step))], tokens, seqs, max_kv_len)
    if len(timed) < _LOGGED_STEPS_PER_BUCKET:  # too few to represent the bucket
        typical = filter(is_supported, _typical_workloads(tokens, seqs, max_kv_len))
        timed += [_clip(workload, seqs, max_kv_len) for workload in typical]
    if "tokens" in sizes and _LONG_CHUNK in tokens:
        timed.append(_clip(Workload([_LONG_CHUNK], [_LONG_CONTEXT]), seqs, max_kv_len))
    return Batches(
        {_name(workload): functools.partial(on_host, workload) for workload in checked},
        {_name(workload): functools.partial(on_device, workload) for workload in timed},
    )


def _check_workloads(tokens: int) -> Iterator[Workload]:
    """Yield contexts long enough to be split among programs, with lengths that end within a tile and a page."""
    yield Workload([1, 1, 1][:tokens], [1501, 17, 130][:tokens])
    if (chunk := min(tokens, _CHECKED_TOKENS) - 7) > 0:
        yield Workload([1, chunk, 1, 5], [701, chunk + 903, 33, 5])
    else:
        yield Workload([tokens], [tokens + 903])


def _typical_workloads(tokens: range, seqs: int, max_kv_len: int) -> Iterator[Workload]:
    """Yield decodes if the bucket gets them, a prefill, and a chunk of a prefill among decodes."""
    if (batch_size := min(tokens[-1], seqs)) in tokens:
        yield decodes(batch_size, 1536)
        yield decodes(max(tokens[0], batch_size // 4), 4096)
        if tokens[0] == 1:
            yield decodes(1, 1024)
    total = min(tokens[-1], max(tokens[0], _MAX_PREFILL))
    count = math.ceil(total / max_kv_len)
    # A short prefill is more often the end of a prompt than all of one.
    yield Workload([total // count] * count, [max(total // count, 1024)] * count)
    if num_decodes := min(seqs - 1, total * 3 // 4, 63):
        yield Workload([1] * num_decodes + [total - num_decodes], [1536] * num_decodes + [total - num_decodes + 2048])


def _logged_workloads(steps: Sequence[Step], tokens: range, seqs: int, max_kv_len: int) -> list[Workload]:
    """Sample the steps that the bucket would serve, evenly from the lightest to the heaviest."""
    fitting = [step for step in steps if sum(step.q_lens) in tokens and max(step.kv_lens) <= max_kv_len]
    fitting = [step for step in fitting if len(step.q_lens) <= seqs and any(map(min, *step))]
    fitting.sort(key=lambda step: (max(step.q_lens) > 1, sum(step.kv_lens)))
    count = min(len(fitting), _LOGGED_STEPS_PER_BUCKET)
    quantiles = ((2 * at + 1) * len(fitting) // (2 * count) for at in range(count))
    return [_clip(Workload(*fitting[index]), seqs, max_kv_len) for index in quantiles]


def _clip(workload: Workload, seqs: int, max_kv_len: int) -> Workload:
    """Clip a workload to the bucket's tables, and drop its empty sequences."""
    pairs = [(min(q, kv, max_kv_len), min(kv, max_kv_len)) for q, kv in zip(*workload, strict=True) if q and kv][:seqs]
    return Workload([q for q, _ in pairs], [kv for _, kv in pairs])


def _name(workload: Workload) -> str:
    runs = itertools.groupby(zip(*workload, strict=True))
    return " + ".join(f"{len(list(run))} x {q} of {kv}" for (q, kv), run in runs)
