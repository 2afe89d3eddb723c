"""The file of a recording, as a person edits it, and what a build makes of it."""

import dataclasses
import functools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper

import nojit
from nojit.cuda.cubin import machine_code_digest
from nojit.format.index import Index, dump_index
from nojit_aot import recording
from nojit_aot.backends.cuda.rebuild import Rebuilt
from nojit_aot.backends.cuda.triton_private import specialize_as
from nojit_aot.build import build
from nojit_aot.bundles.diff import changes
from nojit_aot.bundles.inspect import read_table
from nojit_aot.errors import BuildError, ManifestError
from nojit_aot.manifest import read_manifests, read_recording
from nojit_aot.recording.render import render
from nojit_aot.recording.summary import summary
from nojit_aot.spec.recording import KernelRecord, VariantRecord
from nojit_aot.verify import verify
from support import recorded_kernels as kernels
from support.bundles import OP_NAME, write_spec
from support.fake_gpu import on_gpu

pytestmark = pytest.mark.xdist_group("recorded")


@pytest.fixture
def small(gpu, workshop):
    workshop.record(lambda: [kernels.scale(on_gpu, count) for count in (256, 2048)])
    return workshop


def edit(workshop, old, new):
    text = workshop.file.read_text()
    assert old in text
    workshop.file.write_text(text.replace(old, new, 1))


def variants(bundle, name):
    index = Index(bundle)
    (kernel,) = (each for each in index["cuda:sm90"].recorded.kernels.values() if each.name.endswith(name))
    return read_table(index, kernel).variants


def test_a_recording_reads_back_as_it_was_written_however_it_is_saved(recorded, tmp_path):
    text = recorded.file.read_text()
    assert render(read_recording(recorded.file)) == text
    (other := tmp_path / "other.toml").write_bytes(
        ("\ufeff" + text.replace("\n", " \r\n")).replace("''' ", "'''").encode()
    )
    assert render(read_recording(other)) == text


def test_fallbacks_drop_the_hints_that_varied_then_all_on_integers_then_all(small):
    found = {each.kind: each.specialization.arguments for each in variants(small.build(), "scale_kernel")}
    assert {kind: [arguments[name] for name in ("x", "count", "stride")] for kind, arguments in found.items()} == {
        "recorded": ["*fp32:16", "i32:16", "i32=1"],
        "varied": ["*fp32:16", "i32", "i32=1"],
        "no integer hints": ["*fp32:16", "i32", "i32"],
        "general": ["*fp32", "i32", "i32"],
    }
    assert "BATCH" not in found["recorded"]


@triton.jit
def picky_kernel(out, one, WIDE: tl.constexpr, WIDTH: tl.constexpr):
    tl.static_assert(one == 1)
    if WIDE:
        tl.store(out + tl.arange(0, WIDTH), 1)
    tl.store(out, 2)


def test_a_fallback_that_does_not_compile_is_left_out_and_an_unread_constexpr_matches_anything(gpu, workshop, caplog):
    out = on_gpu(torch.zeros(64))
    workshop.record(lambda: [picky_kernel[(1,)](out, 1, wide, 32) for wide in (False, True)])
    assert [each.kind for each in variants(workshop.build(), "picky_kernel")] == ["recorded"] * 2
    assert not caplog.records
    workshop.build()
    assert workshop.built.compiled == 0
    with nojit.load(workshop.bundle).serve_triton(strict=True):
        picky_kernel[(1,)](out, 1, False, 64)
        with pytest.raises(nojit.NoBucketError, match="WIDTH is 64|WIDE is True"):  # noqa: RUF043
            picky_kernel[(1,)](out, 1, True, 64)


