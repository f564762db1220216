"""On real weights: results that must not depend on batching, and FP8 caches."""

import statistics

import pytest
from passage import passage_for
from running import complete, ids, load

from octavo import LLM, SamplingParams

PARAMS = SamplingParams(seed=7, max_tokens=12, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def prompts(real_weights):
    """Lengths on both sides of page and chunk edges, with no prefix in common."""
    text = passage_for(real_weights)
    return [ids(text[start : start + n]) for start, n in enumerate([15, 16, 17, 33, 64])]


@pytest.fixture(scope="module", params=["auto", "fp8"])
def make(request, real_weights):
    def make(**options):
        return load(real_weights, skip_tokenizer_init=True, kv_cache_dtype=request.param, **options)

    return make


@pytest.fixture(scope="module")
def alone(make, prompts):
    """Each prompt's completion when it runs by itself, unchunked and uncached."""
    llm = make(enable_chunked_prefill=False, enable_prefix_caching=False, max_model_len=128)
    return [completions(llm, [prompt])[0] for prompt in prompts]


def completions(llm, prompts):
    return [output.outputs[0] for output in llm.generate(prompts, PARAMS, use_tqdm=False)]


@pytest.mark.parametrize(("budget", "page"), [(7, 16), (16, 16), (64, 1)])
def test_bits_do_not_depend_on_chunks_or_neighbours(make, prompts, alone, budget, page):
    llm = make(max_num_batched_tokens=budget, block_size=page, num_gpu_blocks_override=256)
    assert completions(llm, prompts) == alone


def test_bits_do_not_depend_on_order_or_prefix_hits(make, prompts, alone):
    llm = make()
    assert completions(llm, prompts[::-1]) == alone[::-1]
    again = llm.generate(prompts, PARAMS, use_tqdm=False)
    assert [output.outputs[0] for output in again] == alone
    # A prompt's last token is always computed, so a page that holds it is not a hit.
    assert [output.num_cached_tokens for output in again] == [0, 0, 16, 32, 48]


def test_bits_do_not_depend_on_preemption(make, prompts, alone):
    llm = make(num_gpu_blocks_override=20, block_size=4)
    assert completions(llm, prompts) == alone
    assert llm._model.engine.stats().preemptions > 0


def test_prompt_logprobs_survive_a_prefix_hit(make, prompts):
    llm, params = make(), SamplingParams(max_tokens=1, prompt_logprobs=1)
    first, second = (llm.generate(prompts[-1], params, use_tqdm=False)[0] for _ in range(2))
    assert len(first.prompt_logprobs) == 64
    assert first.prompt_logprobs == second.prompt_logprobs


def scores(folder, prompts, **options):
    """The log-probability of each prompt token."""
    llm = load(folder, skip_tokenizer_init=True, max_num_batched_tokens=48, **options)
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [[e.logprob for p in out.prompt_logprobs[1:] for e in p.values()] for out in outputs]


def test_fp8_answers_do_not_depend_on_who_came_first(real_weights, prompts, device):
    """One request at a time, so that the order is all that differs, on a GPU too."""
    options = {"device": device, "kv_cache_dtype": "fp8", "max_num_seqs": 1}
    forwards = scores(real_weights, prompts, **options)
    assert scores(real_weights, prompts[::-1], **options) == forwards[::-1]


def fp8_distance(folder, device, cache):
    """The mean change in a prompt token's log-probability, from the 16-bit cache's."""
    prompts = [ids(passage_for(folder))]
    (wide,) = scores(folder, prompts, device=device)
    (narrow,) = scores(folder, prompts, device=device, kv_cache_dtype=cache)
    distance = statistics.fmean(abs(a - b) for a, b in zip(narrow, wide, strict=True))
    print(f"\n{cache}, {device}: {distance:.3f} nats a token from the 16-bit cache")
    return distance


@pytest.mark.parametrize(("cache", "nats"), [("fp8_e4m3", 0.15), ("fp8_e5m2", 0.3)])
def test_fp8_caches_stay_close(hub_model, device, cache, nats):
    assert 0 < fp8_distance(hub_model, device, cache) < nats


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_caches_stay_as_close_on_a_gpu_as_on_the_cpu(real_weights, cache):
    """A bound that suits any weights, however they have been cut down."""
    on_the_cpu = fp8_distance(real_weights, "cpu", cache)
    assert 0 < fp8_distance(real_weights, "cuda", cache) < 1.5 * on_the_cpu


def test_the_first_example(hub_model, device):
    llm = LLM(
        model=hub_model,
        device=device,
        kv_cache_dtype="fp8",
        max_num_batched_tokens=512,
        num_gpu_blocks_override=64,
    )
    (output,) = llm.generate(["The capital of France is"], SamplingParams(temperature=0))
    assert output.outputs[0].text.startswith(" Paris")


def test_a_stop_string_among_cjk_and_emoji(hub_model):
    prompt = "你好🙂世界🎉" * 5 + "你"
    completion = complete(load(hub_model), prompt, temperature=0, max_tokens=40, stop="界🎉")
    assert (completion.text, completion.stop_reason) == ("好🙂世", "界🎉")
