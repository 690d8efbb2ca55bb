"""Transformers' models with their keys and values rounded as a cache would."""

import torch
from transformers import AttentionInterface

from sparkserve_mods.packed_kv import reference

NAME = "rounded"
"""For `attn_implementation`."""


def _attention(module, queries, keys, values, mask, scaling, **_):
    cache_type, exact = module.config.cache_type, (keys[0], values[0])
    if isinstance(cache_type, torch.dtype):
        stored = tuple(
            x.clamp(torch.finfo(cache_type).min, torch.finfo(cache_type).max).to(cache_type) for x in exact
        )
        heads = reference.attention(queries[0], stored, stored, scaling)
    else:
        heads = reference.cached_attention(cache_type, queries[0], *exact, scaling)
    return heads.transpose(0, 1)[None].to(queries.dtype), None


AttentionInterface.register(NAME, _attention)


@torch.no_grad()
def log_probabilities(model, tokens, cache_type):
    """[tokens, vocabulary], of what follows each token. `cache_type` is a packed type's name, or a dtype."""
    model.config.cache_type = cache_type
    logits = model(torch.tensor([tokens], device=model.device), use_cache=False).logits
    return logits[0].float().log_softmax(-1)
