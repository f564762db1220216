"""Collecting a reply's events as a syntax finds them."""

import functools
from collections.abc import Callable

from octavo._reply.events import Arguments, CallBegun, CallEnded, Event, Reasoning, Text
from octavo._text.markup import unflagged


class EventWriter:
    """Pieces of one kind in a row become one event. A marker among them is given as its name."""

    def __init__(self) -> None:
        self.num_calls = 0
        """Those that have begun."""
        self.is_in_call = False
        self._events: list[Event] = []
        self._pieces: list[str] = []
        self._kind: Callable[[str], Event] = Text
        self._arguments: Callable[[str], Event] = Text

    def take(self) -> list[Event]:
        self._flush()
        events, self._events = self._events, []
        return events

    def text(self, piece: str) -> None:
        self._add(Text, piece)

    def reasoning(self, piece: str) -> None:
        self._add(Reasoning, piece)

    def begin_call(self, name: str) -> None:
        self._flush()
        self._events.append(CallBegun(self.num_calls, name))
        self._arguments = functools.partial(Arguments, self.num_calls)
        self.num_calls += 1
        self.is_in_call = True

    def arguments(self, piece: str) -> None:
        self._add(self._arguments, piece)

    def end_call(self, *, is_whole: bool = True) -> None:
        self._flush()
        self._events.append(CallEnded(self.num_calls - 1, is_whole))
        self.is_in_call = False

    def _add(self, kind: Callable[[str], Event], piece: str) -> None:
        if kind is not self._kind:
            self._flush()
            self._kind = kind
        self._pieces.append(piece)

    def _flush(self) -> None:
        if text := unflagged("".join(self._pieces)):
            self._events.append(self._kind(text))
        self._pieces.clear()
