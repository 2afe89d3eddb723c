"""The leaves of real models: 4-bit weights, typed PRNG keys and Flax's state."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import nojit
from nojit_aot import Array, Leaf, Op, Signature, Target, jax_step
from nojit_aot.backends.xla.inline import XlaTracing
from nojit_aot.build import build
from nojit_aot.errors import BuildError
from nojit_aot.verify import verify
from support import leaf_ops
from support.xla_ops import compiles, specs_of

pytestmark = pytest.mark.xdist_group("leaves")


def build_and_verify(folder, *names):
    tables = {name.lower(): f'kernel = "support.leaf_ops:{name}"\nbuckets.rows = 4' for name in names}
    specs = [spec for target in ("cpu", "tpu:v6e") for spec in specs_of(folder, tables, target)]
    build(specs, folder / "bundle", lower_only=True)
    assert [finding.status for finding in verify(folder / "bundle", ["cpu"])] == ["ok"] * (1 + len(names))
    return nojit.load(folder / "bundle", target="cpu")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build_and_verify(tmp_path_factory.mktemp("leaves"), "QUANTIZED", "KEYS")


def assert_same_keys(found, expected):
    assert jax.tree.map(lambda key: key.dtype, found) == jax.tree.map(lambda key: key.dtype, expected)
    jax.tree.map(assert_array_equal, *(jax.tree.map(jax.random.key_data, keys) for keys in (found, expected)))


def test_narrow_weights(bundle):
    step, x = bundle["toy/quantized"], np.arange(18, dtype=np.float32).reshape(3, 6)
    values = {"int4": range(-8, 8), "uint4": range(16), "float4_e2m1fn": [-6, 0.5, 1.5, 3], "float8_e8m0fnu": [0.25, 8]}
    weights = {name: np.resize(list(each), (6, 3)).astype(name) for name, each in values.items()}
    expected = {name: x @ np.resize(list(each), (6, 3)) for name, each in values.items()}
    with compiles() as events:
        for given in weights, step.place("weights", weights):
            jax.tree.map(assert_array_equal, step(given, x), expected)
    assert not events
    jax.tree.map(assert_array_equal, jax.jit(step)(weights, x), expected)
    with pytest.raises(nojit.ArgumentError, match=r"weights\.int4: expected the dtype int4, found int8"):
        step(weights | {"int4": weights["int4"].astype(np.int8)}, x)


@pytest.mark.parametrize("rows", [3, 4])
def test_typed_keys_go_in_and_come_back(bundle, rows):
    step, seeds = bundle["toy/keys"], jax.random.split(jax.random.key(5), rows)
    state, expected_state = step.place("state", leaf_ops.keys(1)), leaf_ops.keys(1)
    for _ in range(3):
        expected, expected_state = leaf_ops.draw(None, seeds=seeds, state=expected_state)
        with compiles() as events:
            out, state = step(seeds, before := state)
        assert (events, before["rbg"].is_deleted()) == ([], True)
        assert_array_equal(out, expected)
        assert_same_keys(state, expected_state)
    found, expected = jax.jit(step)(seeds, state), leaf_ops.draw(None, seeds=seeds, state=state)
    assert_array_equal(found[0], expected[0])
    assert_same_keys(found[1], expected[1])
    # The same data, of another generator.
    other = jax.random.wrap_key_data(jax.random.key_data(state["rbg"]), impl="unsafe_rbg")
    with pytest.raises(nojit.ArgumentError, match=r"state\.rbg: expected a rbg key, found a unsafe_rbg one"):
        step(seeds, state | {"rbg": other})


def test_the_state_of_a_flax_module(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError, reason="Flax may trail the newest JAX")
    step, stock = build_and_verify(tmp_path, "FLAX")["toy/flax"], leaf_ops.flax_model(3)
    graph, weights, state = nnx.split(leaf_ops.flax_model(3), nnx.Param, ...)
    weights, x = step.place("weights", weights), np.ones((3, 6), np.float32)
    for _ in range(3):
        with compiles() as events:
            out, state = step(weights, state, x)
        assert not events
        assert_allclose(out, stock(x), atol=1e-5)
    assert nnx.merge(graph, weights, state).calls[...] == 3


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (jax.ShapeDtypeStruct((2,), "complex64"), "found 'complex64'"),
        (Leaf("float33", (2,)), "float33"),
        (0.5, "found a float; declare it as a Leaf or a Scalar"),
        (Leaf("float32", (2,), partition="model"), "expected a PartitionSpec"),
        (Leaf("float32", (2,), partition=P(None, "model")), "fewer dimensions"),
    ],
)
def test_an_unsupported_leaf_is_refused_by_its_path(leaf, message):
    step = jax_step(lambda: None, arguments=lambda _: {"state": {"layers": [leaf]}}, axes=())
    with pytest.raises(BuildError, match=rf"state\.layers\.0 is not a leaf that a bundle can hold: .*{message}"):
        step.signature(None)


def test_cuda_refuses_4_bit_arrays(tmp_path):
    from nojit_aot.backends.cuda.trace import trace

    (spec,) = specs_of(tmp_path, {"op": 'kernel = "support.leaf_ops:QUANTIZED_ON_CUDA"\nbuckets.rows = 4'}, "cuda:sm90")
    with pytest.raises(BuildError, match=r"weights\.float4_e2m1fn is float4_e2m1fn, which only tpu and cpu take"):
        trace(spec, {"rows": 4})


def test_two_leaves_with_one_path_are_refused():
    step = jax_step(lambda: None, arguments=lambda _: {"w": {"a.b": leaf_ops.X, "a": {"b": leaf_ops.X}}}, axes=())
    with pytest.raises(BuildError, match=r"w\.a\.b is the path of 2 leaves"):
        step.signature(None)


@pytest.mark.parametrize("wrap", [lambda out: out, lambda out: (out,)], ids=["bare", "tuple"])
def test_a_single_result_may_be_bare_or_in_a_tuple(wrap):
    x, xla = np.ones((2, 6), np.float32), XlaTracing(Target("cpu"), {})
    signature = Signature((Array("x", "float32", ("rows", 6)),), (Array("out", "float32", ("rows", 6)),))
    op = Op(axes=("rows",), signature=lambda _: signature, xla=lambda xla, params, x: wrap(jax.numpy.add(x, x)))
    assert_array_equal(xla.inline(op, None, x=x), 2 * x)
    for nest in (lambda leaf: leaf), (lambda leaf: (leaf,)):
        step = jax_step(
            lambda xla, params, x, nest=nest: wrap(nest(x + x)),
            arguments=lambda _: {"x": leaf_ops.X},
            results=lambda _, nest=nest: {"out": nest(leaf_ops.X)},
            axes=("rows",),
        )
        assert_array_equal(xla.inline(step, None, x=x), 2 * x)
    two = dataclasses.replace(signature, results=(*signature.results, *signature.arrays))
    with pytest.raises(BuildError, match="to return a tuple"):
        xla.inline(dataclasses.replace(op, signature=lambda _: two, xla=lambda xla, params, x: x), None, x=x)
