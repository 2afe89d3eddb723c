"""Exports, and all of the libtpu step that can be seen without libtpu."""

import hashlib
import os
import shutil
import sys
from unittest.mock import ANY

import jax
import pytest
from jax.experimental import topologies

from nojit.xla import host
from nojit.xla.jax_private import load_executable
from nojit_aot import TPU_CHIPS
from nojit_aot.authoring.targets import parse_target
from nojit_aot.backends.xla.compile import fingerprint
from nojit_aot.backends.xla.devices import topology_arguments
from nojit_aot.errors import BuildError
from support.executables import compile_variant
from support.pages import ROOT
from support.xla_ops import TABLES, run_script, specs_of


def build(folder, table, target="cpu", lower_only=True):
    (spec,) = specs_of(folder, {"op": table}, target)
    return compile_variant(spec, next(spec.variants()), lower_only)


def test_exports_are_the_same_from_any_folder_and_hold_no_path(tmp_path):
    script = """
import hashlib, pathlib, sys
sys.path.insert(0, sys.argv[1])
from support import xla_ops
from support.executables import compile_variant
assert xla_ops.__file__.startswith(sys.argv[1])
for target in sys.argv[2:]:
    (spec,) = xla_ops.specs_of(pathlib.Path(sys.argv[1]), {"op": xla_ops.TABLES["double"]}, target)
    print(hashlib.sha256(compile_variant(spec, next(spec.variants()), True)[0]).hexdigest())
"""
    shutil.copytree(ROOT / "tests/support", tmp_path / "support")
    # In the other order, and under settings that change what JAX traces.
    settings = {"JAX_ENABLE_X64": "1", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    elsewhere = run_script(script, tmp_path, "tpu:v6e", "cpu", **settings).split()
    here = [build(tmp_path, TABLES["double"], target) for target in ("cpu", "tpu:v6e")]
    assert [hashlib.sha256(export).hexdigest() for export, _ in here] == elsewhere[::-1]
    for path in (sys.prefix, ROOT):
        assert os.fsencode(path) not in b"".join([*here[0], here[1][0]])


def test_a_cpu_executable_keeps_its_name_and_drops_its_scopes(tmp_path):
    export, executable = build(tmp_path, TABLES["double"])
    name = jax.export.deserialize(bytearray(export)).fun_name
    text = load_executable(executable, jax.devices("cpu")[:1]).as_text()
    assert text.startswith(f"HloModule jit_{name},")
    assert f"jit({name})/" not in text


def test_each_chip_is_lowered_for_as_itself(tmp_path):
    built = {chip: build(tmp_path, TABLES["double"], f"tpu:{chip}") for chip in TPU_CHIPS}
    for export, executable in built.values():
        module = jax.export.deserialize(bytearray(export))
        assert (module.platforms, executable) == (("tpu",), None)
        assert "tpu_custom_call" in module.mlir_module()
    assert len(set(built.values())) == 4  # the kernel holds the generation, which v5e and v5p share


def test_a_call_needs_no_more_memory_for_a_larger_cache(tmp_path):
    for slots in (16, 1 << 20):
        _, executable = build(tmp_path, TABLES["store"].replace("slots = 16", f"slots = {slots}"))
        memory = load_executable(executable, jax.devices("cpu")[:1]).memory_analysis()
        assert memory.alias_size_in_bytes == slots * 16
        assert memory.temp_size_in_bytes < 4096


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("WRONG_SHAPE", r"the signature's float32\[4\]; found int32\[4\]"),
        ("FREE_SIZE", "values has a size that is not static"),
    ],
)
def test_an_op_that_breaks_its_signature(tmp_path, op, message):
    with pytest.raises(BuildError, match=message):
        build(tmp_path, f'kernel = "support.xla_ops:{op}"\nbuckets.rows = [4]')


