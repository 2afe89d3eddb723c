"""The TPU's own code, on Pallas's simulator: races are detected, fresh memory is NaN, and bounds are enforced."""

import dataclasses

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as simulator
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from nojit.xla.chips import CHIPS
from nojit_kernels.attention.pallas.machine import Machine
from nojit_kernels.attention.pallas.tiles import Tile, Tiling
from nojit_kernels.attention.params import PagedParams, ReadonlyParams
from support.pallas_calls import assert_matches_reference, compiled, make_arguments, make_params

# Small enough that a short batch has inner and edge tiles, several blocks a sequence, and turns of the ring.
TILING = Tiling((Tile(1, 128, 1, 1), Tile(8, 128, 2, 99, slots=3)))


@pytest.fixture
def simulate(monkeypatch):
    """Gives the results, and whether any kernel raced. The simulator forgets its races at each kernel's start."""
    detectors = []

    class Remembered(simulator.RaceDetectionState):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            detectors.append(self)

    def run(params, arguments, tiling=TILING, chip="v6e", dmas="on_wait", machine=Machine):
        # Each DMA draws one of the clocks at random, and two on one clock can hide a race.
        np.random.seed(0)
        checks = pltpu.InterpretParams(
            detect_races=True,
            vector_clock_size=1024,
            num_cores_or_threads=tiling.cores,
            uninitialized_memory="nan",
            out_of_bounds_reads="raise",
            dma_execution_mode=dmas,
        )
        results = compiled(machine(chip, checks), params, tiling)(arguments)
        jax.effects_barrier()
        assert len(detectors) == 1 + ("kv_cache" in arguments and not tiling.held_tokens)
        return results, any(detector.races_found for detector in detectors)

    monkeypatch.setattr(simulator, "RaceDetectionState", Remembered)
    yield run
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize(
    ("keys", "lengths", "chip", "dmas"),
    [
        pytest.param({"page_size": 48}, [(1, 260), (18, 262), (2, 0), (1, 3), (10, 520)], "v6e", "on_wait", id="plain"),
        pytest.param(
            {"dtype": "float16", "q_heads": 3, "kv_heads": 1, "head_dim": 192, "page_size": 100, "return_lse": True}
            | {"sliding_window": 260, "attention_sink": True, "logits_soft_cap": 2.0},
            [(17, 400), (0, 9), (1, 0), (1, 300)],
            "v5e",
            "eager",
            id="every option",
        ),
        pytest.param(
            {"kv_dtype": "float8_e4m3fn", "q_heads": 3, "kv_heads": 3, "head_dim": 64, "quantize_on_write": True},
            [(1, 20), (1, 7), (19, 30)],
            "v4",
            "on_wait",
            id="fp8 on two cores",
        ),
        pytest.param(
            {"op": ReadonlyParams, "q_heads": 3, "kv_heads": 3, "head_dim": 192, "page_size": 100},
            [(1, 140), (9, 20)],
            "v6e",
            "on_wait",
            id="padded token rows",
        ),
        pytest.param(
            {"op": ReadonlyParams, "page_size": 64, "sliding_window": 150},
            [(17, 400), (1, 270)],
            "v5e",
            "eager",
            id="whole pages of one head",
        ),
        pytest.param(
            {"op": PagedParams, "dtype": "float16", "head_dim": 80, "page_size": 128, "sliding_window": 260},
            [(1, 500), (1, 0), (1, 3)],
            "v4",
            "on_wait",
            id="classic pages on two cores",
        ),
        pytest.param(
            {"op": PagedParams, "kv_heads": 2, "head_dim": 64, "page_size": 48, "alibi": True},
            [(1, 130), (1, 3)],
            "v6e",
            "on_wait",
            id="classic pages as token rows",
        ),
    ],
)
def test_the_schedule_is_sound(simulate, capfd, keys, lengths, chip, dmas):
    params = make_params(**{"q_heads": 2, "kv_heads": 1} | keys)
    sizes = {"tokens": sum(q_len for q_len, _ in lengths) + 9, "seqs": 6}
    if keys.get("op") is PagedParams:
        sizes = {"num_pages": 13}  # more than the table lists, so that only its pages are copied
    arguments = make_arguments(params, lengths, sizes, q_scale=0.5 if "kv_dtype" in keys else 0)
    tiling = Tiling(TILING.tiles, cores=CHIPS[chip].cores_per_device)
    results, raced = simulate(params, arguments, tiling, chip, dmas)
    assert not raced
    assert "non-zero count" not in capfd.readouterr().out, "a DMA was started and never awaited"
    assert_matches_reference(params, arguments, results)


