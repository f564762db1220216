"""From a model's text to its reply's events."""

from octavo._reply.events import Event
from octavo._reply.layout import Layout
from octavo._reply.tape import Tape
from octavo._reply.writer import EventWriter


class ReplyParser:
    """Its text must come from a `TextStream` that has the layout's `markup`."""

    def __init__(self, layout: Layout) -> None:
        self._tape = Tape()
        self._writer = EventWriter()
        self._reading = layout.syntax.read(self._tape, self._writer, layout)

    @property
    def num_calls(self) -> int:
        """Those that have begun."""
        return self._writer.num_calls

    def feed(self, text: str, *, is_last: bool) -> list[Event]:
        """The events that `text` makes certain."""
        self._tape.extend(text, is_last=is_last)
        next(self._reading, None)
        return self._writer.take()
