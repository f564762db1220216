"""What each kind of syntax must give: a reader and a grammar that agree."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules
from octavo._reply.tape import Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import Splitter
from octavo._text.thoughts import Thinking


class ReplySyntax(abc.ABC):
    """How a model writes a whole reply."""

    THINKS_ONLY_AT_START: ClassVar[bool]

    @abc.abstractmethod
    def thinking(self, prompt: str, continued: str | None) -> Thinking: ...

    @abc.abstractmethod
    def thought_marks(self) -> tuple[str, str]:
        """The texts that open and close a thought."""

    @abc.abstractmethod
    def markers(self, parts: Parts) -> Sequence[Marker]:
        """Those that `read` must see."""

    @abc.abstractmethod
    def make_splitter(self, thinking: Thinking) -> Splitter: ...

    @abc.abstractmethod
    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]: ...

    @abc.abstractmethod
    def calls_rule(self, rules: Rules, parts: Parts) -> str:
        """The expression of the rule named `calls`."""

    @abc.abstractmethod
    def reply_rule(self, rules: Rules, parts: Parts, *, has_content: bool) -> str:
        """It may use `calls`, if there are functions, and `content`, if that has a format."""


class CallSyntax(abc.ABC):
    """How a model writes calls, where it marks them apart from its thoughts."""

    SAMPLE: ClassVar[str]
    """A regex that finds a call to `f` with an argument `a`, as its chat template writes one."""
    BREAKS: ClassVar[int] = 0
    """The line breaks that it writes between text and an opener."""
    SEPARATOR: ClassVar[str] = ""
    FIRST: ClassVar[str] = ""
    """What follows an opener, after any whitespace, if that is always the same."""
    FOLLOWS_TEXT: ClassVar[bool] = True
    """If not, calls can only begin the answer, with `FIRST`, and the opener may be left out."""

    opener: Marker
    closer: Marker | None = None
    markers: Sequence[Marker]
    """Those that `read` must see."""

    @abc.abstractmethod
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the tokenizer's markers. Raises `MissingTokens`."""

    @abc.abstractmethod
    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[object]:
        """From after an opener, up to the next one's turn.

        It stops at what is malformed, and leaves any call that has begun unended.
        """

    @abc.abstractmethod
    def rule(self, rules: Rules, parts: Parts) -> str:
        """The expression of all that follows the first opener."""

    def _repeated(self, rules: Rules, parts: Parts, call: str) -> str:
        """For `rule`, where each call has an opener of its own."""
        name, opener = rules.rule(call), self.opener.rule + "?" * (not self.FOLLOWS_TEXT)
        separator = lark.literal(self.SEPARATOR) if self.SEPARATOR else ""
        return f"{name} ({separator} {opener} {name})*" if parts.many_calls else name


def skip_name(tape: Tape, parts: Parts) -> Reading[str | None]:
    """That of a function that may be called."""
    name = yield from tape.skip_longest(parts.names)
    return name if name in parts.functions else None


def read_list(
    tape: Tape, out: EventWriter, read_call: Callable[[], Reading[bool]]
) -> Reading[None]:
    """Calls with commas between them, from after the opening bracket. The rest is left as text."""
    start = tape.tell()
    while (yield from read_call()):
        has_comma = yield from tape.skip_spaced(",")
        if (yield from tape.skip_spaced("]")) or not has_comma:
            return
        start = tape.tell()
    if not out.is_in_call:
        tape.seek(start)


def list_rule(call: str, parts: Parts) -> str:
    more = f'(", " {call})*' if parts.many_calls else ""
    return f'"[" {call} {more} "]"'
