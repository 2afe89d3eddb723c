"""The CUDA loader on real cubins and plans, over a driver that only records."""

import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nojit
from nojit.cuda import compatibility, driver, guards
from nojit.cuda.launcher import Launchers
from nojit.cuda.packing import STREAM
from nojit.format.plan import Argument, Launch, Plan
from nojit.tensors import to_torch
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.jit import TorchGpu, bind_jit
from nojit_kernels.attention.testing.batches import ragged_batch
from support.bundles import OP_NAME, build_bundle, write_spec
from support.fake_gpu import FakeDriver, on_gpu

pytestmark = pytest.mark.xdist_group("cuda-loader")

KEYS = {"dtype": "bfloat16", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16, "softmax_scale": 0.1}
BUCKETS = {"tokens": [64, 128], "seqs": [4, 8], "pages_per_seq": [16]}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return write_spec(tmp_path_factory.mktemp("spec"), "cuda:sm90", "ragged_paged_attention", BUCKETS, **KEYS)


@pytest.fixture(scope="module")
def folder(spec, tmp_path_factory):
    return build_bundle(tmp_path_factory.mktemp("bundle"), spec)


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver(capabilities=[(9, 0), (9, 0), (8, 9)]).install(monkeypatch)


@pytest.fixture
def op(gpu, folder):
    return nojit.load(folder)[OP_NAME]


@pytest.fixture
def batch(spec):
    def make(q_lens=(1, 5), kv_lens=(20, 40), device=0, **sizes):
        arrays = ragged_batch(spec.params, q_lens, kv_lens, np.random.default_rng(0), sizes)
        return {name: on_gpu(to_torch(array, "cpu"), device) for name, array in arrays.items()}

    return make


