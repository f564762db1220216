"""The load tool's agents workload, and the version of its results that came with it."""

import asyncio
import json
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Mock
from serving import ROOMY, serve

from octavo._cli import main
from octavo.bench._load import client, results
from octavo.bench._load.agents import AgentShape
from octavo.bench._load.summary import summarise
from octavo.bench._load.workloads import Ask, FollowUp

TINY = "--workload agents --turns 3 --input-len 160 --final-input-len 320 --pause 0.01"


def test_the_default_shape_is_a_coding_agents():
    shape = AgentShape()
    prompts = [shape.input_len]
    for tokens in shape.new_tokens():
        prompts.append(prompts[-1] + shape.output_len + tokens)
    assert (len(prompts), prompts[0], prompts[-1]) == (33, 12_000, 80_000)
    assert round(sum(prompts) / (33 * shape.output_len)) == 131


@pytest.mark.parametrize("chat", [False, True])
def test_each_turn_sends_the_answers_so_far_until_one_fails(chat):
    bodies = []

    async def answer(request):
        bodies.append(await request.json())
        if len(bodies) == 3:
            return web.Response(status=503)
        choices = [
            {"delta": {"content": text}} if chat else {"text": text}
            for text in ("<", f"{len(bodies)}>")
        ]
        choices += [{"delta": {"reasoning": "hm"}}, {"finish_reason": "length"}]
        events = [{"choices": [choice]} for choice in choices]
        events.append({"usage": {"prompt_tokens": 8, "completion_tokens": 3}})
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    async def run():
        app = web.Application()
        app.router.add_post(f"/v1/{'chat/' * chat}completions", answer)
        async with Mock(app, host="127.0.0.1") as mock:
            target = client.Target(f"http://127.0.0.1:{mock.port}", None, 120, chat=chat)
            ask = Ask("a", 3, follow_ups=tuple(FollowUp(0, text) for text in "bcd"))
            return await client.send_all(target, [ask], [0], None, int)

    timings = asyncio.run(run())
    assert [(t.turn, bool(t.error)) for t in timings] == [(0, False), (1, False), (2, True)]
    said = ["a", "<1>", "b", "<2>", "c"]
    if chat:
        assert [message["content"] for message in bodies[2]["messages"]] == said
        assert [message["role"][0] for message in bodies[2]["messages"]] == list("uauau")
    else:
        assert bodies[2]["prompt"] == "".join(said)
    turns = summarise(timings, math.inf, None, {}).conversations
    assert [turn.completed for turn in turns.by_turn] == [1, 1, 0, 0]
    assert turns.later.cached_percent is None


def test_first_turns_are_told_from_later_ones():
    ask = Ask("", 1, follow_ups=(FollowUp(0, ""),) * 2)
    timings = [
        client.Timing(ask, 0, [ttft], 1, tokens, 1, turn=turn, cached_tokens=cached)
        for turn, (ttft, tokens, cached) in enumerate(
            [(0.9, 100, 0), (0.1, 150, 100), (0.3, 250, None)]
        )
    ]
    turns = summarise(timings, math.inf, None, {}).conversations
    assert (turns.first.ttft.median, turns.first.cached_percent) == (900, 0)
    assert (turns.later.ttft.median, turns.later.cached_percent) == (200, 25)


def test_runs_on_random_weights_are_plotted_together(tiny_model, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    paths = [str(tmp_path / f"{endpoint}.json") for endpoint in ("completions", "chat")]
    with serve(tiny_model, *ROOMY, "--load-format", "dummy") as server:
        for path, endpoint in zip(paths, ("completions", "chat"), strict=True):
            flags = f"{TINY} --num-prompts 2 --max-concurrency 1 2 --endpoint {endpoint}".split()
            assert main(["bench", "serve", "--base-url", server.url, *flags, "--json", path]) == 0
    assert "later cached %" in capsys.readouterr().out
    for path in tmp_path.glob("*.json"):
        for point in results.load(path).points:
            turns = point.conversations
            assert (point.completed, point.output_tokens, turns.later.completed) == (6, 12, 4)
            assert turns.first.cached_percent == 0 and turns.later.cached_percent > 60
    prompts = results.load(tmp_path / "completions.json").points[0].conversations.by_turn
    assert [turn.input_tokens / 2 for turn in prompts] == pytest.approx([160, 240, 320], abs=10)

    assert main(["bench", "plot", *paths, "--plot", str(tmp_path / "both.svg")]) == 0
    drawn = (tmp_path / "both.svg").read_text()
    assert all(text in drawn for text in ("later turns", "turn, at the last level", "chat"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{TINY} --turns 1", "--turns is 1"),
        (f"{TINY} --pause inf", "--pause must be finite"),
        (f"{TINY} --output-len 80", "--final-input-len is 320"),
        ("--pause 0", "--pause does not apply to --workload random"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(flags, cause, capsys):
    assert main(["bench", "serve", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_result_of_version_1_opens_whole(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    spread = {"mean": 2.0, "median": 1.5, "p99": 8.0, "max": 9.0}
    point = {"request_rate": 4.0, "max_concurrency": None, "first_error": None, "seconds": 2.0}
    point |= {"completed": 8, "failed": 0, "input_tokens": 80, "output_tokens": 16, "goodput": 3.0}
    point |= {"requests_per_second": 4.0, "output_tokens_per_second": 8.0}
    point |= {"total_tokens_per_second": 48.0, "disturbance_ttft": None}
    point |= dict.fromkeys(("ttft", "itl", "tpot", "e2el"), spread)
    old = {"format_version": 1, "label": "old", "settings": {"seed": 0}, "points": [point]}
    path = tmp_path / "old.json"
    path.write_text(json.dumps(old))
    assert main(["bench", "plot", str(path), "--plot", str(tmp_path / "old.svg")]) == 0
    row = "4 - 8 0 4.00 3.00 8.0 48.0 1.5 8.0 1.5 8.0 9.0"
    assert " ".join(capsys.readouterr().out.splitlines()[-1].split()) == row
    assert "goodput" in (tmp_path / "old.svg").read_text()

    results.save(results.load(path), path)
    migrated = old | {"format_version": 2, "points": [point | {"conversations": None}]}
    assert json.loads(path.read_text()) == migrated
