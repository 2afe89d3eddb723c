"""Call guards: the fast path of a call on torch tensors.

A call's checks depend on its keywords, its integers, and the shapes, strides, dtypes and devices of its tensors. So
they run once, and a generated function then serves every call that is alike in all of these. Only alignment and the
bounds of float scalars are checked each time.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nojit import binding
from nojit.cuda import torch_private
from nojit.cuda.launcher import Launcher
from nojit.cuda.planned_op import CallLayout
from nojit.cuda.strides import contiguous_strides
from nojit.cuda.unrolled import Unrolled
from nojit.format.signature import Signature

# For each op and thread. Each takes about 8 KB.
MAX_GUARDED_CALLS = 4096


class GuardedCall(NamedTuple):
    # (args, kwargs, profiled) -> the results. It launches nothing and returns None if the guard fails: for another kind
    # of call, a bad address or float, or another current device. While torch's profiler runs, the guard also fails
    # unless `profiled` says that the caller has recorded the call.
    run: Callable[[Sequence[Any], Mapping[str, Any], bool], Any]
    device: int


class GuardedCalls(threading.local):
    """An op's most recent guarded calls. Each thread has its own, because a launcher owns its argument buffer."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], GuardedCall] = {}

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> GuardedCall | None:
        try:
            return self.known.get(_key(args, kwargs))
        except TypeError:  # an unhashable argument, such as a list, which no valid call has
            return None

    def remember(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: GuardedCall) -> None:
        if len(self.known) >= MAX_GUARDED_CALLS:
            del self.known[next(iter(self.known))]
        self.known[_key(args, kwargs)] = call


def _key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    parts = [
        (type(value), value.shape, value.stride(), value.dtype, value.device)
        if isinstance(value, Tensor)
        else type(value) is float or (type(value), value)
        for value in (*args, *kwargs.values())
    ]
    return (tuple(kwargs), torch.is_inference_mode_enabled(), *parts)


def guard_call(
    signature: Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    layout: CallLayout,
    launcher: Launcher,
    device: int,
    calls: torch_private.CudaCalls,
) -> GuardedCall:
    """Generate the function that serves calls like `args` and `kwargs`, which have passed every check."""
    code = Unrolled("args", "kwargs", "profiled")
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
        f"(profiled or not {name(torch_private.is_profiling)}())",
    ]
    code.add(f"if not ({' and '.join(tests)}): return None")

    for position, (array, (shape, dtype)) in enumerate(layout.allocations.items()):
        local[array] = f"made_{position}"
        described = map(name, (shape, contiguous_strides(shape), getattr(torch, dtype)))
        code.add(f"{local[array]} = {name(calls.allocate)}({', '.join(described)})")
    addresses = [f"address_{position}" for position in range(len(layout.alignment_masks))]
    for address, array in zip(addresses, layout.alignment_masks, strict=True):
        code.add(f"{address} = {local[array]}.data_ptr()")
    masks = zip(addresses, layout.alignment_masks.items(), strict=True)
    misaligned = [f"{address} & {name(mask)}" for address, (array, mask) in masks if array not in layout.allocations]
    code.add(f"if {' or '.join(misaligned)}: return None")

    varying = [*addresses, *(local[scalar] for scalar in floats), f"{name(calls.current_stream)}({name(device)})"]
    code.add(f"{name(launcher)}({', '.join(varying)})")
    code.add(f"{name(layout.counter)}.calls += 1")
    code.add(f"return {', '.join(local[result.name] for result in signature.results)}")
    return GuardedCall(code.function(), device)