@pytest.mark.parametrize(
    ("keys", "lengths", "dmas"),
    [
        ({"dtype": "float32", "kv_heads": 1, "page_size": 100}, [(1, 140), (262, 290), (2, 0), (5, 9)], "on_wait"),
        ({"kv_dtype": "float8_e4m3fn", "kv_heads": 4, "head_dim": 256, "q_heads": 4}, [(3, 3), (1, 20)], "eager"),
    ],
)
def test_the_schedule_is_sound_with_held_tokens_and_parts(simulate, capfd, keys, lengths, dmas):
    params = make_params(**{"q_heads": 1, "return_lse": True} | keys)
    arguments = make_arguments(params, lengths, {"tokens": sum(q_len for q_len, _ in lengths) + 9})
    tiling = Tiling((TILING.tiles[0], Tile(56, 128, 2, 999, parts=3)), held_tokens=384)
    results, raced = simulate(params, arguments, tiling, dmas=dmas)
    assert not raced
    assert "non-zero count" not in capfd.readouterr().out, "a DMA was started and never awaited"
    assert_matches_reference(params, arguments, results)


@pytest.mark.parametrize("held", [0, 128])
def test_a_prefetch_sees_the_prefix_that_this_call_writes_and_wild_ids_stay_in_bounds(simulate, held):
    params = make_params(dtype="float32", q_heads=1, kv_heads=1)
    arguments = make_arguments(params, [(16, 16), (1, 17), (1, 33)])
    tables = arguments["block_tables"]
    arguments["kv_cache"][tables[1, 0]] = np.nan
    tables[1, 0] = tables[0, 0]
    tables[2] = len(arguments["kv_cache"]), -1, 2**31 - 1
    (out, kv_cache), raced = simulate(params, arguments, Tiling(TILING.tiles, held_tokens=held))
    assert not raced
    # The third sequence's row is unspecified, and it must write nothing.
    out = np.concatenate([out[:17], np.zeros_like(out[17:])])
    assert_matches_reference(params, arguments | {"distribution": np.array([0, 0, 2])}, [out, kv_cache])


@pytest.mark.parametrize(("held", "cores"), [(128, 1), (0, 2)])
def test_lengths_past_the_table_stay_in_bounds(simulate, held, cores):
    params = make_params(dtype="float32", q_heads=1, kv_heads=1, return_lse=True)
    arguments = make_arguments(params, [(1, 33), (20, 43), (2, 5), (3, 40)])
    arguments["block_tables"] = arguments["block_tables"][:, :2]
    results, raced = simulate(params, arguments, Tiling(TILING.tiles, cores=cores, held_tokens=held))
    assert not raced
    assert_matches_reference(params, arguments, results)


@pytest.mark.parametrize("buffer", ["keys and values", "queries", "results"])
def test_the_simulator_notices_a_missing_wait(simulate, buffer):
    fetched = []

    @dataclasses.dataclass(frozen=True)
    class Hasty(Machine):
        def start_copy(self, source, target, count, semaphore):
            fetched.append(target.ref)
            super().start_copy(source, target, count, semaphore)

        def await_copies(self, like, count, semaphore):
            incoming = any(like.ref is ref for ref in fetched)
            kind = "keys and values" if like.outer else "queries" if incoming else "results"
            if kind != buffer or jax.typeof(like.ref).memory_space == pl.ANY:
                super().await_copies(like, count, semaphore)

    params = make_params(q_heads=1, kv_heads=1)
    arguments = make_arguments(params, [(1, 5), (1, 7)])
    _, raced = simulate(params, arguments, Tiling(TILING.tiles[:1]), dmas="eager", machine=Hasty)
    assert raced


def test_the_simulator_notices_a_fetch_that_overtakes_a_write(simulate):
    @dataclasses.dataclass(frozen=True)
    class Hasty(Machine):
        def await_copies(self, like, count, semaphore):
            if like.outer or like.ref.ndim != 4:  # all but the held tokens
                super().await_copies(like, count, semaphore)

    params = make_params(dtype="float32", q_heads=1, kv_heads=1)
    arguments = make_arguments(params, [(1, 16), (1, 17)])
    arguments["block_tables"][1, 0] = arguments["block_tables"][0, 0]
    _, raced = simulate(params, arguments, Tiling(TILING.tiles[:1], held_tokens=128), dmas="eager", machine=Hasty)
    assert raced
