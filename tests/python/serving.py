"""A server in another process, on a free loopback port, and plain ways to talk to it."""

import contextlib
import http.client
import json
import re
import threading
import time

import pytest
from running import start_python

# A machine that only runs the GPU tests from a checkout may lack these. Any other run then fails
# in test_cli.py, so that it cannot pass without the server's tests.
for library in ("aiohttp", "llguidance", "msgspec", "uvloop"):
    pytest.importorskip(library)
prometheus = pytest.importorskip("prometheus_client.parser")

PATIENCE = 120
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "the cat"}]
# With these, ENDLESS runs for minutes: until a test ends it.
ROOMY = (
    "--hf-overrides",
    '{"max_position_embeddings": 400000}',
    "--num-gpu-blocks-override",
    25000,
)
ENDLESS = {"prompt": "the", "max_tokens": 390_000, "ignore_eos": True}


def conversing(path, messages=HELLO, max_tokens=8, **fields):
    """The same request for chat, Responses or Messages."""
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": max_tokens, **fields}
    return {"messages": messages, "max_tokens": max_tokens, **fields}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def events(data):
    """A whole stream's events, parsed."""
    if data.startswith(b"event: "):
        named = re.findall(rb"event: (.*)\ndata: (.*)\n\n", data)
        assert b"".join(b"event: %b\ndata: %b\n\n" % each for each in named) == data
        assert all(json.loads(fields)["type"] == name.decode() for name, fields in named)
        return [json.loads(fields) for _, fields in named]
    *parts, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(part.removeprefix(b"data: ")) for part in parts]


class Client:
    def __init__(self, port, prefix=""):
        self.port = port
        self.prefix = prefix
        self.url = f"http://127.0.0.1:{port}{prefix}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def start(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        method = method or ("GET" if body is None else "POST")
        connection.request(method, self.prefix + path, data, headers)
        return connection

    def exchange(self, path, body=None, headers=None, method=None):
        """The response's status, headers and body."""
        with contextlib.closing(self.start(path, body, headers, method)) as connection:
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def fetch(self, path, body=None, headers=None):
        return self.exchange(path, body, headers)[::2]

    def ask(self, path, body=None):
        """The answer, or a stream's events."""
        status, data = self.fetch(path, body)
        assert status == 200, data
        return events(data) if body and body.get("stream") else json.loads(data)

    def refusal(self, path, body=None, headers=None):
        status, data = self.fetch(path, body, headers)
        error = json.loads(data)["error"]
        if path.startswith(MESSAGES):
            assert json.loads(data)["type"] == "error" and set(error) == {"message", "type"}
            return status, error["message"]
        assert set(error) == {"message", "type", "param", "code"}
        is_too_long = "maximum context length" in error["message"]
        code = "context_length_exceeded" if is_too_long else status
        is_forgotten = "--max-stored-bytes" in error["message"]
        assert error["code"] == ("previous_response_not_found" if is_forgotten else code)
        return status, error["message"]

    def samples(self):
        families = prometheus.text_string_to_metric_families(self.fetch("/metrics")[1].decode())
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """By name, without the prefix, summed over labels."""
        values = {}
        for sample in self.samples():
            name = sample.name.removeprefix("vllm:")
            values[name] = values.get(name, 0) + sample.value
        return values

    def wait_for_load(self, running, waiting):
        def is_reached():
            now = self.metrics()
            return (now["num_requests_running"], now["num_requests_waiting"]) == (running, waiting)

        wait_for(is_reached)
        assert (self.metrics()["kv_cache_usage_perc"] > 0) == (running > 0)


class Server(Client):
    def __init__(self, process):
        self.process = process
        self.log = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        super().__init__(int(self.logged(r"listening on https?://127\.0\.0\.1:(\d+)")[1]))

    def logged(self, pattern):
        def search():
            is_over = not self._reader.is_alive()
            found = re.search(pattern, "".join(self.log))
            assert found or not is_over, "".join(self.log)
            return found

        return wait_for(search)

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line.decode(errors="replace"))


@contextlib.contextmanager
def serve(model, *flags, program=("-m", "octavo"), **environment):
    usual = ("--port", 0, "--device", "cpu", "--num-gpu-blocks-override", 128)
    arguments = (*program, "serve", model, "--served-model-name", "tiny", *usual, *flags)
    process = start_python(*arguments, OMP_NUM_THREADS="1", VLLM_API_KEY="", **environment)
    try:
        server = Server(process)
        yield server
    finally:
        process.kill()
        process.wait()
    server._reader.join()
    process.stdout.close()
    process.stderr.close()
    assert "Traceback" not in "".join(server.log), "".join(server.log[-60:])