def test_a_tpu_target_needs_libtpu_unless_it_is_only_lowered(monkeypatch):
    target = parse_target("tpu:v6e")
    monkeypatch.setattr(host, "libtpu_version", lambda: None)
    with pytest.raises(BuildError, match=r'pip install "nojit\[build,tpu\]".*--lower-only'):
        fingerprint(target, False)
    assert fingerprint(target, True).keys() == {"jax", "jaxlib", "chip"}
    monkeypatch.setattr(host, "libtpu_version", lambda: "0.0.40")
    assert fingerprint(target, False) == fingerprint(target, True) | {"libtpu": "0.0.40", "libtpu_flags": ANY}


def test_the_fingerprint_is_of_the_libtpu_that_jax_would_load(tmp_path, monkeypatch):
    for name in ("libtpu", "libtpu-0.0.40.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "libtpu-0.0.40.dist-info/METADATA").write_text("Name: libtpu\nVersion: 0.0.40\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert host.libtpu_version() == "0.0.40"
    for path, version in [("libtpu/libtpu.so", "0.0.40"), ("own.so", f"sha256:{hashlib.sha256().hexdigest()}")]:
        (tmp_path / path).touch()
        monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / path))
        assert host.libtpu_version() == version


def test_libtpu_is_told_to_ask_no_server_and_take_no_lock_before_it_loads(tmp_path, monkeypatch):
    class Loading(Exception):
        pass

    def stub(**arguments):
        raise Loading(arguments, [os.environ.get(name) for name in names], jax.config.jax_platforms)

    names = ("TPU_SKIP_MDS_QUERY", "ALLOW_MULTIPLE_LIBTPU_LOAD", "LIBTPU_INIT_ARGS")
    for name in names:
        monkeypatch.setenv(name, "--mine")
    monkeypatch.setattr(host, "libtpu_version", lambda: "0.0.40")
    monkeypatch.setattr(topologies, "get_topology_desc", stub)
    with pytest.raises(Loading) as caught:
        build(tmp_path, TABLES["double"], "tpu:v6e", lower_only=False)
    settings = ["1", "1", "--mine --xla_tpu_use_enhanced_launch_barrier=true"]
    assert caught.value.args == ({"platform": "tpu", **topology_arguments(parse_target("tpu:v6e"))}, settings, "cpu")


@pytest.mark.parametrize(
    ("target", "name", "config", "bounds", "wrap"),
    [
        ("tpu:v4", "v4:2x2x1", "megacore", (2, 2, 1), ""),
        ("tpu:v5p:2x2", "v5:2x2x1", "megacore", (2, 2, 1), ""),
        ("tpu:v5p:2x4x4", "v5:2x4x4", "megacore", (2, 2, 1), ""),
        ("tpu:v5p:4x4x8", "v5:4x4x8", "megacore", (2, 2, 1), "xyz"),
        ("tpu:v5e", "v5e:1x1", "default", (1, 1, 1), ""),
        ("tpu:v6e:2x2", "v6e:2x2", "default", (2, 2, 1), ""),
        ("tpu:v6e:2x4", "v6e:2x4", "default", (2, 4, 1), ""),
        ("tpu:v6e:4x4", "v6e:4x4", "default", (2, 2, 1), ""),
        ("tpu:v6e:8x16", "v6e:8x16", "default", (2, 2, 1), "y"),
        ("tpu:7x", "tpu7x:1x1x1", "default", (1, 1, 1), ""),
    ],
)
def test_topologies(target, name, config, bounds, wrap):
    found = topology_arguments(parse_target(target))
    assert (found["topology_name"], found["chip_config_name"], found["chips_per_host_bounds"]) == (name, config, bounds)
    assert found["wrap"] == tuple(axis in wrap for axis in "xyz")


@pytest.mark.parametrize("target", ["tpu:v6e:3x3", "tpu:v6e:4x4x4", "tpu:v5p:4x4", "tpu:v5p:8x4x4"])
def test_a_slice_that_does_not_exist_is_refused(target):
    with pytest.raises(ValueError, match=r"the slices of a \w+ are .*4x4"):
        parse_target(target)
