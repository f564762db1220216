"""The load tool: its figures on known timings, its workloads, and whole runs on a real server."""

import asyncio
import itertools
import json
import random
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Mock
from checkpoints import edit_json
from running import one_line_error, run_python
from serving import ROOMY, serve

from octavo._checkpoint.files import locate
from octavo._cli import main
from octavo._text.tokenizer import Tokenizer
from octavo.bench._load import client, results, workloads
from octavo.bench._load.summary import summarise
from octavo.bench._load.workloads import Ask

TURNS = [("system", "be brief"), ("human", "the cat sat on the mat"), ("gpt", "the dog ate 你好")]
RECORD = {"conversations": [{"from": who, "value": text} for who, text in TURNS]}


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, *ROOMY) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(locate(tiny_model))


def bench(server, *flags):
    return main(["bench", "serve", "--base-url", server.url, *map(str, flags)])


def test_figures_of_known_timings():
    timings = [
        client.Timing(Ask("", 3), 0, [0.1, 0.2, 0.5], 0.5, 10, 3),
        client.Timing(Ask("", 3), 1, [1.3, 1.5], 1.5, 10, 3),
        client.Timing(Ask("", 1, is_disturbance=True), 0, [2], 2, 100, 1),
        client.Timing(Ask("", 3), 0, [0.9], 1, error="it broke"),
    ]
    point = summarise(timings, 2.0, None, {"ttft": 400, "itl": 250})
    assert (point.completed, point.failed, point.first_error) == (3, 1, "it broke")
    assert (point.output_tokens_per_second, point.total_tokens_per_second) == (3.5, 63.5)
    assert point.goodput == 0.5
    assert (point.ttft.median, point.ttft.p99) == pytest.approx((200, 298))
    assert (point.itl.median, point.itl.max, point.tpot.mean) == pytest.approx((200, 300, 150))
    assert point.disturbance_ttft.median == 2000


def test_arrivals_are_poisson():
    offsets = client.poisson_offsets(20_000, 50, random.Random(0))
    gaps = [later - earlier for earlier, later in itertools.pairwise(offsets)]
    assert offsets[-1] == pytest.approx(400, rel=0.03)
    assert sum(gap > 1 / 50 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)


def test_the_client_keeps_its_concurrency_and_trusts_only_whole_streams():
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    token = {"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 1}}
    streams = [[role, token, usage], [role], [token], [token, {"error": "oops"}]]
    active = []

    async def answer(request):
        active.append(request)
        parts = streams[(await request.json())["max_tokens"]]
        await asyncio.sleep(0.01)
        assert active.pop() and not active
        return web.Response(text="".join(f"data: {json.dumps(part)}\r\n\r\n" for part in parts))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", answer)
        async with Mock(app, host="127.0.0.1") as mock:
            target = client.Target(f"http://127.0.0.1:{mock.port}", None, 120, chat=True)
            return await client.send_all(target, [Ask("", i) for i in range(4)], [0] * 4, 1, int)

    good, *bad = asyncio.run(run())
    assert (good.error, len(good.arrivals), good.output_tokens) == (None, 1, 1)
    assert all(word in t.error for t, word in zip(bad, ("finish", "usage", "oops"), strict=True))


def test_sonnet_prompts_share_their_beginning(tokenizer):
    asks = workloads.synthetic(workloads.SHAPES["sonnet"], tokenizer, random.Random(0))
    one, two = tokenizer.encode([next(asks).prompt, next(asks).prompt], add_special_tokens=False)
    assert [len(one), len(two)] == pytest.approx([550, 550], abs=2)
    assert one[:199] == two[:199] and one[:220] != two[:220]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["[{0},\r\n{0}]", "{0}\r\n\r\n{0}\r\n"])
def test_sharegpt_files_as_people_save_them(tokenizer, tmp_path, encoding, layout):
    path = tmp_path / "chats.json"
    path.write_bytes(layout.format(json.dumps(RECORD, ensure_ascii=False)).encode(encoding))
    (answer,) = tokenizer.encode([TURNS[2][1]], add_special_tokens=False)
    asks = workloads.sharegpt(path, None, tokenizer, random.Random(0))
    assert list(itertools.islice(asks, 3)) == [Ask(TURNS[1][1], len(answer))] * 3


