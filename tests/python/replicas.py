"""What the tests of Ray Serve and of the router share: processes, load and right answers."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from running import start_python
from serving import CHAT, COMPLETIONS, ENDLESS, HELLO, PATIENCE, wait_for

psutil = pytest.importorskip("psutil")

SHORT = {"prompt": "the cat", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


@contextlib.contextmanager
def background(log, *arguments, **environment):
    """A Python process, which is ended with all that it has started."""
    with log.open("wb") as output:
        process = start_python(*arguments, output=output, **environment)
    try:
        yield process
    finally:
        members = family(process) if process.poll() is None else []
        process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def addresses(process):
    """Every address that it and its children listen on or are connected to."""
    found = set()
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in member.net_connections():
                found |= {end.ip.removeprefix("::ffff:") for end in (each.laddr, each.raddr) if end}
    return found


def is_up(client):
    try:
        return client.fetch("/health")[0] == 200
    except ConnectionError:
        return False


class Stream:
    """An endless answer, read on a thread of its own."""

    def __init__(self, client, prompt):
        self.events = 0
        self._connection = client.start(COMPLETIONS, ENDLESS | {"prompt": prompt, "stream": True})
        self._socket = self._connection.sock
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        wait_for(lambda: self.events or self.is_broken())
        assert not self.is_broken()

    def is_broken(self):
        return not self._reader.is_alive()

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join(PATIENCE)
        self._connection.close()

    def _read(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for line in self._connection.getresponse():
                self.events += line.startswith(b"data: ") and b'"choices"' in line


@contextlib.contextmanager
def load_on_both(client, loads):
    """Streams, at least six, and some on each of the two replicas whose `loads()` are given."""
    streams = []
    with contextlib.ExitStack() as held:
        while len(streams) < 6 or not all(loads()):
            assert len(streams) < 26, "one replica gets everything"
            prompt = chr(ord("a") + len(streams)) * 20
            streams.append(held.enter_context(contextlib.closing(Stream(client, prompt))))
        yield streams


def check_survival(client, streams, lost, expected):
    """After a kill, `lost` streams end, the rest go on, and new requests get `expected`."""
    wait_for(lambda: any(stream.is_broken() for stream in streams))
    with ThreadPoolExecutor(4) as pool:
        prompts = [SHORT | {"prompt": prompt} for prompt in list(expected) * 4]
        answers = pool.map(lambda body: client.ask(COMPLETIONS, body), prompts)
        assert [answer["choices"] for answer in answers] == list(expected.values()) * 4
    before = [stream.events for stream in streams]
    for stream, events in zip(streams, before, strict=True):
        wait_for(lambda stream=stream, events=events: stream.is_broken() or stream.events > events)
    wait_for(lambda: sum(stream.is_broken() for stream in streams) >= lost)
    assert sum(stream.is_broken() for stream in streams) == lost < len(streams)


def short_answers(client):
    """By prompt. The prompts begin as those of `load_on_both` do, and so are routed alike."""
    prompts = [letter * 20 for letter in "abcdefgh"]
    return {each: client.ask(COMPLETIONS, SHORT | {"prompt": each})["choices"] for each in prompts}


def check_same_answers(client, server):
    """`client` leads to replicas of `server`."""
    chat = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 1}
    for path, body in (
        (COMPLETIONS, SHORT | {"model": "tiny", "logprobs": 2}),
        (COMPLETIONS, SHORT | {"model": "tiny", "prompt": [5, 6, 7]}),
        (CHAT, chat),
        (CHAT, chat | {"structured_outputs": {"choice": ["cat", "dog"]}}),
    ):
        ours, theirs = client.ask(path, body), server.ask(path, body)
        assert ours["choices"] == theirs["choices"]
        assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"]

    *deltas, last = client.ask(
        CHAT, chat | {"stream": True, "stream_options": {"include_usage": True}}
    )
    text = "".join(each["choices"][0]["delta"].get("content") or "" for each in deltas)
    whole = server.ask(CHAT, chat)
    assert text == whole["choices"][0]["message"]["content"]
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]

    assert client.ask("/v1/models")["data"][0]["id"] == "tiny"
    bad = json.dumps(SHORT | {"model": "tiny", "top_p": 7}).encode()
    assert client.refusal(COMPLETIONS, bad) == server.refusal(COMPLETIONS, bad)
