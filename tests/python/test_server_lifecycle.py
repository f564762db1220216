"""Starting, stopping and failing."""

import contextlib
import json
import signal
import socket
import time
from pathlib import Path

import pytest
from running import run_python, start_python
from serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    PATIENCE,
    ROOMY,
    Client,
    events,
    serve,
    wait_for,
)

FAULTY = Path(__file__).with_name("faulty_server.py")


def start_endless_pair(server):
    pair = [server.start(COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True)]
    server.wait_for_load(2, 0)
    return pair


def errors_of(pair):
    whole, streamed = (connection.getresponse() for connection in pair)
    errors = [json.loads(whole.read())["error"], events(streamed.read())[-1]["error"]]
    assert whole.status == errors[0]["code"]
    for connection in pair:
        connection.close()
    return errors


def test_sigterm_stops_admission_and_finishes_what_was_accepted(tiny_model):
    body = json.dumps({"prompt": "the", "max_tokens": 200, "ignore_eos": True}).encode()
    with serve(tiny_model, *ROOMY, "--shutdown-timeout", 600) as server:
        running = server.start(COMPLETIONS, ENDLESS | {"max_tokens": 4000, "stream": True})
        stream = running.getresponse()
        # This one is accepted, and keeps the server waiting for as long as the test needs.
        headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
        accepted = server.start(COMPLETIONS, b"", headers)
        assert accepted.sock.recv(100).startswith(b"HTTP/1.1 100")

        server.process.send_signal(signal.SIGTERM)
        server.logged("shutting down")
        assert server.refusal("/health")[0] == server.refusal(COMPLETIONS, body)[0] == 503
        assert server.fetch("/live")[0] == 200
        accepted.send(body)
        assert json.load(accepted.getresponse())["usage"]["completion_tokens"] == 200
        assert events(stream.read())[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(0, 1), (0.2, 1), (600, 2)])
def test_the_deadline_or_a_second_signal_ends_what_is_left(tiny_model, seconds, signals):
    with serve(tiny_model, *ROOMY, "--shutdown-timeout", seconds) as server:
        pair = start_endless_pair(server)
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            server.logged("shutting down")
        assert [error["code"] for error in errors_of(pair)] == [503, 503]
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("seconds", ["-1", "nan", "soon"])
def test_a_bad_shutdown_timeout_is_refused(tiny_model, seconds):
    status, _, err = run_python("-m", "octavo", "serve", tiny_model, "--shutdown-timeout", seconds)
    assert status == 2 and f"--shutdown-timeout: {seconds!r} is not a number from 0 up" in err


def check_failure(server, pair, cause):
    assert all(error["code"] == 500 and cause in error["message"] for error in errors_of(pair))
    with contextlib.suppress(ConnectionError):  # It may have gone already.
        assert server.fetch("/health")[0] == server.fetch("/live")[0] == 503
    assert server.process.wait(PATIENCE) == 1


def test_a_failed_engine_ends_the_process(tiny_model, tmp_path):
    with serve(tiny_model, *ROOMY, program=(FAULTY, tmp_path)) as server:
        pair = start_endless_pair(server)
        (tmp_path / "fail").touch()
        check_failure(server, pair, "closed")


def test_a_hung_step_ends_the_process(tiny_model):
    flags = ("--step-timeout", 5, "--max-num-batched-tokens", "200k")
    with serve(tiny_model, *ROOMY, *flags) as server:
        pair = start_endless_pair(server)
        # As one step, this is some 10 TFLOP for one thread.
        with contextlib.closing(server.start(COMPLETIONS, {"prompt": [7] * 199_000})):
            check_failure(server, pair, "--step-timeout")


def test_tokenising_a_long_prompt_pauses_nobody(tiny_model, tmp_path):
    with serve(tiny_model, program=(FAULTY, tmp_path)) as server:
        pair = [server.start(COMPLETIONS, {"prompt": " the" * 100_000}) for _ in range(2)]
        wait_for(lambda: len([*tmp_path.glob("tokenising-*")]) == 2)
        for echo in (False, True):
            assert server.ask(COMPLETIONS, {"prompt": "the", "stream": True, "echo": echo})
        (tmp_path / "go-on").touch()
        for long in pair:
            assert "max_model_len" in json.load(long.getresponse())["error"]["message"]


