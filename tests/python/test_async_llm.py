"""`AsyncLLM`: streams, aborts, and its life."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest
from running import load, one_line_error, wait_until_idle

from octavo import AsyncEngineArgs, AsyncLLM, SamplingParams
from octavo.sampling_params import RequestOutputKind as Kind

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture
def engine(tiny_model):
    positions = {"max_position_embeddings": 60_000}
    args = AsyncEngineArgs(
        tiny_model, device="cpu", num_gpu_blocks_override=4000, hf_overrides=positions
    )
    engine = AsyncLLM.from_engine_args(args)
    yield engine
    engine.shutdown()


def assert_idle(engine):
    assert engine.get_num_unfinished_requests() == 0
    wait_until_idle(SimpleNamespace(_model=engine._resident.model))


async def collect(stream):
    return [output async for output in stream]


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("stop", [None, "e"])
def test_a_stream_adds_up_to_the_offline_answer(engine, tiny_model, kind, stop):
    params = SamplingParams(
        n=3, seed=1, max_tokens=200, stop=stop, logprobs=2, prompt_logprobs=1, output_kind=kind
    )
    (whole,) = load(tiny_model).generate("the 你好", params, use_tqdm=False)
    outputs = asyncio.run(collect(engine.generate("the 你好", params, "mine")))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {output.request_id for output in outputs} == {"mine"}
    assert outputs[0].prompt_logprobs == whole.prompt_logprobs
    assert len(outputs) == 1 or kind is not Kind.FINAL_ONLY
    for answer in whole.outputs:
        parts = [
            part for output in outputs for part in output.outputs if part.index == answer.index
        ]
        if kind is not Kind.DELTA:
            assert parts[-1] == answer
            assert all(answer.text.startswith(part.text) for part in parts)
            continue
        assert "".join(part.text for part in parts) == answer.text
        assert [token for part in parts for token in part.token_ids] == answer.token_ids
        assert [entry for part in parts for entry in part.logprobs] == answer.logprobs
        assert parts[-1].cumulative_logprob == pytest.approx(answer.cumulative_logprob)
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            answer.finish_reason
        ]


def test_an_abort_ends_its_stream_alone(engine):
    async def main():
        doomed, other = engine.generate("a", ENDLESS, "x"), engine.generate("a", ENDLESS, "y")
        first, _ = await anext(doomed), await anext(other)
        await engine.abort(["x", "unknown"])
        again = engine.generate("a", ENDLESS, "x")
        await anext(again)
        (last,) = await collect(doomed)
        assert last.finished and last.outputs[0].finish_reason == "abort"
        assert len(first.outputs[0].token_ids) <= len(last.outputs[0].token_ids)
        assert not (await anext(other)).finished and not (await anext(again)).finished
        await other.aclose()
        await again.aclose()

    asyncio.run(main())
    assert_idle(engine)


def test_aborts_and_cancellations_at_any_moment(engine, tiny_model):
    draw, names = random.Random(0), map(str, itertools.count())
    params = SamplingParams(seed=5, max_tokens=30, ignore_eos=True)
    (expected,) = load(tiny_model).generate("the cat", params, use_tqdm=False)

    async def client():
        name, fate = next(names), draw.choice(["finish", "abort", "cancel"])
        stream = engine.generate("the cat", params if fate == "finish" else ENDLESS, name)
        task = asyncio.create_task(collect(stream))
        await asyncio.sleep(draw.choice([0, 0.001, 0.02]))
        if fate == "cancel":
            task.cancel()
            await asyncio.wait([task])
        elif fate == "abort":
            await engine.abort(name)
            assert (await task)[-1].outputs[0].finish_reason == "abort"
        else:
            assert (await task)[-1].outputs == expected.outputs

    async def crowd():
        await asyncio.gather(*(client() for _ in range(50)))

    for _ in range(4):  # Each in a loop of its own.
        asyncio.run(crowd())
    assert_idle(engine)


def test_a_bad_request_fails_alone(engine):
    for prompt, params in [
        ([10**6], ENDLESS),
        ("a", SamplingParams(temperature=1e300)),
        ("a", {}),
    ]:
        with pytest.raises(ValueError):
            asyncio.run(collect(engine.generate(prompt, params, "x")))
    assert asyncio.run(collect(engine.generate("a", SamplingParams(), "x")))[-1].finished
    assert_idle(engine)


def test_sleep_aborts_and_wake_up_serves_again(engine):
    async def main():
        for _ in range(3):
            running = engine.generate("a", ENDLESS, "x")
            await anext(running)
            await engine.sleep()
            assert (await collect(running))[-1].outputs[0].finish_reason == "abort"
            assert await engine.is_sleeping()
            with one_line_error(RuntimeError, "asleep"):
                await anext(engine.generate("a", ENDLESS, "x"))
            assert await engine.wake_up()
        await engine.check_health()

    asyncio.run(main())


def test_no_request_starts_while_a_sleep_is_queued(engine):
    async def client():
        while True:
            try:
                await collect(engine.generate("a", ENDLESS, "x"))
            except RuntimeError as error:
                assert "asleep" in str(error)

    async def main():
        clients = [asyncio.create_task(client()) for _ in range(4)]
        for _ in range(60):
            await engine.sleep()
            await asyncio.gather(engine.wake_up(), engine.sleep())
            await engine.wake_up()
        assert not any(each.done() for each in clients)
        await engine.check_health()

    asyncio.run(main())


def test_requests_may_share_an_id(engine):
    async def main():
        streams = [engine.generate("a", ENDLESS, "x") for _ in range(2)]
        for stream in streams:
            await anext(stream)
        await engine.abort("x")
        for stream in streams:
            assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"

    asyncio.run(main())
    assert_idle(engine)


def test_a_shutdown_fails_what_runs(engine):
    async def main():
        running = engine.generate("a", ENDLESS, "x")
        await anext(running)
        engine.shutdown()
        for call in (collect(running), anext(engine.generate("a", ENDLESS, "y"))):
            with one_line_error(RuntimeError, "shut down"):
                await call

    asyncio.run(main())