@pytest.mark.parametrize(
    "values",
    ["[128, 512, 256]", "{ first = 128, last = 600, factor = 2 }", "[128, { first = 256, last = 512, step = 256 }]"],
)
def test_lists_ranges_and_comments_are_built_and_survive_further_runs(gpu, small, values):
    edit(small, "BLOCK = 512", f"BLOCK = {values}  # it's a # of rows")
    edit(small, "[[kernels]]", "# Ours.\n[[kernels]]")
    with nojit.load(small.build()).serve_triton(strict=True):
        for block in (128, 256, 512):
            kernels.scale(on_gpu, 1024, block=block)
    assert [launch.grid[0] for launch in gpu.launches] == [8, 4, 2]
    assert small.record(lambda: [kernels.scale(on_gpu, 256, block=block) for block in (128, 64)]).new_variants == 1
    text = small.file.read_text()
    assert values in text
    assert "# Ours.\n# it's a # of rows\n[[kernels]]" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "upgrade nojit"),
        ("BLOCK = 512", 'BLOCK = "512"', "scale_kernel.arguments.BLOCK: expected a type such as"),
        ("BLOCK = 512", "BLOCK = []", "expected a number, a type, a list"),
        ("BLOCK = 512", "BLOCK = { first = 1, last = 9, step = 0 }", "a positive `step`"),
        ("BLOCK = 512", "BLOCK = { first = 1, lats = 9 }", "did you mean 'last'"),
        ("BLOCK = 512", "BLOCK = { first = 1, last = 99999999999999 }", "past the limit of 4096"),
        ("BLOCK = 512", 'BLOCK = { python = "5 +" }', "arguments.BLOCK: expected a Python expression, found '5 +'"),
        ("steady", "stedy", "did you mean 'steady'"),
        ('"sm90"', '"sm75"', "recorded on sm75; expected one of sm80"),
        (f'"{triton.__version__}"', '"3.0.0"', "install triton==3.0.0"),
        (
            "\n\n[[kernels]]",
            '\nvariables = { TRITON_F32_DEFAULT = "ieee" }\n[[kernels]]',
            "with TRITON_F32_DEFAULT=ieee, found it unset",
        ),
    ],
)
def test_a_recording_that_cannot_be_built_is_refused_before_anything_compiles(small, old, new, message):
    edit(small, old, new)
    with pytest.raises(ManifestError, match=re.escape(message)):
        small.build()
    assert not small.bundle.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("BLOCK = 512", "BLOK = 512", "no argument 'BLOK'; did you mean 'BLOCK'"),
        ("BLOCK = 512", "BLOCK = [512, 500]", "power of 2"),
        ("tl.constexpr(3.0)", "tl.constexpr(4.0)", "its machine code is not what the JIT made"),
    ],
)
def test_a_recorded_variant_that_goes_wrong_fails_the_build(small, old, new, message):
    edit(small, old, new)
    with pytest.raises(BuildError, match=f"(?s)scale_kernel.*{re.escape(message)}"):
        small.build()


def test_recordings_build_reproducibly_beside_each_other_and_an_op(gpu, small, tmp_path):
    first = shutil.copytree(small.build(), tmp_path / "first")
    assert build(read_manifests([small.file]), tmp_path / "again").digest == small.built.digest
    small.file = small.file.rename(tmp_path / "a.toml").with_name("b.toml")
    small.record(lambda: [kernels.scale(on_gpu, 256, block=128), kernels.fill(on_gpu, 256)])
    op = write_spec(tmp_path, "cuda:sm90", "support.knobbed:DOUBLE", {"rows": 16})
    build([op, *read_manifests([tmp_path / "a.toml", tmp_path / "b.toml"])], small.bundle, jobs=2)
    assert list(changes(Index(first), Index(small.bundle))) == [
        f"cuda:sm90: op {OP_NAME} added",
        "cuda:sm90: kernel support.recorded_kernels:fill_kernel added",
        "cuda:sm90: support.recorded_kernels:scale_kernel:",
        "cuda:sm90:   4 variants added",
    ]
    bundle = nojit.load(small.bundle)
    with bundle.serve_triton(strict=True):
        kernels.scale(on_gpu, 256)
        bundle[OP_NAME](on_gpu(torch.zeros(3, 32)))
    assert [launch.name for launch in gpu.launches] == ["scale_kernel", "double"]


def test_verify_finds_a_cubin_that_is_not_the_jits(small):
    assert [finding.status for finding in verify(small.build(), ["cuda"], jobs=2)] == ["ok", "ok"]
    entry = Index(small.bundle)["cuda:sm90"]
    ((digest, kernel),) = entry.recorded.kernels.items()
    entry.recorded.kernels[digest] = dataclasses.replace(kernel, cubins=(*kernel.cubins[1:], kernel.cubins[0]))
    (small.bundle / "index.json").write_bytes(dump_index({"cuda:sm90": entry}))
    _, finding = verify(small.bundle, jobs=2)
    assert finding.status == "FAILED"
    assert (finding.detail.count("is not the JIT's"), finding.detail.count("when it was recorded")) == (4, 1)


def test_a_run_with_another_toolchain_is_kept_apart(gpu, small, monkeypatch):
    before = small.file.read_text()
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    with pytest.raises(ManifestError, match=r"without TRITON_F32_DEFAULT.*--merge .*server\.toml\.refused"):
        small.record(lambda: kernels.fill(on_gpu, 256))
    assert small.file.read_text() == before
    assert recording.merge(small.file.with_name("b.toml"), [small.file.with_suffix(".toml.refused")]).new_variants == 1


