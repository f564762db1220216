"""Qwen2's large K biases, under an FP8 cache."""

import logging
import math
import random

import numpy as np
import pytest
from checkpoints import CONFIG, edit_json, save_safetensors, tiny_weights
from running import ids, load

from octavo import SamplingParams
from octavo._cache import keys

BIASED = "model.layers.1.self_attn.k_proj.bias"


def make_qwen2(folder, biases, dtype="F32"):
    """Layer 1 gets `biases`, by channel."""
    weights = tiny_weights()
    for layer in range(CONFIG["num_hidden_layers"]):
        for name, width in [("q", 64), ("k", 32), ("v", 32)]:
            weights[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = np.zeros(width, "float32")
    values = weights[BIASED]
    values[list(biases)] = list(biases.values())
    stored = {"F32": values, "F16": values.astype(np.float16), "BF16": values.view(np.uint16)[1::2]}
    weights[BIASED] = stored[dtype]
    path = folder / "model.safetensors"
    save_safetensors(path, weights, lambda header: header[BIASED].update(dtype=dtype))
    edit_json(folder / "config.json", architectures=["Qwen2ForCausalLM"])


def scores(folder, device, cache):
    prompt = ids(random.Random(0).choices(range(CONFIG["vocab_size"]), k=120))
    llm = load(folder, device=device, kv_cache_dtype=cache)
    (output,) = llm.generate(prompt, SamplingParams(prompt_logprobs=0), use_tqdm=False)
    return np.array([next(iter(row.values())).logprob for row in output.prompt_logprobs[1:]])


def distance(folder, device):
    return np.abs(scores(folder, device, "fp8") - scores(folder, device, "auto")).mean()


def test_fp8_stays_as_close_to_16_bits_as_without_the_bias(model_copy, device, monkeypatch):
    make_qwen2(model_copy, {})
    unbiased = distance(model_copy, device)
    # The channels that turn most slowly, where trained models have such biases.
    make_qwen2(model_copy, {7: 200, 15: -600, 23: 600, 31: -200})
    assert distance(model_copy, device) < 1.5 * unbiased

    monkeypatch.setattr(keys, "_LARGE_BIAS", math.inf)
    assert distance(model_copy, device) > 3 * unbiased


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(
    ("bias", "cache", "warns"), [(-600, "fp8", True), (-600, "auto", False), (8, "fp8", False)]
)
def test_start_up_names_the_layers_kept_in_16_bits(model_copy, caplog, dtype, bias, cache, warns):
    make_qwen2(model_copy, {7: bias}, dtype)
    load(model_copy, kv_cache_dtype=cache)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == warns
    assert all("16 cache (1), which leaves 67%" in warning for warning in warnings)