def test_compiling_a_grammar_pauses_nobody(tiny_model, tmp_path):
    with serve(tiny_model, program=(FAULTY, tmp_path)) as server:
        known = {"prompt": "the", "structured_outputs": {"choice": ["b"]}}
        (tmp_path / "go-on").touch()
        server.ask(COMPLETIONS, known)
        for switch in list(tmp_path.iterdir()):
            switch.unlink()

        slow = server.start(COMPLETIONS, {"prompt": "the", "structured_outputs": {"choice": ["a"]}})
        wait_for(lambda: any(tmp_path.glob("compiling-*")))
        assert server.ask(COMPLETIONS, {"prompt": "the", "stream": True})
        assert server.ask(COMPLETIONS, known)["choices"][0]["text"] == "b"
        (tmp_path / "go-on").touch()
        assert json.load(slow.getresponse())["choices"][0]["text"] == "a"


@pytest.mark.parametrize("stream", [False, True])
def test_writing_out_a_backlog_of_logprobs_pauses_nobody(tiny_model, tmp_path, stream):
    body = {"messages": HELLO, "logprobs": True, "max_tokens": 1000, "ignore_eos": True}
    (tmp_path / "hold").touch()
    with serve(tiny_model, *ROOMY, program=(FAULTY, tmp_path)) as server:
        behind = server.start(CHAT, body | {"stream": stream})
        wait_for(lambda: server.metrics()["prefix_cache_queries_total"])
        server.wait_for_load(0, 0)
        (tmp_path / "hold").unlink()
        wait_for(lambda: any(tmp_path.glob("scoring-*")))
        assert server.ask(COMPLETIONS, {"prompt": "the", "logprobs": 1})["choices"]
        (tmp_path / "go-on").touch()
        data = behind.getresponse().read()
    (answer,) = events(data) if stream else [json.loads(data)]
    assert len(answer["choices"][0]["logprobs"]["content"]) == 1000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--port"),
        (["--chat-template", "absent.jinja"], "no file"),
        (["--chat-template", "{% if %}"], "line 1"),
        (["--api-key", ""], "empty"),
        (["--allowed-origins", "https://example.com/"], "--allowed-origins"),
        (["--ssl-certfile", "absent.pem"], "absent.pem"),
    ],
)
def test_a_bad_start_is_one_line_before_the_model_loads(tiny_model, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = run_python("-m", "octavo", "serve", tiny_model, "--port", port, *flags)
    assert status == 1 and cause in err and err.count("\n") == 1


def test_a_template_file_that_is_not_utf8_is_named_with_its_flag(tiny_model, tmp_path):
    template = tmp_path / "wide.jinja"
    for encoding in ("utf-16", "utf-16-le"):
        template.write_text("{{ 1 }}", encoding)
        status, _, err = run_python(
            "-m", "octavo", "serve", tiny_model, "--chat-template", template
        )
        assert status == 1 and all(
            word in err for word in ("--chat-template", "wide.jinja", "UTF-8")
        )


def test_a_fault_of_the_servers_own_is_a_logged_500(tiny_model, tmp_path):
    (tmp_path / "bug").touch()
    with serve(tiny_model, program=(FAULTY, tmp_path)) as server:
        status, message = server.refusal(COMPLETIONS, {"prompt": "the"})
        assert status == 500 and "a bug" not in message
        server.logged("(?s)Traceback.*ValueError: a bug")
        server.log.clear()


def test_a_pause_of_the_whole_process_is_no_hang(tiny_model):
    flags = ("--step-timeout", 3, "--client-timeout", 3, "--max-num-batched-tokens", "200k")
    with serve(tiny_model, *ROOMY, *flags) as server:
        upload = server.start("/tokenize", b"", {"Content-Length": "15"})
        with contextlib.closing(server.start(COMPLETIONS, {"prompt": [7] * 199_000})):
            server.wait_for_load(1, 0)
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(3.2)
            server.process.send_signal(signal.SIGCONT)
            time.sleep(0.2)  # For the poll that was under way to end.
            assert server.fetch("/health")[0] == 200
        upload.send(b'{"prompt": "a"}')
        assert upload.getresponse().status == 200


def test_a_log_that_nobody_reads_costs_only_its_lines(tiny_model):
    usual = ("--port", 0, "--device", "cpu", "--num-gpu-blocks-override", 16)
    with start_python("-m", "octavo", "serve", tiny_model, *usual, VLLM_API_KEY="") as process:
        try:
            listening = next(line for line in process.stderr if b"listening" in line)
            client = Client(int(listening.rpartition(b":")[2]))
            with contextlib.closing(client.connect()) as connection:
                connection.timeout = 20
                for _ in range(5000):
                    connection.request("GET", "/" + "x" * 99)
                    assert connection.getresponse().read()
            assert client.metrics()["octavo:dropped_log_lines_total"] > 0
            assert client.ask(COMPLETIONS, {"prompt": "the"})["choices"]
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
