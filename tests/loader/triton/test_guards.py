"""A launch must not depend on the launches before it, or on who holds `kernel[grid]`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import nojit
from nojit.cuda.unrolled import Unrolled
from support import recorded_kernels as kernels
from support.fake_gpu import on_gpu

pytestmark = pytest.mark.xdist_group("recorded")

X = on_gpu(torch.zeros(256))


@pytest.mark.parametrize("kernel", [kernels.options_kernel, kernels.wrapped_options_kernel], ids=["plain", "wrapped"])
def test_a_parameter_that_is_named_like_an_option_sets_it_even_if_it_is_never_read(gpu, strict, kernel):
    for options in [{"num_warps": 2}, {"num_warps": 8}, {}] * 3:
        kernel[(1,)](X, **options)
    assert [launch.threads for launch in gpu.launches] == [64, 256, 128] * 3


def test_a_parameter_that_is_named_like_an_option_sets_it_only_by_keyword(gpu, strict):
    kernels.dependent_kernel[(1,)](X, X, 256, launch_pdl=True)
    with pytest.raises(nojit.NoBucketError, match="option launch_pdl is the default"):
        kernels.dependent_kernel[(1,)](X, X, 256, True)


@pytest.mark.parametrize("wrapped", [False, True])
def test_threads_have_their_own_argument_buffers_even_if_they_share_a_launcher(gpu, strict, wrapped):
    kernel, others = (kernels.copy_kernel, ()) if wrapped else (kernels.scale_kernel, (1, 2.0, None, 512))
    kernel[(1,)](X, X, 16, *others)
    launch = kernel[lambda named: (named["count"],)]

    def serve(count):
        for _ in range(200):
            launch(X, X, count, *others)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, [16, 32, 48, 64]))
    finally:
        sys.setswitchinterval(interval)
    found = sorted((each.grid[0], int.from_bytes(each.parameters[2], "little")) for each in gpu.launches[1:])
    assert found == sorted([(count, count) for count in (16, 32, 48, 64)] * 200)


def test_a_launcher_that_is_kept_makes_one_guard_for_each_mix_of_types(gpu, strict, monkeypatch):
    kernels.scale_kernel[(1,)](X, X, 256, 1, 2.0, None, 512)
    plain, tuned = kernels.scale_kernel[(1,)], kernels.copy_kernel[(1,)]

    def traffic():
        plain(X, X, 256, 1, 2.0, X, 512)
        plain(X, X, 256, 1, 2.0, None, 512)
        tuned(X, X, 256)
        tuned(X, X, count=256)

    traffic()
    monkeypatch.setattr(Unrolled, "function", lambda source: pytest.fail("another guard was generated"))
    traffic()
    assert gpu.launches[1:5] == gpu.launches[5:]


def test_an_autotuner_that_is_left_with_one_config_launches_that(gpu, strict, monkeypatch):
    tuner = kernels.copy_kernel.fn
    small, large = tuner.configs
    for configs in ([small, large], [small], [large]):
        monkeypatch.setattr(tuner, "configs", configs)
        for _ in range(3):
            kernels.copy(on_gpu, 2048)
    assert [2048 // launch.grid[0] for launch in gpu.launches] == [256] * 3 + [32] * 3 + [256] * 3


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (kernels.scale_kernel, "debug", True, "option debug is True"),
        (triton.knobs.runtime, "debug", True, "option debug is True"),
        (triton.knobs.compilation, "instrumentation_mode", "consan", "option instrumentation_mode is 'consan'"),
        (triton.knobs.runtime, "add_stages_inspection_hook", lambda *_: ("", ""), "add_stages_inspection_hook"),
    ],
    ids=["the kernel's debug", "Triton's debug", "instrumentation", "another pipeline"],
)
def test_a_setting_that_changes_after_a_launch_is_noticed(gpu, strict, monkeypatch, owner, name, value, reason):
    kernels.scale(on_gpu, 256)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        with pytest.raises(nojit.NoBucketError, match=reason):
            kernels.scale(on_gpu, 256)
    kernels.scale(on_gpu, 256)
    assert len(gpu.launches) == 2


def test_a_compiled_kernel_keeps_its_own_constexprs_and_options(gpu, strict):
    """Triton's takes every argument by position, and ignores the constexprs among them."""
    compiled = kernels.scale_kernel[(1,)](X, X, 256, 1, 2.0, None, 512)
    compiled[1, 1, 1](X, X, 256, 1, 2.0, None, None, None)
    kernels.dependent_kernel[(1,)](X, X, 256, launch_pdl=True)[1, 1, 1](X, X, 256, False)
    assert gpu.launches[::2] == gpu.launches[1::2]
    with pytest.raises(TypeError, match="takes 8 arguments"):
        compiled[1, 1, 1](X, X, 256, 1, 2.0)


def test_a_value_that_its_parameter_cannot_hold_is_refused(gpu, strict):
    out, sizes = on_gpu(torch.zeros(17)), (17, (1, None))
    last = kernels.helpers.shift, kernels.Sign.FLIP, tl.float32
    with pytest.raises(nojit.ArgumentError, match=r"mixed_kernel: .* does not fit"):
        kernels.mixed_kernel[(1,)](kernels.Strided(X, 2), out, sizes, True, 5 << 32, 0.5, 1 << 15, *last)
    huge = TensorDescriptor(X, [1 << 31, 32], [32, 1], [8, 32])
    with pytest.raises(nojit.ArgumentError, match=r"host_descriptor_kernel: .* does not fit"):
        kernels.host_descriptor_kernel[(1,)](huge, huge)
    assert not gpu.launches
