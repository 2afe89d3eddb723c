"""`nojit verify` must end, in bounded memory, on every manifest that ships."""

import math

import numpy as np
import pytest

from nojit_aot.authoring.targets import parse_target
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import parity
from support.pages import ROOT

SHAPES = ROOT / "shapes"


def edges(manifest, op):
    specs = read_manifest(SHAPES / f"{manifest}.toml", [parse_target("cuda:sm90")])
    spec = next(spec for spec in specs if spec.name == f"{manifest}/{op}")
    return list(parity.edge_sizes(spec, list(spec.variants())[-1], np.random.default_rng(0)))


def test_a_bucket_that_fits_memory_is_run_at_its_corners():
    largest, least, _ = edges("llama3-8b", "attention")
    assert largest == {"tokens": 16384, "seqs": 256, "pages_per_seq": 8192}
    assert least == {"tokens": 2049, "seqs": 9, "pages_per_seq": 1025}


@pytest.mark.parametrize(
    ("manifest", "op", "size", "bounds"),
    [
        ("deepseek-sparse", "mask", lambda rows, width: 4 * rows * width, {"rows": 32768, "width": 1048576}),
        (
            "nsa",
            "block_mask",
            lambda batch, tokens: batch * tokens * 4 * math.ceil(tokens / 64),
            {"batch": 8, "tokens": 65536},
        ),
    ],
)
def test_one_that_does_not_is_run_along_each_axis(manifest, op, size, bounds):
    points = edges(manifest, op)
    assert all(size(**point) <= parity.MAX_EXAMPLE_BYTES for point in points)
    assert {axis: max(point[axis] for point in points) for axis in bounds} == bounds
