"""Speculative decoding: its options, its drafts against PyTorch's, and what it reports."""

import logging
import random

import pytest
import torch
from checkpoints import edit_json, write_json
from draft_heads import Eagle3, Mtp
from families import CASES, save_family
from fp8_checkpoints import FORMATS as FP8_FORMATS
from fp8_checkpoints import quantize
from narrow_checkpoints import FORMATS, save_narrow_model
from running import complete, ids, load, one_line_error
from safetensors.torch import load_file, save_file
from test_accuracy import Case, reference_logprobs, save_random_model
from transformers import AutoConfig

from octavo import EngineArgs, SamplingParams, StructuredOutputsParams
from octavo._core import engine as native

DEPTH = 3
FIXED = {"num_speculative_tokens": DEPTH, "adaptive": False}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3} | FIXED


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_random_model(Case("llama", {"num_hidden_layers": 7, "intermediate_size": 256}, {}), folder)
    return folder


def drafts_of(llm, allowed):
    """(the tokens before it, its depth, the draft, the allowed tokens), over greedy requests.

    Two tokens are allowed, so that even a random drafter gets deep; in every other request, all.
    """
    engine, draw = llm._model.engine, random.Random(0)
    texts = [draw.choices(range(512), k=length) for length in (1, 9, 45, 20, 3, 31)]
    engine.add(
        [
            native.Request(
                id=i,
                prompt=text,
                seed=0,
                max_tokens=16,
                temperature=0,
                allowed_token_ids=allowed(i),
            )
            for i, text in enumerate(texts)
        ]
    )
    found, running = [], len(texts)
    while running:
        for event in engine.poll(60):
            if event.draft is not None:
                found.append(
                    (tuple(texts[event.id]), event.draft_depth, event.draft, allowed(event.id))
                )
            texts[event.id].append(event.token)
            running -= event.finish_reason is not None
    return found


def check_drafts(folder, config, logits_of, device, tokens=range(512), **options):
    """Each draft must be the oracle's likeliest token, or tie with it within rounding."""
    llm = load(
        folder,
        device=device,
        dtype="float16",  # Its cache rounds less than BF16's.
        skip_tokenizer_init=True,
        speculative_config=config | FIXED,
        max_num_batched_tokens=28,
        **options,
    )
    drafts = drafts_of(llm, lambda i: None if i % 2 else list(tokens[i : i + 2]))
    gaps = []
    for before, depth, draft, allowed in drafts:
        logits = logits_of(before, depth)
        gaps.append(float(logits[allowed or slice(None)].max() - logits[draft]))
    assert len(drafts) > 50 and {depth for _, depth, _, _ in drafts} == set(range(DEPTH))
    assert max(gaps) < (0.01 if device == "cpu" else 0.05)


def test_a_draft_model_proposes_what_it_would_say(llama, tmp_path, device):
    save_random_model(Case("mistral", {"sliding_window": 11, "hidden_size": 64}, {}), tmp_path)
    config = {"model": str(tmp_path)}
    check_drafts(
        llama, config, lambda text, _: reference_logprobs(tmp_path, torch.float32, text)[-1], device
    )


@pytest.mark.parametrize(
    ("as_speculators", "norm", "ranks"),
    [(False, None, 1), (True, None, 1), (False, "fc_norm", 2), (True, "norm_before_fc", 1)],
)
def test_an_eagle3_head_proposes_what_pytorch_does(
    llama, tmp_path, as_speculators, norm, ranks, device, monkeypatch
):
    monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    head = Eagle3(llama, tmp_path / "head", as_speculators=as_speculators, norm=norm)
    config = {"method": "eagle3", "model": tmp_path / "head"}
    check_drafts(
        llama, config, head.logits, device, head.tokens.tolist(), tensor_parallel_size=ranks
    )


def test_a_head_is_known_without_a_method_and_under_other_keys(llama, tmp_path):
    head = Eagle3(llama, tmp_path / "head", as_speculators=False)
    head.taps = [1, 3, 6]
    edit_json(
        tmp_path / "head/config.json",
        model_type="qwen3",
        spec_config={"target_layer_ids": [0, 2, 5]},
    )
    check_drafts(llama, {"model": tmp_path / "head"}, head.logits, "cpu", head.tokens.tolist())


