"""Packed folders: the forms that they come in, their size, and what is refused."""

import itertools
import json
import math
import time

import pytest
import torch
from checkpoints import byte_level_tokenizer, edit_json, save_tokenizer, write_json
from families import CASES, save_family
from fp8_checkpoints import edit_quantization, edit_tensors
from library_checkpoints import pack_with_library, scheme
from narrow_checkpoints import FORMATS, SPARED, gptq, save_mxfp4_model, save_narrow_model, twin_of
from running import complete, ids, one_line_error
from safetensors.torch import load_file
from test_fp8_loading import VARIANTS, answer, load_fp8

from octavo._cache.scales import from_bounds
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization import read_quantization
from octavo._cli import main
from octavo._options import EngineOptions
from octavo._source import Source

AT = "model.layers.1.self_attn"


@pytest.fixture
def make(wide, tmp_path):
    def make(name):
        if name == "mxfp4":
            save_family(CASES["gpt-oss"], tmp_path / "gpt-oss")
            save_mxfp4_model(tmp_path / "gpt-oss", tmp_path / name)
        else:
            save_narrow_model(wide, tmp_path / name, FORMATS[name])
        return tmp_path / name

    return make


def describe(folder, **changes):
    """Changes the folder's description of its format, wherever that is."""
    if (path := folder / "hf_quant_config.json").exists():
        edit_json(path, quantization=json.loads(path.read_text())["quantization"] | changes)
    else:
        edit_quantization(folder, **changes)


def random_bytes(folder):
    return load_fp8(folder, load_format="dummy")._model.engine.info().weight_bytes


@pytest.mark.parametrize("form", [*FORMATS, "mxfp4"])
def test_stored_and_random_weights_take_their_packed_size(make, form):
    folder, kinds = make(form), FORMATS[form].kinds if form in FORMATS else "bfloat16 and mxfp4"
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    for load_format in ("auto", "dummy"):
        llm = load_fp8(folder, load_format=load_format)
        assert llm._model.engine.weight_kinds() == kinds
        assert llm._model.engine.info().weight_bytes == pytest.approx(stored, rel=0.05)
        assert math.isfinite(complete(llm, ids([5, 6]), logprobs=0).cumulative_logprob)


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("awq", ["awq", "awq_marlin", "auto_awq", "moe_wna16"]),
        ("gptq", ["gptq", "gptq_marlin", "auto_gptq", "moe_wna16"]),
        ("nvfp4", ["modelopt", "modelopt_fp4", "modelopt_mixed"]),
        ("mxfp4", ["mxfp4", "gpt_oss_mxfp4"]),
    ],
)
def test_the_option_may_name_the_format_and_no_other(make, form, names):
    folder = make(form)
    expected = answer(folder)
    for name in names:
        assert answer(folder, quantization=name) == expected
    for name in ("fp8", "compressed-tensors", "inc"):
        with one_line_error(ValueError, name, f"{names[0]} format", "leave it out"):
            load_fp8(folder, quantization=name)


def test_start_up_says_that_nvfp4_keeps_wide_activations(make, caplog):
    load_fp8(make("gptq"))
    assert "activations" not in caplog.text
    load_fp8(make("nvfp4"))
    assert "NVFP4 runs with activations of 16 bits" in caplog.text


def test_mxfp4_keeps_wide_activations_too_and_says_so(wide, tmp_path, caplog):
    for preset in ("MXFP4A16", "MXFP4"):
        pack_with_library(wide, tmp_path / preset, [scheme(preset)])
    expected = answer(tmp_path / "MXFP4A16")
    assert "activations" not in caplog.text
    assert answer(tmp_path / "MXFP4") == expected
    assert "MXFP4 runs with activations of 16 bits" in caplog.text


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("form", ["gptq-mixed", "nvfp4-mixed"])
def test_ordinary_variants_of_a_folder_give_the_same_answer(make, form, variant):
    folder = make(form)
    expected = answer(folder)
    assert answer(VARIANTS[variant](folder)) == expected


