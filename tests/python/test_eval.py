"""`octavo eval`."""

import json

import pytest
import torch
from checkpoints import byte_level_tokenizer, edit_json, save_tokenizer
from fp8_checkpoints import FORMATS, save_fp8_model
from fp8_oracle import Oracle
from test_key_bias import make_qwen2
from test_kv_scales import scales_file

from octavo._cli import main

TEXT = "".join(f"The cat {i} sat on {i * i % 97} mats.\nHéllo, 世界!\n" for i in range(40)).strip()
SCORES_ONLY = ["--no-layers", "--no-retrieval"]


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(model, *flags, content=TEXT.encode()):  # noqa: B008
        text, out = tmp_path / "my text.txt", tmp_path / "result.json"
        text.write_bytes(content)
        arguments = ["eval", model, "--text", text, "--json", out, "--device", "cpu", *flags]
        return json.loads(out.read_text()) if main(list(map(str, arguments))) == 0 else None

    return evaluate


def test_the_figures_are_those_of_transformers(wide, tmp_path, evaluate, device):
    folder = tmp_path / "model"
    save_fp8_model(wide, folder, FORMATS["compressed-weights-only"])
    save_tokenizer(folder, byte_level_tokenizer())
    edit_json(folder / "config.json", max_position_embeddings=700)
    flags = ["--device", device, "--dtype", "float16", "--num-tokens", 1000]
    result = evaluate(folder, *SCORES_ONLY, *flags)
    assert "fp8-weights" in result["left_out"]

    start, *tokens = byte_level_tokenizer().encode(TEXT).ids
    windows = [[start, *tokens[:699]], [start, *tokens[699:1000]]]

    def logprobs(cache):
        oracle = Oracle(folder, torch.float32, "none", cache)
        return torch.cat([oracle.logprobs(window[:-1]) for window in windows])

    reference = logprobs("auto")
    for name, cache in [("16-bit", "auto"), ("e4m3-cache", "fp8"), ("e5m2-cache", "fp8_e5m2")]:
        trial, found = logprobs(cache), result["scores"][name]
        for score, rows in [
            (found["overall"], range(1000)),
            (found["by_position"][1], range(512, 699)),
        ]:
            p, q = reference[rows], trial[rows]
            loss = -q[range(len(rows)), [tokens[row] for row in rows]].mean()
            assert score["tokens"] == len(rows)
            assert score["perplexity"] == pytest.approx(loss.exp().item(), rel=0.01)
            divergence = (p.exp() * (p - q)).sum(-1).mean().item()
            assert score["kl_divergence"] == pytest.approx(divergence, rel=0.1, abs=1e-7)
            agreement = (p.argmax(-1) == q.argmax(-1)).float().mean().item()
            assert score["top1_agreement"] == pytest.approx(agreement, abs=0.06)


def test_the_report_has_every_part(model_copy, evaluate, device, capsys):
    make_qwen2(model_copy, {7: 200, 15: -600})
    edit_json(model_copy / "config.json", max_position_embeddings=1024)
    result = evaluate(model_copy, "--device", device)
    assert {*result["scores"], *result["left_out"]} == {
        *("16-bit", "e4m3-cache", "e5m2-cache", "fp8-weights", "fp8-both", "fast-math")
    }
    kl = {name: each["overall"]["kl_divergence"] for name, each in result["scores"].items()}
    assert 0 == kl["16-bit"] < kl["e4m3-cache"] < kl["e5m2-cache"]
    assert 0 < kl["fp8-weights"] < kl["fp8-both"]
    first, biased = result["layer_kl_divergence"]
    assert biased > first
    assert (result["format"], result["format_version"]) == ("octavo-eval", 1)
    assert result["layers_in_16_bits"] == [1]
    assert [each["depth"] for each in result["retrieval"]["fp8-both"]] == [0, 0.25, 0.5, 0.75, 1]
    assert not any(each["found"] for each in result["retrieval"]["16-bit"])
    out = capsys.readouterr().out
    assert all(words in out for words in ("512-1022", "1 (kept in 16 bits)", "missed"))


def test_a_trained_model_finds_planted_facts(hub_model, evaluate):
    flags = ["--max-model-len", 300, "--num-tokens", 299, "--settings", "e4m3-cache", "--no-layers"]
    retrieval = evaluate(hub_model, *flags)["retrieval"]
    for name in ("16-bit", "e4m3-cache"):
        assert sum(each["found"] for each in retrieval[name]) >= 3


def test_scales_and_skipped_layers_reach_the_runs(tiny_model, tmp_path, evaluate):
    def divergence(*flags):
        result = evaluate(tiny_model, *SCORES_ONLY, "--settings", "e4m3-cache", *flags)
        return result["scores"]["e4m3-cache"]["overall"]["kl_divergence"]

    clips = scales_file(tmp_path, lambda content: content["layers"][1].update(v=[1e-9, 1e-9]))
    usual = divergence()
    assert divergence("--kv-scales", clips) > 10 * usual
    assert 0 < divergence("--kv-scales", clips, "--kv-cache-dtype-skip-layers", 1) < 2 * usual
    assert divergence("--kv-cache-dtype-skip-layers", 0, 1) == 0


@pytest.mark.parametrize(("tokens", "says"), [(100, True), (300, False)])
def test_it_says_when_the_text_ends_before_the_window(tiny_model, evaluate, caplog, tokens, says):
    flags = ["--settings", "e4m3-cache", "--max-model-len", 200, "--num-tokens", tokens]
    assert evaluate(tiny_model, *SCORES_ONLY, *flags)
    assert ("of 200 positions are measured" in caplog.text) == says


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        f"\n{TEXT}\n\n".encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blank-lines"],
)
def test_ordinary_variants_of_a_text_give_the_same_result(tiny_model, evaluate, content):
    flags = [*SCORES_ONLY, "--settings", "e4m3-cache"]
    assert (
        evaluate(tiny_model, *flags, content=content)["scores"]
        == evaluate(tiny_model, *flags)["scores"]
    )


@pytest.mark.parametrize(("content", "words"), [(b" \n", "two tokens"), (b"a\ncaf\xe9 ", "line 2")])
def test_an_unusable_text_is_refused(tiny_model, evaluate, capsys, content, words):
    assert evaluate(tiny_model, content=content) is None
    assert words in capsys.readouterr().err


def test_the_report_keeps_the_keys_of_version_1(tiny_model, evaluate):
    result = evaluate(tiny_model, *SCORES_ONLY, "--num-tokens", 100)
    assert set(result) >= {
        *("format", "format_version", "octavo_version", "model", "text", "device", "dtype"),
        *("kv_scales", "layers_in_16_bits", "scores", "layer_kl_divergence", "retrieval"),
        "left_out",
    }
    assert set(result["scores"]["e4m3-cache"]["overall"]) >= {
        *("first_position", "last_position", "tokens", "perplexity", "perplexity_change"),
        *("standard_error", "kl_divergence", "top1_agreement"),
    }
