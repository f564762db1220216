"""Ministral 3: Mistral with YaRN, and queries that grow with the logarithm of their position."""

import math

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope, rope_fields

_BETA = "llama_4_scaling_beta"
_MAX_PERIODS = 2**16


@family("Ministral3ForCausalLM", max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5)
def ministral3(config: Config, weights: Weights) -> ModelSpec:
    window = config.integer("sliding_window", 0, least=0)

    def layer(_: int, at: Module) -> LayerSpec:
        return pre_norm_layer(at, attention(config, at, window=window), mlp(config, at / "mlp"))

    # The scale rises each time that the position passes a multiple of the trained length.
    own, positions = rope_fields(config), rope(config, own_keys=(_BETA,)).max_positions
    period = own.integer("original_max_position_embeddings", least=1 + positions // _MAX_PERIODS)
    beta = 0 if own.get(_BETA) == 0 else own.positive(_BETA)
    scales = [1 + beta * math.log1p(past) for past in range(math.ceil(positions / period))]
    scaled = rope(config, own_keys=(_BETA,), query_scales=scales, query_scale_period=period)
    return decoder(config, weights, layer, [scaled])