@pytest.mark.parametrize(
    ("form", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "damp_percent": 0.01}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_the_format_may_be_in_its_librarys_own_file(make, form, file, content):
    folder = make(form)
    expected = answer(folder)
    edit_json(folder / "config.json", quantization_config=None)
    write_json(folder / file, content)
    assert answer(folder) == expected


@pytest.mark.parametrize(
    ("base_name", "file"),
    [(None, "gptq_model-4bit-64g"), ("mine", "mine"), ("model", "gptq_model-4bit-64g")],
)
def test_autogptq_names_the_file_of_weights(make, base_name, file):
    folder = make("gptq")
    expected = answer(folder)
    (folder / "model.safetensors").rename(folder / f"{file}.safetensors")
    with one_line_error(FileNotFoundError, "has no model.safetensors"):
        load_fp8(folder)
    config = {"bits": 4, "group_size": 64, "model_file_base_name": base_name}
    write_json(folder / "quantize_config.json", config)
    assert answer(folder) == expected


def _auto_round(packing, **settings):
    usual = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}
    return usual | {"packing_format": packing} | settings


_WIDE = {"bits": 16, "data_type": "float"}
# The path of o_proj wins over its pattern.
_EXTRA = {
    r".*down_proj.*": {"bits": 8, "group_size": 32},
    r".*1\.self_attn.*": _WIDE,
    r".*0\.self_attn\.o_proj.*": {"bits": 8},
    "model.layers.0.self_attn.o_proj": {"bits": 4},
    "lm_head": {"bits": 4, "group_size": None, "act_bits": 16, "rotation_config": None},
}
_ROWS = {"bits": 8, "group_size": -1, "sym": False}


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("gptq", _auto_round("auto_round:gptq")),
        ("gptq-mixed", _auto_round("auto_round:auto_gptq", extra_config=_EXTRA)),
        ("gptq-v2-8-bit-rows", _auto_round("auto_round", **_ROWS)),
        ("gptq-v2-8-bit-rows", _auto_round("auto_round:gptqmodel", **_ROWS)),
        ("awq", _auto_round("auto_round:auto_awq", group_size=128, extra_config={SPARED: _WIDE})),
    ],
)
def test_autoround_describes_the_same_packings_in_its_own_way(make, form, config):
    folder = make(form)
    expected = answer(folder), random_bytes(folder)
    edit_json(folder / "config.json", quantization_config=config)
    assert (answer(folder), random_bytes(folder)) == expected
    assert answer(folder, quantization="inc") == expected[0]


def test_awq_may_have_dynamic_rules(make):
    folder = make("awq")
    expected = answer(folder), random_bytes(folder)
    dynamic = {f"-:{SPARED}": {}, "+:.*proj": {"group_size": 128}}
    describe(folder, group_size=32, modules_to_not_convert=None, dynamic=dynamic)
    assert (answer(folder), random_bytes(folder)) == expected


def _lists_of(paths):
    weights = {"num_bits": 8, "group_size": 64}
    return {
        "auto-round": _auto_round("auto_round", extra_config=dict.fromkeys(paths, _ROWS)),
        "modelopt": {"quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": {path: {"quant_algo": "NVFP4"} for path in paths}},
        "compressed-tensors": {"format": "pack-quantized"}
        | {"config_groups": {"a": {"targets": paths, "weights": weights}}},
    }


@pytest.mark.parametrize("method", _lists_of([]))
def test_a_config_may_list_every_expert(method):
    """Qwen3-30B-A3B's. Each is looked up under three roots, of which one is listed."""
    places = itertools.product(range(48), range(128), ("gate", "up", "down"))
    paths = ["layers.{}.mlp.experts.{}.{}_proj".format(*place) for place in places]
    config = _lists_of(["lm_head", *(f"model.{path}" for path in paths)])[method]
    fields = Fields({"quantization_config": config | {"quant_method": method}}, "config.json")
    start, roots = time.thread_time(), ("language_model.model", "model.language_model", "model")
    found = read_quantization(fields, lambda _: Fields({}, ""))
    listed = found.encoding_of(["lm_head"])
    assert all(found.encoding_of([f"{root}.{path}" for root in roots]) == listed for path in paths)
    assert found.encoding_of(["model.layers.0.mlp.experts.128.up_proj"]) != listed
    assert time.thread_time() - start < 10


def test_modelopt_may_describe_itself_in_the_config(make):
    folder = make("nvfp4-mixed")
    expected = answer(folder)
    (folder / "hf_quant_config.json").unlink()
    config = FORMATS["nvfp4-mixed"].config | {"quant_method": "modelopt", "ignore": ["mtp*"]}
    edit_json(folder / "config.json", quantization_config=config)
    assert answer(folder) == expected


