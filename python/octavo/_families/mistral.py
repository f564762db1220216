"""Mistral: Llama with a sliding window."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("MistralForCausalLM", max_position_embeddings=131072, sliding_window=4096)
def mistral(config: Config, weights: Weights) -> ModelSpec:
    windows = config.windows()

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(config, at, window=windows[index])
        return pre_norm_layer(at, mixer, mlp(config, at / "mlp"))

    return decoder(config, weights, layer, [rope(config)])
