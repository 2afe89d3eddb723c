"""What `load` refuses, and that nothing compiles after it."""

import json
import pickle
import shutil
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nojit
from nojit.format.index import INDEX_NAME
from nojit.xla import fingerprint, host
from support.bundles import rewrite_index
from support.executables import compile_variant
from support.xla_ops import TABLES, compiles, run_script, specs_of, store_example, store_reference, write_bundle


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda *_: pytest.fail("an executable was deserialized"))


@pytest.fixture
def rewrite(toy_folder, tmp_path):
    """A copy of the toy bundle whose targets have these fingerprints."""

    def write(fingerprints):
        folder = shutil.copytree(toy_folder, tmp_path / "copy", dirs_exist_ok=True)
        index = json.loads((folder / INDEX_NAME).read_text())
        cpu = index["targets"]["cpu"]
        index["targets"] = {name: cpu | {"fingerprint": built} for name, built in fingerprints.items()}
        rewrite_index(folder, index)
        return folder

    return write


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jaxlib": "0.4.1"}, f"built with jaxlib 0.4.1, found jaxlib {jax.__version__}"),
        ({"jax": "0.4.1"}, "built with jax 0.4.1, found jax"),
        ({"machine": "linux s390x"}, "built with machine linux s390x, found"),
        ({"cpu_features": "avx4096"}, "built for a CPU with avx4096, which this one lacks"),
    ],
)
def test_another_toolchain_or_cpu_is_refused(rewrite, no_unpickling, change, message):
    with pytest.raises(nojit.IncompatibleBundleError, match=message):
        nojit.load(rewrite({"cpu": fingerprint.take(None) | change})).preload()


def test_allow_compile_falls_back_to_the_modules(rewrite, no_unpickling):
    store = nojit.load(rewrite({"cpu": fingerprint.take(None) | {"jaxlib": "0.4.1"}}), allow_compile=True)["toy/store"]
    example = store_example(3, 2)
    assert_array_equal(store(**example)[0], store_reference(**example)[0])


def test_a_cpu_with_more_features_will_do(rewrite):
    assert nojit.load(rewrite({"cpu": fingerprint.take(None) | {"cpu_features": ""}})).target == "cpu"


def test_cpu_features_are_instruction_sets_alone(monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("processor\t: 0\nflags\t\t: fpu hypervisor smep avx512f gfni ibrs\n")
    monkeypatch.setattr(host, "CPU_INFO", tmp_path / "cpuinfo")
    assert host.cpu_features() == {"avx512f", "gfni"}


def test_a_changed_executable_is_never_unpickled(rewrite, no_unpickling):
    folder = rewrite({"cpu": fingerprint.take(None)})
    blob = json.loads((folder / INDEX_NAME).read_text())["targets"]["cpu"]["ops"]["toy/store"]["variants"][0][
        "executable"
    ]
    (folder / "blobs" / blob["sha256"]).write_bytes(pickle.dumps("something else"))
    with pytest.raises(nojit.CorruptBundleError, match=blob["sha256"]):
        nojit.load(folder).preload()


def test_finding_no_tpu_imports_no_jax(rewrite, tmp_path):
    script = """
import pathlib, sys, nojit, nojit.xla.host
nojit.xla.host.PCI_DEVICES = pathlib.Path(sys.argv[2])
try:
    nojit.load(sys.argv[1])
except nojit.IncompatibleBundleError as error:
    print(error, {"jax", "libtpu"} & set(sys.modules))
"""
    assert "this machine has no TPU set()" in run_script(script, rewrite({"tpu:v6e": {}}), tmp_path / "pci")


def test_a_missing_jax_names_the_extra(toy_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(nojit.IncompatibleBundleError, match=r"nojit\[jax\]"):
        nojit.load(toy_folder)


def test_modules_alone_compile_only_by_leave_and_only_while_loading(tmp_path):
    specs = specs_of(tmp_path, {"store": TABLES["store"]})
    write_bundle(tmp_path, specs, lambda *job: (compile_variant(*job)[0], None))
    with pytest.raises(nojit.IncompatibleBundleError, match=r"--lower-only.*allow_compile=True"):
        nojit.load(tmp_path)
    with compiles() as loading:
        store = nojit.load(tmp_path, allow_compile=True)["toy/store"]
    with compiles() as serving:
        for example in (store_example(3, 2), store_example(8, 3)):
            assert_array_equal(store(**example)[0], store_reference(**example)[0])
    assert loading
    assert not serving


def test_nothing_compiles_after_load(toy_folder):
    jax.clear_caches()
    with compiles() as events:
        bundle = nojit.load(toy_folder, check=True)
        for rows in range(9):
            for convert in (np.array, jax.device_put):
                example = store_example(rows, 1 + rows % 3)
                example["table"] = example["table"].ravel()
                bundle["toy/store"](*map(convert, example.values()), scale=rows / 2)
                bundle["toy/double"](convert(np.ones((rows, 128), np.float32)))
                bundle["toy/pairs"](convert(np.ones(rows, np.int32)), rows // 2)
            bundle["toy/halve"](np.arange(rows % 5))
    assert not events
