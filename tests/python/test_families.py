"""Each family against transformers, under the bound of test_accuracy. -s shows the ratios."""

import json
import random

import pytest
import torch
from checkpoints import byte_level_tokenizer, edit_json, save_tokenizer, write_json
from families import CASES, WITH_EXPERTS, save_family
from passage import passage_for
from running import complete, ids, load, one_line_error
from safetensors.torch import load_file
from test_accuracy import STEPS, errors, random_prompts, ratios, reference_model
from test_kv_scales import stored_peaks

from octavo import SamplingParams, _core
from octavo._cli import main

RUNS = STEPS | {"two ranks": STEPS["chunked"] | {"tensor_parallel_size": 2}}
PARAMS = SamplingParams(seed=7, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def saved(name):
        if not (root / name).exists():
            save_family(CASES[name], root / name)
            save_tokenizer(root / name, byte_level_tokenizer())
        return root / name

    return saved


@pytest.fixture(scope="module", params=CASES)
def family(request, saved):
    return saved(request.param)


def answers(folder, prompts, **options):
    outputs = load(folder, **options).generate(list(map(ids, prompts)), PARAMS, use_tqdm=False)
    return [(output.prompt_logprobs, output.outputs[0]) for output in outputs]


@pytest.mark.parametrize("run", RUNS)
def test_accuracy(family, device, run, monkeypatch):
    if _core.cuda_device_count() < 2:
        monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    options = RUNS[run] | {"max_model_len": 256}
    found = errors(family, random_prompts(), device=device, **options)
    measured = ratios(f"{family.name}, {device}, {run}", found)
    assert all(ratio <= 2 for ratio in measured.values()), measured


def test_the_bound_notices_a_small_mistake(family):
    mistake = CASES[family.name].mistake
    found = errors(family, random_prompts()[:1], hf_overrides=mistake, max_model_len=256)
    assert ratios(f"{family.name}, with a mistake", found)["prompt rms"] > 2


def test_bits_do_not_depend_on_the_batch(family):
    prompts, cache = random_prompts()[1:], {"kv_cache_dtype": "fp8", "max_model_len": 256}
    alone = answers(family, prompts, max_num_seqs=1, **cache)
    assert answers(family, prompts, max_num_batched_tokens=7, **cache) == alone


def test_the_default_kv_scales_hold_every_number_and_waste_little_range(family, device):
    """e4m3 keeps its full precision down to 1/64, so a peak of 2 leaves seven octaves."""
    peaks = stored_peaks(family, random_prompts()[0], device)
    assert 2 < peaks.min() <= peaks.max() < 448


def test_calibrate_and_eval(family, tmp_path):
    text, scales, result = (tmp_path / name for name in ("text", "scales.json", "result.json"))
    text.write_text("the cat sat on the mat, and the dog ate 12 hats. " * 4)
    common = [family, "--text", text, "--device", "cpu", "--max-model-len", 128]
    assert main(["calibrate", *map(str, [*common, "--output", scales])]) == 0
    assert main(["eval", *map(str, [*common, "--kv-scales", scales, "--json", result])]) == 0
    scores = json.loads(result.read_text())["scores"]
    kl = {name: each["overall"]["kl_divergence"] for name, each in scores.items()}
    assert 0 == kl["16-bit"] < kl["e4m3-cache"] < kl["e5m2-cache"]
    assert kl["fp8-weights"] > 0


@pytest.mark.parametrize(
    "name", [*WITH_EXPERTS, "qwen3.5-moe", "qwen3-next", "gemma-3-vision", "mistral-3-vision"]
)
def test_tensors_may_be_laid_out_as_transformers_holds_them(saved, name, device, tmp_path):
    save_family(CASES[name], tmp_path, as_published=False)
    save_tokenizer(tmp_path, byte_level_tokenizer())
    folders, prompts = (saved(name), tmp_path), random_prompts()[1:2]
    published, held = (load_file(folder / "model.safetensors").keys() for folder in folders)
    assert published != held
    published, held = (answers(folder, prompts, device=device) for folder in folders)
    assert published == held


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "gemma-4-moe", "qwen3.5-moe", "qwen3-next"])
def test_no_token_of_the_test_models_comes_near_a_tie(saved, name):
    """BF16 moves a logit by about 0.5% of the largest."""
    model, logits = reference_model(saved(name), torch.float32), []
    hooks = [
        module.register_forward_pre_hook(
            lambda router, x: logits.append(x[0].flatten(0, -2) @ router.weight.T)
        )
        for path, module in model.named_modules()
        if path.endswith((".gate", ".router", ".router.layer", ".router.proj"))
        and hasattr(module, "weight")
    ]
    with torch.inference_mode():
        model(torch.tensor(random_prompts()[:1]))
    for hook in hooks:
        hook.remove()
    ranked = torch.cat(logits).sort()
    assert (ranked.values.diff() / ranked.values[:, -1:]).min() > 0.1
    assert len(ranked.indices.unique(dim=0)) > 200


