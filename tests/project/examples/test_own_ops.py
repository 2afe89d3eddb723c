"""What an author gets without writing it: pytrees, examples, comparisons and a sound build cache."""

import dataclasses
import types

import jax
import numpy as np
import pytest

import nojit
from nojit_aot.authoring import defaults
from nojit_aot.backends.xla.compile import export_variant
from nojit_aot.build import build
from nojit_aot.errors import BuildError
from nojit_aot.verify import verify
from support import steps
from support.bundles import OP_NAME, build_bundle, write_spec

pytestmark = pytest.mark.xdist_group("own-ops")

NAN, INF = float("nan"), float("inf")


def spec_of(folder, name):
    return write_spec(folder, "cpu", f"{steps.__name__}:{name}", {"rows": 8})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("step")
    return build_bundle(root, spec_of(root, "STEP"))


@pytest.fixture
def given():
    layers = [{"scale": np.full(4, at, np.float32)} for at in range(11)]
    state = steps.State(np.ones(4, np.float32), np.array(1, np.int32))
    return {"layers": layers, "x": np.arange(12, dtype=np.float32).reshape(3, 4), "state": state}


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit], ids=["eager", "jit"])
def test_pytrees_go_in_and_come_back(folder, given, wrap):
    found = wrap(nojit.load(folder, target="cpu")[OP_NAME])(*given.values(), shift=0.5)
    jax.tree.map(np.testing.assert_array_equal, found, steps.compute(None, **given, shift=0.5))


def test_a_donated_tree_comes_back_in_the_callers_containers(folder, given):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Mine:
        count: object
        total: object

    step = nojit.load(folder, target="cpu")[OP_NAME]
    before = step.place("state", Mine(**given["state"]._asdict()))
    _, after = step(**given | {"state": before})
    assert (type(after), int(after.count), before.total.is_deleted()) == (Mine, 2, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": {"total": np.ones(4, np.float32)}}, r"model/op: state\.count is missing"),
        ({"state": {"totl": 0}}, r"there is no argument 'state\.totl'; did you mean 'state\.total'"),
        ({"layer": []}, "there is no argument 'layer'; did you mean 'layers'"),
        ({"x": types.SimpleNamespace()}, "x: expected a NumPy or JAX array"),
    ],
)
def test_a_wrong_tree_is_named_by_its_path(folder, given, change, message):
    with pytest.raises(nojit.ArgumentError, match=message):
        nojit.load(folder, target="cpu")[OP_NAME](**given | change)


def test_a_step_verifies_on_an_example_that_gives_only_its_integers(folder):
    assert [(finding.status, finding.detail) for finding in verify(folder)][1:] == [("ok", "")]


def test_integers_are_never_made_up(tmp_path):
    spec = spec_of(tmp_path, "NO_EXAMPLE")
    with pytest.raises(BuildError, match=r"state\.count is int32.*example="):
        spec.op.arguments(spec.params, {"rows": 2}, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MISSPELT", "donate: there is no argument 'stat'; did you mean 'state'"),
        ("SHORT", r"differ in the leaves trace\.doubled, trace\.each\.0"),
        ("WRONG_INLINE", r"xla_ops:pairs: starts: expected int32 \[rows\]"),
    ],
)
def test_a_mistake_in_a_step_is_named(tmp_path, name, message):
    spec = spec_of(tmp_path, name)
    with pytest.raises((BuildError, ValueError), match=message):
        export_variant(spec, next(spec.variants()))


def test_a_kernel_in_place_of_its_host_function_is_refused():
    with pytest.raises(TypeError, match="a back end is a plain function"):
        dataclasses.replace(steps.STEP, xla=jax.jit(steps.step))


def test_an_edit_to_a_back_end_given_as_a_function_is_built(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_op.py").write_text(
        "from nojit_aot import Array, Op, Signature\n"
        "from own_function import function\n"
        "X = (Array('x', 'float32', ('rows',)),)\n"
        "OP = Op(axes=('rows',), signature=lambda params: Signature(X, X), xla=function, sources=('own_op',))\n"
    )
    found = []
    for factor in (2, 3, 3):
        (tmp_path / "own_function.py").write_text(f"def function(xla, params, x):\n    return (x * {factor},)\n")
        built = build(
            [write_spec(tmp_path, "cpu", "own_op:OP", {"rows": 1})], tmp_path / "out", cache=tmp_path / "cache"
        )
        found.append((built.traced, int(nojit.load(tmp_path / "out")[OP_NAME](np.ones(1, np.float32))[0])))
    assert found == [(1, 2), (1, 3), (0, 3)]


@pytest.mark.parametrize(
    ("dtype", "found", "expected", "problem"),
    [
        ("float32", [1, NAN, -INF, 0], [1 + 1e-6, NAN, -INF, 0], None),
        ("float32", [], [], None),
        ("float32", 0, 0, None),
        ("bfloat16", [1, 2], [1.005, 2.01], None),
        ("float32", [1, 2], [1.00005, 2.0001], "the relative error is 5e-05"),
        ("float32", [1, NAN], [1, 2], "at [1], expected 2.0, found nan"),
        ("float32", [1, 2], [1, NAN], "at [1], expected nan, found 2.0"),
        ("float32", [INF, INF], [INF, -INF], "at [1]"),
        ("bfloat16", [1] * 10**5 + [0], [1] * (10**5 + 1), "at [100000]"),
        ("int32", [1, 10**6], [1, 10**6 + 1], "at [1]"),
        ("float32", [1, 1], [1], "expected the shape [1], found [2]"),
    ],
)
def test_the_default_comparison(dtype, found, expected, problem):
    verdict = defaults.compare(None, "out", np.array(found, dtype), np.array(expected))
    assert verdict is None if problem is None else problem in verdict
