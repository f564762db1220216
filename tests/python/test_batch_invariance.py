"""With `batch_invariant`, an answer on a GPU has the same bits alone and in any crowd.

The models keep real widths, since those decide which kernels a step's size selects.
"""

import asyncio
import random
import statistics
from pathlib import Path

import pytest
from running import ids, load, one_line_error

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
VOCAB_SIZE, REQUESTS, LONGEST = 16384, 200, 1500
FP8_CACHE = {"kv_cache_dtype": "fp8"}
# A shape, its layers, and options.
MODELS = {
    "dense": ("llama-3.1-8b", 2, {}),
    "fp8": ("llama-3.1-8b", 2, FP8_CACHE | {"quantization": "fp8"}),
    "int4": ("llama-3.1-8b-gptq", 2, {"kv_cache_dtype": "fp8_e5m2"}),
    "experts": ("qwen3-30b-a3b-fp8", 2, FP8_CACHE),
    "sinks": ("gpt-oss-20b", 2, FP8_CACHE),
    "windows": ("gemma-4-26b-a4b", 6, FP8_CACHE | {"quantization": "fp8"}),
    "delta": ("qwen3.5-35b-a3b-fp8", 4, FP8_CACHE),
}
CROWDS = [
    {"max_num_batched_tokens": 4096, "num_gpu_blocks_override": 6000},
    {"max_num_batched_tokens": 200, "num_gpu_blocks_override": 130, "kv_offloading_size": 0.25},
]


def options_of(name):
    shape, layers, options = MODELS[name]
    return options | {
        "model": SHAPES / shape,
        "device": "cuda",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "hf_overrides": {"num_hidden_layers": layers, "vocab_size": VOCAB_SIZE},
        "max_model_len": LONGEST + 100,
        "max_num_seqs": 128,
        "batch_invariant": True,
    }


def make_requests():
    """Half begin with a part of one of a few stems."""
    draw = random.Random(0)
    stems = [draw.choices(range(VOCAB_SIZE), k=LONGEST - 300) for _ in range(4)]
    return [
        (
            draw.choice(stems)[: draw.choice([0, draw.randrange(LONGEST - 300)])]
            + draw.choices(range(VOCAB_SIZE), k=draw.choice([1, 9, 60, 300])),
            SamplingParams(
                temperature=draw.choice([0, 1]),
                top_p=draw.choice([1, 0.9]),
                seed=index,
                max_tokens=draw.randint(1, 40),
                ignore_eos=True,
                logprobs=2,
            ),
        )
        for index in range(REQUESTS)
    ]


def bits_of(answer):
    logprobs = [{token: each.logprob for token, each in step.items()} for step in answer.logprobs]
    return list(answer.token_ids), logprobs


def start_alone(options):
    return load(**options, enable_prefix_caching=False, max_num_batched_tokens=2048)


def answer_alone(llm, requests):
    outputs = (llm.generate(ids(prompt), params, use_tqdm=False) for prompt, params in requests)
    return [bits_of(output.outputs[0]) for (output,) in outputs]


def answer_in_a_crowd(options, requests):
    engine, draw = AsyncLLM.from_engine_args(AsyncEngineArgs(**options)), random.Random(1)

    async def arrive(index, prompt, params):
        await asyncio.sleep(draw.choice([0, draw.uniform(0, 0.3)]))
        outputs = [output async for output in engine.generate(ids(prompt), params, str(index))]
        return bits_of(outputs[-1].outputs[0])

    async def gather():
        return await asyncio.gather(*(arrive(i, *each) for i, each in enumerate(requests)))

    try:
        return asyncio.run(gather())
    finally:
        engine.shutdown()


def count_differences(options, crowds=CROWDS):
    requests = make_requests()
    alone = answer_alone(start_alone(options), requests)
    crowded = (answer_in_a_crowd(options | crowd, requests) for crowd in crowds)
    return [sum(a != b for a, b in zip(alone, each, strict=True)) for each in crowded]


@pytest.fixture(params=["own", "ampere"])
def kernels(request, monkeypatch):
    if request.param == "ampere":
        monkeypatch.setenv("OCTAVO_CUDA_FP8", "ampere")
        monkeypatch.setenv("OCTAVO_CUDA_ISA", "mma")


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_no_bit_depends_on_the_crowd(name, kernels):
    assert count_differences(options_of(name)) == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "sinks", "delta"])
def test_nor_on_speculation(name):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    crowd = CROWDS[0] | {"speculative_config": drafts | {"adaptive": False}}
    assert count_differences(options_of(name), [crowd]) == [0]


@pytest.mark.gpu
def test_nor_does_one_with_two_ranks(monkeypatch):
    monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    assert count_differences(options_of("fp8") | {"tensor_parallel_size": 2}) == [0, 0]


@pytest.mark.gpu
def test_some_do_without_the_option():
    assert min(count_differences(options_of("fp8") | {"batch_invariant": False})) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "experts", "delta"])
def test_scoring_an_answer_gives_the_logprobs_of_generating_it(name):
    llm, requests = start_alone(options_of(name)), make_requests()[:20]
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=2)
    for (prompt, _), (tokens, logprobs) in zip(requests, answer_alone(llm, requests), strict=True):
        (scored,) = llm.generate(ids(prompt + tokens), scoring, use_tqdm=False)
        steps = scored.prompt_logprobs[len(prompt) :]
        assert [{token: each.logprob for token, each in step.items()} for step in steps] == logprobs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "sinks", "delta"])
def test_the_option_changes_answers_only_by_rounding(name, kernels):
    """Random weights differ between the modes if their head is tied, so these are not."""
    prompt = random.Random(2).choices(range(VOCAB_SIZE), k=300)
    scoring = SamplingParams(prompt_logprobs=0, max_tokens=1)
    scores = []
    for is_invariant in (False, True):
        llm = start_alone(options_of(name) | {"batch_invariant": is_invariant})
        (output,) = llm.generate(ids(prompt), scoring, use_tqdm=False)
        pairs = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
        scores.append([step[token].logprob for step, token in pairs])
    errors = [abs(a - b) for a, b in zip(*scores, strict=True)]
    assert statistics.mean(errors) < 0.05 * statistics.stdev(scores[0])


def test_fast_math_is_refused_whether_the_option_or_the_variable_asks(tiny_model, monkeypatch):
    with one_line_error(ValueError, "attention_math", "batch_invariant"):
        load(tiny_model, attention_math="fast", batch_invariant=True)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with one_line_error(ValueError, "attention_math", "batch_invariant"):
        load(tiny_model, attention_math="fast")
    load(tiny_model, attention_math="fast", batch_invariant=False)


def test_the_variable_is_checked(tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "yes")
    with one_line_error(ValueError, "VLLM_BATCH_INVARIANT", "yes"):
        load(tiny_model)
