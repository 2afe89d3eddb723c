"""Over the fake driver, the winner for 40 and 256 elements is a block of 32, and for 2,048 one of 256."""

import pytest
import torch
import triton
from triton.runtime.autotuner import Autotuner, Heuristics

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


def test_one_key_may_need_another_choice_for_other_constexprs(gpu, serve, monkeypatch):
    with serve(strict=True):
        for even in (True, False, True):
            monkeypatch.setitem(kernels.sum_kernel.values, "EVEN", lambda named, even=even: even)
            kernels.total(on_gpu, 2048)
    assert [launch.grid[0] for launch in gpu.launches] == [2048 // 256, 2048 // 32, 2048 // 256]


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


def test_one_guard_for_the_wrappers_launches_what_their_run_does(gpu, serve, monkeypatch):
    """The first launch of a kind goes through `run`, the second teaches the guard, and the third is the guard's own."""
    x, out = on_gpu(torch.zeros(4097)), on_gpu(torch.zeros(4096))

    def grid(named):
        return (triton.cdiv(named["count"], named["BLOCK"]), 1 + named["EVEN"])

    calls = [
        *((kernels.copy_kernel, (x, out, count), {}) for count in (256, 4096, 40, 1, 4000)),
        (kernels.copy_kernel, (on_gpu(x[1:]), out), {"count": 256}),
        (kernels.fill_kernel, (out,), {"count": 512}),
        (kernels.fill_kernel, (out, 41), {"value": 9}),
    ]
    with serve(strict=True):
        for kernel, args, kwargs in calls:
            kernel.run(*args, grid=grid, warmup=False, **kwargs)
        for kernel, args, kwargs in calls * 2:
            kernel[grid](*args, **kwargs)
        with monkeypatch.context() as patch:
            for kind in (Autotuner, Heuristics):
                patch.setattr(kind, "run", None)
            for kernel, args, kwargs in calls:
                kernel[grid](*args, **kwargs)
        assert gpu.launches == gpu.launches[: len(calls)] * 4
        assert len(set(map(str, gpu.launches))) == len(calls)

        tuner = kernels.copy_kernel.fn
        tuner.cache.update(dict.fromkeys(tuner.cache, tuner.configs[0]))
        kernels.copy_kernel[grid](x, out, 4096)
        assert (gpu.launches[-1].grid[0], tuner.best_config) == (4096 // 32, tuner.configs[0])
        monkeypatch.setattr(kernels.copy_kernel.fn.fn, "_src", f"{tuner.fn.src}    pass\n")
        with pytest.raises(nojit.NoBucketError, match="source of copy_kernel has changed"):
            kernels.copy_kernel[grid](x, out, 4096)
