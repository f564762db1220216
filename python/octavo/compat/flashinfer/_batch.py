"""The arguments of a wrapper's `plan` in Octavo's terms."""

import itertools
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from octavo.attention import Attention
from octavo.compat._arguments import to_host
from octavo.compat._settings import Limits
from octavo.compat.flashinfer.page import get_seq_lens

DType: TypeAlias = str | torch.dtype


@dataclass(frozen=True)
class Batch:
    """In host memory. Without `page_ids`, K and V are ragged and the offsets count their rows."""

    query_offsets: Tensor
    kv_lengths: Tensor
    offsets: Tensor
    page_ids: Tensor | None = None

    @staticmethod
    def paged(
        qo_indptr: Tensor,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        page_size: int,
        seq_lens: Tensor | None,
    ) -> "Batch":
        offsets = to_host(indptr, "plan: the page indptr")
        last = to_host(last_page_len, "plan: last_page_len")
        if len(offsets) != len(last) + 1:
            raise ValueError(f"plan: {len(last)} last_page_len need an indptr of {len(last) + 1}")
        if (last < 0).any():
            raise ValueError(f"plan: last_page_len holds {int(last.min())}")
        has_pages = offsets.diff() > 0  # padding requests have none, and any last_page_len
        lengths = get_seq_lens(offsets.long(), last, page_size) * has_pages
        if seq_lens is not None:
            if seq_lens.dtype == torch.uint32:  # the type that FlashInfer asks for
                seq_lens = seq_lens.view(torch.int32)
            given = to_host(seq_lens.flatten(), "plan: seq_lens")
            if given.shape != lengths.shape or (given * has_pages != lengths).any():
                raise ValueError("plan: seq_lens disagree with the page table")
        used = to_host(indices[: int(offsets[-1])], "plan: the page indices")
        return Batch(to_host(qo_indptr, "plan: qo_indptr"), lengths, offsets, used)

    @staticmethod
    def ragged(qo_indptr: Tensor, kv_indptr: Tensor) -> "Batch":
        offsets = to_host(kv_indptr, "plan: kv_indptr")
        return Batch(to_host(qo_indptr, "plan: qo_indptr"), offsets.diff(), offsets)

    def size(self) -> Limits:
        if len(self.query_offsets) == 0:
            raise ValueError("plan: qo_indptr is empty")
        pages = 0 if self.page_ids is None else len(self.page_ids)
        return Limits(len(self.kv_lengths), int(self.query_offsets[-1]), pages)

    def plan(self, attention: Attention) -> None:
        if self.page_ids is None:
            attention.plan_ragged(self.query_offsets, self.offsets)
        else:
            attention.plan(self.query_offsets, self.kv_lengths, self.offsets, self.page_ids)

    def mask_table(self, flat: Tensor | None, packed: Tensor | None) -> Tensor:
        """[tokens, keys] from each request's flattened mask. Packed, each starts a new byte."""
        shapes = list(
            zip(self.query_offsets.diff().tolist(), self.kv_lengths.tolist(), strict=True)
        )
        sizes = [tokens * keys for tokens, keys in shapes]
        if packed is not None:
            sizes = [-(-size // 8) * 8 for size in sizes]
            bits = torch.arange(8, dtype=torch.uint8, device=packed.device)
            flat = (packed[:, None] >> bits) & 1
        assert flat is not None
        if flat.numel() != sum(sizes):
            raise ValueError(f"plan: the mask has {flat.numel()} bits, but needs {sum(sizes)}")
        starts = [
            first + token * keys
            for first, (tokens, keys) in zip(
                itertools.accumulate(sizes, initial=0), shapes, strict=False
            )
            for token in range(tokens)
        ]
        width = max([1, *(keys for _, keys in shapes)])
        # A row runs on into the next one, past its request's last key, where it is never read.
        rows = torch.nn.functional.pad(flat.flatten().bool(), (0, width)).unfold(0, width, 1)
        return rows[torch.tensor(starts, dtype=torch.int64, device=flat.device)]

    def later_keys(self, device: torch.device) -> Tensor:
        """A table like `mask_table`'s, true where the key is past the token's position."""
        counts = self.query_offsets.diff()
        if len(counts) != len(self.kv_lengths) or (counts < 0).any():
            raise ValueError(f"plan: qo_indptr must hold {len(self.kv_lengths) + 1} rising offsets")
        shifts = (self.kv_lengths - self.query_offsets[1:]).repeat_interleave(counts)
        positions = shifts.to(device) + torch.arange(len(shifts), device=device)
        return torch.arange(max([1, *self.kv_lengths.tolist()]), device=device) > positions[:, None]


@dataclass(frozen=True)
class Shape:
    """What `plan` is told of the tensors. `page_size` is 0 for ragged K and V."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype


def data_types(
    q: DType, kv: DType | None, out: DType | None
) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    q, kv, out = (getattr(torch, x) if isinstance(x, str) else x for x in (q, kv or q, out or q))
    halves = (torch.bfloat16, torch.float16)
    if out not in halves if q == torch.float8_e4m3fn else out != q or q == torch.float8_e5m2:
        raise NotImplementedError(
            f"plan: Octavo does not support the q_data_type {q} with the o_data_type {out}; they "
            "must be equal and not FP8, or float8_e4m3fn with bfloat16 or float16"
        )
    return q, kv, out
