"""Start-up: files, options, what is reported and what is refused."""

import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import (
    CONFIG,
    edit_json,
    save_safetensors,
    save_tokenizer,
    sentencepiece_tokenizer,
    tiny_weights,
    write_json,
)
from running import complete, ids, load, one_line_error, run_python, wait_until_idle

from octavo import SamplingParams, _core, _device
from octavo._checkpoint import weight_files
from octavo._checkpoint.weights import open_weights

NORM = "model.norm.weight"


def answer(llm):
    return complete(llm, "the cat", temperature=0, logprobs=1, ignore_eos=True)


def shard(folder):
    (folder / "model.safetensors").unlink()
    weights = tiny_weights()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_safetensors(folder / file, {n: weights[n] for n in weights if files[n] == file})
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    return files


def test_shards_load_like_one_file(tiny_model, model_copy):
    shard(model_copy)
    assert answer(load(model_copy)) == answer(load(tiny_model))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file(model_copy, file):
    (model_copy / file).unlink()
    with one_line_error(FileNotFoundError, f"has no {file}", "download the whole model"):
        load(model_copy)


def test_a_missing_shard(model_copy):
    shard(model_copy)
    (model_copy / "part-1.safetensors").unlink()
    with one_line_error(FileNotFoundError, "part-1.safetensors"):
        load(model_copy)


@pytest.mark.parametrize(
    ("file", "words"), [("../other.safetensors", "inside"), ("part-0.safetensors", "is not in")]
)
def test_a_wrong_index(model_copy, file, words):
    files = shard(model_copy) | {NORM: file}
    write_json(model_copy / "model.safetensors.index.json", {"weight_map": files})
    with one_line_error(ValueError, NORM, words):
        load(model_copy)


@pytest.mark.parametrize("length", [0, 5, 100, 50_000, -1])
def test_cut_off_weights(model_copy, length):
    path = model_copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with one_line_error(ValueError, "model.safetensors is cut off", "download it again"):
        load(model_copy)


@pytest.mark.parametrize(
    ("file", "contents", "words"),
    [
        ("model.safetensors", b"version 1\noid sha256:0\n", "git lfs pull"),
        ("model.safetensors", b"<!DOCTYPE html>", "damaged"),
        ("model.safetensors", bytes(64), "damaged"),
        ("tokenizer.json", b'{"version": "1.0", "trunc', "download it again"),
        ("generation_config.json", b'{"top_p": 7}', "top_p"),
    ],
)
def test_something_else_in_a_files_place(model_copy, file, contents, words):
    (model_copy / file).write_bytes(contents)
    with one_line_error(ValueError, file, words):
        load(model_copy)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [65]},
        {"shape": [-8, -8]},
        {"shape": [32, 2]},
        {"data_offsets": [0, 128]},
        {"data_offsets": [-128, 0]},
        {"data_offsets": None},
        {"dtype": "I16"},
    ],
)
def test_a_wrong_header_entry(model_copy, change):
    path = model_copy / "model.safetensors"
    save_safetensors(path, tiny_weights(), lambda header: header[NORM].update(change))
    with one_line_error(ValueError, "model."):
        load(model_copy)


def test_a_missing_tensor(model_copy):
    save_safetensors(model_copy / "model.safetensors", tiny_weights(), lambda h: h.pop(NORM))
    with one_line_error(ValueError, NORM):
        load(model_copy)


