"""vLLM's attention interface, as of 0.35 and 0.36. Nothing here waits for the GPU."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from octavo.attention import CacheSpec
from octavo.compat._arguments import format_of
from octavo.compat._settings import Limits, Settings
from octavo.compat.vllm._layer import FP8_TYPES, NAME, OctavoImpl
from octavo.compat.vllm._options import option
from octavo.compat.vllm._plans import OctavoMetadata, SharedPlan

__all__ = ["OctavoBackend"]


class OctavoMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._impls: list[OctavoImpl] = [layers[name].impl for name in layer_names]
        self._spec = CacheSpec(
            device=torch.empty(0, device=device).device,
            dtype=format_of(self._impls[0].fp8_dtype or kv_cache_spec.dtype, NAME),
            page_size=kv_cache_spec.block_size,
            num_kv_heads=kv_cache_spec.num_kv_heads,
            head_dim=kv_cache_spec.head_size,
        )
        self._limits = _limits_of(vllm_config)
        self._math = option(vllm_config, "octavo_math")
        self._shared: dict[Settings, SharedPlan] = {}
        self._plans = {True: self._make_plans(causal=True)}

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> OctavoMetadata:
        """Raises if the device has found an earlier batch malformed."""
        for plan in self._shared.values():
            plan.attention.check()
        batch = common_attn_metadata
        return OctavoMetadata(
            query_start_loc=batch.query_start_loc[: batch.num_reqs + 1],
            seq_lens=batch.seq_lens[: batch.num_reqs],
            block_table=batch.block_table_tensor,
            num_actual_tokens=batch.num_actual_tokens,
            plans=self._plans[True] if batch.causal is True else self._non_causal_plans(batch),
        )

    def update_draft_decode_metadata(self, metadata: OctavoMetadata) -> None:
        for plan in self._shared.values():
            plan.outdate()

    def _non_causal_plans(self, batch: CommonAttentionMetadata) -> dict[object, SharedPlan]:
        """For drafters whose tokens see each other, such as DFlash."""
        if batch.causal is not False:
            raise NotImplementedError(f"{NAME} cannot mix causal and non-causal requests")
        if any(0 < impl.settings.window < batch.max_query_len for impl in self._impls):
            raise NotImplementedError(f"{NAME} has no window to the right of a token")
        if False not in self._plans:
            self._plans[False] = self._make_plans(causal=False)
        return self._plans[False]

    def _make_plans(self, causal: bool) -> dict[object, SharedPlan]:
        plans: dict[object, SharedPlan] = {}
        for impl in self._impls:
            settings = replace(
                impl.settings,
                causal=causal,
                math=self._math,
                batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            )
            if settings not in self._shared:
                self._shared[settings] = SharedPlan(settings.make(self._spec, self._limits))
            plans[impl] = self._shared[settings]
        return plans


def _limits_of(vllm_config: Any) -> Limits:
    scheduler = vllm_config.scheduler_config
    drafts = getattr(vllm_config.speculative_config, "num_speculative_tokens", None) or 0
    padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
    tokens = max(scheduler.max_num_batched_tokens + scheduler.max_num_seqs * (drafts + 1), padded)
    return Limits(
        max_requests=tokens,  # chunked local attention cuts a request into one for each chunk
        max_query_tokens=tokens,
        max_page_ids=1,  # vLLM's table is read in place
    )


class OctavoBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_TYPES]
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
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
