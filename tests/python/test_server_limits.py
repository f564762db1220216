"""Bad requests, rude clients and full queues."""

import contextlib
import json
import socket
import threading
import time

import pytest
from checkpoints import VOCAB_SIZE
from serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    MESSAGES,
    RESPONSES,
    ROOMY,
    events,
    serve,
    wait_for,
)


@pytest.fixture(scope="module")
def server(tiny_model):
    limits = ("--max-num-seqs", 4, "--max-queue-len", 8, "--max-n", 6, "--max-body-bytes", "2M")
    with serve(tiny_model, *ROOMY, *limits, "--max-num-batched-tokens", 16) as running:
        yield running


def start_without_reading(server, body, path=CHAT):
    connection = server.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.sock.settimeout(connection.timeout)
    connection.sock.connect(("127.0.0.1", server.port))
    wordy = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True}
    body = wordy | {"top_logprobs": 20} | body if path == CHAT else body
    connection.request("POST", path, json.dumps(body).encode())
    return contextlib.closing(connection)


BAD_FIELDS = [
    ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
    ({"prompt": []}, "empty"),
    ({"prompt": "", "add_special_tokens": False}, "empty"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": [5] * 400_000}, "max_model_len"),
    ({"prompt": ["a"] * 9}, "--max-queue-len"),
    ({"prompt": "\ud800"}, "JSON"),
    ({"logit_bias": {"1" * 5000: 1}}, "logit_bias"),
    ({"temperature": 1e300}, "temperature"),
    ({"structured_outputs": {"regex": "\0"}}, "NUL"),
    ({"top_k": 0.01}, "top_k"),
    ({"temperature": float("nan")}, "JSON"),
    ({"temperature": 10**400}, "temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1e30}, "max_tokens"),
    ({"logprobs": 21}, "logprobs"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"n": 7}, "--max-n"),
    ({"request_id": "taken"}, "request_id"),
    ({"suffix": "a"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"guided_regex": "a+"}, "guided_regex"),
]
BAD_CHAT_FIELDS = [
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": []}, "messages"),
    ({"messages": HELLO * 16385}, "16384"),
    ({"top_logprobs": 2}, "top_logprobs"),
]
BAD_BODIES = [
    (b"", "JSON"),
    (b"[]", "object"),
    (b'{"prompt": "\xff"}', "UTF-8"),
    (b'{"metadata": ' + b"[" * 32 + b"]" * 32 + b"}", "nested"),
    (b"[" * 100_000, "nested"),
]


def test_bad_requests_are_named_and_spare_their_neighbour(server):
    cases = [(COMPLETIONS, {"prompt": "the"} | fields, word) for fields, word in BAD_FIELDS]
    cases += [(CHAT, {"messages": HELLO} | fields, word) for fields, word in BAD_CHAT_FIELDS]
    cases += [(COMPLETIONS, body, word) for body, word in BAD_BODIES]
    cases += [("/detokenize", {"tokens": [-1]}, "tokens"), ("/tokenize", {}, "prompt")]
    with contextlib.closing(server.start(COMPLETIONS, ENDLESS | {"request_id": "taken"})):
        server.wait_for_load(1, 0)
        for path, body, word in cases:
            status, message = server.refusal(path, body)
            assert status == 400 and word in message, (word, message)
        server.wait_for_load(1, 0)
    server.wait_for_load(0, 0)
    assert server.refusal("/nowhere")[0] == 404
    assert server.refusal(COMPLETIONS)[0] == 405


def test_a_large_body_is_refused_whether_or_not_its_length_is_declared(server):
    assert server.refusal(COMPLETIONS, b"", {"Content-Length": str(2**40)})[0] == 413
    assert server.refusal(COMPLETIONS, iter([b" " * 2**20] * 2 + [b"{}"]))[0] == 413


def test_bad_http_is_refused_and_not_quoted_in_the_log(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\na secret\r\n\r\n")
        assert b" 400 " in connection.recv(1000)
    server.logged("bad HTTP")
    assert "secret" not in "".join(server.log)


def test_a_completion_that_fails_takes_only_its_own_request(server):
    body = {"prompt": "the", "allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}
    assert server.refusal(COMPLETIONS, body)[0] == 500
    assert server.ask(COMPLETIONS, body | {"stream": True})[-1]["error"]["code"] == 500
    assert server.ask(COMPLETIONS, {"prompt": "the"})["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_pages_wherever_the_request_is(server, stream):
    before = server.metrics()["generation_tokens_total"]
    with contextlib.closing(server.start(COMPLETIONS, {"prompt": [7] * 390_000, "stream": stream})):
        server.wait_for_load(1, 0)
    server.wait_for_load(0, 0)
    assert server.metrics()["generation_tokens_total"] == before  # It was still in its prompt.

    three = ENDLESS | {"n": 3, "stream": stream}
    with contextlib.closing(server.start(COMPLETIONS, three)):
        wait_for(lambda: server.metrics()["generation_tokens_total"] > before + 10)
        with contextlib.closing(server.start(COMPLETIONS, three)):
            server.wait_for_load(4, 2)
            with contextlib.closing(server.start(COMPLETIONS, ENDLESS | {"stream": stream})):
                server.wait_for_load(4, 3)
            server.wait_for_load(4, 2)
        server.wait_for_load(3, 0)
    server.wait_for_load(0, 0)


def test_a_full_queue_refuses_until_there_is_room(server):
    with contextlib.closing(server.start(COMPLETIONS, ENDLESS | {"n": 6})):
        server.wait_for_load(4, 2)
        assert server.refusal(COMPLETIONS, {"prompt": "the", "n": 3})[0] == 503
        with contextlib.closing(server.start(COMPLETIONS, ENDLESS | {"n": 2})):
            server.wait_for_load(4, 4)
            assert server.refusal(COMPLETIONS, b"not even read")[0] == 503
            assert server.refusal("/health")[0] == 503
    server.wait_for_load(0, 0)
    assert len(server.ask(COMPLETIONS, {"prompt": "the", "n": 6})["choices"]) == 6


def test_a_slow_reader_holds_up_nobody_and_then_gets_merged_deltas(server):
    before = server.metrics()["generation_tokens_total"]
    with start_without_reading(server, {"n": 4, "max_tokens": 3000}) as connection:
        wait_for(lambda: server.metrics()["generation_tokens_total"] == before + 12_000)
        server.wait_for_load(0, 0)
        assert server.ask(COMPLETIONS, {"prompt": "the"})["choices"]
        choices = [event["choices"][0] for event in events(connection.getresponse().read())]
    sizes = [len(choice["logprobs"]["content"]) for choice in choices]
    assert sum(sizes) == 12_000 and max(sizes) > 100


def test_clients_that_stall_are_dropped(tiny_model):
    with serve(tiny_model, *ROOMY, "--client-timeout", 1) as server:
        assert server.refusal(COMPLETIONS, b"{", {"Content-Length": "10"})[0] == 408
        with start_without_reading(server, {"n": 4}):
            server.logged("POST /v1/chat/completions disconnected")
            server.wait_for_load(0, 0)


def test_what_can_never_fit_is_refused_or_cut_short(tiny_model):
    with serve(tiny_model, "--num-gpu-blocks-override", 4) as server:
        status, message = server.refusal(COMPLETIONS, {"prompt": [5] * 100})
        assert status == 400 and "cache" in message
        answer = server.ask(COMPLETIONS, {"prompt": [5] * 60, "max_tokens": 99, "ignore_eos": True})
        assert answer["choices"][0]["finish_reason"] == "length"


def test_every_route_but_four_needs_the_key(tiny_model):
    with serve(tiny_model, "--api-key", "one", "two") as server:
        for path in ("/health", "/live", "/version", "/metrics"):
            assert server.fetch(path)[0] == 200
        generating = (COMPLETIONS, CHAT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens")
        for path in (*generating, "/tokenize", "/detokenize", "/v1/models", "/health/", "/x"):
            assert server.refusal(path, {}, {"x-api-key": "on"})[0] == 401
            assert server.refusal(path, {}, {"x-api-key": "one"})[0] != 401
            for key in ("", "Bearer", "Bearer on", "Bearer onee", "Basic one", "Bearer é"):
                assert server.refusal(path, {}, {"Authorization": key})[0] == 401
        for key in ("Bearer one", "bearer two"):
            assert server.fetch("/v1/models", None, {"Authorization": key})[0] == 200


@pytest.mark.parametrize(("flags", "health"), [((), 503), (("--health-ignores-load",), 200)])
def test_a_busy_server_is_alive(tiny_model, flags, health):
    with (
        serve(tiny_model, *ROOMY, "--max-queue-len", 1, "--api-key", "a", *flags) as server,
        contextlib.closing(server.start(COMPLETIONS, ENDLESS, {"Authorization": "Bearer a"})),
    ):
        server.wait_for_load(1, 0)
        assert (server.fetch("/health")[0], server.fetch("/live")[0]) == (health, 200)


def test_clients_that_are_slow_but_go_on_are_kept(tiny_model):
    def dribble(data):
        for byte in data:
            time.sleep(0.2)
            yield bytes([byte])

    with serve(tiny_model, *ROOMY, "--client-timeout", 2) as server:
        upload = threading.Thread(
            target=server.fetch, args=("/tokenize", dribble(b'{"prompt": "the"}'))
        )
        upload.start()
        scored = {"prompt": [7] * 250, "n": 100, "echo": True, "logprobs": 20, "max_tokens": 1}
        with start_without_reading(server, scored, COMPLETIONS) as connection:
            response = connection.getresponse()
            # Too slowly for the kernel to ask the server for more within the timeout.
            for _ in range(35):
                response.read(2**14)
                time.sleep(0.1)
            assert response.read().endswith(b"}")
        upload.join()
        server.logged("POST /tokenize 200")


def test_text_without_a_tokenizer_is_the_requests_mistake(tiny_model):
    with serve(tiny_model, "--skip-tokenizer-init") as server:
        for path, body in ((COMPLETIONS, {"prompt": "the"}), (CHAT, {"messages": HELLO})):
            status, message = server.refusal(path, body)
            assert status == 400 and "needs a tokenizer" in message
        scored = {"prompt": [5, 6], "logprobs": 1, "prompt_logprobs": 1}
        assert len(server.ask(COMPLETIONS, scored)["choices"][0]["prompt_logprobs"]) == 2
