"""A traced value answers as the real one would, or it stops the build."""

import contextlib
import copy
import functools
import itertools
import math
import numbers
import operator
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.tools.tensor_descriptor import TensorDescriptor

from nojit import CorruptBundleError
from nojit.format.expr import MAX_DEPTH, OPERATORS, Expr, evaluate
from nojit.format.schema import decode, encode
from nojit_aot import Array, Scalar, Signature, maximum, minimum
from nojit_aot.authoring.ranges import Range, range_of
from nojit_aot.errors import BuildError
from support.host_ops import VOCABULARY, multiply, store_numbers


def kind_of(value):
    match value:
        case bool():
            return "bool"
        case int():
            return "int"
        case float():
            return "float"
        case torch.Tensor():
            return "tensor"


def swallowing(function, *args):
    with contextlib.suppress(BaseException):
        function(*args)


def real_arguments(function, rows):
    arguments = {
        "x": torch.zeros(rows, 96, dtype=torch.bfloat16),
        "strided": torch.zeros(rows, 5, 64)[:, :3],
        "fixed": torch.zeros(4, 6, dtype=torch.int32),
        "scale": 0.3,
        "count": 7,
    }
    return map(arguments.get, function.__code__.co_varnames[: function.__code__.co_argcount])


ANSWERED = [
    lambda x: (x.dtype == torch.bfloat16, x.dtype is torch.bfloat16, x.dtype != torch.float32, x.dtype == "bfloat16"),
    lambda x, fixed: ({torch.bfloat16: 1}.get(x.dtype), fixed.dtype in (torch.int32,), x.dtype.itemsize, str(x.dtype)),
    lambda x, fixed: (x.is_floating_point(), fixed.is_floating_point(), x.element_size(), x.dim(), len(fixed)),
    lambda x: (isinstance(x, torch.Tensor), torch.is_tensor(x), isinstance(x, int | tuple), type(x) is torch.Tensor),
    lambda x: (isinstance(x.shape, torch.Size), isinstance(x.shape[1:], torch.Size), isinstance(x.shape, tuple)),
    lambda x: [hasattr(x, name) for name in ("data_ptr", "sum", "stride", "strides", "base", "offset", "align")],
    lambda x: (getattr(x, "weight_loader", 5), getattr(x, "ndim", None), x == None, x != None),  # noqa: E711
    lambda x, fixed: ({x: 1}.get(x), {x: 1}.get(fixed), x.device == fixed.device, x.contiguous() is x),
    lambda x, strided, fixed: (x.is_contiguous(), fixed.T.is_contiguous(), strided[0].is_contiguous()),
    lambda x, scale: [isinstance(it, kind) for it in (len(x.shape), x.shape[0], scale) for kind in (int, float)],
    lambda x, scale: (isinstance(x.shape[0], numbers.Integral), isinstance(scale, numbers.Integral)),
    lambda x, scale: (type(x.shape[0]), type(scale), type(x.shape[0] / 2), isinstance(int, type), type(int)),
    lambda x, scale: (kind_of(x.shape[0]), kind_of(scale), kind_of(x.shape[0] > 9), kind_of((x.shape[0] > 9) * 1)),
    lambda x, scale: (hasattr(x.shape[0], "dtype"), hasattr(scale, "shape"), hasattr(x.shape[0], "bit_length")),
    lambda x, strided: (x.shape[0] == strided.shape[0], x.shape[0] != strided.size(0), x.shape[0] == "auto"),
    lambda x: (x.shape[1] % 16 == 0, bool(x.shape[1] % 32), bool(x.shape[0] <= 64), bool(x.shape[0] + 1)),
    lambda x, count: (min(x.shape[0], 100) is not None, x.shape[0] == 65, bool(count < 11), count == -2),
    lambda x: (copy.deepcopy(x.shape) == x.shape, x.new_empty(2, 3, device=x.device).stride()),
]


@pytest.mark.parametrize("question", ANSWERED)
def test_answers_are_those_of_real_values(run_traced, question):
    found, _ = run_traced(question)
    for rows in (1, 64):
        assert repr(found) == repr(question(*real_arguments(question, rows)))


