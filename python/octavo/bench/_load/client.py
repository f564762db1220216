"""Sending requests to an OpenAI-compatible server, and timing what comes back."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from octavo.bench._load.workloads import Ask


@dataclass(frozen=True)
class Target:
    base_url: str
    """Without /v1."""
    api_key: str | None
    timeout: float
    """Seconds for one request."""
    chat: bool = False
    model: str = ""
    extra_body: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Timing:
    """One request. Times are in seconds, by `time.perf_counter`."""

    ask: Ask
    sent: float
    arrivals: list[float] = field(default_factory=list)
    """Of each event that carried tokens."""
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def list_models(target: Target) -> list[dict[str, Any]]:
    url = f"{target.base_url}/v1/models"
    try:
        async with _session(target) as session, session.get(url) as response:
            await _check_status(response)
            listing = await response.json(content_type=None)
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        raise OSError(f"{url}: {_describe(error)}; check --base-url and --api-key") from None
    match listing:
        case {"data": [_, *_] as cards} if all(isinstance(c, dict) and "id" in c for c in cards):
            return list(cards)
    raise ValueError(f"{url} lists no model; give --model and --tokenizer")


def poisson_offsets(count: int, rate: float, generator: random.Random) -> list[float]:
    """Seconds from the start to each arrival. At an infinite rate, all are 0."""
    offsets = [0.0]
    while len(offsets) < count:
        offsets.append(offsets[-1] + generator.expovariate(1) / rate)
    return offsets


async def send_all(
    target: Target,
    asks: Sequence[Ask],
    offsets: Sequence[float],
    concurrency: int | None,
    on_done: Callable[[], object],
) -> list[Timing]:
    """A request's clock starts when it is sent, after any wait for `concurrency`."""
    places = asyncio.Semaphore(concurrency or len(asks))

    async def send(ask: Ask) -> Timing:
        async with places:
            timing = await _send(session, target, ask)
        on_done()
        return timing

    async with _session(target) as session:
        start, tasks = time.perf_counter(), []
        for ask, offset in zip(asks, offsets, strict=True):
            await asyncio.sleep(max(start + offset - time.perf_counter(), 0))
            tasks.append(asyncio.create_task(send(ask)))
        return await asyncio.gather(*tasks)


def _session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
        timeout=aiohttp.ClientTimeout(total=min(target.timeout, 1e9)),
        read_bufsize=2**20,
    )


async def _send(session: aiohttp.ClientSession, target: Target, ask: Ask) -> Timing:
    messages = [{"role": "user", "content": ask.prompt}]
    body = {
        "model": target.model,
        **({"messages": messages} if target.chat else {"prompt": ask.prompt}),
        "max_tokens": ask.output_len,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **target.extra_body,
    }
    url = f"{target.base_url}/v1/{'chat/' if target.chat else ''}completions"
    timing = Timing(ask, time.perf_counter())
    try:
        given = {name: value for name, value in body.items() if value is not None}
        async with session.post(url, json=given) as response:
            await _check_status(response)
            await _read_events(response, timing)
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        timing.error = _describe(error)
    timing.ended = time.perf_counter()
    return timing


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def is_role_alone(self) -> bool:
        """Some servers send this before the first token exists."""
        said = {name for name, value in (self.delta or {}).items() if value}
        return said == {"role"} and not self.finish_reason


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


async def _read_events(response: aiohttp.ClientResponse, timing: Timing) -> None:
    is_finished, usage = False, None
    async for line in response.content:
        now, data = time.perf_counter(), line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        event = msgspec.json.decode(data, type=_Event)
        if event.error is not None:
            raise ValueError(f"the stream ended in an error: {json.dumps(event.error)[:300]}")
        usage = event.usage or usage
        for choice in event.choices or ():
            is_finished = is_finished or bool(choice.finish_reason)
            if not choice.is_role_alone():
                timing.arrivals.append(now)
    if not is_finished:
        raise ValueError("the stream ended without a finish reason")
    if usage is None:
        raise ValueError("the stream had no usage, so its tokens cannot be counted")
    timing.input_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(
            f"status {response.status}: {(await response.text(errors='replace'))[:300]}"
        )


def _describe(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time (--timeout)"
    return " ".join(str(error).split()) or type(error).__name__
