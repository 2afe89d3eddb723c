"""Declare a loaded op to torch, with the shapes and the mutation that its signature gives."""

import functools
import hashlib
import itertools
import keyword
import operator
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from nojit import binding
from nojit.format.expr import OPERATORS, Expr, Operators, evaluate
from nojit.format.signature import Signature


class _Op(Protocol):
    """The parts of a `LoadedOp` that torch needs."""

    name: str
    signature: Signature

    @property
    def flat(self) -> Callable[..., Any]: ...


# Python's own `min` and `max` would fix a compiled graph to one side of the comparison.
_ON_SYMBOLS: Operators = {
    **OPERATORS,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "<": lambda left, right: torch.sym_ite(left < right, 1, 0),  # type: ignore[no-untyped-call]
}

# Not `torch.library.custom_op`, which wraps each call in several layers of Python.
_library = torch.library.Library("nojit", "FRAGMENT")  # type: ignore[no-untyped-call]
# Never emptied: a compiled graph finds its op by name.
_registered: dict[_Op, str] = {}
_registering = threading.Lock()


def register(op: _Op) -> str:
    """Register `op` with `torch.library`, once, and return its name in `torch.ops.nojit`."""
    with _registering:
        if op not in _registered:
            name = _free_name(op)
            tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
            _library.define(name + _schema(op.signature), tags=tags)  # type: ignore[no-untyped-call]
            # For every device, so that a tensor on the wrong one gets the op's own error.
            _library.impl(name, _without_aliases(op), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
            torch.library.register_fake(f"nojit::{name}", functools.partial(_fake, op.signature), lib=_library)
            _registered[op] = name
        return _registered[op]


def _free_name(op: _Op) -> str:
    """Return an unused name. It hashes the signature, since torch's compile cache knows an op only by name."""
    digest = hashlib.sha256(repr(op.signature).encode()).hexdigest()[:8]
    stem = re.sub(r"^(?![a-zA-Z])", "op_", re.sub(r"[^a-zA-Z0-9]+", "_", f"{op.name} {digest}"))
    names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
    return next(name for name in names if not hasattr(torch.ops.nojit, name))


def _schema(signature: Signature) -> str:
    parameters, optional = [], False
    for position, (kind, name, has_default) in enumerate(_parameters(signature)):
        if not re.fullmatch(r"[a-z]\w*", name, re.ASCII) or keyword.iskeyword(name):
            name = f"Argument{position}"
        # No parameter may be required after one that is not. The op itself names what is missing.
        optional |= has_default
        parameters.append(f"{kind}? {name}=None" if optional else f"{kind} {name}")
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(signature.outputs))})"


def _parameters(signature: Signature) -> Iterator[tuple[str, str, bool]]:
    written = {result.name for result in signature.results}
    for position, array in enumerate(signature.arrays):
        yield f"Tensor(a{position}!)" if array.name in written else "Tensor", array.name, array.disabled_by is not None
    for scalar in signature.scalars:
        yield "float" if scalar.dtype == "float32" else "SymInt", scalar.name, scalar.default is not None


def _without_aliases(op: _Op) -> Callable[..., Any]:
    """Drop the results that are also arguments, which `torch.compile` does not allow."""
    signature, call = op.signature, op.flat
    fresh = [position for position, result in enumerate(signature.results) if result in signature.outputs]
    if len(fresh) == len(signature.results):
        return call
    select: Callable[[Any], Any] = operator.itemgetter(*fresh) if fresh else lambda results: None
    return lambda *args: select(call(*args))


def _fake(signature: Signature, *args: Any) -> Any:
    """Return empty results, whose sizes may be symbolic. Check only ranks, so that one graph serves every bucket."""
    named = binding.name_arguments(signature, args, {})
    values = binding.named_sizes(signature.inputs, named)

    def size(expr: Expr) -> Any:
        return evaluate(expr, values, _ON_SYMBOLS)

    for scalar in signature.scalars:
        if scalar.name in named:
            values[scalar.name] = named[scalar.name]
        elif not isinstance(scalar.default, float | None):
            values[scalar.name] = size(scalar.default)
    device = named[signature.inputs[0].name].device
    results = [
        torch.empty([*map(size, array.shape)], dtype=getattr(torch, array.dtype), device=device)
        for array in signature.outputs
    ]
    return tuple(results) if len(results) > 1 else next(iter(results), None)
