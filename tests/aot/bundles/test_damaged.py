"""A bundle that is damaged or made to do harm gives a result or one of our errors, and nothing else."""

import contextlib
import functools
import json
import operator
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nojit
from nojit.cuda import compatibility, driver
from nojit.format.expr import MAX_DEPTH, OPERATORS, Expr, Formulas, evaluate, show
from nojit.format.index import MAX_INDEX_BYTES, Index
from nojit.format.plan import Argument
from nojit.format.schema import SchemaError, decode, encode
from support.bundles import rewrite_index
from support.mutations import JSON, mutated

load = functools.partial(nojit.load, target="cpu")

_RULE = {"offset": 0, "low": 0, "high": 9, "meaning": ""}


def index_of(project):
    return json.loads((project.out / "index.json").read_text())


def rewrite(project, index):
    rewrite_index(project.out, index)


def first_executable(index):
    return index["targets"]["cpu"]["ops"]["toy/scale"]["variants"][0]["executable"]


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_index(built_once, built, command, monkeypatch, data):
    index = index_of(built_once)
    target = data.draw(st.sampled_from(["cpu", "cuda:sm90"]))
    rewrite(built, data.draw(mutated({"format": 1, "targets": {target: index["targets"][target]}}, JSON)))
    monkeypatch.setattr(driver, "version", lambda: (13, 0))
    h100 = SimpleNamespace(capability=(9, 0), ordinal=0, shared_bytes=227 * 1024)
    try:
        entries = dict(Index(built.out))
    except nojit.Error:
        return
    for arguments in (["inspect"], ["inspect", "--json"], ["diff", built_once.out]):
        assert command(*arguments, built.out).replace("\n", "").isprintable()
    for entry in entries.values():
        compatibility.refusal(entry.fingerprint, entry.kernels(), h100)
    with contextlib.suppress(nojit.Error):
        for op in load(built.out).values():
            op.bucket()
            op(np.ones(5, np.float32))


def test_no_flipped_bit_in_an_index_loads_and_other_line_ends_do(project):
    project.declare("tpu:v6e").build()
    content = (path := project.out / "index.json").read_bytes()
    for position in range(8 * len(content.rstrip())):
        path.write_bytes((int.from_bytes(content, "little") ^ 1 << position).to_bytes(len(content), "little"))
        with pytest.raises((nojit.CorruptBundleError, nojit.IncompatibleBundleError)):
            Index(project.out)
    path.write_bytes(content.replace(b"\n", b"\r\n"))
    assert list(Index(project.out)) == ["tpu:v6e"]


