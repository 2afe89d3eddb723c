"""The steady path of a call on torch tensors.

All that a call checks, but for alignment and float scalars, follows from its form: its keywords, its integers, and the
shapes, strides, dtypes and devices of its tensors. So each form is checked once and given a function of its own.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nojit import binding
from nojit.cuda import torch_private
from nojit.cuda.launcher import Launcher
from nojit.cuda.op import Layout
from nojit.cuda.strides import packed_strides
from nojit.cuda.unrolled import Unrolled
from nojit.signature import Signature

# For each op and thread, at about 8 KB each.
MAX_FORMS = 4096


class Form(NamedTuple):
    # (args, kwargs, announced) -> the results. It does nothing and returns None for a call of another form, a bad
    # address or float, another current device, or a running profiler unless the call has been `announced` to it.
    run: Callable[[Sequence[Any], Mapping[str, Any], bool], Any]
    device: int


class Forms(threading.local):
    """Each thread has its own, since a launcher serves one thread."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], Form] = {}
        # A model's layers repeat one form, so the latest is tried first, and without a key.
        self.run_latest: Callable[..., Any] = lambda args, kwargs, announced: None

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form | None:
        try:
            return self.known.get(_key(args, kwargs))
        except TypeError:  # such as a list or a NumPy array, which no form has
            return None

    def remember(self, args: Sequence[Any], kwargs: Mapping[str, Any], form: Form) -> None:
        if len(self.known) >= MAX_FORMS:
            del self.known[next(iter(self.known))]
        self.known[_key(args, kwargs)] = form


def _key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    parts = [
        (type(value), value.shape, value.stride(), value.dtype, value.device)
        if isinstance(value, Tensor)
        else type(value) is float or (type(value), value)
        for value in (*args, *kwargs.values())
    ]
    return (tuple(kwargs), torch.is_inference_mode_enabled(), *parts)


def make_form(
    signature: Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    layout: Layout,
    launcher: Launcher,
    device: int,
    calls: torch_private.CudaCalls,
) -> Form:
    """For calls like this one, which has passed every check that its form decides."""
    code = Unrolled("args", "kwargs", "announced")
    name = code.name
    given = dict(zip(binding.parameter_names(signature, signature.outputs), args, strict=False)) | dict(kwargs)
    local = {argument: f"given_{position}" for position, argument in enumerate(given)}
    keywords = f"(*kwargs,) != {name(tuple(kwargs))}" if kwargs else "kwargs"
    code.add(f"if len(args) != {name(len(args))} or {keywords}: return None")
    code.add(f"[{', '.join(list(local.values())[: len(args)])}] = args")
    for keyword in kwargs:
        code.add(f"{local[keyword]} = kwargs[{name(keyword)}]")

    tensors = {local[argument]: value for argument, value in given.items() if isinstance(value, Tensor)}
    floats = {scalar.name: binding.scalar_bounds(scalar, layout.values) for scalar in layout.floats}
    tests = [f"{name(torch_private.likeness_check([*tensors.values()]))}({', '.join(tensors)})"]
    for argument, value in given.items():
        if local[argument] not in tensors:
            low, high = floats.get(argument, (value, value))
            tests += [f"type({local[argument]}) is {name(type(value))}"]
            tests += [] if value is None else [f"{name(low)} <= {local[argument]} <= {name(high)}"]
    tests += [
        f"{name(calls.current_device)}() == {name(device)}",
        f"(announced or not {name(torch_private.is_profiling)}())",
    ]
    code.add(f"if not ({' and '.join(tests)}): return None")

    for position, (array, (shape, dtype)) in enumerate(layout.allocations.items()):
        local[array], described = f"made_{position}", map(name, (shape, packed_strides(shape), getattr(torch, dtype)))
        code.add(f"{local[array]} = {name(calls.allocate)}({', '.join(described)})")
    addresses = [f"address_{position}" for position in range(len(layout.masks))]
    for address, array in zip(addresses, layout.masks, strict=True):
        code.add(f"{address} = {local[array]}.data_ptr()")
    masks = zip(addresses, layout.masks.items(), strict=True)
    misaligned = [f"{address} & {name(mask)}" for address, (array, mask) in masks if array not in layout.allocations]
    code.add(f"if {' or '.join(misaligned)}: return None")

    varying = [*addresses, *(local[scalar] for scalar in floats), f"{name(calls.current_stream)}({name(device)})"]
    code.add(f"{name(launcher)}({', '.join(varying)})")
    code.add(f"{name(layout.tally)}.calls += 1")
    code.add(f"return {', '.join(local[result.name] for result in signature.results)}")
    return Form(code.function(), device)
