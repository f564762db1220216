"""config.json."""

import codecs
import json
from pathlib import Path

import pytest
from checkpoints import CONFIG, write_json
from running import one_line_error

from octavo._checkpoint.config import read_config
from octavo._checkpoint.files import locate

QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 3}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 3}
MISTRAL = {"architectures": ["MistralForCausalLM"]}
MIXTRAL = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
GEMMA3 = {"architectures": ["Gemma3ForCausalLM"]}
GLM_MOE = {
    "architectures": ["Glm4MoeForCausalLM"],
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def mixers(config):
    return [layer.mixer for layer in config.outline.layers]


def rope_of(config):
    ropes = config.outline.ropes
    return [(each.inverse_frequencies, each.attention_factor, each.max_positions) for each in ropes]


@pytest.fixture
def read(tmp_path):
    def read(changes, without=(), overrides=None):
        values = {key: value for key, value in (CONFIG | changes).items() if key not in without}
        write_json(tmp_path / "config.json", values)
        return read_config(locate(tmp_path), overrides)

    return read


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_files_saved_on_windows(read, tmp_path, encode):
    expected = read({})
    (tmp_path / "config.json").write_bytes(encode(json.dumps(CONFIG, indent=2)))
    assert read_config(locate(tmp_path)).fields == expected.fields


def test_head_counts_and_sizes_may_be_null_or_absent(read):
    nulls = {"num_key_value_heads": None, "head_dim": None}
    for config in (read(nulls), read({}, without=nulls)):
        assert (mixers(config)[0].kv_heads, mixers(config)[0].head_dim) == (4, 16)
    assert mixers(read(QWEN3 | {"head_dim": 48}))[0].head_dim == 48


def test_the_family_implies_biases_and_norms(read):
    configs = [read({}), read(MISTRAL), read(QWEN2), read(QWEN3)]
    configs.append(read({"model_type": "qwen2"}, without=["architectures"]))
    firsts = [mixers(config)[0] for config in configs]
    assert [bool(each.qkv_bias.tensors) for each in firsts] == [False, False, True, False, True]
    assert [bool(each.k_norm.tensors) for each in firsts] == [False, False, False, True, False]


def test_dtype_wins_over_torch_dtype(read):
    assert read({"dtype": "bfloat16", "torch_dtype": "float32"}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"sliding_window": 8}, [0, 0]),
        (MISTRAL, [4096, 4096]),
        (MISTRAL | {"sliding_window": None}, [0, 0]),
        (MISTRAL | {"sliding_window": 8}, [8, 8]),
        (QWEN2 | {"sliding_window": 8, "max_window_layers": 1}, [0, 0, 0]),
        (
            QWEN2 | {"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True},
            [0, 8, 8],
        ),
        (
            QWEN3
            | {"sliding_window": 8, "use_sliding_window": True}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            [8, 0, 8],
        ),
    ],
)
def test_windows(read, changes, windows):
    assert [mixer.window for mixer in mixers(read(changes))] == windows


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
            | LLAMA3
        },
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": YARN | {"rope_theta": 5e5, "beta_fast": 16.0, "beta_slow": 2.0}},
        {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ],
)
def test_rope_matches_transformers(read, tmp_path, rope):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    shape = {"head_dim": 128, "max_position_embeddings": 131072}
    ours = read(shape | rope, without={"rope_theta"} - rope.keys()).outline.ropes[0]
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    assert ours.inverse_frequencies == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5, abs=0)
    assert ours.attention_factor == pytest.approx(theirs.attention_scaling)


def test_an_override_with_no_effect_gets_a_warning(read, caplog):
    read({}, overrides={"rope_theta": 5e5, "rope_scaling": YARN, "num_hidden_layers": 1})
    read(MISTRAL, overrides={"sliding_window": None})
    assert not caplog.records
    read({}, overrides={"rope_thetaa": 5e5, "sliding_window": 8})
    assert "rope_thetaa has no effect" in caplog.text
    assert "sliding_window has no effect" in caplog.text


def test_yarn_extends_the_length(read):
    assert read({"max_position_embeddings": 32768, "rope_scaling": YARN}).max_positions == 131072


def test_an_override_leaves_the_rest_of_a_rope_alone(read):
    def gemma(full, **overrides):
        by_kind = {"full_attention": full, "sliding_attention": {"rope_theta": 500}}
        return rope_of(read(GEMMA3 | {"rope_parameters": by_kind}, ["rope_theta"], overrides))

    assert gemma({"rope_theta": 7e4}, rope_scaling=YARN) == gemma({"rope_theta": 7e4} | YARN)
    assert gemma({"rope_theta": 7e4}, rope_theta=9e4) == gemma({"rope_theta": 9e4})
    quarter = {"partial_rotary_factor": 0.25}
    overridden = read(GLM_MOE | {"rope_parameters": quarter}, overrides={"rope_scaling": YARN})
    assert rope_of(overridden) == rope_of(read(GLM_MOE | {"rope_parameters": quarter | YARN}))


