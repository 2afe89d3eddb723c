"""Recorded kernels, served at Triton's own call sites over a driver that only records."""

import re
import struct

import pytest
import torch
import triton
import triton.language as tl

import nojit
from nojit.cuda import driver
from nojit.cuda.cubin import machine_code_digest
from nojit.triton import capture
from nojit.triton.names import names_in
from nojit_aot import recording
from support import recorded_helpers as helpers
from support import recorded_kernels as kernels
from support.fake_gpu import address_of, on_gpu
from support.recordings import usual_traffic

pytestmark = pytest.mark.xdist_group("recorded")

SCALE = "support.recorded_kernels:scale_kernel"


def integers(launch):
    return [int.from_bytes(parameter, "little", signed=True) for parameter in launch.parameters]


def test_every_recorded_launch_gets_the_jits_machine_code_and_grid(gpu, recorded, strict, monkeypatch):
    images, launch = [], gpu.cuLaunchKernelEx

    def noting(config, function, *others):
        status = launch(config, function, *others)
        images.extend([] if status else [gpu.images[address_of(function) - 1]])
        return status

    monkeypatch.setattr(gpu, "cuLaunchKernelEx", noting)
    usual_traffic(on_gpu)
    assert not recorded.merged.notes
    assert not gpu.jit_launches
    for ours, image, theirs in zip(gpu.launches, images, recorded.jit_launches, strict=True):
        clusters = ours.attributes.get(4, [1])[0]
        assert (ours.name, ours.grid) == (theirs.name, (theirs.grid[0] * clusters, *theirs.grid[1:]))
        assert machine_code_digest(image) == machine_code_digest(theirs.cubin)
    assert len(set(map(machine_code_digest, images))) > len(kernels.CASES)
    stats = strict.stats()
    assert (stats["hits"], stats["slow"], stats["misses"]) == (len(gpu.launches), 0, 0)


def test_the_driver_gets_each_argument_in_the_size_that_the_cubin_takes(gpu, strict):
    gpu.stream = 0x77
    out, _ = kernels.mixed(on_gpu, 256)
    (launch,) = gpu.launches
    _, stride, address, count, flag, wide, half, small, *hidden = launch.parameters
    assert (stride, address, count) == (struct.pack("i", 2), struct.pack("P", out.data_ptr()), struct.pack("i", 17))
    assert (flag, wide, half, small) == (b"\1", struct.pack("q", 5 << 32), struct.pack("e", 0.5), struct.pack("h", -3))
    assert (hidden, launch.stream, launch.threads) == ([bytes(8)] * 2, 0x77, 128)


def test_descriptors_and_scratch(gpu, strict):
    out, _ = kernels.host_descriptors(on_gpu, 100)
    *_, target, rows, columns, row_stride, column_stride, _, _ = gpu.launches[-1].parameters
    assert struct.unpack_from("8Q", target) == (out.data_ptr(), 0, 7, 32, 100, 128, 32, 8)
    assert (rows + columns, row_stride + column_stride) == (struct.pack("2i", 100, 32), struct.pack("2q", 32, 1))
    allocated = []
    x = on_gpu(torch.zeros(20, 32))
    triton.set_allocator(lambda size, alignment, stream: allocated.append(torch.empty(size)) or allocated[-1])
    kernels.device_descriptor_kernel[(3,)](x, x, 20)
    assert [(len(each), each.data_ptr()) for each in allocated] == [(3 * 256, integers(gpu.launches[-1])[-2])]


@pytest.mark.parametrize(
    ("case", "grid", "attributes"),
    [
        (kernels.dependent, 2, {6: [1, 0, 0]}),
        (kernels.cooperative, 2, {2: [1, 0, 0]}),
        (kernels.clustered, 4, {4: [2, 1, 1], 5: [1, 0, 0]}),
    ],
)
def test_launch_attributes(gpu, strict, case, grid, attributes):
    case(on_gpu, 512)
    assert [(launch.grid, launch.attributes) for launch in gpu.launches] == [((grid, 1, 1), attributes)]


