"""Compare log-probabilities and caches in vLLM between attention back ends, on four-layer models with random weights.

python benchmarks/vllm_parity.py FOLDER manifests && nojit build FOLDER/shapes --out FOLDER/bundle    # with no GPU
NOJIT_BUNDLE=FOLDER/bundle python benchmarks/vllm_parity.py FOLDER compare

`compare` runs each case under each back end, side by side. It skips the runs whose results are in FOLDER already.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_engine import LLAMA, family, generate, models, randomize, start, write_config, write_manifest

BASELINE = "FLASH_ATTN"
BACKENDS = (BASELINE, "CUSTOM", "TRITON_ATTN")
VOCABULARY, CONTEXT, NEW_TOKENS = 4096, 4096, 16
_LLAMA = LLAMA | {"intermediate_size": 1024, "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}
# Windows and caps are small, so that they change the results. Each token uses every expert, so that no rounding
# changes its route.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 200}
_FAMILIES = {
    "llama": {},
    "gemma2": family("gemma2", "Gemma2", **_GEMMA, query_pre_attn_scalar=1024, attn_logit_softcapping=4.0),
    "gpt-oss": family("gpt_oss", "GptOss", num_attention_heads=64, head_dim=64, sliding_window=128)
    | {"num_local_experts": 2, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
    # Three layers of linear attention, and one of full attention.
    "hybrid": family("qwen3_next", "Qwen3Next", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=512),
    # The last two layers read the caches of the first two.
    "shared-kv": family("gemma3n_text", "Gemma3n", **_GEMMA, num_kv_shared_layers=2)
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.0] * 4}
    | {"vocab_size_per_layer_input": VOCABULARY},
}
OPTIONS = {
    "max_model_len": CONTEXT,
    "block_size": 16,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 2**29,
    "kernel_config": {"enable_jit_warmup": False},
    # For an fp8 cache vLLM would choose FlashAttention-4, which compiles as it serves.
    "attention_config": {"flash_attn_version": 3},
}
_GRAPH_SIZES = {"cudagraph_capture_sizes": [1, 4, 16, 64, 128]}


class Case(NamedTuple):
    model: str = "llama"
    options: Mapping = {}
    mode: int = 0
    graphs: str = "FULL_DECODE_ONLY"
    # For `nojit init`. Such a setting changes more than attention, so the case is also compared with the plain model.
    init: tuple[str, ...] = ()


# The slowest to start come first.
CASES = {
    "hybrid": Case("hybrid", {"kv_cache_memory_bytes": 2**31, "gdn_prefill_backend": "triton"}),
    "llama": Case(),
    "gemma2": Case("gemma2"),
    "invariant": Case(init=("--batch-invariant",)),
    "fp8": Case(options={"kv_cache_dtype": "fp8"}, init=("--kv-dtype", "float8_e4m3fn")),
    "speculative": Case(),
    "shared-kv": Case("shared-kv"),
    "gpt-oss": Case("gpt-oss"),
    "compiled": Case(mode=3, graphs="FULL_AND_PIECEWISE"),
    # vLLM splits each block into three of our pages.
    "full-graphs-large-blocks": Case(options={"block_size": 48}, graphs="FULL"),
}


def write_model(folder: Path, name: str) -> Path:
    return write_config(folder, _LLAMA | _FAMILIES[CASES[name].model])


def write_manifests(folder: Path, names: list[str]) -> None:
    for name in dict.fromkeys(name if CASES[name].init else CASES[name].model for name in names):
        write_manifest(write_model(folder / name, name), folder / f"shapes/{name}.toml", *CASES[name].init)


def engine_options(name: str, model: Path, backend: str) -> dict:
    case = CASES[name]
    options = {**OPTIONS, **case.options}
    options["compilation_config"] = {"mode": case.mode, "cudagraph_mode": case.graphs} | _GRAPH_SIZES
    if name == "speculative":  # The drafter has the model's weights, so its tokens should be accepted.
        drafter = {"method": "draft_model", "model": str(model), "attention_backend": backend}
        options["speculative_config"] = drafter | {"num_speculative_tokens": 3}
    return options


def traffic() -> list[list[list[int]]]:
    """Return the batches: chunked prefills, one to the end of the context, cached and shared prefixes, and many."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(3, VOCABULARY), k=count)

    first = [tokens(count) for count in (1, 5, 16, 17, 100, 333, 1500, CONTEXT - 6)]
    sharing = [first[-2] + tokens(count) for count in range(1, 40, 3)]
    return [first, sharing, [tokens(50)], [tokens(count) for count in range(20, 121)]]


def summarize_cache(worker) -> np.ndarray:
    """Return [slots of all layers, 3]: whether a slot is written, its norm, and its product with a random vector."""
    import torch

    rows = []
    for _, layer in sorted(worker.vllm_config.compilation_config.static_forward_context.items()):
        if not hasattr(layer, "kv_cache_torch_dtype"):
            continue
        for blocks in layer.kv_cache.split(16):  # [blocks, heads, block size, 2 * head]
            slots = blocks.transpose(1, 2).flatten(2).flatten(0, 1)
            values = (slots.view(torch.float8_e4m3fn) if slots.dtype == torch.uint8 else slots).float()
            vector = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0)).to(values.device)
            written = slots.view(torch.uint8).any(1).float()
            rows.append(torch.stack([written, values.norm(dim=1), (values * vector).sum(1)], 1))
    return torch.cat(rows).cpu().numpy()