def test_olmo_3_scales_only_the_rope_of_its_full_layers(read):
    olmo, theta = {"architectures": ["Olmo3ForCausalLM"]}, {"rope_theta": 7e4}
    expected = rope_of(read(theta | {"rope_scaling": YARN})) + rope_of(read(theta))
    for spelling in (theta | {"rope_scaling": YARN}, {"rope_parameters": theta | YARN}):
        assert rope_of(read(olmo | spelling, without={"rope_theta"} - spelling.keys())) == expected


def test_overrides_beat_every_spelling_in_the_file(read):
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "dtype": "float16"}

    def overridden(**overrides):
        return read(newer, without=["rope_theta"], overrides=overrides)

    assert len(mixers(overridden(num_hidden_layers=1))) == 1
    assert overridden(torch_dtype="bfloat16").dtype == "bfloat16"
    assert rope_of(overridden(rope_theta=500)) == rope_of(read({"rope_theta": 500}))
    scaled = rope_of(read({"rope_theta": 1e6, "rope_scaling": YARN}))
    assert rope_of(overridden(rope_scaling=YARN)) == scaled
    assert rope_of(overridden(rope_parameters=YARN)) == scaled


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, ["GPT2LMHeadModel", "LlamaForCausalLM"]),
        ({"architectures": None, "model_type": "gemma"}, ["gemma", "Qwen3ForCausalLM"]),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            ["quantization_config", "hqq", "16-bit"],
        ),
        (MISTRAL | {"mlp_bias": True}, ["mlp_bias"]),
        (MISTRAL | {"attention_bias": True}, ["attention_bias"]),
        ({"residual_multiplier": 0.22}, ["residual_multiplier"]),
        ({"final_logit_softcapping": 30}, ["final_logit_softcapping"]),
        ({"n_shared_experts": 2}, ["n_shared_experts"]),
        ({"is_causal": False}, ["is_causal", "causal decoders"]),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, ["llama_4_scaling_beta"]),
        ({"rope_scaling": YARN | {"a_new_key": 2}}, ["a_new_key"]),
        (GEMMA3 | {"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        (GEMMA3 | {"rope_scaling": {"rope_type": "dynamic"}}, ["rope_scaling", "dynamic"]),
        (GLM_MOE | {"n_group": 2}, ["n_group", "groups"]),
        (GLM_MOE | {"n_routed_experts": 513}, ["n_routed_experts", "512"]),
        (GLM_MOE | {"num_experts_per_tok": 9}, ["num_experts_per_tok", "to 8"]),
        (GLM_MOE | {"partial_rotary_factor": 0.2}, ["partial_rotary_factor", "pairs"]),
        (MIXTRAL | {"shared_intermediate_size": 64}, ["shared_intermediate_size"]),
        ({"num_hidden_layers": 2**30}, ["num_hidden_layers"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, ["full_attention"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["dynamic", "yarn"]),
        ({"rope_scaling": {"rope_type": "longrope"}}, ["longrope"]),
        ({"rope_scaling": {"rope_type": "linear"}}, ["factor is missing"]),
        ({"rope_scaling": {"factor": 2}}, ["rope_type"]),
        ({"hidden_size": None}, ["hidden_size is missing"]),
        ({"hidden_size": "64"}, ["hidden_size", '"64"']),
        ({"vocab_size": 2**40}, ["vocab_size"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divisor"]),
        ({"tie_word_embeddings": "false"}, ["tie_word_embeddings"]),
        ({"eos_token_id": "</s>"}, ["eos_token_id"]),
        (MISTRAL | {"layer_types": ["full_attention", "linear_attention"]}, ["linear_attention"]),
    ],
)
def test_refusals_name_the_key(read, changes, words):
    with one_line_error(ValueError, "config.json", *words):
        read(changes)


@pytest.mark.parametrize("text", ["", '{"vocab_size": 3', "[]", "<html>"])
def test_a_broken_file(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with one_line_error(ValueError, "config.json", "download it again"):
        read_config(locate(tmp_path))


def count_parameters(model):
    def rows_of_feed(feed):
        experts = getattr(feed, "experts", 0)
        return 3 * feed.channels * (experts or 1) + experts

    rows, gains = 2 * model.vocab_size + 1, 0
    for layer in model.layers:
        mixer = layer.mixer
        rows += 2 * (mixer.heads + mixer.kv_heads) * mixer.head_dim + rows_of_feed(layer.feed) + 2
        gains += 2 * mixer.head_dim * len(mixer.k_norm.tensors)
    return rows * model.hidden_size + gains


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("qwen3-8b-fp8", 8_190_735_360),
        ("qwen3-30b-a3b-fp8", 30_532_122_624),
    ],
)
def test_the_benchmarks_shapes_have_their_models_parameter_counts(shape, parameters):
    config = read_config(locate(Path(__file__).parents[2] / "bench/shapes" / shape))
    assert count_parameters(config.outline) == parameters
