"""A small random model of each family beyond those of test_accuracy, saved by transformers."""

import torch
import transformers
from test_accuracy import SHAPE, TRAINED, UNSCALED, Case, randomize

EXPERTS = 8
_SHAPE = SHAPE | {"intermediate_size": 256, "pad_token_id": None, "head_dim": 32}
_YARN = {"rope_type": "yarn"} | TRAINED
_WINDOWS = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"] * 2}
_FOUR_LAYERS = {"num_hidden_layers": 4}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
    "tie_word_embeddings": True,
}
_GEMMA3 = _FOUR_LAYERS | _WINDOWS | {"head_dim": 256, "query_pre_attn_scalar": 168}
_LOCAL_AND_GLOBAL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
}
_MINISTRAL3 = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}
_MANY_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 3}
_GEMMA4 = (
    _FOUR_LAYERS
    | _WINDOWS
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
)
_K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": 3,
    "moe_intermediate_size": 128,
}
_GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *_WINDOWS["layer_types"]],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
}
_HYBRID = _FOUR_LAYERS | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_SECTIONS = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_HYBRID_EXPERTS = _MANY_EXPERTS | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 256}


def _longrope(pairs, trained, **more):
    factors = {
        "short_factor": [1 + pair / 100 for pair in range(pairs)],
        "long_factor": [1 + pair / 4 for pair in range(pairs)],
    }
    return {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": trained,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4} | factors | more,
    }


CASES = {
    "llama-biases": Case("llama", {"attention_bias": True, "mlp_bias": True}, {"mlp_bias": False}),
    "qwen3-moe": Case(
        "qwen3_moe",
        _MANY_EXPERTS | {"num_experts": EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]},
        {"norm_topk_prob": False},
    ),
    "qwen3-moe-raw-scores": Case(
        "qwen3_moe", _MANY_EXPERTS | {"num_experts": EXPERTS}, {"num_experts_per_tok": 2}
    ),
    "mixtral": Case("mixtral", {"sliding_window": 19}, {"num_experts_per_tok": 3}),
    "granite": Case("granite", _GRANITE, {"residual_multiplier": 0.45}),
    "granite-moe": Case("granitemoe", _GRANITE, {"attention_multiplier": 0.12}),
    "glm-4": Case("glm", {"head_dim": 64}, {"attention_bias": False}),
    "glm-4-0414": Case("glm4", {}, {"rope_parameters": {"partial_rotary_factor": 1.0}}),
    "glm-4.5": Case(
        "glm4_moe",
        _MANY_EXPERTS
        | {"n_routed_experts": EXPERTS, "routed_scaling_factor": 2.5}
        | {"use_qk_norm": True, "attention_bias": True},
        {"routed_scaling_factor": 2.2},
    ),
    "gemma-2": Case(
        "gemma2",
        {"sliding_window": 19, "query_pre_attn_scalar": 24}
        | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
        {"attn_logit_softcapping": None},
    ),
    "gemma-3": Case(
        "gemma3_text",
        _GEMMA3 | {"rope_parameters": _LOCAL_AND_GLOBAL},
        {"rope_scaling": {"rope_type": "linear", "factor": 7.0}},
    ),
    "gemma-3-vision": Case("gemma3", _GEMMA3, {"text_config": {"sliding_window": 20}}),
    "gemma-4": Case("gemma4_text", _GEMMA4 | _K_IS_V, {"partial_rotary_factor": 0.5}),
    "gemma-4-moe": Case("gemma4", _GEMMA4 | _K_IS_V | _GEMMA4_EXPERTS, {"top_k_experts": 2}),
    "gemma-4-small": Case(
        "gemma4_text", _GEMMA4 | _GEMMA4_SMALL | {"attention_bias": True}, {"sliding_window": 20}
    ),
    # transformers takes the long factors for each sequence past the trained length: all of ours.
    "phi-3-long": Case(
        "phi3",
        _longrope(48, 16) | {"hidden_size": 384, "head_dim": 96},
        {"original_max_position_embeddings": 256},
    ),
    "phi-4-short": Case(
        "phi3",
        _longrope(24, 256, partial_rotary_factor=0.75)
        | {"hidden_size": 256, "head_dim": 64, "sliding_window": 40},
        {"original_max_position_embeddings": 255},
    ),
    "ministral": Case("ministral", _FOUR_LAYERS | _WINDOWS, {"layer_types": None}),
    "ministral-3": Case(
        "ministral3", _MINISTRAL3, {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0}}
    ),
    "mistral-3-vision": Case(
        "mistral3", {"model_type": "ministral3"} | _MINISTRAL3, {"rms_norm_eps": 1e-3}
    ),
    "olmo-2": Case("olmo2", {}, {"rope_theta": 2e4}),
    "olmo-3": Case(
        "olmo3",
        _FOUR_LAYERS
        | {"sliding_window": 19, "num_key_value_heads": 1}
        | {"rope_parameters": _LOCAL_AND_GLOBAL | {"full_attention": _YARN}},
        {"rope_scaling": UNSCALED["rope_parameters"]},
    ),
    "smollm3": Case("smollm3", {"no_rope_layer_interval": 2}, {"no_rope_layers": [1, 1, 1]}),
    "seed-oss": Case("seed_oss", {"attention_out_bias": True}, {"attention_out_bias": False}),
    "qwen3.5": Case(
        "qwen3_5_text", _HYBRID | {"attention_bias": True}, {"partial_rotary_factor": 0.5}
    ),
    "qwen3.5-moe": Case(
        "qwen3_5_moe",
        _HYBRID
        | _HYBRID_EXPERTS
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | _SECTIONS},
        {"num_experts_per_tok": 2},
    ),
    "qwen3-next": Case(
        "qwen3_next",
        _HYBRID | _HYBRID_EXPERTS | {"mlp_only_layers": [2], "norm_topk_prob": False},
        {"norm_topk_prob": True},
    ),
    "gpt-oss": Case(
        "gpt_oss",
        {"num_local_experts": EXPERTS, "sliding_window": 19, "swiglu_limit": 1.5}
        | {"rope_parameters": _YARN | {"truncate": False}},
        {"swiglu_limit": 1.7},
    ),
}
HYBRIDS = ["qwen3.5", "qwen3.5-moe", "qwen3-next"]
WITH_EXPERTS = ["qwen3-moe", "mixtral", "granite-moe", "glm-4.5"]
_LAST_AXIS_IS_OUTPUT = ("o_proj.bias", "down_proj", "down_proj_bias")
_ROUTERS = (".gate.weight", "router.weight", "router.layer.weight", "router.proj.weight")
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 16,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_TOWER = {"depth": 1, "num_heads": 1, "num_position_embeddings": 4, "patch_size": 2}
_QWEN_TOWER |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 16)


