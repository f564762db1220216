"""Reading text that arrives in pieces as if it were all there, in time linear in its length."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from octavo._text.prefixes import Prefixes

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""It yields when it needs more text, so its result never depends on how the text was cut."""
Sink = Callable[[str], object]

SPACE = " \t\r\n"


class Tape:
    """The `skip` methods move a cursor. What lies before it is then taken, or read again."""

    def __init__(self) -> None:
        self._text = ""
        """The latest piece, after what was still unread when it came."""
        self._cursor = 0
        self._offset = 0
        """Where `_text` begins. This and `_taken` count from the start of all text."""
        self._taken = 0
        self._earlier: list[str] = []
        """What lies between `_taken` and `_offset`."""
        self._is_complete = False

    def extend(self, text: str, *, is_last: bool) -> None:
        if skipped := self._skipped():
            self._earlier.append(skipped)
        self._offset += self._cursor
        self._text, self._cursor = self._text[self._cursor :] + text, 0
        self._is_complete = is_last

    def take(self) -> str:
        taken = "".join(self._earlier) + self._skipped()
        self._earlier.clear()
        self._taken = self.tell()
        return taken

    def tell(self) -> int:
        return self._offset + self._cursor

    def seek(self, place: int) -> None:
        """Goes back to where `tell` said, if nothing has been taken since."""
        pieces = [self._text]
        while place < self._offset:
            pieces.append(self._earlier.pop())
            self._offset -= len(pieces[-1])
        self._text, self._cursor = "".join(reversed(pieces)), place - self._offset

    def rewind(self) -> None:
        self.seek(self._taken)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._cursor == len(self._text) and not self._is_complete:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def skip_letter(self) -> Reading[str]:
        letter = yield from self.peek()
        self._cursor += len(letter)
        return letter

    def skip_any(self, letters: str) -> Reading[str]:
        skipped = []
        while (letter := (yield from self.peek())) and letter in letters:
            skipped.append(letter)
            self._cursor += 1
        return "".join(skipped)

    def skip_longest(self, prefixes: Prefixes) -> Reading[str]:
        """As much as is the beginning of one of the words."""
        skipped = ""
        while (letter := (yield from self.peek())) and skipped + letter in prefixes:
            skipped += letter
            self._cursor += 1
        return skipped

    def skip_word(self, word: str) -> Reading[bool]:
        """Stays where it is unless `word` comes next."""
        while (ahead := self._text[self._cursor : self._cursor + len(word)]) != word:
            if self._is_complete or not word.startswith(ahead):
                return False
            yield
        self._cursor += len(word)
        return True

    def skip_spaced(self, *words: str) -> Reading[bool]:
        """Stays where it is unless all the words come next, each after any whitespace."""
        start = self.tell()
        for word in words:
            yield from self.skip_any(SPACE)
            if not (yield from self.skip_word(word)):
                self.seek(start)
                return False
        return True

    def skip_to(self, sink: Sink, *words: str, to_end: bool = True) -> Reading[str]:
        """Gives `sink` the text as it comes, up to the first word, which it returns, or the end.

        Unless `to_end`, it stops before a word that is cut short. No word may be inside another,
        except as its end.
        """
        pattern, prefixes = _finders(words)
        while True:
            start = self._cursor
            if found := pattern.search(self._text, start):
                self._cursor = found.start()
            elif self._is_complete and to_end:
                self._cursor = len(self._text)
            else:
                self._cursor = prefixes.unfinished(self._text, start)
            if self._cursor > start:
                sink(self._text[start : self._cursor])
            if found or self._is_complete:
                return found[0] if found else ""
            yield

    def text_to(self, *words: str) -> Reading[tuple[str, str]]:
        """What `skip_to` passes over, and the word that it finds."""
        pieces: list[str] = []
        word = yield from self.skip_to(pieces.append, *words)
        return "".join(pieces), word

    def pour(self, sink: Sink, *words: str) -> Reading[str]:
        """Like `skip_to`, but the text is taken."""
        return self.skip_to(lambda _: sink(self.take()), *words)

    def _skipped(self) -> str:
        return self._text[max(self._taken - self._offset, 0) : self._cursor]


@functools.cache
def _finders(words: tuple[str, ...]) -> tuple[re.Pattern[str], Prefixes]:
    """The words are syntaxes' own, and so are few."""
    return re.compile("|".join(map(re.escape, words)) or "(?!)"), Prefixes(words)
