"""FP8 folders: the forms that they come in, and what is refused."""

import json
import math
import shutil

import pytest
import torch
from checkpoints import CONFIG, edit_json, write_json
from fp8_checkpoints import FORMATS, edit_quantization, edit_tensors, save_fp8_model
from running import complete, ids, load, one_line_error

from octavo._checkpoint.config import read_config
from octavo._checkpoint.files import locate
from octavo._checkpoint.quantization import Quantization
from octavo._core.spec import Rounding

K_PROJ = "model.layers.1.self_attn.k_proj"
K_SCALE = "model.layers.1.self_attn.k_scale"


@pytest.fixture
def make(wide, tmp_path):
    def make(name):
        save_fp8_model(wide, tmp_path / name, FORMATS[name])
        return tmp_path / name

    return make


def load_fp8(folder, **options):
    return load(folder, **{"skip_tokenizer_init": True, "kv_cache_dtype": "fp8"} | options)


def answer(folder, **options):
    return complete(load_fp8(folder, **options), ids(range(30)), temperature=0, logprobs=1)


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_found_from_the_folder(make, caplog, name):
    folder = make(name)
    assert answer(folder) == answer(folder, quantization="fp8")
    assert "bfloat16 and widened fp8 weights" in caplog.text
    origin = "the checkpoint" if FORMATS[name].kv_name else "the weights' bounds"
    assert f"KV scales: from {origin}" in caplog.text


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_weights_stay_in_8_bits(make, wide, device, load_format):
    def size(folder, **options):
        llm = load_fp8(folder, device=device, load_format=load_format, **options)
        assert math.isfinite(complete(llm, ids([5, 6]), logprobs=0).cumulative_logprob)
        return llm._model.engine.info().weight_bytes - 2 * 512 * 256 * 2  # Less the two tables.

    assert size(wide, quantization="fp8") < 0.52 * size(wide)
    assert size(make("block")) < 0.62 * size(wide)  # One matrix is left in 16 bits.


def rewrite_json(folder, encode):
    for path in folder.glob("*.json"):
        path.write_bytes(encode(json.dumps(json.loads(path.read_text()), indent=2)))
    return folder


def respell(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["torch_dtype"] = config.pop("dtype")
    config["compression_config"] = config.pop("quantization_config", None)
    write_json(folder / "config.json", config)
    return folder


def add_nulls(folder):
    config = json.loads((folder / "config.json").read_text())
    nulls = dict.fromkeys(["weight_block_size", "sparsity_config", "transform_config", "fmt"])
    scheme = config.get("quantization_config")
    edit_json(
        folder / "config.json", rope_scaling=None, quantization_config=scheme and nulls | scheme
    )
    return folder


def link_files(folder):
    links = folder.with_name("links")
    links.mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(path)
    folder.with_name("link").symlink_to(links)
    return folder.with_name("link")


VARIANTS = {
    "bom": lambda folder: rewrite_json(folder, lambda text: text.encode("utf-8-sig")),
    "crlf": lambda folder: rewrite_json(folder, lambda text: text.replace("\n", "\r\n").encode()),
    "spellings": respell,
    "nulls": add_nulls,
    "links": link_files,
    "spaces": lambda folder: shutil.move(folder, folder.with_name("my modèle (copy) 2")),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["autofp8", "block", "compressed", "modelopt"])
def test_ordinary_variants_of_a_folder_give_the_same_answer(make, name, variant):
    folder = make(name)
    expected = answer(folder)
    assert answer(VARIANTS[variant](folder)) == expected


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "modelopt", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
        {"quant_library": "modelopt", "kv_cache_scheme": "FP8"},
    ],
)
def test_modelopt_may_describe_itself_in_the_config(make, scheme):
    folder = make("modelopt")
    expected = answer(folder)
    (folder / "hf_quant_config.json").unlink()
    edit_json(folder / "config.json", quantization_config=scheme | {"quant_algo": "FP8"})
    assert answer(folder, quantization="modelopt") == expected
    with one_line_error(ValueError, "compressed-tensors", "modelopt format"):
        load_fp8(folder, quantization="compressed-tensors")


def test_compressed_tensors_may_nest_its_description(make):
    folder, form = make("compressed-weights-only"), FORMATS["compressed-weights-only"]
    nested = {"quant_method": "compressed-tensors", "quantization_config": form.config}
    edit_json(folder / "config.json", quantization_config=nested)
    assert read_config(locate(folder)).quantization == Quantization(
        "compressed-tensors", Rounding.none
    )


