"""Qwen3-MoE: Qwen3's attention, and many small experts chosen by softmax."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, experts, mlp, pre_norm_layer
from octavo._families._rope import rope


@family(
    "Qwen3MoeForCausalLM", max_position_embeddings=32768, sliding_window=4096, num_experts_per_tok=8
)
def qwen3_moe(config: Config, weights: Weights) -> ModelSpec:
    biased = config.flag("attention_bias")
    window = config.integer("sliding_window", 0, least=0) * config.flag("use_sliding_window")
    dense_layers, step = (
        config.integers("mlp_only_layers"),
        config.integer("decoder_sparse_step", 1),
    )

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(config, at, qk_norm=True, qkv_bias=biased, out_bias=biased, window=window)
        if index in dense_layers or (index + 1) % step:
            return pre_norm_layer(at, mixer, mlp(config, at / "mlp"))
        feed = experts(
            config,
            at / "mlp",
            count_keys=("num_experts", "num_local_experts"),
            channels=config.integer("moe_intermediate_size"),
            renormalizes=config.flag("norm_topk_prob"),
        )
        return pre_norm_layer(at, mixer, feed)

    return decoder(config, weights, layer, [rope(config)])
