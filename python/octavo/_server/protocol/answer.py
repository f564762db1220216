"""What a dialect renders a reply with."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import TypeVar

from octavo._reply.events import Event, Reasoning, Text
from octavo._reply.parser import ReplyParser
from octavo._server.protocol.choices import Delta, Usage
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.order import Order

_T = TypeVar("_T")
_FEW_TOKENS = 2**14
_TOKENS_LIKE_A_SCORED_ONE = 64


class Answer(abc.ABC):
    """A body comes in pieces, to be sent in turn, since joining them would double its memory."""

    usage_in_every_event = False

    def __init__(self, order: Order, *, include_reasoning: bool = True) -> None:
        self._order = order
        self._include_reasoning = include_reasoning
        self._is_plain = order.layout.is_plain()
        count = 0 if self._is_plain else order.params.n
        self._parsers = [ReplyParser(order.layout) for _ in range(count)]
        self._is_abandoned = False

    @abc.abstractmethod
    def whole(self, deltas: Sequence[Delta], usage: Usage) -> list[bytes]:
        """Each delta holds the whole of its choice."""

    @abc.abstractmethod
    def events(self, deltas: Sequence[Delta], usage: Usage | None) -> list[bytes]:
        """A stream's next events. It gets `usage` only if `usage_in_every_event`."""

    def keep_alive(self) -> list[bytes]:
        """Events that add nothing to the reply, for a stream that has long been silent."""
        return []

    @abc.abstractmethod
    def last_events(self, usage: Usage) -> list[bytes]: ...

    @abc.abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """These take the place of a stream's last events."""

    def abandon(self) -> None:
        """Makes a thread that is writing this out give up."""
        self._is_abandoned = True

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Whether writing these out takes long enough to pause other streams."""
        params = self._order.params
        tokens = sum(len(delta.token_ids) for delta in deltas)
        if self._order.delivery.repeats_prompt or params.prompt_logprobs is not None:
            tokens += sum(len(d.choice.request.prompt.token_ids) for d in deltas if d.is_first)
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None
        return tokens * (_TOKENS_LIKE_A_SCORED_ONE if is_scored else 1) > _FEW_TOKENS

    def _reply(self, delta: Delta) -> list[Event]:
        if self._is_plain:
            return [Text(delta.text)] if delta.text else []
        parser = self._parsers[delta.choice.index]
        events = parser.feed(delta.text, is_last=delta.finish_reason is not None)
        if self._include_reasoning:
            return events
        return [event for event in events if not isinstance(event, Reasoning)]

    def _while_wanted(self, items: Iterable[_T]) -> Iterator[_T]:
        for item in items:
            if self._is_abandoned:
                raise CancelledError
            yield item
