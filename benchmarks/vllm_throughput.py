"""Time vLLM's tokens a second under CUSTOM and FLASH_ATTN, for a model of Llama 3 8B's size with random weights.

python benchmarks/vllm_throughput.py FOLDER manifest && nojit build FOLDER/model.toml --out FOLDER/bundle
NOJIT_BUNDLE=FOLDER/bundle python benchmarks/vllm_throughput.py FOLDER compare [--trace CONVERSATIONS.csv]

Both sides have prefix caching and full CUDA graphs, and times include the prefills. It needs a GPU to itself.
"""

import argparse
import csv
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from vllm_engine import start, write_config

MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "dtype": "bfloat16",
}
BACKENDS = ("FLASH_ATTN", "CUSTOM")
CHAT_REQUESTS, REPEATS = 1000, 3


class Request(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    samples: int = 1


def workloads(trace: Path | None) -> dict[str, list[Request]]:
    """Return the requests of each workload. `trace` has the columns ContextTokens and GeneratedTokens."""
    found = {"shared prompts": [Request(8192, 512, samples=8)] * 16}
    if trace:
        with trace.open() as file:
            chat = (Request(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(file))
            fitting = (each for each in chat if min(each) > 0 and sum(each) <= MODEL["max_position_embeddings"])
            found["chat"] = list(itertools.islice(fitting, CHAT_REQUESTS))
    return found


def tokens_a_second(llm, requests: list[Request], seed: int) -> float:
    """Submit all `requests` at once, with prompts that no earlier run has cached, and count the new tokens."""
    from vllm import SamplingParams

    rng, vocabulary = random.Random(seed), range(MODEL["vocab_size"])
    prompts = [{"prompt_token_ids": rng.choices(vocabulary, k=each.prompt_tokens)} for each in requests]
    params = [
        SamplingParams(n=each.samples, max_tokens=each.new_tokens, ignore_eos=True, detokenize=False)
        for each in requests
    ]
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    return sum(len(output.token_ids) for result in results for output in result.outputs) / seconds


def run(args: argparse.Namespace) -> None:
    graphs = {"mode": args.mode, "cudagraph_mode": "FULL_AND_PIECEWISE" if args.mode else "FULL_DECODE_ONLY"}
    llm = start(args.folder / "model", args.action, enable_prefix_caching=True, compilation_config=graphs)
    # The first run of each is a warm-up.
    rates = {
        name: [tokens_a_second(llm, requests, seed) for seed in range(1 + REPEATS)][1:]
        for name, requests in workloads(args.trace).items()
    }
    (args.folder / f"{args.action}.json").write_text(json.dumps(rates))


def compare(args: argparse.Namespace) -> None:
    options = ["--mode", str(args.mode), *(["--trace", args.trace] if args.trace else [])]
    for backend in BACKENDS:
        subprocess.run([sys.executable, __file__, args.folder, backend, *options], check=True)
    theirs, ours = (json.loads((args.folder / f"{backend}.json").read_text()) for backend in BACKENDS)
    print("| new tokens a second: median (range) |", " | ".join(BACKENDS), "| ratio |")
    for name in ours:
        runs = theirs[name], ours[name]
        cells = (f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})" for rates in runs)
        print(f"| {name} |", " | ".join(cells), f"| {statistics.median(runs[1]) / statistics.median(runs[0]):.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["manifest", "compare", *BACKENDS])
    parser.add_argument("--trace", type=Path, help="the Azure LLM inference trace of conversations, for chat traffic")
    parser.add_argument("--mode", type=int, choices=[0, 3], default=3, help="vLLM's compilation mode")
    args = parser.parse_args()
    model = write_config(args.folder / "model", MODEL)
    if args.action == "manifest":
        from nojit_aot.cli import main as nojit

        nojit(["init", str(model), "--engine", "vllm", "--out", str(args.folder / "model.toml")])
    else:
        (compare if args.action == "compare" else run)(args)


if __name__ == "__main__":
    main()
