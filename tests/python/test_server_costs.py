"""Requests that multiply the server's limits, and clients that leave."""

import contextlib
import itertools
import json
import random
import re
from pathlib import Path

from schemas import SCHEMAS, record
from serving import CHAT, COMPLETIONS, ENDLESS, HELLO, ROOMY, events, serve, wait_for
from templates import LIKE_QWEN

FAULTY = Path(__file__).with_name("faulty_server.py")
VOCAB_SIZE = 40_000
MIB = 2**20
REQUEST_MEMORY, QUEUE_MEMORY = 32 * MIB, 96 * MIB
WORKING_MEMORY = 64 * MIB
"""Outside the queue's: the engine's steps and cache, and the requests that are being read."""
SMALL = {"prompt": "the", "max_tokens": 2}


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


@contextlib.contextmanager
def serve_many_tokens(model, *flags):
    """With a vocabulary that has room for many biases, and a model that costs next to nothing."""
    shape = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "num_attention_heads": 2}
    overrides = json.dumps(shape | {"num_hidden_layers": 1, "max_position_embeddings": 400_000})
    dummy = ("--load-format", "dummy", "--hf-overrides", overrides, "--max-num-batched-tokens", 64)
    with serve(model, *dummy, "--num-gpu-blocks-override", 25000, *flags) as server:
        yield server


def biases(count):
    return dict.fromkeys(map(str, range(count)), 0.5)


def draw_request(generator):
    pick = generator.choice
    body = {
        "n": pick([1, 2, 8, 128]),
        "max_tokens": pick([1, 3]),
        "stream": pick([False, True]),
        "logit_bias": biases(pick([0, 0, 300, VOCAB_SIZE])),
        "return_token_ids": pick([False, True]),
        "repetition_penalty": pick([1, 1.1]),
    }
    alternatives, length = pick([None, 0, 20]), pick([4, 40, 200])
    if generator.random() < 0.6:
        prompts = [[5] * length] * pick([1, 1, 4, 16])
        return COMPLETIONS, body | {
            "prompt": prompts,
            "logprobs": alternatives,
            "echo": pick([False, True]),
        }
    body["messages"] = [{"role": "user", "content": " the" * length}]
    if alternatives is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    if count := pick([0, 1, 4]):
        functions = [
            {"name": f"f{i}", "parameters": record(a=SCHEMAS["person"])} for i in range(count)
        ]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        body["tool_choice"] = "required"
    return CHAT, body


def outcome(connection, body):
    with contextlib.closing(connection):
        response = connection.getresponse()
        data = response.read()
    if response.status != 200:
        return re.search(r"--max-[a-z-]+", json.loads(data)["error"]["message"])[0]
    answers = events(data) if body["stream"] else [json.loads(data)]
    ended = [c["index"] for answer in answers for c in answer["choices"] if c["finish_reason"]]
    assert sorted(ended) == list(range(body["n"] * len(body.get("prompt", "1"))))
    return "answered"


def test_any_mix_of_limits_is_answered_or_refused_within_the_memory_allowed(tiny_model):
    generator, outcomes = random.Random(0), []
    limits = ("--max-request-memory", REQUEST_MEMORY, "--max-queue-memory", QUEUE_MEMORY)
    flags = ("--chat-template", LIKE_QWEN, "--max-queue-len", 256, *limits)
    with serve_many_tokens(tiny_model, *flags) as server:
        server.ask(COMPLETIONS, SMALL)
        at_rest = memory(server, "VmRSS")
        endless = server.start(COMPLETIONS, ENDLESS | {"max_tokens": 150_000})
        small_statuses = []
        for _ in range(10):
            requests = [draw_request(generator) for _ in range(6)]
            started = [(server.start(path, body), body) for path, body in requests]
            for connection, _ in started[:2]:
                connection.close()
            # It waits neither for the endless one, nor for any answer to be read.
            status, data = server.fetch(COMPLETIONS, SMALL)
            assert status == 200 or b"--max-queue-" in data
            small_statuses.append(status)
            outcomes += itertools.starmap(outcome, started[2:])
            server.wait_for_load(1, 0)
        endless.close()
        server.wait_for_load(0, 0)
        assert memory(server, "VmHWM") - at_rest < QUEUE_MEMORY + WORKING_MEMORY
    assert small_statuses.count(200) >= 5
    assert outcomes.count("answered") >= 15 and outcomes.count("--max-request-memory") >= 5


