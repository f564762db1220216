"""Qwen2: biases on Q, K and V, and an optional window in the upper layers."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("Qwen2ForCausalLM", max_position_embeddings=32768, sliding_window=4096)
def qwen2(config: Config, weights: Weights) -> ModelSpec:
    windows = upper_windows(config)

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(config, at, qkv_bias=True, window=windows[index])
        return pre_norm_layer(at, mixer, mlp(config, at / "mlp"))

    return decoder(config, weights, layer, [rope(config)])


def upper_windows(config: Config) -> list[int]:
    if not config.flag("use_sliding_window"):
        return [0] * len(config.layers)
    return config.windows(lambda index: index >= config.integer("max_window_layers", 28, least=0))
