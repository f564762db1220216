"""Where an FP8 cache's scales come from, what it reports, and the layers that it skips."""

import json
import logging
import random

import numpy as np
import pytest
from checkpoints import CONFIG, edit_json, save_safetensors, tiny_weights, write_json
from fp8_checkpoints import FORMATS, edit_tensors, save_fp8_model
from running import complete, ids, load, one_line_error
from test_accuracy import CASES, save_random_model
from test_key_bias import make_qwen2

from octavo._cache.formats import Fp8Cache
from octavo._cache.scales import from_bounds
from octavo._cli import main
from octavo._core.model import Probe
from octavo._options import EngineOptions
from octavo._source import Source

PROMPT = random.Random(0).choices(range(CONFIG["vocab_size"]), k=100)


def scales_file(folder, edit=lambda content: None):
    layers = [{"k": [1, 1], "v": [1, 1]} for _ in range(2)]
    content = {"format": "octavo-kv-scales", "format_version": 1, "layers": layers}
    edit(content)
    write_json(folder / "scales.json", content)
    return folder / "scales.json"


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def stored_peaks(folder, tokens, device="cpu", **options):
    """[layers, K and V, heads], before scales. A layer with fewer heads repeats them."""
    source = Source(EngineOptions(folder, device=device, skip_tokenizer_init=True, **options))
    formats = Fp8Cache(source).formats("fp8_e4m3")
    probe = Probe(source.spec(), source.device, source.weights, len(tokens))
    probe.run(tokens, formats)
    peaks = [probe.peaks(layer) for layer in source.attention]
    most = max(len(k) for k, _ in peaks)
    return np.array([[np.resize(half, most) for half in layer] for layer in peaks])


@pytest.mark.parametrize("gain", [1e-3, 1, 1e3])
def test_the_default_fits_the_worst_input_at_any_magnitude(model_copy, device, gain):
    """Token i points along row i of V, or of K, which makes that channel as large as it can be."""
    weights = {name: tensor.astype(np.float32) for name, tensor in tiny_weights().items()}
    k, v = (weights[f"model.layers.0.self_attn.{half}_proj.weight"] for half in "kv")
    gains = weights["model.layers.0.input_layernorm.weight"]
    weights["model.embed_tokens.weight"][:64] = np.concatenate([k, v]) * gains
    k *= gain
    v *= gain
    save_safetensors(model_copy / "model.safetensors", weights)
    peaks = stored_peaks(model_copy, list(range(64)), device)
    assert peaks.max() < 448
    assert peaks[0, 1].min() > 448 / 4
    assert peaks[0, 0].min() > 448 / 32  # No input makes all of a key's channels large at once.


@pytest.mark.parametrize("case", ["qwen2-yarn-tied", "qwen3-sharded"])
def test_the_default_allows_for_biases_norms_and_yarn(tmp_path, case):
    save_random_model(CASES[case], tmp_path)
    peaks = stored_peaks(tmp_path, PROMPT)
    assert 448 / 128 < peaks.min() <= peaks.max() < 448


@pytest.mark.parametrize(("query_channel", "mixes"), [(7, True), (3, False)])
def test_keys_are_mixed_unless_biases_make_that_worse(model_copy, query_channel, mixes):
    make_qwen2(model_copy, {7: 30, 23: 30})
    bias = "model.layers.1.self_attn.q_proj.bias"
    edit_tensors(model_copy, lambda tensors: tensors[bias][query_channel::16].fill_(30))
    layers = from_bounds(Source(EngineOptions(model_copy, device="cpu")))
    assert [layer.mixes_keys for layer in layers] == [True, mixes]


def test_answers_do_not_depend_on_earlier_traffic(tiny_model):
    def answers(prompts):
        llm = load(tiny_model, kv_cache_dtype="fp8")
        return [complete(llm, prompt, temperature=0, logprobs=1) for prompt in prompts]

    assert answers(["a", ids(PROMPT)]) == answers([ids(PROMPT), "a"])[::-1]


@pytest.mark.parametrize("has_text", [True, False])
def test_calibration_scales_each_head_by_its_peak(tiny_model, tmp_path, device, caplog, has_text):
    text, out = tmp_path / "text.txt", tmp_path / "out.json"
    text.write_text("the cat sat on the mat, and the dog ate 12 hats. " * 30)
    flags = ["--output", out, "--device", device, *["--text", text] * has_text]
    assert main(["calibrate", str(tiny_model), *map(str, flags)]) == 0
    layers = json.loads(out.read_text())["layers"]
    assert len({scale for layer in layers for scale in layer["k"] + layer["v"]}) > 4

    llm = load(tiny_model, device=device, kv_cache_dtype="fp8", kv_scales=out)
    assert f"KV scales: from {out}, calibrated on {tiny_model}" in caplog.text
    tokens = llm._model.tokenizer.encode([text.read_text()])[0][:256]
    peaks = stored_peaks(tiny_model, tokens, device, kv_scales=out)
    assert peaks == pytest.approx(448 / 4, rel=0.1 if has_text else 0.5)


@pytest.mark.parametrize(("command", "flag"), [("calibrate", "--output"), ("eval", "--json")])
def test_a_result_never_overwrites_the_text(tiny_model, tmp_path, capsys, command, flag):
    text = tmp_path / "text.txt"
    text.write_text("the cat sat on the mat")
    assert main([command, str(tiny_model), "--text", str(text), flag, str(text)]) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert text.read_text() == "the cat sat on the mat"


