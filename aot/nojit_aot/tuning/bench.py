"""Check and time programs on the GPU. They run through the loader, as they will in a server."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from nojit import IncompatibleBundleError, LoadedOp, binding
from nojit.index import OpEntry, TargetEntry, Variant
from nojit.runtime import Options, find_runtime
from nojit_aot import parity
from nojit_aot.cuda.tensors import to_numpy, to_torch
from nojit_aot.spec import OpSpec
from nojit_aot.traffic import Step
from nojit_aot.tuning import timing
from nojit_aot.tuning.batches import Arguments, Batches, batches_of
from nojit_aot.tuning.programs import Program
from nojit_aot.tuning.verdict import Samples

# Shorter than a benchmark's: a search takes thousands of them, and needs only ratios.
_BURST_US, _REST_S = 600, 0.0005


class Bench:
    device = "cuda"

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._batches: dict[tuple[str, tuple[int, ...]], Batches] = {}
        self._examples: dict[tuple[str, str], tuple[Arguments, parity.Results]] = {}

    def start(self) -> str:
        """Returns the GPU's name."""
        torch.cuda.synchronize()
        return torch.cuda.get_device_name()

    def prepare(self, spec: OpSpec, bucket: dict[str, int]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Runs the reference, so it may be slow. Returns the names of the checked and of the timed batches."""
        if (key := (spec.name, spec.bounds(bucket))) not in self._batches:
            self._batches[key] = batches_of(spec, bucket, self._steps)
        checked, timed = self._batches[key]
        if not (checked and timed):
            raise ValueError("expected the op to give a batch to check and a batch to time")
        for name, make in checked.items():
            if (spec.name, name) not in self._examples:
                arguments = make()
                self._examples[spec.name, name] = arguments, parity.run_reference(spec, arguments)
        return tuple(checked), tuple(timed)

    def check(self, spec: OpSpec, bucket: dict[str, int], program: Program) -> str | None:
        """How the program falls short of the reference, if it does."""
        op = _open(spec, bucket, program)
        for name in self._batches[spec.name, spec.bounds(bucket)].checked:
            arguments, expected = self._examples[spec.name, name]
            tensors = {key: to_torch(value, self.device) for key, value in arguments.items()}
            results = op(**tensors | self._spoilt_outputs(spec, arguments))
            found = tuple(map(to_numpy, results if isinstance(results, tuple) else (results,)))
            if problems := parity.inaccuracies(spec, found, expected):
                return f"on {name}, {'; '.join(problems)}"
        return None

    def time(self, spec: OpSpec, bucket: dict[str, int], programs: Sequence[Program], rounds: int) -> list[Samples]:
        ops = [_open(spec, bucket, program) for program in programs]
        samples: list[Samples] = [[] for _ in ops]
        for make in self._batches[spec.name, spec.bounds(bucket)].timed.values():
            inputs = make(self.device)
            rivals = {at: [functools.partial(op, **arguments) for arguments in inputs] for at, op in enumerate(ops)}
            for at, times in timing.samples_us(rivals, 1 + rounds, _BURST_US, _REST_S).items():
                samples[at].append(times[1:])  # a graph's first replay also uploads it
        return samples

    def _spoilt_outputs(self, spec: OpSpec, arguments: Arguments) -> dict[str, Any]:
        """Memory that torch reuses may still hold the right answer, from the candidate before."""
        signature = spec.signature
        values = binding.bind(signature, arguments)
        outputs = {}
        for array in signature.outputs:
            output = torch.empty(binding.shape_of(array, values), dtype=getattr(torch, array.dtype), device=self.device)
            output.view(-1).view(torch.uint8).fill_(0xFF)
            outputs[array.name] = output
        return outputs


def _open(spec: OpSpec, bucket: dict[str, int], program: Program) -> LoadedOp:
    target, variant = str(spec.target), Variant(bucket, plan=0)
    bounds = spec.only(variant).buckets
    entry = OpEntry(spec.kernel, spec.keys, spec.signature, bounds, spec.origins, (variant,), plans=(program.plan,))
    runtime = find_runtime("cuda", Options())
    if isinstance(runtime, str):
        raise IncompatibleBundleError(runtime)
    if refusal := runtime.refusal(target, TargetEntry(program.fingerprint, {spec.name: entry})):
        raise IncompatibleBundleError(refusal)
    return runtime.open(target, spec.name, entry, program.cubins)
