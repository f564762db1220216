"""FlashInfer's wrapper for batches of decodes."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.compat._arguments import refuse
from octavo.compat.flashinfer._batch import Batch, DType, Shape, data_types
from octavo.compat.flashinfer._planner import Outputs, Scale
from octavo.compat.flashinfer._step import Scoring
from octavo.compat.flashinfer._wrapper import Wrapper
from octavo.compat.flashinfer.page import Layout, PagedCache, split_cache


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: Layout = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(type(self).__name__, jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (paged_kv_indptr_buffer, paged_kv_indices_buffer) if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers, batch_invariant)
        self.use_tensor_cores = use_tensor_cores

    @property
    def resolved_backend(self) -> str:
        return "octavo"

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        refuse(
            "plan",
            block_tables=block_tables,
            window_right=window_right,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        self._fix_splits(fixed_split_size)
        if q_len_per_req < 1:
            raise ValueError(f"plan: q_len_per_req is {q_len_per_req}")
        qo_indptr = torch.arange(len(last_page_len) + 1, device="cpu") * q_len_per_req
        causal = q_len_per_req == 1 or is_causal is None or is_causal
        types = data_types(q_data_type or data_type, kv_data_type or data_type, o_data_type)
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
            Batch.paged(qo_indptr, indptr, indices, last_page_len, page_size, seq_lens),
            Shape(num_qo_heads, num_kv_heads, head_dim, page_size, *types),
            scoring,
            disable_split_kv,
            has_sinks=has_sinks,
        )
        self._q_len_per_req = q_len_per_req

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        refuse(
            "run",
            args=args,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
        )
        self._current()
        if q_len_per_req not in (None, self._q_len_per_req):
            raise ValueError(
                f"run: q_len_per_req is {q_len_per_req}, but plan's {self._q_len_per_req}"
            )
        halves = split_cache(paged_kv_cache, self._layout)
        outputs = Outputs(out, lse, return_lse)
        return self._run(q, halves, (q_scale, k_scale, v_scale), outputs, window_left, sinks)

    def _forward(
        self,
        return_lse: bool,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        scoring = Scoring(
            True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        self._rescore(scoring)
        return self.run(
            q,
            paged_kv_cache,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            return_lse=return_lse,
        )

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)
