"""Seed-OSS: Llama with a switch for each kind of bias."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("SeedOssForCausalLM", max_position_embeddings=524288, head_dim=128, attention_bias=True)
def seed_oss(config: Config, weights: Weights) -> ModelSpec:
    qkv_bias, out_bias = config.flag("attention_bias"), config.flag("attention_out_bias")

    def layer(_: int, at: Module) -> LayerSpec:
        return pre_norm_layer(
            at,
            attention(config, at, qkv_bias=qkv_bias, out_bias=out_bias),
            mlp(config, at / "mlp", bias=config.flag("mlp_bias")),
        )

    return decoder(config, weights, layer, [rope(config)])
