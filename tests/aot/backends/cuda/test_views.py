"""Views of a traced array against torch's own, at sizes that include 0 and 1."""

import itertools

import pytest
import torch

from nojit.format.expr import evaluate
from nojit_aot import expr_of
from nojit_aot.backends.cuda.arrays import view_of

VIEWS = [
    lambda x: (x[0], x[-1], x[2, 3:], x[:, -1], x[x.shape[0] // 2]),
    lambda x: (x[1:], x[:-1], x[:3], x[-3:], x[5:2], x[::2, 1::3], x[..., None], x[None, :, 16:48], x[:, :100]),
    lambda x: (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :], x[x.shape[0] - 2 :], x[: x.shape[0]]),
    lambda x: (x.T, x.t(), x.mT, x.transpose(-1, 0), x.unsqueeze(1), x.unsqueeze(-1).squeeze(-1), x.flatten()),
    lambda x: (x.view(-1), x.view(-1, 16), x.view(x.shape[0], 2, x.shape[1] // 2), x[1:].reshape(-1, x.shape[1])),
    lambda x: x.view(-1, 64),
    lambda x: x.view(2, 96),
    lambda x: x.view(x.shape[0], -1, 8),
    lambda x: (*x.chunk(2, -1), *x.chunk(4, 1)),
    lambda x: (*x.split([8, x.shape[1] - 8], 1), x.narrow(0, 1, 2), x.narrow(1, -8, 4)),
    lambda x: x.split([32, 64], 1),
    lambda x: (x.view(torch.int16), x.view(torch.uint8), x[1:].view(torch.int64), x[:, 8:].view(torch.float32)),
    lambda x: (x[:, :1].expand(-1, 5), x.expand(3, *x.shape), x[:1].expand(x.shape)),
    lambda x: x.expand(2, -1),
    lambda strided: (strided.flatten(1), strided.permute(2, 0, 1), strided[:, 1], strided[..., 32:]),
    lambda strided: (strided.view(-1, strided.shape[1] * 64), strided.unflatten(2, (4, -1))),
    lambda strided: strided.view(-1, 2, strided.shape[1], 64),
    lambda strided: strided.transpose(0, 1).view(strided.shape[1], strided.shape[0], 2, 32),
    lambda fixed: (*fixed, *fixed.unbind(1), *fixed.chunk(3), *fixed.split(4, 1), fixed[1:2].squeeze(), fixed[1, 2]),
]


def each(views):
    return views if isinstance(views, tuple) else (views,)


def addresses(offset, shape, strides, itemsize):
    return [offset + itemsize * sum(map(int.__mul__, at, strides)) for at in itertools.product(*map(range, shape))]


@pytest.mark.parametrize("make", VIEWS)
def test_a_view_has_torchs_elements_and_a_call_is_refused_where_torch_raises(run_traced, make):
    found, traced = run_traced(make)
    compared = 0
    for rows, width in itertools.product((0, 1, 2, 3, 6), (32, 96)):
        real = {
            "x": torch.zeros(rows, width, dtype=torch.bfloat16),
            "strided": torch.zeros(rows, 5, 64)[:, :2],
            "fixed": torch.zeros(4, 6, dtype=torch.int32),
        }[make.__code__.co_varnames[0]]
        values = {"rows": rows, "width": width, "heads": 2, "strided.stride(0)": 320}
        accepted = all(evaluate(check.condition, values) for check in traced.checks)
        try:
            expected = each(make(real))
        except (RuntimeError, IndexError) as error:
            expected = error
        if isinstance(expected, Exception):
            assert not accepted or "ambiguous" in str(expected)
            continue
        assert accepted
        for ours, theirs in zip(map(view_of, each(found)), expected, strict=True):
            (offset,), shape, strides = (
                [int(evaluate(expr_of(size), values)) for size in sizes]
                for sizes in ([ours.offset], ours.shape, ours.strides)
            )
            assert (shape, f"torch.{ours.dtype}") == (list(theirs.shape), str(theirs.dtype))
            start = theirs.storage_offset() * theirs.itemsize
            assert addresses(offset, shape, strides, ours.itemsize) == addresses(
                start, shape, theirs.stride(), theirs.itemsize
            )
            assert offset % ours.align == 0
            compared += 1
    assert compared


def test_a_view_keeps_the_alignment_that_holds_at_every_call(run_traced):
    found, _ = run_traced(lambda x, strided: (x[1:], x.chunk(2, 1)[1], x.chunk(8, 1)[1], x[:, 1:], strided[3:, 1]))
    assert [view_of(array).align for array in found] == [16, 16, 8, 2, 16]
