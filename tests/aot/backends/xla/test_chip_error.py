"""`verify` allows a TPU the error that JAX documents for it, and no more. The errors here are simulated on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nojit_aot import TPU_CHIPS
from nojit_aot.authoring.targets import parse_target
from nojit_aot.backends import backend_of
from nojit_aot.backends.xla.chip_error import chip_error
from nojit_aot.backends.xla.jit import Jit
from nojit_aot.verify import parity
from support.xla_ops import ATTENTION, specs_of

ULP = 2.0**-23


def allowance(spec, target):
    spec = dataclasses.replace(spec, target=parse_target(target))
    return backend_of(spec.target.platform).hardware_error(spec, next(spec.variants()))


def with_error(function, ulps):
    """Return `function` with all of this error, up or down by a bit of its argument."""

    def inexact(x):
        is_odd = jax.lax.bitcast_convert_type(jnp.float32(x), jnp.int32) & 1
        return function(x) * jnp.where(is_odd, 1 + ulps * ULP, 1 - ulps * ULP)

    return inexact


def test_only_what_a_function_computes_in_float32_counts():
    def error(function, dtype="float32", chip="v5e"):
        return chip_error(chip, jax.make_jaxpr(function)(np.ones((2, 2), dtype)).jaxpr)

    assert error(lambda x: (jnp.log(x), x + x)[1]) == error(jnp.tanh, "bfloat16") == 0
    assert error(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x), x)) == 2 * 1365.5 * ULP
    assert error(lambda x: jnp.dot(x, x, precision="highest")) == 0 < error(lambda x: x @ x)
    assert all(error(jnp.exp, chip=chip) for chip in TPU_CHIPS)


def test_attention_with_a_v5es_errors(tmp_path, monkeypatch):
    table = ATTENTION.replace("bfloat16", "float32") + "logits_soft_cap = 5.0\nreturn_lse = true"
    (spec,) = specs_of(tmp_path, {"op": table})
    variant = next(spec.variants())
    v5e, v6e, cpu = (allowance(spec, target) for target in ("tpu:v5e", "tpu:v6e", "cpu"))
    assert 0 == cpu < v6e < 2e-5 < v5e < 2e-3
    for name, ulps in {"exp": 116, "tanh": 1365, "log": 4030}.items():
        monkeypatch.setattr(jnp, name, with_error(getattr(jnp, name), ulps))
    arguments = spec.op.arguments(spec.params, variant.bucket | variant.static, np.random.default_rng(0))
    out, cache, lse = Jit(spec, variant, quick=True).run(arguments)

    def wrong(results, error):
        problems = parity.disagreements(spec, lambda _: results, lambda _: results, arguments, error)
        return [problem.split()[0] for problem in problems]

    assert wrong((out, cache, lse), v5e) == []
    assert wrong((out, cache, lse), v6e) == wrong((out, cache, lse), cpu) == ["out", "lse"]
    assert wrong((out * 1.003, np.nextafter(cache, 9), lse * np.nan), v5e) == ["out", "kv_cache", "lse"]


@pytest.mark.parametrize("target", ["tpu:v4", "tpu:v5e"])
def test_a_log_that_no_result_needs_allows_nothing(tmp_path, target):
    (spec,) = specs_of(tmp_path, {"op": ATTENTION.replace("bfloat16", "float32")})
    assert allowance(spec, target) == 2 * (116 + 198) * ULP
