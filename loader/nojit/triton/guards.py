"""Call guards for recorded kernels: the generated function that `kernel[grid](...)` calls.

One guard serves all launches whose arguments have the same Python types. It builds a key of all else that decides
the variant (dtypes, hints, constexprs, options, device and stream), looks up a `BoundLaunch`, packs and launches. So
every hint is checked at every launch. The source holds the live kernel's parameter names, and nothing from a bundle.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

from nojit.cuda import driver
from nojit.cuda.unrolled import Unrolled
from nojit.triton import triton_private
from nojit.triton.bound_launch import BoundLaunch, device_pointer, is_descriptor
from nojit.triton.capture import Watch
from nojit.triton.triton_private import Leaf

# These get parameters of their own, which is faster than collecting them in a dict.
_USUAL_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# How `struct` packs each type into a slot.
_CODES = {"u1": "?7x", "i1": "?7x", "i8": "b7x", "u8": "B7x", "i16": "h6x", "u16": "H6x", "i32": "i4x", "u32": "I4x"}
_CODES |= {"i64": "q", "u64": "Q", "fp32": "f4x", "fp64": "d", "fp16": "e6x", "bf16": "H6x"}
# The values for which Triton infers each type.
_RANGES = {"i32": "-2147483648 <= {0} <= 2147483647", "u64": "{0} >> 63 > 0"}
_RANGES["i64"] = "not -2147483648 <= {0} <= 2147483647 and {0} >> 63 <= 0"

Table = dict[tuple[Any, ...], BoundLaunch]


def make_guard(
    kernel: Any,
    leaves: Sequence[Leaf],
    read: frozenset[str],
    watches: Sequence[Watch],
    table: Table,
    unknown: Callable[..., Any],
    otherwise: Callable[..., Any],
) -> Callable[..., Any]:
    """Generate `launch(grid, *args, **kwargs)` for arguments of the types of `leaves`.

    Args:
        read: the parameters that the kernel reads. Other constexprs stay out of the key.
        watches: what must be unchanged for the kernel to be the one that was built.
        unknown: called as `unknown(key, grid, args, kwargs, stream)` for a key that is not in `table`.
        otherwise: called as `otherwise(grid, args, kwargs, stream)` for other types, or when a watch fails.
    """
    code, parameters = Unrolled(), list(kernel.signature.parameters.values())
    writer = _Writer(code, kernel, iter(leaves), read)
    for parameter in parameters:
        writer.argument(parameter.name)
    name, names = code.name, [parameter.name for parameter in parameters]
    options = [option for option in _USUAL_OPTIONS if option not in names]
    code.parameters = _parameters(code, parameters, options)

    # A parameter with the name of an option sets that option only if it is passed by keyword.
    keeps_call = bool(triton_private.OPTION_NAMES & {*names}) or any(
        p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters
    )
    given_options = "".join(f"{option!r}: {option}, " for option in options)
    call = "*_nj_call" if keeps_call else f"({''.join(f'{each}, ' for each in names)}), {{{given_options}**_nj_more}}"
    tests = [*writer.tests, *(_watch_test(code, watch) for watch in watches)]
    code.add(f"if not ({' and '.join(tests) or True}): return {name(otherwise)}(_nj_grid, {call}, _nj_stream)")

    current_device, current_stream = _device_and_stream()
    for line in writer.lines:
        code.add(line)
    code.add(f"_nj_device = {name(current_device)}()")
    addresses = writer.addresses
    # Pointers are nearly always aligned, and one test of them all is cheaper than one of each.
    alignment = f"({' | '.join(addresses) or 0}) & 15 and ({''.join(f'not {each} & 15, ' for each in addresses)})"
    key = [
        *(*writer.key, alignment, *options, f"{name(repr)}(_nj_more) if _nj_more else 0"),
        *([f"{name(len)}(_nj_call[0])"] * keeps_call),
        f"{name(triton.knobs.runtime)}.debug",
        *("_nj_device", f"{name(current_stream)}(_nj_device) if _nj_stream is None else _nj_stream"),
    ]
    code.add(f"_nj_key = {', '.join(key)}")
    code.add(f"try: _nj = {name(table)}[_nj_key]")
    code.add(f"except {name(KeyError)}: _nj = None")
    code.add(f"if _nj is None: return {name(unknown)}(_nj_key, _nj_grid, {call}, _nj_stream)")

    code.add(f"if {name(callable)}(_nj_grid): _nj_grid = _nj_grid({{{', '.join(f'{n!r}: {n}' for n in names)}}})")
    code.add(f"_nj_rank = {name(len)}(_nj_grid)")
    code.add(
        "_nj_x, _nj_y, _nj_z = _nj_grid[0], 1 if _nj_rank < 2 else _nj_grid[1], 1 if _nj_rank < 3 else _nj_grid[2]"
    )
    code.add("if _nj_x * _nj_y * _nj_z > 0:")
    pack = name(struct.Struct("=" + "".join(writer.codes) + "3I").pack_into)
    code.add(f" {pack}({', '.join(['_nj.buffer, 0', *writer.slots])}, _nj_x * _nj.cluster_size, _nj_y, _nj_z)")
    prepared = ", ".join(["_nj_x * _nj_y * _nj_z", *writer.descriptors])
    code.add(f" if _nj.needs_preparing: _nj_scratch = _nj.prepare({prepared})")
    launch = name(driver.library().cuLaunchKernelEx)
    code.add(f" if _nj_status := {launch}(_nj.config, _nj.function, _nj.parameters, None): _nj.retry(_nj_status)")
    code.add("_nj.counter.calls += 1")
    code.add("return _nj.compiled")
    guard = code.function()
    if not keeps_call:
        return guard

    def with_call(_nj_grid: Any, /, *args: Any, _nj_stream: int | None = None, **kwargs: Any) -> Any:
        return guard(_nj_grid, *args, _nj_stream=_nj_stream, _nj_call=(args, kwargs), **kwargs)

    return with_call


def _parameters(code: Unrolled, parameters: list[inspect.Parameter], options: list[str]) -> list[str]:
    """The kernel's own parameters, so that Python itself binds the arguments and reports a wrong call."""
    listed, star = ["_nj_grid"], ["*"]
    for parameter in parameters:
        if parameter.kind == parameter.VAR_POSITIONAL:
            listed, star = [*listed, f"*{parameter.name}"], []
            continue
        if parameter.kind == parameter.KEYWORD_ONLY:
            listed, star = [*listed, *star], []
        listed.append(
            parameter.name + (f"={code.name(parameter.default)}" * (parameter.default is not parameter.empty))
        )
    return [*listed, *star, *(f"{option}=None" for option in (*options, "_nj_stream", "_nj_call")), "**_nj_more"]