def save_family(case, folder, *, as_published=True):
    """Otherwise, tensors keep the names and the stacked experts that they have in transformers."""
    values = _SHAPE | case.config
    if case.family == "gemma4":
        config = transformers.AutoConfig.for_model(
            case.family, text_config=values | {"pad_token_id": 0}
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif case.family in ("gemma3", "mistral3", "qwen3_5_moe"):
        config = transformers.AutoConfig.for_model(
            case.family,
            text_config=values,
            vision_config=dict(_QWEN_TOWER if "qwen" in case.family else _TOWER),
            tie_word_embeddings=case.family == "gemma3",
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(case.family, **values)
        model = transformers.AutoModelForCausalLM.from_config(config)
    is_centred = case.family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    randomize(model, stored_gain=0 if is_centred else 1)
    _give_states_a_long_memory(model)
    if case.family.startswith("gemma4"):
        _vary_gemma4s_scales(model)
    if any(".experts." in name for name in model.state_dict()):
        _keep_routing_clear_of_ties(model, stored_gain=0 if is_centred else 1)
    model.to(case.dtype).save_pretrained(folder, save_original_format=as_published)


@torch.no_grad()
def _give_states_a_long_memory(model):
    """With the usual random rates a state is forgotten in a few tokens, and losing it goes unseen.

    Half-lives here run from some 10,000 tokens to a few. New keys would still overwrite a state
    soon, so each head's keys come from few channels: the rest of its state changes slowly.
    """
    for path, module in model.named_modules():
        if path.endswith("linear_attn"):
            module.A_log.copy_(torch.linspace(-10, -2, len(module.A_log)))
            module.norm.weight += 1
            keys = module.conv1d.weight[module.key_dim : 2 * module.key_dim]
            keys.view(module.num_k_heads, module.head_k_dim, -1)[:, 4:] *= 0.03


@torch.no_grad()
def _vary_gemma4s_scales(model):
    """Scores are not divided by √head_dim, so smaller gains keep attention as soft as elsewhere."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "per_expert_scale")):
            tensor.uniform_(0.5, 1.3)
        elif name.endswith("router.scale"):
            tensor.normal_(len(tensor) ** 0.5, 2)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor *= 0.5


@torch.no_grad()
def _keep_routing_clear_of_ties(model, stored_gain):
    """Where two experts nearly tie, rounding picks between them, and no bound on errors holds.

    So each token's embedding begins with a random order of evenly spaced levels, which no block
    adds to. Each router takes its logits from those, in an order of its own, and only a little from
    the other channels. Every token then has a clear choice in every layer, and none is left out.
    """
    config = model.config.get_text_config()
    count = getattr(config, "num_experts", EXPERTS)
    is_gemma = config.model_type == "gemma4_text"
    table = model.get_input_embeddings().weight
    levels = torch.linspace(-1, 1, count) / getattr(config, "embedding_multiplier", 1)
    if is_gemma:
        levels /= config.hidden_size**0.5
    table[:, :count] = levels[torch.rand(len(table), count).argsort()]
    for name, tensor in model.state_dict().items():
        if model.config.model_type == "gpt_oss" and name.endswith(_LAST_AXIS_IS_OUTPUT):
            tensor[..., :count] = 0
        elif name.endswith("router.bias"):  # It shuts two experts out, and nudges the others.
            tensor.uniform_(-0.04, 0.04)[torch.randperm(count)[:2]] = -30
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
            tensor[..., :count, :] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:count] = stored_gain
        elif name.endswith("router.scale"):
            tensor[:count] = len(tensor) ** 0.5
        elif name.endswith(_ROUTERS):
            tensor *= 0.002
            tensor[:, :count] = torch.eye(count)[torch.randperm(count)]
        elif name.endswith("e_score_correction_bias"):  # Its steps are larger than any score.
            tensor.copy_(2 * torch.tensor([1, -1, -1] + [0] * (count - 3))[torch.randperm(count)])
