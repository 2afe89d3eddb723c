import pytest
from jax.experimental import pallas as pl

from tools.mosaic.faulty import ARGUMENT, copy_of
from tools.mosaic.layout import export_for, kernels_in
from tools.mosaic.tiling import broken_rules


@pytest.mark.parametrize(
    ("window", "problem"),
    [
        (lambda: (pl.ds(8, 16), pl.ds(128, 128)), None),
        (lambda: (pl.ds(pl.program_id(0) * 16 + 8, 8), slice(None)), None),
        (lambda: (pl.ds(pl.multiple_of(pl.program_id(0), 8), 8), slice(None)), None),
        (lambda: (pl.ds(0, 3), slice(None)), "multiple of 8, found a slice of 3"),
        (lambda: (slice(None), pl.ds(0, 64)), "multiple of 128, found a slice of 64"),
        (lambda: (pl.ds(4, 8), slice(None)), "not known to start at a multiple of 8"),
        (lambda: (pl.ds(pl.program_id(0) * 4, 8), slice(None)), "not known to start at a multiple of 8"),
        (lambda: (pl.ds(0, pl.program_id(0)), slice(None)), "known only at run time"),
    ],
)
def test_a_dma_must_move_whole_tiles(window, problem):
    (kernel,) = kernels_in(export_for("v6e", copy_of(window), ARGUMENT))
    found = broken_rules(kernel)
    assert [problem in message for message in found] == [True] if problem else not found
