"""Mixtral: Mistral with a few large experts, whose chosen scores are renormalised."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, experts, pre_norm_layer
from octavo._families._rope import rope


@family(
    "MixtralForCausalLM", max_position_embeddings=131072, rms_norm_eps=1e-5, num_experts_per_tok=2
)
def mixtral(config: Config, weights: Weights) -> ModelSpec:
    window = config.integer("sliding_window", 0, least=0)

    def layer(_: int, at: Module) -> LayerSpec:
        feed = experts(
            config,
            at / ("mlp" if (at / "mlp.gate").has_weight() else "block_sparse_moe"),
            channels=config.integer("intermediate_size"),
            renormalizes=True,
            own_names=("w1", "w3", "w2"),
        )
        return pre_norm_layer(at, attention(config, at, window=window), feed)

    return decoder(config, weights, layer, [rope(config, theta=1e6)])
