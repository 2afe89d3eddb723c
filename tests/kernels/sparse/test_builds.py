"""The shipped manifests, on the targets that cannot run here."""

import pytest

from nojit_aot.authoring.targets import parse_target
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.backends.xla.compile import export_variant
from nojit_aot.errors import ManifestError
from nojit_aot.manifest import read_manifest
from support.pages import ROOT

SHAPES = ROOT / "shapes"
# Three kernels for the first, and one for each of the others.
OPS = [("deepseek-sparse", "select_packed"), ("deepseek-sparse", "mask_packed"), ("nsa", "block_mask_counted")]


def shipped(file, name, target):
    specs = read_manifest(SHAPES / f"{file}.toml", [parse_target(target)])
    return next(spec for spec in specs if spec.name == f"{file}/{name}")


@pytest.mark.parametrize("target", ["cuda:sm80", "cuda:sm120"])
@pytest.mark.parametrize(("file", "name"), OPS)
def test_kernels_move_whole_vectors_though_no_alignment_is_promised(file, name, target):
    spec = shipped(file, name, target)
    for launch in trace(spec, next(spec.variants()).bucket).launches:
        assert ("ld" if name.startswith("select") else "st") + ".global.v4" in launch.kernel.compile().asm["ptx"]


@pytest.mark.parametrize(("file", "name"), OPS)
def test_a_tpu_module_has_no_sort(file, name):
    import jax

    spec = shipped(file, name, "tpu:v6e")
    module = jax.export.deserialize(bytearray(export_variant(spec, next(spec.variants())))).mlir_module()
    assert "stablehlo.compare" in module
    assert "stablehlo.sort" not in module
    assert "top_k" not in module


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("deepseek-sparse", "block_size = 8", "block_size = 2048", "block_size: expected at most 1024"),
        ("deepseek-sparse", "1048576", "1073741824", "buckets.width.*expected at most 536870912"),
        ("nsa", "selected = 16", "selected = 2000", "selected: expected at most 1024"),
        ("nsa", "65536", "1073741824", "buckets.tokens.*expected at most 268435456"),
    ],
)
def test_sizes_past_the_limits_are_refused(tmp_path, file, old, new, message):
    manifest = tmp_path / "changed.toml"
    manifest.write_text((SHAPES / f"{file}.toml").read_text().replace(old, new))
    with pytest.raises(ManifestError, match=message):
        read_manifest(manifest)[0].check_fits()