def test_the_driver_gets_what_the_host_function_passes_on_real_tensors(gpu, op, spec, batch):
    """The same function, run as the JIT runs it, says what each parameter must be."""
    fused = on_gpu(torch.zeros(6, 12, 128, dtype=torch.bfloat16))
    views = map(on_gpu, fused.split([8, 2, 2], dim=1))
    arguments = batch() | dict(zip(("queries", "keys", "values"), views, strict=True))
    arguments |= {"out": on_gpu(torch.zeros(6, 8, 128, dtype=torch.bfloat16)), "k_scale": 0.25}
    gpu.stream = 0x1234
    out, cache = op(**arguments)
    assert out is arguments["out"]
    assert cache is arguments["kv_cache"]

    expected = []

    def record(kernel, grid, args, kwargs):
        expected.append(
            (grid, [arg for arg, param in zip(args, kernel.params, strict=False) if not param.is_constexpr])
        )

    with triton_private.intercept_launches(record):
        bind_jit(spec, TorchGpu(CUDA_ARCHS["sm90"], op.bucket(tokens=6), 132, torch.device("cpu")), arguments)()
    given = {value.data_ptr() for value in arguments.values() if isinstance(value, torch.Tensor)}
    for launch, (grid, args) in zip(gpu.launches, expected, strict=True):
        flat = [leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else [arg])]
        flat = [leaf for leaf in flat if isinstance(leaf, torch.Tensor | int | float)]
        codes = "".join({int: "i", float: "f"}.get(type(leaf), "P") for leaf in flat)
        *found, global_scratch, profile_scratch = struct.unpack(codes + "PP", launch.parameters)
        assert (global_scratch, profile_scratch) == (0, 0)
        assert (launch.grid, launch.stream, launch.starts_early) == ((*grid, 1, 1), 0x1234, True)
        for ours, theirs in zip(found, flat, strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs
            elif theirs.data_ptr() in given:
                assert ours == theirs.data_ptr()
            else:
                assert ours not in given
                assert ours % 64 == 0


def test_each_call_passes_its_own_addresses_scales_and_stream(gpu, op, batch):
    for scale in (0.5, 0.75):
        arguments, gpu.stream = batch(), int(scale * 4096)
        op(**arguments, v_scale=scale)
        assert struct.pack("P", arguments["queries"].data_ptr()) in gpu.launches[-1].parameters
        assert struct.pack("f", scale) in gpu.launches[-1].parameters
        assert gpu.launches[-1].stream == gpu.stream


def test_parameters_of_mixed_widths_are_aligned_and_an_empty_grid_is_skipped(gpu, op):
    kernel = op._entry.plans[0].launches[0].kernel
    arguments = Argument("u1", 1), Argument("ptr", "rows", "x"), Argument("fp32", "scale"), Argument("i64", -2)
    launches = Launch(kernel, ("rows",), (*arguments, Argument("u1"))), Launch(kernel, (2, 3), (Argument("i32", 9),))
    launchers = Launchers(Plan(launches), ("x", "scale", STREAM), driver.device(0), op._cubins)
    for launcher in [launchers.make({"rows": rows}) for rows in (5, 0)]:
        launcher(0x1000, 0.5, 7)
    first, second = ((5, 1, 1), struct.pack("?Pfq?", 1, 0x1005, 0.5, -2, 0)), ((2, 3, 1), struct.pack("i", 9))
    assert [(launch.grid, launch.parameters) for launch in gpu.launches] == [first, second, second]


def test_buckets(op):
    assert op.bucket(tokens=65, seqs=4, pages_per_seq=1) == {"tokens": 128, "seqs": 4, "pages_per_seq": 16}
    assert op.params["softmax_scale"] == 0.1
    op.require(tokens=128, seqs=8)
    with pytest.raises(nojit.NoBucketError, match=r"add 9 or more to ops\.op\.buckets\.seqs in model\.toml"):
        op.require(seqs=9)
    with pytest.raises(nojit.ArgumentError, match="did you mean 'tokens'"):
        op.bucket(token=1)


def test_a_call_past_the_largest_bucket(gpu, op, batch):
    with pytest.raises(nojit.NoBucketError, match="tokens = 129 is past the largest bucket, 128"):
        op(**batch(tokens=129))
    assert not gpu.launches


def rows_apart(tensor, elements):
    return torch.empty_strided(tensor.shape, (elements, *tensor.stride()[1:]), dtype=tensor.dtype, device="meta")


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("queries", lambda t: t.half(), "queries: expected the dtype bfloat16, found float16"),
        ("kv_lens", lambda t: t.long(), "kv_lens: expected the dtype int32, found int64"),
        (
            "keys",
            lambda t: t[:5],
            "keys: expected bfloat16 [tokens, 2, 128] = [6, 2, 128], found the shape [5, 2, 128]",
        ),
        ("queries", lambda t: t.flatten(1), "found the shape [6, 1024]"),
        ("query_start_loc", lambda t: t[:2], "expected int32 [(seqs + 1)] = [3]"),
        ("block_tables", lambda t: t.flatten()[:5], "or the same flattened, found the shape [5]"),
        ("block_tables", lambda t: t.T.contiguous().T, "expected the stride 1 for dimension 1, found 2"),
        ("kv_cache", lambda t: t[::2], "kv_cache: expected the stride 8192 for dimension 0, found 16384"),
        ("values", lambda t: rows_apart(t, 260), "to be a multiple of 16 bytes, found 520"),
        ("queries", lambda t: rows_apart(t, 2**31), "is 2147483648, which does not fit the kernel's i32 parameter"),
        ("queries", shifted, "queries: expected an address aligned to 16 bytes"),
        ("out", lambda t: t[:1].expand(t.shape), "out is written, so its elements must not overlap"),
        ("out", lambda t: t[1:], "out: expected bfloat16 [tokens, 8, 128] = [6, 8, 128]"),
    ],
)
def test_a_wrong_array_is_refused_also_straight_after_a_good_call(gpu, op, batch, name, spoil, message):
    arguments = batch()
    arguments["out"] = on_gpu(arguments["queries"].clone())
    op(**arguments)
    gpu.launches.clear()
    with pytest.raises(nojit.ArgumentError, match=f"^{OP_NAME}: .*{re.escape(message)}"):
        op(**arguments | {name: on_gpu(spoil(arguments[name].as_subclass(torch.Tensor)))})
    assert not gpu.launches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lens": torch.ones(2, dtype=torch.int32)}, "kv_lens: expected a tensor on cuda:0, found one on cpu"),
        ({"kv_lens": np.ones(2, np.int32)}, "kv_lens: expected a torch tensor on the GPU, found a ndarray"),
        ({"kv_lens": [1, 1]}, "found a list"),
        ({"kv_lens": None}, "kv_lens is missing"),
        ({"attention_sink": torch.ones(8)}, "build with `attention_sink = true`"),
        ({"kscale": 1.0}, "did you mean 'k_scale'"),
        ({"k_scale": 0.0}, "k_scale: expected 1.17"),
        ({"k_scale": float("nan")}, "found nan"),
        ({"k_scale": 1e300}, "found 1e+300"),
        ({"k_scale": torch.ones(())}, "k_scale: expected a Python float, found Tensor"),
    ],
)
def test_other_wrong_arguments(op, batch, change, message):
    op(**batch(), k_scale=1.0)
    with pytest.raises(nojit.ArgumentError, match=re.escape(message)):
        op(**batch() | {"k_scale": 1.0} | change)