def test_a_run_that_changes_its_toolchain_loses_no_launch(gpu, workshop, monkeypatch):
    def program(block):
        kernels.scale(on_gpu, 256, block=block)
        with monkeypatch.context() as patch:
            patch.setenv("TRITON_F32_DEFAULT", "ieee")
            kernels.scale(on_gpu, 256, block=block * 4)

    for block in (64, 128):
        with pytest.raises(ManifestError, match="without TRITON_F32_DEFAULT"):
            workshop.record(functools.partial(program, block))
    other = recording.merge(workshop.file.with_name("b.toml"), [workshop.file.with_suffix(".toml.refused")]).recording
    for each, blocks in [(read_recording(workshop.file), [64, 128]), (other, [256, 512])]:
        (kernel,) = each.kernels.values()
        assert [variant.arguments["BLOCK"] for variant in kernel.variants] == blocks


def test_a_miss_is_not_taken_for_a_launch_whose_constexpr_is_equal_in_python():
    kernel = KernelRecord("m:k", "", {})
    variants = [VariantRecord({"FLAG": 1}), VariantRecord({"FLAG": True}, jit_code="a:b"), VariantRecord({"FLAG": 1.0})]
    kernel.merge(KernelRecord("m:k", "", {}, variants=[*variants, VariantRecord({"FLAG": 1.0}, jit_code="c:d")]))
    found = [(repr(each.arguments["FLAG"]), each.jit_code) for each in kernel.variants]
    assert found == [("1", None), ("True", "a:b"), ("1.0", "c:d")]


@triton.jit
def activation_kernel(out, NAME: tl.constexpr, SHAPE: tl.constexpr, UNREAD: tl.constexpr):
    tl.store(out, SHAPE[0] if NAME == "silu" else SHAPE[1])


def test_values_that_a_person_spells_their_own_way_are_served(gpu, workshop):
    out = on_gpu(torch.zeros(1))
    workshop.record(lambda: activation_kernel[(1,)](out, "silu", (1, 2), 0))
    edit(workshop, """{ python = "'silu'" }""", """{ python = '"gelu"' }\nUNREAD = 7""")
    edit(workshop, "(1, 2)", " (3,4) ")
    with nojit.load(workshop.build()).serve_triton(strict=True):
        activation_kernel[(1,)](out, "gelu", (3, 4), 9)
    assert len(gpu.launches) == 1


def test_a_choice_from_an_earlier_run_is_not_timed_but_its_arguments_are_reset(gpu, workshop, monkeypatch):
    resets = []
    monkeypatch.setattr(kernels.copy_kernel.fn, "pre_hook", lambda named, reset_only=False: resets.append(reset_only))
    first = workshop.record(lambda: kernels.copy(on_gpu, 256)).recording
    assert resets == [False, False, True]
    workshop.record(lambda: kernels.copy(on_gpu, 256), {digest: it.choices for digest, it in first.kernels.items()})
    assert resets[3:] == [True]


def test_the_warm_up_of_an_autotuner_is_recorded_only_if_it_has_one_config(gpu, workshop, monkeypatch):
    tuner = kernels.copy_kernel.fn

    def warm_up():
        tuner.warmup(torch.float32, torch.float32, 256, EVEN=True, grid=(1,))

    assert workshop.record(warm_up).new_variants == 0
    monkeypatch.setattr(tuner, "configs", tuner.configs[:1])
    assert workshop.record(warm_up).new_variants == 1


def test_a_warm_up_is_recorded_also_when_it_compiles_in_the_background(gpu, workshop):
    def warm_up():
        with ThreadPoolExecutor(2) as threads, triton.AsyncCompileMode(threads):
            for block in (128, 256):
                kernels.scale_kernel.warmup(torch.float32, torch.float32, 256, 1, 2.0, None, block, grid=(1,))

    (kernel,) = workshop.record(warm_up).recording.kernels.values()
    assert sorted((each.arguments["BLOCK"], bool(each.jit_code)) for each in kernel.variants) == [
        (128, True),
        (256, True),
    ]


class Opaque:
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@triton.jit
def opaque_kernel(out, MODE: tl.constexpr):
    if MODE == 1:
        tl.store(out, 1)


def test_what_cannot_be_recorded_still_runs_and_is_named(gpu, workshop):
    merged = workshop.record(lambda: opaque_kernel[(1,)](on_gpu(torch.zeros(1)), Opaque()))
    assert len(gpu.jit_launches) == 1
    assert re.match(r"NOT RECORDED: .*opaque_kernel: it uses a .*Opaque", list(summary(*merged))[-1])


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
@gluon.jit
def im2col_kernel(image, out):
    gl.store(out, 1)


