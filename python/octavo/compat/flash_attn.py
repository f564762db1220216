"""FlashAttention 2.8's inference functions, with FlashAttention-3's keywords for FP8.

Each call reads its lengths on the host and plans anew. So it waits for the GPU that holds them, and
cannot be captured in a CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.attention import Attention, CacheSpec, KvCache, append
from octavo.compat._arguments import (
    format_of,
    page_lists,
    refuse,
    refuse_gradients,
    to_host,
    with_equal_strides,
)
from octavo.compat._settings import Limits, Settings, shared_attention

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


@torch.compiler.disable
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention for [tokens, heads, head_dim] queries over ragged keys, or with `block_table` over
    [pages, slots, kv_heads, head_dim]. The LSE is [heads, tokens]."""
    name = "flash_attn_varlen_func"
    refuse(name, dropout_p=dropout_p)
    refuse_gradients(name, q, k, v)
    _require_rank(name, 3, q=q)
    _require_rank(name, 3 if block_table is None else 4, k=k, v=v)
    queries = to_host(cu_seqlens_q, f"{name}: cu_seqlens_q")
    offsets = None if cu_seqlens_k is None else to_host(cu_seqlens_k, f"{name}: cu_seqlens_k")
    if offsets is None and (seqused_k is None or block_table is None):
        raise ValueError(f"{name}: give cu_seqlens_k, or seqused_k with a block_table")
    lengths = to_host(seqused_k, f"{name}: seqused_k") if seqused_k is not None else None
    if lengths is None and offsets is not None:
        lengths = offsets.diff()
    assert lengths is not None
    settings = _settings(name, q, causal, window_size, softcap, alibi_slopes, allow_splits=True)

    if block_table is None:
        assert offsets is not None
        k, v = with_equal_strides(k, v)
        attention = _attention(name, k, settings, Limits(len(lengths), len(q), 0))
        attention.plan_ragged(queries, offsets, lengths)
    else:
        table = to_host(block_table, f"{name}: block_table", rank=2)
        attention = _attention(name, k, settings, Limits(len(lengths), len(q), table.numel()))
        attention.plan(queries, lengths, *page_lists(table))

    cache = _cache(name, k, v, q_descale, k_descale, v_descale)
    wants_lse = return_attn_probs or return_softmax_lse
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32) if wants_lse else None
    out = attention.run(
        q, cache, out, lse=None if lse is None else lse.T, softmax_scale=softmax_scale
    )
    if return_attn_probs:
        return out, lse, out.new_empty(0)  # FlashAttention only fills the third under dropout
    return (out, lse) if return_softmax_lse else out


@torch.compiler.disable
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Attention for [batch, tokens, heads, head_dim] queries, after `k` and `v` are written to the
    cache at `cache_seqlens`. The LSE is [batch, heads, tokens]."""
    name = "flash_attn_with_kvcache"
    refuse(name, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_leftpad=cache_leftpad)
    _require_rank(name, 4, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"{name}: k and v go together, and need cache_seqlens")
    batch, tokens = q.shape[:2]
    page_size = k_cache.shape[1]
    table = _page_table(name, batch, block_table, cache_batch_idx)
    if isinstance(cache_seqlens, Tensor):
        lengths = to_host(cache_seqlens, f"{name}: cache_seqlens")
    else:
        whole = table.shape[1] * page_size
        lengths = torch.full(
            (batch,), whole if cache_seqlens is None else cache_seqlens, device="cpu"
        )

    rows = q.flatten(0, 1)
    settings = _settings(name, rows, causal, window_size, softcap, alibi_slopes, num_splits != 1)
    attention = _attention(name, k_cache, settings, Limits(batch, len(rows), table.numel()))
    added = 0 if k is None else k.shape[1]
    attention.plan(
        torch.arange(batch + 1, device="cpu") * tokens, lengths + added, *page_lists(table)
    )
    if k is not None and v is not None:
        slots = _new_slots(name, table, lengths, added, k_cache).to(q.device)
        cache = _cache(name, k_cache, v_cache, None, k_descale, v_descale)
        append(cache, k.flatten(0, 1), v.flatten(0, 1), slots)

    cache = _cache(name, k_cache, v_cache, q_descale, k_descale, v_descale)
    lse = q.new_empty(rows.shape[:2], dtype=torch.float32) if return_softmax_lse else None
    out = attention.run(rows, cache, lse=lse, softmax_scale=softmax_scale).view(q.shape)
    return out if lse is None else (out, lse.view(q.shape[:3]).transpose(1, 2).contiguous())


def _require_rank(name: str, rank: int, **tensors: Tensor | None) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and tensor.ndim != rank:
            raise ValueError(f"{name}: {argument} needs {rank} axes, but is {list(tensor.shape)}")


def _page_table(name: str, batch: int, block_table: Tensor | None, rows: Tensor | None) -> Tensor:
    """Without a table, each row of the cache is one long page."""
    if block_table is not None:
        refuse(f"{name} with a block_table", cache_batch_idx=rows)
        return to_host(block_table, f"{name}: block_table", rank=2)
    pages = (
        torch.arange(batch, device="cpu")
        if rows is None
        else to_host(rows, f"{name}: cache_batch_idx")
    )
    return pages[:, None]


def _new_slots(name: str, table: Tensor, lengths: Tensor, added: int, k_cache: Tensor) -> Tensor:
    if (lengths < 0).any():
        raise ValueError(f"{name}: cache_seqlens holds {int(lengths.min())}")
    positions = lengths[:, None] + torch.arange(added, device="cpu")
    page_size = k_cache.shape[1]
    pages = table.long().gather(1, positions // page_size)
    return (pages * page_size + positions % page_size).flatten()


def _settings(
    name: str,
    q: Tensor,
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    allow_splits: bool,
) -> Settings:
    left, right = window_size or (-1, -1)
    if right > 0 and not causal:
        raise NotImplementedError(f"{name}: Octavo does not support a window_size to the right")
    slopes = _one_row(f"{name}: alibi_slopes", alibi_slopes)
    return Settings(
        num_heads=q.shape[1],
        causal=causal or right == 0,
        window=max(left + 1, 0),
        soft_cap=softcap,
        alibi_slopes=None if slopes is None else tuple(slopes.tolist()),
        allow_splits=allow_splits,
        math="fast" if q.dtype == torch.float8_e4m3fn else "exact",
    )


def _attention(name: str, k: Tensor, settings: Settings, batch: Limits) -> Attention:
    spec = CacheSpec(
        device=k.device,
        dtype=format_of(k.dtype, name),
        page_size=k.shape[1] if k.ndim == 4 else 0,
        num_kv_heads=k.shape[-2],
        head_dim=k.shape[-1],
    )
    return shared_attention(spec, settings, batch)


def _cache(name: str, k: Tensor, v: Tensor, *descales: Tensor | None) -> KvCache:
    """`descales` are Q's, K's and V's. Q's is one for each KV head too, so it joins K's."""
    rows = (_one_row(f"{name}: {x}_descale", s) for x, s in zip("qkv", descales, strict=True))
    q_scale, k_scale, v_scale = (1.0 if row is None else row for row in rows)
    return KvCache(k, v, k_scale=q_scale * k_scale, v_scale=v_scale)


def _one_row(name: str, values: Tensor | None) -> Tensor | None:
    """The values of each head, which may come repeated for each request."""
    if values is None or values.ndim < 2:
        return values
    if values.stride(0) != 0 and not (values == values[:1]).all():
        raise NotImplementedError(f"{name} differ between requests, which Octavo does not support")
    return values[0]