@given(content=st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_file_as_an_index(tmp_path_factory, content):
    ((folder := tmp_path_factory.getbasetemp()) / "index.json").write_bytes(content)
    with pytest.raises(nojit.CorruptBundleError, match=r"index\.json"):
        load(folder)


@pytest.mark.parametrize(
    ("target", "path", "value", "message"),
    [
        ("cpu", "signature.results", [], "expected a result"),
        ("cpu", "signature.results.0.dtype", "int32", "but its executable"),
        ("cpu", "signature.arrays.0.shape", [5], "no argument gives the size of the axis 'rows'"),
        ("cpu", "signature.arrays.0.split", 1, "no dimension 1"),
        ("cpu", "signature.arrays.0", {"name": "x", "dtype": "int8", "shape": ["rows"], "pad": 128}, "padded with 128"),
        ("cpu", "signature.rules", [{"array": "y", **_RULE}], "'y', which is not an argument"),
        ("cpu", "signature.rules", [{"array": "x", **_RULE, "low": ["at", "rows", 0]}], "cannot be checked"),
        ("cuda:sm90", "plans.0.launches.0.kernel.shared_bytes", -1, "a size for its shared memory"),
        ("cuda:sm90", "variants.0.plan", 7, "a launch plan is missing"),
    ],
)
def test_an_index_that_contradicts_itself(built, target, path, value, message):
    index = index_of(built)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    functools.reduce(operator.getitem, parents, index["targets"][target]["ops"]["toy/scale"])[last] = value
    rewrite(built, index)
    with pytest.raises(nojit.CorruptBundleError, match=message):
        Index(built.out)[target] and load(built.out, check=True)["toy/scale"](np.ones(5, np.float32))


def test_a_blob_of_the_wrong_kind(built):
    variant = (index := index_of(built))["targets"]["cpu"]["ops"]["toy/scale"]["variants"][0]
    variant["executable"] = variant["export"]
    rewrite(built, index)
    with pytest.raises(nojit.CorruptBundleError, match="not an executable for toy/scale"):
        load(built.out).preload()


def test_a_negative_zero_survives_the_index():
    assert str(decode(Argument, encode(Argument("fp32", -0.0))).value) == "-0.0"


_LEAVES = st.integers(-(2**65), 2**65) | st.sampled_from([0, 1, "rows", "scale", "unknown", "__import__('os')"])
_NAMES = st.sampled_from([*OPERATORS, "at", "**", "eval"])


@settings(max_examples=300)
@given(st.recursive(_LEAVES, lambda inner: st.tuples(_NAMES, inner, inner).map(list)) | JSON)
def test_any_expression(value):
    with contextlib.suppress(SchemaError, nojit.Error):
        expression = decode(Expr, value)
        assert isinstance(show(expression), str)
        assert isinstance(evaluate(expression, {"rows": 7, "scale": 0.5}), int | float)


def _outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except nojit.CorruptBundleError:
        return "refused"


@settings(max_examples=300)
@given(st.lists(st.recursive(_LEAVES, lambda inner: st.tuples(_NAMES, inner, inner)), max_size=4))
def test_formulas_agree_with_expressions_evaluated_one_by_one(expressions):
    values = {"rows": 7, "scale": 3}
    expected = _outcome(lambda: [*(evaluate(expression, values) for expression in expressions), 0, 0.0, -0.0])
    assert _outcome(Formulas([*expressions, 0, 0.0, -0.0]).evaluate, values) == expected


def test_expressions_are_bounded_and_never_code():
    chain = functools.partial(functools.reduce, lambda inner, _: ["*", inner, 2**63])
    with pytest.raises(SchemaError, match="nested more than"):
        decode(Expr, chain(range(MAX_DEPTH + 1), 1))
    with pytest.raises(nojit.CorruptBundleError, match="more than 256 bits"):
        evaluate(decode(Expr, chain(range(MAX_DEPTH), 1)), {})
    with pytest.raises(nojit.CorruptBundleError, match="more than 256 bits"):
        Formulas([decode(Expr, chain(range(MAX_DEPTH), 1))]).evaluate({})
    with pytest.raises(nojit.CorruptBundleError, match="cannot evaluate 1 \\+ 1"):
        evaluate(decode(Expr, "1 + 1"), {})


@pytest.mark.parametrize("name", ["../index.json", "/etc/hostname", "../" * 18 + "etc/passwd", "0" * 64 + "\n"])
def test_no_path_leaves_the_folder(built, name):
    first_executable(index := index_of(built))["sha256"] = name
    rewrite(built, index)
    with pytest.raises(nojit.CorruptBundleError, match="expected a SHA-256"):
        load(built.out)


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_swapped_blob_is_never_unpickled_and_the_digest_pins_them_all(built):
    payload = pickle.dumps(_MakesAFolder(built.root / "ran"))
    blob = first_executable(index := index_of(built))
    (built.out / "blobs" / blob["sha256"]).write_bytes(payload.ljust(blob["bytes"]))
    with pytest.raises(nojit.CorruptBundleError, match=blob["sha256"]):
        load(built.out, digest=built.first.digest).preload()
    forged = nojit.format.blobs.describe(payload)
    (built.out / forged.path).write_bytes(payload)
    blob.update(vars(forged))
    rewrite(built, index)
    with pytest.raises(nojit.CorruptBundleError, match=f"expected the digest {built.first.digest}"):
        load(built.out, digest=built.first.digest).preload()
    assert not (built.root / "ran").exists()


def test_loading_imports_no_kernel(built):
    (built.root / "trap.py").write_text("raise SystemExit('imported')")
    (index := index_of(built))["targets"]["cpu"]["ops"]["toy/scale"]["kernel"] = "trap:OP"
    rewrite(built, index)
    assert load(built.out)["toy/scale"](np.float32([1])).tolist() == [2]


def _endless(path):
    os.mkfifo(path)


def _huge(path):
    path.touch()
    os.truncate(path, MAX_INDEX_BYTES + 1)


@pytest.mark.parametrize(("make", "message"), [(_endless, "not a regular file"), (_huge, "expected at most")])
@pytest.mark.parametrize("is_index", [True, False])
def test_a_file_without_a_sane_end_is_not_read(built, make, message, is_index):
    path = built.out / ("index.json" if is_index else f"blobs/{first_executable(index_of(built))['sha256']}")
    path.unlink()
    make(path)
    with pytest.raises(nojit.CorruptBundleError, match=f"{path.name}: {message}"):
        load(built.out)


def test_a_newer_format_asks_for_an_upgrade(built):
    rewrite(built, {"format": 3})
    with pytest.raises(nojit.IncompatibleBundleError, match="upgrade nojit"):
        load(built.out)
