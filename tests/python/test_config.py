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
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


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
    assert read_config(locate(tmp_path)) == expected


def test_head_counts_and_sizes_may_be_null_or_absent(read):
    nulls = {"num_key_value_heads": None, "head_dim": None}
    for config in (read(nulls), read({}, without=nulls)):
        assert (config.num_kv_heads, config.head_dim) == (4, 16)
    assert read(QWEN3 | {"head_dim": 48}).head_dim == 48


def test_the_family_implies_biases_and_norms(read):
    configs = [read({}), read(MISTRAL), read(QWEN2), read(QWEN3)]
    assert [config.qkv_bias for config in configs] == [False, False, True, False]
    assert [config.qk_norm for config in configs] == [False, False, False, True]
    assert read({"model_type": "qwen2"}, without=["architectures"]).qkv_bias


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
    assert read(changes).windows == windows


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
    ours = read(shape | rope, without={"rope_theta"} - rope.keys()).rope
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
    assert (
        read({"max_position_embeddings": 32768, "rope_scaling": YARN}).rope.max_positions == 131072
    )


def test_overrides_beat_every_spelling_in_the_file(read):
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "dtype": "float16"}

    def overridden(**overrides):
        return read(newer, without=["rope_theta"], overrides=overrides)

    assert overridden(num_hidden_layers=1).windows == [0]
    assert overridden(torch_dtype="bfloat16").dtype == "bfloat16"
    assert overridden(rope_theta=500).rope == read({"rope_theta": 500}).rope
    scaled = read({"rope_theta": 1e6, "rope_scaling": YARN}).rope
    assert overridden(rope_scaling=YARN).rope == scaled
    assert overridden(rope_parameters=YARN).rope == scaled


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, ["GPT2LMHeadModel", "LlamaForCausalLM"]),
        ({"architectures": None, "model_type": "gemma"}, ["gemma", "Qwen3ForCausalLM"]),
        (
            {"quantization_config": {"quant_method": "awq"}},
            ["quantization_config", "awq", "16-bit"],
        ),
        ({"mlp_bias": True}, ["mlp_bias"]),
        ({"attention_bias": True}, ["attention_bias", "o_proj"]),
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


def test_the_benchmark_shape_has_llama_3_1_8bs_parameter_count():
    config = read_config(locate(Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b"))
    heads = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    layer_rows = heads + 3 * config.intermediate_size + 2
    rows = config.num_layers * layer_rows + 2 * config.vocab_size + 1
    assert rows * config.hidden_size == 8_030_261_248