@pytest.mark.skipif(not hasattr(hopper, "TensorDescriptorIm2Col"), reason="this Triton has no im2col descriptors")
def test_a_launch_with_an_im2col_descriptor_is_not_recorded_and_the_others_are_built(gpu, workshop):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2)
    corners = {"pixel_box_lower_corner": [0, 0], "pixel_box_upper_corner": [0, 0]}
    image = hopper.TensorDescriptorIm2Col.from_tensor(on_gpu(torch.zeros(1, 4, 4, 32)), [16, 32], layout, **corners)

    def program():
        kernels.scale(on_gpu, 256)
        im2col_kernel[(1,)](image, on_gpu(torch.zeros(1)))

    assert re.match(r"NOT RECORDED: .*im2col_kernel: image is an im2col", list(summary(*workshop.record(program)))[-1])
    gpu.jit_launches.clear()
    with nojit.load(workshop.build()).serve_triton():
        program()
    assert [launch.name for launch in (*gpu.launches, *gpu.jit_launches)] == ["scale_kernel", "im2col_kernel"]


def test_an_optional_pointer_keeps_its_alignment_in_the_varied_fallback(gpu, workshop):
    workshop.record(lambda: [kernels.scale(on_gpu, count, bias=count > 256) for count in (256, 2048)])
    varied = [
        each.specialization.arguments for each in variants(workshop.build(), "scale_kernel") if each.kind == "varied"
    ]
    assert sorted((each["count"], each["bias"]) for each in varied) == [("i32", "*fp32:16"), ("i32", "=None")]


LIBRARY = """
target triple = "nvptx64-nvidia-cuda"
define i32 @add_constant(i32 %x) {{
  %sum = add i32 %x, {}
  ret i32 %sum
}}
"""


@tl.core.extern
def add_constant(x, _semantic=None):
    return tl.core.extern_elementwise("", "", [x], {(tl.int32,): ("add_constant", tl.int32)}, True, _semantic=_semantic)


@triton.jit
def linked_kernel(out):
    tl.store(out, add_constant(tl.load(out)))


def test_a_linked_library_is_recorded_by_its_content(gpu, workshop, tmp_path):
    def launch(file, constant):
        (tmp_path / file).write_text(LIBRARY.format(constant))
        linked_kernel[(1,)](on_gpu(torch.zeros(1, dtype=torch.int32)), extern_libs={"own": str(tmp_path / file)})

    assert not workshop.record(lambda: [launch("one.ll", 1), launch("two.ll", 2)]).notes
    assert str(tmp_path) not in workshop.file.read_text()
    for file in tmp_path.glob("*.ll"):
        file.unlink()
    with nojit.load(workshop.build()).serve_triton(strict=True):
        launch("moved.ll", 1)
        launch("moved too.ll", 2)
        with pytest.raises(nojit.NoBucketError, match="option extern_libs is"):
            launch("one.ll", 3)
    served = [machine_code_digest(image) for image in gpu.images]
    assert served == [machine_code_digest(each.cubin) for each in gpu.jit_launches]
    assert len(set(served)) == 2


def test_a_copy_of_tritons_libdevice_changes_nothing_and_another_is_a_miss(gpu, strict, tmp_path, monkeypatch):
    (own,) = Path(triton.__file__).parent.glob("backends/nvidia/lib/libdevice*.bc")
    copy = shutil.copy(own, tmp_path)
    for libraries in ({}, {"libdevice": copy}):
        kernels.scale(on_gpu, 256, extern_libs=libraries)
    (other := tmp_path / "other.ll").write_text(LIBRARY.format(1))
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", str(other))
    with pytest.raises(nojit.NoBucketError, match=r"option extern_libs is \{'libdevice'"):
        kernels.scale(on_gpu, 256)
    assert len(gpu.launches) == 2


@triton.jit(debug=True)
def asserting_kernel(out):
    tl.device_assert(tl.load(out) > 0, "not positive")


def test_a_cubin_with_assertions_does_not_depend_on_what_its_worker_compiled_before(gpu, workshop):
    (kernel,) = workshop.record(lambda: asserting_kernel[(1,)](on_gpu(torch.zeros(1)))).recording.kernels.values()

    def cubin():
        rebuilt = Rebuilt(kernel.definitions).kernel
        specialized = specialize_as(rebuilt, {"out": (None, "*fp32", "D")}, {"debug": True}, 90)
        return specialized.compile_as_the_jit().asm["cubin"]

    assert cubin() == cubin()
