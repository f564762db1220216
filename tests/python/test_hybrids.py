"""Families whose layers keep a recurrent state: over long texts, and however they are scheduled."""

import functools
import random
import shutil

import pytest
import torch
from checkpoints import byte_level_tokenizer, save_tokenizer
from families import CASES, HYBRIDS, save_family
from fp8_checkpoints import edit_tensors
from running import ids, load, one_line_error, wait_until_idle
from templates import LIKE_QWEN
from test_accuracy import reference_logprobs

from octavo import SamplingParams, StructuredOutputsParams

LENGTH = 32768
_LONG = {
    "max_position_embeddings": LENGTH + 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
PARAMS = SamplingParams(seed=3, max_tokens=40, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrids")

    @functools.cache
    def saved(name, is_long=False):
        case, folder = CASES[name], root / f"{name}-{is_long}"
        save_family(case._replace(config=case.config | _LONG) if is_long else case, folder)
        save_tokenizer(folder, byte_level_tokenizer())
        return folder

    return saved


def text(length, seed=0):
    return random.Random(seed).choices(range(512), k=length)


def prompt_logprobs(folder, tokens, device="cpu"):
    llm = load(
        folder, device=device, max_num_batched_tokens=1000, num_gpu_blocks_override=2 * LENGTH // 16
    )
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate(ids(tokens), params, use_tqdm=False)
    entries = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
    return torch.tensor([entry[token].logprob for entry, token in entries])


def exact_and_rounded(folder, tokens):
    """transformers' log-probability of each token but the first, in FP32 and in BF16."""
    return (
        reference_logprobs.__wrapped__(folder, dtype, tokens)[range(len(tokens) - 1), tokens[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )


def test_the_error_does_not_grow_over_32k_tokens(saved, device):
    folder, tokens = saved("qwen3.5", is_long=True), text(LENGTH)
    exact, rounded = exact_and_rounded(folder, tokens)
    ours, theirs = (
        [part.norm().item() for part in (found - exact).chunk(8)]
        for found in (prompt_logprobs(folder, tokens, device), rounded)
    )
    print("\nby eighths:", *(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True)))
    assert all(a <= 2 * b for a, b in zip(ours, theirs, strict=True))
    assert max(ours) <= 1.25 * ours[0]


def test_the_bound_notices_a_state_that_was_lost_2000_tokens_earlier(saved, tmp_path):
    """Attention is switched off, so that only a state can carry the text's start."""
    folder, tokens = shutil.copytree(saved("qwen3.5", True), tmp_path / "model"), text(4200)
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].zero_())
    exact, rounded = (each[-200:] for each in exact_and_rounded(folder, tokens))
    whole, cut = (prompt_logprobs(folder, tokens[first:])[-200:] for first in (0, 2000))
    assert (whole - exact).norm() < 2 * (rounded - exact).norm() < (cut - exact).norm()


@pytest.fixture(params=[*HYBRIDS, "gemma-4-small"])
def folder(request, saved):
    """The last has no state, but layers that read pages which another's window gives back."""
    return saved(request.param)


def answers(llm, prompts, params=PARAMS):
    outputs = llm.generate(list(map(ids, prompts)), params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def alone(folder, prompts, params=PARAMS, **options):
    llm = load(folder, enable_prefix_caching=False, max_num_seqs=1, max_model_len=256, **options)
    return answers(llm, prompts, params)


@pytest.mark.parametrize("chunk", [1, 2, 3, 50])
def test_bits_depend_on_neither_chunks_nor_neighbours(folder, chunk):
    prompts = [text(length, length) for length in (1, 2, 61, 30)]
    llm = load(folder, max_num_batched_tokens=chunk, max_num_seqs=min(chunk, 4), max_model_len=256)
    assert answers(llm, prompts) == alone(folder, prompts)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bits_do_not_depend_on_prefix_hits(folder, ranks):
    llm = load(folder, tensor_parallel_size=ranks, max_model_len=256, num_gpu_blocks_override=512)
    prompts = [text(100) + text(20, seed) for seed in (1, 2, 3)]
    found = [answers(llm, [prompt])[0] for prompt in prompts]
    hits = llm._model.engine.stats().prefix_hits
    assert hits >= 96
    prompts.append(prompts[-1] + list(found[-1].token_ids) + text(9))
    found += answers(llm, prompts[-1:])
    assert llm._model.engine.stats().prefix_hits - hits >= 128
    assert found == alone(folder, prompts, tensor_parallel_size=ranks)


def test_bits_do_not_depend_on_the_host_tier(folder):
    llm = load(
        folder,
        max_model_len=256,
        max_num_seqs=1,
        num_gpu_blocks_override=12,
        kv_offloading_size=0.01,
    )
    prompts = [text(140, seed) for seed in range(4)]
    found = answers(llm, prompts)
    assert answers(llm, prompts[:1]) == found[:1]
    assert llm._model.engine.stats().host_hits == 128
    wait_until_idle(llm)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-4-small"])
def test_each_of_20_turns_computes_what_changed_and_at_most_64_more(saved, name):
    """The template shows thoughts through a round of calls, and drops them when the user speaks."""
    llm = load(saved(name), hf_overrides={"max_position_embeddings": 4096}, max_model_len=4096)
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    template = LIKE_QWEN.replace("{{ prefill }}", "<think>")
    messages, last, dropped = [{"role": "system", "content": "Be brief. " * 20}], [], 0
    for turn in range(20):
        messages.append({"role": "tool" if turn % 3 else "user", "content": f"Part {turn}."})
        (output,) = llm.chat(messages, params, chat_template=template, use_tqdm=False)
        prompt = output.prompt_token_ids
        unchanged = next((i for i, token in enumerate(last) if token != prompt[i]), len(last))
        assert output.num_cached_tokens >= unchanged - 64, turn
        dropped += unchanged < len(last) - 64
        last = prompt
        messages.append({"role": "assistant", "content": "So.", "reasoning_content": "Hm. " * 9})
    assert dropped == 6


def test_bits_do_not_depend_on_preemption(folder):
    prompts, params = [text(9 + seed, seed) for seed in range(8)], PARAMS.clone()
    params.max_tokens = 230
    llm = load(
        folder, max_model_len=256, num_gpu_blocks_override=28 if "gemma" in folder.name else 16
    )
    assert answers(llm, prompts, params) == alone(folder, prompts, params)
    assert llm._model.engine.stats().preemptions > 0


def test_a_grammar_does_not_advance_a_state_twice(folder):
    """A token's raw log-probability is the same when the answer is read back as a prompt."""
    grammar = StructuredOutputsParams(regex="[a-z]{60}")
    params = SamplingParams(seed=1, max_tokens=20, logprobs=0, structured_outputs=grammar)
    llm, prompt = load(folder, max_model_len=256), text(20)
    (answer,) = answers(llm, [prompt], params)
    again = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate(ids(prompt + list(answer.token_ids)), again, use_tqdm=False)
    assert len(answer.logprobs) == 20
    assert output.prompt_logprobs[20:] == answer.logprobs


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hf_overrides": {"layer_types": ["linear_attention"] * 4}}, "no layer has attention"),
        (
            {"hf_overrides": {"linear_num_key_heads": 2}, "tensor_parallel_size": 4},
            "use one of 1, 2",
        ),
        ({"hf_overrides": {"linear_conv_kernel_dim": 3}}, "layers.0.linear_attn.conv1d.weight"),
    ],
)
def test_refusals(saved, options, words):
    with one_line_error(ValueError, words):
        load(saved("qwen3.5"), **options)


def test_a_checkpoints_kv_scales_cover_only_its_attention_layers(saved, tmp_path, caplog):
    folder = shutil.copytree(saved("qwen3.5"), tmp_path / "model")
    scales = {f"model.layers.1.self_attn.{half}_scale": torch.tensor(0.05) for half in "kv"}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    caplog.set_level("INFO", "octavo")
    narrow = alone(folder, [text(30)], kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=[0])
    assert "KV scales: from the checkpoint" in caplog.messages
    wide = alone(folder, [text(30)], kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=[1])
    assert narrow != wide == alone(folder, [text(30)])
