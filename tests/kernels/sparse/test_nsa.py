"""`nsa_block_mask`. Each `run` is also held to the reference."""

import numpy as np
import pytest

import nojit

pytestmark = pytest.mark.xdist_group("sparse")


@pytest.mark.parametrize("name", ["nsa", "nsa-counted"])
@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0), (3, 1), (1, 65), (2, 301), (3, 700)])
@pytest.mark.parametrize("share", [None, 0, 0.6])
def test_random_lists(run, name, batch, tokens, share):
    max_seqlen = None if share is None else int(share * tokens)
    run(name, **run.example(name, batch=batch, tokens=tokens) | {"max_seqlen": max_seqlen})


@pytest.mark.parametrize("name", ["nsa", "nsa-counted"])
def test_the_artifact_equals_the_jit(built, name):
    assert built.disagreements(name, built.example(name, batch=2, tokens=640)) == []


def test_column_major_arrays(run):
    example = run.example("nsa-counted", batch=2, tokens=50)
    run("nsa-counted", **{name: np.asfortranarray(example[name]) for name in ("block_indices", "block_counts")})


def test_an_id_repeated_past_the_count_stays_true(run):
    mask = run("nsa-counted", block_indices=np.zeros((1, 1, 3, 2), np.int64), block_counts=np.array([[[1, 2, 0]]]))
    assert mask.ravel().tolist() == [True, True, False]


@pytest.mark.parametrize(("count", "expected"), [(-1, 0), (0, 0), (2, 2), (99, 4)])
def test_an_int_count_is_honoured(run, count, expected):
    ids = np.tile(np.arange(16, dtype=np.int32), (1, 200, 4, 1))
    mask = run("nsa", block_indices=ids, block_counts=count)
    assert mask[0, -1, 0].tolist() == [True] * expected + [False] * (4 - expected)
    assert mask[0, 63:65, 0, 1].tolist() == [False, expected > 1]


def test_ids_do_not_wrap_at_32_bits(run):
    ids = np.tile([2**32, -(2**32)], (1, 9, 3, 1))
    assert not run("nsa-counted", block_indices=ids, block_counts=np.full((1, 9, 3), 2**32)).any()


def test_max_seqlen_cannot_pass_the_tokens(cpu):
    with pytest.raises(nojit.ArgumentError, match="max_seqlen: expected 0 to 5, found 6"):
        cpu["nsa"](np.zeros((1, 5, 4, 16), np.int32), 16, 6)
