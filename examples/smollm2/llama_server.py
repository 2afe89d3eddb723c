"""Answer prompts with a Llama model from a bundle, with continuous batching. After `load`, nothing compiles.

python examples/smollm2/llama_server.py artifacts [--prompts FILE] [--temperature T] [--stats stats.json]
"""

import argparse
import json
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import nojit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN = 2


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int = 32
    temperature: float = 0.0
    seed: int = 0
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # How many of its tokens the cache holds.
    cached: int = 0


class Engine:
    """Runs requests through the two steps. One joins the batch as soon as there is a place and pages for it."""

    def __init__(self, prefill, decode, checkpoint, stop_token=END_OF_TURN):
        self.prefill, self.decode, self.stop_token = prefill, decode, stop_token
        params = decode.params
        self.weights = decode.place("weights", arrange_weights(checkpoint, params))
        cache = next(array for array in decode.signature.inputs if array.name == "kv_cache")
        shape = [params.get(size, size) for size in cache.shape]
        self.kv_cache = decode.place("kv_cache", np.zeros(shape, cache.dtype))
        self.page_size, self.free_pages = params["page_size"], list(range(params["num_pages"]))
        self.max_pages = min(params["num_pages"], *(op.buckets["pages_per_seq"][-1] for op in (prefill, decode)))
        self.waiting, self.running = deque(), []

    def submit(self, request):
        if not request.prompt or request.max_new_tokens < 1 or self.pages_for(request) > self.max_pages:
            raise ValueError(
                f"expected a prompt and an answer of at most {self.max_pages * self.page_size} tokens together, "
                f"found {len(request.prompt)} and {request.max_new_tokens}"
            )
        self.waiting.append(request)

    def run(self, requests):
        """Answer all of `requests`, and return the answers."""
        for request in requests:
            self.submit(request)
        while self.waiting or self.running:
            self.step()
        return [request.answer for request in requests]

    def step(self):
        """Admit what fits, prefill a chunk of the new prompts, and decode one token of every answer."""
        while self.waiting and len(self.running) < self.decode.buckets["seqs"][-1]:
            if (count := self.pages_for(self.waiting[0])) > len(self.free_pages):
                break
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free_pages.pop() for _ in range(count)]
        if new := [request for request in self.running if not request.answer]:
            self.prefill_chunk(new[: self.prefill.buckets["seqs"][-1]])
        if started := [request for request in self.running if request.answer]:
            self.call(self.decode, started, [request.answer[-1:] for request in started])

    def prefill_chunk(self, requests):
        budget, chunks = self.prefill.buckets["tokens"][-1], []
        for request in requests:
            if chunk := request.prompt[request.cached :][:budget]:
                chunks.append(chunk)
                budget -= len(chunk)
        requests = requests[: len(chunks)]
        positions = [each.cached + np.arange(len(chunk)) for each, chunk in zip(requests, chunks, strict=True)]
        starts = np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        self.call(self.prefill, requests, chunks, np.concatenate(positions, dtype=np.int32), starts)

    def call(self, op, requests, chunks, *indices):
        """Run `op` on the next tokens of `requests`, their `chunks`. The loader pads the batch to its bucket."""
        table = np.full((len(requests), max(len(request.pages) for request in requests)), -1, np.int32)
        for row, request, chunk in zip(table, requests, chunks, strict=True):
            row[: len(request.pages)] = request.pages
            request.cached += len(chunk)
        batch = {
            "kv_lens": np.array([request.cached for request in requests], np.int32),
            "block_tables": table,
            "temperatures": np.array([request.temperature for request in requests], np.float32),
            "seeds": np.array([request.seed for request in requests], np.uint32),
        }
        token_ids = np.concatenate(chunks, dtype=np.int32)
        next_ids, self.kv_cache = op(self.weights, self.kv_cache, token_ids, *indices, batch)
        for request, token in zip(requests, np.asarray(next_ids).tolist(), strict=True):
            if request.cached >= len(request.prompt):
                request.answer.append(token)
                if token == self.stop_token or len(request.answer) == request.max_new_tokens:
                    self.running.remove(request)
                    self.free_pages += request.pages

    def pages_for(self, request):
        return -(-(len(request.prompt) + request.max_new_tokens) // self.page_size)


def arrange_weights(checkpoint, params):
    """Stack the layers of a transformers `checkpoint`. Heads that the manifest adds, to fill its devices, are zero."""

    def stack(name):
        layers = (checkpoint[f"model.layers.{number}.{name}.weight"] for number in range(params["layers"]))
        return np.stack([layer.T for layer in layers], dtype=params["dtype"])

    def split_heads(weight, axis, heads):
        weight = weight.reshape(*weight.shape[:axis], -1, params["head_dim"], *weight.shape[axis + 1 :])
        return np.pad(weight, [(0, heads - size if at == axis else 0) for at, size in enumerate(weight.shape)])

    layers = {name: stack(f"mlp.{name}_proj") for name in ("gate", "up", "down")}
    for name, heads in ("q", "q_heads"), ("k", "kv_heads"), ("v", "kv_heads"):
        layers[name] = split_heads(stack(f"self_attn.{name}_proj"), 2, params[heads])
    layers["out"] = split_heads(stack("self_attn.o_proj"), 1, params["q_heads"])
    layers |= {"attention_norm": stack("input_layernorm"), "mlp_norm": stack("post_attention_layernorm")}
    embedding, norm = (checkpoint[f"model.{name}.weight"].astype(params["dtype"]) for name in ("embed_tokens", "norm"))
    return {"embedding": embedding, "layers": layers, "norm": norm}


def read_model(model=MODEL):
    """Return the weights and the tokenizer of `model`, a folder or a name on the Hugging Face Hub."""
    import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    files = ["model.safetensors", "tokenizer.json"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    return load_file(folder / files[0]), Tokenizer.from_file(str(folder / files[1]))


def read_requests(tokenizer, path=None, **options):
    """Return a request for each line of the file `path`."""
    lines = Path(path or Path(__file__).with_name("prompts.txt")).read_text("utf-8-sig").splitlines()
    prompts = [tokenizer.encode(CHAT.format(line)).ids for line in lines if line.strip()]
    return [Request(prompt, seed=seed, **options) for seed, prompt in enumerate(prompts)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--prompts", help="a file with one prompt on each line")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--stats", type=Path, help="save the calls' sizes here, for `nojit plan`")
    options = parser.parse_args()
    bundle = nojit.load(options.bundle)
    bundle.preload()
    checkpoint, tokenizer = read_model(options.model)
    engine = Engine(bundle["smollm2/prefill"], bundle["smollm2/decode"], checkpoint)
    for answer in engine.run(read_requests(tokenizer, options.prompts, temperature=options.temperature)):
        print(repr(tokenizer.decode(answer)))
    if options.stats:
        options.stats.write_text(json.dumps(bundle.stats()))


if __name__ == "__main__":
    main()
