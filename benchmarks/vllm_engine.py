"""Start vLLM in this process, on a model with random weights."""

import json
import os
from pathlib import Path

PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


def write_config(folder: Path, config: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start(model: Path, backend: str, **options):
    """Return a `vllm.LLM` for the configuration in the folder `model`, with the same weights under any `backend`."""
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    llm = LLM(str(model), attention_backend=backend, load_format="dummy", skip_tokenizer_init=True, **options)
    llm.collective_rpc(_randomize)
    return llm


def generate(llm, prompts: list[list[int]], **options) -> list:
    from vllm import SamplingParams

    params = SamplingParams(ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def _randomize(worker) -> None:
    """Replace vLLM's dummy weights, which are so small that attention would hardly change a logit."""
    import torch

    for model in filter(None, (worker.get_model(), worker.get_draft_model())):
        generator = torch.Generator("cuda").manual_seed(0)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.data.fill_(1)
            elif "sinks" in name:
                weight.data.normal_(3, 1, generator=generator)
            elif weight.dim() > 1:
                weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
