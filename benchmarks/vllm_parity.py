"""Compare log-probabilities in vLLM between attention back ends, on four-layer models with random weights.

python benchmarks/vllm_parity.py FOLDER manifests && nojit build FOLDER/shapes --out FOLDER/bundle
NOJIT_BUNDLE=FOLDER/bundle python benchmarks/vllm_parity.py FOLDER run llama CUSTOM   # FLASH_ATTN and TRITON_ATTN too
python benchmarks/vllm_parity.py FOLDER report
"""

import argparse
import hashlib
import json
import os
import random
import statistics
from pathlib import Path
from typing import NamedTuple

from vllm_engine import generate, start, write_config

VOCABULARY, CONTEXT, NEW_TOKENS = 4096, 4096, 16
_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "dtype": "bfloat16",
}
MODELS = {
    "llama": _LLAMA,
    # The window and the cap are small, so that they change the results.
    "gemma2": _LLAMA
    | {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "hidden_activation": "gelu_pytorch_tanh"}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 1024}
    | {"sliding_window": 200, "attn_logit_softcapping": 4.0},
    "gpt-oss": _LLAMA
    | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_attention_heads": 64, "head_dim": 64}
    | {"sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
}
OPTIONS = {
    "max_model_len": CONTEXT,
    "block_size": 16,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.03,
    "kernel_config": {"enable_jit_warmup": False},
}
_GRAPH_SIZES = {"cudagraph_capture_sizes": [1, 4, 16, 64, 128]}


class Case(NamedTuple):
    model: str
    # The case whose run with FLASH_ATTN this one is compared with, if not its own.
    baseline: str | None = None
    options: tuple = ()
    mode: int = 0
    graphs: str = "FULL_DECODE_ONLY"
    init: tuple[str, ...] = ()


CASES = {
    "llama": Case("llama"),
    "gemma2": Case("gemma2"),
    "gpt-oss": Case("gpt-oss"),
    "fp8": Case("llama", options=(("kv_cache_dtype", "fp8"),), init=("--kv-dtype", "float8_e4m3fn")),
    # vLLM splits each block into three pages, as it does a hybrid model's.
    "full-graphs-large-blocks": Case("llama", "llama", (("block_size", 48),), graphs="FULL"),
    "compiled": Case("llama", "llama", mode=3, graphs="FULL_AND_PIECEWISE"),
    "speculative": Case("llama", "llama"),
    "invariant": Case("llama", "llama", init=("--batch-invariant",)),
}


def write_manifests(folder: Path) -> None:
    from nojit_aot.cli import main as nojit

    for name, case in CASES.items():
        if name == case.model or case.init:
            model, out = write_config(folder / name, MODELS[case.model]), folder / f"shapes/{name}.toml"
            nojit(["init", str(model), "--engine", "vllm", "--out", str(out), *case.init], standalone_mode=False)


def traffic() -> list[list[list[int]]]:
    """Return the batches: chunked prefills, one to the end of the context, cached and shared prefixes, and many."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(3, VOCABULARY), k=count)

    first = [tokens(count) for count in (1, 5, 16, 17, 100, 333, 1500, CONTEXT - 6)]
    sharing = [first[-2] + tokens(count) for count in range(1, 40, 3)]
    return [first, sharing, [tokens(50)], [tokens(count) for count in range(20, 121)]]


def written_slots(worker) -> str:
    """Return a digest of which slots of the layers' caches are not zero."""
    import torch

    digest = hashlib.sha256()
    for _, layer in sorted(worker.vllm_config.compilation_config.static_forward_context.items()):
        if hasattr(layer, "kv_cache"):
            digest.update(layer.kv_cache.view(torch.uint8).any(3).any(1).cpu().numpy().tobytes())
    return digest.hexdigest()


def sample(llm, prompts: list[list[int]]) -> list[list]:
    """Return, for each prompt and each new token, that token and the three largest log-probabilities."""
    results = generate(llm, prompts, temperature=0, max_tokens=NEW_TOKENS, logprobs=3)
    return [
        [
            (token, {str(each): value.logprob for each, value in top.items()})
            for token, top in zip(output.token_ids, output.logprobs, strict=True)
        ]
        for output in (result.outputs[0] for result in results)
    ]


def engine_options(name: str, model: Path, backend: str) -> dict:
    case = CASES[name]
    options = OPTIONS | dict(case.options)
    options["compilation_config"] = {"mode": case.mode, "cudagraph_mode": case.graphs} | _GRAPH_SIZES
    if name == "speculative":  # The drafter has the model's weights, so its tokens should be accepted.
        drafter = {"method": "draft_model", "model": str(model), "attention_backend": backend}
        options["speculative_config"] = drafter | {"num_speculative_tokens": 3}
    return options


def run(folder: Path, name: str, backend: str) -> None:
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(name == "invariant"))
    model = write_config(folder / f"{name}-{backend}", MODELS[CASES[name].model])
    llm = start(model, backend, **engine_options(name, model, backend))
    slots, batches = llm.collective_rpc(written_slots), traffic()
    result = {"requests": [request for batch in batches for request in sample(llm, batch)]}
    result["slots"] = slots + llm.collective_rpc(written_slots)
    if name == "invariant":
        among_others, alone = result["requests"][-len(batches[-1]) :][::20], []
        for prompt in batches[-1][::20]:
            llm.reset_prefix_cache()
            alone += sample(llm, [prompt])
        result["same_alone"] = alone == among_others
    (folder / f"{name}.{backend}.json").write_text(json.dumps(result))


def differences(ours: list[list], theirs: list[list]) -> list[float]:
    """Return the differences in log-probability, for each request up to the first token on which the runs disagree."""
    found = []
    for request, other in zip(ours, theirs, strict=True):
        for (token, top), (other_token, other_top) in zip(request, other, strict=True):
            found += [abs(top[each] - other_top[each]) for each in top.keys() & other_top.keys()]
            if token != other_token:
                break
    return found


def report(folder: Path) -> None:
    print("| case | back end | compared | mean | largest | same slots at the start, at the end | same alone |")
    for path in sorted(folder.glob("*.*.json")):
        name, backend = path.stem.split(".")
        baseline = folder / f"{CASES[name].baseline or name}.FLASH_ATTN.json"
        if path != baseline and baseline.exists():
            ours, theirs = (json.loads(each.read_text()) for each in (path, baseline))
            found = differences(ours["requests"], theirs["requests"]) or [float("nan")]
            slots = [mine == other for mine, other in zip(ours["slots"], theirs["slots"], strict=True)]
            cells = name, backend, len(found), f"{statistics.mean(found):.4f}", f"{max(found):.3f}", slots
            print("", *cells, ours.get("same_alone", ""), "", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["manifests", "run", "report"])
    parser.add_argument("case", nargs="?", choices=list(CASES), default="llama")
    parser.add_argument("backend", nargs="?", default="CUSTOM")
    args = parser.parse_args()
    if args.action == "run":
        run(args.folder, args.case, args.backend)
    else:
        {"manifests": write_manifests, "report": report}[args.action](args.folder)


if __name__ == "__main__":
    main()
