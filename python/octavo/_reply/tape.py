"""Reading text that arrives in pieces as if it were all there."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""It yields when it needs more text, so its result never depends on how the text was cut."""

_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRINGS = re.compile(r'["{}<]')


class Tape:
    """The `skip` methods move a cursor. What lies before it is then taken, or read again."""

    def __init__(self) -> None:
        self._text = ""
        self._cursor = 0
        self._is_complete = False

    def extend(self, text: str, *, is_last: bool) -> None:
        self._text += text
        self._is_complete = is_last

    def take(self) -> str:
        taken, self._text = self._text[: self._cursor], self._text[self._cursor :]
        self._cursor = 0
        return taken

    def rewind(self) -> None:
        self._cursor = 0

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._cursor >= len(self._text) and not self._is_complete:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def skip_any(self, letters: str) -> Reading[None]:
        while (letter := (yield from self.peek())) and letter in letters:
            self._cursor += 1

    def skip_word(self, word: str) -> Reading[bool]:
        """Stays where it is unless `word` comes next."""
        while (ahead := self._text[self._cursor : self._cursor + len(word)]) != word:
            if self._is_complete or not word.startswith(ahead):
                return False
            yield
        self._cursor += len(word)
        return True

    def skip_object(self) -> Reading[str | None]:
        """The text in balanced braces that comes next. It gives up at a tag outside any string."""
        start = self._cursor
        if not (yield from self.skip_word("{")):
            return None
        depth = 1
        while depth > 0:
            letter = yield from self._skip_to(_OUTSIDE_STRINGS)
            if letter in ("", "<"):
                return None
            self._cursor += 1
            if letter == '"':
                yield from self._skip_string()
            else:
                depth += 1 if letter == "{" else -1
        return self._text[start : self._cursor]

    def has_ahead(self, word: str) -> Reading[bool]:
        """Whether `word` comes anywhere after the cursor."""
        start = self._cursor
        while self._text.find(word, start) < 0:
            if self._is_complete:
                return False
            start = max(start, len(self._text) - len(word))
            yield
        return True

    def pour(self, sink: Callable[[str], object], *until: str) -> Reading[str]:
        """Takes text as it comes, up to the end, or to a word and any line break just before it.

        Returns the word of `until` that came first, or nothing.
        """
        words = re.compile("|".join(map(re.escape, until)))
        while not until or not (found := words.search(self._text)):
            starts = (start for word in until for start in (word, f"\n{word}"))
            held = max((_overlap(self._text, start) for start in starts), default=0)
            self._cursor = len(self._text) - (0 if self._is_complete else held)
            sink(self.take())
            if self._is_complete:
                return ""
            yield
        self._cursor = len(self._text[: found.start()].removesuffix("\n"))
        sink(self.take())
        return found[0]

    def _skip_to(self, letters: re.Pattern[str]) -> Reading[str]:
        while (yield from self.peek()):
            found = letters.search(self._text, self._cursor)
            self._cursor = found.start() if found else len(self._text)
            if found:
                return found[0]
        return ""

    def _skip_string(self) -> Reading[None]:
        while (yield from self._skip_to(_IN_STRING)) == "\\":
            self._cursor += 2
        self._cursor += 1


def _overlap(text: str, word: str) -> int:
    """The length of the longest end of `text` that begins `word`."""
    return next((n for n in range(len(word), 0, -1) if text.endswith(word[:n])), 0)
