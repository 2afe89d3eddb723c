"""The base of every traced value: it answers as the real value would, or it stops the build."""

import contextlib
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from nojit_aot.errors import BuildError

NO_TORCH = "compute in a kernel, and allocate with `gpu.empty` or `gpu.zeros`"

_BINARY = "add sub mul truediv floordiv mod divmod pow matmul lshift rshift and or xor"
_OTHERS = "lt le gt ge neg pos abs invert bool int index float round floor ceil trunc hash str format copy deepcopy"


class Refusal(BuildError):
    """It keeps its own stack, since the traceback of an error that was caught is cut short."""

    stack: traceback.StackSummary


_refusals: ContextVar[list[Refusal]] = ContextVar("refusals")


def is_tracing() -> bool:
    """Tell whether the caller is within `raising_refusals`."""
    return _refusals.get(None) is not None


def refuse(message: str) -> NoReturn:
    """Raise a `Refusal` with this `message`. It stops the trace even if the traced code catches it."""
    _refusals.get([]).append(error := Refusal(message))
    error.stack = traceback.extract_stack()
    raise error


@contextlib.contextmanager
def raising_refusals() -> Iterator[None]:
    """Raise the first refusal made inside, in place of any later error and also if it was caught."""
    token = _refusals.set(refusals := list[Refusal]())
    try:
        yield
    except Exception:
        if not refusals:
            raise
    finally:
        _refusals.reset(token)
    if refusals:
        raise refusals[0]


class StandIn:
    """Refuses each operator and each attribute of the real value that a subclass does not define."""

    def _real_type(self) -> type:
        """Return the type that the value has when the JIT runs the same code."""
        raise NotImplementedError

    def _refuse(self, use: str) -> NoReturn:
        """Refuse a `use`, such as "bool()", and say what to do instead."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """Refuse torch's functions and operators. A tensor's `==` would otherwise be false."""
        refuse(f"a launch plan cannot call torch ({function.__name__}); {NO_TORCH}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._real_type(), name):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        if callable(getattr(self._real_type(), name)):
            return lambda *args, **kwargs: self._refuse(f".{name}()")
        self._refuse(f".{name}")

    def __eq__(self, other: object) -> Any:
        return False if other is None or isinstance(other, str) else self._refuse("==")

    def __ne__(self, other: object) -> Any:
        return True if other is None or isinstance(other, str) else self._refuse("!=")


def _refusing(name: str) -> Any:
    return lambda self, *_: self._refuse(name)


for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(StandIn, f"__{_name}__", _refusing(f"__{_name}__"))
