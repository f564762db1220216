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
SMALL_GEMMA = {
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
}
# A shape, its layers, and options.
MODELS = {
    "dense": ("llama-3.1-8b", 2, {}),
    "fp8": ("llama-3.1-8b", 2, FP8_CACHE | {"quantization": "fp8"}),
    "int4": ("llama-3.1-8b-gptq", 2, {"kv_cache_dtype": "fp8_e5m2"}),
    "experts": ("qwen3-30b-a3b-fp8", 2, FP8_CACHE),
    "sinks": ("gpt-oss-20b", 2, FP8_CACHE),
    "windows": ("gemma-4-26b-a4b", 6, FP8_CACHE | {"quantization": "fp8"}),
    "delta": ("qwen3.5-35b-a3b-fp8", 4, FP8_CACHE),
    "wide-f16": ("llama-2-13b", 2, {"dtype": "float16"}),  # past 4,096, norms take another kernel
    "wide-delta": ("qwen3.5-27b-fp8", 4, {}),
    "plain-experts": ("gemma-4-26b-a4b", 6, {"hf_overrides": SMALL_GEMMA}),
}
NGRAM, MTP = {"method": "ngram", "prompt_lookup_min": 1}, {"method": "mtp"}


def options_of(name):
    shape, layers, options = MODELS[name]
    overrides = {"num_hidden_layers": layers, "vocab_size": VOCAB_SIZE}
    return options | {
        "model": SHAPES / shape,
        "device": "cuda",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "hf_overrides": overrides | options.get("hf_overrides", {}),
        "max_model_len": LONGEST + 100,
        "max_num_seqs": 128,
        "batch_invariant": True,
    }


def crowds_of(name):
    """With the delta rule, a block is as large as a state, and holds many pages."""
    many, few = (1000, 12) if "delta" in name else (6000, 130)
    cramped = {"kv_offloading_size": 0.5, "scheduling_policy": "priority"}
    return [
        {"max_num_batched_tokens": 4096, "num_gpu_blocks_override": many},
        {"max_num_batched_tokens": 200, "num_gpu_blocks_override": few} | cramped,
    ]


def make_requests(count=REQUESTS, longest=LONGEST):
    """Half begin with a part of one of a few stems. Some have so few tokens to choose from that
    drafts come true."""
    draw = random.Random(0)
    stems = [draw.choices(range(VOCAB_SIZE), k=longest - 300) for _ in range(4)]
    return [
        (
            draw.choice(stems)[: draw.choice([0, draw.randrange(longest - 300)])]
            + draw.choices(range(VOCAB_SIZE), k=draw.choice([1, 9, 60, 300])),
            SamplingParams(
                temperature=draw.choice([0, 1]),
                top_p=draw.choice([1, 0.9]),
                top_k=draw.choice([0, 0, 20]),
                allowed_token_ids=draw.choice([None, None, [5, 6]]),
                seed=index,
                max_tokens=draw.randint(1, 40),
                ignore_eos=True,
                logprobs=2,
            ),
        )
        for index in range(count)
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
        delay = draw.choice([0, draw.randrange(300)])
        await asyncio.sleep(delay / 1000)
        priority = -delay if "scheduling_policy" in options else 0  # so that latecomers preempt
        stream = engine.generate(ids(prompt), params, str(index), priority=priority)
        outputs = [output async for output in stream]
        return bits_of(outputs[-1].outputs[0])

    async def gather():
        return await asyncio.gather(*(arrive(i, *each) for i, each in enumerate(requests)))

    try:
        return asyncio.run(gather()), engine._resident.model.engine.stats()
    finally:
        engine.shutdown()


def compare(options, crowds, requests=None):
    """For each crowd, how many answers differ from those given alone, and its engine's stats."""
    requests = requests or make_requests()
    alone = answer_alone(start_alone(options), requests)
    crowded, stats = zip(*(answer_in_a_crowd(options | c, requests) for c in crowds), strict=True)
    return [sum(a != b for a, b in zip(alone, each, strict=True)) for each in crowded], stats


@pytest.fixture(params=["own", "ampere"])
def kernels(request, monkeypatch):
    if request.param == "ampere":
        monkeypatch.setenv("OCTAVO_CUDA_FP8", "ampere")
        monkeypatch.setenv("OCTAVO_CUDA_ISA", "mma")


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_no_bit_depends_on_the_crowd(name, kernels):
    differences, (roomy, cramped) = compare(options_of(name), crowds_of(name))
    assert differences == [0, 0]
    assert roomy.prefix_hits > 0
    assert cramped.preemptions > 0
    assert cramped.host_loads > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "sinks", "windows"])
def test_nor_where_keys_span_several_segments(name, kernels):
    options = options_of(name) | {"max_model_len": 13100, "num_gpu_blocks_override": 6000}
    crowds = [{"max_num_batched_tokens": 4096}, {"max_num_batched_tokens": 300}]
    assert compare(options, crowds, make_requests(24, 13000))[0] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "delta"])
def test_nor_where_a_prompt_holds_an_earlier_answer(name):
    llm, alone = load(**options_of(name)), start_alone(options_of(name))
    params = SamplingParams(seed=0, max_tokens=100, ignore_eos=True, logprobs=2)
    prompt = list(range(50))
    ((answer, _),) = answer_alone(llm, [(prompt, params)])
    turn = [([*prompt, *answer, 1, 2, 3], params)]
    assert answer_alone(llm, turn) == answer_alone(alone, turn)
    assert llm._model.engine.stats().prefix_hits > len(prompt)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "drafter"), [("fp8", NGRAM), ("sinks", NGRAM), ("delta", NGRAM), ("delta", MTP)]
)
def test_nor_on_speculation(name, drafter):
    drafts = drafter | {"num_speculative_tokens": 3, "adaptive": False}
    crowds = [crowd | {"speculative_config": drafts} for crowd in crowds_of(name)]
    differences, (stats, _) = compare(options_of(name), crowds)
    assert differences == [0, 0]
    assert stats.drafts > sum(stats.accepted_drafts)
    assert sum(stats.accepted_drafts) > 0 or drafter == MTP  # a random head guesses nothing


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "ranks"), [("fp8", 2), ("delta", 2), ("dense", 4)])
def test_nor_does_one_with_several_ranks(name, ranks, monkeypatch):
    monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    options = options_of(name) | {"tensor_parallel_size": ranks}
    assert compare(options, crowds_of(name))[0] == [0, 0]


@pytest.mark.gpu
def test_some_do_without_the_option():
    assert min(compare(options_of("fp8") | {"batch_invariant": False}, crowds_of("fp8"))[0]) > 0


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
