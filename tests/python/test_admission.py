"""Who starts when: equal prompts, and priorities."""

import asyncio

import pytest
from running import load, one_line_error, wait_until_idle
from serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, RESPONSES, ROOMY, conversing, serve

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams

LONG = {"hf_overrides": {"max_position_embeddings": 60_000}, "num_gpu_blocks_override": 4000}
PROMPT = [2 + position * position % 300 for position in range(2000)]
BRIEF = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=0)
UNLIMITED = SamplingParams(max_tokens=None, ignore_eos=True)


def test_equal_prompts_are_computed_once(tiny_model, device):
    llm = load(tiny_model, device=device, max_num_batched_tokens=8192, **LONG)
    outputs = llm.generate([PROMPT] * 4, BRIEF, use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [0, 1984, 1984, 1984]


def test_completions_share_their_prompt_unless_caching_is_off(tiny_model):
    params = SamplingParams(n=8, seed=0, max_tokens=4, ignore_eos=True, logprobs=0)
    answers = []
    for caching, prompt_tokens in ((True, 200 + 7 * 8), (False, 8 * 200)):
        llm = load(tiny_model, enable_prefix_caching=caching)
        answers.append(llm.generate(PROMPT[:200], params, use_tqdm=False)[0].outputs)
        assert llm._model.engine.stats().computed_tokens == prompt_tokens + 8 * 3
    assert answers[0] == answers[1]


def test_the_most_urgent_prompt_of_a_call_runs_first(tiny_model):
    llm = load(tiny_model, scheduling_policy="priority", max_num_seqs=1)
    outputs = llm.generate([PROMPT[:40]] * 3, BRIEF, priority=[3, -1, 0], use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [32, 0, 32]


@pytest.mark.parametrize(
    ("priority", "words"),
    [([1], "2 prompts and 1 priorities"), (0.5, "an integer"), (2**63, "at most")],
)
def test_a_bad_priority_is_refused(tiny_model, priority, words):
    llm = load(tiny_model, scheduling_policy="priority")
    with one_line_error(ValueError, words):
        llm.generate([[5], [6]], BRIEF, priority=priority)
    wait_until_idle(llm)


def test_an_urgent_stream_preempts_an_endless_one(tiny_model):
    options = {"device": "cpu", "scheduling_policy": "priority", "max_num_seqs": 1, **LONG}
    engine = AsyncLLM(AsyncEngineArgs(tiny_model, **options))

    async def overtake():
        endless = engine.generate([5], UNLIMITED, "endless")
        await anext(endless)
        *_, last = [each async for each in engine.generate([6], BRIEF, "urgent", priority=-1)]
        assert await engine.reset_prefix_cache(reset_running_requests=True)
        assert last.finished and not (await anext(endless)).finished
        await endless.aclose()

    asyncio.run(overtake())
    assert engine._resident.model.engine.stats().preemptions == 1
    engine.shutdown()


def test_every_route_takes_a_priority(tiny_model):
    flags = ("--scheduling-policy", "priority", "--max-num-seqs", 1, *ROOMY)
    with serve(tiny_model, *flags) as server:
        connection = server.start(COMPLETIONS, ENDLESS | {"priority": 1})
        for count, path in enumerate((CHAT, RESPONSES, MESSAGES), start=1):
            server.wait_for_load(1, 0)
            server.ask(path, conversing(path, priority=-1))
            assert server.metrics()["num_preemptions_total"] == count
        server.wait_for_load(1, 0)
        body = conversing(CHAT, priority=5)
        assert server.fetch(CHAT, body, {"x-vllm-priority": "-1"})[0] == 200
        assert server.metrics()["num_preemptions_total"] == 4
        for bad in ("high", "0.5", "9" * 19, "9" * 20):
            status, message = server.refusal(CHAT, body, {"X-Vllm-Priority": bad})
            assert status == 400 and "priority" in message.lower()
        connection.close()
