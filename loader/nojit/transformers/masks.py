"""Stand in for transformers' 4D attention mask, and check that it is causal."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from nojit.errors import ArgumentError

_SIZES = ("batch_size", "q_length", "kv_length")


class MaskRecipe:
    """The arguments from which transformers would have built a mask."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self.rows, self.new, self.length = (int(arguments[name]) for name in _SIZES)
        padding = arguments.get("attention_mask")
        # Read now, since later the host would wait for the layers that the device is running.
        self._padding: NDArray[np.bool_] | None = None if padding is None else padding.cpu().bool().numpy().copy()
        self._checked: set[int | None] = set()

    def live_tokens(self) -> NDArray[np.bool_]:
        """Return which of [batch, cached and new tokens] are not padding."""
        shape = self.rows, self.length
        if self._padding is None:
            return np.ones(shape, bool)
        if self._padding.shape != shape:
            raise ArgumentError(
                f"attention_mask: expected [batch, cached and new tokens] = {list(shape)}, "
                f"found {list(self._padding.shape)}"
            )
        return self._padding

    def window(self, layer_window: int | None) -> int | None:
        """Return the sliding window of a layer that has this mask, or raise if the mask is not causal.

        As in transformers' eager attention, the mask decides. `layer_window` is a guess at one that it does not state.
        """
        window: int | None = self._arguments.get("local_size")
        # transformers passes False when it combines the causal mask with another, which may change nothing.
        if not self._arguments.get("allow_is_causal_skip"):
            window = window or layer_window
            if window not in self._checked:
                self._check_causal(window)
                self._checked.add(window)
        return window

    def _check_causal(self, window: int | None) -> None:
        built = sdpa_mask(**self._arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        assert built is not None
        allowed = built[:, 0]  # [batch, new tokens, cached and new tokens]
        live = torch.from_numpy(self.live_tokens()).to(allowed.device)
        keys = torch.arange(self.length, device=allowed.device)
        queries = keys[self.length - self.new :, None]
        causal = (keys <= queries) & (keys > queries - (window or self.length))
        differs = (allowed != causal) & live[:, None] & live[:, self.length - self.new :, None]
        if (differs & (keys > queries)).any():
            raise ArgumentError(
                "expected causal attention, found tokens that attend both ways, as those of an image or a prefix do "
                "in some models; run this call with the stock attention"
            )
        if differs.any():
            raise ArgumentError("expected plain causal attention, found packed sequences or a custom mask")


class MaskPlaceholder(Tensor):
    """A mask with a shape and no values. It is a 4D tensor so that transformers hands it on as a finished mask."""

    recipe: MaskRecipe

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.to, Tensor.contiguous):
            return args[0]
        if function.__name__ in ("__get__", "dim", "size"):
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        if function is Tensor.__getitem__ and (rows := _last_rows(args[1], args[0].shape[2])):
            return _placeholder(args[0].recipe, rows)
        if function is Tensor._is_view:  # the first thing that torch.compile asks of a tensor
            raise ArgumentError("an attached model runs eagerly; leave out torch.compile")
        raise ArgumentError(
            f"expected plain causal attention, found a model that computes with its mask (`{function.__name__}`), "
            "as ALiBi and learned or sparse masks do"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MaskPlaceholder({list(self.shape)})"


def make_mask(**arguments: Any) -> MaskPlaceholder:
    """Answer transformers' mask interface. Nothing is refused yet, since no layer may use this mask."""
    recipe = MaskRecipe(arguments)
    return _placeholder(recipe, recipe.new)


def _placeholder(recipe: MaskRecipe, queries: int) -> MaskPlaceholder:
    cell = torch.empty((), dtype=torch.bool)
    mask = cell.expand(recipe.rows, 1, queries, recipe.length).as_subclass(MaskPlaceholder)
    mask.recipe = recipe
    return mask


def _last_rows(index: Any, queries: int) -> int:
    """Return N if `index` keeps the last N queries of a mask and all of its keys, or else 0."""
    whole = slice(None)
    match index:
        case (slice() as batch, slice() as heads, slice(stop=None, step=None) as rows, slice() as keys):
            return len(range(queries)[rows]) if batch == heads == keys == whole else 0
    return 0