def test_early_gptq_has_no_g_idx(make):
    folder = make("gptq")
    expected = answer(folder)
    edit_tensors(folder, lambda tensors: [tensors.pop(n) for n in [*tensors] if "g_idx" in n])
    assert answer(folder) == expected


def test_early_compressed_tensors_saved_zero_points_that_it_did_not_use(wide, tmp_path):
    pack_with_library(wide, tmp_path, [scheme("W4A16")])
    expected, zeros = answer(tmp_path), torch.zeros(256, 2, dtype=torch.int8)
    edit_tensors(tmp_path, lambda t: t.update({f"{AT}.q_proj.weight_zero_point": zeros}))
    assert answer(tmp_path) == expected


def test_a_packed_head_is_used_though_the_config_ties_it(make):
    folder = make("gptq-mixed")
    assert answer(folder, hf_overrides={"tie_word_embeddings": True}) == answer(folder)


def test_a_tied_table_may_be_stored_as_the_head(make):
    folder, table = make("awq"), "model.embed_tokens.weight"
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = answer(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(table)}))
    assert answer(folder) == expected
    with one_line_error(ValueError, table):
        load_fp8(folder, hf_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("mixtral", "model.layers.0.mlp.gate"),
        ("qwen3-next", "model.layers.0.mlp.shared_expert_gate"),
        ("gemma-3-vision", "model.language_model.embed_tokens"),
    ],
)
def test_what_must_stay_wide_is_named_if_it_is_packed(tmp_path, family, module):
    save_family(CASES[family], tmp_path / "wide", as_published=False)
    form = FORMATS["gptq"]._replace(packers={f"{module}$|experts": gptq})
    save_narrow_model(tmp_path / "wide", tmp_path / "packed", form)
    with one_line_error(ValueError, f"{module} is packed", "16 bits"):
        load_fp8(tmp_path / "packed")


def test_the_experts_of_gpt_oss_must_be_stacked(tmp_path):
    save_family(CASES["gpt-oss"], tmp_path / "wide")
    save_narrow_model(tmp_path / "wide", tmp_path / "packed", FORMATS["gptq"])
    with one_line_error(ValueError, "layers.0.mlp.experts", "a module each", "MXFP4"):
        load_fp8(tmp_path / "packed")


def test_wide_weights_under_a_packed_config_run_as_they_are(make):
    twin = twin_of(make("awq"))
    expected = answer(twin)
    edit_json(twin / "config.json", quantization_config=FORMATS["awq"].config)
    assert answer(twin) == answer(twin, quantization="awq") == expected


@pytest.mark.parametrize("form", ["awq", "gptq-desc-act", "nvfp4"])
def test_the_default_kv_scales_are_those_of_the_dequantised_weights(make, form):
    folder = make(form)
    packed, wide = (
        from_bounds(Source(EngineOptions(each, device="cpu", skip_tokenizer_init=True)))
        for each in (folder, twin_of(folder))
    )
    assert packed == wide


def test_eval_leaves_out_fp8_weights(make, tmp_path):
    folder, text, result = make("awq"), tmp_path / "text", tmp_path / "result.json"
    save_tokenizer(folder, byte_level_tokenizer())
    text.write_text("the cat sat on the mat, and the dog ate 12 hats. " * 4)
    arguments = [folder, "--text", text, "--device", "cpu", "--max-model-len", 128]
    assert main(["eval", *map(str, [*arguments, "--json", result])]) == 0
    assert set(json.loads(result.read_text())["scores"]) == {"16-bit", "e4m3-cache", "e5m2-cache"}


