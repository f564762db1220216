"""Granite MoE: Granite with experts, weighted by a softmax over the chosen ones' logits."""

from octavo._checkpoint.modules import Module, Weights
from octavo._core.spec import ExpertsSpec, ModelSpec
from octavo._families._family import Config, family
from octavo._families._parts import experts
from octavo._families.granite import with_multipliers


@family("GraniteMoeForCausalLM", max_position_embeddings=2048, num_experts_per_tok=2)
def granitemoe(config: Config, weights: Weights) -> ModelSpec:
    def feed(layer: Module) -> ExpertsSpec:
        at = layer / "block_sparse_moe"
        return experts(
            config,
            at,
            channels=config.integer("intermediate_size"),
            renormalizes=True,
            router=at.either("router.layer", "router"),
            stacked=(
                at.either("input_linear.weight", "experts.gate_up_proj"),
                at.either("output_linear.weight", "experts.down_proj"),
            ),
        )

    return with_multipliers(config, weights, feed)
