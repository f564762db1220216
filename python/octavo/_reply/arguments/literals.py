"""Reading values in Python's notation, JSON's or Gemma's, and writing them as JSON as they come."""

import json
import re
import string

from octavo._reply.tape import SPACE, Reading, Sink, Tape
from octavo._text.markup import FLAG, unflagged

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
CONSTANTS = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}
MAX_DEPTH = 64

_ESCAPES = dict(zip("abfnrtv\\'\"/\n", [*"\a\b\f\n\r\t\v\\'\"/", ""], strict=True))
_DIGITS_OF_ESCAPES = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(unflagged(text), ensure_ascii=False)[1:-1]


class LiteralReader:
    """Its methods return whether the value was well formed. If not, its JSON stays unfinished."""

    def __init__(self, tape: Tape, write: Sink, quote: str = "") -> None:
        """`quote` is a marker that encloses strings which have no escapes."""
        self._tape, self._write, self._quote = tape, write, quote
        self._depth = 0

    def read_value(self) -> Reading[bool]:
        tape = self._tape
        yield from tape.skip_any(SPACE)
        first = yield from tape.peek()
        if first in ("{", "[", "(") and self._depth < MAX_DEPTH:
            yield from tape.skip_letter()
            if first == "{":
                return (yield from self.read_members(":", "}"))
            return (yield from self._read_items("]" if first == "[" else ")"))
        if first in ('"', "'", FLAG):
            return (yield from self._read_string())
        for word, value in CONSTANTS.items():
            if (yield from tape.skip_word(word)):
                self._write(value)
                return True
        number = yield from tape.skip_any("0123456789+-.eE")
        self._write(number)
        return re.fullmatch(NUMBER, number) is not None

    def read_members(self, equals: str, closer: str) -> Reading[bool]:
        """An object, from after its opening bracket. Its keys may lack quotes."""
        return self._read_elements("{}", closer, equals)

    def _read_items(self, closer: str) -> Reading[bool]:
        return self._read_elements("[]", closer, "")

    def _read_elements(self, brackets: str, closer: str, equals: str) -> Reading[bool]:
        tape, comma = self._tape, ""
        self._write(brackets[0])
        self._depth += 1
        while not (yield from tape.skip_spaced(closer)):
            self._write(comma)
            comma = ", "
            if equals and not (yield from self._read_key(equals, closer)):
                return False
            if not (yield from self.read_value()):
                return False
            yield from tape.skip_any(SPACE)
            if not (yield from tape.skip_word(",")) and (yield from tape.peek()) != closer:
                return False
        self._depth -= 1
        self._write(brackets[1])
        return True

    def _read_key(self, equals: str, closer: str) -> Reading[bool]:
        tape = self._tape
        yield from tape.skip_any(SPACE)
        if (yield from tape.peek()) in ('"', "'", FLAG):
            if not (yield from self._read_string()):
                return False
        else:
            key, end = yield from tape.text_to(equals, closer, ",", FLAG)
            if end != equals or not key:
                return False
            self._write(f'"{escaped(key.rstrip(SPACE))}"')
        self._write(": ")
        return (yield from tape.skip_spaced(equals))

    def _read_string(self) -> Reading[bool]:
        for quote in filter(None, (self._quote, '"""', "'''", '"', "'")):
            if (yield from self._tape.skip_word(quote)):
                break
        else:
            return False
        ends = (quote,) if quote == self._quote else (quote, "\\")
        self._write('"')
        while end := (yield from self._tape.skip_to(self._write_text, *ends)):
            yield from self._tape.skip_word(end)
            if end == quote:
                self._write('"')
                return True
            yield from self._read_escape()
        return False

    def _read_escape(self) -> Reading[None]:
        """As in Python, a backslash that begins no escape stands for itself."""
        tape, digits = self._tape, ""
        letter = yield from tape.skip_letter()
        size = _DIGITS_OF_ESCAPES.get(letter, 0)
        while len(digits) < size and (yield from tape.peek()) in set(string.hexdigits):
            digits += yield from tape.skip_letter()
        code = int(digits, 16) if digits and len(digits) == size else None
        if code is None or code > 0x10FFFF:
            self._write_text(_ESCAPES.get(letter, f"\\{letter}{digits}"))
        else:  # It may be half of a surrogate pair, which only an escape can carry.
            self._write(json.dumps(chr(code))[1:-1])

    def _write_text(self, text: str) -> None:
        self._write(escaped(text))
