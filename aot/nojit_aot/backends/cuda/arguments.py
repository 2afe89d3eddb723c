"""From the traced arguments of a launch to Triton's specialization, and to the arguments of a launch plan."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import triton.language as tl

from nojit.format.dtypes import ITEMSIZES
from nojit.format.expr import names_in
from nojit.format.plan import MULTIPROCESSORS, Argument, ArgumentType, Descriptor
from nojit_aot.authoring.stand_in import StandIn, refuse
from nojit_aot.authoring.symbolic import Sym, SymFloat, expr_of, known
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.arrays import SymArray, view_of
from nojit_aot.backends.cuda.symbols import Symbols

# Triton's one hint: a pointer or an integer is a multiple of this, or nothing is known.
HINT = 16
# Each doubles the cubins of a launch.
_MAX_CONDITIONS = 4
# Triton checks no alignment beyond this.
_MAX_ALIGN = 32


class _Dtype(str):
    """A dtype's name, with the attributes of a torch dtype that Triton reads."""

    itemsize = property(lambda self: ITEMSIZES[self])
    is_floating_point = property(lambda self: "float" in self)


_dtype = functools.cache(_Dtype)


@dataclass(frozen=True)
class _SampleTensor:
    dtype: str
    address: int

    def data_ptr(self) -> int:
        return self.address


def sample(value: Any, symbols: Symbols) -> Any:
    """Return a concrete stand-in for `value`, from which Triton learns only what holds at every call."""
    if isinstance(value, SymArray):
        return _SampleTensor(_dtype(view_of(value).dtype), _odd_multiple(view_of(value).align))
    if isinstance(value, SymFloat):
        return 1.0
    if isinstance(value, Sym):
        low, high = symbols.expected_range(value)
        # Triton takes the first of i32, i64 and u64 that holds the value.
        offset = 0 if -(2**31) <= low <= high < 2**31 else 2**32 if high < 2**63 or low < 0 else 2**63
        return True if value.is_bool else offset + _odd_multiple(value.divisor)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(sample(item, symbols) for item in value)
    if triton_private.is_descriptor(value):
        twin = copy.copy(value)
        twin.base = sample(value.base, symbols)
        twin.shape, twin.strides = (sample(tuple(sizes), symbols) for sizes in (value.shape, value.strides))
        return twin
    if isinstance(value, StandIn):
        value._refuse("as an argument of a kernel")
    return value


def _odd_multiple(divisor: int) -> int:
    return math.gcd(divisor, _MAX_ALIGN) * (HINT + 1)


def constexpr_cases(kernel: Any, arguments: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the `arguments` of each cubin that a launch of `kernel` needs, and the condition under which it runs.

    A constexpr may be a comparison of sizes, as heuristics often are. Each outcome then gets its own cubin.
    """
    constexprs = {each.name: unwrap(arguments[each.name]) for each in kernel.params if each.is_constexpr}
    symbolic = {name: value for name, value in constexprs.items() if isinstance(value, Sym)}
    arguments = arguments | {name: known(value) for name, value in symbolic.items() if known(value) is not None}
    unknown = {name: value for name, value in symbolic.items() if value.is_bool and known(value) is None}
    conditions = list({value.expr: value for value in unknown.values()}.values())
    if len(conditions) > _MAX_CONDITIONS:
        refuse(
            f"{', '.join(unknown)} are constexprs that depend on the call, and at most {_MAX_CONDITIONS} may; "
            "fix some sizes or their `multiples` in the signature"
        )
    for outcomes in itertools.product((True, False), repeat=len(conditions)):
        pairs = list(zip(conditions, outcomes, strict=True))
        chosen = {condition.expr: outcome for condition, outcome in pairs}
        holds = math.prod(condition if outcome else 1 - condition for condition, outcome in pairs)
        yield arguments | {name: chosen[value.expr] for name, value in unknown.items()}, holds


def unwrap(value: Any) -> Any:
    """Return what `value` holds, if it is a `tl.constexpr`."""
    return value.value if isinstance(value, tl.constexpr) else value


@dataclass
class Flattened:
    """The run-time arguments of one launch, in the order of the cubin's parameters."""

    arguments: list[Argument] = field(default_factory=list)
    descriptors: list[Descriptor] = field(default_factory=list)

    def add(self, name: str, kind: Any, value: Any) -> None:
        """Add the `value` of the parameter `name`, to which Triton gave the type `kind`."""
        if isinstance(kind, tuple):
            for inner_kind, inner_value in zip(kind, value, strict=True):
                self.add(name, inner_kind, inner_value)
        elif kind == "constexpr":
            if any(isinstance(leaf, StandIn) for leaf in _leaves(value)):
                refuse(
                    f"{name} is a constexpr, but is not known until the op is called; "
                    "use the bound in `gpu.bucket`, or fix the size in the signature"
                )
        elif triton_private.is_descriptor(value):
            self.arguments.append(Argument("tensor_map", len(self.descriptors)))
            self.descriptors.append(_descriptor(name, value))
        else:
            self.arguments.append(_argument(name, kind, value))


def unhinted_names(kernel: Any, arguments: dict[str, Any], symbols: Symbols) -> list[str]:
    """Return the sizes and strides for lack of whose divisors an argument of `kernel` gets no hint."""
    wanted = [
        each.name for each in kernel.params if not (each.do_not_specialize or each.do_not_specialize_on_alignment)
    ]
    leaves = [leaf for name in wanted for leaf in _leaves(arguments[name])]
    sizes = [view_of(leaf).offset if isinstance(leaf, SymArray) else leaf for leaf in leaves]
    unhinted = [size for size in sizes if isinstance(size, Sym) and size.divisor % HINT and not size.is_bool]
    names = {name for size in unhinted for name in names_in(size.expr)} - {MULTIPROCESSORS}
    return sorted(name for name in names if symbols[name].divisor % HINT)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [unwrap(value)]


def _argument(name: str, kind: Any, value: Any) -> Argument:
    if isinstance(value, SymArray):
        return Argument("ptr", expr_of(view_of(value).offset), view_of(value).base)
    if kind.startswith("*"):
        _refuse_foreign_memory(name)
    if kind not in get_args(ArgumentType) or (isinstance(value, float) and not kind.startswith("fp")):
        refuse(
            f"{name} has the type {kind}, and gets {value!r}; expected an array, a tiled tensor descriptor, a bool, "
            "or an integer or a float of 32 or 64 bits"
        )
    if isinstance(value, SymFloat):
        return Argument(kind, value.expr)
    return Argument(kind, float(value) if isinstance(value, float) else expr_of(value))


def _descriptor(name: str, descriptor: Any) -> Descriptor:
    if not isinstance(descriptor.base, SymArray):
        _refuse_foreign_memory(name)
    view = view_of(descriptor.base)
    shape, strides = (tuple(map(expr_of, sizes)) for sizes in (descriptor.shape, descriptor.strides))
    flags = descriptor.padding == "nan", getattr(descriptor, "round_f32_to_tf32", None)
    return Descriptor(view.base, expr_of(view.offset), shape, strides, *flags)


def _refuse_foreign_memory(name: str) -> None:
    refuse(
        f"{name} points to memory that the op does not declare, which a server would not have; "
        "add the array to the signature, or allocate it with `gpu.empty` or `gpu.zeros`"
    )
