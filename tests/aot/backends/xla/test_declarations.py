"""What a step declares, and the settings that it relies on, reach the bundle or stop the build."""

import jax
import numpy as np
import pytest

import nojit
from nojit_aot.backends.xla import jobs
from nojit_aot.errors import BuildError
from support.bundles import OP_NAME, write_spec
from support.xla_ops import write_bundle


def spec_of(folder, name, target="cpu"):
    return write_spec(folder, target, f"support.declared_ops:{name}", {"rows": 4})


def load(folder, name):
    return nojit.load(write_bundle(folder, [spec_of(folder, name)]))[OP_NAME]


def test_pads_and_bounds_may_be_bools_or_numpy_scalars(tmp_path):
    found = load(tmp_path, "NUMPY_NUMBERS")(np.float32([-3, -1]), np.ones(2, bool), np.int32([7, 8]))
    np.testing.assert_array_equal(found, [3, 7])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BOOL_SCALAR", r"cannot hold the signature of .*scalars\.0\.dtype: unknown value 'bool'"),
        ("TYPE_FOR_DTYPE", r"cannot hold the signature of .*arrays\.0\.dtype: expected a string"),
        ("NO_SUCH_SPLIT", "cannot hold the signature of .*: x has no dimension 1 to split"),
        ("DONATED_SCALAR", r'count is returned, so it cannot be a Scalar; use Leaf\("int32", \(\)\)'),
        ("LEAF_AND_PARENT", r"out\.a is both a leaf and the parent of out\.a\.b"),
        ("PYTHON_RESULT", r"found float32\[4\], a float"),
    ],
)
def test_what_a_bundle_cannot_hold_is_refused_before_it_compiles(tmp_path, name, message):
    with pytest.raises(BuildError, match=message):
        jobs.trace(spec_of(tmp_path, name))


def test_64_bit_mode_must_be_set_inside_the_function(tmp_path):
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match=r"would be truncated; put `with jax\.enable_x64"):
            jobs.trace(spec_of(tmp_path, "WIDE"))
        step = load(tmp_path, "OWN_WIDE")
    np.testing.assert_array_equal(step(np.float32([2**20])), [2**8])


def test_a_tpus_matmul_precision_must_be_set_inside_the_function(tmp_path):
    with jax.default_matmul_precision("highest"):
        with pytest.raises(BuildError, match=r'to bfloat16; put `with jax\.default_matmul_precision\("highest"\)'):
            jobs.trace(spec_of(tmp_path, "PRODUCT", "tpu:v6e"))
        jobs.trace(spec_of(tmp_path, "PRODUCT"))  # a CPU rounds no operand
        export = jobs.trace(spec_of(tmp_path, "OWN_PRODUCT", "tpu:v6e")).content
    assert "HIGHEST" in jax.export.deserialize(bytearray(export)).mlir_module()
