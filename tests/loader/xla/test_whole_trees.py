"""Placed trees go to JAX's dispatch unopened. Every check must still hold for a call that follows a good one."""

import collections
import functools
import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nojit
from nojit.xla import dispatch, routes
from support.weights_op import compute, example
from support.xla_ops import compiles, specs_of, write_bundle

Backwards = collections.namedtuple("Backwards", "c b a")
Swapped = collections.namedtuple("Swapped", "second first")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    tables = {
        "step": 'kernel = "support.weights_op:STEP"\nbuckets.rows = [3, 8]',
        "static": 'kernel = "support.weights_op:STATIC"\nwidth = 3\nbuckets.rows = 4',
        "scalars": 'kernel = "support.weights_op:SCALAR_TREES"\nbuckets.rows = 4',
    }
    return write_bundle(folder, specs_of(folder, tables))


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
    for module in dispatch.placement, routes:
        monkeypatch.setattr(module, "is_placed", lambda *_: pytest.fail("a tree was checked again"))
    assert_right(step(**given))
    assert [leaf is given["x"] for leaf in seen] == [True]
    assert given["caches"]["first"].is_deleted()
    assert step.stats()["hits"] == 2


def test_a_call_of_new_sizes_checks_no_placed_leaf(step, monkeypatch):
    given, checked, as_arrays = placed(step), [], dispatch.as_arrays
    monkeypatch.setattr(dispatch, "as_arrays", lambda *call: checked.append(list(call[1])) or as_arrays(*call))
    batch = {"x": np.ones((2, 4), np.float32)}
    jax.tree.map(np.testing.assert_array_equal, step(**given | batch), compute(None, **example() | batch))
    assert checked == [["x"]]


def test_a_tree_that_is_placed_later_is_then_passed_whole(folder, monkeypatch):
    step = nojit.load(folder)["toy/step"]
    step(**placed(step) | {"weights": example()["weights"]})
    step(**placed(step))
    monkeypatch.setattr(dispatch, "_traits", lambda leaf: pytest.fail("a tree was opened"))
    assert_right(step(**placed(step)))


def test_trees_may_change_places_between_calls(step):
    for order in itertools.permutations(example()):
        given = placed(step)
        assert_right(step(**{name: given[name] for name in order}))


def test_a_static_size_of_a_whole_tree_still_binds_the_other_arguments(folder):
    step, ones = nojit.load(folder)["toy/static"], functools.partial(np.ones, dtype=np.float32)
    weights = step.place("weights", {"a": np.float32([1, 2, 3]), "b": ones(3)})
    for column in range(3):
        np.testing.assert_array_equal(step(weights, ones(column + 1), ones(4), column), [column + 3] * (column + 1))
    with pytest.raises(nojit.ArgumentError, match="column: expected 0 to 2"):
        step(weights, ones(2), ones(4), 3)
    with pytest.raises(nojit.NoBucketError, match="width = 4"):
        step(step.place("weights", dict.fromkeys("ab", ones(4))), ones(2), ones(5), 0)


def test_a_scalar_in_a_tree_is_passed_in_that_tree(folder):
    step, batch = nojit.load(folder)["toy/scalars"], {"x": np.ones(2, np.float32), "scale": 3.0}
    np.testing.assert_array_equal(step(batch, 10.0), [13, 13])
    np.testing.assert_array_equal(step(batch, 10.0, {"a": 5, "b": 1}), [17, 17])


def test_a_numpy_array_may_be_reused_once_it_is_placed(step):
    memory = np.ones(64, np.float32)
    staging = memory[-memory.ctypes.data % 64 // 4 :][:4]  # XLA takes memory of this alignment without a copy
    weights = step.place("weights", {"a": staging})
    staging[:] = 7
    np.testing.assert_array_equal(weights["a"], np.ones(4))
    with pytest.raises(nojit.ArgumentError, match=r"toy/step: weights\.a: "):
        step.place("weights", {"a": "text"})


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
    for x in given["x"], given["x"], np.ones((2, 4), np.float32):
        with pytest.raises(nojit.ArgumentError, match=message):
            step(**given | {"weights": given["weights"] | change, "x": x})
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
