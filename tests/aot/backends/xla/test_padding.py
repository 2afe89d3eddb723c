"""A build fails if padding changes an op's results, and never otherwise."""

import dataclasses
import logging
import re

import numpy as np
import pytest

import nojit
from nojit_aot.backends.xla import jobs
from nojit_aot.backends.xla.jit import Jit
from nojit_aot.errors import BuildError
from nojit_aot.verify import verify
from support import padded_ops
from support.bundles import OP_NAME, build_bundle, write_spec
from support.xla_ops import write_bundle


def spec_of(folder, name, rows=16, target="cpu", **keys):
    return write_spec(folder, target, f"support.padded_ops:{name}", {"rows": rows}, **keys)


def note(*arguments, **options):
    return jobs.check_padding(spec_of(*arguments, **options)).facts


@pytest.mark.parametrize("name", padded_ops.LEAKY)
def test_a_leak_is_found(tmp_path, name):
    with pytest.raises(BuildError, match=r"padding changes out: in a call of \{'rows': \d+\}.*unpadded="):
        note(tmp_path, f"leaky.{name}")


@pytest.mark.parametrize("name", padded_ops.SOUND)
def test_a_correct_op_passes(tmp_path, name):
    assert note(tmp_path, f"sound.{name}", rows=64) is None


@pytest.mark.parametrize("name", ["chaotic", "rounded"])
def test_those_ops_include_some_that_no_tolerance_would_pass(tmp_path, name):
    spec = spec_of(tmp_path, f"sound.{name}", rows=[1, 64])
    arguments = spec.op.arguments(spec.params, {"rows": 1}, np.random.default_rng(0))
    exact, padded = (Jit(spec, variant).run(arguments) for variant in spec.variants())
    assert spec.op.inaccuracies(spec.params, padded, exact)


@pytest.mark.parametrize("name", ["TPU_LEAK", "leaky.pallas"])
def test_a_tpu_target_is_checked_as_itself_on_the_cpu(tmp_path, name):
    with pytest.raises(BuildError, match="padding changes out"):
        note(tmp_path, name, target="tpu:v6e")


def test_the_smallest_bucket_that_pads_is_checked(tmp_path):
    assert note(tmp_path, "leaky.mean", rows=[1, 2]) is None
    with pytest.raises(BuildError, match=r"\{'rows': 3\}"):
        note(tmp_path, "leaky.mean", rows=[1, 2, 4, 1 << 30])


def test_a_function_that_knows_only_its_buckets_is_checked_between_them(tmp_path):
    assert note(tmp_path, "TABULATED", rows=[16, 48]) is None
    with pytest.raises(BuildError, match="padding changes out"):
        note(tmp_path, "TABULATED_LEAK", rows=[16, 48])
    assert {each.status for each in verify(write_bundle(tmp_path, [spec_of(tmp_path, "TABULATED", [16, 48])]))} == {
        "ok"
    }


def test_a_large_static_size_does_not_prevent_the_check(tmp_path):
    with pytest.raises(BuildError, match="padding changes out"):
        note(tmp_path, "LARGE_TABLE", slots=1 << 30)


@pytest.mark.parametrize(
    ("name", "rows", "reason"),
    [
        ("leaky.mean", 1 << 24, "takes 512 MiB"),
        ("QUADRATIC", 1 << 15, r"takes \d+ MiB"),
        ("sound.chaotic", 1 << 15, "operations"),
        ("INDICES", 16, "at is int32.*example="),
        ("ONE_SIZE", 16, "runs only at its bucket's size.*give the op a `reference`"),
    ],
)
def test_what_cannot_be_checked_is_left_to_verify(tmp_path, name, rows, reason):
    assert re.search(f"`nojit verify` must: .*{reason}", note(tmp_path, name, rows))


def test_a_build_stops_at_a_leak_and_prints_a_note(tmp_path, caplog):
    with pytest.raises(BuildError, match="model/op for cpu: padding changes out"):
        build_bundle(tmp_path, spec_of(tmp_path, "leaky.bias"))
    assert not (tmp_path / "bundle/index.json").exists()
    with caplog.at_level(logging.WARNING):
        build_bundle(tmp_path, spec_of(tmp_path, "INDICES"))
    assert "model/op for cpu: the build could not check" in caplog.text


def test_verify_finds_the_leaks_of_a_bundle_that_was_not_checked(tmp_path):
    expected = {
        **dict.fromkeys(["leaky.bias", "leaky.maximum", "leaky.pallas"], ("FAILED", True)),
        **dict.fromkeys(["sound.masked", "sound.chaotic", "sound.pallas"], ("ok", False)),
        "ONE_SIZE": ("FAILED", False),
    }
    specs = [dataclasses.replace(spec_of(tmp_path, name), name=name) for name in expected]
    _, *findings = verify(write_bundle(tmp_path, specs))
    assert {each.subject.split()[0]: (each.status, "padding changes" in each.detail) for each in findings} == expected


def test_a_step_gets_its_unpadded_sizes(tmp_path):
    mean = nojit.load(write_bundle(tmp_path, [spec_of(tmp_path, "sound.masked")]))[OP_NAME]
    for rows in (1, 3, 16):
        np.testing.assert_array_equal(mean(np.ones((rows, 8), np.float32)), np.full(8, 2))
    with pytest.raises(BuildError, match="unpadded: there is no size 'row'; did you mean 'rows'"):
        jobs.trace(spec_of(tmp_path, "MISNAMED"))
