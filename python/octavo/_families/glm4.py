"""GLM-4-0414: GLM-4 with a norm after each block too."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp
from octavo._families._rope import rope
from octavo._families.glm import glm


@family("Glm4ForCausalLM", **glm.defaults)
def glm4(config: Config, weights: Weights) -> ModelSpec:
    def layer(_: int, at: Module) -> LayerSpec:
        return LayerSpec(
            before_mixer=at.norm("input_layernorm"),
            mixer=attention(config, at, qkv_bias=config.flag("attention_bias")),
            after_mixer=at.norm("post_self_attn_layernorm"),
            before_feed=at.norm("post_attention_layernorm"),
            feed=mlp(config, at / "mlp", projections=["gate_up_proj"]),
            after_feed=at.norm("post_mlp_layernorm"),
        )

    return decoder(config, weights, layer, [rope(config, share=0.5, is_interleaved=True)])
