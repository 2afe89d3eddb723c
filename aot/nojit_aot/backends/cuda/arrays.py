"""What a host function gets in place of a torch tensor while it is traced."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Protocol

from nojit.format.dtypes import known_dtype
from nojit_aot.authoring.stand_in import NO_TORCH, StandIn, is_tracing, refuse
from nojit_aot.authoring.symbolic import Size, cdiv, divisor_of, known
from nojit_aot.backends.cuda.type_checks import TorchLike, import_torch
from nojit_aot.backends.cuda.views import View


class Memory(Protocol):
    """The part of a trace that allocates and clears."""

    def empty(self, shape: Sequence[Size], dtype: Any) -> "SymArray": ...

    def clear(self, view: View) -> None: ...


def dtype_name(dtype: Any) -> str:
    """Return the name of `dtype`, which is a torch dtype or already a name."""
    return known_dtype(str(dtype).removeprefix("torch."))


def view_of(array: "SymArray") -> View:
    """Return where `array` lies. It is not an attribute, since a tensor has no such attribute."""
    return array._layout


class _Shape(tuple[Size, ...], TorchLike):
    _torch_name = "Size"

    def numel(self) -> Size:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        return _Shape(part) if type(part := super().__getitem__(index)) is tuple else part


class _Device(TorchLike, StandIn):
    """All of a call's arrays are on one GPU, but which one is not known."""

    _torch_name, type = "device", "cuda"

    def __repr__(self) -> str:
        return "the device"

    def __eq__(self, other: object) -> Any:
        return other is self or super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return not self == other

    def _refuse(self, use: str) -> NoReturn:
        refuse(f"the device is not known until the op is called ({use}); use `gpu.arch` and `gpu.multiprocessors`")


