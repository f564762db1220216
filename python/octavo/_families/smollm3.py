"""SmolLM3: Llama in which every fourth layer has no position embedding."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec, RopeSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, mlp, pre_norm_layer
from octavo._families._rope import rope


@family("SmolLM3ForCausalLM", max_position_embeddings=32768, tie_word_embeddings=True)
def smollm3(config: Config, weights: Weights) -> ModelSpec:
    interval = config.integer("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer with RoPE.
    turns = config.by_layer("no_rope_layers", [(index + 1) % interval for index in config.layers])
    windows = config.windows(lambda index: not turns[index])
    biased, slides = config.flag("attention_bias"), config.flag("use_sliding_window")

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(
            config,
            at,
            qkv_bias=biased,
            out_bias=biased,
            rope=0 if turns[index] else 1,
            window=windows[index] if slides else 0,
        )
        return pre_norm_layer(at, mixer, mlp(config, at / "mlp", bias=config.flag("mlp_bias")))

    turning = rope(config, theta=2e6)
    still = RopeSpec(head_dim=turning.head_dim, max_positions=turning.max_positions)
    return decoder(config, weights, layer, [turning, still])