def _flatten_logits(worker) -> None:
    """Make each drafter propose token 0, whatever attention gives."""
    for model in models(worker):
        for name, weight in model.named_parameters():
            if "lm_head" in name:
                weight.data.zero_()


def caches(llm, prompts: list[list[int]]) -> list[np.ndarray]:
    """Summarize the cache after vLLM's start, and after `prompts` and a dummy run on the lengths that they left.

    Every new token is 0, so that all back ends fill the same slots with the same tokens.
    """
    found = llm.collective_rpc(summarize_cache)
    llm.collective_rpc(_flatten_logits)
    generate(llm, prompts, [{"temperature": 0, "max_tokens": NEW_TOKENS, "allowed_token_ids": [0]}] * len(prompts))
    llm.collective_rpc(randomize)
    llm.collective_rpc("execute_dummy_batch")
    llm.reset_prefix_cache()
    return found + llm.collective_rpc(summarize_cache)


def sample(llm, prompts: list[list[int]]) -> list[list]:
    """Return, for each prompt and each new token, that token and the three largest log-probabilities."""
    results = generate(llm, prompts, [{"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": 3}] * len(prompts))
    return [
        [
            (token, {str(each): value.logprob for each, value in top.items()})
            for token, top in zip(output.token_ids, output.logprobs, strict=True)
        ]
        for output in (result.outputs[0] for result in results)
    ]


def run(folder: Path, name: str, backend: str) -> None:
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(name == "invariant"))
    model, batches = write_model(folder / f"{name}-{backend}", name), traffic()
    llm = start(model, backend, **engine_options(name, model, backend))
    np.save(folder / f"{name}.{backend}.npy", caches(llm, batches[0]))
    result = {"requests": [request for batch in batches for request in sample(llm, batch)]}
    if name == "invariant":
        prompts, alone = [*itertools.chain(*batches)][::7], []
        for prompt in prompts:
            llm.reset_prefix_cache()
            alone += sample(llm, [prompt])
        result["same_alone"] = alone == result["requests"][::7]
    (folder / f"{name}.{backend}.json").write_text(json.dumps(result))


def run_side_by_side(folder: Path, names: list[str], jobs: int) -> None:
    def run_in_a_process(name: str, backend: str) -> None:
        if not (folder / f"{name}.{backend}.json").exists():
            command = [sys.executable, __file__, folder, "run", "--cases", name, "--backend", backend]
            with (folder / f"{name}.{backend}.log").open("w") as log:
                subprocess.run(command, stdout=log, stderr=log, check=False)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(lambda job: run_in_a_process(*job), itertools.product(names, BACKENDS)))


def differences(ours: list[list], theirs: list[list]) -> list[float]:
    """Return the differences in log-probability, for each request up to the first token on which the runs disagree."""
    found = []
    for request, other in zip(ours, theirs, strict=True):
        for (token, top), (other_token, other_top) in zip(request, other, strict=True):
            found += [abs(top[each] - other_top[each]) for each in top.keys() & other_top.keys()]
            if token != other_token:
                break
    return found


def cache_differences(ours: np.ndarray, theirs: np.ndarray, with_values: bool) -> str:
    """Count the slots that only one side wrote, and give the largest difference in a slot, relative to its norm."""
    if ours.shape != theirs.shape:
        return "another size"
    (written, norms, products), (their_written, their_norms, their_products) = ours.T, theirs.T
    counts = f"{(written != their_written).sum()} of {(written + their_written > 0).sum()}"
    if not with_values:
        return counts
    largest = np.max(abs(products - their_products) / np.maximum(norms, their_norms).clip(min=1e-6))
    return f"{counts}; {largest:.3f}"


def report(folder: Path, names: list[str]) -> bool:
    """Print the table, and return whether every run has ended."""
    print(f"| case | back end | against {BASELINE} on | values | mean | largest | cache, start | end | same alone |")
    missing = []
    for name, backend in itertools.product(names, BACKENDS):
        path, case = folder / f"{name}.{backend}.json", CASES[name]
        if not path.exists():
            missing.append(path.with_suffix(".log"))
            continue
        for other in (name, case.model) if case.init else (name,):
            if path == (baseline := folder / f"{other}.{BASELINE}.json") or not baseline.exists():
                continue
            ours, theirs = (json.loads(each.read_text()) for each in (path, baseline))
            found, cache = differences(ours["requests"], theirs["requests"]) or [float("nan")], ["", ""]
            if other == name:
                # A hybrid's recurrent states lie in the same memory, and are not numbers of the cache's dtype.
                moments = zip(*(np.load(each.with_suffix(".npy")) for each in (path, baseline)), strict=True)
                cache = [cache_differences(*moment, with_values=name != "hybrid") for moment in moments]
            cells = name, backend, other, len(found), f"{statistics.mean(found):.4f}", f"{max(found):.3f}", *cache
            print("|", " | ".join(map(str, (*cells, ours.get("same_alone", "")))), "|")
    for log in missing:
        print(f"No result; see {log}")
    return not missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["manifests", "compare", "run", "report"])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--jobs", type=int, default=8, help="engines at a time; each takes a core and a few GB")
    parser.add_argument("--backend", choices=BACKENDS, default="CUSTOM", help="for `run`, of the first case")
    args = parser.parse_args()
    if args.action == "manifests":
        write_manifests(args.folder, args.cases)
    elif args.action == "run":
        run(args.folder, args.cases[0], args.backend)
    else:
        if args.action == "compare":
            run_side_by_side(args.folder, args.cases, args.jobs)
        sys.exit(not report(args.folder, args.cases))


if __name__ == "__main__":
    main()
