"""Qwen3-Next: Qwen3.5-MoE with the delta rule's projections fused, and optional dense layers."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import ExpertsSpec, MlpSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import mlp
from octavo._families.qwen3_5_moe_text import experts_and_shared, qwen3_5_moe_text
from octavo._families.qwen3_5_text import hybrid

_CHANGES = {"num_experts": 512, "num_experts_per_tok": 10}


@family("Qwen3NextForCausalLM", **{**qwen3_5_moe_text.defaults, **_CHANGES})
def qwen3_next(config: Config, weights: Weights) -> ModelSpec:
    dense_layers = config.integers("mlp_only_layers")
    step = config.integer("decoder_sparse_step", 1)

    def feed(index: int, at: Module) -> MlpSpec | ExpertsSpec:
        is_dense = index in dense_layers or (index + 1) % step
        return mlp(config, at) if is_dense else experts_and_shared(config, at)

    return hybrid(config, weights, feed, is_fused=True)
