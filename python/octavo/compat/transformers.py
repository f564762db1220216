"""Importing this module lets transformers models take `attn_implementation="octavo"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from octavo.attention import CacheSpec, KvCache
from octavo.compat._arguments import format_of, refuse, refuse_gradients
from octavo.compat._settings import Limits, Settings, shared_attention

__all__: list[str] = []

_NAME = 'attn_implementation="octavo"'
# Models also pass much that is not meant for attention, and windows that their masks already hold.
_UNSUPPORTED = ("output_attentions", "position_bias", "head_mask", "indices", "block_indices")


@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head_dim], and gives [batch, tokens, heads, head_dim]."""
    refuse(_NAME, dropout=dropout, **{name: others.get(name) for name in _UNSUPPORTED})
    refuse_gradients(_NAME, query, key, value)
    batch, heads, tokens, head_dim = query.shape
    keys = key.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal) and attention_mask is None
    if causal and tokens > 1:
        keys = min(keys, tokens)  # a prompt only comes without a mask if the cache was empty

    spec = CacheSpec(
        device=key.device,
        dtype=format_of(key.dtype, _NAME),
        page_size=0,
        num_kv_heads=key.shape[1],
        head_dim=head_dim,
    )
    mask = None if attention_mask is None else _mask_rows(attention_mask, batch, tokens)
    settings = Settings(
        heads, causal, soft_cap=softcap or 0.0, custom_mask=None if mask is None else "full"
    )
    attention = shared_attention(spec, settings, Limits(batch, batch * tokens, 0))
    cache, pitch = _as_ragged(key, value)
    requests = range(batch + 1)
    attention.plan_ragged(
        [i * tokens for i in requests], [i * pitch for i in requests], [keys] * batch
    )
    sinks = others.get("sinks") if s_aux is None else s_aux
    out = attention.run(
        query.transpose(1, 2).flatten(0, 1),
        cache,
        softmax_scale=scaling,
        sinks=None if sinks is None else sinks.float(),
        mask=mask,
    )
    return out.view(batch, tokens, heads, head_dim), None


def _as_ragged(key: Tensor, value: Tensor) -> tuple[KvCache, int]:
    """K and V as one run of rows, and the rows from each request's first to the next one's."""
    batch, heads, keys, head_dim = key.shape
    pitch, rest = divmod(key.stride(0), max(key.stride(2), 1))
    has_rows = key.stride(3) == 1 and key.stride(2) >= head_dim and rest == 0 and pitch >= keys
    if not has_rows or key.stride() != value.stride():
        dense = torch.contiguous_format
        key, value = key.clone(memory_format=dense), value.clone(memory_format=dense)
        pitch = heads * keys
    if value.shape != key.shape:
        raise NotImplementedError(f"{_NAME}: keys are {key.shape}, but values are {value.shape}")
    shape = ((batch - 1) * pitch + keys, heads, head_dim)
    strides = (key.stride(2), key.stride(1), 1)
    return KvCache(key.as_strided(shape, strides), value.as_strided(shape, strides)), pitch


def _mask_rows(mask: Tensor, batch: int, tokens: int) -> Tensor:
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise NotImplementedError(
            f"{_NAME}: a mask must be [batch, 1, tokens, keys], but it is {list(mask.shape)}"
        )
    if mask.is_floating_point():
        shown = mask == 0
        if not (shown | (mask <= torch.finfo(mask.dtype).min)).all():
            raise NotImplementedError(f"{_NAME}: a mask may hide keys, but not bias their scores")
        mask = shown
    return mask[:, 0].expand(batch, tokens, -1).flatten(0, 1)


AttentionInterface.register("octavo", _attend)
AttentionMaskInterface.register("octavo", sdpa_mask)