def test_sharegpt_records_with_unknown_speakers_are_counted_aloud(tokenizer, tmp_path, caplog):
    strangers = {"conversations": [{"from": who, "value": TURNS[1][1]} for who in ("a", "b")]}
    path = tmp_path / "chats.json"
    path.write_text(json.dumps([RECORD]))
    expected = next(workloads.sharegpt(path, None, tokenizer, random.Random(0)))
    assert not caplog.records
    path.write_text(json.dumps([strangers, RECORD, strangers]))
    assert next(workloads.sharegpt(path, None, tokenizer, random.Random(0))) == expected
    assert 'chats.json: 2 records have no answered turn from "human" or "user"' in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [("[{", "not JSON"), ('[{"messages": []}]', "record 1"), ("", "no question")]
)
def test_a_bad_sharegpt_file_is_named(tokenizer, tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with one_line_error(ValueError, "bad.json", cause):
        next(workloads.sharegpt(tmp_path / "bad.json", None, tokenizer, random.Random(0)))


def test_sweeps_are_saved_and_laid_over_each_other(server, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    first, second, chats = (tmp_path / f"{name}.json" for name in ("first", "second", "chats"))
    flags = ("--num-prompts", 8, "--output-len", 6, "--request-rate", 100, 200, "--json")
    assert bench(server, "--workload", "disturbed", "--long-input-len", 500, *flags, first) == 0
    chats.write_text(json.dumps([RECORD] * 16))
    sharegpt = ("--workload", "sharegpt", "--dataset-path", chats, "--endpoint", "chat")
    assert bench(server, *sharegpt, *flags, second) == 0
    for point in results.load(first).points:
        assert (point.completed, point.output_tokens) == (8, 7 * 6 + 1)
        assert point.input_tokens == 7 * 129 + 501 and point.disturbance_ttft
    assert [point.output_tokens for point in results.load(second).points] == [48, 48]

    tables = capsys.readouterr().out
    assert main(["bench", "plot", str(first), str(second), "--plot", str(tmp_path / "a.svg")]) == 0
    assert capsys.readouterr().out.split() == tables.split()
    assert all(name in (tmp_path / "a.svg").read_text() for name in ("first", "second"))

    first.write_text(json.dumps(json.loads(first.read_text()) | {"format_version": 3}))
    with one_line_error(ValueError, "first.json", "format_version"):
        results.load(first)


def test_seconds_need_a_rate(server, capsys):
    assert bench(server, "--seconds", 1) == 1
    assert "--request-rate" in capsys.readouterr().err


def latency_curves(folder, shape, *flags):
    script = Path(__file__).parents[2] / "bench" / "latency_curves.py"
    return run_python(script, folder, "--shapes", shape, *flags, OMP_NUM_THREADS="1")


def test_latency_curves_are_measured_and_redrawn(model_copy, tmp_path):
    pytest.importorskip("matplotlib")
    edit_json(model_copy / "config.json", max_position_embeddings=1024)
    engine = "--engine-flags=--device cpu --num-gpu-blocks-override 256"
    flags = ("--rates", 20, 40, "--seconds", 0.1, engine)
    status, _, log = latency_curves(tmp_path, model_copy, *flags)
    assert status == 0, log
    runs = [results.load(path) for path in tmp_path.glob("*.json")]
    assert len(runs) == 4
    for run in runs:
        counts = [(p.completed, p.input_tokens, p.output_tokens) for p in run.points]
        assert counts == [(n, n * 550, n * 150) for n in (2, 4)]
        started = run.settings["server"]
        assert ("fp8" in started["cache"]) == ("FP8" in run.label)
        assert ("--no-enable-chunked-prefill" in started["flags"]) == ("whole" in run.label)

    status, table, log = latency_curves(tmp_path, model_copy, "--redraw")
    assert status == 0, log
    assert all(table.count(run.label) == 2 for run in runs)
    assert (tmp_path / "model.png").exists()


def test_latency_curves_go_on_after_a_server_does_not_start(tiny_model, tmp_path):
    flags = ("--rates", 1, "--setups", "whole-16", "chunked-fp8")
    status, _, log = latency_curves(tmp_path, tiny_model, *flags)
    assert status == 1 and log.count("the model has 256 positions") == 2
    status, _, log = latency_curves(tmp_path, tiny_model, "--redraw")
    assert status == 1 and "no results" in log


def test_failed_requests_fail_the_run(server, capsys):
    assert bench(server, "--num-prompts", 1, "--input-len", "400k", "--max-concurrency", 1) == 1
    assert "max_model_len" in capsys.readouterr().err
