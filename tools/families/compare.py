"""Compare a model's generation under nojit with that under its stock attention."""

from typing import Any

import torch

from nojit.transformers import attach
from nojit.transformers.decoder import find_decoder
from nojit.transformers.forward import route_attention
from tools.families.tiny import VOCABULARY

# The largest error in a logit, as a share of the largest logit.
TOLERANCE = 1e-4
PROMPT_LENGTHS = (29, 3, 14)
NEW_TOKENS = 5


def generate(model: Any, lengths: tuple[int, ...] = PROMPT_LENGTHS) -> torch.Tensor:
    """Return the logits of each greedy step, for prompts of these lengths that are padded on the left."""
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    options = {"do_sample": False, "use_cache": True, "eos_token_id": None, "forced_eos_token_id": None}
    options |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, **options).logits)


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference as a share of the largest logit. NaN counts as infinite."""
    return float(((found - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf))


def attach_wrongly(model: Any, bundle: Any) -> None:
    """Attach `bundle`, but halve every query. A comparison that this passes cannot see attention."""
    attach(model, bundle)
    attend = find_decoder(model)._nojit_hook.attend
    route_attention(model, lambda call, *rest: attend(call._replace(queries=call.queries / 2), *rest))
