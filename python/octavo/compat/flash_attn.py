"""FlashAttention 2.8's inference functions, with FlashAttention-3's keywords for FP8.

Each call plans on the device, so it does not wait for a GPU and can be captured in a CUDA graph.
A GPU skips a call whose lengths or pages are malformed. A later call, or `check`, raises the error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.attention import Attention, CacheSpec, KvCache, append
from octavo.compat._arguments import format_of, refuse, refuse_gradients, with_equal_strides
from octavo.compat._settings import Limits, Settings, shared_attention, shared_attentions

__all__ = ["check", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_INT32 = torch.iinfo(torch.int32)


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
    if cu_seqlens_k is None and (seqused_k is None or block_table is None):
        raise ValueError(f"{name}: give cu_seqlens_k, or seqused_k with a block_table")
    queries = _indices(cu_seqlens_q, f"{name}: cu_seqlens_q", q)
    offsets = None if cu_seqlens_k is None else _indices(cu_seqlens_k, f"{name}: cu_seqlens_k", q)
    lengths = None if seqused_k is None else _indices(seqused_k, f"{name}: seqused_k", q)
    settings = _settings(name, q, causal, window_size, softcap, alibi_slopes, allow_splits=True)

    if block_table is None:
        k, v = with_equal_strides(k, v)
        attention = _plan(name, q, k, settings, queries, lengths, kv_offsets=offsets)
    else:
        if lengths is None and offsets is not None:
            lengths = offsets.diff()
        table = _indices(block_table, f"{name}: block_table", q, rank=2)
        attention = _plan(name, q, k, settings, queries, lengths, page_ids=table)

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
    if k is not None and v is not None and (len(k) != batch or k.shape != v.shape):
        raise ValueError(
            f"{name}: k and v must have one shape, with q's {batch} requests, "
            f"but they are {list(k.shape)} and {list(v.shape)}"
        )
    page_size = k_cache.shape[1]
    table = _page_table(name, q, block_table, cache_batch_idx)
    if len(table) != batch:
        given = "cache_batch_idx" if block_table is None else "block_table"
        raise ValueError(f"{name}: q has {batch} requests, but {given} has {len(table)}")
    if isinstance(cache_seqlens, Tensor):
        lengths = _indices(cache_seqlens, f"{name}: cache_seqlens", q)
    else:
        length = table.shape[1] * page_size if cache_seqlens is None else cache_seqlens
        if not 0 <= length <= _INT32.max:
            raise ValueError(f"{name}: cache_seqlens holds {length}")
        lengths = q.new_full((batch,), length, dtype=torch.int32)

    rows = q.flatten(0, 1)
    settings = _settings(name, rows, causal, window_size, softcap, alibi_slopes, num_splits != 1)
    queries = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * tokens
    # A negative length stays so, for the planner to report.
    keys = lengths if k is None else torch.where(lengths < 0, lengths, lengths + k.shape[1])
    attention = _plan(name, rows, k_cache, settings, queries, keys, page_ids=table)
    if k is not None and v is not None:
        slots = _new_slots(table, lengths, k.shape[1], page_size)
        cache = _cache(name, k_cache, v_cache, None, k_descale, v_descale)
        append(cache, k.flatten(0, 1), v.flatten(0, 1), slots)

    cache = _cache(name, k_cache, v_cache, q_descale, k_descale, v_descale)
    lse = q.new_empty(rows.shape[:2], dtype=torch.float32) if return_softmax_lse else None
    out = attention.run(rows, cache, lse=lse, softmax_scale=softmax_scale).view(q.shape)
    return out if lse is None else (out, lse.view(q.shape[:3]).transpose(1, 2).contiguous())


def check() -> None:
    """Raises `ValueError` if a GPU has skipped an earlier call, or a replay of one. It does not
    wait: synchronise first, to hear of every call so far."""
    for attention in shared_attentions():
        attention.check()


def _require_rank(name: str, rank: int, **tensors: Tensor | None) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and tensor.ndim != rank:
            raise ValueError(f"{name}: {argument} needs {rank} axes, but is {list(tensor.shape)}")


def _indices(indices: Tensor, name: str, q: Tensor, rank: int = 1) -> Tensor:
    """As the planner takes them, which is usually as they come."""
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(indices).__name__}")
    if indices.ndim != rank or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be int32 or int64 of rank {rank}, "
            f"but it is {indices.dtype}{list(indices.shape)}"
        )
    if indices.dtype == torch.int64:  # what is too large must not wrap into a valid value
        indices = indices.clamp(_INT32.min, _INT32.max).int()
    indices = indices.to(q.device)
    return indices if indices.stride(-1) == 1 else indices.contiguous()


def _page_table(name: str, q: Tensor, block_table: Tensor | None, rows: Tensor | None) -> Tensor:
    """Without a table, each row of the cache is one long page."""
    if block_table is not None:
        refuse(f"{name} with a block_table", cache_batch_idx=rows)
        return _indices(block_table, f"{name}: block_table", q, rank=2)
    if rows is None:
        return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]
    return _indices(rows, f"{name}: cache_batch_idx", q)[:, None]


def _new_slots(table: Tensor, lengths: Tensor, added: int, page_size: int) -> Tensor:
    """-1, which `append` skips, for each token of a request that does not fit its row."""
    starts, width = lengths.long()[:, None], table.shape[1]
    positions = starts + torch.arange(added, device=table.device)
    if width == 0:
        return torch.full_like(positions, -1).flatten()
    pages = table.gather(1, (positions // page_size).clamp(0, width - 1)).long()
    fits = (starts >= 0) & (starts + added <= width * page_size)
    return torch.where(fits, pages * page_size + positions % page_size, -1).flatten()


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


def _plan(
    name: str,
    q: Tensor,
    k: Tensor,
    settings: Settings,
    queries: Tensor,
    lengths: Tensor | None,
    *,
    page_ids: Tensor | None = None,
    kv_offsets: Tensor | None = None,
) -> Attention:
    spec = CacheSpec(
        device=k.device,
        dtype=format_of(k.dtype, name),
        page_size=k.shape[1] if k.ndim == 4 else 0,
        num_kv_heads=k.shape[-2],
        head_dim=k.shape[-1],
    )
    attention = shared_attention(spec, settings, Limits(len(queries) - 1, len(q), 0))
    try:
        attention.check()
    except ValueError as error:
        raise ValueError(f"{name}: the GPU skipped an earlier call: {error}") from None
    attention.plan_on_device(
        queries, lengths, page_ids, kv_offsets=kv_offsets, num_pages=len(k), query_tokens=len(q)
    )
    if not q.is_cuda:
        attention.check()
    return attention


def _cache(name: str, k: Tensor, v: Tensor, *descales: Tensor | None) -> KvCache:
    """`descales` are Q's, K's and V's. Q's is one for each KV head too, so it joins K's."""
    rows = (_one_row(f"{name}: {x}_descale", s) for x, s in zip("qkv", descales, strict=True))
    q_scale, k_scale, v_scale = (1.0 if row is None else row for row in rows)
    if isinstance(q_scale, Tensor):
        k_scale = q_scale * k_scale
    return KvCache(k, v, k_scale=k_scale, v_scale=v_scale)


def _one_row(name: str, values: Tensor | None) -> Tensor | None:
    """The values of each head, which may come repeated for each request. Comparing rows that are
    not one `expand`ed row waits for their GPU."""
    if values is None or values.ndim < 2:
        return values
    if len(values) > 1 and values.stride(0) != 0 and not (values == values[:1]).all():
        raise NotImplementedError(f"{name} differ between requests, which Octavo does not support")
    return values[0]
