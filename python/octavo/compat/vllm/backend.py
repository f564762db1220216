"""vLLM 0.35's attention interface: the builder plans once a step, and each layer runs the plan."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from octavo.attention import Attention, CacheSpec, KvCache, append
from octavo.compat._arguments import format_of, refuse
from octavo.compat._settings import Limits, Settings

__all__ = ["OctavoBackend"]

_NAME = "the OCTAVO attention back end"
_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class OctavoMetadata:
    attentions: dict[Settings, Attention]
    num_actual_tokens: int


class OctavoImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError(f"{_NAME} only serves decoders, not {attn_type} layers")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.fp8_dtype = _FP8_TYPES.get(kv_cache_dtype)  # vLLM allocates these as bytes
        self.settings = Settings(
            num_heads=num_heads,
            window=sliding_window or 0,
            soft_cap=logits_soft_cap or 0.0,
            alibi_slopes=None if alibi_slopes is None else tuple(map(float, alibi_slopes)),
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)  # `key` and `value` may have more rows, as padding
        append(self._cache(layer, kv_cache), key[:tokens], value[:tokens], slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: OctavoMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse(_NAME, output_scale=output_scale, output_block_scale=output_block_scale)
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        return attn_metadata.attentions[self.settings].run(
            query,
            self._cache(layer, kv_cache),
            output,
            softmax_scale=self.scale,
            allow_padding=True,
            sinks=None if self.sinks is None else self.sinks.float(),
        )

    def _cache(self, layer: Any, kv_cache: Tensor) -> KvCache:
        """`kv_cache` is [pages, kv_heads, slots, 2 x head_size], with each key before its value."""
        if self.fp8_dtype is None:
            return KvCache(*kv_cache.chunk(2, -1), layout="HND")
        k, v = kv_cache.view(self.fp8_dtype).chunk(2, -1)
        return KvCache(k, v, layout="HND", k_scale=layer._k_scale, v_scale=layer._v_scale)


class OctavoMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        impls = [layers[name].impl for name in layer_names]
        self._page_size: int = kv_cache_spec.block_size
        spec = CacheSpec(
            device=torch.empty(0, device=device).device,
            dtype=format_of(impls[0].fp8_dtype or kv_cache_spec.dtype, _NAME),
            page_size=self._page_size,
            num_kv_heads=kv_cache_spec.num_kv_heads,
            head_dim=kv_cache_spec.head_size,
        )
        scheduler = vllm_config.scheduler_config
        padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        # A draft model adds a token to each request, and may run a little past the model's length.
        tokens = max(scheduler.max_num_batched_tokens + scheduler.max_num_seqs, padded)
        pages = self._pages(vllm_config.model_config.max_model_len) + 1
        limits = Limits(
            max_requests=tokens,  # chunked local attention cuts a request into one for each chunk
            max_query_tokens=tokens,
            max_page_ids=scheduler.max_num_seqs * pages,
        )
        settings = {impl.settings for impl in impls}
        self._attentions = {each: each.make(spec, limits) for each in settings}

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> OctavoMetadata:
        """vLLM keeps its page table on the device alone, so this waits for the previous step."""
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError(f"{_NAME} is always causal")
        with gpu_sync_allowed():
            query_offsets = batch.query_start_loc[: batch.num_reqs + 1].cpu().numpy()
            lengths = batch.seq_lens[: batch.num_reqs].cpu().numpy()
            pages = self._pages(lengths)
            table = batch.block_table_tensor[: batch.num_reqs, : pages.max(initial=0)].cpu().numpy()
        used = np.arange(table.shape[1]) < pages[:, None]
        lists = (np.cumsum([0, *pages.tolist()]), table[used])
        for attention in self._attentions.values():
            attention.plan(query_offsets, lengths, *lists)
        return OctavoMetadata(self._attentions, batch.num_actual_tokens)

    def _pages(self, tokens: Any) -> Any:
        return -(-tokens // self._page_size)


class OctavoBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_TYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "OCTAVO"

    @staticmethod
    def get_impl_cls() -> type[OctavoImpl]:
        return OctavoImpl

    @staticmethod
    def get_builder_cls() -> type[OctavoMetadataBuilder]:
        return OctavoMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, 513, 16))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
