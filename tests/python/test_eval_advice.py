"""The advice that ends `octavo eval`, on tiny models where the right answer is known."""

import dataclasses
import json
import math
import shlex
import statistics
import string

import pytest
from checkpoints import BOS, byte_level_tokenizer, edit_json, save_tokenizer
from fp8_checkpoints import FORMATS, edit_tensors, save_fp8_model
from running import complete, ids, load
from test_eval import SCORES_ONLY, TEXT
from test_eval import evaluate as evaluate
from test_kv_scales import scales_file

from octavo import LLM, SamplingParams
from octavo._cache.scales import from_bounds, write_file
from octavo._cli import _parse
from octavo._cli.flags import MODEL_FLAGS, engine_options
from octavo._options import EngineOptions
from octavo._quality.advice import Advice
from octavo._quality.serve_flags import serve_flags
from octavo._quality.summary import summarize
from octavo._quality.text import Encoder
from octavo._quality.verdicts import Interval, ScalesVerdict
from octavo._source import Source

E4M3 = [*SCORES_ONLY, "--settings", "e4m3-cache"]


def default_scales(model, path):
    write_file(path, from_bounds(Source(EngineOptions(model, device="cpu"))))
    return path


def absurd_scales(folder):
    """They clip every key and value to nothing."""
    layers = [{"k": [1e-9] * 2, "v": [1e-9] * 2}] * 2
    return scales_file(folder, lambda content: content.update(layers=layers))


def own_text(model):
    """Eight windows that the model wrote: random weights predict no other text, harmed or not."""
    llm, tokenizer = load(model), byte_level_tokenizer()
    capitals = {tokenizer.token_to_id(letter): 100 for letter in string.ascii_uppercase}
    return "".join(
        complete(llm, ids([BOS]), max_tokens=255, logit_bias=capitals, seed=seed).text
        for seed in range(8)
    )


def verdicts(result):
    return {name: each["verdict"] for name, each in result["advice"]["settings"].items()}


def test_absurd_scales_lose_and_are_not_advised(tiny_model, tmp_path, evaluate, capsys):
    flags = ["--kv-scales", absurd_scales(tmp_path), "--threshold", 10]
    result = evaluate(tiny_model, *E4M3, *flags, content=own_text(tiny_model).encode())
    advice = result["advice"]
    assert advice["scales_file"]["verdict"] == "worse"
    assert verdicts(result) == {"e4m3-cache": "outside", "e4m3-cache/default-scales": "within"}
    assert advice["serve_flags"] == ["--kv-cache-dtype", "fp8_e4m3"]
    file, default = (
        each["scores"]["e4m3-cache"]["overall"] for each in (result, result["default_scales"])
    )
    assert advice["scales_file"]["kl_difference"]["estimate"] == pytest.approx(
        file["kl_divergence"] - default["kl_divergence"]
    )
    assert advice["scales_file"]["perplexity_change"]["estimate"] == pytest.approx(
        file["perplexity"] / default["perplexity"] - 1
    )
    out = capsys.readouterr().out
    assert all(words in out for words in ("within 10% of", "Not within it", "file loses"))


def test_the_default_in_a_file_makes_no_difference(tiny_model, tmp_path, evaluate, capsys):
    path = default_scales(tiny_model, tmp_path / "same.json")
    advice = evaluate(tiny_model, *SCORES_ONLY, "--kv-scales", path, "--threshold", 20)["advice"]
    assert advice["scales_file"]["verdict"] == "same"
    assert advice["recommended"] == "fp8-both/default-scales"
    assert "makes no difference" in capsys.readouterr().out


def test_the_default_scales_stand_apart_and_equal_a_run_without_the_file(
    model_copy, tmp_path, evaluate
):
    edit_json(model_copy / "config.json", max_position_embeddings=1024)
    flags = ["--no-layers", "--num-tokens", 300, "--kv-cache-dtype-skip-layers", 0]
    without = evaluate(model_copy, *flags)
    result = evaluate(model_copy, *flags, "--kv-scales", absurd_scales(tmp_path))
    default, cached = result["default_scales"], ["e4m3-cache", "e5m2-cache", "fp8-both"]
    for part in ("scores", "retrieval"):
        assert list(result[part]) == list(without[part])
        assert default[part] == {name: without[part][name] for name in cached}
        assert all(result[part][name] != without[part][name] for name in cached)
    assert default["kv_scales"] == without["kv_scales"] != result["kv_scales"]
    assert (without["default_scales"], without["advice"]["scales_file"]) == (None, None)


