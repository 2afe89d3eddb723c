"""Check and time programs on the GPU. They run through the loader, as they will in a server."""

import functools
import itertools
import math
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nojit import IncompatibleBundleError, LoadedOp, binding
from nojit.cuda.runtime import CudaRuntime
from nojit.format.index import TargetEntry
from nojit.runtime import Options
from nojit.tensors import to_numpy, to_torch
from nojit_aot.backends import Results, as_tuple
from nojit_aot.spec import OpSpec
from nojit_aot.tuning import timing
from nojit_aot.tuning.batches import Arguments, Batches, input_sets
from nojit_aot.tuning.comparison import Program
from nojit_aot.tuning.speedup import Samples
from nojit_aot.verify import parity

# Shorter than a benchmark's: a search takes thousands of them, and needs only ratios.
_BURST_US, _REST_S = 600, 0.0005
# For the steps of all programs that are timed together. Each holds a copy of its page table.
_STEP_BYTES = 2 << 30


class Bench:
    device = "cuda"

    def __init__(self) -> None:
        self._steps: Sequence[Any] = ()
        self._batches: dict[tuple[str, tuple[int, ...]], Batches] = {}
        self._examples: dict[tuple[str, str], tuple[Arguments, Results]] = {}

    def set_steps(self, steps: Sequence[Any]) -> None:
        self._steps = steps

    def start(self) -> str:
        """Initialize CUDA, and return the GPU's name."""
        torch.cuda.synchronize()
        return torch.cuda.get_device_name()

    def prepare(self, spec: OpSpec, bucket: dict[str, int]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Run the reference, which may be slow. Return the names of the checked batches and of the timed ones."""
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
        """Say how the program's results differ from the reference's, as one call or as a step, or return None."""
        op = _open(spec, program)
        ways = (False, True) if op.can_schedule else (False,)
        for name, as_step in itertools.product(self._batches[spec.name, spec.bounds(bucket)].checked, ways):
            arguments, expected = self._examples[spec.name, name]
            tensors = {key: to_torch(value, self.device) for key, value in arguments.items()}
            call = _scheduled_layer(spec, op, tensors) if as_step else functools.partial(op, **tensors)
            found = tuple(map(to_numpy, as_tuple(call(**self._poisoned_outputs(spec, arguments)))))
            if problems := parity.inaccuracies(spec, found, expected):
                return f"on {name}{' as a step' if as_step else ''}, {'; '.join(problems)}"
        return None

    def time(self, spec: OpSpec, bucket: dict[str, int], programs: Sequence[Program], rounds: int) -> list[Samples]:
        """Return each program's times. If the op has `schedule`, a batch counts twice: as one call, and as a layer."""
        ops = [_open(spec, program) for program in programs]
        samples: list[Samples] = [[] for _ in ops]
        for make in self._batches[spec.name, spec.bounds(bucket)].timed.values():
            inputs = make(self.device)
            ways = [[[functools.partial(op, **arguments) for arguments in inputs] for op in ops]]
            if ops[0].can_schedule:
                step_bytes = sum(array.nbytes for array in _scheduled_layer(spec, ops[0], inputs[0]).func.arrays)
                fitting = inputs[: math.ceil(_STEP_BYTES / (step_bytes * len(ops)))]
                ways.append([[_scheduled_layer(spec, op, arguments) for arguments in fitting] for op in ops])
            for calls in ways:
                for at, times in timing.samples_us(dict(enumerate(calls)), 1 + rounds, _BURST_US, _REST_S).items():
                    samples[at].append(times[1:])  # a graph's first replay also uploads it
        return samples

    def _poisoned_outputs(self, spec: OpSpec, arguments: Arguments) -> dict[str, Any]:
        """Memory that torch reuses may still hold the right answer, from the candidate before."""
        signature = spec.signature
        values = binding.bind(signature, arguments)
        outputs = {}
        for array in signature.outputs:
            output = torch.empty(binding.shape_of(array, values), dtype=getattr(torch, array.dtype), device=self.device)
            output.view(-1).view(torch.uint8).fill_(0xFF)
            outputs[array.name] = output
        return outputs


def batches_of(spec: OpSpec, bucket: Mapping[str, int], steps: Sequence[Any]) -> Batches:
    """Return the op's own batches for this bucket, or else examples of its smallest, middle and largest sizes."""
    sizes = spec.served(bucket)
    if spec.op.tuner and spec.op.tuner.batches:
        batches: Batches = pkgutil.resolve_name(spec.op.tuner.batches)(spec.params, sizes, steps)
        return batches

    def example(sizes: Mapping[str, int]) -> Arguments:
        return spec.op.arguments(spec.params, sizes, np.random.default_rng(0))

    def copies(sizes: Mapping[str, int], device: str) -> list[Arguments]:
        arguments = example(sizes)
        count = input_sets(sum(getattr(value, "nbytes", 0) for value in arguments.values()))
        return [{name: to_torch(value, device) for name, value in arguments.items()} for _ in range(count)]

    least, middle, most = ({axis: of[at * (len(of) - 1) // 2] for axis, of in sizes.items()} for at in range(3))
    return Batches(
        {str(each): functools.partial(example, each) for each in (least, most)},
        {str(each): functools.partial(copies, each) for each in (middle, most)},
    )


def _scheduled_layer(spec: OpSpec, op: LoadedOp, arguments: Arguments) -> Any:
    """Schedule the `arguments` of a single call. Return the step, as a `functools.partial` with a layer's arguments."""
    scheduled, per_layer = parity.split_arguments(spec, arguments)
    return functools.partial(op.schedule(**scheduled), **per_layer)


def _open(spec: OpSpec, program: Program) -> LoadedOp:
    runtime, target = CudaRuntime(None, Options()), str(spec.target)
    if refusal := runtime.refusal(target, TargetEntry(program.fingerprint, {spec.name: program.entry})):
        raise IncompatibleBundleError(refusal)
    return runtime.open(target, spec.name, program.entry, program.cubins)
