"""FlashInfer's calls for decodes."""

from torch import Tensor

from octavo.compat.flashinfer._batch import DType
from octavo.compat.flashinfer._batch_decode import BatchDecodeWithPagedKVCacheWrapper
from octavo.compat.flashinfer._single import single_decode_with_kv_cache
from octavo.compat.flashinfer.page import Layout

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: Layout = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = (indptr_buffer, indices_buffer, last_page_len_buffer)
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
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
    q_data_type: DType | None = None,
    kv_data_type: DType | None = None,
    data_type: DType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """Plans again after `self.plan`, whose types and mask stay unless they are given here.

    `global_override_indptr_cpu` is read in place of `indptr`, and may be longer.
    """
    if self._step is None:
        raise RuntimeError("fast_decode_plan: there is no plan yet; call the wrapper's plan first")
    if global_override_indptr_cpu is not None:
        indptr = global_override_indptr_cpu[: len(last_page_len) + 1]
    before = self._step.shape
    q_data_type = q_data_type or data_type or before.q_dtype
    BatchDecodeWithPagedKVCacheWrapper.plan(  # engines put this function in place of `self.plan`
        self,
        *(indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size),
        pos_encoding_mode=pos_encoding_mode,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        q_data_type=q_data_type,
        kv_data_type=kv_data_type or data_type or before.kv_dtype,
        o_data_type=None if before.out_dtype == before.q_dtype else before.out_dtype,
        sm_scale=sm_scale,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req,
        is_causal=self._scoring.causal,
        has_sinks=self._step.has_sinks,
    )
