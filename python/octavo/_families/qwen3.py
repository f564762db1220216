"""Qwen3: a norm of each query and key head."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope
from octavo._families.qwen2 import upper_windows


@family("Qwen3ForCausalLM", max_position_embeddings=32768, head_dim=128, sliding_window=4096)
def qwen3(config: Config, weights: Weights) -> ModelSpec:
    windows, biased = upper_windows(config), config.flag("attention_bias")

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(
            config, at, qk_norm=True, qkv_bias=biased, out_bias=biased, window=windows[index]
        )
        return pre_norm_layer(at, mixer, mlp(config, at / "mlp"))

    return decoder(config, weights, layer, [rope(config)])