def test_index_arrays_may_be_views_of_a_servers_buffers(gpu, op, batch):
    arguments = batch()
    wide = torch.zeros(2, 101, dtype=torch.int32)
    op(**arguments | {"kv_lens": on_gpu(shifted(arguments["kv_lens"])), "block_tables": on_gpu(wide[:, 1:4])})
    assert struct.pack("i", 101) in gpu.launches[0].parameters


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("distribution", 2, 3, "distribution[2] is 3; expected 0 to 2"),
        ("query_start_loc", 2, 7, "query_start_loc[2] is 7; expected 1 to 6"),
        ("query_start_loc", 2, 0, "query_start_loc[2] is 0; expected 1 to 6"),
        ("kv_lens", 1, 49, "kv_lens[1] is 49; expected 5 to 48"),
        ("kv_lens", 1, 4, "kv_lens[1] is 4; expected 5 to 48"),
        ("block_tables", (1, 2), 6, "block_tables[1, 2] is 6; expected 0 to 5"),
    ],
)
def test_the_checked_mode_names_a_wrong_value(gpu, folder, batch, name, position, value, message):
    op, arguments = nojit.load(folder, check=True)[OP_NAME], batch()
    op(**arguments)  # with junk past the first sequence's length
    arguments[name][position] = value
    with pytest.raises(nojit.ArgumentError, match=re.escape(message)):
        op(**arguments)


def test_a_kernel_is_loaded_and_opted_in_once_for_each_device(gpu, op, batch):
    for device in (0, 1, 0, 1):
        out, _ = op(**batch(device=device))
        assert out.device.index == device
        assert (gpu.launches[-1].context, gpu.launches[-1].stream) == (device + 1, device)
    assert sorted(context for context, _ in gpu.modules) == [1, 1, 2, 2]
    assert gpu.opt_ins == [(gpu.launches[-1].name, 8, gpu.launches[-1].shared_bytes)] * 2
    assert gpu.contexts == []


def test_tensors_on_another_kind_of_gpu_or_another_device_than_asked(gpu, op, folder, batch):
    with pytest.raises(nojit.IncompatibleBundleError, match=r"built for sm_90a, but GPU 2 has compute capability 8\.9"):
        op(**batch(device=2))
    with pytest.raises(nojit.ArgumentError, match="expected a tensor on cuda:1, found one on cuda:0"):
        nojit.load(folder, device="cuda:1")[OP_NAME](**batch())
    with pytest.raises(nojit.IncompatibleBundleError, match="cuDeviceGet failed"):
        nojit.load(folder, device=7)


