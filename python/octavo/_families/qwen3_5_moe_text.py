"""Qwen3.5-MoE: Qwen3.5 with many small experts, beside a shared one that has a gate."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import ExpertsSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import experts, mlp
from octavo._families.qwen3_5_text import hybrid, qwen3_5_text

_CHANGES = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


@family("Qwen3_5MoeForCausalLM", **{**qwen3_5_text.defaults, **_CHANGES})
def qwen3_5_moe_text(config: Config, weights: Weights) -> ModelSpec:
    return hybrid(config, weights, lambda _, at: experts_and_shared(config, at))


def experts_and_shared(config: Config, at: Module) -> ExpertsSpec:
    shared = config.integer("shared_expert_intermediate_size")
    return experts(
        config,
        at,
        count_keys=("num_experts",),
        channels=config.integer("moe_intermediate_size"),
        renormalizes=config.flag("norm_topk_prob", True),
        shared=mlp(config, at / "shared_expert", channels=shared),
        shared_gate=at.vector("shared_expert_gate.weight"),
    )
