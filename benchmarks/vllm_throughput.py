"""Time vLLM's tokens a second under CUSTOM and FLASH_ATTN, for a model of Llama 3 8B's size with random weights.

nojit build shapes/llama3-8b-vllm.toml --target cuda:sm90 --out FOLDER/bundle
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

from vllm_engine import LLAMA, generate, start, write_config

MODEL = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
MODEL |= {"max_position_embeddings": 16384}
OPTIONS = {"enable_prefix_caching": True, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
BACKENDS = ("FLASH_ATTN", "CUSTOM")
CHAT_REQUESTS = 300


class Request(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    samples: int = 1


WARM_UP = [Request(8192, 16, samples=8), *(Request(count, count) for count in range(1, 40))]


def workloads(trace: Path | None) -> dict[str, list[Request]]:
    """Return the requests of each workload. `trace` has the columns ContextTokens and GeneratedTokens."""
    found = {"shared prompts": [Request(8192, 512, samples=8)] * 16}
    if trace:
        with trace.open() as file:
            chat = (Request(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(file))
            longest = MODEL["max_position_embeddings"]
            fitting = (each for each in chat if min(each) > 0 and each.prompt_tokens + each.new_tokens <= longest)
            found["chat"] = list(itertools.islice(fitting, CHAT_REQUESTS))
    return found


def tokens_a_second(llm, requests: list[Request], seed: int) -> float:
    """Submit all `requests` at once, with an empty prefix cache, and count the new tokens."""
    rng, vocabulary = random.Random(seed), range(MODEL["vocab_size"])
    prompts = [rng.choices(vocabulary, k=each.prompt_tokens) for each in requests]
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = generate(llm, prompts, [{"n": each.samples, "max_tokens": each.new_tokens} for each in requests])
    seconds = time.perf_counter() - began
    return sum(len(output.token_ids) for result in results for output in result.outputs) / seconds


def run(args: argparse.Namespace) -> None:
    graphs = {"mode": args.mode, "cudagraph_mode": "FULL_AND_PIECEWISE" if args.mode else "FULL_DECODE_ONLY"}
    options = OPTIONS | {"compilation_config": graphs, "kv_cache_memory_bytes": args.cache_gib << 30}
    llm, rates = start(write_config(args.folder / "model", MODEL), args.action, **options), {}
    tokens_a_second(llm, WARM_UP, 0)
    for seed, (name, requests) in itertools.product(range(args.repeats), workloads(args.trace).items()):
        rates.setdefault(name, []).append(tokens_a_second(llm, requests, seed))
        print(f"{args.action}, {name}: {rates[name][-1]:.0f} new tokens a second", flush=True)
    (args.folder / f"{args.action}.json").write_text(json.dumps(rates))


def compare(args: argparse.Namespace) -> None:
    given = {"--mode": args.mode, "--repeats": args.repeats, "--cache-gib": args.cache_gib, "--trace": args.trace}
    options = [f"{name}={value}" for name, value in given.items() if value is not None]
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
    parser.add_argument("action", choices=["compare", *BACKENDS])
    parser.add_argument("--trace", type=Path, help="the Azure LLM inference trace of conversations, for chat traffic")
    parser.add_argument("--mode", type=int, choices=[0, 3], default=3, help="vLLM's compilation mode")
    parser.add_argument("--repeats", type=int, default=3, help="0 only fills vLLM's compile caches")
    parser.add_argument("--cache-gib", type=int, default=48, help="the KV cache; the shared prompts need 25")
    args = parser.parse_args()
    (compare if args.action == "compare" else run)(args)


if __name__ == "__main__":
    main()
