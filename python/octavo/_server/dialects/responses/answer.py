"""A reply as OpenAI's response, or its stream of events."""

import itertools
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import encode

from octavo._server.dialects.dialect import openai_error
from octavo._server.dialects.parts import Part, PartsAnswer
from octavo._server.dialects.responses.output import CALLS, OutputItem, Prose
from octavo._server.dialects.responses.store import Store
from octavo._server.dialects.responses.tools import Callee
from octavo._server.protocol.choices import Usage
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json
from octavo._server.protocol.order import Order


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a response needs of its request."""

    model_name: str
    echo: Mapping[str, Raw]
    callees: Mapping[str, Callee]
    include_reasoning: bool
    store: Store | None
    items: bytes
    """The conversation so far, for the store."""


class ResponseAnswer(PartsAnswer):
    def __init__(self, setting: Setting, order: Order, request_id: str) -> None:
        super().__init__(order, include_reasoning=setting.include_reasoning)
        self._setting = setting
        self._sequence = itertools.count()
        self._item: OutputItem | None = None
        self._output: list[Json] = []
        # It opens the stored conversation, so it is not the request's id, which is no secret.
        self._id = f"resp_{secrets.token_hex(24)}"
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": setting.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "temperature": order.params.temperature,
            "top_p": order.params.top_p,
            "truncation": "disabled",
            **setting.echo,
        }

    def error_events(self, error: ApiError) -> bytes:
        """Codex reads the first of these two, and OpenAI's client raises at the second."""
        self._begin_once()
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failure["message"] = str(error)
        response = self._response | {"status": "failed", "error": failure}
        self._emit("response.failed", {"response": response})
        self._emit("error", {**failure, "param": error.param, "error": openai_error(error)})
        return b"".join(self._take_unsent())

    def _emit(self, kind: str, fields: Json) -> None:
        super()._emit(kind, {"sequence_number": next(self._sequence), **fields})

    def _begin(self, cached_tokens: int) -> None:
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, {"response": self._response})

    def _ping(self) -> None:
        """An event, since a client that times its events would never see an SSE comment."""
        self._emit("response.in_progress", {"response": self._response})

    def _open(self, part: Part) -> None:
        if part.kind == "call":
            callee = self._setting.callees[part.name]
            self._item = CALLS[callee.kind](self._emit, part.index, callee)
        else:
            self._item = Prose(self._emit, part.index, is_thought=part.kind == "reasoning")

    def _grow(self, part: Part, text: str) -> None:
        assert self._item is not None
        self._item.grow(text)

    def _close(self, part: Part) -> None:
        assert self._item is not None
        self._item.close("".join(part.pieces), part.is_whole)
        self._output.append(self._item.json)
        self._item = None  # It refers to this answer, which would then wait for the collector.

    def _end(self, usage: Usage) -> Json:
        is_cut = self._finish_reason == "length"
        response = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": _usage(usage),
        }
        if (store := self._setting.store) is not None:
            lists = (self._setting.items[1:-1], encode(self._output)[1:-1])
            store.put(self._id, b"[%b]" % b",".join(filter(None, lists)))
        self._emit(f"response.{response['status']}", {"response": response})
        return response

    def abandon(self) -> None:
        super().abandon()
        self._item = None


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