class SymArray(TorchLike, StandIn):
    """Its methods are those of `torch.Tensor` that need no data. Torch is imported only if the answer needs it."""

    _torch_name, device, is_cuda, is_cpu = "Tensor", _Device(), True, False

    def __init__(self, view: View, memory: Memory) -> None:
        self._layout, self._memory = view, memory

    def __repr__(self) -> str:
        return repr(self._layout)

    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`match` and torch's C++ ask for this. If told `Tensor`, the C++ would read this object as one."""
        return self._refuse("a torch function, or `match` in place of `isinstance`") if is_tracing() else SymArray

    def _refuse(self, use: str) -> NoReturn:
        refuse(f"{self!r} has no data while it is traced, and a launch plan cannot call torch ({use}); {NO_TORCH}")

    @property
    def dtype(self) -> Any:
        return getattr(import_torch(), self._layout.dtype)

    @property
    def shape(self) -> tuple[Size, ...]:
        return _Shape(self._layout.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self._layout.itemsize

    @property
    def nbytes(self) -> Size:
        return self.numel() * self.itemsize

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._layout.strides if dim is None else self._layout.strides[dim]

    def numel(self) -> Size:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.itemsize

    def is_floating_point(self) -> bool:
        return "float" in self._layout.dtype

    def is_contiguous(self) -> bool:
        if not (always := self._layout.is_contiguous()) and None in map(known, (*self.shape, *self.stride())):
            refuse(f"whether {self!r} is contiguous depends on the call; pass its strides to the kernel")
        return always or self.numel() == 0

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator["SymArray"]:
        return iter(self.unbind())

    def new_empty(self, *shape: Any, dtype: Any = None, device: Any = None) -> "SymArray":
        if device is not None and device is not self.device:
            refuse(f"scratch is on the device of the op's arrays; leave out device={device!r}")
        return self._memory.empty(_sizes(shape), dtype or self._layout.dtype)

    def new_zeros(self, *shape: Any, **options: Any) -> "SymArray":
        return self.new_empty(*shape, **options).zero_()

    def zero_(self) -> "SymArray":
        self._memory.clear(self._layout)
        return self

    def contiguous(self) -> "SymArray":
        return self if self._layout.is_contiguous() else self._layout.refuse_copy("contiguous()")

    def view(self, *shape: Any) -> "SymArray":
        if len(shape) == 1 and not isinstance(shape[0], int | Sequence):
            return self._derive(self._layout.as_dtype(dtype_name(shape[0])))
        return self.reshape(*shape)

    def reshape(self, *shape: Any) -> "SymArray":
        return self._derive(self._layout.reshape(_sizes(shape)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "SymArray":
        if not self.shape:
            return self.unsqueeze(0)
        first, end = self._layout.dimension(start_dim), self._layout.dimension(end_dim) + 1
        return self.reshape(*self.shape[:first], math.prod(self.shape[first:end]), *self.shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[Size]) -> "SymArray":
        at = self._layout.dimension(dim)
        return self.reshape(*self.shape[:at], *sizes, *self.shape[at + 1 :])

    def unsqueeze(self, dim: int) -> "SymArray":
        return self._derive(self._layout.unsqueeze(dim))

    def squeeze(self, dim: int | None = None) -> "SymArray":
        asked = range(self.ndim) if dim is None else [self._layout.dimension(dim)]
        return self[tuple(0 if at in asked and size == 1 else slice(None) for at, size in enumerate(self.shape))]

    def expand(self, *shape: Any) -> "SymArray":
        return self._derive(self._layout.expand(_sizes(shape)))

    def permute(self, *dims: Any) -> "SymArray":
        return self._derive(self._layout.permute(_sizes(dims)))

    def transpose(self, dim0: int, dim1: int) -> "SymArray":
        order = [*range(self.ndim)]
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def t(self) -> "SymArray":
        return self.permute(1, 0) if self.ndim > 1 else self

    @property
    def T(self) -> "SymArray":
        return self.permute([*range(self.ndim)][::-1])

    @property
    def mT(self) -> "SymArray":
        return self.transpose(-2, -1)

    def select(self, dim: int, index: Size) -> "SymArray":
        return self._derive(self._layout.select(dim, index))

    def narrow(self, dim: int, start: Size, length: Size) -> "SymArray":
        return self._derive(self._layout.narrow(dim, start, length))

    def unbind(self, dim: int = 0) -> tuple["SymArray", ...]:
        return tuple(self.select(dim, index) for index in range(self.shape[dim]))

    def split(self, split_size: Any, dim: int = 0) -> tuple["SymArray", ...]:
        size, sizes = self.shape[dim], split_size
        if not isinstance(sizes, Sequence):
            whole = max(int(cdiv(size, split_size)), 1) - 1
            sizes = [*[split_size] * whole, size - split_size * whole]
        self._layout.require(sum(sizes) == size, f"{self!r} cannot be split into {list(sizes)}")
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(self.narrow(dim, start, length) for start, length in zip(starts, sizes, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["SymArray", ...]:
        size = self.shape[dim]
        if divisor_of(size) % chunks == 0:
            return self.split([size // chunks] * chunks, dim)
        if known(size) is None:
            refuse(f"the number of chunks of {self!r} depends on the call; declare the size's `multiples`, or slice")
        return self.split(cdiv(size, chunks), dim)

    def __getitem__(self, index: Any) -> "SymArray":
        parts, view, at = index if isinstance(index, tuple) else (index,), self._layout, 0
        for part in parts:
            if part is ...:
                at += self.ndim - sum(each is not None and each is not ... for each in parts)
            elif part is None:
                view, at = view.unsqueeze(at), at + 1
            elif isinstance(part, slice):
                view, at = view.slice(at, part), at + 1
            elif isinstance(part, int) and not isinstance(part, bool):
                view = view.select(at, part)
            else:
                view.refuse_copy("an index by a tensor, a list or a bool")
        return self._derive(view)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._refuse("an assignment; a slice has `zero_()`")

    def _derive(self, view: View) -> "SymArray":
        return SymArray(view, self._memory)


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Torch takes sizes one by one, or as one sequence."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments
