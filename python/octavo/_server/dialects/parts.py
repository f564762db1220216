"""What Responses and Messages share: one reply, as a list of parts that open, grow and close."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.json import encode

from octavo._reply.events import Arguments, CallBegun, CallEnded, Event, Text
from octavo._server.protocol.answer import Answer
from octavo._server.protocol.choices import Delta, Usage
from octavo._server.protocol.generation import Json
from octavo._server.protocol.order import Order


@dataclass(slots=True)
class Part:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    """Of the tool that is called."""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True


class PartsAnswer(Answer):
    """A body is made by the same steps as a stream, whose events are then not written."""

    def __init__(self, order: Order, *, include_reasoning: bool = True) -> None:
        super().__init__(order, include_reasoning=include_reasoning)
        self._is_streamed = order.delivery.stream
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._has_begun = False
        self._num_parts = 0
        self._part: Part | None = None
        self._unsent: list[bytes] = []

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> list[bytes]:
        self.events(deltas, None)
        return [encode(self._end(usage))]

    def events(self, deltas: Sequence[Delta], usage: Usage | None) -> list[bytes]:
        for delta in deltas:
            self._begin_once(delta.choice.completion.num_cached_tokens)
            for event in self._while_wanted(self._reply(delta)):
                self._take(event)
            if delta.finish_reason is not None:
                self._finish_reason, self._stop_reason = delta.finish_reason, delta.stop_reason
                self._close_part(is_whole=delta.finish_reason != "length")
        return self._take_unsent()

    def keep_alive(self) -> list[bytes]:
        self._begin_once()
        self._ping()
        return self._take_unsent()

    def last_events(self, usage: Usage) -> list[bytes]:
        self._end(usage)
        return self._take_unsent()

    @abc.abstractmethod
    def _begin(self, cached_tokens: int) -> None: ...

    @abc.abstractmethod
    def _ping(self) -> None: ...

    @abc.abstractmethod
    def _open(self, part: Part) -> None: ...

    @abc.abstractmethod
    def _grow(self, part: Part, text: str) -> None: ...

    @abc.abstractmethod
    def _close(self, part: Part) -> None: ...

    @abc.abstractmethod
    def _end(self, usage: Usage) -> Json:
        """Emits the last events, and returns the whole body."""

    def _begin_once(self, cached_tokens: int = 0) -> None:
        """The cached tokens are known only once the first token has come."""
        if not self._has_begun:
            self._has_begun = True
            self._begin(cached_tokens)

    def _emit(self, kind: str, fields: Json) -> None:
        if self._is_streamed:
            data = encode({"type": kind, **fields})
            self._unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _take_unsent(self) -> list[bytes]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def _take(self, event: Event) -> None:
        if isinstance(event, CallBegun):
            self._open_part(Part(self._num_parts, "call", event.name))
        elif isinstance(event, CallEnded):
            self._close_part(event.is_whole)
        else:
            part = self._part
            kind: Literal["text", "reasoning"] = "text" if isinstance(event, Text) else "reasoning"
            if part is None or (part.kind != kind and not isinstance(event, Arguments)):
                self._open_part(part := Part(self._num_parts, kind))
            part.pieces.append(event.text)
            self._grow(part, event.text)

    def _open_part(self, part: Part) -> None:
        self._close_part(is_whole=True)
        self._part = part
        self._num_parts += 1
        self._open(part)

    def _close_part(self, is_whole: bool) -> None:
        part, self._part = self._part, None
        if part is not None:
            part.is_whole = is_whole
            self._close(part)