def test_random_weights_spread_a_requests_tokens_over_the_experts(saved, device):
    shape = {"num_experts": 64, "num_experts_per_tok": 4, "num_hidden_layers": 24}
    options = {"load_format": "dummy", "hf_overrides": shape | {"mlp_only_layers": []}}
    llm = load(saved("qwen3-moe"), device=device, **options)
    prompt = random.Random(0).sample(range(512), 16)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    llm.generate(ids(prompt), params, use_tqdm=False)
    experts, routings = llm._model.engine.experts_reached()
    assert routings == 24
    assert experts / routings == pytest.approx(64 * (1 - (1 - 4 / 64) ** 16), rel=0.1)


def test_gemma_3s_older_keys_mean_the_same(saved, tmp_path):
    folder = saved("gemma-3")
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "tie_word_embeddings", "hidden_activation"):
        config.pop(key, None)
    older = {"rope_theta": 1e5, "rope_local_base_freq": 500, "sliding_window_pattern": 2}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    write_json(tmp_path / "config.json", config | older)
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    prompts = random_prompts()[1:2]
    assert answers(tmp_path, prompts, tokenizer=folder) == answers(folder, prompts)


def test_gemma_4s_published_keys_mean_the_same(saved, tmp_path):
    folder = saved("gemma-4")
    config = json.loads((folder / "config.json").read_text())
    published = {"global_head_dim": 64, "num_global_key_value_heads": 1, "per_layer_config": None}
    write_json(tmp_path / "config.json", config | published)
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    prompts = random_prompts()[1:2]
    assert answers(tmp_path, prompts, tokenizer=folder) == answers(folder, prompts)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma-4", "use_bidirectional_attention", "all"),
        ("gemma-4", "per_layer_config", {"1": {"head_dim": 64}}),
        ("gemma-4", "per_layer_config", {i: {"sliding_window": 5} for i in "02"}),
        ("gemma-4", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("gemma-4", "rope_parameters", {"rope_type": "default"}),
        ("gemma-4-small", "num_kv_shared_layers", 4),
        ("gemma-4-small", "vocab_size_per_layer_input", 256),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 4),
        ("qwen3.5", "hidden_act", "gelu_pytorch_tanh"),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "linear_num_value_heads", 6),
        ("qwen3.5", "linear_key_head_dim", 257),
        ("qwen3.5", "linear_conv_kernel_dim", 9),
    ],
)
def test_a_value_that_a_family_cannot_honour_is_named(saved, name, key, value):
    with one_line_error(ValueError, key):
        load(saved(name), hf_overrides={key: value})


def test_a_head_that_is_stored_beside_a_vision_tower_is_used(saved, tmp_path):
    folder, prompts = saved("mistral-3-vision"), random_prompts()[2:3]
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    edit_json(tmp_path / "config.json", tie_word_embeddings=None)
    assert answers(tmp_path, prompts, tokenizer=folder) == answers(folder, prompts)


def test_an_image_is_refused_by_name(saved):
    llm = load(saved("gemma-3-vision"))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with one_line_error(ValueError, "image_url"):
        llm.chat([{"role": "user", "content": [picture]}], use_tqdm=False)
    with one_line_error(ValueError, "multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}}, use_tqdm=False)


def test_trained_experts_match_transformers(hub_experts):
    """Trained routers do come near ties. An FP16 cache tips far fewer of them than BF16 does."""
    prompts = [passage_for(hub_experts)[:40]]
    found = errors(hub_experts, prompts, dtype="float16", max_model_len=64, **STEPS["chunked"])
    reference_model.cache_clear()
    measured = ratios("trained experts", found)
    assert all(ratio <= 2 for ratio in measured.values()), measured


def test_trained_experts_answer_with_an_fp8_cache(hub_experts, device):
    llm = load(hub_experts, device=device, kv_cache_dtype="fp8", max_model_len=256)
    answer = complete(llm, "The capital of France is", temperature=0, max_tokens=3)
    assert answer.text.startswith(" Paris")
