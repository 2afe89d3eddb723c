"""What `load` does on a TPU host. CPU devices stand in for the chips, and `cpu` executables for theirs."""

import json
import shutil
from types import SimpleNamespace

import jax
import pytest
from numpy.testing import assert_array_equal

import nojit
from nojit.format.blobs import read_blob
from nojit.format.index import INDEX_NAME, Index
from nojit.xla import artifacts, fingerprint, host, runtime
from nojit.xla.chips import CHIPS, named_slice, slice_of
from nojit.xla.jax_private import load_executable
from support.bundles import rewrite_index
from support.xla_ops import compiles, store_example, store_reference

GOOGLE, ACCELERATOR, NETWORK = "0x1ae0", "0x120000", "0x020000"


def chips(x, y, hosts=1, kind="TPU v6 lite", cores=1):
    """What JAX's TPU devices say of themselves."""
    places = [(column, row, 0) for row in range(y) for column in range(x) for _ in range(cores)]
    return [
        SimpleNamespace(platform="tpu", device_kind=kind, id=at, coords=place, process_index=at * hosts // len(places))
        for at, place in enumerate(places)
    ]


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    def write(*devices):
        for slot, device in enumerate(devices):
            (folder := tmp_path / "pci" / str(slot)).mkdir(parents=True, exist_ok=True)
            for name, value in zip(("vendor", "device", "class"), device, strict=True):
                (folder / name).write_text(value + "\n")
        monkeypatch.setattr(host, "PCI_DEVICES", tmp_path / "pci")

    return write


@pytest.fixture
def serve_on(monkeypatch, plug_in):
    """Make this machine a host of these chips."""
    cpu = jax.devices("cpu")[0]
    plug_in((GOOGLE, "0x006f", ACCELERATOR))
    monkeypatch.setattr(host, "libtpu_version", lambda: "0.0.40")
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)

    def become(devices):
        monkeypatch.setattr(jax, "devices", lambda backend: [cpu] * len(devices))
        monkeypatch.setattr(jax, "local_devices", jax.devices)
        monkeypatch.setattr(runtime, "slice_of", lambda _: slice_of(devices))

    return become


@pytest.fixture
def built_for(toy_folder, tmp_path, serve_on):
    """Return a bundle with one op for `cpu` and for these targets, whose fingerprints have the `changes`."""

    def write(*targets, **changes):
        folder = shutil.copytree(toy_folder, tmp_path / "copy", dirs_exist_ok=True)
        cpu = (index := json.loads((folder / INDEX_NAME).read_text()))["targets"]["cpu"]
        tpu = {"fingerprint": fingerprint.take("v6e") | changes, "ops": {"toy/store": cpu["ops"]["toy/store"]}}
        index["targets"] |= dict.fromkeys(targets, tpu)
        rewrite_index(folder, index)
        return folder

    return write


def assert_serves_without_loading(bundle, monkeypatch):
    monkeypatch.setattr(artifacts, "load_executable", lambda *_: pytest.fail("a request loaded an executable"))
    with compiles() as events:
        for example in store_example(3, 2), store_example(8, 3):
            assert_array_equal(bundle["toy/store"](**example)[0], store_reference(**example)[0])
    assert not events


@pytest.mark.parametrize(
    ("devices", "target"),
    [(chips(1, 1), "tpu:v6e"), (chips(2, 2), "tpu:v6e:2x2"), (chips(2, 4), "tpu:v6e:2x4")],
    ids=["1x1", "2x2", "2x4"],
)
def test_a_host_takes_its_own_slice_and_loads_every_bucket(serve_on, built_for, monkeypatch, devices, target):
    serve_on(devices)
    folder = built_for("tpu:v6e", "tpu:v6e:2x2", "tpu:v6e:2x4")
    assert nojit.load(folder, device="cpu").target == nojit.load(folder, target="cpu").target == "cpu"
    with compiles() as events:
        bundle = nojit.load(folder)
    assert (bundle.target, events) == (target, [])
    assert_serves_without_loading(bundle, monkeypatch)


@pytest.mark.parametrize(
    ("devices", "target", "message"),
    [
        (chips(1, 1), "tpu:v5e", "built for a TPU v5e, found a v6e; add tpu:v6e to"),
        (chips(2, 2), "tpu:v6e:2x4", r"a 2x4 slice \(devices: 8, hosts: 1\), found a 2x2 .*add tpu:v6e:2x2 to"),
        (chips(4, 4, hosts=4), "tpu:v6e:2x2", r"found a 4x4 slice \(devices: 16, hosts: 4\); add tpu:v6e:4x4 to"),
        (chips(2, 2), "tpu:v6e:4x4", r"jax\.distributed\.initialize\(\) before"),
        (chips(2, 2) * 2, "tpu:v6e:2x2", "devices: 8.*no target has this arrangement"),
        (chips(1, 1, kind="TPU8i"), "tpu:v6e", "found a TPU8i, which this nojit does not know"),
    ],
)
def test_other_hardware_is_refused_even_with_allow_compile(serve_on, built_for, devices, target, message):
    serve_on(devices)
    with pytest.raises(nojit.IncompatibleBundleError, match=message):
        nojit.load(built_for(target), allow_compile=True)