def test_a_small_request_waits_only_for_a_seat(tiny_model):
    with (
        serve_many_tokens(tiny_model, "--max-num-seqs", 2) as server,
        contextlib.ExitStack() as held,
    ):

        def start(body, running, waiting):
            connection = held.enter_context(contextlib.closing(server.start(COMPLETIONS, body)))
            server.wait_for_load(running, waiting)
            return connection

        start({"prompt": [7] * 300_000}, 1, 0)
        earlier = start(ENDLESS | {"max_tokens": 150_000}, 2, 0)
        small = start(SMALL, 2, 1)
        start(ENDLESS | {"n": 8, "max_tokens": 150_000}, 2, 9)
        earlier.close()
        assert small.getresponse().status == 200
        server.wait_for_load(2, 7)  # It went before all the later ones,
        assert server.metrics()["prompt_tokens_total"] < 100  # and the long prompt is not done.


def test_many_biases_are_allowed_but_not_times_many_completions(tiny_model):
    with serve_many_tokens(tiny_model) as server:
        body = SMALL | {"prompt": ["the"] * 4, "logit_bias": biases(VOCAB_SIZE)}
        assert len(server.ask(COMPLETIONS, body | {"n": 2})["choices"]) == 8
        before = memory(server, "VmHWM")
        status, message = server.refusal(COMPLETIONS, body | {"n": 128})
        assert status == 400 and "--max-request-memory" in message
        assert memory(server, "VmHWM") - before < 32 * MIB


def test_an_answer_that_outgrows_its_memory_ends_and_a_stream_that_is_read_does_not(tiny_model):
    wordy = {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with serve(tiny_model, *ROOMY, "--max-request-memory", "8M") as server:
        for body in (wordy, wordy | {"max_tokens": 2000}):
            status, message = server.refusal(CHAT, body)
            assert status == 400 and "--max-request-memory" in message
        assert server.metrics()["generation_tokens_total"] < 2000  # The second never began.
        server.wait_for_load(0, 0)
        last = server.ask(CHAT, wordy | {"max_tokens": 2000, "stream": True})[-1]
        assert last["choices"][0]["finish_reason"] == "length"


def test_requests_share_the_queues_memory_and_give_it_back(tiny_model):
    limits = ("--max-request-memory", "64M", "--max-queue-memory", "64M")
    large = {"prompt": "the", "n": 4, "logit_bias": biases(VOCAB_SIZE)}
    with serve_many_tokens(tiny_model, *limits) as server:
        with contextlib.closing(
            server.start(
                COMPLETIONS,
                large | {"max_tokens": 300_000, "logit_bias": biases(VOCAB_SIZE) | {"1": -100}},
            )
        ):
            server.wait_for_load(4, 0)
            status, message = server.refusal(COMPLETIONS, large)
            assert status == 503 and "--max-queue-memory" in message
            assert server.ask(COMPLETIONS, SMALL)["choices"]
        server.wait_for_load(0, 0)
        assert server.ask(COMPLETIONS, large | {"max_tokens": 1})["choices"]


def test_writing_an_answer_out_stops_when_its_client_leaves_and_holds_up_nobody(
    tiny_model, tmp_path
):
    long = {"messages": HELLO, "logprobs": True, "max_tokens": 400, "ignore_eos": True, "n": 8}
    with serve(tiny_model, *ROOMY, program=(FAULTY, tmp_path)) as server:
        pair = [server.start(CHAT, long) for _ in range(2)]
        wait_for(lambda: len([*tmp_path.glob("scoring-*")]) == 2)
        assert server.ask(COMPLETIONS, SMALL | {"echo": True, "logprobs": 20})["choices"]
        for connection in pair:
            connection.close()
        server.logged(r"(?s)disconnected.*disconnected")
        (tmp_path / "go-on").touch()
        server.ask(CHAT, long | {"n": 1})
    assert (tmp_path / "scored").read_text() == "400\n"


def test_abandoned_bodies_do_not_pile_up_behind_busy_threads(tiny_model, tmp_path):
    body = json.dumps({"prompt": " the" * MIB}).encode()
    with serve(tiny_model, program=(FAULTY, tmp_path)) as server:
        busy = [server.start(COMPLETIONS, {"prompt": " the" * 30_000}) for _ in range(2)]
        wait_for(lambda: len([*tmp_path.glob("tokenising-*")]) == 2)
        before = memory(server, "VmRSS")
        for count in range(1, 31):
            with contextlib.closing(server.start(COMPLETIONS, body)):
                for _ in range(20):  # Turns of the event loop, in which it reads the body.
                    server.fetch("/version")
            wait_for(lambda count=count: "".join(server.log).count("disconnected") == count)
        assert memory(server, "VmRSS") - before < 10 * len(body)
        for connection in busy:
            connection.close()
