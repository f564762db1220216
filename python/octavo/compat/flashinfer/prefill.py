"""FlashInfer's wrappers for prompt chunks, which in Octavo take decodes as well."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.compat._arguments import refuse, to_host, with_equal_strides
from octavo.compat.flashinfer._batch import Batch, DType, Shape, data_types
from octavo.compat.flashinfer._wrapper import (
    Scale,
    Scoring,
    Wrapper,
    refuse_fixed_splits,
    require_one_head_dim,
)
from octavo.compat.flashinfer.page import Layout, PagedCache, split_cache

__all__ = ["BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"]


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: Layout = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        refuse(type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (qo_indptr_buf, paged_kv_indices_buf) if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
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
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        refuse(
            "plan",
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            seq_lens_q=seq_lens_q,
            block_tables=block_tables,
        )
        refuse_fixed_splits(fixed_split_size)
        require_one_head_dim(head_dim_qk, head_dim_vo)
        table = (paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        types = data_types(q_data_type, kv_data_type, o_data_type)
        self._plan(
            Batch.paged(qo_indptr, *table, page_size, seq_lens),
            Shape(num_qo_heads, num_kv_heads, head_dim_qk, page_size, *types),
            Scoring(
                causal,
                pos_encoding_mode,
                window_left,
                logits_soft_cap,
                sm_scale,
                rope_scale,
                rope_theta,
            ),
            disable_split_kv,
            (custom_mask, packed_custom_mask),
        )

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        refuse(
            "run",
            args=args,
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            uses_spcompress=uses_spcompress,
        )
        halves = split_cache(paged_kv_cache, self._layout)
        return self._run(
            q, halves, (q_scale, k_scale, v_scale), out, lse, return_lse, window_left, sinks
        )

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._rescore(
            Scoring(
                causal,
                pos_encoding_mode,
                window_left,
                logits_soft_cap,
                sm_scale,
                rope_scale,
                rope_theta,
            )
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)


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
    ) -> None:
        refuse(type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (qo_indptr_buf, kv_indptr_buf) if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers)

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
        )
        refuse_fixed_splits(fixed_split_size)
        require_one_head_dim(head_dim_qk, head_dim_vo)
        if o_data_type is None and q_data_type in ("float8_e4m3fn", torch.float8_e4m3fn):
            o_data_type = torch.bfloat16
        offsets = to_host(kv_indptr, "plan: kv_indptr")
        types = data_types(q_data_type, kv_data_type, o_data_type)
        self._plan(
            Batch(to_host(qo_indptr, "plan: qo_indptr"), offsets.diff(), offsets),
            Shape(num_qo_heads, num_kv_heads, head_dim_qk, 0, *types),
            Scoring(
                causal,
                pos_encoding_mode,
                window_left,
                logits_soft_cap,
                sm_scale,
                rope_scale,
                rope_theta,
            ),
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
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        refuse("run", args=args, o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        halves = with_equal_strides(k, v)
        return self._run(q, halves, (q_scale, k_scale, v_scale), out, lse, return_lse)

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
        self._rescore(
            Scoring(
                causal,
                pos_encoding_mode,
                window_left,
                logits_soft_cap,
                sm_scale,
                rope_scale,
                rope_theta,
            )
        )
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)