SPOILERS = {
    "missing": lambda tensors, name: tensors.pop(name),
    "misshapen": lambda tensors, name: tensors.update({name: torch.stack([tensors[name]] * 2)}),
    "retyped": lambda tensors, name: tensors.update({name: tensors[name].double()}),
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize(
    ("form", "tensors"),
    [
        ("awq", ["qweight", "qzeros", "scales"]),
        ("gptq-desc-act", ["qweight", "qzeros", "scales", "g_idx"]),
        ("compressed-actorder", ["weight_packed", "weight_zero_point", "weight_g_idx"]),
        ("nvfp4", ["weight", "weight_scale", "weight_scale_2"]),
        ("mxfp4", ["blocks", "scales", "bias"]),
    ],
)
def test_a_bad_tensor_is_named(make, form, tensors, fault):
    folder = make(form)
    whole = (folder / "model.safetensors").read_bytes()
    stem = "model.layers.1.mlp.experts.gate_up_proj_" if form == "mxfp4" else f"{AT}.k_proj."
    for name in (stem + tensor for tensor in tensors):
        edit_tensors(folder, lambda stored, name=name: SPOILERS[fault](stored, name))
        with one_line_error(ValueError, name):
            load_fp8(folder)
        (folder / "model.safetensors").write_bytes(whole)


@pytest.mark.parametrize(
    ("form", "tensor", "value", "word"),
    [
        ("awq", "scales", math.nan, "not finite"),
        ("gptq", "scales", math.inf, "not finite"),
        ("gptq", "qzeros", 0, "symmetric"),
        ("gptq-desc-act", "g_idx", 4, "group 4"),
        ("gptq-desc-act", "g_idx", -1, "group -1"),
        ("nvfp4", "weight_scale", math.nan, "not finite"),
        ("nvfp4", "weight_scale_2", 0, "positive"),
    ],
)
def test_a_bad_number_is_named(make, form, tensor, value, word):
    folder, name = make(form), f"{AT}.o_proj.{tensor}"
    edit_tensors(folder, lambda tensors: tensors[name].view(-1)[-1].copy_(torch.tensor(value)))
    with one_line_error(ValueError, name, word):
        load_fp8(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors[f"{AT}.k_proj.g_idx"].copy_(tensors[f"{AT}.k_proj.g_idx"].flip(0)),
        lambda tensors: tensors.update(
            {f"{AT}.k_proj.weight": tensors.pop(f"{AT}.k_proj.qweight").float()}
        ),
    ],
)
def test_the_parts_of_one_gemm_must_be_packed_alike(make, edit):
    folder = make("gptq-desc-act")
    edit_tensors(folder, edit)
    with one_line_error(ValueError, f"{AT}.q_proj", f"{AT}.k_proj", "not quantised alike"):
        load_fp8(folder)


def _group(inputs=None, **weights):
    group = {"weights": {"num_bits": 4, "group_size": 64} | weights, "input_activations": inputs}
    return {"config_groups": {"a": {"targets": ["Linear"]} | group}}


@pytest.mark.parametrize(
    ("form", "changes", "word"),
    [
        ("awq", {"bits": 8}, "bits = 8"),
        ("awq", {"version": "GEMV"}, "GEMV"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"group_size": 24}, "group_size = 24"),
        ("awq", {"pack_dtype": "int8"}, "int8"),
        ("awq", {"adapter": {"name": "lora"}}, "adapter"),
        ("awq", {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"activation": {"method": "fp8"}}, "activation"),
        ("gptq", _auto_round("auto_round:llm_compressor"), "llm_compressor"),
        ("gptq", _auto_round("auto_round", data_type="nv_fp"), "nv_fp"),
        ("gptq", _auto_round("auto_round", act_bits=8), "act_bits = 8"),
        ("gptq", _auto_round("auto_round", rotation_config={"block_size": 32}), "rotation_config"),
        ("gptq", _auto_round("auto_round", extra_config={"lm_head": {"bits": 2}}), "bits = 2"),
        ("gptq", {"bits": 3}, "bits = 3"),
        ("gptq", {"group_size": 0}, "group_size = 0"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"pack_dtype": "int16"}, "int16"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits = 2"),
        ("compressed-actorder", _group(num_bits=6), "num_bits = 6"),
        ("compressed-actorder", _group(group_size=8), "group_size = 8"),
        ("compressed-actorder", _group(strategy="tensor"), "tensor"),
        ("compressed-actorder", _group({"num_bits": 8}), "input_activations"),
        ("compressed-actorder", {"format": "marlin-24"}, "marlin-24"),
        ("nvfp4", {"group_size": 32}, "group_size = 32"),
        ("nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("nvfp4-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
    ],
)
def test_another_scheme_is_refused_by_name(make, form, changes, word):
    folder = make(form)
    describe(folder, **changes)
    with one_line_error(ValueError, word, "not supported"):
        load_fp8(folder)


def test_a_pattern_that_is_none_is_named(make):
    folder = make("gptq")
    describe(folder, dynamic={"-:mlp(": {}})
    with one_line_error(ValueError, "dynamic", "mlp(", "regular expression"):
        load_fp8(folder)