def test_threads_have_their_own_argument_buffers(gpu, op, batch):
    def serve(scale):
        arguments = batch()
        for _ in range(50):
            op(**arguments, v_scale=scale)
        return arguments, struct.pack("P", arguments["queries"].data_ptr()), struct.pack("f", scale)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            served = list(pool.map(serve, [1.1, 2.2, 3.3, 4.4]))
    finally:
        sys.setswitchinterval(0.005)
    for _, address, scale in served:
        assert sum(address in launch.parameters and scale in launch.parameters for launch in gpu.launches) == 50


def test_call_guards_are_forgotten_past_their_limit(gpu, op, batch, monkeypatch):
    monkeypatch.setattr(guards, "MAX_GUARDED_CALLS", 2)
    for tokens in (6, 7, 8, 6):
        assert len(op(**batch(tokens=tokens))[0]) == tokens
    assert len(op._call_slowly.__self__._guarded.known) == 2


def test_a_loaded_bundle_outlives_its_folder(gpu, folder, batch, tmp_path):
    bundle = nojit.load(shutil.copytree(folder, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    bundle.preload()
    loaded = len(gpu.modules)
    bundle[OP_NAME](**batch())
    assert gpu.launches
    assert len(gpu.modules) == loaded


def test_a_damaged_cubin_never_reaches_the_driver(gpu, folder, tmp_path):
    blob = next((shutil.copytree(folder, tmp_path / "copy") / "blobs").iterdir())
    blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    with pytest.raises(nojit.CorruptBundleError, match=blob.name):
        nojit.load(tmp_path / "copy")
    assert not gpu.modules


def test_a_refused_launch_is_an_error(gpu, op, batch):
    gpu.launch_status = 701
    with pytest.raises(nojit.DeviceError, match="cuLaunchKernelEx failed with CUDA error 701"):
        op(**batch())


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"capabilities": [(8, 9)]}, "built for sm_90a, but GPU 0 has compute capability 8.9"),
        ({"capabilities": [(10, 0)]}, "built for sm_90a, but GPU 0 has compute capability 10.0"),
        ({"version": 11080}, "but the driver supports 11.8"),
        ({"shared_bytes": 101376}, "bytes of shared memory, but GPU 0 gives 101376"),
    ],
)
def test_a_machine_that_cannot_run_the_cubins_is_refused_at_load(monkeypatch, folder, machine, message):
    gpu = FakeDriver(**machine).install(monkeypatch)
    with pytest.raises(nojit.IncompatibleBundleError, match=re.escape(message)):
        nojit.load(folder)
    assert not gpu.modules


@pytest.mark.parametrize(
    ("arch", "capability", "runs"),
    [("sm_80", (8, 6), True), ("sm_89", (8, 6), False), ("sm_80", (9, 0), False), ("sm_100a", (10, 3), False)],
)
def test_which_gpus_run_an_architectures_cubins(monkeypatch, arch, capability, runs):
    FakeDriver([capability]).install(monkeypatch)
    assert (compatibility.refusal({"arch": arch, "cuda": "12.8"}, [], driver.device(0)) is None) == runs


def test_unknown_ops_and_targets(gpu, folder):
    with pytest.raises(nojit.UnknownOpError, match=f"did you mean '{OP_NAME}'"):
        nojit.load(folder)["model/po"]
    with pytest.raises(nojit.IncompatibleBundleError, match="built for cuda:sm90, not for cpu"):
        nojit.load(folder, target="cpu")


def test_importing_touches_no_driver_compiler_or_framework():
    script = (
        "import sys, nojit, nojit.cuda.runtime\n"
        "print(sorted({'triton', 'jax', 'torch', 'numpy', 'nojit_aot'} & set(sys.modules)))\n"
        "print(nojit.cuda.driver.library.cache_info().misses)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n0\n"
