"""Keys of config.json that would change a model's results, but that its family did not read."""

from collections.abc import Collection, Mapping
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization import WAY_OUT

_NOT_IN_FAMILY = (
    "Octavo's model of this family lacks it; set it to None in hf_overrides to ignore it"
)
_WAYS_OUT = {
    "quantization": WAY_OUT,
    "is_causal": "Octavo runs causal decoders",
    "use_bidirectional_attention": "Octavo runs causal decoders",
}

# These change nothing while they are false, 0 or empty.
_SWITCHES = """
    quantization attention_bias attention_out_bias mlp_bias lm_head_bias qkv_bias use_bias
    use_qk_norm qk_norm qk_layernorm clip_qkv attn_logit_softcapping final_logit_softcapping
    rope_interleaved use_mrope no_rope_layers alibi llama_4_scaling attention_chunk_size
    dual_chunk_attention_config use_bidirectional_attention kv_lora_rank num_kv_shared_layers
    attention_multiplier query_pre_attn_scalar scale_depth parallel_attn use_parallel_residual
    num_experts num_local_experts n_routed_experts n_shared_experts shared_intermediate_size
    shared_expert_intermediate_size scoring_func swiglu_limit
""".split()  # noqa: SIM905
# And these while they are 1 or true.
_FACTORS = """
    embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb
    routed_scaling_factor n_group rotary_pct is_causal
""".split()  # noqa: SIM905


class Watched(dict[str, Any]):
    """Values that remember which of them were looked up."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.looked_up: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)


def refuse_unread(config: Fields, read: Collection[str]) -> None:
    changed = [key for key in _SWITCHES if key not in read and config.get(key)]
    changed += [key for key in _FACTORS if key not in read and config.get(key, 1) != 1]
    for key in changed:
        config.refuse(key, _WAYS_OUT.get(key, _NOT_IN_FAMILY))
