"""What only a GPU can show: views, graphs, and sizes past the limits of a grid and of int32."""

import numpy as np
import pytest
import torch

from nojit.tensors import to_numpy, to_torch
from nojit_aot.verify import parity

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("sparse")]

GUARD = 7


def view_in_guards(array, step):
    """A view that starts at an odd element of a larger buffer, and that buffer."""
    tensor = to_torch(array, "cuda")
    buffer = torch.full([size * step + 3 for size in tensor.shape], GUARD, dtype=tensor.dtype, device="cuda")
    view = buffer[tuple(slice(1, 1 + size * step, step) for size in tensor.shape)]
    return view.copy_(tensor), buffer


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("op", ["select", "mask"])
@pytest.mark.parametrize(("name", "width"), [("deepseek", 300002), ("wide", 3002)])
def test_any_view_and_nothing_around_it(gpu, op, name, width, step):
    spec, example = gpu.specs[f"{op}-{name}"], gpu.example(f"{op}-{name}", rows=6, width=width)
    expected = parity.run_reference(spec, example)
    result = spec.signature.results[0].name
    views = {
        key: view_in_guards(array, step) for key, array in ({result: np.zeros_like(expected[0])} | example).items()
    }
    found = gpu[f"{op}-{name}"](**{key: view for key, (view, _) in views.items()})
    assert found is views[result][0]
    assert parity.inaccuracies(spec, (to_numpy(found),), expected) == []
    found.fill_(GUARD)
    assert (views[result][1] == GUARD).all()


@pytest.mark.parametrize(
    ("name", "rows", "width"), [("two", 66000, 30), ("deepseek", 600, 30001), ("deepseek", 300, 70001)]
)
@pytest.mark.parametrize("op", ["select", "mask"])
def test_many_rows(gpu, op, name, rows, width):
    gpu(f"{op}-{name}", **gpu.example(f"{op}-{name}", rows=rows, width=width))


def test_logits_past_32_bits(gpu):
    rows, width = 8200, 262144
    logits = torch.zeros(rows, width, device="cuda")
    logits[-1, 100000] = 1
    starts = torch.zeros(rows, dtype=torch.int32, device="cuda")
    ids = gpu["select-deepseek"](logits, starts, starts + width)
    assert ids[-1, -3:].tolist() == [2045, 12500, 32767]
    gpu["mask-deepseek"](logits, starts, starts + width, ids)
    assert logits[-1, 99999:100002].tolist() == [-np.inf, 1, 0]
    assert logits[-1].isfinite().sum() == logits[0].isfinite().sum() == 2048 * 8


def test_a_mask_of_2_to_the_32_cells(gpu):
    ids = torch.full((1, 262144, 4, 16), -1, dtype=torch.int32, device="cuda")
    ids[0, -1, -1, 0] = 4095
    mask = torch.ones((1, 262144, 4, 4096), dtype=torch.bool, device="cuda")
    cells = gpu["nsa"](ids, 16, out=mask).view(-1)
    assert cells.numel() == 2**32
    assert cells[-1]
    assert not cells[:-1].any()


def test_a_batch_past_the_grids_limit(gpu):
    gpu("nsa", **gpu.example("nsa", batch=66000, tokens=1) | {"max_seqlen": None})


def test_a_graph_follows_new_bounds(gpu):
    example = gpu.example("select-deepseek", rows=6, width=300000)
    logits, starts, ends = (to_torch(example[name], "cuda") for name in ("logits", "row_ks", "row_ke"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids = gpu["select-deepseek"](logits, starts, ends)
    for scale in (1, 7, 300000):
        ends.copy_(to_torch(example["row_ke"] // scale, "cuda"))
        graph.replay()
        (expected,) = parity.run_reference(gpu.specs["select-deepseek"], example | {"row_ke": to_numpy(ends)})
        assert np.array_equal(to_numpy(ids), expected)
