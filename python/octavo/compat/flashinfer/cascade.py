"""Merging of states whose LSE is in base 2, and the cascade that is made of it."""

import math

import torch
from torch import Tensor

from octavo._core.attention import MAX_MERGED_STATES
from octavo.attention import merge
from octavo.compat.flashinfer._multi_level import MultiLevelCascadeAttentionWrapper

__all__ = [
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merges two states of [tokens, heads, head_dim] and [tokens, heads]."""
    return _merge([(v_a, _natural(s_a)), (v_b, _natural(s_b))])


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Writes `merge_state` over `v` and `s`, but not in tokens where `mask` is false."""
    if mask is not None and mask.shape != v.shape[:1]:
        raise ValueError(f"merge_state_in_place: mask is {list(mask.shape)}, not [{len(v)}]")
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    if mask is not None:
        merged_v = merged_v.where(mask.bool()[:, None, None], v)
        merged_s = merged_s.where(mask.bool()[:, None], s)
    v.copy_(merged_v)
    s.copy_(merged_s)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges [tokens, states, heads, head_dim] and [tokens, states, heads] over their states."""
    if v.ndim != 4 or s.shape != v.shape[:3]:
        raise ValueError(
            "merge_states: v must be [tokens, states, heads, head_dim] and s [tokens, states, "
            f"heads], but they are {list(v.shape)} and {list(s.shape)}"
        )
    states = list(zip(v.unbind(1), _natural(s).unbind(1), strict=True))
    while len(states) > MAX_MERGED_STATES:
        states = [*states[MAX_MERGED_STATES:], _merge_natural(states[:MAX_MERGED_STATES])]
    return _merge(states)


def _natural(lse: Tensor) -> Tensor:
    return lse.float() * math.log(2)


def _merge_natural(states: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    lse = torch.empty_like(states[0][1], memory_format=torch.contiguous_format) if states else None
    return merge(states, lse=lse), lse


def _merge(states: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    out, lse = _merge_natural(states)
    return out, lse.div_(math.log(2))
