"""The log: times, levels, and refusals with their reasons but none of a client's text."""

import copy
import datetime
import itertools
import re
import socket
import time

import pytest
from running import run_python
from scripted import CITY, serve_scripted
from serving import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, conversing, serve

CANARY = "canary"
FORM = {"type": "json_schema", "json_schema": {"name": "n", "schema": CITY}}
FUNCTION = {"name": "f", "description": "d", "parameters": CITY}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SAMPLING = {"model": "tiny", "stop": ["x"], "logit_bias": {"5": 1}, "top_p": 1, "cache_salt": "s"}
BODIES = {
    COMPLETIONS: {"prompt": ["a"], "max_tokens": 1, "structured_outputs": {"regex": "a+"}}
    | SAMPLING,
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "b"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"k": "v"},
        "reasoning_effort": "low",
        "max_tokens": 1,
    },
    f"{CHAT}/render": {"messages": HELLO, "response_format": FORM},
    RESPONSES: {
        "input": [{"type": "message", "role": "user", "content": "a"}],
        "tools": [{"type": "function", **FUNCTION}],
        "reasoning": {"effort": "low"},
        "previous_response_id": None,
        "max_output_tokens": 1,
    },
    MESSAGES: {
        "system": "s",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "tools": [{"name": "f", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "f"},
        "max_tokens": 1,
    },
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
}
_ids = itertools.count()


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    flags = ("--tool-call-parser", "auto", "--allowed-origins", "http://page.test")
    with serve_scripted(tiny_model, tmp_path_factory.mktemp("logged"), *flags) as running:
        yield running.server


def logged_for(server, path, body=None, headers=None, method=None):
    """A request's status, and what it added to the log."""
    id_, start = f"id-{next(_ids)}", len(server.log)
    status = server.exchange(path, body, {"X-Request-Id": id_} | (headers or {}), method)[0]
    while not any(re.search(f"request {id_}: .* in .* s", line) for line in server.log[start:]):
        assert server.process.poll() is None
        time.sleep(0.001)
    return status, "".join(server.log[start:])


def with_canary(value):
    """Copies of `value`, with the canary as each part, as each key, and as one more key."""
    yield CANARY
    if isinstance(value, dict):
        yield value | {CANARY: CANARY}
        for renamed in value:
            yield {CANARY if key == renamed else key: each for key, each in value.items()}
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in with_canary(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize("path", BODIES)
def test_a_refusal_logs_no_part_of_its_body(server, path):
    assert logged_for(server, path, BODIES[path])[0] == 200
    refusals = 0
    for body in with_canary(BODIES[path]):
        # As it is, and with a fault that is found only once all of it has been read.
        late = [body | {"min_tokens": 2, "max_tokens": 1}] if isinstance(body, dict) else []
        for each in [body, *late]:
            status, log = logged_for(server, path, each)
            assert status in (200, 400, 404), each
            if status != 200:
                refusals += 1
                assert CANARY not in log and re.search(rf"WARNING .* {status} \(\w+", log), log
            elif CANARY in log:
                assert re.search(rf"the field '[\w.]*{CANARY}' is unknown", log), log
    assert refusals >= 5


@pytest.mark.parametrize(
    ("method", "path", "headers", "words"),
    [
        ("GET", f"/{CANARY}", {}, "GET (unknown route) 404 (unknown_route)"),
        ("GET", f"{MESSAGES}/{CANARY}", {}, "GET (unknown route) 404 (unknown_route)"),
        ("GET", f"/v1/models/{CANARY}", {}, "GET /v1/models/NAME 404 (unknown_model: model)"),
        ("GET", f"/tokenize?{CANARY}={CANARY}", {}, "GET /tokenize 405 (wrong_method)"),
        ("POST", CHAT, {"Content-Encoding": CANARY}, "415 (content_encoding)"),
        ("POST", CHAT, dict.fromkeys([CANARY, "Authorization", "User-Agent"], CANARY), "400"),
        (
            "OPTIONS",
            CHAT,
            {"Origin": CANARY, "Access-Control-Request-Method": CANARY},
            "cors_origin",
        ),
    ],
)
def test_a_refusal_logs_no_path_or_header(server, method, path, headers, words):
    _, log = logged_for(server, path, b"", headers, method)
    assert words in log and CANARY not in log


def test_bad_http_is_counted_and_not_quoted(server):
    before, start = server.metrics()["octavo:request_errors_total"], len(server.log)
    for head in (f"{CANARY} / HTTP/1.1", f"POST {CHAT} HTTP/1.1\r\nContent-Length: {CANARY}"):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n".encode())
            assert b" 400 " in connection.recv(1000)
    server.logged("(?s)(WARNING octavo: refused a request: bad HTTP.*){2}")
    assert CANARY not in "".join(server.log[start:])
    assert server.metrics()["octavo:request_errors_total"] == before + 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_p": 2}, "invalid_value: top_p"),
        ({"top_k": "many"}, "invalid_value: top_k"),
        ({"messages": None}, "missing_field: messages"),
        ({"temprature": 0}, "unknown_field"),
        ({"top_a": 1}, "unsupported_field: top_a"),
        ({"messages": [{"role": "sytem"}]}, "invalid_conversation"),
        ({"structured_outputs": {"regex": "("}}, "invalid_schema"),
        ({"messages": [{"role": "user", "content": "7" * 400_000}]}, "context_length_exceeded"),
    ],
)
def test_a_400_is_logged_with_its_reason_and_its_field(server, fields, cause):
    _, log = logged_for(server, CHAT, conversing(CHAT) | fields)
    assert f"POST {CHAT} 400 ({cause}) in " in log


def test_every_line_has_its_time_in_utc_and_its_level(tiny_model):
    with serve(tiny_model, TZ="XYZ-9") as server:
        logged_for(server, "/tokenize", {"prompt": "a"})
    assert any("INFO octavo: cache: " in line for line in server.log)
    for line in server.log:
        when, level, name, _ = line.split(" ", 3)
        age = time.time() - datetime.datetime.strptime(when, "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
        assert 0 <= age < 3600 and (level, name) == ("INFO", "octavo:")


def test_a_level_hides_all_that_is_below_it_but_the_address(tiny_model):
    with serve(tiny_model, VLLM_LOGGING_LEVEL="warning") as server:
        server.ask("/tokenize", {"prompt": "a"})
        logged_for(server, "/nowhere")
    assert [line.split()[1:4:2] for line in server.log] == [
        ["INFO", "listening"],
        ["WARNING", "request"],
    ]


def test_the_level_holds_outside_the_server_and_must_be_one(tiny_model):
    generate = ("-m", "octavo", "generate", tiny_model, "a", "--device", "cpu")
    generate += ("--num-gpu-blocks-override", 32)
    status, _, err = run_python(*generate, VLLM_LOGGING_LEVEL="ERROR")
    assert status == 0 and "kernels" not in err
    status, _, err = run_python(*generate, VLLM_LOGGING_LEVEL="loud")
    assert status == 1 and err.startswith("octavo: error: VLLM_LOGGING_LEVEL must be one of")
