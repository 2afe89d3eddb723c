"""A change to the sm90 kernels makes the tunings in shapes/ stale, which a build only warns of."""

import contextlib
from pathlib import Path

from nojit_aot.manifest import read_manifests
from nojit_aot.targets import parse_target
from nojit_aot.tuning.file import spell
from nojit_aot.tuning.programs import Programs

SHAPES = Path(__file__).parents[2] / "shapes"


def test_every_bucket_is_tuned_and_each_ops_first_and_last_still_hold():
    specs = [spec for spec in read_manifests([SHAPES], [parse_target("cuda:sm90")]) if spec.op.tuner]
    assert specs
    with contextlib.closing(Programs(1, None)) as programs:
        for spec in specs:
            buckets = [variant.bucket for variant in spec.variants()]
            assert [name for name, entry in spec.recorded.items() if not entry.finalists] == list(map(spell, buckets))
            for bucket in (buckets[0], buckets[-1]):
                entry = spec.recorded[spell(bucket)]
                assert programs.survey(spec, bucket, entry.knobs).result().staleness(spec, entry) is None, spec.name
