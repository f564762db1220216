"""GLM-4: biases on Q, K and V, and RoPE on neighbouring channels of half of each head."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family(
    "GlmForCausalLM",
    max_position_embeddings=131072,
    head_dim=128,
    rms_norm_eps=1.5625e-7,
    attention_bias=True,
)
def glm(config: Config, weights: Weights) -> ModelSpec:
    def layer(_: int, at: Module) -> LayerSpec:
        return pre_norm_layer(
            at,
            attention(config, at, qkv_bias=config.flag("attention_bias")),
            mlp(config, at / "mlp", projections=["gate_up_proj"]),
        )

    return decoder(config, weights, layer, [rope(config, share=0.5, is_interleaved=True)])