def _watch_test(code: Unrolled, watch: Watch) -> str:
    holder, name, value = map(code.name, watch)
    return f"{holder}.get({name}) is {value}" if isinstance(watch.holder, dict) else f"{holder}.{watch.name} is {value}"


def _device_and_stream() -> tuple[Callable[[], int], Callable[[int], int]]:
    current_device, current_stream = triton_private.device_and_stream()
    if getattr(current_device, "__module__", "") == "torch.cuda":
        from nojit.cuda import torch_private

        return torch_private.cuda_calls().current_device, current_stream
    return current_device, current_stream


class _Writer:
    """Collects the parts of a guard's source, one argument at a time."""

    def __init__(self, code: Unrolled, kernel: Any, leaves: Iterator[Leaf], read: frozenset[str]) -> None:
        self._name, self._leaves, self._read = code.name, leaves, read
        self._annotated = {parameter.name for parameter in kernel.params if parameter.annotation_type}
        self.tests: list[str] = []
        self.lines: list[str] = []
        self.key: list[str] = []
        self.addresses: list[str] = []
        self.descriptors: list[str] = []
        # The value and the `struct` code of each slot.
        self.slots: list[str] = []
        self.codes: list[str] = []

    def argument(self, source: str) -> None:
        """Handle the next leaf, whose value the expression `source` gives."""
        leaf, name = next(self._leaves), self._name
        if leaf.declared and leaf.path not in self._read:
            return
        is_none = leaf.value is None
        self.tests.append(f"{source} is None" if is_none else f"{name(type)}({source}) is {name(type(leaf.value))}")
        if leaf.type == "tuple":
            self.tests.append(f"{name(len)}({source}) == {len(leaf.value):d}")
            for position in range(len(leaf.value)):
                self.argument(f"{source}[{position:d}]")
        elif leaf.type == "constexpr":
            self.key += [] if is_none else [self._constant(source, leaf.value)]
        elif is_descriptor(leaf):
            self.key.append(f"{name(triton_private.type_and_hint)}({source})")
            self.descriptors.append(source)
        elif leaf.type.startswith("*"):
            self._pointer(source, leaf)
        else:
            self._scalar(source, leaf)

    def _constant(self, source: str, value: Any) -> str:
        if type(value) in (bool, int, str):
            return source
        return f"{source}.name" if type(value) is tl.dtype else f"{self._name(_constant_key)}({source})"

    def _pointer(self, source: str, leaf: Leaf) -> None:
        address = f"_nj_address_{len(self.addresses)}"
        if getattr(leaf.value, "is_cuda", False):
            self.tests.append(f"{source}.is_cuda")
            self.lines.append(f"{address} = {source}.data_ptr()")
            self.key.append(f"{source}.dtype")
        else:
            self.tests.append(f"not {self._name(getattr)}({source}, 'is_cuda', False)")
            self.lines.append(f"{address} = {self._name(device_pointer)}({source})")
            self.key.append(f"{self._name(triton_private.type_and_hint)}({source})")
        self.addresses.append(address)
        self.slots.append(address)
        self.codes.append("Q")

    def _scalar(self, source: str, leaf: Leaf) -> None:
        if isinstance(leaf.value, int) and not isinstance(leaf.value, bool):
            self.tests += [] if leaf.path in self._annotated else [_RANGES[leaf.type].format(source)]
            # True for 1, 0 for a multiple of 16, and otherwise 2.
            self.key.append(f"({source} == 1 or {source} & 15 and 2)")
        if leaf.type == "fp32":
            # `struct` refuses a float past float32's range, which C, and so Triton, makes infinite.
            source = f"({source} if -3.4e38 < {source} < 3.4e38 else {self._name(ctypes.c_float)}({source}).value)"
        self.slots.append(f"{self._name(_bfloat16_bits)}({source})" if leaf.type == "bf16" else source)
        self.codes.append(_CODES[leaf.type])


def _constant_key(value: Any) -> Any:
    """Return a key that tells apart constants that are equal in Python but not in a kernel, such as 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_constant_key, value)
    if isinstance(value, tl.constexpr):
        return "constexpr", _constant_key(value.value)
    # The id of a function or a class stays its own, because the server keeps every constant that it has met.
    return id(value) if callable(value) else (type(value), repr(value))


def _bfloat16_bits(value: float) -> int:
    """Truncate, as Triton's launcher does."""
    return int.from_bytes(bytes(ctypes.c_float(value))[2:], "little")