def test_it_says_why_a_file_is_not_judged(tiny_model, tmp_path, evaluate, capsys):
    flags = ["--settings", "fp8-weights", "--kv-scales", absurd_scales(tmp_path)]
    result = evaluate(tiny_model, *SCORES_ONLY, *flags, "--num-tokens", 100)
    assert (result["default_scales"], result["advice"]["scales_file"]) == (None, None)
    assert "default-scales is left out: no setting with an FP8 cache" in capsys.readouterr().out


@pytest.mark.parametrize("stored", [1e-9, 0], ids=["clipping", "refused"])
def test_a_file_replaces_a_checkpoints_bad_scales(wide, tmp_path, evaluate, stored):
    def spoil(tensors):
        for name in tensors:
            if name.endswith((".k_scale", ".v_scale")):
                tensors[name].fill_(stored)

    folder = tmp_path / "fp8"
    save_fp8_model(wide, folder, FORMATS["autofp8"])
    save_tokenizer(folder, byte_level_tokenizer())
    edit_tensors(folder, spoil)
    path = default_scales(folder, tmp_path / "good.json")
    result = evaluate(folder, *E4M3, "--kv-scales", path, "--threshold", 50)
    assert result["advice"]["serve_flags"][-2:] == ["--kv-scales", str(path)]
    if stored:
        assert result["advice"]["scales_file"]["verdict"] == "better"
    else:
        assert result["advice"]["scales_file"] is None
        assert "must be positive" in result["left_out"]["default-scales"]


@pytest.mark.parametrize("has_longrope", [False, True], ids=["plain", "longrope"])
def test_the_advised_command_runs_what_was_measured(tiny_model, evaluate, capsys, has_longrope):
    flags = ["--dtype", "bfloat16", "--kv-cache-dtype-skip-layers", 1, "--threshold", "20%"]
    overrides = {"max_position_embeddings": 1200, "rope_theta": 50}
    if has_longrope:
        pairs = (
            Source(EngineOptions(tiny_model, device="cpu")).config.outline.ropes[0].head_dim // 2
        )
        rope = {"rope_type": "longrope", "short_factor": [1] * pairs, "long_factor": [4] * pairs}
        overrides["rope_scaling"] = rope | {"original_max_position_embeddings": 1150}
        flags += ["--max-model-len", 1150]
    flags += ["--hf-overrides", json.dumps(overrides)]
    result = evaluate(tiny_model, *SCORES_ONLY, *flags, "--num-tokens", 1100)
    assert result["advice"]["recommended"] == "fp8-both"
    *_, command, contexts, activations = capsys.readouterr().out.splitlines()
    allowed = "1,150" if has_longrope else "1,200"
    assert contexts == f"It allows contexts of {allowed} tokens, but only 1,101 were measured."
    assert "measure again on your GPU" in activations
    program, *arguments = shlex.split(command)
    assert [program, *arguments[:2]] == ["octavo", "serve", str(tiny_model)]

    options = engine_options(_parse(arguments), device="cpu", num_gpu_blocks_override=128)
    (window,) = Encoder(Source(options)).windows(TEXT, 1200, 1100)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = LLM(**vars(options)).generate(ids(window), params, use_tqdm=False)
    logprobs = [output.prompt_logprobs[i][window[i]].logprob for i in range(1, len(window))]
    served = math.exp(-statistics.fmean(logprobs))
    assert served == pytest.approx(result["scores"]["fp8-both"]["overall"]["perplexity"], rel=1e-5)


def test_the_advised_flags_repeat_every_flag_that_picks_the_model():
    arguments = ["owner/name", "--tokenizer", "owner/other", "--revision", "a", "--dtype", "half"]
    arguments += ["--tokenizer-revision", "b", "--download-dir", "my models"]
    arguments += ["--hf-overrides", '{"rope_theta": 50}', "--max-model-len", "2K"]
    arguments += ["--kv-scales", "my.json", "--kv-cache-dtype-skip-layers", "3", "sliding_window"]
    measured = engine_options(_parse(["eval", *arguments, "--text", "text.txt"]))
    unset = {name for name in MODEL_FLAGS if f"--{name.replace('_', '-')}" not in arguments}
    assert unset == {"device", "trust_remote_code"}

    flags = serve_flags(measured, "fp8_e4m3", quantize=True, fast_math=True)
    assert engine_options(_parse(["serve", "owner/name", *flags])) == dataclasses.replace(
        measured, kv_cache_dtype="fp8_e4m3", quantization="fp8", attention_math="fast"
    )


