"""Verify's JIT run must specialize each kernel as the build did, and no further."""

import numpy as np
import pytest
import torch
import triton

from nojit.tensors import to_torch
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.jit import TorchGpu, bind_jit, jit_as_built
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.verify import verify
from support.bundles import build_bundle, gpu_target, write_spec

ROW_SUM, BUCKET = "support.cuda_ops:ROW_SUM", {"rows": 64, "width": 1024}
HEADS = {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.1}


def stand_in(spec, bucket):
    return TorchGpu(CUDA_ARCHS[spec.target.chip], bucket, 108, torch.device("cpu"))


@pytest.fixture
def launches(monkeypatch):
    """Each launch's specialization, grid and arguments; or "plain" where it was left to Triton."""
    seen = []

    class Compiled:
        def __init__(self, source, target, options):
            self.source = source

        def __getitem__(self, grid):
            return lambda *args: seen.append((self.source.hash(), grid, args))

    monkeypatch.setattr(triton, "compile", Compiled)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: seen.append("plain"))
    return seen


def built_hashes(spec, bucket):
    return [launch.kernel.source.hash() for launch in trace(spec, bucket).launches]


@pytest.mark.parametrize(("rows", "width"), [(64, 1024), (1, 1), (3, 1000)])
def test_the_jit_gets_the_builds_hints_where_it_would_find_more(tmp_path, launches, rows, width):
    spec, x = write_spec(tmp_path, "cuda:sm80", ROW_SUM, BUCKET), torch.zeros(rows, width)
    (built,), plain = built_hashes(spec, BUCKET), []

    def specialize(kernel, grid, *call):
        plain.append(triton_private.specialize(kernel, *triton_private.name_arguments(kernel, *call), 80))

    with triton_private.intercept_launches(specialize):
        bind_jit(spec, stand_in(spec, BUCKET), {"x": x})()
    assert plain[0].source.hash() != built
    (out,) = jit_as_built(spec, stand_in(spec, BUCKET))(x=x)
    ((found, grid, args),) = launches
    assert (found, grid, args[2:]) == (built, (rows, 1, 1), (rows, width, 0, 1024))
    assert (args[0] is x, args[1] is out) == (True, True)


@pytest.mark.parametrize("target", ["cuda:sm80", "cuda:sm90"])
@pytest.mark.parametrize("size", [1, 16])
def test_attention_gets_them_in_every_launch(tmp_path, launches, target, size):
    bucket = dict.fromkeys(("tokens", "seqs", "pages_per_seq"), 16)
    spec = write_spec(tmp_path, target, "ragged_paged_attention", bucket, **HEADS)
    arguments = spec.op.arguments(spec.params, dict.fromkeys(bucket, size), np.random.default_rng(0))
    jit_as_built(spec, stand_in(spec, bucket))(**{name: to_torch(value) for name, value in arguments.items()})
    assert [launch[0] for launch in launches] == built_hashes(spec, bucket)


@pytest.mark.parametrize("change", ["constant", "option", "alignment", "dtype"])
def test_a_launch_that_the_build_traced_wrongly_is_left_to_triton(tmp_path, launches, change):
    spec = write_spec(tmp_path, "cuda:sm80", ROW_SUM, BUCKET, two_faced=change)
    jit_as_built(spec, stand_in(spec, BUCKET))(x=torch.zeros(4, 100))
    assert launches == ["plain"]


@pytest.mark.gpu
@pytest.mark.parametrize(("change", "status"), [("", "ok"), ("dtype", "FAILED")])
def test_a_row_sum_over_a_named_width_verifies(tmp_path, change, status):
    folder = build_bundle(tmp_path, write_spec(tmp_path, gpu_target(), ROW_SUM, BUCKET, two_faced=change))
    _, finding = verify(folder)
    assert (finding.status, "is not the JIT's" in finding.detail) == (status, bool(change)), finding.detail
