"""Run a model whose weights are on the meta device, where tensors have shapes and no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Weightless(TorchFunctionMode):
    """Keeps what depends on weights on the meta device, and computes positions and masks on the CPU.

    Where the model needs a value that depends on weights, such as its choice of experts, it gets zeros.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, (args, kwargs))
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if function == Tensor.device.__get__:
            return torch.device("cpu")
        if function in (torch.topk, Tensor.topk):  # its indices must differ
            return function(*_map_tensors(_with_values, args), **kwargs)
        if function is Tensor.to:  # the device that it names is the one that was reported above
            args, kwargs = (args[0], _requested_dtype(*args, *kwargs.values())), {}
        try:
            result = function(*_map_tensors(_without_values, args), **_map_tensors(_without_values, kwargs))
        except (RuntimeError, TypeError):  # it needs values
            return function(*_map_tensors(_with_values, args), **_map_tensors(_with_values, kwargs))
        return _map_tensors(lambda tensor: tensor if tensor.is_floating_point() else _with_values(tensor), result)


def _requested_dtype(tensor: Tensor, *arguments: Any) -> torch.dtype:
    dtypes = (getattr(argument, "dtype", argument) for argument in arguments)
    return next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), tensor.dtype)


def _without_values(tensor: Tensor) -> Tensor:
    # A scalar may be an index, and mixes with any device.
    return tensor.to("meta") if tensor.ndim else tensor


def _with_values(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


def _map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {name: _map_tensors(convert, each) for name, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([_map_tensors(convert, each) for each in value])
    return value
