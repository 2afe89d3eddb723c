"""Placed trees go to JAX's dispatch unopened. Every check must still hold for a call that follows a good one."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nojit
from nojit.xla import dispatch
from support.weights_op import compute, example
from support.xla_ops import compiles, specs_of, write_bundle

Backwards = collections.namedtuple("Backwards", "c b a")
Swapped = collections.namedtuple("Swapped", "second first")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return write_bundle(folder, specs_of(folder, {"step": 'kernel = "support.weights_op:STEP"\nbuckets.rows = [3, 8]'}))


@pytest.fixture
def step(folder):
    """The op, after a call with placed trees."""
    step = nojit.load(folder)["toy/step"]
    step(**placed(step))
    return step


def placed(step):
    return {name: step.place(name, tree) for name, tree in example().items()}


def assert_right(found):
    jax.tree.map(np.testing.assert_array_equal, found, compute(None, **example()))


def test_python_looks_at_no_placed_leaf(step, monkeypatch):
    given, seen = placed(step), []
    traits = dispatch._TRAITS[kind := type(given["x"])]
    monkeypatch.setitem(dispatch._TRAITS, kind, lambda leaf: seen.append(leaf) or traits(leaf))
    monkeypatch.setattr(dispatch.placement, "is_placed", lambda *_: pytest.fail("a tree was checked again"))
    assert_right(step(**given))
    assert [leaf is given["x"] for leaf in seen] == [True]
    assert given["caches"]["first"].is_deleted()
    assert step.stats()["hits"] == 2


def test_no_weights_are_kept_alive(step):
    given = placed(step)
    jax.block_until_ready(step(**given | {"x": np.ones((7, 4), np.float32)}))
    weight = weakref.ref(given.pop("weights")["a"])
    gc.collect()
    assert weight() is None


def test_other_containers_and_placements_take_turns(step):
    with compiles() as events:
        for _ in range(2):
            given = placed(step)
            out, caches = step(Backwards(**given["weights"]), given["x"], Swapped(**given["caches"]))
            assert_right((out, caches._asdict()))
            assert_right(step(**placed(step)))
            assert_right(step(**example()))
            assert_right(step(**jax.device_put(example())))
    assert not events


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.zeros(4)}, r"weights\.b: expected the dtype float32, found float64"),
        ({"b": jnp.zeros(4, jnp.int32)}, r"weights\.b: expected the dtype float32, found int32"),
        ({"b": jnp.zeros(5)}, r"weights\.b: expected float32 \[4\]"),
        ({"b": 1.0}, r"weights\.b: expected a NumPy or JAX array"),
        ({"b": "text"}, r"weights\.b: expected a NumPy or JAX array"),
        ({"b": None}, r"weights\.b is missing"),
        ({"b": None, "bb": jnp.zeros(4)}, r"there is no argument 'weights\.bb'"),
    ],
)
def test_a_wrong_leaf_is_named(step, change, message):
    given = placed(step)
    for _ in range(2):
        with pytest.raises(nojit.ArgumentError, match=message):
            step(**given | {"weights": given["weights"] | change})
    assert_right(step(**given))


def test_a_wrong_call_is_named(step):
    weights, x, caches = placed(step).values()
    with pytest.raises(nojit.ArgumentError, match="weights is missing"):
        step(x=x, caches=caches)
    with pytest.raises(nojit.ArgumentError, match="x is given twice"):
        step(weights, x, caches, x=x)
    with pytest.raises(nojit.ArgumentError, match="at most 3 arguments"):
        step(weights, x, caches, x)


def test_a_consumed_or_repeated_leaf_is_named_and_the_rest_are_kept(step):
    weights, x, old = placed(step).values()
    step(weights, x, old)
    caches = placed(step)["caches"]
    for arguments, message in [
        ((weights, x, caches | {"second": old["second"]}), r"caches\.second: this .* has been deleted"),
        ((weights, x, caches | {"second": caches["first"]}), r"caches\.second is .* cannot also be caches\.first"),
        ((weights | {"b": caches["second"]}, x, caches), r"caches\.second is .* cannot also be weights\.b"),
    ]:
        with pytest.raises(nojit.ArgumentError, match=message):
            step(*arguments)
    assert_right(step(weights, x, caches))
