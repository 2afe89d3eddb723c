"""An op's optional first stage: work that is done once for a step, and serves each of its layers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from nojit.format.signature import Array, Scalar, Signature


def capacity_name(axis: str) -> str:
    """Return the name of the most that a step can hold on `axis`."""
    return f"max_{axis}"


@dataclass(frozen=True)
class Stage:
    """Splits an op's arguments between `schedule` and the layers' calls."""

    # The arrays that `schedule` takes. A layer's call takes the others.
    arrays: tuple[str, ...]
    # CUDA: what `schedule` computes from them, and a layer gets in their place. Its shapes must name the capacity of
    # each axis, and no other size. On XLA targets there is none, and a step holds `arrays`.
    state: tuple[Array, ...] = ()

    def scheduled(self, signature: Signature) -> tuple[Array, ...]:
        """Return the arrays of the op's `signature` that `schedule` takes."""
        return tuple(array for array in signature.arrays if array.name in self.arrays)

    def per_layer(self, signature: Signature) -> tuple[Array, ...]:
        """Return the arrays of the op's `signature` that a layer's call takes."""
        return tuple(array for array in signature.arrays if array.name not in self.arrays)

    def layer_axes(self, signature: Signature, axes: Iterable[str]) -> list[str]:
        """Return those of the op's `axes` that a layer's arrays have. They must agree with the step."""
        return [axis for axis in axes if _gives(self.per_layer(signature), axis)]

    def schedule_signature(self, signature: Signature, axes: Collection[str]) -> Signature:
        """Return what `schedule` takes: its arrays, each of `axes` that those do not give, and the capacities."""
        arrays = self.scheduled(signature)
        sizes = [Scalar(axis, "int32", low=0) for axis in axes if not _gives(arrays, axis)]
        capacities = [Scalar(capacity_name(axis), "int32", default=axis, low=axis) for axis in axes]
        return Signature(arrays, self.state, (*sizes, *capacities))

    def layer_signature(self, signature: Signature, axes: Collection[str]) -> Signature:
        """Return what a layer takes: what the step holds, the caller's arguments, and the step's sizes."""
        held, arrays = self.state or self.scheduled(signature), self.per_layer(signature)
        sizes = [Scalar(axis, "int32", default=axis, low=0) for axis in self.layer_axes(signature, axes)]
        multiples = {name: multiple for name, multiple in (signature.multiples or {}).items() if _gives(arrays, name)}
        scalars = (*signature.scalars, *sizes)
        return replace(signature, arrays=(*held, *arrays), scalars=scalars, rules=(), multiples=multiples or None)


def _gives(arrays: Iterable[Array], size: str) -> bool:
    return any(size in array.shape for array in arrays)
