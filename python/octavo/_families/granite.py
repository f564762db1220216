"""Granite: Llama with factors on the embeddings, the scores, each update and the logits."""

from collections.abc import Callable

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("GraniteForCausalLM", max_position_embeddings=2048)
def granite(config: Config, weights: Weights) -> ModelSpec:
    biased = config.flag("mlp_bias")
    return with_multipliers(config, weights, lambda at: mlp(config, at / "mlp", bias=biased))


def with_multipliers(
    config: Config, weights: Weights, feed: Callable[[Module], MlpSpec | ExpertsSpec]
) -> ModelSpec:
    biased, scale = config.flag("attention_bias"), config.positive("attention_multiplier", 1.0)

    def layer(_: int, at: Module) -> LayerSpec:
        mixer = attention(config, at, qkv_bias=biased, out_bias=biased, softmax_scale=scale)
        return pre_norm_layer(at, mixer, feed(at))

    return decoder(
        config,
        weights,
        layer,
        [rope(config)],
        embedding_factor=config.positive("embedding_multiplier", 1.0),
        residual_factor=config.positive("residual_multiplier", 1.0),
        logit_factor=1 / config.positive("logits_scaling", 1.0),
    )
