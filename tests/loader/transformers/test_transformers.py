import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers

import nojit
from nojit.transformers import attach
from support.model_bundles import cpu_bundle, cuda_bundle

pytestmark = pytest.mark.xdist_group("transformers")

# Weights this large make attention sharp, so that a wrong key, cap or sink shows in the logits.
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "vocab_size": 97, "initializer_range": 0.2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 9, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 9, "layer_types": ["sliding_attention"] * 2, "num_local_experts": 4},
}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def stock_model(family, **keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES.get(family, {}) | keys)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def attached(stock, bundle):
    attach(model := copy.deepcopy(stock), bundle)
    return model


def prompts(*lengths, device="cpu"):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 97, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_same_generation(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(stock.logits), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def bundle_of(tmp_path_factory):
    @functools.cache
    def build(family):
        stock_model(family).config.save_pretrained(folder := tmp_path_factory.mktemp(family))
        return cpu_bundle(folder, folder, tokens=24, pages_per_seq=6, num_pages=[6, 12] if family == "llama" else [12])

    return build


@pytest.fixture
def llama(bundle_of):
    stock = stock_model("llama")
    return attached(stock, bundle_of("llama")), stock


@pytest.mark.parametrize("family", FAMILIES)
def test_uneven_prompts_generate_as_in_the_stock_model(bundle_of, family):
    """The prefill takes three chunks, and the decodes outgrow the first cache."""
    stock, inputs = stock_model(family), prompts(37, 1, 14)
    ours = attached(stock, bundle_of(family)).generate(**inputs, max_new_tokens=20, **GREEDY)
    assert_same_generation(ours, stock.generate(**inputs, max_new_tokens=20, **GREEDY))
    assert len(ours.past_key_values.layers[0].pages) == 12


@torch.no_grad()
@pytest.mark.parametrize("use_cache", [False, None])
def test_a_forward_pass_with_padding_on_the_right(llama, use_cache):
    inputs = {name: tensor.flip(1) for name, tensor in prompts(5, 20, 0).items()}
    ours, stock = (model(**inputs, use_cache=use_cache) for model in llama)
    live = inputs["attention_mask"].bool()
    torch.testing.assert_close(ours.logits[live], stock.logits[live], atol=1e-4, rtol=0)
    assert (ours.past_key_values is None) == (stock.past_key_values is None)


@torch.no_grad()
def test_under_autocast_attention_has_the_lower_precision(tmp_path):
    """The rotary embedding leaves queries and keys in float32, beside values in bfloat16."""
    stock, inputs = stock_model("llama"), prompts(9, 9)
    stock.config.save_pretrained(tmp_path)
    ours = attached(stock, cpu_bundle(tmp_path, tmp_path, tokens=24, pages_per_seq=1, num_pages=[4], dtype="bfloat16"))
    exact = stock(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        our_error, stock_error = ((model(**inputs).logits - exact).norm() for model in (ours, stock))
    assert our_error < 1.5 * stock_error


def test_a_conversation_continues_from_its_cache(llama):
    def second_turn(model):
        first = model.generate(**(inputs := prompts(6, 11)), max_new_tokens=3, **GREEDY)
        reply = prompts(9, 2)
        ids = torch.hstack([first.sequences, reply["input_ids"]])
        mask = torch.hstack([inputs["attention_mask"], torch.ones(2, 3).long(), reply["attention_mask"]])
        return model.generate(
            ids, attention_mask=mask, past_key_values=first.past_key_values, max_new_tokens=3, **GREEDY
        )

    assert_same_generation(*map(second_turn, llama))


def test_rejected_guesses_are_cropped_from_the_cache(llama):
    ours, stock = llama
    ids = torch.tensor([[*range(1, 41), 1]])
    guessed = ours.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=4, **GREEDY)
    assert_same_generation(guessed, stock.generate(ids, max_new_tokens=12, **GREEDY))


@torch.no_grad()
def test_the_stock_attention_can_be_set_again_but_cannot_read_pages(llama):
    ours, stock = llama
    ids = prompts(5)["input_ids"]
    paged = ours(ids).past_key_values
    with pytest.raises(nojit.ArgumentError, match="other attention has filled"):
        ours(ids, past_key_values=stock(ids).past_key_values)
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(ids).logits, stock(ids).logits)
    with pytest.raises(nojit.ArgumentError, match="holds nojit's pages"):
        ours(ids, past_key_values=paged)


