"""Scalars that are bucket axes, or that sizes bound."""

import dataclasses

import jax
import numpy as np
import pytest

import nojit
from nojit.binding import bind
from nojit_aot.verify import parity, verify
from support.bundles import OP_NAME, build_bundle, write_spec
from support.executables import compile_variant
from support.xla_ops import write_bundle

ZERO = np.zeros((), np.float32)


def ramp_spec(folder, name):
    return write_spec(folder, "cpu", f"support.scalar_ops:{name}", {"length": [2, 8, 16]})


@pytest.mark.parametrize("name", ["RAMP", "BOUNDED_RAMP"])
def test_a_scalar_axis_is_built_at_each_bucket_and_verifies(tmp_path, name):
    folder = build_bundle(tmp_path, ramp_spec(tmp_path, name))
    ramp = nojit.load(folder)[OP_NAME]
    for length in (3, 8, 9, 12):
        np.testing.assert_array_equal(ramp(ZERO, length), np.arange(length))
    with pytest.raises(nojit.ArgumentError, match="-1"):
        ramp(ZERO, -1)
    assert [(finding.status, finding.detail) for finding in verify(folder)][1:] == [("ok", "")] * 3


def test_a_bundle_that_traced_the_scalar_at_its_upper_bound_still_runs(tmp_path):
    def at_64(spec, variant, lower_only):
        return compile_variant(spec, dataclasses.replace(variant, bucket={"length": 64}), lower_only)

    ramp = nojit.load(write_bundle(tmp_path, [ramp_spec(tmp_path, "OLD_RAMP")], at_64))[OP_NAME]
    for call in (ramp, jax.jit(ramp, static_argnums=1)):
        np.testing.assert_array_equal(call(ZERO, 5), np.arange(5))


def test_scalars_may_be_bounded_by_a_free_size(tmp_path):
    spec = write_spec(tmp_path, "cuda:sm80", "support.scalar_ops:FIRST_COLUMNS", {"rows": 8})
    (variant,), rng = spec.variants(), np.random.default_rng(0)
    assert parity.example_bytes(spec, variant) == parity.MAX_EXAMPLE_BYTES
    examples = [spec.op.arguments(spec.params, sizes, rng) for sizes in parity.edge_sizes(spec, variant, rng)]
    assert [bind(spec.signature, example)["columns"] for example in examples] == [67] * 3
