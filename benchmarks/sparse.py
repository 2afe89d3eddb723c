"""Time the three sparse ops, loaded from a bundle, against the kernels that they replace. Needs a GPU."""

import argparse
import json
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import nojit
import sparse_sources
import timing
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest
from sparse_cases import LISTS, LOGITS, MEMORY_BYTES_PER_US, Lists, Logits

MAX_INPUT_SETS = 24
# As in shapes/deepseek-sparse.toml and shapes/nsa.toml, but with room for every case.
LOGITS_BUCKETS = "{ rows = [65536], width = [32768, 131072, 1048576] }"
LISTS_BUCKETS = "{ batch = [16], tokens = [131072] }"


@dataclass(frozen=True)
class Comparison:
    """Our calls and the source kernel's, one for each set of inputs."""

    ours: list[timing.Call]
    source: list[timing.Call]
    floor_bytes: float


def op_name(kernel: str, case: Logits | Lists) -> str:
    return "-".join([kernel, *map(str, case.keys.values())])


def build_bundle(folder: Path) -> None:
    tables = {
        op_name(kernel, case): f'kernel = "{kernel}"\nbuckets = {buckets}\n'
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in case.keys.items())
        for kernel, (_, sets, buckets) in KERNELS.items()
        for cases in sets.values()
        for case in cases
    }
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / "sparse.toml"
    manifest.write_text('targets = ["cuda:sm90"]\n' + "".join(f"[ops.{name}]\n{keys}" for name, keys in tables.items()))
    build(read_manifest(manifest), folder, jobs=os.cpu_count())


def input_sets(case: Logits | Lists) -> Iterator[tuple]:
    for _ in range(min(max(round(timing.ROTATION_BYTES / case.bytes), 2), MAX_INPUT_SETS)):
        yield case.inputs()


def chosen_scores(case: Logits, logits, starts, ends, ids) -> torch.Tensor:
    """Return the sorted scores of the blocks `ids`. The source breaks ties arbitrarily, so ids cannot be compared."""
    first = ids.long() * case.block_size + (0 if starts is None else starts[:, None])
    columns = (first[..., None] + torch.arange(case.block_size, device="cuda")).minimum(ends[:, None, None] - 1)
    scores = logits.gather(1, columns.clamp(min=0).flatten(1)).view(columns.shape).amax(2)
    return scores.masked_fill(ids < 0, -torch.inf).sort().values


def source_selection(source, case: Logits, inputs: tuple) -> torch.Tensor:
    out = torch.empty(case.rows, case.topk_blocks, dtype=torch.int32, device="cuda")
    source.select_candidate_blocks(*inputs, case.topk_blocks, case.block_size, out)
    return out


def compare_select(op, sources: dict, case: Logits) -> Comparison:
    source, sets = sources["candidates"], list(input_sets(case))
    out = source_selection(source, case, sets[0])
    assert torch.equal(chosen_scores(case, *sets[0], op(*sets[0])), chosen_scores(case, *sets[0], out))
    live = statistics.mean(int((ends if starts is None else ends - starts).sum()) for _, starts, ends in sets)
    return Comparison(
        [partial(op, *inputs, out) for inputs in sets],
        [partial(source.select_candidate_blocks, *inputs, case.topk_blocks, case.block_size, out) for inputs in sets],
        live * sets[0][0].itemsize,
    )


def compare_mask(op, sources: dict, case: Logits) -> Comparison:
    source = sources["candidates"]
    sets = [(*inputs, source_selection(source, case, inputs)) for inputs in input_sets(case)]
    masked = op(sets[0][0].clone(), *sets[0][1:])
    source.apply_candidate_mask(*sets[0], case.block_size)
    assert torch.equal(masked, sets[0][0])
    return Comparison(
        [partial(op, *inputs) for inputs in sets],
        [partial(source.apply_candidate_mask, *inputs, case.block_size) for inputs in sets],
        int(masked.isneginf().sum()) * masked.itemsize + sets[0][-1].nbytes,
    )


def compare_nsa(op, sources: dict, case: Lists) -> Comparison:
    source, sets = partial(sources["nsa"], block_size=case.block_size), list(input_sets(case))
    ids, counts, max_seqlen = sets[0]
    # The source races on an id that is listed both within and past the count.
    counted = ids.where(torch.arange(case.selected, device="cuda") < torch.as_tensor(counts)[..., None].cuda(), -1)
    assert torch.equal(op(*sets[0]), source(counted, counts, max_seqlen))
    # A mask of its own for each set, or ours would be rewritten within L2.
    ours = [partial(op, *inputs, op(*inputs)) for inputs in sets]
    return Comparison(ours, [partial(source, *inputs) for inputs in sets[:2]], case.bytes)


KERNELS = {
    "select_candidate_blocks": (compare_select, LOGITS, LOGITS_BUCKETS),
    "apply_candidate_mask": (compare_mask, LOGITS, LOGITS_BUCKETS),
    "nsa_block_mask": (compare_nsa, LISTS, LISTS_BUCKETS),
}


def report(case: Logits | Lists, comparison: Comparison) -> float:
    gpu = timing.gpu_us({"ours": comparison.ours, "source": comparison.source})
    host = timing.host_us({"ours": comparison.ours[0], "source": comparison.source[0]}, rounds=5)
    speedup = gpu["source"] / gpu["ours"]
    print(
        f"| {case} | {gpu['ours']:,.1f} | {gpu['source']:,.1f} | {speedup:.2f}x "
        f"| {comparison.floor_bytes / MEMORY_BYTES_PER_US:.1f} | {host['ours']:.1f} | {host['source']:.1f} |",
        flush=True,
    )
    return speedup


def load_sources(folder: Path) -> dict:
    return {"candidates": sparse_sources.candidate_blocks(folder), "nsa": sparse_sources.nsa_block_mask(folder)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="holds vllm_candidate_blocks.txt and ejkernel_nsa_block_mask.txt")
    parser.add_argument("--bundle", type=Path, default=Path("build/sparse"), help="built here, unless one is there")
    options = parser.parse_args()
    if not (options.bundle / "index.json").exists():
        build_bundle(options.bundle)
    sources, bundle = load_sources(options.sources), nojit.load(options.bundle)
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for kernel, (compare, sets, _) in KERNELS.items():
        for title, cases in sets.items():
            print(f"\n| {kernel}, {title} | GPU µs | source | speed-up | floor | host µs | source |\n{'| --- ' * 7}|")
            ratios = [report(case, compare(bundle[f"sparse/{op_name(kernel, case)}"], sources, case)) for case in cases]
            print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
