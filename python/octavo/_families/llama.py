"""Llama: a norm before each block, RoPE, grouped queries and SwiGLU."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("LlamaForCausalLM", max_position_embeddings=2048)
def llama(config: Config, weights: Weights) -> ModelSpec:
    biased = config.flag("attention_bias")

    def layer(_: int, at: Module) -> LayerSpec:
        return pre_norm_layer(
            at,
            attention(config, at, qkv_bias=biased, out_bias=biased),
            mlp(config, at / "mlp", bias=config.flag("mlp_bias")),
        )

    return decoder(config, weights, layer, [rope(config)])
