"""Bundles for a model, from the manifest that `nojit init` writes, with few buckets."""

import dataclasses

import torch
from click.testing import CliRunner

import nojit
from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from support.xla_ops import write_bundle


def nojit_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def cpu_bundle(model, folder, *, tokens, pages_per_seq, num_pages, dtype="float32"):
    """`model` is what `nojit init` takes."""
    nojit_command("init", model, "--dtype", dtype, "--target", "cpu", "--out", folder / "model.toml")
    buckets = {"tokens": (tokens,), "seqs": (4,), "pages_per_seq": (pages_per_seq,)}
    specs = [
        dataclasses.replace(
            spec, keys=spec.keys | {"num_pages": num_pages}, buckets=buckets, static={"num_pages": tuple(num_pages)}
        )
        for spec in read_manifest(folder / "model.toml")
    ]
    return nojit.load(write_bundle(folder, specs), check=True)


def cuda_bundle(model, folder, dtype):
    target = "cuda:sm{}{}".format(*torch.cuda.get_device_capability())
    manifest = folder / "model.toml"
    nojit_command("init", model, "--dtype", dtype, "--target", target, "--out", manifest)
    text = manifest.read_text().replace("[16, 64, 256, 2048, 16384]", "[16, 2048]").replace("[8, 256]", "[8]")
    manifest.write_text(text)
    nojit_command("build", manifest, "--no-cache", "--out", folder / "bundle")
    return nojit.load(folder / "bundle", check=True)
