"""A fresh server has never lowered a call to LAPACK, so JAX has not set it up."""

from importlib.metadata import requires

import pytest

import nojit
from nojit.xla import custom_calls, jax_private
from support.xla_ops import run_script, specs_of, write_bundle

SERVER = """
import sys, nojit, numpy as np
op = nojit.load(sys.argv[1])["toy/op"]
print(np.asarray(op(np.diag(np.float32([2, 4, 8])), np.full((1, 3), 8, np.float32))).round(3).tolist())
"""


def bundle_of(folder, name):
    return write_bundle(folder, specs_of(folder, {"op": f'kernel = "support.linalg_ops:{name}"\nbuckets.rows = 4'}))


@pytest.mark.parametrize(
    ("name", "row"), [("SOLVE", [4.0, 2.0, 1.0]), ("PIVOTED_QR", [16.0, 32.0, 64.0]), ("SPARSE", [16.0, 32.0, 64.0])]
)
def test_the_routines_in_jaxlib_are_served(tmp_path, name, row):
    if name == "SPARSE":
        pytest.importorskip("scipy")
    assert run_script(SERVER, bundle_of(tmp_path, name)) == f"[{row}]\n"


def test_every_routine_in_jaxlib_is_recognized():
    names = jax_private.cpu_custom_calls()
    unknown = {name for name in names if not any(each.fullmatch(name.encode()) for each in custom_calls._LIBRARIES)}
    assert "lapack_sgetrf_ffi" in names
    assert unknown <= {"tridiagonal_solve_perturbed_ffi"}  # `import jax` registers it, and it needs no LAPACK


def test_a_routine_that_this_jaxlib_lacks_is_refused_by_load(tmp_path, monkeypatch):
    folder, names = bundle_of(tmp_path, "SOLVE"), jax_private.cpu_custom_calls()
    monkeypatch.setattr(jax_private, "cpu_custom_calls", lambda: names - {"lapack_strsm_ffi"})
    with pytest.raises(nojit.IncompatibleBundleError, match="toy/op calls lapack_strsm_ffi, which this jaxlib lacks"):
        nojit.load(folder)


@pytest.mark.skipif(
    not any(each.startswith("scipy") for each in requires("jaxlib")), reason="jaxlib has its own LAPACK"
)
def test_only_an_op_that_calls_lapack_needs_scipy(tmp_path, toy_folder):
    script = """
import sys, jax, nojit
sys.modules["scipy.linalg.cython_blas"] = sys.modules["scipy.linalg"] = None
nojit.load(sys.argv[1])
try:
    nojit.load(sys.argv[2])
except nojit.IncompatibleBundleError as error:
    print(error)
"""
    printed = run_script(script, toy_folder, bundle_of(tmp_path, "SOLVE"))
    assert printed.startswith("toy/op calls lapack_sgetrf_ffi, which cannot be loaded")


def test_any_other_routine_is_refused_by_the_build(tmp_path):
    with pytest.raises(ValueError, match="my_own_routine"):
        bundle_of(tmp_path, "OWN")