def test_a_file_wins_over_the_checkpoint(wide, tmp_path):
    save_fp8_model(wide, tmp_path / "model", FORMATS["autofp8"])
    assert stored_peaks(tmp_path / "model", PROMPT).min() > 50
    assert stored_peaks(tmp_path / "model", PROMPT, kv_scales=scales_file(tmp_path)).max() < 10


def test_saturation_is_reported_once_by_layer(tiny_model, tmp_path, device, caplog):
    path = scales_file(tmp_path, lambda content: content["layers"][1].update(v=[1, 1e-9]))
    llm = load(tiny_model, device=device, kv_cache_dtype="fp8", kv_scales=path)
    assert not warnings_in(caplog)
    complete(llm, ids(PROMPT), max_tokens=1)
    (k0, v0), (k1, v1) = llm._model.engine.saturated()
    assert (k0, v0, k1) == (0, 0, 0)
    assert v1 == pytest.approx(len(PROMPT) * 16, abs=2)
    complete(llm, "the cat")
    (warning,) = warnings_in(caplog)
    assert "(layer 1 V: 50.0" in warning or "(layer 1 V: 49.9" in warning
    assert "octavo calibrate" in warning


def test_the_server_reports_saturation(tiny_model, tmp_path):
    from serving import COMPLETIONS, serve

    path = scales_file(tmp_path, lambda content: content["layers"][0].update(k=[1e-9, 1]))
    flags = ["--kv-cache-dtype", "fp8", "--kv-scales", path, "--log-interval", 0.05]
    with serve(tiny_model, *flags) as server:
        server.ask(COMPLETIONS, {"prompt": "the cat"})
        server.logged(r"clipped numbers .*layer 0 K")


def test_the_default_saturates_nothing_in_a_real_model(real_weights, device, caplog):
    llm = load(real_weights, device=device, kv_cache_dtype="fp8", skip_tokenizer_init=True)
    complete(llm, ids(PROMPT), max_tokens=1)
    assert not np.any(llm._model.engine.saturated())
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda content: content.pop("format"), ["not a file of KV scales"]),
        (lambda content: content.update(format_version=2), ["format_version", "version 1"]),
        (lambda content: content.pop("format_version"), ["format_version is missing"]),
        (lambda content: content.update(format_version=True), ["format_version", "true"]),
        (lambda content: content["layers"].pop(), ["2 layers"]),
        (lambda content: content["layers"][1].update(k=[1]), ["layer 1", "2 scales"]),
        (lambda content: content["layers"][1].update(v=[1, 0]), ["v of layer 1", "0"]),
        (lambda content: content["layers"][0].update(k=[1e99, 1]), ["k of layer 0"]),
        (lambda content: content["layers"][0].update(k=[np.nan, 1]), ["k of layer 0", "nan"]),
    ],
)
def test_a_bad_file_is_refused(tiny_model, tmp_path, edit, words):
    with one_line_error(ValueError, "scales.json", *words):
        load(tiny_model, kv_cache_dtype="fp8", kv_scales=scales_file(tmp_path, edit))


def test_scales_need_their_file_and_an_fp8_cache(tiny_model, tmp_path):
    with one_line_error(FileNotFoundError, "absent.json", "octavo calibrate"):
        load(tiny_model, kv_cache_dtype="fp8", kv_scales=tmp_path / "absent.json")
    with one_line_error(ValueError, "kv_scales", "kv_cache_dtype"):
        load(tiny_model, kv_scales=scales_file(tmp_path))


@pytest.mark.parametrize("layers", [[1], ["1"], "1", ["sliding_window"]], ids=str)
def test_skipped_layers_keep_16_bits(model_copy, caplog, layers):
    kinds = ["full_attention", "sliding_attention"]
    edit_json(model_copy / "config.json", architectures=["MistralForCausalLM"], layer_types=kinds)

    def cache_bytes(**options):
        return load(model_copy, **options)._model.engine.info().cache_bytes

    assert (
        cache_bytes(kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=layers) == 0.75 * cache_bytes()
    )
    assert "skipped layers keep a float16 cache (1), which leaves 67%" in caplog.text


@pytest.mark.parametrize(
    ("cache", "words"), [("auto", "has no effect"), ("fp8", "no sliding_window layer")]
)
def test_start_up_says_when_there_is_nothing_to_skip(tiny_model, caplog, cache, words):
    load(tiny_model, kv_cache_dtype=cache, kv_cache_dtype_skip_layers="sliding_window")
    assert words in caplog.text


def test_skipping_every_layer_gives_the_16_bit_answer(tiny_model):
    def answer(**options):
        return complete(load(tiny_model, **options), ids(PROMPT), temperature=0, logprobs=1)

    assert answer(kv_cache_dtype="fp8", kv_cache_dtype_skip_layers="0,1") == answer()


@pytest.mark.parametrize("layers", [[2], [-1], ["first"], [0.5]], ids=str)
def test_a_layer_that_the_model_lacks_is_refused(tiny_model, layers):
    with one_line_error(ValueError, "kv_cache_dtype_skip_layers", str(layers[0])):
        load(tiny_model, kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=layers)
