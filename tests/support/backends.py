"""Three ways to run an op, behind one interface, so that one suite tests them all."""

import functools
import tempfile
from pathlib import Path

import pytest

import nojit
from nojit import binding
from nojit_aot.verify import parity
from support.bundles import OP_NAME, build_bundle, gpu_target, write_spec
from support.interpreter import interpret

BACKENDS = ["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


class Backend:
    """`run` gives NumPy results. With `against_jit`, an artifact's must first equal the JIT's, bit for bit.

    With `step`, it schedules a step and calls one layer. Otherwise attention is built without those kernels.
    """

    def __init__(self, kind, kernel, buckets, *, against_jit=True, step=False, **keys):
        self.kind, self._against_jit, self._step = kind, against_jit, step
        keys |= {"schedule": step} if "attention" in kernel else {}
        target = {"cpu": "cpu", "interpreter": "cuda:sm80"}.get(kind) or gpu_target()
        with tempfile.TemporaryDirectory() as folder:
            self.spec = write_spec(Path(folder), target, kernel, buckets, **keys)
            if kind != "interpreter":
                bundle = build_bundle(Path(folder), self.spec)
                self.op = nojit.load(bundle, target=target)[OP_NAME]
                self.checked_op = nojit.load(bundle, target=target, check=True)[OP_NAME]
        self.params = self.spec.params
        self._variants = list(self.spec.variants())

    def run(self, arguments):
        sizes = binding.bind(self.spec.signature, arguments)
        position, variant = next(
            (position, variant)
            for position, variant in enumerate(self._variants)
            if all(sizes[axis] <= bound for axis, bound in variant.bucket.items())
        )
        if self.kind == "interpreter":
            if self._step:
                return parity.step_jit_runner(self.spec, variant, interpreting)(arguments)
            return interpret(self.spec, variant.bucket, arguments)
        found = (parity.step_runner if self._step else parity.artifact_runner)(self.spec, self.op)(arguments)
        if self._against_jit:
            assert [ours.tobytes() for ours in found] == [theirs.tobytes() for theirs in self._jit(position)(arguments)]
        return found

    def check(self, arguments):
        """Run, and check the results against the reference."""
        found = self.run(arguments)
        assert parity.inaccuracies(self.spec, found, parity.run_reference(self.spec, arguments)) == []
        return found

    @functools.cache  # noqa: B019 (backends live as long as the session)
    def _jit(self, position):
        return (parity.step_jit_runner if self._step else parity.jit_runner)(self.spec, self._variants[position])


def interpreting(spec, variant):
    return functools.partial(interpret, spec, variant.bucket)


def grouped(name, *values):
    """A parameter whose tests stay in one process, where what they build is shared."""
    return pytest.param(*values, id=name, marks=pytest.mark.xdist_group(name))
