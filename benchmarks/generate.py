"""Time transformers' `generate` with nojit's attention and with its own: the first token, then tokens per second.

python benchmarks/generate.py artifacts    # Llama 3 8B with random weights, on a bundle of shapes/llama3-8b.toml
"""

import time

import click
import torch
import transformers

import nojit
from nojit.transformers import attach

LLAMA3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
STOCK = "sdpa"


class Clock:
    """A streamer that records when the prompts, and then each step's tokens, reach the host."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def load_model(name, dtype, device):
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA3_8B), dtype=dtype).eval()


def uneven_prompts(model, batch, longest):
    """Return `batch` prompts with evenly spaced lengths up to `longest`, padded on the left."""
    lengths = torch.arange(batch, 0, -1) * longest // batch
    mask = (torch.arange(longest).flip(0) < lengths[:, None]).long()
    ids = torch.randint(1, model.config.get_text_config().vocab_size, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def generate(model, implementation, inputs, steps):
    """Return the seconds to the first token, and the seconds per later step."""
    model.set_attn_implementation(implementation)
    clock = Clock()
    model.generate(
        **inputs, max_new_tokens=steps + 1, do_sample=False, eos_token_id=None, pad_token_id=0, streamer=clock
    )
    start, first, *later = clock.times
    return first - start, (later[-1] - first) / len(later)


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--model", "name", help="A model's name or folder, in place of the random Llama.")
@click.option("--op", "ops", multiple=True, help="The ops to choose from.  [default: all]")
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--case", "cases", type=(int, int), multiple=True, metavar="BATCH LONGEST", help="Prompts to time.")
@click.option("--steps", default=16, show_default=True, help="Decodes after the first token.")
@click.option("--rounds", default=2, show_default=True, help="The two alternate; the best time of each counts.")
def main(folder, name, ops, dtype, cases, steps, rounds):
    torch.manual_seed(0)
    bundle = nojit.load(folder)
    model = load_model(name, getattr(torch, dtype), "cuda" if bundle.target.startswith("cuda") else "cpu")
    attach(model, bundle, ops or None)
    print(f"{name or 'Llama 3 8B, random weights'}; {dtype}; {bundle.target}; stock is {STOCK}")
    print("batch  longest   first token, ms: nojit   stock  gain   tokens/s: nojit   stock  gain")
    for batch, longest in cases or [(1, 37), (1, 2048), (4, 8000), (32, 1024)]:
        inputs = uneven_prompts(model, batch, longest)
        runs = [
            [generate(model, implementation, inputs, steps) for implementation in ("nojit", STOCK)]
            for _ in range(rounds)
        ]
        (first, step), (stock_first, stock_step) = torch.tensor(runs).amin(0).tolist()
        print(
            f"{batch:5}  {longest:7}  {first * 1e3:23.0f} {stock_first * 1e3:7.0f} {stock_first / first:5.2f}"
            f"  {batch / step:16.1f} {batch / stock_step:7.1f} {stock_step / step:5.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
