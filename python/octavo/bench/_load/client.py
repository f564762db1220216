"""Sending requests to an OpenAI-compatible server, and timing what comes back."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from octavo.bench._load.stream import read_reply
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
    turn: int = 0
    """How many requests of its conversation came before it."""
    cached_tokens: int | None = None
    """Of `input_tokens`, if the server says."""
    answer: str = ""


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
    """A request's clock starts when it is sent, after any wait for `concurrency`.

    A conversation holds no place while it pauses, and ends at its first failure.
    """
    places = asyncio.Semaphore(concurrency or len(asks))

    async def send(ask: Ask, said: Sequence[str]) -> Timing:
        async with places:
            timing = await _send(session, target, ask, said)
        on_done()
        return timing

    async def converse(ask: Ask) -> list[Timing]:
        said = [ask.prompt]
        timings = [await send(ask, said)]
        for follow_up in ask.follow_ups:
            if timings[-1].error:
                break
            await asyncio.sleep(follow_up.pause)
            said += [timings[-1].answer, follow_up.text]
            timings.append(await send(ask, said))
        return timings

    async with _session(target) as session:
        start, tasks = time.perf_counter(), []
        for ask, offset in zip(asks, offsets, strict=True):
            await asyncio.sleep(max(start + offset - time.perf_counter(), 0))
            tasks.append(asyncio.create_task(converse(ask)))
        return [timing for timings in await asyncio.gather(*tasks) for timing in timings]


def _session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
        timeout=aiohttp.ClientTimeout(total=min(target.timeout, 1e9)),
        read_bufsize=2**20,
    )


async def _send(
    session: aiohttp.ClientSession, target: Target, ask: Ask, said: Sequence[str]
) -> Timing:
    """`said` holds the user's texts and the model's in turn."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": text} for text in said]
    body = {
        "model": target.model,
        **({"messages": messages} if target.chat else {"prompt": "".join(said)}),
        "max_tokens": ask.output_len,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **target.extra_body,
    }
    url = f"{target.base_url}/v1/{'chat/' if target.chat else ''}completions"
    timing = Timing(ask, time.perf_counter(), turn=len(said) // 2)
    try:
        given = {name: value for name, value in body.items() if value is not None}
        async with session.post(url, json=given) as response:
            await _check_status(response)
            reply = await read_reply(response)
        timing.answer, timing.arrivals = reply.text, reply.arrivals
        timing.input_tokens, timing.output_tokens = reply.input_tokens, reply.output_tokens
        timing.cached_tokens = reply.cached_tokens
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        timing.error = _describe(error)
    timing.ended = time.perf_counter()
    return timing


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(
            f"status {response.status}: {(await response.text(errors='replace'))[:300]}"
        )


def _describe(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time (--timeout)"
    return " ".join(str(error).split()) or type(error).__name__
