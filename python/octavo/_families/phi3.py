"""Phi-3 and Phi-4: Llama with fused projections, and perhaps LongRoPE on part of each head."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family(
    "Phi3ForCausalLM",
    max_position_embeddings=4096,
    original_max_position_embeddings=4096,
    rms_norm_eps=1e-5,
)
def phi3(config: Config, weights: Weights) -> ModelSpec:
    window = config.integer("sliding_window", 0, least=0)

    def layer(_: int, at: Module) -> LayerSpec:
        return pre_norm_layer(
            at,
            attention(config, at, projections=["qkv_proj"], window=window),
            mlp(config, at / "mlp", projections=["gate_up_proj"]),
        )

    return decoder(config, weights, layer, [rope(config, share=1)])
