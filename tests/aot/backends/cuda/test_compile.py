"""Tracing and compiling, with no GPU."""

import re

import numpy as np
import pytest

from nojit.format.expr import evaluate
from nojit.format.index import Index
from nojit.format.plan import SCRATCH, Argument
from nojit_aot import cdiv, maximum, minimum, symbols
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda.compile import compile_launch
from nojit_aot.backends.cuda.plan import HIDDEN_ARGUMENTS
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.errors import BuildError
from support.backends import Backend
from support.bundles import OP_NAME, build_bundle, write_spec
from support.pages import ROOT

TOY = "support.cuda_ops:SCALE"
PTX_TYPES = {"ptr": "u64", "i64": "u64", "i32": "u32", "u1": "u8", "fp32": "f32"}
LLAMA = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.1}
DEMANDING = {"head_dim": 256, "attention_sink": True, "return_lse": True, "sliding_window": 99, "logits_soft_cap": 9.0}
FP8 = {"kv_dtype": "float8_e4m3fn", "quantize_on_write": True}
BUCKET = {"tokens": 2048, "seqs": 256, "pages_per_seq": 1024}


def assert_plan_fits_ptx(launch, ptx):
    entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    found = [re.sub("[bf]", "u", kind) for kind in re.findall(r"\.param \.(\w+)", entry)]
    assert found == [PTX_TYPES[arg.type].replace("f", "u") for arg in launch.arguments + HIDDEN_ARGUMENTS]


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        *((arch, {}) for arch in CUDA_ARCHS),
        ("sm80", FP8),
        ("sm90", FP8 | DEMANDING),
        ("sm120", DEMANDING | {"dtype": "float32"}),
    ],
)
def test_attention_compiles_and_its_cubins_take_what_the_plan_passes(tmp_path, arch, keys):
    spec = write_spec(tmp_path, f"cuda:{arch}", "ragged_paged_attention", BUCKET, **LLAMA | keys)
    for launch in trace(spec, BUCKET).launches:
        compiled = launch.kernel.compile()
        assert_plan_fits_ptx(launch, compiled.asm["ptx"])
        # sm80 cubins also serve compute capability 8.6, which has as little as 8.9.
        assert compiled.metadata.shared <= CUDA_ARCHS["sm89" if arch == "sm80" else arch].shared_bytes
        assert "ld.global.v4" in compiled.asm["ptx"] or "cp.async.cg" in compiled.asm["ptx"]
        assert str(ROOT).encode() not in compiled.asm["cubin"]


def test_a_launch_is_specialised_on_what_holds_at_every_call_and_no_more(tmp_path):
    (launch,) = trace(write_spec(tmp_path, "cuda:sm80", TOY, {"rows": 64}), {"rows": 64}).launches
    assert launch.grid == (("//", ("+", "rows", 7), 8),)
    assert launch.arguments == (
        Argument("ptr", base="x"),
        Argument("ptr", base="out"),
        Argument("i32", "rows"),
        Argument("i32", "x.stride(0)"),
        Argument("i32", 32),
        Argument("fp32", "factor"),
        Argument("i64", ("*", "rows", 2**32)),
        Argument("u1", 1),
    )
    names = list(launch.kernel.types)
    assert {names[path[0]] for path, hints in launch.kernel.source.attrs.items() if hints} == {
        "x",
        "stride",
        "width",
        "huge",
    }
    assert_plan_fits_ptx(launch, launch.kernel.compile().asm["ptx"])


def test_descriptors_made_on_the_device_get_scratch_for_each_program(tmp_path):
    spec = write_spec(tmp_path, "cuda:sm90", TOY, {"rows": 64}, by_descriptor=True)
    (plan,) = Index(build_bundle(tmp_path, spec))["cuda:sm90"].ops[OP_NAME].plans
    assert plan.launches[0].arguments[-2] == Argument("ptr", 0, SCRATCH)
    assert evaluate(plan.scratch_bytes, {"rows": 61}) == 8 * 128  # eight programs, with a descriptor each


@pytest.mark.gpu
@pytest.mark.parametrize("by_descriptor", [False, True])
def test_a_users_op_runs(by_descriptor):
    backend = Backend("gpu", TOY, {"rows": 64}, by_descriptor=by_descriptor)
    for rows in (0, 1, 16, 61):
        backend.check(backend.spec.op.example(backend.params, {"rows": rows}, np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("branch", r"(?s)Python cannot branch on it.*cuda_ops\.py:\d+: if params\.mistake == \"branch\""),
        ("constexpr", r"(?s)block is a constexpr.*cuda_ops\.py:\d+: scale_rows"),
        ("torch", r"(?s)copy_.*cuda_ops\.py:\d+: out\.copy_\(x\)"),
    ],
)
def test_a_host_function_that_cannot_be_traced_is_shown_its_line(tmp_path, mistake, message):
    with pytest.raises(BuildError, match=message):
        trace(write_spec(tmp_path, "cuda:sm80", TOY, {"rows": 64}, mistake=mistake), {"rows": 64})


def test_a_kernel_that_is_short_of_registers_shows_its_spills(tmp_path):
    spec = write_spec(tmp_path, "cuda:sm80", TOY, {"rows": 64}, mistake="spill")
    kernel = compile_launch(spec, {"rows": 64}, trace(spec, {"rows": 64}).launches[0].kernel.key)[0].kernel
    assert kernel.registers <= 32
    assert kernel.spill_bytes > 0


def test_symbolic_arithmetic_agrees_with_pythons_and_its_divisors_hold():
    formulas = [
        lambda a, b: cdiv(a, 48) * 48 - 16 * b,
        lambda a, b: (a * 32) // 4 + 100 % (b + 1),
        lambda a, b: minimum(a * 6, maximum(b * 4, 8)) % 64,
        lambda a, b: (a >= b) * (7 - a) + (a <= 3) - -b,
    ]
    for formula in formulas:
        symbolic = formula(*symbols("a b"))
        for a, b in np.ndindex(50, 9):
            assert evaluate(symbolic.expr, {"a": a, "b": b}) == formula(a, b)
            assert formula(a, b) % symbolic.divisor == 0
