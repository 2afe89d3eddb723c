"""A change to the sm90 kernels makes the tunings in shapes/ stale, which a build only warns of."""

import contextlib

from nojit.format.index import Variant
from nojit_aot.authoring.targets import parse_target
from nojit_aot.build.builder import Builder
from nojit_aot.build.tunings import staleness
from nojit_aot.manifest import read_manifests
from nojit_aot.spec.tunings import spell
from support.pages import ROOT

SHAPES = ROOT / "shapes"


def test_every_bucket_is_tuned_and_each_ops_first_and_last_are_still_valid():
    specs = [spec for spec in read_manifests([SHAPES], [parse_target("cuda:sm90")]) if spec.op.tuner]
    assert specs
    with contextlib.closing(Builder(1, None)) as builder:
        for spec in specs:
            buckets = [variant.bucket for variant in spec.variants()]
            assert [name for name, each in spec.saved_tunings.items() if not each.finalists] == list(
                map(spell, buckets)
            )
            for bucket in (buckets[0], buckets[-1]):
                tuning = spec.saved_tunings[spell(bucket)]
                trial = builder.bucket(spec, Variant(bucket, tuning=tuning.knobs), "trial_trace")
                builder.runner.run([trial.trace])
                assert staleness(trial, tuning, builder) is None, spec.name
