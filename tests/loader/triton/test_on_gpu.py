"""Record, build and serve on a real GPU, with the JIT beside."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nojit
from support import recorded_kernels as kernels
from support.pages import ROOT
from support.recordings import Workshop, usual_traffic

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("recorded-on-gpu")]


def to_gpu(tensor):
    """With its offset into its storage, and so its alignment."""
    offset = tensor.storage_offset()
    return (
        torch.empty(tensor.numel() + offset, dtype=tensor.dtype, device="cuda")[offset:]
        .view(tensor.shape)
        .copy_(tensor)
    )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("clusters and dependent launches need compute capability 9")
    workshop = Workshop(tmp_path_factory.mktemp("on-gpu"), None)
    assert not workshop.record(lambda: usual_traffic(to_gpu)).notes
    return nojit.load(workshop.build())


def seeded(case, *arguments, **options):
    torch.manual_seed(0)
    return case(to_gpu, *arguments, **options)


@pytest.mark.parametrize("case", kernels.CASES)
def test_recorded_launches_give_the_jits_bits_and_others_are_right(bundle, case):
    expected = [seeded(case, count)[0] for count in (256, 2048)]
    with bundle.serve_triton(strict=True) as serving:
        for _ in range(3):
            assert all(map(torch.equal, expected, [seeded(case, count)[0] for count in (256, 2048)]))
            for count in (1, 33, 1000, 8192):
                torch.testing.assert_close(*seeded(case, count))
    assert serving.stats()["hits"] + serving.stats()["slow"] == 18


@pytest.mark.parametrize("options", [{"stride": 3}, {"offset": 1}, {"bias": True}])
def test_fallbacks_are_right(bundle, options):
    with bundle.serve_triton(strict=True):
        torch.testing.assert_close(*seeded(kernels.scale, 1001, **options))


def test_a_miss_is_compiled_after_the_driver_module_was_spared(bundle):
    with bundle.serve_triton() as serving:
        torch.testing.assert_close(*seeded(kernels.scale, 1000, block=64))
    assert serving.stats()["misses"] == 1


def test_graphs_streams_threads_and_pinned_memory(bundle):
    x, out = torch.zeros(1024, device="cuda"), torch.zeros(1024, device="cuda")

    def launch(source, target):
        kernels.scale_kernel[(2,)](source, target, 1024, 1, 2.0, None, 512)

    def on_own_stream(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            source, target = torch.full_like(x, value), torch.empty_like(x)
            torch.cuda._sleep(10_000_000)
            source += 1
            launch(source, target)
            return target[-1].item()

    with bundle.serve_triton(strict=True):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch(x, out)
        x.fill_(5)
        graph.replay()
        assert out[-1].item() == 13.25
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(on_own_stream, range(8))) == [2 * value + 5.25 for value in range(8)]
            threads.submit(launch, torch.ones(1024).pin_memory(), out).result()
        assert out[-1].item() == 5.25
        with pytest.raises(ValueError, match="CPU tensor"):
            launch(torch.ones(1024), out)


def test_torch_compile_keeps_its_own_kernels_and_those_inside_it(bundle):
    def function(x):
        first, second = torch.empty_like(x), torch.empty_like(x)
        kernels.dependent_kernel[(8,)](x.sin(), first, 2048, launch_pdl=False)
        kernels.copy_kernel[lambda named: (2048 // named["BLOCK"],)](first, second, 2048)
        return second.cos()

    x = torch.randn(2048, device="cuda")
    with (
        bundle.serve_triton(strict=True) as serving,
        torch._inductor.config.patch(compile_threads=1, force_disable_caches=True),
    ):
        torch.testing.assert_close(torch.compile(function)(x), (x.sin() - 1).cos())
    assert serving.stats()["inductor"] > 0
    assert serving.stats()["misses"] == 0


def test_the_example_runs_with_no_compiler_and_no_cache(tmp_path, monkeypatch):
    def nojit_command(*arguments):
        return subprocess.check_output(
            [sys.executable, "-m", "nojit_aot", *map(str, arguments)], cwd=tmp_path, text=True
        )

    example = "--", sys.executable, ROOT / "examples/triton_program.py"
    nojit_command("record", "--out", "shapes/program.toml", *example, 1, 100, 4096)
    nojit_command("build", "--no-cache")
    for name, value in {"CC": "/bin/false", "TRITON_CACHE_DIR": "/proc/nowhere"}.items():
        monkeypatch.setenv(name, value)
    lines = nojit_command("run", "--strict", "artifacts", *example, 7, 640, 20000).splitlines()
    assert [float(line.split()[-1]) < 1e-5 for line in lines] == [True] * 3
