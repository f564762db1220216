"""FlashInfer's single call for mixed batches."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from octavo.compat._arguments import refuse, to_host
from octavo.compat.flashinfer._batch import Batch, Shape, data_types
from octavo.compat.flashinfer._planner import Outputs, Planner, Scale
from octavo.compat.flashinfer._step import Scoring
from octavo.compat.flashinfer._wrapper import require_one_head_dim
from octavo.compat.flashinfer.page import Layout, PagedCache, split_cache

__all__ = ["BatchAttention"]


class BatchAttention(Planner):
    def __init__(self, kv_layout: Layout = "NHD", device: str | torch.device = "cuda") -> None:
        super().__init__(device, kv_layout)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        refuse("plan", use_profiler=use_profiler)
        require_one_head_dim(head_dim_qk, head_dim_vo)
        batch = Batch(
            to_host(qo_indptr, "plan: qo_indptr"),
            to_host(kv_len_arr, "plan: kv_len_arr"),
            to_host(kv_indptr, "plan: kv_indptr"),
            to_host(kv_indices, "plan: kv_indices"),
        )
        types = data_types(q_data_type, kv_data_type, None)
        shape = Shape(num_qo_heads, num_kv_heads, head_dim_qk, page_size, *types)
        self._plan(
            batch, shape, Scoring(causal, logits_soft_cap=logits_soft_cap, sm_scale=sm_scale)
        )
        self._planned_cap = logits_soft_cap or 0.0

    def run(
        self,
        q: Tensor,
        kv_cache: PagedCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Returns the output and the base-2 LSE. A soft cap is given to `plan`, and here again."""
        refuse("run", profiler_buffer=profiler_buffer, kv_cache_sf=kv_cache_sf)
        self._current()
        if (logits_soft_cap > 0) != (self._planned_cap > 0):
            raise ValueError(
                f"run: logits_soft_cap is {logits_soft_cap}, but plan's {self._planned_cap}"
            )
        self._rescore(dataclasses.replace(self._scoring, logits_soft_cap=logits_soft_cap or None))
        halves = split_cache(kv_cache, self._layout)
        return self._run(q, halves, (None, k_scale, v_scale), Outputs(out, lse, return_lse=True))
