"""FlashInfer's page tables, and writing to its cache."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from octavo.attention import KvCache, append

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]

Layout = Literal["NHD", "HND"]
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each new token's request and position. Tokens of no request get the request -1."""
    if len(append_indptr) != len(seq_lens) + 1:
        raise ValueError(
            f"get_batch_indices_positions: {len(seq_lens)} seq_lens do not go with an "
            f"append_indptr of {len(append_indptr)}"
        )
    tokens = torch.arange(nnz, dtype=append_indptr.dtype, device=append_indptr.device)
    ends = torch.searchsorted(append_indptr, tokens, right=True)  # the request, plus one
    owned = (ends > 0) & (ends < len(append_indptr))
    shifts = torch.nn.functional.pad(seq_lens - append_indptr[1:], (1, 1))
    requests = torch.where(owned, ends - 1, -1).int()
    places = torch.where(owned, tokens + shifts[ends], 0).int()
    return (
        requests if batch_indices is None else batch_indices.copy_(requests),
        places if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: Layout = "NHD",
) -> None:
    """Writes each token at its position. Tokens of the request -1 are skipped. So, on a GPU, are
    those that the page table has no place for; on the CPU they are an error."""
    k, v = split_cache(paged_kv_cache, kv_layout)
    cache = KvCache(k, v, layout=kv_layout)
    page_size = k.shape[1 if kv_layout == "NHD" else 2]
    if len(batch_indices) == 0:
        return
    if len(kv_indices) == 0 or len(kv_indptr) < 2:
        raise ValueError("append_paged_kv_cache: there are tokens, but the page table is empty")
    requests = batch_indices.clamp(0, len(kv_indptr) - 2)
    entries = kv_indptr[requests] + positions // page_size
    inside = entries.clamp(0, len(kv_indices) - 1)
    pages = kv_indices[inside].long()
    placed = (requests == batch_indices) & (inside == entries) & (entries < kv_indptr[requests + 1])
    placed &= (positions >= 0) & (pages >= 0)
    if not k.is_cuda and (lost := ~placed & (batch_indices != -1)).any():
        token = int(lost.nonzero()[0])
        raise ValueError(
            f"append_paged_kv_cache: request {int(batch_indices[token])} has no page for "
            f"position {int(positions[token])}"
        )
    slots = torch.where(placed, pages * page_size + positions % page_size, -1)
    append(cache, _widened(append_key), _widened(append_value), slots)


def split_cache(cache: PagedCache, layout: Layout) -> tuple[Tensor, Tensor]:
    """K and V with four axes each. A cache whose pages hold one token may lack the slots' axis."""
    if isinstance(cache, Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(
                f"a paged cache in one tensor is [pages, 2, ...], but this is {list(cache.shape)}"
            )
        cache = cache.unbind(1)
    k, v = cache
    if k.ndim != 3:
        return k, v
    axis = 1 if layout == "NHD" else 2
    return k.unsqueeze(axis), v.unsqueeze(axis)


def _widened(rows: Tensor) -> Tensor:
    """BF16 holds every FP8 number, so rounding it again gives the same one."""
    return rows.bfloat16() if rows.element_size() == 1 and rows.is_floating_point() else rows
