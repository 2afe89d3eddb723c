"""The two stages of a CUDA op. Each is an op of its own, whose buckets are chosen by the step's capacity."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nojit import binding
from nojit.errors import naming_errors
from nojit.format.index import OpEntry
from nojit.format.signature import Signature
from nojit.format.stage import Stage, capacity_name
from nojit.op import LoadedOp
from nojit.stats import CallStats
from nojit.step import Stages, Step


class PlannedStages(Stages):
    def __init__(
        self, op: LoadedOp, entry: OpEntry, stage: Stage, stats: CallStats, check: bool,
        open_op: Callable[[str, OpEntry], LoadedOp],
    ) -> None:  # fmt: skip
        super().__init__(op, stage)
        self._stats, self._check = stats, check
        self._schedule = open_op(f"{op.name}.schedule", _stage_entry(entry, self._schedule_signature, 0))
        self._layer = open_op(op.name, _stage_entry(entry, self._layer_signature, 1))

    def run_layer(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.to_check is not None:
            self._check_values(step, step.to_check, args, kwargs)
        results = self._layer(*step.arrays, *args, **step.sizes, **kwargs)
        step.counter.calls += 1
        if step.captured != step.sizes and _is_capturing(step.arrays[0]):
            # The graph's kernels would run past the ends of these arrays if the step were refilled with more.
            step.captured = dict(step.sizes)
        return results

    def _fill(self, step: Step, named: dict[str, Any], values: dict[str, Any], bucket: Mapping[str, int]) -> None:
        arguments = named | {capacity_name(axis): bound for axis, bound in bucket.items()}
        if step.arrays and _is_tensor(step.arrays[0]):  # JAX arrays cannot be refilled
            arguments |= {array.name: tensor for array, tensor in zip(self._stage.state, step.arrays, strict=True)}
        step.arrays = _as_tuple(self._schedule(**arguments))
        step.to_check = _on_host({name: named[name] for name in self._stage.arrays}) if self._check else None
        step.counter = self._stats.counter(values, bucket)

    def _check_values(self, step: Step, held: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check the op's rules. That waits for a layer, since they may need the size of its cache."""
        from nojit.rules import check_values  # imported late, because it imports NumPy

        signature = self._op.signature
        with naming_errors(self.name):
            named = self._name_layer(step, args, kwargs) | held
            if all(hasattr(named[array.name], "dtype") for array in signature.inputs):  # or the layer refuses them
                check_values(signature, binding.bind(signature, named), held.__getitem__)

    def _trace_schedule(self, named: dict[str, Any]) -> tuple[Any, ...]:
        return _as_tuple(self._schedule.as_torch_op()(**named))

    def _trace_layer(self, named: dict[str, Any], sizes: dict[str, int]) -> Any:
        return self._layer.as_torch_op()(**named, **sizes)


def _stage_entry(entry: OpEntry, signature: Signature, position: int) -> OpEntry:
    def by_capacity(sizes: Mapping[str, Any]) -> dict[str, Any]:
        return {capacity_name(axis): value for axis, value in sizes.items()}

    variants = tuple(
        replace(variant, bucket=by_capacity(variant.bucket), plan=variant.stage_plans[position], stage_plans=())
        for variant in entry.variants
    )
    axes = by_capacity(entry.buckets), by_capacity(entry.origins)
    open_ended = tuple(map(capacity_name, entry.open_ended))
    return OpEntry(entry.kernel, entry.params, signature, *axes, variants, plans=entry.plans, open_ended=open_ended)


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "data_ptr")


def _is_capturing(array: Any) -> bool:
    return _is_tensor(array) and bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def _on_host(arrays: dict[str, Any]) -> dict[str, Any] | None:
    """Copy `arrays` to the host. Return None while JAX traces or CUDA captures, when they have no values yet."""
    import numpy as np

    tracer = sys.modules["jax"].core.Tracer if "jax" in sys.modules else ()
    if any(isinstance(array, tracer) or _is_capturing(array) for array in arrays.values()):
        return None
    return {name: np.array(array.cpu().numpy() if _is_tensor(array) else array) for name, array in arrays.items()}


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
