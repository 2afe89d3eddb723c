import base64
import csv
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner

import nojit
from nojit.format.blobs import describe
from nojit.format.index import Index, TargetEntry, dump_index
from nojit_aot.bundles.pack import pack, requirements
from nojit_aot.cli import main
from support.pages import ROOT
from support.xla_ops import TABLES, specs_of, write_bundle

pytestmark = pytest.mark.xdist_group("wheels")

NOJIT = f">={importlib.metadata.version('nojit')}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A `cpu` bundle that also claims a TPU target, with a blob of its own."""
    folder = tmp_path_factory.mktemp("bundle")
    cpu = Index(write_bundle(folder, specs_of(folder, {"double": TABLES["double"]})))["cpu"]
    specs = specs_of(folder, {"double": TABLES["double"]}, "tpu:v6e")
    tpu = Index(write_bundle(folder, specs, lambda *_: (b"module", None), {"jax": "0.10.2"}))["tpu:v6e"]
    (folder / "index.json").write_bytes(dump_index({"cpu": cpu, "tpu:v6e": tpu}))
    return folder


def run(*arguments, cwd, site=""):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(package, site):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    run("-m", "pip", "install", *offline, "--target", site, package, cwd=site.parent)


SERVE = """
import json, sys, numpy, nojit
bundle = nojit.load("Toy.Kernels", digest=sys.argv[1])
out = bundle["toy/double"](numpy.ones((3, 128), "float32"))
print(json.dumps([nojit.__file__, float(numpy.sum(numpy.asarray(out))), "nojit_aot" in sys.modules]))
"""


def test_nojit_and_a_bundle_install_and_serve_outside_the_checkout(folder, tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    install(ROOT, site)
    assert len(list(site.glob("nojit*/py.typed"))) == 3
    run(site / "bin/nojit", "pack", folder, cwd=tmp_path, site=site)
    (wheel,) = (tmp_path / "dist").iterdir()
    install(wheel, site)
    found = json.loads(run("-c", SERVE, Index(folder).digest, cwd=tmp_path, site=site))
    assert found == [str(site / "nojit/__init__.py"), 2 * 3 * 128, False]
    (installed,) = importlib.metadata.distributions(name="toy-kernels", path=[str(site)])
    assert {f"nojit[jax]{NOJIT}", f"jaxlib=={importlib.metadata.version('jaxlib')}"} <= set(installed.requires)


def test_the_record_lists_every_member_and_packing_is_repeatable(folder, tmp_path):
    first, second = (pack(folder, tmp_path / out, "a-b", "1.0").path for out in "12")
    assert first.name == "a_b-1.0-py3-none-any.whl"
    assert first.read_bytes() == second.read_bytes()
    with zipfile.ZipFile(first) as wheel:
        *rows, own = csv.reader(wheel.read("a_b-1.0.dist-info/RECORD").decode().splitlines())
        assert [row[0] for row in (*rows, own)] == wheel.namelist()
        for path, digest, size in rows:
            content = wheel.read(path)
            assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(content).digest()
            assert int(size) == len(content)


def test_one_target_has_its_own_blobs_version_and_digest(folder, tmp_path, monkeypatch):
    whole, part = pack(folder, tmp_path), pack(folder, tmp_path, wanted=["cpu"])
    assert whole.path != part.path
    assert (whole.lowered_only, part.lowered_only) == (["tpu:v6e"], [])
    shutil.unpack_archive(part.path, tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert not list((tmp_path / "site").rglob(describe(b"module").sha256))
    assert list(nojit.load("toy-kernels", digest=part.digest)) == ["toy/double"]
    assert part.digest in CliRunner().invoke(main, ["inspect", "toy-kernels", "--json"]).output
    assert CliRunner().invoke(main, ["diff", str(folder), "toy-kernels"]).output == "target tpu:v6e removed\n"
    # A folder of that name comes first.
    shutil.copytree(folder, tmp_path / "toy-kernels")
    monkeypatch.chdir(tmp_path)
    assert nojit.load("toy-kernels").digest == whole.digest


def test_requirements_follow_the_fingerprints(folder):
    index, versions = Index(folder), {"jax": "1.2", "jaxlib": "1.1"}
    pins = [f"nojit[jax]{NOJIT}", "jax==1.2", "jaxlib==1.1"]

    def on_tpu(libtpu):
        return requirements({"tpu:v4": TargetEntry(versions | {"libtpu": libtpu}, index["cpu"].ops)})

    assert on_tpu("0.0.41") == [*pins, "libtpu==0.0.41; sys_platform == 'linux'"]
    assert on_tpu("sha256:00") == pins
    assert requirements({"tpu:v6e": index["tpu:v6e"]}) == [f"nojit[jax]{NOJIT}", "jax>=0.10.2,<0.12"]
    assert requirements({"cuda:sm90": TargetEntry({"triton": "3.6.0"}, {})}) == [f"nojit{NOJIT}"]


@pytest.mark.parametrize(
    ("option", "value"),
    [("--name", "../up"), ("--name", "NoJit"), ("--version", "1.0\nRequires-Dist: x"), ("--target", "cuda")],
)
def test_a_wrong_option_is_refused(folder, tmp_path, option, value):
    result = CliRunner().invoke(main, ["pack", str(folder), "--out", str(tmp_path), option, value])
    assert result.output.startswith(f"Error: {option}: ")
    assert not list(tmp_path.iterdir())


def test_a_damaged_bundle_is_not_packed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / describe(b"module").path).write_bytes(b"modulo")
    with pytest.raises(nojit.CorruptBundleError):
        pack(copy, tmp_path)


def test_a_missing_name_tells_both_places():
    with pytest.raises(nojit.CorruptBundleError, match=r"absent/index\.json, and no wheel named absent"):
        nojit.load("absent")
