"""FlashInfer's functions for one request, which plan at each call."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.attention import Attention, CacheSpec
from octavo.compat._arguments import refuse, with_equal_strides
from octavo.compat._settings import Limits, Settings, shared_attention
from octavo.compat.flashinfer._batch import Batch, Shape, data_types
from octavo.compat.flashinfer._planner import Outputs, Planner, Scale
from octavo.compat.flashinfer._step import Scoring
from octavo.compat.flashinfer._wrapper import require_backend, require_one_head_dim
from octavo.compat.flashinfer.page import Layout


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: Layout = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    """`q` is [tokens, heads, head_dim]. `scale_q`, `scale_k` and `scale_v` are for each head."""
    operation = "single_prefill_with_kv_cache"
    refuse(operation, kv_cache_sf=kv_cache_sf)
    require_backend(backend)
    _check_shapes(operation, q, k, v, q_rank=3)
    if scale_q is not None:  # the kernels have one scale for all query heads
        if scale_q.numel() not in (1, q.shape[1]):
            raise ValueError(f"{operation}: {scale_q.numel()} scale_q for {q.shape[1]} heads")
        q = (q.float() * scale_q.reshape(-1, 1)).to(data_types(q.dtype, None, o_dtype)[2])
    scoring = Scoring(
        causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    request = _Request(q, k, v, kv_layout, o_dtype, scoring, (custom_mask, packed_custom_mask))
    return request.run((None, _product(scale_k, k_scale), _product(scale_v, v_scale)), return_lse)


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: Layout = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`q` and the output are [heads, head_dim], and the LSE is [heads]."""
    _check_shapes("single_decode_with_kv_cache", q, k, v, q_rank=2)
    scoring = Scoring(
        True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    request = _Request(q[None], k, v, kv_layout, None, scoring)
    results = request.run((q_scale, k_scale, v_scale), return_lse)
    return (results[0][0], results[1][0]) if return_lse else results[0]


class _Request(Planner):
    """A ragged batch of one. It lasts for one call, so it borrows its `Attention`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_layout: Layout,
        out_dtype: torch.dtype | None,
        scoring: Scoring,
        masks: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        super().__init__(q.device, kv_layout)
        tokens, heads, head_dim = q.shape
        keys, kv_heads = k.shape[:2] if kv_layout == "NHD" else k.shape[1::-1]
        require_one_head_dim(head_dim, v.shape[2])
        batch = Batch.ragged(*torch.tensor([[0, tokens], [0, keys]], device="cpu"))
        shape = Shape(heads, kv_heads, head_dim, 0, *data_types(q.dtype, k.dtype, out_dtype))
        self._plan(batch, shape, scoring, masks=masks)
        self._q, self._halves = q, with_equal_strides(k, v)

    def run(self, scales: tuple[Scale, Scale, Scale], return_lse: bool) -> Any:
        return self._run(self._q, self._halves, scales, Outputs(return_lse=return_lse))

    def _make(self, spec: CacheSpec, settings: Settings, limits: Limits) -> Attention:
        return shared_attention(spec, settings, limits)


def _check_shapes(operation: str, q: Tensor, k: Tensor, v: Tensor, q_rank: int) -> None:
    if (q.ndim, k.ndim, v.ndim) != (q_rank, 3, 3):
        raise ValueError(
            f"{operation}: q must have {q_rank} axes, and k and v 3, but they are "
            f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )


def _product(first: Scale, second: Scale) -> Scale:
    if first is None or second is None:
        return second if first is None else first
    return first * second