@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3.5", 1), ("qwen3.5", 2), ("qwen3.5-moe", 1), ("qwen3-next", 1)]
)
def test_an_mtp_layer_proposes_what_pytorch_does(tmp_path, family, ranks, device, monkeypatch):
    if device == "cuda" and family != "qwen3.5":
        pytest.skip("a GPU's rounding may change a token's experts")
    monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    save_family(CASES[family], tmp_path)
    check_drafts(
        tmp_path, {"method": "mtp"}, Mtp(tmp_path).logits, device, tensor_parallel_size=ranks
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_mtp_layer_may_draft_with_an_output_head_in_fp8(tmp_path, is_tied, device):
    case = CASES["qwen3.5"]
    save_family(case._replace(config=case.config | {"tie_word_embeddings": is_tied}), tmp_path)
    Mtp(tmp_path)
    wide, narrow = (
        load(
            tmp_path,
            device=device,
            dtype="float16",
            skip_tokenizer_init=True,
            speculative_config={"method": "mtp", "quantization": quantization} | FIXED,
        )
        for quantization in (None, "fp8")
    )
    sizes = [llm._model.engine.info().weight_bytes for llm in (wide, narrow)]
    assert sizes[1] - sizes[0] >= 512 * AutoConfig.from_pretrained(tmp_path).hidden_size
    usual, rounded = (
        {(text, depth): draft for text, depth, draft, _ in drafts_of(llm, lambda _: None)}
        for llm in (wide, narrow)
    )
    both = usual.keys() & rounded.keys()
    assert len(both) > 30 and sum(usual[key] == rounded[key] for key in both) > 0.8 * len(both)
    with pytest.raises(ValueError, match=r"quantization must be .*fp8"):
        load(tmp_path, speculative_config={"method": "mtp", "quantization": "awq"})


def test_an_output_head_that_is_stored_in_fp8_is_not_copied(tmp_path):
    case = CASES["qwen3.5"]
    save_family(case._replace(config=case.config | {"tie_word_embeddings": False}), tmp_path)
    Mtp(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"], tensors["lm_head.weight_scale"] = quantize(
        tensors["lm_head.weight"].float(), "row"
    )
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=FP8_FORMATS["compressed"].config)
    llms = (
        load(tmp_path, skip_tokenizer_init=True, speculative_config={"method": "mtp"} | more)
        for more in ({}, {"quantization": "fp8"})
    )
    assert len({llm._model.engine.info().weight_bytes for llm in llms}) == 1


def test_a_quantised_model_may_keep_its_mtp_layer_wide_in_a_file_of_its_own(tmp_path):
    wide, packed = tmp_path / "wide", tmp_path / "packed"
    save_family(CASES["qwen3-next"], wide, as_published=False)
    save_narrow_model(wide, packed, FORMATS["awq"])
    Mtp(wide)
    layer = {n: t for n, t in load_file(wide / "model.safetensors").items() if n.startswith("mtp.")}
    save_file(layer, packed / "model_mtp.safetensors")
    files = dict.fromkeys(load_file(packed / "model.safetensors"), "model.safetensors")
    files |= dict.fromkeys(layer, "model_mtp.safetensors")
    write_json(packed / "model.safetensors.index.json", {"weight_map": files})

    plain, drafted = (
        load(packed, skip_tokenizer_init=True, speculative_config=each)
        for each in (None, {"method": "mtp"} | FIXED)
    )
    params = {"seed": 0, "max_tokens": 40, "allowed_token_ids": [7, 8], "logprobs": 1}
    assert complete(drafted, ids([5, 6]), **params) == complete(plain, ids([5, 6]), **params)
    assert drafted._model.engine.stats().accepted_drafts[0] > 0


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 4, "frequency_penalty": 0.3},
        {"stop": ["at", "e "], "min_tokens": 3},
        {"allowed_token_ids": [64, 65, 66], "bad_words": ["aab"], "logit_bias": {64: 2}},
        {"structured_outputs": StructuredOutputsParams(regex="(the cat ){3,6}sat")},
        {
            "structured_outputs": StructuredOutputsParams(
                json={"type": "array", "items": {"type": "boolean"}}
            )
        },
    ],
)
def test_answers_keep_their_bits(tiny_model, params):
    prompts = ["the cat sat on the mat " * 3, "the cat the cat the", "[true, true, false]"]
    sampling = SamplingParams(**{"n": 2, "seed": 5, "max_tokens": 60, "logprobs": 2} | params)
    own = {"model": str(tiny_model), "quantization": "fp8"} | FIXED
    plain, looked_up, drafted = (
        load(tiny_model, kv_cache_dtype="fp8", speculative_config=each)
        for each in (None, NGRAM, own)
    )
    expected = [each.outputs for each in plain.generate(prompts, sampling, use_tqdm=False)]
    for llm in (looked_up, drafted):
        assert [
            each.outputs for each in llm.generate(prompts, sampling, use_tqdm=False)
        ] == expected
    assert any(llm._model.engine.stats().accepted_drafts[0] for llm in (looked_up, drafted))


