"""Route a decoder's attention through nojit: register with transformers' interfaces, and hook each forward pass."""

import inspect
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from nojit.errors import ArgumentError
from nojit.transformers.batch import PaddedBatch
from nojit.transformers.cache import CacheState, PagedLayer, make_paged
from nojit.transformers.calls import AttentionCall, read_call
from nojit.transformers.decoder import find_decoder
from nojit.transformers.masks import MaskPlaceholder, MaskRecipe, make_mask

NAME = "nojit"
# transformers renamed the cache argument of `forward`, and still accepts the old name. The new one comes first.
_CACHE_KEYWORDS = ("cache", "past_key_values")

# Runs a call over a layer's pages, and returns [batch, new tokens, q_heads, head_dim].
Attend = Callable[[AttentionCall, PagedLayer, PaddedBatch], Tensor]


def route_attention(model: Any, attend: Attend) -> None:
    """Make each attention layer of `model`'s text decoder call `attend`."""
    decoder = find_decoder(model)
    parameters = list(inspect.signature(decoder.forward).parameters)
    if not any(keyword in parameters for keyword in _CACHE_KEYWORDS):
        raise ArgumentError(f"{type(decoder).__name__} has no KV cache, so it is not a decoder with attention")
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise ArgumentError(f"{type(model).__name__} has a cache of its own, which nojit cannot make paged")
    AttentionInterface.register(NAME, _attention_interface)
    AttentionMaskInterface.register(NAME, make_mask)
    # The empty key leaves out the models inside it, such as an image encoder.
    decoder.set_attn_implementation({"": NAME})
    if not _is_routed(decoder):
        raise ArgumentError(f"{type(decoder).__name__} does not use the attention interface of transformers")
    if not hasattr(decoder, "_nojit_hook"):
        decoder._nojit_hook = _BeforeForward(parameters)
        decoder.register_forward_pre_hook(decoder._nojit_hook, with_kwargs=True)
        decoder.register_forward_hook(_after_forward, always_call=True)
    decoder._nojit_hook.attend = attend


class _ForwardPass:
    """What the layers of one forward pass share."""

    def __init__(self, attend: Attend, state: CacheState, has_cache: bool, arguments: Collection[str]) -> None:
        self._attend, self._state, self._has_cache, self._arguments = attend, state, has_cache, arguments
        self._batches: dict[MaskRecipe, PaddedBatch] = {}
        state.begin_pass()

    def attend(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        call = read_call(module, queries, keys, values, mask, options, self._arguments)
        layer = self._state.layer_holding(keys, values) if self._has_cache else PagedLayer(self._state)
        out = self._attend(call, layer, self._batch(call.mask))
        if call.queries is queries and call.values is values:
            return out
        # Drop the rows and channels that `read_call` added.
        return out[:, -queries.shape[2] :, :, : values.shape[3]].contiguous()

    def end(self, succeeded: bool) -> None:
        self._state.end_pass(succeeded)
        if succeeded and not self._batches:
            raise ArgumentError("no layer of the model called the attention interface of transformers")

    def _batch(self, mask: MaskRecipe) -> PaddedBatch:
        """Return the batch that all masks of this pass share. They may differ in their windows alone."""
        if mask not in self._batches:
            live, past = mask.live_tokens(), mask.length - mask.new
            batch = next(iter(self._batches.values()), None) or self._state.sequences.extend(live, past)
            if past != batch.past or not np.array_equal(live, batch.live):
                raise ArgumentError("expected the same padding in every layer's mask, found two that differ")
            self._batches[mask] = batch
        return self._batches[mask]


# Not an argument of the model, since some layers do not forward those to their attention.
_current_pass: ContextVar[_ForwardPass | None] = ContextVar("nojit_pass", default=None)


class _BeforeForward:
    """Prepares the cache before each forward pass. It stays on a detached model, so it must be picklable."""

    def __init__(self, parameters: list[str]) -> None:
        self.parameters = parameters
        self.attend: Attend | None = None

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A KeyboardInterrupt skips the hook that ends a pass.
        _end_pass(succeeded=False)
        if not _is_routed(decoder):
            return None
        if self.attend is None:
            raise ArgumentError("a pickled model does not keep its bundle; call `attach` again")
        arguments = dict(zip(self.parameters, args, strict=False), **kwargs)
        _check_mask(arguments.get("attention_mask"))
        known = _CACHE_KEYWORDS if _CACHE_KEYWORDS[0] in self.parameters else _CACHE_KEYWORDS[1:]
        keyword = next((name for name in known if name in arguments), known[0])
        if arguments.get(keyword) is None and _uses_cache(decoder.config, arguments):
            arguments[keyword] = DynamicCache()
        cache = arguments.get(keyword)
        state = CacheState() if cache is None else make_paged(cache, decoder.config)
        _current_pass.set(_ForwardPass(self.attend, state, cache is not None, set(arguments)))
        return (), arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeForward, (self.parameters,)

    def __deepcopy__(self, memo: Any) -> "_BeforeForward":
        copy = _BeforeForward(self.parameters)
        copy.attend = self.attend
        return copy


def _after_forward(decoder: Any, args: Any, output: Any) -> None:
    _end_pass(succeeded=output is not None)  # torch passes None after an exception


def _end_pass(succeeded: bool) -> None:
    if forward_pass := _current_pass.get():
        _current_pass.set(None)
        forward_pass.end(succeeded)


def _is_routed(decoder: Any) -> bool:
    return bool(decoder.config._attn_implementation == NAME)


def _uses_cache(config: Any, arguments: dict[str, Any]) -> bool:
    return bool(getattr(config, "use_cache", False) if arguments.get("use_cache") is None else arguments["use_cache"])


def _check_mask(mask: Any) -> None:
    if isinstance(mask, Tensor) and not isinstance(mask, MaskPlaceholder) and mask.ndim != 2:
        raise ArgumentError(f"attention_mask: expected [batch, cached and new tokens], found {list(mask.shape)}")


def _attention_interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if (forward_pass := _current_pass.get()) is None:
        raise ArgumentError(
            f"{type(module).__name__} was called without a paged cache; call the whole model, after `attach`"
        )
    return forward_pass.attend(module, query, key, value, attention_mask, options), None
