"""Splitting a model's text into reasoning, content and tool calls."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from octavo._reply.events import Arguments, CallBegun, CallEnded, Event, Reasoning, Text
from octavo._reply.layout import Layout
from octavo._reply.tape import Reading, Tape
from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking

_SPACE = " \t\r\n"


class Call(NamedTuple):
    position: int
    """Among the reply's calls."""
    name: str
    arguments: str
    """JSON, as the model wrote it."""


class _WrittenCall(msgspec.Struct, forbid_unknown_fields=True):
    """With any other field it is no call, for that field would be lost."""

    name: str
    type: Literal["function"] = "function"
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class ReplyParser:
    """A call comes out whole, once it is known to be one. Whatever is not comes out as content."""

    def __init__(self, layout: Layout) -> None:
        self.num_calls = 0
        self._layout = layout
        self._tape = Tape()
        self._events: list[Event] = []
        self._reading = self._read_reply()

    def feed(self, text: str, *, is_last: bool) -> list[Event]:
        """The events that `text` makes certain."""
        self._tape.extend(text, is_last=is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read_reply(self) -> Reading[None]:
        layout, tape = self._layout, self._tape
        if (yield from self._begins_thinking()):
            yield from self._read_thought()
        if layout.functions and layout.call_format.closer:
            yield from self._read_text_and_calls(self._add_content)
            return
        if layout.functions:
            yield from self._read_calls(self._add_content)
        yield from tape.pour(self._add_content)

    def _begins_thinking(self) -> Reading[bool]:
        if self._layout.thinking is not Thinking.MAY_BEGIN:
            return self._layout.thinking is Thinking.HAS_BEGUN
        yield from self._tape.skip_any(_SPACE)
        if not (yield from self._tape.skip_word(THINK_OPENER)):
            self._tape.rewind()
            return False
        yield from self._drop("\n")
        return True

    def _read_thought(self) -> Reading[None]:
        """A call in it is only a draft, unless the thought is never closed."""
        layout, tape = self._layout, self._tape
        # A grammar lets no reply end in its thought, and holds no draft to a schema.
        may_call = layout.functions and layout.call_format.closer and not layout.restricts_calls()
        ends = [THINK_CLOSER, layout.call_format.opener] if may_call else [THINK_CLOSER]
        while end := (yield from tape.pour(self._add_reasoning, *ends)):
            if end == THINK_CLOSER:
                yield from self._drop("\n", THINK_CLOSER, "\n", "\n")
                return
            yield from tape.skip_any(_SPACE)
            call = yield from self._read_call()
            tape.rewind()
            if call is None:
                yield from tape.skip_any(_SPACE)
                yield from tape.skip_word(end)
                self._add_reasoning(tape.take())
            elif (yield from tape.has_ahead(THINK_CLOSER)):
                ends = [THINK_CLOSER]
            else:
                yield from self._read_text_and_calls(self._add_reasoning)

    def _read_text_and_calls(self, add_text: Callable[[str], None]) -> Reading[None]:
        while (yield from self._tape.pour(add_text, self._layout.call_format.opener)):
            yield from self._read_calls(add_text)

    def _read_calls(self, add_text: Callable[[str], None]) -> Reading[None]:
        """Reads calls until something else comes."""
        tape, gap = self._tape, _SPACE + self._layout.call_format.separator
        while True:
            yield from tape.skip_any(gap)
            if self.num_calls and not (yield from tape.peek()):
                tape.take()
                return
            call = yield from self._read_call()
            text = tape.take()
            if call is None:
                add_text(text)
                return
            index = call.position
            self._events += [
                CallBegun(index, call.name),
                Arguments(index, call.arguments),
                CallEnded(index, True),
            ]
            self.num_calls += 1

    def _read_call(self) -> Reading[Call | None]:
        tape, (opener, closer, _, _) = self._tape, self._layout.call_format
        if not (yield from tape.skip_word(opener)) and closer:
            return None
        yield from tape.skip_any(_SPACE)
        text = yield from tape.skip_object()
        call = None if text is None else self._decode(text)
        if call is None or not closer:
            return call
        yield from tape.skip_any(_SPACE)
        is_closed = (yield from tape.skip_word(closer)) or not (yield from tape.peek())
        return call if is_closed else None

    def _decode(self, text: str) -> Call | None:
        try:
            written = msgspec.json.decode(text, type=_WrittenCall)
        except (msgspec.DecodeError, RecursionError):
            return None
        if written.arguments and written.parameters:
            return None
        arguments = bytes(written.arguments or written.parameters).decode() or "{}"
        if written.name not in self._layout.functions or not arguments.startswith("{"):
            return None
        return Call(self.num_calls, written.name, arguments)

    def _drop(self, *words: str) -> Reading[None]:
        """Drops what has been read, and then each word in turn, if it comes next."""
        for word in words:
            yield from self._tape.skip_word(word)
        self._tape.take()

    def _add_reasoning(self, text: str) -> None:
        self._events += [Reasoning(text)] if text else []

    def _add_content(self, text: str) -> None:
        self._events += [Text(text)] if text else []