@torch.no_grad()
def test_the_cache_is_found_by_position_and_under_each_name_that_transformers_takes(llama):
    ours, stock = llama
    ids = prompts(7)["input_ids"]
    expected = stock.model(ids).last_hidden_state[:, 4:]
    names = {"past_key_values"} | {"cache"} & set(inspect.signature(stock.model.forward).parameters)
    calls = [lambda cache, name=name: ours.model(ids[:, 4:], **{name: cache}) for name in names]
    for call in [*calls, lambda cache: ours.model(ids[:, 4:], None, None, cache)]:
        found = call(ours(ids[:, :4]).past_key_values).last_hidden_state
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def interrupt(model, module, ids, cache, error):
    def fail(*_):
        raise error

    with module.register_forward_pre_hook(fail), pytest.raises(error):
        model(ids, past_key_values=cache)


@torch.no_grad()
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("cached", [0, 3])
def test_a_cache_that_an_exception_left_half_written_is_refused_until_it_is_cropped(llama, error, cached):
    ours, stock = llama
    ids, cache = prompts(12)["input_ids"], transformers.DynamicCache()
    if cached:
        ours(ids[:, :cached], past_key_values=cache)
    interrupt(ours, ours.model.layers[1], ids[:, cached:11], cache, error)
    with pytest.raises(nojit.ArgumentError, match=f"expected 11 cached tokens in every layer, found {cached}"):
        ours(ids[:, 11:], past_key_values=cache)
    cache.crop(cached) if cached else cache.reset()
    found = ours(ids[:, cached:], past_key_values=cache).logits
    torch.testing.assert_close(found, stock(ids).logits[:, cached:], atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_exception_before_the_first_layer_leaves_the_cache_to_nojit_alone(llama):
    ours, stock = llama
    ids = prompts(4)["input_ids"]
    cache = ours(ids[:, :3]).past_key_values
    interrupt(ours, ours.model.layers[0], ids[:, 3:], cache, MemoryError)
    stock.set_attn_implementation("sdpa")  # builds no mask for a decode, so no shape gives the mistake away
    with pytest.raises(nojit.ArgumentError, match="holds nojit's pages"):
        stock(ids[:, 3:], past_key_values=cache)
    found = ours(ids[:, 3:], past_key_values=cache).logits
    torch.testing.assert_close(found, stock(ids).logits[:, 3:], atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_model_can_be_copied_and_pickled(llama, bundle_of):
    ours, stock = llama
    ids = prompts(5)["input_ids"]
    expected = ours(ids).logits
    assert torch.equal(copy.deepcopy(ours)(ids).logits, expected)
    loaded = pickle.loads(pickle.dumps(ours))
    with pytest.raises(nojit.ArgumentError, match="call `attach` again"):
        loaded(ids)
    attach(loaded, bundle_of("llama"))
    assert torch.equal(loaded(ids).logits, expected)
    ours.set_attn_implementation("eager")
    assert torch.equal(pickle.loads(pickle.dumps(ours))(ids).logits, stock(ids).logits)


def forgetting_the_mask(model):
    cache = model(**prompts(3, 5)).past_key_values
    model(torch.ones(2, 1).long(), past_key_values=cache)


def with_gradients(model):
    with torch.enable_grad():
        model(**prompts(3))


MISUSES = {
    "beam search": lambda model: model.generate(**prompts(3), max_new_tokens=2, num_beams=2),
    "static": lambda model: model.generate(**prompts(3), max_new_tokens=2, cache_implementation="static"),
    "packed": lambda model: model(torch.ones(1, 4).long(), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False),
    "attention_mask: expected .batch": lambda model: model(torch.ones(1, 2).long(), torch.zeros(1, 1, 2, 2)),
    "the cache was filled with": forgetting_the_mask,
    "for inference": with_gradients,
    "ops.attention.on.cpu.num_pages": lambda model: model(**prompts(80, 80, 80)),
}


@torch.no_grad()
@pytest.mark.parametrize("message", MISUSES)
def test_what_would_go_wrong_is_refused(llama, message):
    with pytest.raises(nojit.Error, match=f"(?i){message}"):
        MISUSES[message](llama[0])


@torch.no_grad()
def test_torch_compile_is_refused_by_name(llama):
    with pytest.raises(Exception, match=r"leave out torch\.compile"):  # torch wraps the error in one of its own
        torch.compile(llama[0], backend="eager")(**prompts(3))


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"dtype": "bfloat16"}, "dtype = float32, and the layer has bfloat16"),
        ("granite", {"attention_multiplier": 0.5}, "softmax_scale = 0.25, and the layer has 0.5"),
        # This family gives its window to the mask alone.
        ("qwen2_moe", {"use_sliding_window": True, "num_experts": 4}, "sliding_window = None, and the layer has 4096"),
    ],
)
def test_an_op_that_was_built_for_another_model_is_refused(bundle_of, family, keys, message):
    with pytest.raises(nojit.IncompatibleBundleError, match=message):
        attached(stock_model(family, **keys), bundle_of("llama"))(**prompts(3))