@pytest.mark.parametrize(
    ("arguments", "parameters", "slow"),
    [
        ({"count": 4096}, 6, 0),
        ({"count": 100}, 6, 0),
        ({"count": 1}, 6, 0),
        ({"count": 256, "stride": 3}, 7, 1),
        ({"count": 256, "offset": 1}, 7, 1),
    ],
    ids=["as recorded", "a count that varied", "a count of 1", "a stride that was 1", "an address that was aligned"],
)
def test_a_hint_is_checked_at_every_launch(gpu, strict, caplog, arguments, parameters, slow):
    for _ in range(3):
        kernels.scale(on_gpu, 256)
        kernels.scale(on_gpu, **arguments)
    assert [len(launch.parameters) for launch in gpu.launches] == [6, parameters] * 3
    assert integers(gpu.launches[-1])[2] == arguments["count"]
    assert len(gpu.modules) == (1 if arguments == {"count": 4096} else 2)
    assert strict.stats()["kernels"][SCALE] == {"hits": 6 - 3 * slow, "slow": 3 * slow, "misses": 0}
    assert len(caplog.records) == slow


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"block": 128}, "BLOCK is 128, which was not built (built: 512)"),
        ({"dtype": torch.float16}, "x is *fp16:16, which was not built (built: *fp32"),
        ({"num_warps": 8}, "option num_warps is 8, which was not built (built: the default)"),
        ({"enable_fp_fusion": not triton.knobs.language.default_fp_fusion}, "option enable_fp_fusion is"),
        ({"debug": True}, "option debug is True"),
    ],
)
def test_a_strict_miss_names_the_kernel_and_the_argument(gpu, strict, arguments, reason):
    kernels.scale(on_gpu, 256)
    for _ in range(2):
        with pytest.raises(nojit.NoBucketError, match=f"{SCALE} is not in the bundle: {re.escape(reason)}"):
            kernels.scale(on_gpu, 256, **arguments)
    assert (len(gpu.launches), gpu.jit_launches, strict.stats()["misses"]) == (1, [], 2)


@pytest.mark.parametrize(("count", "kind"), [(2**31, "i64:16"), (-(2**31) - 1, "i64"), (True, "u1"), (256.0, "fp32")])
def test_an_integer_is_never_narrowed_or_taken_for_another_type(gpu, strict, count, kind):
    x = on_gpu(torch.zeros(256))
    for good in (256, 1, 2**31 - 1):
        kernels.scale_kernel[(1,)](x, x, good, 1, 2.0, None, 512)
    with pytest.raises(nojit.NoBucketError, match=f"count is {kind}, "):
        kernels.scale_kernel[(1,)](x, x, count, 1, 2.0, None, 512)


def test_floats_empty_grids_and_memory_that_is_not_a_gpus(gpu, strict):
    x, host = on_gpu(torch.zeros(256)), torch.zeros(256)
    kernels.scale_kernel[(0,)](x, x, 0, 1, 2.0, None, 512)
    assert not gpu.launches
    kernels.scale_kernel[1, 2, 3](x, x, 256, 1, -1e300, None, 512)
    assert (gpu.launches[-1].grid, gpu.launches[-1].parameters[3]) == ((1, 2, 3), struct.pack("f", float("-inf")))
    with pytest.raises(ValueError, match="CPU tensor"):
        kernels.scale_kernel[(1,)](host, x, 256, 1, 2.0, None, 512)
    gpu.pinned.add(host.data_ptr())
    kernels.scale_kernel[(1,)](host, x, 256, 1, 2.0, None, 512)
    assert integers(gpu.launches[-1])[0] == host.data_ptr()
    with pytest.raises(TypeError, match="BLOCK"):
        kernels.scale_kernel[(1,)](x, x, 256, 1, 2.0, None)
    with pytest.raises(KeyError, match="warps"):
        kernels.scale_kernel[(1,)](x, x, 256, 1, 2.0, None, 512, warps=4)


def test_exact_serves_only_the_jits_own_specialization(gpu, recorded):
    with nojit.load(recorded.bundle).serve_triton(strict=True, exact=True):
        kernels.scale(on_gpu, 4096)
        kernels.scale(on_gpu, 100)  # the JIT has no hint here either
        with pytest.raises(nojit.NoBucketError, match="count is i32=1"):
            kernels.scale(on_gpu, 1)


