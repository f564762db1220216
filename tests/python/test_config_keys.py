"""Each family's keys and defaults, against those of transformers' own classes."""

import inspect
import re

import pytest
import transformers
from checkpoints import write_json

from octavo._checkpoint.config import read_config
from octavo._checkpoint.files import locate
from octavo._families import WITH_VISION, families

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 30,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 65536}
# What else a family cannot do without, or needs before it uses all of its keys.
NEEDS = {
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "qwen2": {"use_sliding_window": True},
    "qwen3": {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "glm4_moe": {"n_routed_experts": 8, "moe_intermediate_size": 32},
    # As Google publishes it: even the heads and the vocabulary are left out.
    "gemma3": {
        "text_config": {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 7}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    },
    "gemma4": {"text_config": SIZES | {"hidden_size_per_layer_input": 0}},
    "gemma4_text": {"vocab_size_per_layer_input": 512, "enable_moe_block": True}
    | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "qwen3_5": {"text_config": SIZES},
    "qwen3_5_moe": {"text_config": SIZES},
    "qwen3_next": {"mlp_only_layers": [0]},
    "mistral3": {"text_config": SIZES | {"model_type": "mistral"}},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "phi3": {
        "max_position_embeddings": 16384,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32},
    },
}
# transformers reads these to train, or for images. With one group, `topk_group` has no choice.
# `kv_sharing_modes` is no key, but worked out from others.
NOT_FOR_TEXT = re.compile(
    r"_.*|.*(dropout|pdrop|token_id)|initializer_range|router_(aux_loss_coef|jitter_noise)"
    r"|output_router_logits|topk_group|(get_)?text_config|vision_config|mm_tokens_per_image"
    r"|standardize|kv_sharing_modes"
)
OTHER_MEDIA = re.compile(r"class (\w+(Vision|Audio|Multimodal)|Gemma4(Clippable|Model|ForCond))")


def plain(spec):
    """A spec as dictionaries and lists, which can be compared."""
    if isinstance(spec, list):
        return list(map(plain, spec))
    fields = inspect.getmembers(type(spec), lambda member: isinstance(member, property))
    return {name: plain(getattr(spec, name)) for name, _ in fields} or spec


@pytest.fixture
def read(tmp_path):
    def read(model_type, values, overrides=None):
        write_json(tmp_path / "config.json", {"model_type": model_type} | SIZES | values)
        return read_config(locate(tmp_path), overrides)

    return read


@pytest.mark.parametrize("name", [*families(), *WITH_VISION])
def test_keys_that_are_left_out_mean_what_they_do_in_transformers(read, name, tmp_path, caplog):
    sparse = read(name, NEEDS.get(name, {}))
    transformers.AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", False)
    caplog.clear()
    assert plain(read_config(locate(tmp_path)).outline) == plain(sparse.outline)
    assert not caplog.records


@pytest.mark.parametrize("name", families())
def test_every_key_that_transformers_reads_is_read_or_refused(read, name):
    model = getattr(transformers, families()[name].architecture)
    parts = re.split(r"\n(?=class |def )", inspect.getsource(inspect.getmodule(model)))
    source = "\n".join(part for part in parts if not OTHER_MEDIA.match(part))
    keys = set(re.findall(r'\bconfig(?:\.|, ")(\w+)', source))
    assert "hidden_size" in keys
    missed = keys - read(name, NEEDS.get(name, {})).fields.values.looked_up
    assert not [key for key in missed if not NOT_FOR_TEXT.fullmatch(key)]


def test_a_hybrid_may_have_layers_with_a_window(read):
    kinds = ["full_attention", "linear_attention", "sliding_attention"]
    values = {"num_hidden_layers": 3, "layer_types": kinds, "sliding_window": 19}
    layers = read("qwen3_5_text", values).outline.layers
    assert [getattr(layer.mixer, "window", None) for layer in layers] == [0, None, 19]


def test_unknown_keys_are_named_in_one_warning(read, caplog):
    read("llama", {"use_cache": True, "unsloth_fixed": True, "mlp_bias": False, "unset": None})
    assert not caplog.records
    read("llama", {"use_rope": False, "value_residual": 0.5})
    (warning,) = caplog.messages
    assert "config.json: Octavo does not know 'use_rope', 'value_residual'," in warning
    assert plain(read("llama", {"num_local_experts": 8}).outline) == plain(
        read("llama", {}).outline
    )


@pytest.mark.parametrize(
    ("name", "key"),
    [("qwen3_moe", "use_qk_norm"), ("qwen2", "qkv_bias"), ("qwen2", "attention_bias")],
)
def test_a_key_may_ask_for_what_the_family_always_has(read, name, key, caplog):
    usual = NEEDS[name]
    assert plain(read(name, usual | {key: True}).outline) == plain(read(name, usual).outline)
    assert not caplog.records
    with pytest.raises(ValueError, match=key):
        read("mistral", {key: True})


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("gemma3_text", {"sliding_window_pattern": 2}),
        ("qwen3_next", {"full_attention_interval": 3}),
        ("smollm3", {"no_rope_layer_interval": 3}),
        ("glm4", {"partial_rotary_factor": 0.25}),
    ],
)
def test_an_override_beats_what_transformers_made_of_its_key(read, name, override):
    saved = transformers.AutoConfig.for_model(name, **SIZES).to_dict()
    overridden = plain(read(name, saved, override).outline)
    assert overridden == plain(read(name, override).outline) != plain(read(name, saved).outline)