@pytest.mark.network
def test_smollm2_gives_the_stock_model_s_greedy_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    questions = ["Hi!", "What is the capital of France?", "In one sentence, why does a kernel compile before it runs?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    stock = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    attach(model, bundle := cpu_bundle(name, tmp_path, tokens=64, pages_per_seq=4, num_pages=[16]))
    assert torch.equal(model.generate(**inputs, max_new_tokens=12, do_sample=False), stock)
    assert "Paris" in tokenizer.decode(stock[1])
    assert bundle["model/attention"].stats()["hits"] >= 12 * model.config.num_hidden_layers


@pytest.fixture(scope="module")
def gpu_llama(tmp_path_factory):
    shape = {"hidden_size": 512, "head_dim": 128, "num_attention_heads": 8, "max_position_embeddings": 4096}

    @functools.cache
    def build(dtype):
        stock = stock_model("llama", **shape, initializer_range=0.04, dtype=dtype).cuda()
        stock.config.save_pretrained(folder := tmp_path_factory.mktemp(dtype))
        return stock, cuda_bundle(folder, folder, dtype)

    return build


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_calls_on_the_gpu_are_counted_and_named_in_a_profile(gpu_llama):
    stock, bundle = gpu_llama("bfloat16")
    before = bundle["model/attention"].stats()["hits"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attached(stock, bundle).generate(**prompts(5, 2, device="cuda"), max_new_tokens=3, do_sample=False)
    calls = 3 * stock.config.num_hidden_layers
    assert [event.name for event in profile.events()].count("model/attention") == calls
    assert bundle["model/attention"].stats()["hits"] == before + calls


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_a_llama_on_the_gpu_matches_the_stock_logits(gpu_llama, monkeypatch, dtype, limit):
    """Against the stock model in float32: a prefill in two chunks, then decodes for which the cache must grow."""
    monkeypatch.setattr("nojit.transformers.cache._SPARE_PAGES", 0)
    rounded, bundle = gpu_llama(dtype)
    models = attached(rounded, bundle), copy.deepcopy(rounded).float()
    for lengths, decodes in [((2000, 1, 333), 3), ((15, 2, 16), 20)]:
        ids, mask = prompts(*lengths, device="cuda").values()
        caches = [transformers.DynamicCache() for _ in models]
        for _ in range(1 + decodes):
            outputs = (model(ids, mask, past_key_values=cache) for model, cache in zip(models, caches, strict=True))
            ours, stock = (output.logits.float() for output in outputs)
            live = mask[:, -ids.shape[1] :].bool()
            assert (ours - stock)[live].norm() <= limit * stock[live].norm()
            ids, mask = stock[:, -1:].argmax(-1), torch.nn.functional.pad(mask, (0, 1), value=1)
