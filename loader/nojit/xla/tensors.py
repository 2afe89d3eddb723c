"""Let CPU torch tensors into an XLA op."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nojit.errors import ArgumentError
from nojit.format.dtypes import ITEMSIZES
from nojit.format.signature import Signature
from nojit.xla.padding import Lent


def any_tensor(values: Iterable[Any]) -> bool:
    torch = sys.modules.get("torch")  # a caller that has not imported it has no tensors
    return torch is not None and any(isinstance(value, torch.Tensor) for value in values)


def call_with_tensors(
    signature: Signature, named: dict[str, Any], run: Callable[[dict[str, Any]], list[Any]]
) -> list[Any]:
    """As on CUDA, results are tensors and a tensor is updated in place. An array that is updated stays an array."""
    from nojit.tensors import to_torch

    tensors = {name: value for name, value in named.items() if any_tensor([value])}
    written = [result.name for result in signature.results]
    arrays = {name: _as_array(name, tensor) for name, tensor in tensors.items()}
    results = run(named | {name: array if name in written else array.view(Lent) for name, array in arrays.items()})
    jax.block_until_ready(results)
    for at, name in enumerate(written):
        if name in tensors:
            # XLA will not write into memory that it does not own.
            _overwrite(name, tensors[name], results[at])
            results[at] = tensors[name]
        elif name not in named:
            results[at] = to_torch(np.asarray(results[at]))
    return results


def _overwrite(name: str, tensor: Any, result: Any) -> None:
    if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ArgumentError(f"{name} is written, so its elements must not overlap; its strides are {tensor.stride()}")
    np.copyto(_as_array(name, tensor), result)


def _as_array(name: str, tensor: Any) -> NDArray[Any]:
    """Return a NumPy view of the tensor."""
    import torch

    from nojit.tensors import to_numpy

    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or dtype not in ITEMSIZES:
        raise ArgumentError(f"{name}: expected a dense tensor on the CPU, found a {dtype} one on {tensor.device}")
    return to_numpy(tensor)
