"""gpt-oss's replies: messages, each with a header that names its channel or a function.

`<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes.`
`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>`
"""

import re
from collections.abc import Mapping, Sequence

from octavo._reply.arguments import json_calls
from octavo._reply.markers import Marker, required
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import ReplySyntax
from octavo._reply.tape import SPACE, Reading, Sink, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import FLAG, Splitter
from octavo._text.thoughts import Thinking

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END = "<|end|>"
_ALL_ENDS = (_END, "<|call|>", "<|return|>")
_ENDS = tuple(FLAG + name for name in _ALL_ENDS)
_HEADER_STARTS = (FLAG + _START, FLAG + _CHANNEL, FLAG + _MESSAGE, "to=")
_WORDS_AFTER_A_MARKER = 2  # The most in a header, as in `commentary to=functions.f`.
_RECIPIENT = re.compile(rf"\bto=([^\s{FLAG}]+)")


def _is_thought(header: str) -> bool:
    return f"{_CHANNEL}analysis" in header and not _RECIPIENT.search(header)


class Harmony(ReplySyntax):
    """Thinking is off, or has begun, only if the prompt ends inside a message."""

    TAGS = (_CHANNEL, _MESSAGE)
    THINKS_ONLY_AT_START = False

    def __init__(self, tokens: Mapping[str, int]) -> None:
        markers = required(tokens, _START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ALL_ENDS)
        self._markers = markers
        self._start, self._channel, self._constrain, self._message, self._end = (
            marker.rule for marker in markers[:5]
        )

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        if continued is None and not prompt.endswith(_MESSAGE):
            return Thinking.MAY_BEGIN
        is_thinking = continued is None and _is_thought(prompt.rpartition(_START)[2])
        return Thinking.HAS_BEGUN if is_thinking else Thinking.OFF

    def thought_marks(self) -> tuple[str, str]:
        return f"{_CHANNEL}analysis{_MESSAGE}", _END

    def markers(self, parts: Parts) -> Sequence[Marker]:
        return () if parts.is_plain() else self._markers

    def make_splitter(self, thinking: Thinking) -> Splitter:
        return _MessageSplitter(thinking)

    def calls_rule(self, rules: Rules, parts: Parts) -> str:
        """One call, since its closing marker ends the reply."""
        channel = f'{self._channel} "commentary"'

        def call_of(name: str) -> str:
            to = lark.literal(f" to=functions.{name}")
            arguments = lark.json_value(parts.functions[name] or json_calls.ANY_ARGUMENTS)
            kind = f'(" json" | " "? {self._constrain} "json")?'
            return (
                f"({to} {channel} | {channel} {to}) {kind} {self._message} {rules.rule(arguments)}"
            )

        return f"{either(map(call_of, parts.functions))}"

    def reply_rule(self, rules: Rules, parts: Parts, *, has_content: bool) -> str:
        text = rules.terminal(lark.ANY_TEXT)
        then = f'{self._end} {self._start} "assistant"'
        final = None if parts.must_call else "content" if has_content else text
        calls = "calls" if parts.functions else None
        if parts.thinking is Thinking.OFF:
            before = text if final == text else ""
            return f"{either([final, calls and f'{before} {then} {calls}'])}"
        if final == text:
            calls = f'({self._channel} "commentary" {self._message} {text} {then})? calls'
        kind = f'(" "? {self._constrain} "json")?'
        answer = either(
            [calls, final and f'{self._channel} "final" {kind} {self._message} {final}']
        )
        if parts.thinking is Thinking.HAS_BEGUN:
            return f"{text} {then} {answer}"
        return f'({self._channel} "analysis" {self._message} {text} {then})? {answer}'

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        written: set[Sink] = set()
        if parts.thinking is not Thinking.MAY_BEGIN:
            is_thinking = parts.thinking is Thinking.HAS_BEGUN
            yield from _read_body(tape, out.reasoning if is_thinking else out.text, written)
        while (yield from tape.peek()):
            header = yield from _read_header(tape)
            if not (recipient := _RECIPIENT.search(header)):
                yield from _read_body(
                    tape, out.reasoning if _is_thought(header) else out.text, written
                )
                continue
            name, earlier = recipient[1].removeprefix("functions."), out.num_calls
            if name in parts.functions:
                yield from json_calls.read_arguments(tape, out, name)
            if out.num_calls == earlier:  # No call, so the client is given all that was written.
                out.text(header)
                yield from _read_body(tape, out.text, set())
                continue
            if out.is_in_call:
                out.end_call(is_whole=False)
            yield from _read_body(tape, len, set())


def _read_header(tape: Tape) -> Reading[str]:
    """Takes it, with its `<|message|>`. One that lacks that is text, unless it is cut short."""
    for word in _HEADER_STARTS:
        if (yield from tape.skip_spaced(word)):
            tape.rewind()
            text, end = yield from tape.text_to(FLAG + _MESSAGE, *_ENDS)
            if (yield from tape.skip_word(FLAG + _MESSAGE)):
                return tape.take()
            if not end and len(text.rpartition(FLAG)[2].split()) <= _WORDS_AFTER_A_MARKER:
                tape.take()
            tape.rewind()
            break
    return ""


def _read_body(tape: Tape, sink: Sink, written: set[Sink]) -> Reading[None]:
    """A line break parts it from an earlier message that went to the same `sink`."""
    gap = "\n" * (sink in written)

    def write(text: str) -> None:
        nonlocal gap
        sink(gap + text)
        gap = ""
        written.add(sink)

    end = yield from tape.pour(write, *_ENDS)
    yield from tape.skip_word(end)
    tape.take()


class _MessageSplitter:
    """Headers count as thought here, so that no stop string is sought in them."""

    def __init__(self, thinking: Thinking) -> None:
        self.undecided = ""
        self.is_thinking = thinking is Thinking.HAS_BEGUN
        self._is_between = thinking is Thinking.MAY_BEGIN
        self._header: list[str] | None = None

    def split(self, text: str) -> tuple[str, str]:
        if self._is_between:
            text, self.undecided = self.undecided + text, ""
            start = text.lstrip(SPACE)
            if start in ("", "t", "to"):
                self.undecided = text
                return "", ""
            self._is_between = False
            self._header = [] if start.startswith(_HEADER_STARTS) else None
        if text.endswith(_ENDS):
            self._is_between, self.is_thinking = True, False
        elif self._header is not None:
            self._header.append(text)
            if text.endswith(FLAG + _MESSAGE):
                self.is_thinking, self._header = _is_thought("".join(self._header)), None
        elif not self.is_thinking:
            return "", text
        return text, ""
