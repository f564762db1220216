"""`octavo run-batch`: its answers, bad lines, and the forms that its input takes."""

import codecs
import os

import pytest
from batches import Batch, answer, encoded, request
from running import finish
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, conversing, serve


@pytest.fixture
def batch(tiny_model, tmp_path):
    return Batch(tiny_model, tmp_path)


def test_every_route_answers_as_the_server_does_in_the_inputs_order(batch):
    lines = [request("slowest", max_tokens=200, ignore_eos=True, seed=1, n=2, logprobs=2)]
    lines += [
        request(path, path, **conversing(path, seed=2)) for path in (CHAT, RESPONSES, MESSAGES)
    ]
    lines += [request("grammar", structured_outputs={"choice": ["cat", "hat"]}, seed=3)]
    batch.write(lines)
    err = batch.run()
    assert "5/5" in err and err.endswith("octavo: 5 succeeded, 0 failed\n") and "POST" not in err
    with serve(batch.model) as server:
        expected = [(r["custom_id"], answer(server.ask(r["url"], r["body"]))) for r in lines]
    assert batch.answers() == expected
    for result in batch.results():
        assert set(result) == {"id", "custom_id", "response", "error"} and result["error"] is None
        assert result["response"]["status_code"] == 200 and result["response"]["request_id"]
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def without(key, line):
    return {name: value for name, value in line.items() if name != key}


BAD_LINES = [
    # The line, then its result's custom_id, status and code.
    (b'{"custom_id": "a", ', None, 400, "invalid_json"),
    (b"[]", None, 400, "invalid_value"),
    (b'{"body": ' + b"[" * 50_000, None, 400, "invalid_json"),
    (encoded(request("caf?")).replace(b"?", b"\xe9"), None, 400, "invalid_json"),
    (encoded(request("b", prompt="caf?")).replace(b"?", b"\xe9"), "b", 400, "invalid_json"),
    (without("custom_id", request("")), None, 400, "missing_field"),
    (request(7), None, 400, "invalid_value"),
    (without("body", request("c")), "c", 400, "missing_field"),
    (request("d") | {"method": "GET"}, "d", 405, "wrong_method"),
    (request("e", "/v1/embeddings"), "e", 404, "unknown_route"),
    (request("f", stream=True), "f", 400, "unsupported_field"),
    (request("good 0"), "good 0", 400, "duplicate_custom_id"),
    (request("g", top_p=2), "g", 400, "invalid_value"),
    (request("h", model="other"), "h", 404, "unknown_model"),
    (request("i", prompt="7" * 300), "i", 400, "context_length_exceeded"),
    (request("j", prompt="7" * 2_000), "j", 413, "body_too_large"),
    (request("k", prompt="7" * 200_000), None, 413, "body_too_large"),
    (request("l") | {"body": None}, "l", 400, "invalid_json"),
]


def test_a_bad_line_fails_alone_with_its_number(batch):
    groups = [(b"", request(f"good {n}"), bad[0]) for n, bad in enumerate(BAD_LINES)]
    batch.write(line for group in groups for line in group)
    err = batch.run("--max-body-bytes", 1000)
    assert f"{len(groups)} succeeded, {len(groups)} failed; the first is line 3: " in err
    results = batch.results()
    assert [result["error"] for result in results[::2]] == [None] * len(groups)
    for index, (result, (_, *expected)) in enumerate(zip(results[1::2], BAD_LINES, strict=True)):
        error, response, number = result["error"], result["response"], 3 * index + 3
        assert [result["custom_id"], response["status_code"], error["code"]] == expected
        assert error["line"] == number
        assert error["message"] == f"line {number}: {response['body']['error']['message']}"


def test_how_the_file_was_saved_changes_nothing(batch):
    odd = "a\u2028b\u2029c\x85d"
    lines = [encoded(request(f"{odd} {n}", prompt=odd, echo=True)) for n in range(3)]
    batch.write(lines)
    batch.run()
    clean = batch.answers()
    assert [custom_id for custom_id, _ in clean] == [f"{odd} {n}" for n in range(3)]
    assert all(body["choices"][0]["text"].startswith(odd) for _, body in clean)

    windows = codecs.BOM_UTF8 + b"\r\n \t\r\n\r\n".join(lines)
    batch.input.write_bytes(windows)
    batch.run()
    assert batch.answers() == clean

    batch.input.unlink()
    os.mkfifo(batch.input)
    batch.output.unlink()
    process = batch.start("-o", "/dev/stdout", "--max-inflight", 1)
    batch.input.write_bytes(windows)
    status, out, _ = finish(process)
    batch.output.write_text(out, "utf-8")
    assert status == 0 and sorted(batch.answers()) == clean


def test_no_line_is_refused_for_a_full_queue(batch):
    batch.write(request(str(n), n=1 + n % 4) for n in range(100))
    memory = ("--max-queue-memory", "30K", "--max-request-memory", "30K")
    batch.run("--max-queue-len", 4, "--max-num-seqs", 2, *memory)
    counts = [len(body["choices"]) for _, body in batch.answers()]
    assert counts == [1 + n % 4 for n in range(100)]


def test_without_a_seed_a_line_draws_by_its_id_and_the_engines_seed(batch):
    def texts(lines, *flags):
        batch.write(lines)
        batch.run(*flags)
        return {id_: [c["text"] for c in body["choices"]] for id_, body in batch.answers()}

    body = {"prompt": ["a", "a"], "n": 2, "max_tokens": 20, "ignore_eos": True, "temperature": 2}
    lines = [request(name, COMPLETIONS, **body) for name in "abc"]
    first = texts(lines)
    assert len({text for each in first.values() for text in each}) == 12
    assert texts(lines[:0:-1]) == {name: first[name] for name in "bc"}
    assert texts(lines[:1], "--seed", 1)["a"] != first["a"]
