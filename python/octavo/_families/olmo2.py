"""OLMo 2: a norm after each block and none before, and one norm of all Q and of all K."""

from typing import Any

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp
from octavo._families._rope import rope


@family("Olmo2ForCausalLM", max_position_embeddings=2048, rms_norm_eps=1e-5)
def olmo2(config: Config, weights: Weights) -> ModelSpec:
    return decoder(config, weights, lambda _, at: olmo_layer(config, at), [rope(config)])


def olmo_layer(config: Config, at: Module, **fields: Any) -> LayerSpec:
    """`fields` are more of `AttentionSpec`'s."""
    biased = config.flag("attention_bias")
    mixer = attention(
        config, at, qkv_bias=biased, out_bias=biased, qk_norm=True, norms_span_heads=True, **fields
    )
    return LayerSpec(
        mixer=mixer,
        after_mixer=at.norm("post_attention_layernorm"),
        feed=mlp(config, at / "mlp"),
        after_feed=at.norm("post_feedforward_layernorm"),
    )
