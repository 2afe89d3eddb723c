"""Make `isinstance` and `type` give the answers for traced values that they give for real ones.

Python asks the class, not the value, so only replacing the two functions can do that.
"""

import builtins
import contextlib
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from nojit_aot.authoring.stand_in import StandIn, refuse

_isinstance = isinstance


def import_torch() -> ModuleType:
    """Import torch, which a trace otherwise does without."""
    try:
        import torch
    except ImportError:
        refuse("this needs torch, which is not installed; install it, or take dtypes from the op's params")
    return torch


class TorchLike:
    """Stands in for an instance of a class of torch."""

    _torch_name: str

    def _real_type(self) -> type:
        real: type = getattr(import_torch(), self._torch_name)
        return real


class _Type:
    """Stands in for `type`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and issubclass(type(args[0]), TorchLike | StandIn):
            return args[0]._real_type()
        return type(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, type)

    def __getitem__(self, item: Any) -> Any:
        return type[item]


def _traced_isinstance(value: Any, classes: Any, /) -> bool:
    if not issubclass(type(value), TorchLike):
        return _isinstance(value, classes)
    # Until torch is imported, `classes` cannot name a class of torch.
    has_torch = sys.modules.get("torch") is not None
    return issubclass(type(value), classes) or (has_torch and issubclass(value._real_type(), classes))


@contextlib.contextmanager
def real_types(packages: Collection[str]) -> Iterator[None]:
    """Replace `isinstance` everywhere, and `type` in the modules of `packages`. Libraries need the real `type`."""
    scopes = [vars(module) for name, module in [*sys.modules.items()] if module and name.partition(".")[0] in packages]
    scopes = [scope for scope in scopes if "type" not in scope]
    builtins.isinstance = _traced_isinstance
    for scope in scopes:
        scope["type"] = _Type()
    try:
        yield
    finally:
        builtins.isinstance = _isinstance
        for scope in scopes:
            scope.pop("type", None)
