"""A bundle says what built it."""

import json
import shutil
from importlib import metadata

from nojit.format.index import Index
from support.bundles import build_bundle, write_spec


def install(project, version):
    """Make the project's ops part of a distribution, as pip would."""
    for old in project.root.glob("*.dist-info"):
        shutil.rmtree(old)
    (info := project.root / f"team_ops-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: team-ops\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{project.name}/__init__.py,,\n")


def versions(*names):
    return {name: metadata.version(name) for name in names}


def test_each_target_names_nojit_its_own_compilers_and_a_loose_module(built, command):
    targets = json.loads(command("inspect", built.out, "--json"))["targets"]
    assert targets["cuda:sm90"]["built_with"] == versions("nojit", "triton") | {built.name: "unknown"}
    assert targets["cpu"]["built_with"] == versions("nojit", "jax", "jaxlib") | {built.name: "unknown"}


def test_the_ops_of_nojit_add_no_package(tmp_path):
    keys = {"heads": 1, "selected": 2, "block_size": 16}
    spec = write_spec(tmp_path, "cuda:sm80", "nsa_block_mask", {"batch": 1, "tokens": 32}, **keys)
    assert Index(build_bundle(tmp_path, spec))["cuda:sm80"].built_with == versions("nojit", "triton")


def test_a_package_s_version_is_shown_compared_and_packed(built, command, tmp_path):
    built.declare("cuda:sm90 tpu:v6e")
    install(built, "1.0")
    first = built.build(out=tmp_path / "first")
    assert built.build(out=tmp_path / "again").digest == first.digest
    install(built, "1.1")
    assert built.build().digest != first.digest
    assert "team-ops 1.1" in command("inspect", built.out)
    assert command("diff", tmp_path / "first", built.out).splitlines() == [
        f"{target}: built with: team-ops '1.0' -> '1.1'" for target in ("cuda:sm90", "tpu:v6e")
    ]
    wheel = command("pack", built.out, "--out", tmp_path / "dist", "--target", "cuda").split()[1]
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    (packed,) = (tmp_path / "site/nojit_bundles").iterdir()
    assert Index(packed)["cuda:sm90"].built_with["team-ops"] == "1.1"
