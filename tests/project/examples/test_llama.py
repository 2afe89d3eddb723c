"""The whole model of examples/smollm2 against transformers: a tiny one with random weights, and the real one."""

import json
import re
import tomllib

import numpy as np
import pytest

import nojit
from nojit.format.index import Index
from support.pages import ROOT, commands, run_nojit
from support.xla_ops import compiles, in_fresh_process

pytestmark = pytest.mark.xdist_group("llama")

EXAMPLE, PAGE = ROOT / "examples/smollm2", "docs/jax-steps.md"
TINY = {"layers": 2, "hidden": 36, "intermediate": 64, "vocab": 96, "num_pages": 7}
PROMPT_LENGTHS = [1, 40, 5, 17, 3, 33]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLE)


def greedy(model, prompts, count, stop):
    """Return the stock model's answers, from one left-padded batch."""
    import torch

    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": stop, "pad_token_id": stop}
    rows = model.generate(ids, attention_mask=mask.long(), **options)[:, width:].tolist()
    return [row[: row.index(stop) + 1] if stop in row else row for row in rows]


def tiny_prompts():
    return [np.random.default_rng(length).integers(TINY["vocab"], size=length).tolist() for length in PROMPT_LENGTHS]


def serve_the_tiny_model(bundle, weights):
    from llama_server import Engine, Request

    loaded = nojit.load(bundle)
    with compiles() as events:
        engine = Engine(loaded["smollm2/prefill"], loaded["smollm2/decode"], np.load(weights))
        answers = engine.run([Request(prompt, 12) for prompt in tiny_prompts()])
        sampled = [Request(prompt, 12, 3.0, seed) for seed in (1, 2) for prompt in tiny_prompts()[:3]]
        together, (alone,) = engine.run(sampled), engine.run([Request(sampled[1].prompt, 12, 3.0, 1)])
    assert not events
    assert alone == together[1] != together[4] != answers[1]
    assert sorted(engine.free_pages) == list(range(TINY["num_pages"]))
    print(json.dumps(answers))


def test_a_tiny_model_on_four_devices(tmp_path):
    """It has the 2x2 slice's added heads, prompts of several chunks, and too few pages for all of them at once."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    text = (EXAMPLE / "smollm2.toml").read_text().replace('on."tpu:v6e:2x2"', "on.cpu")
    for key, value in TINY.items():
        text = re.sub(rf"(?m)^{key} = .*", f"{key} = {value}", text)
    text = re.sub(r"seqs = \[.*?\]", "seqs = [3]", re.sub(r"tokens = \[.*?\]", "tokens = [24]", text))
    (tmp_path / "smollm2.toml").write_text(text.replace("pages_per_seq = [8]", "pages_per_seq = [4]"))
    run_nojit(tmp_path, {}, ["build", "smollm2.toml", "--target", "cpu"])
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 64, "vocab_size": 96, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "rope_theta": 1e5, "rms_norm_eps": 1e-5}
    model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.2)).eval()
    np.savez(tmp_path / "weights.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    arguments = tmp_path / "artifacts", tmp_path / "weights.npz"
    answers = json.loads(in_fresh_process(serve_the_tiny_model, *arguments, JAX_NUM_CPU_DEVICES="4"))
    assert answers == greedy(model, tiny_prompts(), 12, stop=2)
    assert len({token for answer in answers for token in answer}) > 12


@pytest.mark.network
def test_the_real_model_gives_the_stock_models_tokens(tmp_path):
    import llama_server
    import torch
    from transformers import AutoModelForCausalLM

    try:
        checkpoint, tokenizer = llama_server.read_model()
        stock = AutoModelForCausalLM.from_pretrained(llama_server.MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    build, *plans = commands(PAGE, "nojit")
    run_nojit(tmp_path, *build)
    targets = Index(tmp_path / "artifacts")
    assert {name: {op.signature.shards for op in entry.ops.values()} for name, entry in targets.items()} == {
        "cpu": {1},
        "tpu:v6e": {1},
        "tpu:v6e:2x2": {4},
    }
    bundle, requests = nojit.load(tmp_path / "artifacts", target="cpu"), llama_server.read_requests(tokenizer)
    with compiles() as events:
        answers = llama_server.Engine(bundle["smollm2/prefill"], bundle["smollm2/decode"], checkpoint).run(requests)
    assert not events
    assert answers == greedy(stock, [request.prompt for request in requests], 32, llama_server.END_OF_TURN)
    (tmp_path / "stats.json").write_text(json.dumps(bundle.stats()))
    planned = tomllib.loads("".join(run_nojit(tmp_path, *plan) for plan in plans))["ops"]
    built = tomllib.loads((EXAMPLE / "smollm2.toml").read_text())["ops"]
    assert planned == {name: {"buckets": table["buckets"]} for name, table in built.items()}
