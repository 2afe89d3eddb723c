"""What `load` refuses, and that nothing compiles after it."""

import json
import pickle
import shutil
import sys
from types import SimpleNamespace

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


def plug_in(monkeypatch, folder, devices):
    for slot, (vendor, device) in enumerate(devices):
        (folder / str(slot)).mkdir(parents=True)
        (folder / str(slot) / "vendor").write_text(vendor + "\n")
        (folder / str(slot) / "device").write_text(device + "\n")
    monkeypatch.setattr(host, "PCI_DEVICES", folder)


@pytest.fixture
def tpu_host(monkeypatch, tmp_path):
    """Four stand-ins for v6e chips, good for choosing a target and no more."""
    chips = [SimpleNamespace(platform="tpu", device_kind="TPU v6 lite", id=at) for at in range(4)]
    real = jax.local_devices
    plug_in(monkeypatch, tmp_path / "pci", [("0x1ae0", "0x006f")])
    monkeypatch.setattr(host, "libtpu_version", lambda: "0.0.40")
    monkeypatch.setattr(jax, "local_devices", lambda backend: chips if backend == "tpu" else real(backend=backend))
    monkeypatch.setattr("nojit.xla.op.XlaOp", lambda name, entry, blobs, devices, check: devices)
    return chips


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


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        ("tpu:v6e", {"libtpu": "0.0.39"}, "built with libtpu 0.0.39, found libtpu 0.0.40"),
        ("tpu:v6e", {"jaxlib": "0.4.1"}, "built with jaxlib 0.4.1"),
        ("tpu:v5e", {"chip": "v5e"}, "built for a TPU v5e, found a v6e"),
        ("tpu:v6e:2x4", {}, "built for a 2x4 slice of 8 devices, found 4"),
    ],
)
def test_a_tpu_refuses_what_was_not_built_for_it(tpu_host, rewrite, target, change, message):
    with pytest.raises(nojit.IncompatibleBundleError, match=message):
        nojit.load(rewrite({target: fingerprint.take("v6e") | change, "cpu": fingerprint.take(None)}))


def test_a_tpu_host_prefers_its_own_slice(tpu_host, rewrite):
    tpu = fingerprint.take("v6e")
    folder = rewrite({"cpu": fingerprint.take(None), "tpu:v6e": tpu, "tpu:v6e:2x2": tpu, "tpu:v6e:2x4": tpu})
    bundle = nojit.load(folder, device="tpu:3")
    assert (bundle.target, bundle["toy/store"]) == ("tpu:v6e:2x2", [tpu_host[3]])
    assert nojit.load(folder, device="cpu").target == nojit.load(folder, target="cpu").target == "cpu"


def test_a_tpu_that_cannot_be_opened_is_reported(tpu_host, rewrite, monkeypatch):
    def fail(backend):
        raise RuntimeError("no such back end")

    folder = rewrite({"cpu": fingerprint.take(None), "tpu:v6e": fingerprint.take("v6e")})
    monkeypatch.setattr(jax, "local_devices", fail)
    monkeypatch.setattr(host, "libtpu_version", lambda: None)
    with pytest.raises(nojit.IncompatibleBundleError, match=r"no such back end.*nojit\[tpu\]"):
        nojit.load(folder)


def test_a_cloud_machine_without_a_tpu_serves_from_its_cpu(rewrite, monkeypatch, tmp_path):
    plug_in(monkeypatch, tmp_path / "pci", [("0x1ae0", "0x0042"), ("0x8086", "0x006f")])
    assert nojit.load(rewrite({"cpu": fingerprint.take(None), "tpu:v6e": {}})).target == "cpu"


def test_tpus_are_recognised_as_jax_recognises_them():
    from jax._src.hardware_utils import _TPU_PCI_DEVICE_IDS
    from jax._src.pallas.mosaic.tpu_info import chip_version_from_device_kind

    from nojit.xla.chips import CHIPS

    assert {_TPU_PCI_DEVICE_IDS[pci].name.removeprefix("tpu") for pci in host._TPU_PCI_IDS} == set(CHIPS)
    for name, chip in CHIPS.items():
        for version in map(chip_version_from_device_kind, chip.kinds):
            assert version.value == name
            assert version.supports_megacore == (chip.cores_per_device == 2)
            assert version.num_physical_tensor_cores_per_chip == chip.cores_per_device * chip.devices_per_chip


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
