"""Gemma 3: QK norms in place of soft caps, and five local layers, with their own rope, in six."""

from typing import Any

from octavo._checkpoint.modules import Weights
from octavo._core.spec import ModelSpec
from octavo._families._family import Config, family
from octavo._families._rope import global_and_local_ropes
from octavo._families.gemma2 import gemma, gemma2

_CHANGES = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


@family("Gemma3ForCausalLM", **{**gemma2.defaults, **_CHANGES})
def gemma3_text(config: Config, weights: Weights) -> ModelSpec:
    period = config.integer("sliding_window_pattern", 6)
    slides = config.slides(lambda index: (index + 1) % period != 0)
    window = config.integer("sliding_window", 0, least=0)

    def attention_of(index: int) -> dict[str, Any]:
        return {"qk_norm": True} | ({"window": window, "rope": 1} if slides[index] else {})

    ropes = global_and_local_ropes(config, 1e6, config.positive("rope_local_base_freq", 1e4))
    return gemma(config, weights, ropes, attention_of)