def rename_tensors(folder, old, new):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith(old)]:
            tensors[name.removesuffix(old) + new] = tensors.pop(name)

    edit_tensors(folder, rename)


def test_static_scales_as_transformers_spells_them(make, device):
    folder = make("autofp8")
    expected = answer(folder, device=device)
    rename_tensors(folder, "input_scale", "activation_scale")
    rename_tensors(folder, "weight_scale", "weight_scale_inv")
    edit_quantization(folder, weight_block_size=None)
    assert answer(folder, device=device) == expected


def test_fbgemm_has_a_scale_for_each_row_and_token(make, device):
    folder = make("compressed")
    expected = answer(folder, device=device)
    scheme = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    edit_json(folder / "config.json", quantization_config=scheme)
    assert answer(folder, device=device, quantization="fbgemm_fp8") == expected


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code_is_named(make, device, code, cache):
    folder, name = make("block"), f"{K_PROJ}.weight"
    edit_tensors(folder, lambda tensors: tensors[name].view(torch.uint8)[-1, -1].fill_(code))
    with one_line_error(ValueError, name, "NaN"):
        load_fp8(folder, device=device, kv_cache_dtype=cache)


def test_kv_scales_may_be_the_projections_output_scales(make):
    folder = make("autofp8")
    expected = answer(folder)
    for half in "kv":
        rename_tensors(folder, f"{half}_scale", f"{half}_proj.output_scale")
    assert answer(folder) == expected


def test_16_bit_weights_under_an_fp8_config_are_quantised_on_request(wide, tmp_path):
    folder = shutil.copytree(wide, tmp_path / "widened")
    edit_json(folder / "config.json", quantization_config=FORMATS["autofp8"].config)
    assert answer(folder) == answer(wide)
    assert answer(folder, quantization="fp8") == answer(wide, quantization="fp8") != answer(wide)


SPOILERS = {
    "missing": lambda tensors, name: tensors.pop(name),
    "misshapen": lambda tensors, name: tensors.update({name: torch.ones(3, 5)}),
    "integer": lambda tensors, name: tensors.update({name: torch.tensor(1)}),
    "zero": lambda tensors, name: tensors[name].zero_(),
    "negative": lambda tensors, name: tensors[name].neg_(),
    "infinite": lambda tensors, name: tensors[name].fill_(math.inf),
    "nan": lambda tensors, name: tensors[name].view(-1)[-1].fill_(math.nan),
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("autofp8", f"{K_PROJ}.weight_scale"),
        ("autofp8", f"{K_PROJ}.input_scale"),
        ("block", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        ("compressed", K_SCALE),
        ("modelopt", f"{K_PROJ}.k_scale"),
    ],
)
def test_a_bad_scale_is_named(make, name, tensor, fault):
    folder = make(name)
    edit_tensors(folder, lambda tensors: SPOILERS[fault](tensors, tensor))
    with one_line_error(ValueError, tensor):
        load_fp8(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weight: weight[:-1], "config calls for"),
        (lambda weight: weight.to(torch.float8_e5m2), "F8_E5M2"),
        (lambda weight: weight.bfloat16(), "not quantised alike"),
    ],
)
def test_a_bad_weight_is_named(make, change, words):
    folder, name = make("autofp8"), f"{K_PROJ}.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with one_line_error(ValueError, name, words):
        load_fp8(folder)


def _group(**weights):
    return {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8} | weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        *(("block", {"quant_method": name}, name) for name in ("hqq", "quanto", "bitsandbytes")),
        ("block", {"weight_block_size": [64, 64]}, "weight_block_size"),
        ("block", {"fmt": "e5m2"}, "e5m2"),
        ("compressed", _group(type="int"), "8-bit int"),
        ("compressed", _group(num_bits=4), "4-bit float"),
        ("compressed", _group(strategy="group"), "group"),
        ("compressed", {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme"),
        ("compressed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed", {"quantization_config": _group(type="int")}, "8-bit int"),
        ("block", {"quant_method": "modelopt", "quant_algo": "INT8_SQ"}, "INT8_SQ"),
        ("block", {"quant_method": "modelopt", "kv_cache_scheme": "NVFP4"}, "NVFP4"),
    ],
)
def test_another_scheme_is_refused_by_name(make, name, changes, word):
    folder = make(name)
    edit_quantization(folder, **changes)
    with one_line_error(ValueError, word, "not supported"):
        load_fp8(folder)


def test_gguf_is_refused_by_name(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    (tmp_path / "model-Q8_0.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model-Q8_0.gguf"):
        with one_line_error(ValueError, "GGUF", "not supported"):
            load(model)
