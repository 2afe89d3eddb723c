import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import nojit
from nojit import binding
from nojit.cuda import driver
from nojit_aot.authoring.targets import parse_target
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import parity
from support.bundles import build_bundle, gpu_target, write_spec

SIZES = {
    "attention": {"tokens": 20, "seqs": 3, "pages_per_seq": 6, "num_pages": 24},
    "mask": {"rows": 5, "width": 70},
    "nsa": {"batch": 2, "tokens": 40},
}


class Ops:
    """The ops of ops.toml for one target, and on CUDA the toy op too."""

    def __init__(self, folder, target):
        specs = read_manifest(Path(__file__).with_name("ops.toml"), [parse_target(target)])
        if target != "cpu":
            specs.append(write_spec(folder, target, "support.cuda_ops:SCALE", {"rows": 64}))
        self.specs = {spec.name.removeprefix("ops/"): spec for spec in specs}
        self.target, self.folder = target, build_bundle(folder, *specs)

    def load(self, name, **options):
        return nojit.load(self.folder, target=self.target, **options)[self.specs[name].name]

    def example(self, name, seed=0, **sizes):
        """In the order of a call."""
        spec = self.specs[name]
        named = spec.op.example(spec.params, SIZES[name] | sizes, np.random.default_rng(seed))
        return {name: named.get(name) for name in binding.parameter_names(spec.signature, ())}

    def assert_right(self, name, arguments, results):
        spec = self.specs[name]
        assert parity.inaccuracies(spec, tuple(results), parity.run_reference(spec, arguments)) == []


@pytest.fixture(scope="session")
def ops_for(tmp_path_factory):
    return functools.cache(lambda target: Ops(tmp_path_factory.mktemp("ops"), target))


@pytest.fixture(scope="session")
def cuda(ops_for):
    """For this machine's GPU, or else for the fake one."""
    try:
        driver.library()
    except nojit.DeviceError:
        return ops_for("cuda:sm89")
    return ops_for(gpu_target())


@pytest.fixture
def fake_driver(cuda, monkeypatch):
    from support.fake_gpu import FakeDriver

    capability = divmod(int(cuda.target.removeprefix("cuda:sm")), 10)
    return FakeDriver(capabilities=[capability] * 2).install(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture
def ops(device, ops_for, request):
    return ops_for("cpu") if device == "cpu" else request.getfixturevalue("cuda")
