"""What each attention layer of vLLM calls. Little happens here, since it runs once a layer."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from octavo.attention import KvCache, append
from octavo.compat._arguments import refuse
from octavo.compat._settings import Settings
from octavo.compat.vllm._pages import keys_and_values, owns_pages
from octavo.compat.vllm._plans import OctavoMetadata

NAME = "the OCTAVO attention back end"
FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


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
            raise NotImplementedError(f"{NAME} only serves decoders, not {attn_type} layers")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self._vllm_config = get_current_vllm_config_or_none()
        self._float_sinks: Tensor | None = None
        self._borrowed: tuple[weakref.ref[Tensor], KvCache] | None = None
        self.fp8_dtype = FP8_TYPES.get(kv_cache_dtype)  # vLLM allocates these as bytes
        self.settings = Settings(
            num_heads=num_heads,
            window=sliding_window or 0,
            soft_cap=logits_soft_cap or 0.0,
            alibi_slopes=None if alibi_slopes is None else tuple(map(float, alibi_slopes)),
        )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.sinks is None:
            return
        if self._float_sinks is None:
            self._float_sinks = torch.empty_like(self.sinks, dtype=torch.float32)
        self._float_sinks.copy_(self.sinks.detach())  # in place, for graphs that outlive a reload

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = slot_mapping.shape[0]
        if key.shape[0] != tokens:  # the rest is padding
            key, value = key[:tokens], value[:tokens]
        append(self._cache(layer, kv_cache), key, value, slot_mapping)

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
        if output_scale is not None or output_block_scale is not None:
            refuse(NAME, output_scale=output_scale, output_block_scale=output_block_scale)
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        if self.sinks is not None and self._float_sinks is None:
            self.process_weights_after_loading(query.dtype)
        attention = attn_metadata.plans[self].for_layer(self, attn_metadata, kv_cache)
        cache = self._cache(layer, kv_cache)
        return attention.run(
            query, cache, output, softmax_scale=self.scale, sinks=self._float_sinks
        )

    def _cache(self, layer: Any, kv_cache: Tensor) -> KvCache:
        if self._borrowed is not None and self._borrowed[0]() is kv_cache:
            return self._borrowed[1]
        # Detached, since the views must not keep vLLM's tensor alive.
        stored = kv_cache.detach().view(self.fp8_dtype or kv_cache.dtype)
        k, v = keys_and_values(stored, may_reorder=owns_pages(self, self._vllm_config))
        if self.fp8_dtype is None:
            cache = KvCache(k, v, layout="HND")
        else:
            cache = KvCache(k, v, layout="HND", k_scale=layer._k_scale, v_scale=layer._v_scale)
        self._borrowed = (weakref.ref(kv_cache, self._give_back), cache)
        return cache

    def _give_back(self, _: object) -> None:
        self._borrowed = None
