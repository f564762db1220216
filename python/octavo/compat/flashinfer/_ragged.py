"""FlashInfer's wrapper for prompt chunks whose keys and values have no pages."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.compat._arguments import refuse, with_equal_strides
from octavo.compat.flashinfer._batch import Batch, DType, Shape, data_types
from octavo.compat.flashinfer._planner import LseBase, LseLayout, Outputs, Scale
from octavo.compat.flashinfer._step import Scoring
from octavo.compat.flashinfer._wrapper import Wrapper, require_one_head_dim
from octavo.compat.flashinfer.page import Layout, PagedCache


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: Layout = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(
            type(self).__name__,
            jit_args=jit_args,
            jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask,
        )
        buffers = (qo_indptr_buf, kv_indptr_buf) if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers, batch_invariant)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        refuse(
            "plan",
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens=seq_lens,
            seq_lens_q=seq_lens_q,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
            use_token_head_sf=use_token_head_sf,
            has_sinks=has_sinks,  # this run takes none
        )
        self._fix_splits(fixed_split_size)
        require_one_head_dim(head_dim_qk, head_dim_vo)
        if o_data_type is None and q_data_type in ("float8_e4m3fn", torch.float8_e4m3fn):
            o_data_type = torch.bfloat16
        query_offsets = _prefer_copy(qo_indptr, qo_indptr_cpu, "qo_indptr")
        kv_offsets = _prefer_copy(kv_indptr, kv_indptr_cpu, "kv_indptr")
        types = data_types(q_data_type, kv_data_type, o_data_type)
        scoring = Scoring(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._plan(
            Batch.ragged(query_offsets, kv_offsets),
            Shape(num_qo_heads, num_kv_heads, head_dim_qk, 0, *types),
            scoring,
            disable_split_kv,
            (custom_mask, packed_custom_mask),
        )

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: LseBase = "log2",
        lse_layout: LseLayout = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        refuse("run", args=args, o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        halves = with_equal_strides(k, v)
        outputs = Outputs(out, lse, return_lse, lse_base, lse_layout)
        return self._run(q, halves, (q_scale, k_scale, v_scale), outputs)

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        scoring = Scoring(
            causal,
            pos_encoding_mode,
            window_left,
            logits_soft_cap,
            sm_scale,
            rope_scale,
            rope_theta,
        )
        self._rescore(scoring)
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)


def _prefer_copy(indptr: Tensor, copy: Tensor | None, name: str) -> Tensor:
    """The caller's copy in host memory saves waiting for the GPU."""
    if copy is None:
        return indptr
    if copy.shape != indptr.shape:
        raise ValueError(f"plan: {name}_cpu is {list(copy.shape)}, but {name} {list(indptr.shape)}")
    return copy
