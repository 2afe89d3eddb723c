"""What only a real GPU can show: graphs, streams, threads and memory."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nojit
from nojit.format.index import Index
from nojit.tensors import to_numpy, to_torch
from nojit_aot.bundles import inspect as report
from nojit_aot.verify import parity
from nojit_kernels.attention.testing.batches import example as random_batch
from nojit_kernels.attention.testing.batches import ragged_batch
from support.bundles import OP_NAME, build_bundle, gpu_target, write_spec

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("on-gpu")]

KEYS = {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.1}
SIZES = {"tokens": 96, "seqs": 16, "pages_per_seq": 256}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return write_spec(tmp_path_factory.mktemp("spec"), gpu_target(), "ragged_paged_attention", SIZES, **KEYS)


@pytest.fixture(scope="module")
def folder(spec, tmp_path_factory):
    return build_bundle(tmp_path_factory.mktemp("bundle"), spec)


@pytest.fixture
def op(folder):
    return nojit.load(folder)[OP_NAME]


def on_device(arguments):
    return {name: to_torch(array, "cuda") for name, array in arguments.items()}


def example(spec, seed):
    return random_batch(spec.params, SIZES | {"num_pages": 640}, np.random.default_rng(seed))


def assert_right(spec, arguments, results):
    assert parity.inaccuracies(spec, tuple(map(to_numpy, results)), parity.run_reference(spec, arguments)) == []


def test_a_first_call_is_captured_in_a_process_that_cannot_import_a_compiler(spec, folder, tmp_path):
    arguments = example(spec, 0)
    torch.save(on_device(arguments), tmp_path / "in.pt")
    script = f"""
import sys
sys.modules.update(triton=None, jax=None, nojit_aot=None, nojit_kernels=None)
import nojit, torch
op, arguments, graph = nojit.load(sys.argv[1])[{OP_NAME!r}], torch.load("in.pt"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = op(**arguments)
graph.replay()
torch.save(results, "out.pt")
"""
    subprocess.run([sys.executable, "-c", script, folder], cwd=tmp_path, check=True)
    assert_right(spec, arguments, torch.load(tmp_path / "out.pt"))


def test_a_graph_captured_with_four_sequences_is_replayed_with_three(spec, op):
    arguments = ragged_batch(spec.params, [1] * 4, [5, 900, 17, 33], np.random.default_rng(0))
    tensors, graph = on_device(arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = op(**tensors)
    arguments["distribution"][:] = 3
    tensors["distribution"].fill_(3)
    results[0].fill_(torch.nan)
    graph.replay()
    assert not results[0][3].any()
    assert_right(spec, arguments, results)


def test_a_thousand_replays_with_changing_lengths(spec, op):
    examples = [example(spec, seed) for seed in range(25)]
    batches = [on_device(arguments) for arguments in examples]
    expected = [op(**batch) for batch in batches]
    for arguments, results in zip(examples, expected, strict=True):
        assert_right(spec, arguments, results)
    static, graph = on_device(examples[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = op(**static)
    for position in np.random.default_rng(0).integers(len(batches), size=1000):
        for name, tensor in static.items():
            tensor.copy_(batches[position][name])
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected[position][0])


def test_threads_streams_and_graphs_at_once_give_the_serial_results(spec, op):
    batches = [on_device(example(spec, seed)) for seed in range(6)]
    expected = [op(**batch)[0] for batch in batches]

    def replay(graph, out):
        graph.replay()
        return (out.clone(),)

    calls = [functools.partial(op, **batch) for batch in batches]
    for position in range(3):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out, _ = calls[position]()
        calls[position] = functools.partial(replay, graph, out)
    torch.cuda.synchronize()

    def serve(call):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            outs = [call()[0] for _ in range(100)]
        stream.synchronize()
        return outs

    with ThreadPoolExecutor(len(calls)) as pool:
        for outs, wanted in zip(pool.map(serve, calls), expected, strict=True):
            assert all(torch.equal(out, wanted) for out in outs)


def test_a_thread_whose_first_cuda_call_is_ours(spec, op):
    arguments = example(spec, 1)
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(op, **on_device(arguments)).result()
    assert_right(spec, arguments, results)


def test_views_into_a_servers_buffers(spec, op):
    arguments = example(spec, 2)
    tensors = on_device(arguments)
    names = ("queries", "keys", "values")
    fused = torch.cat([tensors[name] for name in names], dim=1)
    tensors |= dict(zip(names, fused.split([8, 2, 2], dim=1), strict=True))
    tensors["block_tables"] = torch.nn.functional.pad(tensors["block_tables"], (1, 2))[:, 1:-2]
    tensors["kv_lens"] = torch.nn.functional.pad(tensors["kv_lens"], (1, 0))[1:]
    wide = torch.ones_like(fused)
    assert_right(spec, arguments, op(**tensors, out=wide[:, 2:10]))
    assert wide[:, :2].eq(1).all()
    assert wide[:, 10:].eq(1).all()


def test_a_call_allocates_its_output_and_the_scratch_that_inspect_shows(spec, folder, op):
    tensors = on_device(example(spec, 3))
    scratch = report.as_json(Index(folder))["artifacts"][0]["scratch_bytes"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out, cache = op(**tensors)
    after = torch.cuda.memory_stats()
    assert cache is tensors["kv_cache"]
    assert after["requested_bytes.all.peak"] - before <= out.nbytes + scratch
    assert after["requested_bytes.all.current"] - before == out.nbytes
