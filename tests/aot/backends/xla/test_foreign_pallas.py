"""Other people's Pallas kernels, unedited."""

import jax

from nojit.format.blobs import read_blob
from nojit.format.index import Index
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import verify

MANIFEST = """targets = ["cpu", "tpu:v6e", "tpu:v5p"]
ops.flash = { kernel = "support.foreign_pallas:FLASH", buckets.tokens = 256 }
ops.gmm = { kernel = "support.foreign_pallas:GMM", buckets.tokens = 256 }
ops.wrong = { kernel = "support.foreign_pallas:FLASH_WITH_WRONG_REFERENCE", buckets.tokens = 256 }
"""


def test_they_lower_for_tpus_and_verify_on_the_cpu(tmp_path, caplog):
    (tmp_path / "jax.toml").write_text(MANIFEST)
    build(read_manifest(tmp_path / "jax.toml"), folder := tmp_path / "bundle", jobs=2, lower_only=True)
    assert "could not check" not in caplog.text
    for target, entry in Index(folder).items():
        for op in entry.ops.values():
            module = jax.export.deserialize(bytearray(read_blob(folder, op.variants[0].export)))
            assert ("tpu_custom_call" in module.mlir_module()) == (target != "cpu")
    findings = {finding.subject.split()[0]: finding for finding in verify(folder, ["cpu"])}
    assert findings["jax/flash"][::2] == findings["jax/gmm"][::2] == ("ok", "")
    assert "out against the reference" in findings["jax/wrong"].detail
