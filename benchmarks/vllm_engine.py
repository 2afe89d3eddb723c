"""What the vLLM benchmarks share: a small model, its manifest, and an engine in this process with random weights."""

import json
import os
from pathlib import Path

PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
# Four narrow layers with Llama 3 8B's heads.
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


def family(model_type: str, architecture: str, **keys) -> dict:
    """Return the keys that turn `LLAMA` into a model of another family."""
    return {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"], **keys}


def write_config(folder: Path, config: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_manifest(model: Path, out: Path, *options: str) -> None:
    from nojit_aot.cli import main as nojit

    out.unlink(missing_ok=True)
    nojit(["init", str(model), "--engine", "vllm", "--out", str(out), *options], standalone_mode=False)


def start(model: Path, backend: str, **options):
    """Return a `vllm.LLM` for the configuration in the folder `model`, with the same weights under any `backend`."""
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    # With a cache of fixed size, this is only the part of the GPU that must be free at the start.
    options["gpu_memory_utilization"] = 0.03
    llm = LLM(str(model), attention_backend=backend, load_format="dummy", skip_tokenizer_init=True, **options)
    llm.collective_rpc(randomize)
    return llm


def generate(llm, prompts: list[list[int]], options: list[dict]) -> list:
    """Serve all `prompts` together, each with its own sampling `options`."""
    from vllm import SamplingParams

    params = [SamplingParams(ignore_eos=True, detokenize=False, **each) for each in options]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def models(worker) -> list:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def randomize(worker) -> None:
    """Replace vLLM's dummy weights, which are so small that attention would hardly change a logit."""
    import torch

    for model in models(worker):
        generator = torch.Generator(worker.device).manual_seed(0)
        for name, weight in model.named_parameters():
            if "q_norm" in name:  # Gemma 3n has no other scale for its scores
                weight.data.fill_(weight.numel() ** -0.5)
            elif "norm" in name:
                weight.data.fill_(1)
            elif "sinks" in name:
                weight.data.normal_(3, 1, generator=generator)
            elif weight.dim() > 1:
                weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
