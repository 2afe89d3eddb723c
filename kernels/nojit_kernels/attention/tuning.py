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

# Of a log, for each bucket.
_STEPS_TIMED = 5
# Longer prefills behave alike, and only take longer to time.
_LONGEST_PREFILL = 8192
_CHECKED_TOKENS = 160

_SIGNATURES: dict[type, Callable[[Any], Signature]] = {
    RaggedParams: ragged.signature,
    ReadonlyParams: readonly.signature,
    PagedParams: paged.signature,
}


@functools.lru_cache(maxsize=2)
def _cache_of(params: AttentionParams, device: str) -> PagedCache:
    return PagedCache(params, _SIGNATURES[type(params)](params), device)


def batches(params: AttentionParams, sizes: Mapping[str, range], steps: Sequence[Step]) -> Batches:
    """Servers pad their tables, so a bucket also gets few and short sequences. Only tokens have a floor."""
    bucket = {axis: served[-1] for axis, served in sizes.items()}
    tokens = sizes.get("tokens", sizes["seqs"])
    seqs, longest = bucket["seqs"], bucket["pages_per_seq"] * params.page_size

    def on_host(workload: Workload) -> Arguments:
        return batch_for(params, *workload, np.random.default_rng(0))

    def on_device(workload: Workload, device: str) -> list[Arguments]:
        return _cache_of(params, device).argument_sets(workload, bucket)

    def served(workload: Workload) -> bool:
        return "tokens" in sizes or all(q_len == 1 for q_len in workload.q_lens)

    checked = [_cut(workload, seqs, longest) for workload in _checks(tokens[-1]) if served(workload)]
    timed = _logged([step for step in steps if served(Workload(*step))], tokens, seqs, longest)
    if len(timed) < _STEPS_TIMED:  # too few to speak for the bucket
        timed += [_cut(workload, seqs, longest) for workload in _typical(tokens, seqs, longest) if served(workload)]
    return Batches(
        {_name(workload): functools.partial(on_host, workload) for workload in checked},
        {_name(workload): functools.partial(on_device, workload) for workload in timed},
    )


def _checks(tokens: int) -> Iterator[Workload]:
    """Long enough to be split among programs, and with lengths that fill no tile and no page."""
    yield Workload([1, 1, 1][:tokens], [1501, 17, 130][:tokens])
    if (chunk := min(tokens, _CHECKED_TOKENS) - 7) > 0:
        yield Workload([1, chunk, 1, 5], [701, chunk + 903, 33, 5])
    else:
        yield Workload([tokens], [tokens + 903])


def _typical(tokens: range, seqs: int, longest: int) -> Iterator[Workload]:
    """Decodes where the bucket gets them, a prefill, and a chunk of a prefill among decodes."""
    if (most := min(tokens[-1], seqs)) in tokens:
        yield decodes(most, 1536)
        yield decodes(max(tokens[0], most // 4), 4096)
        if tokens[0] == 1:
            yield decodes(1, 1024)
    total = min(tokens[-1], max(tokens[0], _LONGEST_PREFILL))
    count = math.ceil(total / longest)
    # A short prefill is more often the end of a prompt than all of one.
    yield Workload([total // count] * count, [max(total // count, 1024)] * count)
    if beside := min(seqs - 1, total * 3 // 4, 63):
        yield Workload([1] * beside + [total - beside], [1536] * beside + [total - beside + 2048])


def _logged(steps: Sequence[Step], tokens: range, seqs: int, longest: int) -> list[Workload]:
    """From the lightest to the heaviest of the steps that the bucket would serve."""
    fitting = [step for step in steps if sum(step.q_lens) in tokens and max(step.kv_lens) <= longest]
    fitting = [step for step in fitting if len(step.q_lens) <= seqs and any(map(min, *step))]
    fitting.sort(key=lambda step: (max(step.q_lens) > 1, sum(step.kv_lens)))
    count = min(len(fitting), _STEPS_TIMED)
    places = ((2 * at + 1) * len(fitting) // (2 * count) for at in range(count))
    return [_cut(Workload(*fitting[place]), seqs, longest) for place in places]


def _cut(workload: Workload, seqs: int, longest: int) -> Workload:
    """What the bucket's tables can hold of it, without sequences that have nothing to do."""
    pairs = [(min(q, kv, longest), min(kv, longest)) for q, kv in zip(*workload, strict=True) if q and kv][:seqs]
    return Workload([q for q, _ in pairs], [kv for _, kv in pairs])


def _name(workload: Workload) -> str:
    runs = itertools.groupby(zip(*workload, strict=True))
    return " + ".join(f"{len(list(run))} x {q} of {kv}" for (q, kv), run in runs)
