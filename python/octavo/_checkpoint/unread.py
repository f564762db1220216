"""Keys of config.json that a model's family did not read: refused, harmless or unknown."""

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization import WAY_OUT
from octavo._core.spec import AttentionSpec, ModelSpec

_NOT_IN_FAMILY = (
    "Octavo's model of this family lacks it; set it to None in hf_overrides to ignore it"
)
_WAYS_OUT = {
    "quantization": WAY_OUT,
    "is_causal": "Octavo runs causal decoders",
    "use_bidirectional_attention": "Octavo runs causal decoders",
}

# These change nothing while they are false, 0 or empty. A number of experts is not among them:
# merged dense models keep stray ones, and a model that has experts lacks the dense tensors.
_SWITCHES = """
    quantization attention_bias attention_out_bias mlp_bias lm_head_bias qkv_bias use_bias
    use_qk_norm qk_norm qk_layernorm clip_qkv attn_logit_softcapping final_logit_softcapping
    rope_interleaved use_mrope no_rope_layers alibi llama_4_scaling attention_chunk_size
    dual_chunk_attention_config use_bidirectional_attention kv_lora_rank num_kv_shared_layers
    attention_multiplier query_pre_attn_scalar scale_depth parallel_attn use_parallel_residual
    n_shared_experts shared_intermediate_size
    shared_expert_intermediate_size scoring_func swiglu_limit attention_k_eq_v enable_moe_block
    hidden_size_per_layer_input per_layer_config attn_output_gate
""".split()  # noqa: SIM905
# And these while they are 1 or true.
_FACTORS = """
    embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb
    routed_scaling_factor n_group rotary_pct is_causal full_attn_mod interpolate_factor
""".split()  # noqa: SIM905
_QK_NORMS = ("use_qk_norm", "qk_norm", "qk_layernorm")

# Patterns of keys that change nothing. In turn, they are about: the file; training; transformers'
# own loop, whose settings its older releases saved here; parts that a model may not be using; and
# what gpt-oss's configs repeat under other names.
_HARMLESS = """
    _* *_version architectures model_type auto_map name_or_path *dtype compression_config
    is_llama_config transformers.js_config unsloth_* *_token_id tokenizer_class

    *dropout *_pdrop initializer_range pretraining_tp gradient_checkpointing router_aux_loss_coef
    router_jitter_noise finetuning_task problem_type task_specific_params id2label label2id

    use_cache cache_implementation attn_implementation output_* return_dict* torchscript
    use_bfloat16 tf_legacy_loss pruned_heads chunk_size_feed_forward is_decoder is_encoder_decoder
    add_cross_attention tie_encoder_decoder do_sample temperature top_k top_p typical_p *_penalty
    max_length min_length early_stopping num_beam* num_return_sequences *no_repeat_ngram_size
    remove_invalid_values

    sliding_window sliding_window_size max_window_layers layer_types hidden_act intermediate_size
    original_max_position_embeddings topk_group num_nextn_predict_layers num_mtp_layers
    vocab_size_per_layer_input mtp_* mlp_only_layers

    experts_per_token initial_context_length
""".split()  # noqa: SIM905


class Watched(dict[str, Any]):
    """Values that remember which of them were looked up."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.looked_up: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)


def refuse_unread(config: Fields, read: Collection[str], model: ModelSpec) -> None:
    """A key may ask for what its family always has, as Qwen3-Coder's `use_qk_norm` does."""
    met = set(read)
    mixers = [layer.mixer for layer in model.layers if isinstance(layer.mixer, AttentionSpec)]
    if all(mixer.q_norm.tensors for mixer in mixers):
        met.update(_QK_NORMS)
    if all(mixer.qkv_bias.tensors for mixer in mixers):
        met.update(("attention_bias", "qkv_bias"))
    changed = [key for key in _SWITCHES if config.get(key) and key not in met]
    changed += [key for key in _FACTORS if config.get(key, 1) != 1 and key not in met]
    for key in changed:
        config.refuse(key, _WAYS_OUT.get(key, _NOT_IN_FAMILY))


def unknown(unread: Collection[str]) -> list[str]:
    harmless = {key for pattern in _HARMLESS for key in fnmatch.filter(unread, pattern)}
    return sorted(set(unread) - harmless)