def test_acceptance_is_in_the_log_and_in_the_metrics(tiny_model, caplog):
    caplog.set_level(logging.INFO, "octavo")
    llm = load(tiny_model, speculative_config={"model": tiny_model, "enforce_eager": True} | FIXED)
    for _ in range(2):  # A prompt's token, a plain decode, and five decodes with drafts.
        complete(llm, ids([5, 6, 7]), max_tokens=22, ignore_eos=True)
        llm.sleep()
        llm.wake_up()
    metrics = {m.name.removeprefix("vllm:spec_decode_num_"): m for m in llm.get_metrics()}
    totals = [metrics[name].value for name in ("drafts", "draft_tokens", "accepted_tokens")]
    assert totals == [10, 30, 30] and metrics["accepted_tokens_per_pos"].values == [10, 10, 10]
    assert f"speculation: draft_model, 3 drafts a step from {tiny_model}" in caplog.text
    assert "15 of 15 drafts accepted (100%), or 4.00 tokens" in caplog.text
    assert "enforce_eager changes nothing" in caplog.text
    assert not any("spec_decode" in metric.name for metric in load(tiny_model).get_metrics())


def test_a_server_streams_the_same_answer_and_reports_acceptance(tiny_model):
    from serving import COMPLETIONS, serve

    params = {"seed": 1, "max_tokens": 80, "allowed_token_ids": [64, 65], "temperature": 1}
    plain = load(tiny_model)
    params["stop"] = complete(plain, "the cat", **params).text[10:40]
    expected = complete(plain, "the cat", **params)
    flags = ("--spec-model", tiny_model, "--speculative-config.adaptive", "false")
    with serve(tiny_model, *flags, "--log-interval", 0.1) as server:
        body = {"prompt": "the cat", "stream": True} | params
        choices = [event["choices"][0] for event in server.ask(COMPLETIONS, body)]
        server.logged(r"drafts accepted \(100%\)")
        assert server.metrics()["spec_decode_num_accepted_tokens_total"] > 0
    assert "".join(each["text"] for each in choices) == expected.text
    assert choices[-1]["finish_reason"] == expected.finish_reason == "stop"


def test_the_short_flags_mean_the_same():
    short = EngineArgs(
        "m",
        spec_method="eagle3",
        spec_model="head",
        speculative_config={"revision": "r"},
        spec_tokens=2,
    )
    whole = {"method": "eagle3", "model": "head", "revision": "r", "num_speculative_tokens": 2}
    assert short.speculation() == EngineArgs("m", speculative_config=whole).speculation()
    with one_line_error(ValueError, "spec_method and speculative_config's method"):
        EngineArgs("m", spec_method="mtp", speculative_config=whole)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"num_speculative_tokens": 3}, "method must be one of ngram, draft_model, eagle3, mtp"),
        ({"method": "medusa"}, "not 'medusa'"),
        (
            {"method": "ngram", "num_speculative_tokens": 16},
            "num_speculative_tokens must be at most 15",
        ),
        (
            {"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3},
            "at most prompt_lookup_max",
        ),
        ({"method": "ngram", "model": "small"}, "model must be left out"),
        ({"method": "mtp", "parallel_drafting": True}, "parallel_drafting is not supported"),
        ({"method": "eagle3"}, "model must be a hub name or a folder"),
        ({"method": "mtp"}, "mtp is for Qwen3.5 and Qwen3-Next, but the model is llama"),
    ],
)
def test_bad_options_are_refused_by_name(tiny_model, config, words):
    with one_line_error(ValueError, words):
        load(tiny_model, speculative_config=config)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab_size": 640}, "vocab_size is 640, but the model's is 512"),
        ({"hidden_size": 64}, "hidden_size is 64, but the model's is"),
        ({"num_hidden_layers": 2}, "has 2 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, "reads layer 7"),
        ({"eagle_config": {"norm_before_fc": True}}, "no tensor eagle3.input_norm.weight"),
        ({"norm_before_fc": True, "fc_norm": True}, "but not both"),
        ({"speculators_model_type": "dflash"}, '"dflash" is not supported'),
        ({"draft_vocab_size": 64}, "d2t of 64 integers"),
        ({"draft_vocab_size": None}, "no EAGLE-3 head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(llama, tmp_path, changes, words):
    Eagle3(llama, tmp_path / "head", as_speculators=False)
    edit_json(tmp_path / "head/config.json", **changes)
    with one_line_error(ValueError, words):
        load(llama, skip_tokenizer_init=True, spec_method="eagle3", spec_model=tmp_path / "head")


def test_so_are_other_drafters(llama, tiny_model, tmp_path):
    save_family(CASES["qwen3.5"], hybrid := tmp_path / "hybrid")
    Eagle3(llama, tmp_path / "head", as_speculators=False)
    for model, config, words in (
        (llama, {"model": tiny_model}, "vocab_size is 384, but the model's is 512"),
        (llama, {"model": hybrid}, "recurrent layers"),
        (llama, {"method": "draft_model", "model": tmp_path / "head"}, "use the method eagle3"),
        (tmp_path / "head", None, "is a draft head; load the model that it drafts for"),
        (hybrid, {"method": "mtp"}, "has no MTP layer"),
    ):
        with one_line_error(ValueError, words):
            load(model, skip_tokenizer_init=True, speculative_config=config)
