"""Whether text that has only partly arrived may turn out to be one of some words."""

import bisect
from collections.abc import Iterable


class Prefixes:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted(words)
        self._first_letters = {word[:1] for word in self._words}
        self._longest = max(map(len, self._words), default=0)

    def __contains__(self, text: str) -> bool:
        """Whether a word begins with `text`."""
        place = bisect.bisect_left(self._words, text)
        return place < len(self._words) and self._words[place].startswith(text)

    def unfinished(self, text: str, start: int = 0) -> int:
        """Where the longest end of `text[start:]` that begins a word starts, else `len(text)`."""
        for place in range(max(start, len(text) - self._longest), len(text)):
            if text[place] in self._first_letters and text[place:] in self:
                return place
        return len(text)
