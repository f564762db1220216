"""Sharded models against the same model on one rank. Run with -s to see the ratios."""

import random

import pytest
import torch
from fp8_checkpoints import FORMATS, SHAPE, save_fp8_model
from running import ids, load, one_line_error, wait_until_idle
from test_accuracy import CASES, Case, reference_logprobs, save_random_model

from octavo import SamplingParams, StructuredOutputsParams, _core

# Four ranks get whole blocks of scales, and repeat the KV heads.
DIVISIBLE = SHAPE | {"num_attention_heads": 8, "intermediate_size": 512}
FAMILIES = [name for name, case in CASES.items() if "num_attention_heads" not in case.config]
PROMPTS = [random.Random(length).choices(range(512), k=length) for length in (60, 47, 30, 16)]
CROWDED = {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 11}
SIZES = (2, 4)


@pytest.fixture(autouse=True)
def share_a_lone_gpu(monkeypatch):
    if _core.cuda_device_count() < max(SIZES):
        monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")


@pytest.fixture(scope="module")
def divisible(tmp_path_factory):
    folder = tmp_path_factory.mktemp("divisible")
    save_random_model(Case("llama", DIVISIBLE, {}), folder)
    return folder


def chosen(tokens, positions):
    return [entries[token].logprob for token, entries in zip(tokens, positions, strict=True)]


def run_sharded(folder, size, **options):
    """Sequences, and the log-probabilities of their tokens, with chunking and preemption."""
    llm = load(folder, skip_tokenizer_init=True, tensor_parallel_size=size, **CROWDED | options)
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    sequences, logprobs = [], []
    for output in llm.generate(list(map(ids, PROMPTS)), params, use_tqdm=False):
        (answer,) = output.outputs
        sequences.append((*output.prompt_token_ids, *answer.token_ids))
        logprobs += chosen(sequences[-1][1:], [*output.prompt_logprobs[1:], *answer.logprobs])
    assert llm._model.engine.stats().preemptions > 0
    wait_until_idle(llm)
    return sequences, torch.tensor(logprobs)


def score(llm, sequences):
    params, logprobs = SamplingParams(max_tokens=1, prompt_logprobs=0), []
    for output in llm.generate(list(map(ids, sequences)), params, use_tqdm=False):
        logprobs += chosen(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
    return torch.tensor(logprobs)


def one_rank(folder, **options):
    return load(folder, skip_tokenizer_init=True, max_num_batched_tokens=128, **options)


def rounding_of_bfloat16(folder, sequences):
    """What running in BF16 does to transformers' log-probabilities."""
    errors = []
    for tokens in sequences:
        exact, rounded = (
            reference_logprobs(folder, dtype, tokens) for dtype in (torch.float32, torch.bfloat16)
        )
        errors.append((rounded - exact)[range(len(tokens) - 1), tokens[1:]])
    return torch.cat(errors)


@pytest.mark.parametrize("family", FAMILIES)
def test_16_bits_agree_within_rounding(family, device, tmp_path):
    """The CPU computes in FP32, and rounds only the cache. A GPU has the bound of test_accuracy."""
    case = CASES[family]
    save_random_model(case._replace(config=case.config | {"intermediate_size": 256}), tmp_path)
    whole = one_rank(tmp_path, device=device)
    for size in SIZES:
        sequences, sharded = run_sharded(tmp_path, size, device=device)
        error = sharded - score(whole, sequences)
        ratio = error.norm() / rounding_of_bfloat16(tmp_path, sequences).norm()
        print(f"\n{family}, {device}, size {size}: {ratio:.3f}")
        assert ratio <= (0.5 if device == "cpu" else 2)


def check_fp8(wide_folder, folder, device):
    fp8 = {"device": device, "quantization": "fp8", "kv_cache_dtype": "fp8"}
    wide, narrow = one_rank(wide_folder, device=device), one_rank(folder, **fp8)
    for size in SIZES:
        sequences, sharded = run_sharded(folder, size, **fp8)
        exact, whole = score(wide, sequences), score(narrow, sequences)
        apart, off = ((sharded - each).norm() / (whole - exact).norm() for each in (whole, exact))
        print(f"\n{folder.name}, {device}, size {size}: {apart:.3f} from 1, {off:.3f} from 16 bits")
        assert max(apart, off) <= 1.5
        # With stored scales, a CPU's ranks round alike. Another head's KV scale would show here.
        assert apart <= 0.2 or device != "cpu" or folder == wide_folder


@pytest.mark.parametrize("form", FORMATS)
def test_each_fp8_format_agrees_within_its_own_error(divisible, form, device, tmp_path):
    save_fp8_model(divisible, tmp_path / form, FORMATS[form])
    check_fp8(divisible, tmp_path / form, device)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_quantised_while_loading_does_too(family, device, tmp_path):
    case, folder = CASES[family], tmp_path / family
    save_random_model(case._replace(config=case.config | {"intermediate_size": 256}), folder)
    check_fp8(folder, folder, device)


def test_grammars_and_prefix_hits_work_on_ranks(tiny_model):
    llm = load(tiny_model, tensor_parallel_size=2)
    choice = StructuredOutputsParams(choice=["the cat", "a dog"])
    params = SamplingParams(temperature=0, structured_outputs=choice)
    first, again = (llm.generate("hat " * 30, params, use_tqdm=False)[0] for _ in range(2))
    assert first.outputs[0].text == again.outputs[0].text in choice.choice
    assert again.num_cached_tokens > 0


def test_a_size_that_does_not_divide_is_refused_before_the_weights_are_read(model_copy):
    (model_copy / "model.safetensors").unlink()
    with one_line_error(ValueError, "tensor_parallel_size is 3", "4 heads", "one of 1, 2, 4"):
        load(model_copy, tensor_parallel_size=3)


def test_a_size_that_cuts_a_block_of_scales_is_refused(wide, tmp_path):
    save_fp8_model(wide, tmp_path / "block", FORMATS["block"])
    with one_line_error(ValueError, "down_proj", "inside a block of scales"):
        load(tmp_path / "block", skip_tokenizer_init=True, tensor_parallel_size=2)


def test_more_ranks_than_gpus_are_refused(tiny_model, monkeypatch):
    monkeypatch.delenv("OCTAVO_RANKS_SHARE_GPU", raising=False)
    monkeypatch.setattr(_core, "cuda_device_count", lambda: 1)
    with one_line_error(ValueError, "tensor_parallel_size is 2", "visible GPUs is 1"):
        load(tiny_model, device="cuda", tensor_parallel_size=2)
