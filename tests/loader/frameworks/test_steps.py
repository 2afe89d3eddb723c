"""`schedule` and a step's layers, through torch, `torch.compile`, CUDA graphs and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nojit
from nojit.tensors import to_numpy, to_torch
from support.fake_gpu import on_gpu
from support.xla_ops import compiles

pytestmark = pytest.mark.xdist_group("frameworks")

INDICES = ["kv_lens", "block_tables", "query_start_loc", "distribution"]
LAYER = ["queries", "keys", "values", "kv_cache"]
SCHEDULE_KERNELS = ["sort_sequences", "compare_neighbours", "build_tree", "schedule_spans", "describe_tokens"]


def split(arguments, convert):
    return ([convert(arguments[name].copy()) for name in names] for names in (INDICES, LAYER))


def on(device):
    return lambda array: to_torch(array, device)


def faked(array):
    return on_gpu(to_torch(array, "cpu"))


def test_a_step_serves_many_layers_and_keeps_its_own_copy_of_the_batch(ops, device):
    op, arguments = ops.load("attention"), ops.example("attention")
    indices, _ = split(arguments, on(device))
    step = op.schedule(*indices, tokens=20)
    for tensor in indices:
        tensor.fill_(-7)
    for scale in (1.0, 0.5, 2.0):
        _, layer = split(arguments, on(device))
        results = step(*layer, k_scale=scale)
        assert results[1] is layer[3]
        ops.assert_right("attention", arguments | {"k_scale": scale}, map(to_numpy, results))
    assert op.stats()["sizes"]["tokens"] == [[20, 3]]


def test_a_refilled_step_takes_any_batch_that_fits_its_bucket(ops, device):
    op, step = ops.load("attention"), None
    for seed, sizes in enumerate([{"tokens": 9, "seqs": 2}, {"tokens": 32, "seqs": 4, "pages_per_seq": 8}, {}]):
        arguments = ops.example("attention", seed, **sizes)
        indices, layer = split(arguments, on(device))
        refilled = op.schedule(*indices, tokens=len(layer[0]), out=step)
        assert step in (None, refilled)
        step = refilled
        ops.assert_right("attention", arguments, map(to_numpy, step(*layer)))
    with pytest.raises(nojit.ArgumentError, match="tokens = 33 does not fit `out`: its bucket holds 32"):
        op.schedule(*indices, tokens=33, out=step)
    ops.assert_right("attention", arguments, map(to_numpy, step(*[*split(arguments, on(device))][1])))


def test_mistakes_are_named(ops, device):
    op, arguments = ops.load("attention"), ops.example("attention")
    indices, layer = split(arguments, on(device))
    step = op.schedule(*indices, tokens=19)
    with pytest.raises(nojit.ArgumentError, match=r"ops/attention: .*19.*20"):
        step(*layer)
    with pytest.raises(nojit.ArgumentError, match="no argument 'lengths'"):
        step(*layer, lengths=indices[0])
    with pytest.raises(nojit.ArgumentError, match="tokens: expected a Python int, found NoneType"):
        op.schedule(*indices)
    with pytest.raises(nojit.ArgumentError, match="kv_lens: expected an array, found a list"):
        op.schedule([1, 2, 3], *indices[1:], tokens=20)
    with pytest.raises(nojit.ArgumentError, match="out: expected a step that this op scheduled"):
        ops.load("attention").schedule(*indices, tokens=20, out=step)
    with pytest.raises(nojit.NoBucketError, match="tokens = 33"):
        op.schedule(*indices, tokens=33)
    assert op.stats()["misses"] == 1
    with pytest.raises(nojit.IncompatibleBundleError, match="ops/nsa was built with no `schedule`"):
        ops.load("nsa").schedule()


def test_a_layer_cannot_be_given_other_lengths(ops, device):
    indices, layer = split(ops.example("attention"), on(device))
    with pytest.raises(nojit.ArgumentError, match="kv_lens"):
        ops.load("attention").schedule(*indices, tokens=20)(*layer, kv_lens=indices[0])


def test_check_names_a_page_outside_the_layers_cache(ops, device):
    arguments = ops.example("attention")
    arguments["block_tables"][0, 0] = 24
    indices, layer = split(arguments, on(device))
    with pytest.raises(nojit.ArgumentError, match=r"block_tables.*a page of the cache"):
        ops.load("attention", check=True).schedule(*indices, tokens=20)(*layer)


@pytest.mark.parametrize("schedules_inside", [True, False])
def test_one_full_graph_serves_every_size(ops, device, schedules_inside):
    op, counter = ops.load("attention"), CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def two_layers(step, indices, layer):
        step = op.schedule(*indices, tokens=len(layer[0])) if step is None else step
        step(*layer, k_scale=2.0)
        return step(*layer)

    for tokens in (13, 29, 11):
        arguments = ops.example("attention", tokens=tokens)
        indices, layer = split(arguments, on(device))
        results = two_layers(None if schedules_inside else op.schedule(*indices, tokens=tokens), indices, layer)
        ops.assert_right("attention", arguments, map(to_numpy, results))
    assert counter.frame_count == 1


def test_jax_takes_a_step_as_a_pytree_or_schedules_within_jit(ops, device):
    op, arguments = ops.load("attention"), ops.example("attention")
    with jax.default_device(jax.devices(device)[0]):
        for run in (
            lambda indices, layer: op.schedule(*indices, tokens=20)(*layer),
            jax.jit(lambda indices, layer: op.schedule(*indices, tokens=20)(*layer)),
            lambda indices, layer: jax.jit(lambda step, layer: step(*layer))(op.schedule(*indices, tokens=20), layer),
        ):
            ops.assert_right("attention", arguments, map(np.asarray, run(*split(arguments, jnp.array))))


def test_on_xla_a_step_holds_padded_arrays_and_compiles_nothing(ops_for):
    ops = ops_for("cpu")
    op, (indices, layer) = ops.load("attention"), split(ops.example("attention"), np.array)
    with compiles() as compiled:
        step = op.schedule(*indices, tokens=20)
        step(*layer)
    assert not compiled
    assert [(isinstance(it, jax.Array), it.shape) for it in step.arrays[:2]] == [(True, (4,)), (True, (4, 8))]


def test_on_cuda_a_layer_launches_no_scheduler_and_a_refill_keeps_the_addresses(cuda, fake_driver):
    op, (indices, layer) = cuda.load("attention"), split(cuda.example("attention"), faked)
    step = op.schedule(*indices, tokens=20)
    addresses = [array.data_ptr() for array in step.arrays]
    step(*layer)
    assert [launch.name for launch in fake_driver.launches] == [*SCHEDULE_KERNELS, "write", "attend", "finish"]
    op.schedule(*next(split(cuda.example("attention", seqs=4), faked)), tokens=31, out=step)
    assert [array.data_ptr() for array in step.arrays] == addresses


def test_on_cuda_layers_are_counted_and_named_in_a_profile(cuda, fake_driver):
    op, (indices, layer) = cuda.load("attention"), split(cuda.example("attention"), faked)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step = op.schedule(*indices, tokens=20)
        for _ in range(3):
            step(*layer)
    names = [event.name for event in profile.events() if op.name in event.name]
    assert names == [f"{op.name}.schedule", *[op.name] * 3]
    assert op.stats()["sizes"]["tokens"] == [[20, 3]]


def test_a_step_is_not_refilled_past_the_rows_of_a_captured_layer(cuda, fake_driver, monkeypatch):
    op, (indices, layer) = cuda.load("attention"), split(cuda.example("attention"), faked)
    step = op.schedule(*indices, tokens=20)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step(*layer)
    op.schedule(*indices, tokens=19, out=step)
    with pytest.raises(nojit.ArgumentError, match="a CUDA graph has captured its layers with 20"):
        op.schedule(*indices, tokens=21, out=step)


def test_torch_compile_traces_the_cuda_stages(cuda, fake_driver):
    op, graphs = cuda.load("attention"), []

    @torch.compile(
        fullgraph=True, dynamic=True, backend=lambda graph, inputs: graphs.append(graph) or (lambda *_: [0] * 3)
    )
    def layer(indices, arrays):
        return op.schedule(*indices, tokens=len(arrays[0]))(*arrays)

    for tokens in (13, 29):
        layer(*split(cuda.example("attention", tokens=tokens), on("cpu")))
    (graph,) = graphs
    assert sum("nojit" in str(node.target) for node in graph.graph.nodes) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("captures_schedule", [True, False])
def test_a_graph_of_layers_is_replayed_on_other_batches(cuda, captures_schedule):
    op, graph = cuda.load("attention"), torch.cuda.CUDAGraph()
    indices, layer = split(cuda.example("attention"), on("cuda"))
    step = op.schedule(*indices, tokens=20)
    with torch.cuda.graph(graph):
        step = op.schedule(*indices, tokens=20) if captures_schedule else step
        results = [step(*layer) for _ in range(3)]
    for seed in range(1, 8):
        arguments = cuda.example("attention", seed)
        for static, name in zip([*indices, *layer], INDICES + LAYER, strict=True):
            static.copy_(to_torch(arguments[name], "cuda"))
        if not captures_schedule:
            live_tokens = int(arguments["query_start_loc"][arguments["distribution"][2]])
            op.schedule(*(tensor.clone() for tensor in indices), tokens=live_tokens, out=step)
        graph.replay()
        for of_layer in results:
            cuda.assert_right("attention", arguments, map(to_numpy, of_layer))