REFUSED = [
    (lambda x: bool(x), "no data"),
    (lambda x, fixed: x == fixed, "no data"),
    (lambda x, fixed: x in [fixed], "no data"),
    (lambda x: x * 2, "cannot call torch"),
    (lambda x: x.sum(), r"\.sum\(\)"),
    (lambda x: x.data_ptr() % 16, r"\.data_ptr\(\)"),
    (lambda x: getattr(x, "requires_grad", None), r"\.requires_grad"),
    (lambda x: hasattr(x, "grad_fn"), r"\.grad_fn"),
    (lambda x: torch.empty_like(x), "gpu.empty"),
    (lambda x: torch.empty(x.shape, device=x.device), "gpu.empty"),
    (lambda x: kind_of(x), "`match`"),
    (lambda x: operator.setitem(x, 0, 1), "zero_"),
    (lambda x: x.device.index == 0, "the device is not known"),
    (lambda x: len(x), "rows is not known"),
    (lambda x: list(x), "rows is not known"),
    (lambda strided: strided.is_contiguous(), "depends on the call"),
    (lambda strided: strided.contiguous(), "may need a copy"),
    (lambda strided: strided.reshape(-1), "may need a copy"),
    (lambda strided: strided.chunk(2), "number of chunks"),
    (lambda x, fixed: x[fixed], "an index by a tensor"),
    (lambda x: x.squeeze(), "not known"),
    (lambda fixed: fixed[4], r"fixed\[4, 6\] has no index 4"),
    (lambda x: bool(x.shape[0]), "rows is not known"),
    (lambda x: bool(x.shape[0] == 64), "branch"),
    (lambda x: bool(x.shape[1] % 64 == 0), "`multiples`"),
    (lambda count: bool(count >= 0), "branch"),  # its default is -1
    (lambda x: {64: 1}.get(x.shape[0]), "rows is not known"),
    (lambda x: {"64": 1}.get(f"{x.shape[0]}"), "rows is not known"),
    (lambda x: x.shape[0].bit_length(), "bit_length"),
    (lambda x: triton.next_power_of_2(x.shape[1]), "gpu.bucket"),
    (lambda x: math.ceil(x.shape[0] / 8), "cdiv"),
    (lambda x: x.shape[0] == 1.0, "float"),
    (lambda x: x.shape[0] == torch.tensor(3), "cannot call torch"),
    (lambda x: copy.deepcopy(x), "no data"),
    (lambda x: x.new_zeros(3, device="cpu"), "leave out device='cpu'"),
    (lambda gpu: gpu.empty((-5,), "int8"), "negative size -5"),
    (lambda x: multiply[5](x, x, 1, 1.0, 8, False), "a tuple of one to three sizes"),
    (lambda scale: scale == 1.0, "the float scale"),
    (lambda scale: scale != 1.0, "the float scale"),
    (lambda scale: scale in (0.5, 1.0), "the float scale"),
    (lambda scale: max(scale, 1.0), "`maximum`"),
    (lambda scale: math.sqrt(scale), r"\*\*"),
    (lambda x: swallowing(int, x.shape[0]), "rows is not known"),
    (lambda gpu, x: gpu.empty((x.shape[0] / 2,), "int8"), "a shape takes integers"),
    (lambda x: multiply[(x.shape[0] / 8,)](x, x, 1, 1.0, 8, False), "a grid takes integers"),
    (lambda x: multiply[(1,)](x, torch.ones(1), 1, 1.0, 8, False), "out points to memory that the op does not declare"),
    (lambda x: multiply[(1,)](x, x, 1, 1.0, tl.constexpr(x.shape[0]), False), "block is a constexpr"),
    (lambda x, scale: multiply[(1,)](x, x, 1, 1.0, 8, scale), "even is a constexpr"),
    (lambda x: multiply[(1,)](x, x, 1, 1.0, 8, False, num_warps=x.shape[0]), "rows is not known"),
    (lambda x: multiply[(1,)](x, x, 1, 1.0, 8, False).n_regs, "compiled only after"),
    (lambda x: multiply.warmup(x, x, 1, 1.0, 8, False, grid=(1,)), "warmup"),
    (lambda x: TensorDescriptor.from_tensor(x[:, 1:], [8, 8]), "descriptor .* base must be 16-byte aligned"),
    (lambda x: TensorDescriptor.from_tensor(x.T, [8, 8]), "descriptor is not valid at every call"),
]


@pytest.mark.parametrize(("question", "advice"), REFUSED)
def test_what_cannot_be_answered_stops_the_build_at_its_line(run_traced, question, advice):
    with pytest.raises(BuildError, match=f"(?s){advice}.*test_stand_ins.py:\\d+: ") as caught:
        run_traced(question)
    if not {"swallowing", "kind_of"} & {*question.__code__.co_names}:
        assert f"test_stand_ins.py:{question.__code__.co_firstlineno}: " in str(caught.value)
    assert (isinstance.__module__, "type" in globals()) == ("builtins", False)