def _edit_source(function, monkeypatch):
    monkeypatch.setattr(function, "_src", function.src.replace(" + ", " - "))


CHANGES = {
    "the source of scale_kernel has changed": lambda patch: _edit_source(kernels.scale_kernel, patch),
    "the source of shift has changed": lambda patch: _edit_source(helpers.shift, patch),
    "the global OFFSET of scale_kernel is tl.constexpr(3)": lambda patch: patch.setattr(
        kernels, "OFFSET", tl.constexpr(3)
    ),
    "the global SHIFT of shift is tl.constexpr(0.5)": lambda patch: patch.setattr(helpers.SHIFT, "value", 0.5),
    "the global helpers.shift of scale_kernel is defined('square')": lambda patch: patch.setattr(
        helpers, "shift", helpers.square
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("after_a_launch", [False, True])
def test_a_changed_kernel_is_never_served_from_the_old_cubin(gpu, strict, reason, after_a_launch):
    if after_a_launch:
        kernels.scale(on_gpu, 256)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[reason](patch)
        with pytest.raises(nojit.NoBucketError, match=re.escape(reason)):
            kernels.scale(on_gpu, 256)
    kernels.scale(on_gpu, 256)
    assert len(gpu.launches) == 1 + after_a_launch


def test_a_changed_function_among_the_arguments_is_not_served_either(gpu, strict, monkeypatch):
    kernels.mixed(on_gpu, 256)
    monkeypatch.setattr(helpers, "SHIFT", tl.constexpr(9.0))
    with pytest.raises(nojit.NoBucketError, match="FUNCTION is defined"):
        kernels.mixed(on_gpu, 256)


def test_a_miss_is_compiled_logged_once_saved_and_then_built(gpu, workshop, caplog, tmp_path):
    workshop.record(lambda: kernels.scale(on_gpu, 256))

    def traffic():
        for count in (256, 512, 512):
            kernels.scale(on_gpu, count, block=128)
            kernels.scale(on_gpu, count, stride=2)
            kernels.total(on_gpu, count)

    gpu.jit_launches.clear()
    with nojit.load(workshop.build()).serve_triton(misses=tmp_path / "misses") as serving:
        traffic()
    assert [launch.name for launch in gpu.jit_launches] == ["scale_kernel", "sum_kernel"] * 3
    assert [serving.stats()[key] for key in ("hits", "slow", "misses")] == [0, 3, 6]
    assert [re.search("BLOCK is 128|no integer hints|not recorded", message)[0] for message in caplog.messages] == [
        *("BLOCK is 128", "no integer hints", "not recorded")
    ]
    assert recording.merge(workshop.file, [tmp_path / "misses"]).new_variants == 3
    kernels.sum_kernel.fn.cache.clear()
    with nojit.load(workshop.build()).serve_triton(strict=True) as serving:
        traffic()
    assert [serving.stats()[key] for key in ("hits", "slow", "misses")] == [9, 0, 0]


def test_after_a_preload_no_launch_loads_a_cubin(gpu, recorded):
    bundle = nojit.load(recorded.bundle, device=1)
    bundle.preload()
    loaded = list(gpu.modules)
    with bundle.serve_triton(strict=True), driver.device(1).made_current():
        usual_traffic(on_gpu)
        kernels.scale(on_gpu, 256, offset=1)  # on a fallback
    assert gpu.launches
    assert gpu.modules == loaded


def test_a_source_is_parsed_only_if_it_is_not_the_recorded_one(gpu, strict, monkeypatch):
    parsed = []
    monkeypatch.setattr(capture, "names_in", lambda source: parsed.append(source) or names_in(source))
    kernels.scale(on_gpu, 256)
    assert parsed == []
    _edit_source(helpers.shift, monkeypatch)
    with pytest.raises(nojit.NoBucketError):
        kernels.scale(on_gpu, 256)
    assert [source.partition("(")[0] for source in parsed] == ["def shift"]


def test_each_device_gets_its_own_module_and_stream_and_another_gpu_is_refused(gpu, strict):
    for ordinal in (0, 1, 0, 1):
        with driver.device(ordinal).made_current():
            kernels.scale(on_gpu, 256)
    assert [(launch.context, launch.stream) for launch in gpu.launches] == [(1, 0), (2, 1)] * 2
    assert len(gpu.modules) == 2
    with driver.device(2).made_current(), pytest.raises(nojit.IncompatibleBundleError, match="on sm90, found sm89"):
        kernels.scale(on_gpu, 256)


def test_another_triton_or_compiler_variable_stops_the_run(gpu, recorded, monkeypatch):
    bundle = nojit.load(recorded.bundle)
    with bundle.serve_triton(), monkeypatch.context() as patch:
        patch.setenv("TRITON_F32_DEFAULT", "ieee")
        with pytest.raises(nojit.IncompatibleBundleError, match="without TRITON_F32_DEFAULT, found it set to ieee"):
            kernels.scale(on_gpu, 256)
    version = triton.__version__
    monkeypatch.setattr(triton, "__version__", "3.0.0")
    with pytest.raises(nojit.IncompatibleBundleError, match=f"install triton=={version}"):
        bundle.serve_triton()


def test_hooks_run_once_around_each_launch(gpu, strict, monkeypatch):
    kernels.scale(on_gpu, 256)
    calls = []
    monkeypatch.setattr(kernels.scale_kernel, "pre_run_hooks", [lambda *args, **kwargs: calls.append(kwargs["BATCH"])])
    kernels.scale(on_gpu, 512)
    monkeypatch.setattr(kernels.scale_kernel, "pre_run_hooks", [])
    for chain in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
        monkeypatch.setattr(
            chain, "calls", [lambda metadata: calls.append((metadata.get()["name"], len(gpu.launches)))]
        )
    kernels.scale(on_gpu, 256)
    assert calls == [512, ("scale_kernel", 2), ("scale_kernel", 3)]


def test_a_warm_up_gives_a_kernel_that_can_be_read_and_launched(gpu, strict):
    compiled = kernels.scale_kernel.warmup(torch.float32, torch.float32, 256, 1, 2.0, None, 512, grid=(1,))
    compiled._init_handles()
    assert (compiled.name, compiled.metadata.num_warps, len(gpu.modules), gpu.launches) == ("scale_kernel", 4, 1, [])
    assert 0 < compiled.n_regs <= 255
    x = on_gpu(torch.zeros(256))
    compiled[2, 1, 1](x, x, 256, 1, 2.0, None, 512, 0)
    compiled.run(
        3, 1, 1, 0x55, compiled.function, compiled.packed_metadata, None, None, None, x, x, 9, 5, 2.0, None, 512, 0
    )
    assert [(each.grid[0], each.stream, integers(each)[2:-3]) for each in gpu.launches] == [
        (2, 0, [256]),
        (3, 0x55, [9, 5]),
    ]


def test_a_direct_compile_is_a_miss_unless_it_is_inductors(gpu, strict, monkeypatch):
    source = triton.compiler.ASTSource(helpers.square, {"values": "fp32"})
    for module in (triton, triton.compiler):
        with pytest.raises(nojit.NoBucketError, match=r"passes it to triton\.compile"):
            module.compile(src=source)
    monkeypatch.setattr(kernels.device_descriptor_kernel, "__module__", "torch._inductor.runtime.compile_tasks.c123")
    types = {"x": "*fp32", "out": "*fp32", "rows": "i32"}
    assert triton.compile(triton.compiler.ASTSource(kernels.device_descriptor_kernel, types)).asm["ptx"]
    assert [strict.stats()[key] for key in ("inductor", "misses")] == [1, 2]


def test_stopping_gives_the_call_sites_back(gpu, recorded):
    bundle = nojit.load(recorded.bundle)
    with bundle.serve_triton():
        kernels.scale(on_gpu, 256)
        with pytest.raises(nojit.Error, match="already"):
            bundle.serve_triton()
    kernels.scale(on_gpu, 256)
    assert (len(gpu.launches), len(gpu.jit_launches)) == (1, 1)
