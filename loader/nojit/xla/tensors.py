"""Call an XLA op with CPU torch tensors."""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from nojit.binding import check_no_overlap
from nojit.errors import ArgumentError
from nojit.format.dtypes import ITEMSIZES
from nojit.format.signature import Signature
from nojit.xla.padding import Borrowed

# Torch cannot compute with 4-bit types.
TENSOR_DTYPES = ITEMSIZES.keys() - {"int4", "uint4", "float4_e2m1fn"}


def any_tensor(values: Iterable[Any]) -> bool:
    torch = sys.modules.get("torch")  # a caller that has not imported it has no tensors
    return torch is not None and any(isinstance(value, torch.Tensor) for value in values)


def call_with_tensors(
    signature: Signature, named: dict[str, Any], run: Callable[[dict[str, Any]], list[Any]]
) -> list[Any]:
    """Call `run` with NumPy views of the tensors among the arguments `named`.

    As on CUDA, new results are tensors and a tensor is updated in place. An array that is updated stays an array.
    """
    from nojit.tensors import to_torch

    tensors = {name: value for name, value in named.items() if any_tensor([value])}
    written = [result.name for result in signature.results]
    arrays = {name: _as_array(name, tensor) for name, tensor in tensors.items()}
    _check_writable({name: tensors[name] for name in written if name in tensors}, arrays)
    results = run(named | {name: array if name in written else array.view(Borrowed) for name, array in arrays.items()})
    jax.block_until_ready(results)
    for at, name in enumerate(written):
        if name in tensors:
            # XLA will not write into memory that it does not own.
            np.copyto(arrays[name], np.asarray(results[at]).reshape(arrays[name].shape))
            results[at] = tensors[name]
        elif name not in named and results[at].dtype.name in TENSOR_DTYPES:
            results[at] = to_torch(np.asarray(results[at]))
    return results


def _check_writable(tensors: dict[str, Any], views: dict[str, NDArray[Any]]) -> None:
    for name, tensor in tensors.items():
        check_no_overlap(name, tensor.shape, tensor.stride())
    for first, second in itertools.combinations(tensors, 2):
        if np.shares_memory(views[first], views[second]):
            raise ArgumentError(f"{first} and {second} are both written, so they must not overlap")


def _as_array(name: str, tensor: Any) -> NDArray[Any]:
    """Return a NumPy view of the tensor."""
    import torch

    from nojit.tensors import to_numpy

    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or dtype not in TENSOR_DTYPES:
        raise ArgumentError(f"{name}: expected a dense tensor on the CPU, found a {dtype} one on {tensor.device}")
    return to_numpy(tensor)
