"""Log-probabilities against transformers in FP32. The yardstick is transformers' own BF16 error.

Run with -s to see the ratios.
"""

import functools
import random
from typing import NamedTuple

import pytest
import torch
import transformers
from passage import passage_for
from running import ids, load

from octavo import SamplingParams

STEPS = {
    "whole": {"enable_chunked_prefill": False, "max_model_len": 256},
    "chunked": {"max_num_batched_tokens": 23},
}
SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 264,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 10000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
UNSCALED = {"rope_parameters": {"rope_type": "default"}}


class Case(NamedTuple):
    family: str
    config: dict
    mistake: dict
    """hf_overrides that get one feature wrong, which the comparison must notice."""
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"


CASES = {
    "llama2-float16": Case("llama", {"num_key_value_heads": 4}, {"rope_theta": 2e4}, torch.float16),
    "llama2-linear-float32": Case(
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}},
        UNSCALED,
        torch.float32,
    ),
    "llama3-tied": Case(
        "llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 64}, UNSCALED
    ),
    "mistral-window-sharded": Case(
        "mistral", {"sliding_window": 19}, {"sliding_window": 20}, shard_size="300KB"
    ),
    "qwen2-windows": Case(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
        {"max_window_layers": 2},
    ),
    "qwen2-yarn-tied": Case(
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn"} | TRAINED, "tie_word_embeddings": True}
        | {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1},
        {"rope_parameters": {"rope_type": "yarn", "attention_factor": 1.0} | TRAINED},
    ),
    "qwen3-sharded": Case(
        "qwen3", {"head_dim": 128}, {"architectures": ["LlamaForCausalLM"]}, shard_size="300KB"
    ),
}


@pytest.fixture(params=CASES)
def random_model(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / request.param
    if not folder.exists():
        save_random_model(CASES[request.param], folder)
    return folder


def save_random_model(case, folder):
    config = transformers.AutoConfig.for_model(case.family, **SHAPE | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard_size)


def randomize(model, stored_gain=1):
    """Weights are scaled so that each layer, and attention within it, moves the result."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(stored_gain, 0.2)
        elif "bias" in name:
            parameter.data.normal_(0, 0.5)
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1
            parameter.data.normal_(0, gain * parameter.shape[-1] ** -0.5)


@functools.lru_cache(maxsize=2)
def reference_model(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    # PyTorch's attention has neither soft caps nor sinks.
    is_eager = getattr(config, "attn_logit_softcapping", None) or config.model_type == "gpt_oss"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        folder, dtype=dtype, attn_implementation="eager" if is_eager else "sdpa"
    )
    if config.model_type == "gpt_oss":  # transformers 5.17 takes 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = config.swiglu_limit
    return model


@functools.lru_cache(maxsize=8)
@torch.inference_mode()
def reference_logprobs(folder, dtype, tokens):
    """Row i predicts token i + 1."""
    logits = reference_model(folder, dtype)(torch.tensor([tokens]), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


def errors(folder, prompts, **options):
    """For prompt and for generated tokens: our errors and BF16's, on the same 20 or 21 entries."""
    params = SamplingParams(seed=0, max_tokens=24, ignore_eos=True, logprobs=20, prompt_logprobs=20)
    llm = load(folder, skip_tokenizer_init=True, **options)
    found = {"prompt": [], "generated": []}
    for output in llm.generate(list(map(ids, prompts)), params, use_tqdm=False):
        (completion,) = output.outputs
        tokens = (*output.prompt_token_ids, *completion.token_ids)
        exact = reference_logprobs(folder, torch.float32, tokens)
        rounded = reference_logprobs(folder, torch.bfloat16, tokens)
        positions = [*output.prompt_logprobs[1:], *completion.logprobs]
        assert len(positions) == len(output.prompt_token_ids) - 1 + params.max_tokens
        for row, entries in enumerate(positions):
            listed = list(entries)
            ours = torch.tensor([entry.logprob for entry in entries.values()])
            part = "prompt" if row + 1 < len(output.prompt_token_ids) else "generated"
            found[part].append(torch.stack([ours, rounded[row, listed]]) - exact[row, listed])
    return {part: torch.cat(rows, dim=1).abs() for part, rows in found.items()}


def ratios(label, found):
    result = {}
    for part, (ours, theirs) in found.items():
        result[f"{part} rms"] = (ours.norm() / theirs.norm()).item()
        result[f"{part} max"] = (ours.max() / theirs.max()).item()
    print(f"\n{label}:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in result.items()))
    return result


def random_prompts():
    generator = random.Random(0)
    return [generator.choices(range(SHAPE["vocab_size"]), k=length) for length in (150, 47, 16, 1)]


@pytest.mark.parametrize("steps", STEPS)
def test_random_models(random_model, device, steps):
    found = errors(random_model, random_prompts(), device=device, **STEPS[steps])
    measured = ratios(f"{random_model.name}, {device}, {steps}", found)
    assert all(ratio <= 2 for ratio in measured.values()), measured


@pytest.mark.gpu
def test_a_large_step_of_a_wide_model(tmp_path):
    """Only products this large add themselves to the residual on Hopper."""
    save_random_model(Case("llama", {"hidden_size": 4096, "head_dim": 64}, {}), tmp_path)
    generator = random.Random(0)
    prompts = [generator.choices(range(SHAPE["vocab_size"]), k=200) for _ in range(20)]
    found = errors(tmp_path, prompts, device="cuda", num_gpu_blocks_override=512)
    measured = ratios("a wide model", found)
    assert all(ratio <= 2 for ratio in measured.values()), measured


def test_the_bound_notices_a_small_mistake(random_model):
    mistake = CASES[random_model.name].mistake
    found = errors(random_model, random_prompts()[:1], hf_overrides=mistake)
    assert ratios(f"{random_model.name}, with a mistake", found)["prompt rms"] > 2


@pytest.mark.parametrize("steps", STEPS)
def test_real_weights(real_weights, device, steps):
    text = passage_for(real_weights)
    found = errors(real_weights, [text, text[30:47]], device=device, **STEPS[steps])
    measured = ratios(f"real weights, {device}, {steps}", found)
    assert all(ratio <= 2 for ratio in measured.values()), measured