def test_a_host_function_may_import_torch_lazily(tmp_path):
    (tmp_path / "lazy.py").write_text("""
import sys
from nojit_aot import Array, Op, Signature

def host(gpu, params, x):
    print(isinstance(x, tuple), x.shape[0] % 1 == 0, "torch" in sys.modules)
    import torch
    print(isinstance(x, torch.Tensor), x.dtype is torch.bfloat16, torch.ones(2).sum().item())

X = (Array("x", "bfloat16", ("rows",)),)
OP = Op(axes=("rows",), signature=lambda params: Signature(X, X), cuda=host)
""")
    (tmp_path / "m.toml").write_text('targets = ["cuda:sm90"]\n[ops.op]\nkernel = "lazy:OP"\nbuckets.rows = 4')
    script = (
        f"import pathlib, sys; sys.path += {sys.path}\n"
        "from nojit_aot.backends.cuda.jobs import trace; from nojit_aot.manifest import read_manifest\n"
        "trace(*read_manifest(pathlib.Path('m.toml')))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "False True False\nTrue True 2.0\n"


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, scale: scale * 1.4426950408889634 / x.shape[1] ** 0.5,
        lambda x, scale: 1 / -scale + 2**scale - abs(0.1 - scale) % 0.15,
        lambda x, scale: minimum(scale, 1 / x.shape[0]) * maximum(scale, 0.5) * np.float64(3) * np.int64(2),
        lambda x, count: x.shape[0] ** 2 + (x.shape[1] >> 3) + (count << 2) + abs(count - 9) + divmod(count, 4)[1],
        lambda x, count: (x.shape[0] == count) + 2 * (x.shape[0] != 1) + 4 * ((count > 3) & (x.shape[0] < 9) | False),
        lambda x: np.prod(x.shape) + x.shape.numel() + x.nbytes,
    ],
)
def test_arithmetic_gives_pythons_results(run_traced, formula):
    found, _ = run_traced(formula)
    for rows in (1, 7, 64):
        values = {"rows": rows, "width": 96, "scale": 0.3, "count": 7}
        assert evaluate(found.expr, values) == formula(*real_arguments(formula, rows))


_ENDS = st.integers(-4, 4)


@settings(max_examples=300)
@given(
    st.recursive(st.sampled_from("ab") | _ENDS, lambda inner: st.tuples(st.sampled_from([*OPERATORS]), inner, inner)),
    st.lists(st.tuples(_ENDS, _ENDS).map(sorted), min_size=2, max_size=2),
    st.booleans(),
)
def test_a_range_holds_every_value(expr, ends, unbounded):
    ranges = {"a": Range(ends[0][0], math.inf if unbounded else ends[0][1]), "b": Range(*ends[1])}
    low, high = range_of(expr, ranges)
    for a, b in itertools.product(*(range(first, last + 1) for first, last in ends)):
        with contextlib.suppress(CorruptBundleError):  # a division by zero
            assert low <= evaluate(expr, {"a": a, "b": b}) <= high


@pytest.mark.parametrize(
    ("rows", "number", "kind"),
    [
        (14134, lambda x, count: x.shape[0] * VOCABULARY, "i32"),
        (14135, lambda x, count: x.shape[0] * VOCABULARY, "i64"),
        (14135, lambda x, count: -x.shape[0] * VOCABULARY, "i64"),
        (16384, lambda x, count: x.numel(), "i64"),
        (16384, lambda x, count: x.shape[0] * x.stride(0), "i64"),
        (16384, lambda x, count: x.numel() // 1024, "i32"),
        (16384, lambda x, count: (16384 - x.shape[0]) * VOCABULARY, "i64"),
        (16384, lambda x, count: x.shape[0] * 2**49, "u64"),
        (1, lambda x, count: count * 2**20, "i64"),
        (1, lambda x, count: count + 1, "i32"),
    ],
)
def test_an_integer_is_as_wide_as_its_largest_value_in_the_bucket(run_traced, rows, number, kind):
    arrays = Array("x", "int8", ("rows", VOCABULARY), strided=(0,)), Array("out", "int64", (3,))
    signature = Signature(arrays, arrays[1:], (Scalar("count", "int32", low=0, high=4096),))
    _, traced = run_traced(lambda x, count, out: store_numbers[(1,)](out, 0, number(x, count), False), signature, rows)
    assert traced.launches[0].arguments[2].type == traced.launches[0].kernel.types["logits"] == kind


def test_a_call_is_refused_if_its_scratch_would_have_a_negative_size(run_traced):
    _, traced = run_traced(lambda gpu, x: gpu.empty((x.shape[0] - 5, x.shape[1]), "float32"))
    (check,) = traced.checks
    assert [evaluate(check.condition, {"rows": rows}) for rows in (4, 5)] == [0, 1]


def test_hundreds_of_scratch_arrays_fit_a_bundle(run_traced):
    sizes = [(at % 5 + 1, at % 3) for at in range(300)]
    _, traced = run_traced(lambda gpu, x: [gpu.empty((a * x.shape[0] + b,), "float32") for a, b in sizes])
    expected = sum(-(-4 * (a * 61 + b) // 256) * 256 for a, b in sizes)
    assert evaluate(decode(Expr, encode(traced.scratch_bytes)), {"rows": 61}) == expected
    with pytest.raises(BuildError, match=f"nested more than {MAX_DEPTH} deep"):
        run_traced(lambda x: functools.reduce(lambda size, _: size // 2 + 1, range(40), x.shape[0]))
