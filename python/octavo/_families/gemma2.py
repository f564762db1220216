"""Gemma 2: norms around each block, GeGLU, soft caps, and a window in every other layer."""

from collections.abc import Callable
from typing import Any

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec, RopeSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp
from octavo._families._rope import rope


@family(
    "Gemma2ForCausalLM",
    vocab_size=256000,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    query_pre_attn_scalar=256,
    hidden_activation="gelu_pytorch_tanh",
    max_position_embeddings=8192,
    sliding_window=4096,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
    tie_word_embeddings=True,
)
def gemma2(config: Config, weights: Weights) -> ModelSpec:
    windows = config.windows(lambda index: index % 2 == 0)
    return gemma(config, weights, [rope(config)], lambda index: {"window": windows[index]})


def gemma(
    config: Config,
    weights: Weights,
    ropes: list[RopeSpec],
    attention_of: Callable[[int], dict[str, Any]],
) -> ModelSpec:
    """Every norm's gains are stored less 1."""

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(
            config,
            at,
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
            norm_offset=1,
            softmax_scale=config.positive("query_pre_attn_scalar") ** -0.5,
            soft_cap=config.cap("attn_logit_softcapping"),
            **attention_of(index),
        )
        return LayerSpec(
            before_mixer=at.norm("input_layernorm", offset=1),
            mixer=mixer,
            after_mixer=at.norm("post_attention_layernorm", offset=1),
            before_feed=at.norm("pre_feedforward_layernorm", offset=1),
            feed=mlp(config, at / "mlp", activation_key="hidden_activation"),
            after_feed=at.norm("post_feedforward_layernorm", offset=1),
        )

    return decoder(
        config,
        weights,
        layer,
        ropes,
        embedding_factor=config.integer("hidden_size") ** 0.5,
        logit_cap=config.cap("final_logit_softcapping"),
        norm_offset=1,
    )