@pytest.mark.parametrize(
    ("verdict", "flags", "says"),
    [
        ("worse", ["--kv-cache-dtype", "fp8_e4m3", "--kv-scales", "my.json"], True),
        ("better", ["--kv-cache-dtype", "fp8_e4m3"], True),
        ("better", ["--kv-cache-dtype", "fp8_e4m3", "--kv-scales", "my.json"], False),
        ("worse", ["--kv-cache-dtype", "fp8_e4m3"], False),
        ("undecided", ["--kv-cache-dtype", "fp8_e4m3", "--kv-scales", "my.json"], False),
        ("better", ["--quantization", "fp8"], False),
    ],
)
def test_it_says_when_it_advises_the_scales_that_lost(verdict, flags, says):
    interval = Interval(0, -1, 1)
    advice = Advice(
        threshold=0.01,
        confidence=0.95,
        tokens=4096,
        longest_window=1025,
        blocks=4,
        blocks_are_whole_windows=True,
        settings={},
        scales_file=ScalesVerdict("e4m3-cache", verdict, interval, interval),
        recommended="e4m3-cache",
        serve_flags=flags,
    )
    *_, last = summarize(advice, "owner/name", "cuda", max_model_len=1025)
    assert last.startswith("It has the scales that lost" if says else "  octavo serve")


@pytest.mark.parametrize(("length", "says"), [(257, False), (258, True)])
def test_it_doubts_the_intervals_of_under_four_windows(model_copy, evaluate, capsys, length, says):
    edit_json(model_copy / "config.json", max_position_embeddings=length)
    advice = evaluate(model_copy, *E4M3, "--num-tokens", 1024)["advice"]
    assert (advice["blocks"], advice["longest_window"]) == (4, length)
    assert advice["blocks_are_whole_windows"] != says
    assert ("too narrow: read more text" in capsys.readouterr().out) == says


def test_one_scored_token_gets_a_report(tiny_model, tmp_path, evaluate):
    result = evaluate(tiny_model, "--kv-scales", absurd_scales(tmp_path), content=b"a")
    assert (result["advice"]["tokens"], result["advice"]["recommended"]) == (1, None)
    json.dumps(result, allow_nan=False)


def test_a_threshold_inside_the_interval_is_undecided(tiny_model, evaluate, capsys):
    change = evaluate(tiny_model, *E4M3)["advice"]["settings"]["e4m3-cache"]["perplexity_change"]
    inside = (abs(change["estimate"]) + max(-change["low"], change["high"])) / 2
    advice = evaluate(tiny_model, *E4M3, "--threshold", 100 * inside)["advice"]
    found = advice["settings"]["e4m3-cache"]
    assert (found["verdict"], advice["recommended"]) == ("undecided", None)
    assert found["tokens_to_decide"] >= 2 * advice["tokens"]
    out = capsys.readouterr().out
    assert f"about {found['tokens_to_decide']:,} tokens in all" in out
    assert out.endswith("none is advised.\n")


def test_too_little_text_decides_nothing(tiny_model, tmp_path, evaluate, capsys):
    flags = ["--num-tokens", 1023, "--kv-scales", absurd_scales(tmp_path)]
    result = evaluate(tiny_model, *E4M3, *flags)
    advice = result["advice"]
    assert {*verdicts(result).values(), advice["scales_file"]["verdict"]} == {"undecided"}
    assert advice["settings"]["e4m3-cache"]["perplexity_change"]["high"] is None
    assert advice["serve_flags"] is None
    assert "1,023 tokens are too few for error bars, which need 1,024" in capsys.readouterr().out


def test_a_cache_that_saves_nothing_is_not_advised(tiny_model, evaluate):
    result = evaluate(tiny_model, *E4M3, "--kv-cache-dtype-skip-layers", 0, 1)
    assert verdicts(result) == {"e4m3-cache": "within"}
    assert result["advice"]["recommended"] is None


def test_a_run_that_compares_nothing_still_succeeds(tiny_model, evaluate):
    result = evaluate(tiny_model, *SCORES_ONLY, "--settings", "fast-math")
    assert (verdicts(result), result["advice"]["recommended"]) == ({}, None)


@pytest.mark.parametrize("threshold", ["0", "100", "nan", "inf", "0,5", "%"])
def test_a_bad_threshold_is_refused(tiny_model, evaluate, capsys, threshold):
    with pytest.raises(SystemExit):
        evaluate(tiny_model, "--threshold", threshold)
    assert "is not a percentage" in capsys.readouterr().err
