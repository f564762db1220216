"""GLM-4.5: dense layers first, then experts chosen by biased sigmoids, beside a shared one."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import LayerSpec, ModelSpec, Scoring
from octavo._families._family import Config, family
from octavo._families._parts import attention, decoder, experts, mlp, pre_norm_layer
from octavo._families._rope import rope


@family(
    "Glm4MoeForCausalLM", max_position_embeddings=131072, rms_norm_eps=1e-5, num_experts_per_tok=8
)
def glm4_moe(config: Config, weights: Weights) -> ModelSpec:
    if config.integer("n_group", 1) > 1:
        config.refuse("n_group", "Octavo chooses among all experts, not among groups of them")
    if config.text("scoring_func", "sigmoid") != "sigmoid":
        config.refuse("scoring_func", "this family scores with sigmoid")
    channels = config.integer("moe_intermediate_size")
    shared = channels * config.integer("n_shared_experts", 1, least=0, most=16)

    def layer(index: int, at: Module) -> LayerSpec:
        mixer = attention(
            config, at, qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm")
        )
        feed = experts(
            config,
            at / "mlp",
            count_keys=("n_routed_experts", "num_local_experts"),
            channels=channels,
            scoring=Scoring.sigmoid,
            choice_bias=at.vector("mlp.gate.e_score_correction_bias"),
            renormalizes=config.flag("norm_topk_prob", True),
            factor=config.positive("routed_scaling_factor", 1.0),
            shared=mlp(config, at / "mlp.shared_experts", channels=shared) if shared else None,
        )
        is_dense = index < config.integer("first_k_dense_replace", 1, least=0)
        return pre_norm_layer(at, mixer, mlp(config, at / "mlp") if is_dense else feed)

    return decoder(config, weights, layer, [rope(config, share=0.5)])
