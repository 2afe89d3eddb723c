"""Convert between torch tensors and NumPy arrays. The bits pass as integers, since they share no fp8 type."""

from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8)
import numpy as np
import torch
from numpy.typing import NDArray


def to_torch(value: Any, device: torch.device | str = "cpu") -> Any:
    """Copy a NumPy array to a tensor on `device`. Any other value is returned as it is."""
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value.view(f"i{value.itemsize}"), device=device).view(getattr(torch, value.dtype.name))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a NumPy view of a CPU tensor, or a copy of a tensor on another device."""
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))
