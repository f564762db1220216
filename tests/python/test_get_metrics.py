"""The metrics that a program reads from its own `LLM` or `AsyncLLM`."""

import asyncio

from running import load

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.v1.metrics.reader import Counter, Gauge, Histogram

PROMPT = list(range(5, 45))


def read(llm):
    """By name, and then by the reason for ending, if it has one."""
    return {
        (m.name.removeprefix("vllm:") + ":" + m.labels.get("finished_reason", "")).strip(":"): m
        for m in llm.get_metrics()
    }


def generate(llm, n=1):
    llm.generate(PROMPT, SamplingParams(n=n, max_tokens=6, ignore_eos=True), use_tqdm=False)


def test_they_count_what_was_generated(tiny_model):
    llm = load(tiny_model)
    generate(llm, n=3)
    metrics, labels = read(llm), {"model_name": str(tiny_model)}
    assert metrics["prompt_tokens"] == Counter("vllm:prompt_tokens", labels, 120)
    assert metrics["num_requests_waiting"] == Gauge("vllm:num_requests_waiting", labels, 0)
    assert metrics["generation_tokens"].value == 18
    assert (metrics["request_success:length"].value, metrics["request_success:abort"].value) == (
        3,
        0,
    )
    lengths = metrics["request_generation_tokens"]
    assert isinstance(lengths, Histogram)
    assert (lengths.labels, lengths.count, lengths.sum) == (labels, 3, 18)
    assert [lengths.buckets[bound] for bound in ("5.0", "10.0", "+Inf")] == [0, 3, 3]
    assert metrics["inter_token_latency_seconds"].count == 15


def test_the_counters_go_on_through_a_sleep(tiny_model):
    llm = load(tiny_model, block_size=16)
    for round_ in (1, 2, 3):
        generate(llm)
        generate(llm)
        llm.sleep()
        metrics = read(llm)
        assert metrics["prefix_cache_hits"].value == 32 * round_
        assert metrics["generation_tokens"].value == 12 * round_
        assert metrics["kv_cache_usage_perc"].value == 0
        llm.wake_up()


def test_an_abort_is_counted(tiny_model):
    engine = AsyncLLM(AsyncEngineArgs(tiny_model, device="cpu"))

    async def start_and_abort():
        stream = engine.generate(PROMPT, SamplingParams(n=2, max_tokens=None, ignore_eos=True), "a")
        await anext(stream)
        await stream.aclose()

    asyncio.run(start_and_abort())
    metrics = read(engine)
    engine.shutdown()
    assert metrics["request_success:abort"].value + metrics["request_success:length"].value == 2
    assert metrics["generation_tokens"].value > 0
