"""Loaded ops as `torch.library` custom ops."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nojit
from nojit import torch_library
from nojit.tensors import to_numpy, to_torch
from nojit_aot import Array, Scalar, Signature
from support.fake_gpu import on_gpu

pytestmark = pytest.mark.xdist_group("frameworks")

NAMES = ["attention", "mask", "nsa"]


def tensors(arguments, device):
    return {name: to_torch(value, device) for name, value in arguments.items()}


def all_results(op, given, returned):
    """As the direct call orders them."""
    fresh = iter(returned if isinstance(returned, tuple) else [returned])
    return [to_numpy(given[result.name] if result.name in given else next(fresh)) for result in op.signature.results]


@pytest.mark.parametrize("name", NAMES)
def test_a_custom_op_passes_opcheck_and_gives_the_reference(ops, device, name):
    op, arguments = ops.load(name), ops.example(name)
    given = tensors(arguments, device)
    ops.assert_right(name, arguments, all_results(op, given, op.as_torch_op()(**given)))
    assert op.as_torch_op() is op.as_torch_op()
    # opcheck takes two NaNs to differ.
    finite = [value.nan_to_num() if isinstance(value, torch.Tensor) else value for value in given.values()]
    torch.library.opcheck(op.as_torch_op(), tuple(finite))


@pytest.mark.parametrize(("name", "axis"), [("attention", "tokens"), ("mask", "width"), ("nsa", "tokens")])
def test_one_full_graph_serves_every_size(ops, device, name, axis):
    op = ops.load(name)
    custom, counter = op.as_torch_op(), CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(lambda given: custom(**given), fullgraph=True, dynamic=True, backend=counter)
    for size in (13, 29, 11):
        arguments = ops.example(name, **{axis: size})
        if name == "nsa":
            arguments |= {"block_counts": 3, "max_seqlen": size - 2}
        given = tensors(arguments, device)
        ops.assert_right(name, arguments, all_results(op, given, compiled(given)))
    assert counter.frame_count == 1


def test_a_mistake_gets_the_ops_own_error(ops, device):
    custom = ops.load("nsa").as_torch_op()
    with pytest.raises(nojit.NoBucketError, match="tokens = 65"):
        custom(**tensors(ops.example("nsa", tokens=65), device))
    with pytest.raises(nojit.ArgumentError, match="block_indices: expected the dtype int32"):
        custom(torch.zeros(1, 4, 2, 4, device=device), 2)


def test_a_custom_op_launches_what_the_direct_call_launches(cuda, fake_driver):
    op = cuda.load("mask")
    given = [value if value is None else on_gpu(value) for value in tensors(cuda.example("mask"), "cpu").values()]
    op(*given)
    direct, fake_driver.launches = fake_driver.launches, []
    assert op.as_torch_op()(*given) is None
    for ours, theirs in zip(fake_driver.launches, direct, strict=True):
        assert ours._replace(parameters=b"") == theirs._replace(parameters=b"")
    assert given[0].data_ptr().to_bytes(8, "little") in fake_driver.launches[-1].parameters


def test_two_loads_of_one_op_are_two_custom_ops(ops_for):
    ops = ops_for("cpu")
    first, second = ops.load("nsa"), ops.load("nsa")
    assert first.as_torch_op().name() != second.as_torch_op().name()
    second.as_torch_op()(**tensors(ops.example("nsa"), "cpu"))
    assert (first.stats()["hits"], second.stats()["hits"]) == (0, 1)


@pytest.mark.parametrize("name", ["7b/größe", "a::b.c(", "__class__", "模型/注意"])
def test_any_names_make_a_schema(ops_for, name):
    op, array = ops_for("cpu").load("nsa"), Array(name, "float32", ("rows",))
    arrays = array, Array("lambda", "int32", (), disabled_by="flag"), Array("x", "int32", ())
    op.name, op.signature = name, Signature(arrays, (array,), (Scalar("scale", "float32"),))
    schema = str(getattr(torch.ops.nojit, torch_library.register(op)).default._schema).partition("(")[2]
    assert schema == "Tensor(a0!) Argument0, Tensor? Argument1=None, Tensor? x=None, float? scale=None) -> ()"


@pytest.mark.gpu
def test_compiled_cuda_graphs_update_the_cache_in_place(cuda):
    op = cuda.load("attention")
    custom, static = op.as_torch_op(), tensors(cuda.example("attention"), "cuda")
    torch._dynamo.mark_static_address(static["kv_cache"])
    compiled = torch.compile(lambda given: custom(**given), fullgraph=True, mode="reduce-overhead")
    for seed in range(6):
        arguments = cuda.example("attention", seed)
        given = tensors(arguments, "cuda")
        given["kv_cache"] = static["kv_cache"].copy_(given["kv_cache"])
        cuda.assert_right("attention", arguments, all_results(op, given, compiled(given)))
    assert op.stats()["hits"] < 6  # the rest were replays


@pytest.mark.gpu
def test_a_custom_op_is_captured_in_a_cuda_graph(cuda):
    op, arguments = cuda.load("attention"), cuda.example("attention", 1)
    custom, static = op.as_torch_op(), tensors(cuda.example("attention"), "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        returned = custom(**static)
    for name, value in tensors(arguments, "cuda").items():
        if value is not None:
            static[name].copy_(value)
    graph.replay()
    cuda.assert_right("attention", arguments, all_results(op, static, returned))


def test_threads_on_streams_of_their_own_register_and_call_at_once(ops, device):
    op = ops.load("attention")

    def serve(seed):
        arguments = ops.example("attention", seed)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            given = tensors(arguments, device)
            returned = [op.as_torch_op()(**given) for _ in range(3)][-1]
            ops.assert_right("attention", arguments, all_results(op, given, returned))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
