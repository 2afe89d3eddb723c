"""`run` takes a test through each form of an op: the `cpu` executable, Triton's interpreter, and the cubin."""

import os
from pathlib import Path

import numpy as np
import pytest

import nojit
from nojit_aot.authoring.targets import parse_target
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest
from nojit_aot.verify import parity
from support.interpreter import interpret


class Form:
    def __init__(self, target, folder=None):
        specs = read_manifest(Path(__file__).with_name("sparse.toml"), [parse_target(target)])
        self.specs = {spec.name.removeprefix("sparse/"): spec for spec in specs}
        self.folder = folder
        if folder:
            build(specs, folder, jobs=min(os.cpu_count(), 16) if target != "cpu" else 1)
            self.bundle = nojit.load(folder, target=target)

    def __getitem__(self, name):
        return self.bundle[f"sparse/{name}"]

    def __call__(self, name, **arguments):
        """The op's result, which has been held to the reference's."""
        spec = self.specs[name]
        if self.folder:
            found = parity.artifact_runner(spec, self[name])(arguments)
        else:
            found = interpret(spec, next(spec.variants()).bucket, arguments)
        expected = parity.run_reference(spec, arguments)
        assert [(one.shape, one.dtype) for one in found] == [(one.shape, one.dtype) for one in expected]
        assert parity.inaccuracies(spec, found, expected) == []
        return found[0]

    def example(self, name, **sizes):
        spec = self.specs[name]
        return spec.op.example(spec.params, sizes, np.random.default_rng(0))

    def disagreements(self, name, arguments):
        """Between the artifact and the JIT."""
        spec = self.specs[name]
        jit = parity.jit_runner(spec, next(spec.variants()))
        return parity.disagreements(spec, parity.artifact_runner(spec, self[name]), jit, arguments)


@pytest.fixture(scope="session")
def cpu(tmp_path_factory):
    return Form("cpu", tmp_path_factory.mktemp("sparse"))


@pytest.fixture(scope="session")
def interpreter():
    return Form("cuda:sm80")


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    import torch

    return Form("cuda:sm{}{}".format(*torch.cuda.get_device_capability()), tmp_path_factory.mktemp("sparse"))


@pytest.fixture(params=["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def built(request):
    return request.getfixturevalue(request.param)