@pytest.mark.parametrize(
    ("devices", "target", "changes", "device", "message"),
    [
        (chips(1, 1), "tpu:v6e", {"libtpu": "0.0.39"}, None, "built with libtpu 0.0.39, found libtpu 0.0.40"),
        (chips(1, 1), "tpu:v6e", {"jaxlib": "0.4.1"}, None, "built with jaxlib 0.4.1"),
        (chips(2, 2), "tpu:v6e", {}, None, "built for a 1x1 slice.*found a 2x2 slice.*add tpu:v6e:2x2 to"),
        (chips(2, 4, hosts=2), "tpu:v6e:2x4", {}, None, r"hosts: 1\), found a 2x4 slice \(devices: 8, hosts: 2\)"),
        (chips(2, 2), "tpu:v6e:2x2", {}, "tpu:3", "runs only on the devices that it was built for"),
    ],
)
def test_executables_that_do_not_fit_are_refused_or_compiled_again(
    serve_on, built_for, monkeypatch, caplog, devices, target, changes, device, message
):
    serve_on(devices)
    folder = built_for(target, **changes)
    monkeypatch.setattr(artifacts, "load_executable", lambda *_: pytest.fail("an executable was deserialized"))
    with pytest.raises(nojit.IncompatibleBundleError, match=f"{message}.*allow_compile=True"):
        nojit.load(folder, device=device)
    assert_serves_without_loading(nojit.load(folder, device=device, allow_compile=True), monkeypatch)
    assert f"compiling {target} while it loads" in caplog.text


def test_what_libtpu_refuses_fails_within_load(serve_on, built_for, monkeypatch):
    def refuse_with(status):
        def load(content, devices):
            raise jax.errors.JaxRuntimeError(status)

        monkeypatch.setattr(artifacts, "load_executable", load)

    serve_on(chips(1, 1))
    folder = built_for("tpu:v6e")
    refuse_with("RESOURCE_EXHAUSTED: no room")
    with pytest.raises(nojit.DeviceError, match=r"toy/store for .*no room.*smaller buckets"):
        nojit.load(folder, allow_compile=True)
    refuse_with("INVALID_ARGUMENT: no such device")
    with pytest.raises(nojit.IncompatibleBundleError, match=r"toy/store for .*no such device; build it again"):
        nojit.load(folder)
    assert_serves_without_loading(nojit.load(folder, allow_compile=True), monkeypatch)


def test_a_module_that_does_not_compile_fails_within_load(serve_on, built_for, monkeypatch):
    serve_on(chips(1, 1))
    monkeypatch.setattr(jax.export, "deserialize", lambda _: int("too old"))
    with pytest.raises(nojit.IncompatibleBundleError, match=r"cannot be compiled.*too old.*build it again"):
        nojit.load(built_for("tpu:v6e", jax="0.4.1"), allow_compile=True)


def test_an_executable_never_moves_to_other_chips(toy_folder):
    content = read_blob(toy_folder, Index(toy_folder)["cpu"].ops["toy/store"].variants[0].executable)
    with pytest.raises(nojit.IncompatibleBundleError, match=r"built for the TPU devices \[0\], .* to \[2\]"):
        load_executable(content, chips(2, 2)[2:3])


@pytest.mark.parametrize(
    ("built", "served", "reported"),
    [
        ("", " --xla_tpu_use_enhanced_launch_barrier=true", None),
        ("--a=1 --b", "--b=true  --a 1", None),
        ("--a=1 --b=2", "--a=1 --b=3 --c", "--b, --c."),
        ("", "--xla_tpu_use_enhanced_launch_barrier=false", "--xla_tpu_use_enhanced_launch_barrier."),
    ],
)
def test_other_libtpu_flags_are_reported(serve_on, built_for, monkeypatch, caplog, built, served, reported):
    serve_on(chips(1, 1))
    monkeypatch.setenv("LIBTPU_INIT_ARGS", built)
    folder = built_for("tpu:v6e")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", served)
    nojit.load(folder)
    assert f"tpu:v6e in {reported}" in caplog.text if reported else not caplog.text


@pytest.mark.parametrize(
    ("device", "is_tpu"),
    [
        ((GOOGLE, "0x0083", "0xff0000"), True),
        ((GOOGLE, "0x007c", "0xff0000"), True),
        ((GOOGLE, "0x00fe", ACCELERATOR), True),
        ((GOOGLE, "0x0042", NETWORK), False),
        (("0x8086", "0x006f", ACCELERATOR), False),
    ],
)
def test_no_tpu_host_serves_from_its_cpu(built_for, plug_in, monkeypatch, device, is_tpu):
    def cpu_alone(backend, real=jax.local_devices):
        if backend == "tpu":
            raise RuntimeError("no such back end")
        return real(backend=backend)

    folder = built_for("tpu:v6e")
    plug_in(device)
    monkeypatch.setattr(jax, "local_devices", cpu_alone)
    monkeypatch.setattr(host, "libtpu_version", lambda: None)
    if is_tpu:
        with pytest.raises(nojit.IncompatibleBundleError, match=r"no such back end.*nojit\[tpu\]"):
            nojit.load(folder)
    else:
        assert nojit.load(folder).target == "cpu"


def test_a_chip_with_two_devices():
    assert slice_of(chips(2, 2, kind="TPU7x", cores=2)) == named_slice("7x", "2x2")


def test_tpus_are_recognised_as_jax_recognises_them():
    from jax._src.hardware_utils import _TPU_PCI_DEVICE_IDS
    from jax._src.pallas.mosaic.tpu_info import chip_version_from_device_kind

    assert _TPU_PCI_DEVICE_IDS.keys() <= host._TPU_PCI_IDS
    for name, chip in CHIPS.items():
        for version in map(chip_version_from_device_kind, chip.kinds):
            assert version.value == name
            assert version.supports_megacore == (chip.cores_per_device == 2)
            assert version.num_physical_tensor_cores_per_chip == chip.cores_per_device * chip.devices_per_chip