def test_paths_that_are_not_models(tiny_model, tmp_path):
    with one_line_error(FileNotFoundError, "no folder", "hub name"):
        load(str(tmp_path / "absent"))
    with one_line_error(NotADirectoryError, "folder that holds config.json"):
        load(tiny_model / "model.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_open(model_copy):
    llm = load(model_copy)
    opened = [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    assert model_copy.resolve() / "model.safetensors" not in opened
    assert answer(llm).token_ids


def overwrite(path):
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(0, 0))  # The clock may not have ticked since the file was made.


CHANGES = {
    "truncated": lambda path: os.truncate(path, 60_000),
    "overwritten": overwrite,
    "replaced": lambda path: Path(shutil.copy(path, path.with_name("new"))).replace(path),
}


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_it_loads(model_copy, device, monkeypatch, change, cache):
    def open_and_change(files):
        tensors = open_weights(files)
        CHANGES[change](model_copy / "model.safetensors")
        return tensors

    monkeypatch.setattr(weight_files, "open_weights", open_and_change)
    with one_line_error(ValueError, "model.safetensors changed while"):
        load(model_copy, device=device, kv_cache_dtype=cache)


def test_dummy_weights_need_only_the_config(tmp_path, device):
    write_json(tmp_path / "config.json", CONFIG)
    llm = load(tmp_path, device=device, load_format="dummy", skip_tokenizer_init=True)
    output = complete(llm, ids([5, 6]), logprobs=0, ignore_eos=True)
    assert (len(output.token_ids), output.text) == (16, "")
    assert -1000 < output.cumulative_logprob < 0
    for prompt, params in [("text", {}), (ids([5]), {"stop": "x"})]:
        with one_line_error(ValueError, "needs a tokenizer", "skip_tokenizer_init"):
            complete(llm, prompt, **params)


def test_another_tokenizer(tiny_model, tmp_path):
    save_tokenizer(tmp_path, sentencepiece_tokenizer())
    (output,) = load(tiny_model, tokenizer=tmp_path).generate("the cat", use_tqdm=False)
    assert output.prompt_token_ids == sentencepiece_tokenizer().encode("the cat").ids


def test_start_up_names_the_kernels_and_the_cache(tiny_model, device, caplog):
    info = load(tiny_model, device=device, kv_cache_dtype="fp8")._model.engine.info()
    assert info.kernels.startswith(device)
    assert f"kernels: {info.kernels} on {info.device_name}" in caplog.text
    assert "cache: fp8_e4m3, 256.0 KiB for 2,048 tokens" in caplog.text
    assert ("no CUDA" in caplog.text) == (not _core.built_with_cuda())


def test_start_up_explains_what_has_no_effect(tiny_model, caplog):
    load(tiny_model, trust_remote_code=True)
    assert "no model's code is ever run" in caplog.text


def test_start_up_says_whether_fast_math_runs(tiny_model, device, caplog):
    llm = load(tiny_model, device=device, kv_cache_dtype="fp8", attention_math="fast")
    on_hopper = "wgmma" in caplog.text
    assert ("with fast math" in caplog.text) == on_hopper
    assert ("attention is exact" in caplog.text) != on_hopper
    assert complete(llm, ids(range(40)), max_tokens=3, ignore_eos=True).finish_reason == "length"


def test_start_up_can_be_silenced(tiny_model, caplog):
    with caplog.at_level(logging.WARNING, "octavo"):
        caplog.handler.setLevel(logging.NOTSET)
        load(tiny_model)
    assert not caplog.records


def test_float32_runs_as_bfloat16(tiny_model, model_copy, caplog):
    weights = {name: tensor.astype(np.float32) for name, tensor in tiny_weights().items()}
    save_safetensors(model_copy / "model.safetensors", weights)
    edit_json(model_copy / "config.json", torch_dtype=None)
    assert answer(load(model_copy)) == answer(load(tiny_model, dtype="bfloat16"))
    assert "float32: it runs as bfloat16" in caplog.text


def test_old_prefixes_do_not_fill_the_hosts_memory(tiny_model):
    mib_pages = {"hidden_size": 16, "head_dim": 256, "num_hidden_layers": 32}
    options = {"load_format": "dummy", "num_gpu_blocks_override": None, "max_num_seqs": 2}
    llm = load(tiny_model, hf_overrides=mib_pages, **options)
    prompts = [ids([token] * 16) for token in range(300)]
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    wait_until_idle(llm)
    assert 256 <= llm._model.engine.stats().cached_pages <= 256 + 2


@pytest.mark.parametrize("fp8", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_fp8_holds_twice_the_tokens_in_the_same_memory(tiny_model, device, fp8):
    def info(cache, pages):
        options = {"kv_cache_dtype": cache, "num_gpu_blocks_override": pages}
        return load(tiny_model, device=device, **options)._model.engine.info()

    wide, narrow = info("auto", 100), info(fp8, 200)
    assert narrow.cache_bytes == wide.cache_bytes
    assert narrow.token_capacity == 2 * wide.token_capacity


@pytest.mark.parametrize(
    "options",
    [
        {"num_gpu_blocks_override": 2**26, "hf_overrides": {"num_hidden_layers": 64}},
        {"num_gpu_blocks_override": None, "gpu_memory_utilization": 1e-9},
        {
            "hf_overrides": {"hidden_size": 2**14, "head_dim": 16, "num_hidden_layers": 4096}
            | {"intermediate_size": 2**16}
        },
    ],
    ids=["cache", "share", "weights"],
)
def test_too_little_memory(tiny_model, device, options):
    with one_line_error(MemoryError):
        load(tiny_model, device=device, load_format="dummy", **options)


@pytest.mark.parametrize(
    "option",
    [
        {"quantization": "awq"},
        {"quantization": "bitsandbytes"},
        {"tensor_parallel_size": 3},
        {"dtype": "float32"},
        {"kv_cache_dtype": "int8"},
        {"load_format": "gguf"},
        {"device": "tpu"},
        {"block_size": 0},
        {"max_num_seqs": 2.5},
        {"max_num_batched_tokens": 2**40},
        {"max_model_len": 257},
        {"gpu_memory_utilization": 90},
        {"enable_prefix_caching": "no"},
        {"hf_overrides": "{}"},
        {"revision": "main"},
    ],
    ids=str,
)
def test_options_are_refused_by_name(tiny_model, option):
    with one_line_error(ValueError, *option):
        load(tiny_model, **option)


def test_more_positions_than_an_int_holds(tiny_model):
    with one_line_error(ValueError, "max_model_len"):
        load(tiny_model, hf_overrides={"rope_scaling": {"type": "linear", "factor": 1e9}})


def test_unknown_options(tiny_model):
    with one_line_error(TypeError, "enable_lora is not supported"):
        load(tiny_model, enable_lora=True)
    with one_line_error(TypeError, "did you mean max_model_len"):
        load(tiny_model, max_model_length=64)


def test_an_unusable_gpu_is_an_error_unless_the_cpu_is_asked_for(tiny_model, monkeypatch):
    def unusable():
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(_core, "cuda_device_count", unusable)
    with one_line_error(RuntimeError, "too old", '"cpu"'):
        load(tiny_model, device="auto")
    assert answer(load(tiny_model, device="cpu")).token_ids


@pytest.mark.parametrize(("built", "words"), [(True, "no GPU"), (False, "build has no CUDA")])
def test_without_a_gpu(monkeypatch, built, words):
    monkeypatch.setattr(_core, "cuda_device_count", lambda: 0)
    monkeypatch.setattr(_core, "built_with_cuda", lambda: built)
    assert _device.choose_device("auto") == "cpu"
    with one_line_error(RuntimeError, words, '"cpu"'):
        _device.choose_device("cuda")


@pytest.mark.parametrize("place", ["cu13/lib/libcublasLt.so.13", "cublas/lib/libcublasLt.so.12"])
def test_the_cuda_extras_cublaslt_is_preloaded(tmp_path, monkeypatch, place):
    library = tmp_path / "nvidia" / place
    library.parent.mkdir(parents=True)
    library.touch()
    (tmp_path / "nvidia/__init__.py").touch()
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_core, "cuda_device_count", lambda: 1)
    opened = []
    monkeypatch.setattr(_device.ctypes, "CDLL", opened.append)
    assert _device.choose_device("auto") == "cuda"
    assert opened == [str(library)]


def test_imports_stay_light(tiny_model):
    script = """
import sys, octavo.attention
assert not {"tokenizers", "huggingface_hub", "jinja2", "tqdm"} & sys.modules.keys()
llm = octavo.LLM(sys.argv[1], device="cpu", num_gpu_blocks_override=16)
llm.chat([{"role": "user", "content": "hi"}])
assert not {"torch", "transformers", "numpy", "huggingface_hub"} & sys.modules.keys()
"""
    status, out, err = run_python("-c", script, tiny_model)
    assert (status, out) == (0, ""), err
    assert "octavo: kernels: cpu" in err
    assert "Generating: 100%" in err
