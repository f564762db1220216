"""config.json, for the families that Octavo runs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._checkpoint.quantization import WAY_OUT, Quantization, read_quantization
from octavo._checkpoint.rope import Rope, read_rope

_log = logging.getLogger("octavo")

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}

# Keys that change the mathematics when they are set, and why each is refused.
_UNSUPPORTED = {
    "quantization": WAY_OUT,
    "mlp_bias": "Octavo's MLP has no biases",
    "rope_interleaved": "Octavo rotates channel i with channel i + head_dim / 2",
    "use_mrope": "Octavo's positions have one dimension",
    "clip_qkv": "Octavo does not clip queries, keys and values",
    "attn_logit_softcapping": "Octavo does not cap scores",
    "final_logit_softcapping": "Octavo does not cap logits",
    "dual_chunk_attention_config": "set it to None in hf_overrides to use ordinary attention",
}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    qkv_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    windows: list[int]
    """For each layer, the keys that a token sees, itself included; 0 is all of them."""
    rope: Rope
    dtype: str | None
    quantization: Quantization | None
    end_token_ids: list[int]


class _Watched(dict[str, Any]):
    """Values that remember which of them were looked up."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.looked_up: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)


def read_config(files: ModelFiles, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    merged = _override(Fields.read(files.require("config.json")), overrides or {})
    values = _Watched(merged.values)
    config = _interpret(Fields(values, merged.source), files)
    for key in overrides or ():
        if key not in values.looked_up:
            _log.warning("hf_overrides: %s has no effect on this model", key)
    return config


def _interpret(config: Fields, files: ModelFiles) -> ModelConfig:
    family = _family(config)
    _refuse_unsupported(config, family)

    hidden_size = config.integer("hidden_size")
    num_layers = config.integer("num_hidden_layers")
    num_heads = config.integer("num_attention_heads")
    num_kv_heads = config.integer("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})")
    head_dim = config.integer("head_dim", 128 if family == "qwen3" else hidden_size // num_heads)
    if head_dim % 2:
        config.fail(f"head_dim must be even, not {head_dim}")
    usual_positions = {"llama": 2048, "mistral": 131072}.get(family, 32768)
    positions = config.integer("max_position_embeddings", usual_positions)
    dtype_key = "dtype" if config.has("dtype") else "torch_dtype"

    return ModelConfig(
        family=family,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        tied_embeddings=config.flag("tie_word_embeddings"),
        windows=_windows(config, family, num_layers),
        rope=read_rope(config, head_dim, positions),
        dtype=config.text(dtype_key, "").removeprefix("torch.") or None,
        quantization=read_quantization(config, files.fields("hf_quant_config.json")),
        end_token_ids=config.token_ids("eos_token_id"),
    )


def _override(config: Fields, overrides: Mapping[str, Any]) -> Fields:
    """An override also beats the other spellings of its key in the file."""
    values = dict(config.values)
    if "torch_dtype" in overrides:
        values.pop("dtype", None)
    if "rope_parameters" in overrides:
        values.pop("rope_scaling", None)
    if "rope_parameters" in values and overrides.keys() & {"rope_scaling", "rope_parameters"}:
        theta = config.nested("rope_parameters").get("rope_theta", config.get("rope_theta"))
        values.update(rope_theta=theta, rope_parameters=None)
    if "rope_theta" in overrides:
        for key in ("rope_parameters", "rope_scaling"):
            if values.get(key):
                values[key] = {**config.nested(key).values, "rope_theta": None}
    if overrides.keys() & {"use_sliding_window", "max_window_layers"}:
        values.pop("layer_types", None)
    source = f"{config.source} with hf_overrides" if overrides else config.source
    return Fields({**values, **overrides}, source)


def _family(config: Fields) -> str:
    way_out = f"Octavo runs {', '.join(_FAMILIES)}"
    if not config.get("architectures"):
        if config.text("model_type") not in _FAMILIES.values():
            config.refuse("model_type", way_out)
        return config.text("model_type")
    match config.get("architectures"):
        case [str(name), *_] if name in _FAMILIES:
            return _FAMILIES[name]
    config.refuse("architectures", way_out)


def _refuse_unsupported(config: Fields, family: str) -> None:
    for key, way_out in _UNSUPPORTED.items():
        if config.get(key):
            config.refuse(key, way_out)
    if family != "qwen2" and config.get("attention_bias"):
        config.refuse("attention_bias", "it puts a bias on o_proj, which Octavo lacks")
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        config.refuse("hidden_act", "Octavo's MLP uses silu")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "Octavo runs causal decoders")


def _windows(config: Fields, family: str, num_layers: int) -> list[int]:
    slides = family == "mistral" or (family != "llama" and config.flag("use_sliding_window"))
    # Here a null differs from no key at all, which means the families' default.
    if not slides or config.values.get("sliding_window", 4096) is None:
        return [0] * num_layers
    window = config.integer("sliding_window", 4096, least=0)

    kinds = config.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else config.integer("max_window_layers", 28, least=0)
        return [window if layer >= first else 0 for layer in range(num_layers)]
    if not isinstance(kinds, list) or len(kinds) < num_layers:
        config.reject("layer_types", f"a list of {num_layers} names")
    if not all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types", "Octavo has full_attention and sliding_attention")
    return [window if kind == "sliding_attention" else 0 for kind in kinds[:num_layers]]
