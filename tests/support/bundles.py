"""Manifests and bundles for tests."""

import json

from nojit_aot.authoring.targets import parse_target
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest

OP_NAME = "model/op"


def write_spec(folder, target, kernel, buckets, **keys):
    """One op, by way of a real manifest."""
    lines = ["[ops.op]", *(f"{key} = {json.dumps(value)}" for key, value in {"kernel": kernel, **keys}.items())]
    lines += [f"buckets.{axis} = {json.dumps(bounds)}" for axis, bounds in buckets.items()]
    (folder / "model.toml").write_text("\n".join(lines))
    (spec,) = read_manifest(folder / "model.toml", [parse_target(target)])
    return spec


def build_bundle(folder, *specs):
    build(specs, folder / "bundle", jobs=2)
    return folder / "bundle"


def gpu_target():
    """The target that this machine's GPU runs."""
    from nojit.cuda import driver

    major, minor = driver.device(0).capability
    return "cuda:sm86" if (major, minor) == (8, 7) else f"cuda:sm{major}{minor}"


def rewrite_index(folder, index):
    """Write an edited index in format 1, which has no checksum, so that the edit reaches the checks behind that."""
    if isinstance(index, dict) and "checksum" in index:
        index = {"format": 1, "targets": index["targets"]}
    (folder / "index.json").write_text(json.dumps(index))
