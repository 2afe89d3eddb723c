"""Write the source of a call guard, one argument at a time. `nojit.triton.guards` says what a guard is.

The source holds the live kernel's parameter names, and nothing from a bundle. Our own names begin with `_nj`.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from nojit.cuda import driver
from nojit.cuda.launch_config import ADDRESS_CODE
from nojit.cuda.unrolled import Unrolled
from nojit.triton import triton_private
from nojit.triton.bound_launch import device_pointer, is_descriptor
from nojit.triton.capture import Watch
from nojit.triton.triton_private import Leaf

# How `struct` packs each type into a slot.
_CODES = {"u1": "?7x", "i1": "?7x", "i8": "b7x", "u8": "B7x", "i16": "h6x", "u16": "H6x", "i32": "i4x", "u32": "I4x"}
_CODES |= {"i64": "q", "u64": "Q", "fp32": "f4x", "fp64": "d", "fp16": "e6x", "bf16": "H6x"}
_UNPACKABLE = struct.error, OverflowError
# The values for which Triton infers each type.
_RANGES = {"i32": "-2147483648 <= {0} <= 2147483647", "u64": "{0} >> 63 > 0"}
_RANGES["i64"] = "not -2147483648 <= {0} <= 2147483647 and {0} >> 63 <= 0"


class GuardSource(Unrolled):
    def __init__(self, kernel: Any, leaves: Sequence[Leaf], read: frozenset[str]) -> None:
        """`leaves` are those of one launch, and `read` are the parameters that the kernel reads."""
        super().__init__()
        self._read, self._names = read, dict[int, str]()
        self._leaves = {leaf.path: leaf for leaf in leaves}
        self._annotated = {parameter.name for parameter in kernel.params if parameter.annotation_type}
        # What must hold for the guard to serve a launch.
        self._tests: list[str] = []
        self._key: list[str] = []
        self._reads: list[str] = []
        self._addresses: list[str] = []
        self._descriptors: list[str] = []
        # The value and the `struct` code of each slot.
        self._slots: list[str] = []
        self._codes: list[str] = []

    def name(self, value: Any) -> str:
        """Each distinct value is bound once, since a call pays for every variable of its closure."""
        if id(value) not in self._names:
            self._names[id(value)] = super().name(value)
        return self._names[id(value)]

    def watch(self, watch: Watch) -> None:
        holder, value = self.name(watch.holder), self.name(watch.value)
        if watch.name is None:
            self._tests.append(f"{holder} == {value}")
        elif isinstance(watch.holder, dict):
            self._tests.append(f"{holder}.get({watch.name!r}) is {value}")
        else:
            self._tests.append(f"{holder}.{watch.name} is {value}")

    def take_tests(self) -> list[str]:
        """Return the tests that have been collected since the last call."""
        tests, self._tests = self._tests, []
        return tests

    def add_look_up(self, table: Any, more_key: Sequence[str], stream: str = "None") -> None:
        """Set `_nj_key`, and `_nj` to its entry in `table` or None. `stream` may name one in place of the current."""
        current_device, current_stream = map(self.name, _device_and_stream())
        for line in (*self._reads, f"_nj_device = {current_device}()"):
            self.add(line)
        # Pointers are nearly always aligned, and one test of them all is cheaper than one of each.
        each = "".join(f"not {address} & 15, " for address in self._addresses)
        alignment = f"({' | '.join(self._addresses) or 0}) & 15 and ({each})"
        place = "_nj_device", f"{current_stream}(_nj_device) if {stream} is None else {stream}"
        # A `BoundLaunch` owns the memory that the driver reads, so threads must not share one.
        key = *self._key, alignment, *more_key, *place, f"{self.name(threading.get_ident)}()"
        self.add(f"_nj = {self.name(table)}.get(_nj_key := ({', '.join(key)}))")

    def add_launch(self, named: str) -> None:
        """Launch the `BoundLaunch` in `_nj`. `named` gives all arguments by name, for a grid that is a function."""
        name = self.name
        self.add(f"if {name(callable)}(_nj_grid): _nj_grid = _nj_grid({named})")
        self.add(f"if (_nj_rank := {name(len)}(_nj_grid)) == 1: _nj_x, _nj_y, _nj_z = _nj_grid[0], 1, 1")
        self.add("else: _nj_x, _nj_y, _nj_z = _nj_grid[0], _nj_grid[1], 1 if _nj_rank == 2 else _nj_grid[2]")
        self.add("if _nj_x > 0 and _nj_y > 0 and _nj_z > 0:")
        pack = name(struct.Struct("@" + "".join(self._codes) + "3I").pack_into)
        self.add(" try:")
        self.add(f"  {pack}({', '.join(['_nj.buffer, 0', *self._slots])}, _nj_x * _nj.cluster_size, _nj_y, _nj_z)")
        prepared = ", ".join(["_nj_x * _nj_y * _nj_z", *self._descriptors])
        self.add(f"  if _nj.needs_preparing: _nj_scratch = _nj.prepare({prepared})")
        self.add(f" except {name(_UNPACKABLE)} as _nj_error: raise _nj.refusal(_nj_error) from None")
        launch = name(driver.library().cuLaunchKernelEx)
        self.add(f" if _nj_status := {launch}(_nj.config, _nj.function, _nj.parameters, None): _nj.retry(_nj_status)")
        self.add("_nj.counter.calls += 1")
        self.add("return _nj.compiled")

    def argument(self, path: str, source: str) -> None:
        """Test, key and pack the leaf `path`, whose value the expression `source` gives."""
        leaf, name = self._leaves[path], self.name
        if leaf.declared and leaf.path not in self._read:
            return
        is_none = leaf.value is None
        self._tests.append(f"{source} is None" if is_none else f"{name(type)}({source}) is {name(type(leaf.value))}")
        if leaf.type == "tuple":
            self._tests.append(f"{name(len)}({source}) == {len(leaf.value):d}")
            for position in range(len(leaf.value)):
                self.argument(f"{path}.{position}", f"{source}[{position:d}]")
        elif leaf.type == "constexpr":
            self._key += [] if is_none else [self._constant(source, leaf.value)]
        elif is_descriptor(leaf):
            self._key.append(f"{name(triton_private.type_and_hint)}({source})")
            self._descriptors.append(source)
        elif leaf.type.startswith("*"):
            self._pointer(source, leaf)
        else:
            self._scalar(source, leaf)

    def _constant(self, source: str, value: Any) -> str:
        if type(value) in (bool, int, str):
            return source
        return f"{source}.name" if type(value) is tl.dtype else f"{self.name(_constant_key)}({source})"

    def _pointer(self, source: str, leaf: Leaf) -> None:
        address = f"_nj_address_{len(self._addresses)}"
        if getattr(leaf.value, "is_cuda", False):
            self._tests.append(f"{source}.is_cuda")
            self._reads.append(f"{address} = {source}.data_ptr()")
            self._key.append(f"{source}.dtype")
        else:
            self._tests.append(f"not {self.name(getattr)}({source}, 'is_cuda', False)")
            self._reads.append(f"{address} = {self.name(device_pointer)}({source})")
            self._key.append(f"{self.name(triton_private.type_and_hint)}({source})")
        self._addresses.append(address)
        self._slots.append(address)
        self._codes.append(ADDRESS_CODE)

    def _scalar(self, source: str, leaf: Leaf) -> None:
        if isinstance(leaf.value, int) and not isinstance(leaf.value, bool):
            self._tests += [] if leaf.path in self._annotated else [_RANGES[leaf.type].format(source)]
            # True for 1, 0 for a multiple of 16, and otherwise 2.
            self._key.append(f"({source} == 1 or {source} & 15 and 2)")
        if leaf.type == "fp32":
            # `struct` refuses a float past float32's range, which C, and so Triton, makes infinite.
            source = f"({source} if -3.4e38 < {source} < 3.4e38 else {self.name(ctypes.c_float)}({source}).value)"
        self._slots.append(f"{self.name(_bfloat16_bits)}({source})" if leaf.type == "bf16" else source)
        self._codes.append(_CODES[leaf.type])


def _device_and_stream() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Triton asks `torch.cuda` for the device, through several layers of Python that we can skip."""
    current_device, current_stream = triton_private.device_and_stream()
    if getattr(current_device, "__module__", "") == "torch.cuda":
        from nojit.cuda import torch_private

        return torch_private.cuda_calls().current_device, current_stream
    return current_device, current_stream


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
