"""Run vLLM's own tests of causal and sliding-window attention on our back end, from vLLM's source distribution.

python benchmarks/vllm_own_tests.py FOLDER manifests && nojit build FOLDER/shapes --out FOLDER/bundle    # with no GPU
NOJIT_BUNDLE=FOLDER/bundle python benchmarks/vllm_own_tests.py FOLDER run --source vllm-0.36.0 [pytest's options]

This file is also the pytest plug-in that points those tests at CUSTOM. Their inputs, reference and tolerances stay.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest

from vllm_engine import LLAMA, PRIVATE, family, write_config, write_manifest

TESTS = "test_causal_backend_correctness", "test_sliding_window_backend_correctness"
# The tests read only the shape of attention from the models that they name. These stand in, so no Hub is needed.
MODELS = {
    "Qwen/Qwen3-0.6B": family("qwen3", "Qwen3", num_attention_heads=16),
    "microsoft/Phi-tiny-MoE-instruct": family("mistral", "Mistral", num_attention_heads=16, num_key_value_heads=4)
    | {"sliding_window": 2047},
}


@pytest.fixture
def default_vllm_config(request, monkeypatch):
    """Replace the one fixture that the tests need of vLLM's conftest, and give them what a worker would."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from nojit.vllm import register

    register()
    tests, custom, served = request.module, AttentionBackendEnum.CUSTOM, []
    ours = custom.get_class()
    check, run = tests._test_backend_correctness, tests.run_attention_backend

    def check_ours(batch, model, backends, *args, **options):
        if custom in backends:  # each test also has a part for FlexAttention alone
            check(batch, model, backends, *args, **options)

    def run_in_a_layer(backend, spec, names, config, *args, **options):
        """Our builder gives an op to each layer of the model, and the tests have no model."""
        heads, window = config.model_config.get_num_attention_heads(config.parallel_config), options["sliding_window"]
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            layer = Attention(
                heads, spec.head_size, spec.head_size**-0.5, spec.num_kv_heads, cache_config=config.cache_config,
                per_layer_sliding_window=window, prefix=names[0], attn_backend=ours,
            )  # fmt: skip
        its_impl = type("ItsImpl", (type(layer.impl),), {"__new__": lambda cls, **_: layer.impl})
        monkeypatch.setattr(tests, "try_get_attention_backend", lambda _: (ours.get_builder_cls(), its_impl))
        with set_forward_context(None, config):
            served.append(run(backend, spec, names, config, *args, **options))
        return served[-1]

    monkeypatch.setattr(tests, "BACKENDS_TO_TEST", [custom])
    monkeypatch.setattr(tests, "SLIDING_WINDOW_BACKENDS_TO_TEST", [custom])
    monkeypatch.setattr(tests, "_test_backend_correctness", check_ours)
    monkeypatch.setattr(tests, "run_attention_backend", run_in_a_layer)
    with set_current_vllm_config(config := VllmConfig()):
        yield config
    assert served, "the test left our back end out"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["manifests", "run"])
    parser.add_argument("--source", type=Path, default=Path(), help="vLLM's source distribution, unpacked")
    args, options = parser.parse_known_args()
    causal, sliding = (write_config(args.folder / name, LLAMA | keys) for name, keys in MODELS.items())
    if args.action == "manifests":
        write_manifest(causal, args.folder / "shapes/causal.toml")
        write_manifest(causal, args.folder / "shapes/causal-fp8.toml", "--kv-dtype", "float8_e4m3fn")
        write_manifest(sliding, args.folder / "shapes/sliding.toml")
        return
    source = args.source.absolute()
    # Last, so that the installed vLLM is imported, and not the distribution's.
    sys.path.append(str(source))
    os.environ.update(PRIVATE, NOJIT_BUNDLE=str(Path(os.environ["NOJIT_BUNDLE"]).absolute()))
    os.chdir(args.folder)
    tests = [f"{source}/tests/v1/attention/test_attention_backends.py::{name}" for name in TESTS]
    isolated = ["--noconftest", "--import-mode=importlib", "-c", os.devnull, f"--rootdir={source}"]
    sys.exit(pytest.main([*isolated, "-p", "no:cacheprovider", "-p", Path(__file__).stem, *tests, *options]))


if __name__ == "__main__":
    main()
