"""Reading a streamed reply, and noting when each of its events came."""

import json
import time
from typing import Any, NamedTuple

import aiohttp
import msgspec


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def is_role_alone(self) -> bool:
        """Some servers send this before the first token exists."""
        said = {name for name, value in (self.delta or {}).items() if value}
        return said == {"role"} and not self.finish_reason

    def content(self) -> str:
        """Without thoughts and tool calls."""
        return str(self.text or (self.delta or {}).get("content") or "")


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Reply(NamedTuple):
    text: str
    arrivals: list[float]
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None


async def read_reply(response: aiohttp.ClientResponse) -> Reply:
    """Raises ValueError unless the stream is whole."""
    pieces, arrivals, is_finished, usage = [], [], False, None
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
                arrivals.append(now)
                pieces.append(choice.content())
    if not is_finished:
        raise ValueError("the stream ended without a finish reason")
    if usage is None:
        raise ValueError("the stream had no usage, so its tokens cannot be counted")
    cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    return Reply("".join(pieces), arrivals, usage.prompt_tokens, usage.completion_tokens, cached)
