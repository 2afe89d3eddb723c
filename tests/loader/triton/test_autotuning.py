"""Over the fake driver, the winner for 40 and 256 elements is a block of 32, and for 2,048 one of 256."""

import pytest
import torch
import triton
from triton.runtime.autotuner import Autotuner

import nojit
from support import recorded_kernels as kernels
from support.fake_gpu import on_gpu

pytestmark = pytest.mark.xdist_group("recorded")

TUNER = kernels.sum_kernel.fn


@pytest.fixture
def serve(gpu, recorded, monkeypatch):
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: pytest.fail("a config was benchmarked"))
    return nojit.load(recorded.bundle).serve_triton


def test_only_the_winners_are_recorded(recorded):
    (kernel,) = (each for each in recorded.merged.recording.kernels.values() if each.name.endswith("sum_kernel"))
    assert sorted((it.arguments["BLOCK"], it.arguments["EVEN"]) for it in kernel.variants) == [
        (32, False),
        (32, True),
        (256, True),
    ]
    assert sorted((int(it.key["count"][1:]), it.config["BLOCK"]) for it in kernel.choices) == [
        (40, "=32"),
        (256, "=32"),
        (2048, "=256"),
    ]


@pytest.mark.parametrize(
    ("count", "block"),
    [(512, 32), (1024, 256), (1 << 20, 256), (3000, 32)],
    ids=["near 256", "near 2,048", "past all", "the nearest is not built for an uneven count"],
)
def test_a_new_key_takes_the_nearest_built_choice_and_its_pre_hook_runs(gpu, serve, count, block):
    with serve(strict=True):
        for _ in range(2):
            out, _ = kernels.total(on_gpu, count)
            assert out.item() == 0
    assert [launch.grid[0] for launch in gpu.launches] == [triton.cdiv(count, block)] * 2
    assert TUNER.best_config.kwargs == {"BLOCK": block}


def test_a_choice_that_pruning_forbids_is_not_taken(gpu, serve, monkeypatch):
    with serve(strict=True):
        monkeypatch.setattr(TUNER, "early_config_prune", lambda configs, named, **kwargs: configs[:2])
        kernels.total(on_gpu, 2048)
        assert gpu.launches[-1].grid[0] == 2048 // 32
        monkeypatch.setattr(TUNER, "early_config_prune", lambda configs, named, **kwargs: configs[1:2])
        with pytest.raises(nojit.NoBucketError, match="survives pruning"):
            kernels.total(on_gpu, 4096)


@pytest.mark.parametrize("other", [{"negate": True}, {"dtype": torch.float32}])
def test_other_flags_or_dtypes_miss_and_still_nothing_is_benchmarked(gpu, serve, other):
    with serve(strict=True), pytest.raises(nojit.NoBucketError, match="no recorded autotune choice"):
        kernels.total(on_gpu, 2048, **other)
    with serve() as serving:
        kernels.total(on_gpu, 2048, **other)
    assert [launch.grid[0] for launch in gpu.jit_launches] == [2048 // 256]
    assert serving.stats()["misses"] == 1


def test_a_subclass_runs_and_may_choose_for_itself(gpu, serve, monkeypatch):
    class Stubborn(Autotuner):
        def run(self, *args, **kwargs):
            self.cache.update(dict.fromkeys(self.cache, self.configs[0]))
            return super().run(*args, **kwargs)

    monkeypatch.setattr(TUNER, "__class__", Stubborn)
    with serve(strict=True):
        for _ in range(2):
            kernels.total(on_gpu, 2048)
    assert [launch.grid[0] for launch in gpu.launches] == [2048 // 256, 2048 // 32]


def test_a_warm_up_loads_the_configs_that_were_built(gpu, serve):
    with serve(strict=True):
        warmed = TUNER.warmup(torch.int32, torch.int32, 2048, NEGATE=False, EVEN=True, grid=(1,))
    assert (len(warmed), len(gpu.modules), gpu.launches) == (2, 2, [])
