"""The thought that a reply may begin with."""

import enum

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    OFF = enum.auto()
    MAY_BEGIN = enum.auto()
    MUST_BEGIN = enum.auto()
    """The reply begins with a thought, whether or not the model writes the opener."""
    HAS_BEGUN = enum.auto()


class ThoughtSplitter:
    """Tells a thought, with its markers and the line breaks after it, from the answer."""

    def __init__(self, thinking: Thinking, opener: str, closer: str, breaks: int) -> None:
        self.undecided = ""
        """The reply's first characters, held while they may turn out to open a thought."""
        self._thinking = thinking
        self._opener, self._closer, self._breaks = opener, closer, breaks
        self._tail = ""
        self._breaks_left = 0

    @property
    def is_thinking(self) -> bool:
        return self._thinking is Thinking.HAS_BEGUN

    def split(self, text: str) -> tuple[str, str]:
        """The reply's next `text`, as what is now known to be thought, and to be answer."""
        if self._thinking in (Thinking.MAY_BEGIN, Thinking.MUST_BEGIN):
            text, self.undecided = self.undecided + text, ""
            start = text.lstrip(" \t\r\n")
            if len(start) < len(self._opener) and self._opener.startswith(start):
                self.undecided = text
                return "", ""
            begins = self._thinking is Thinking.MUST_BEGIN or start.startswith(self._opener)
            self._thinking = Thinking.HAS_BEGUN if begins else Thinking.OFF

        end = self._end_of_thought(text) if self.is_thinking else 0
        while self._breaks_left and end < len(text):
            is_break = text[end] == "\n"
            self._breaks_left = self._breaks_left - 1 if is_break else 0
            end += is_break
        return text[:end], text[end:]

    def _end_of_thought(self, text: str) -> int:
        seen = self._tail + text
        _, found, after = seen.partition(self._closer)
        self._tail = seen[-len(self._closer) :]
        if found:
            self._thinking, self._breaks_left = Thinking.OFF, self._breaks
        return len(text) - len(after)
