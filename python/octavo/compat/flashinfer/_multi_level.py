"""FlashInfer's cascade: a pass over each level of a tree of shared prefixes, then one merge."""

from collections.abc import Sequence

from torch import Tensor

from octavo._core.attention import MAX_MERGED_STATES
from octavo.attention import merge
from octavo.compat._arguments import refuse
from octavo.compat.flashinfer._batch import DType
from octavo.compat.flashinfer.page import Layout, PagedCache
from octavo.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper


class MultiLevelCascadeAttentionWrapper:
    """Each level groups the same query tokens its own way. The last holds their own keys."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: Layout = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        if not 1 <= num_levels <= MAX_MERGED_STATES:
            raise ValueError(f"num_levels is {num_levels}, outside 1 to {MAX_MERGED_STATES}")
        buffers: list[tuple[Tensor, ...]] = [()] * num_levels
        if use_cuda_graph:
            buffers = _by_level(
                num_levels,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(
                float_workspace_buffer, kv_layout, use_cuda_graph, *level
            )
            for level in buffers
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        """There is nothing to reset."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """There is nothing to compile."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """Only the last level is causal."""
        refuse(  # a level does not know the tokens' positions
            "plan of a cascade",
            pos_encoding_mode=pos_encoding_mode != "NONE",
            window_left=window_left >= 0,
        )
        batches = _by_level(
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        for level, (qo_indptr, indptr, indices, last) in zip(self._levels, batches, strict=True):
            level.plan(
                *(qo_indptr, indptr, indices, last),
                *(num_qo_heads, num_kv_heads, head_dim, page_size),
                causal=causal and level is self._levels[-1],
                sm_scale=sm_scale,
                logits_soft_cap=logits_soft_cap,
                rope_scale=rope_scale,
                rope_theta=rope_theta,
                q_data_type=q_data_type,
                kv_data_type=kv_data_type,
            )

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        states = [level.run_return_lse(q, paged_kv_cache, lse_base="ln") for level in self._levels]
        return merge(states, states[0][0])

    begin_forward = plan
    forward = run


def _by_level(levels: int, **lists: Sequence[Tensor] | None) -> list[tuple[Tensor, ...]]:
    given = {name: tensors or () for name, tensors in lists.items()}
    for name, tensors in given.items():
        if len(tensors) != levels:
            raise ValueError(f"{name} has {len(tensors)} tensors, but there are {levels} levels")
    return list(zip(*given.values(), strict=True))
