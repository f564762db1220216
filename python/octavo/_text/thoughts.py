"""The thought that a reply may begin with."""

import enum

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"
_BREAKS_AFTER_CLOSER = 2


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    OFF = enum.auto()
    MAY_BEGIN = enum.auto()
    HAS_BEGUN = enum.auto()


class ThoughtSplitter:
    """Tells a thought, with its tags and the line breaks after it, from the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self.undecided = ""
        """The reply's first characters, held while they may turn out to open a thought."""
        self._thinking = thinking
        self._tail = ""
        self._breaks_left = 0

    @property
    def is_thinking(self) -> bool:
        return self._thinking is Thinking.HAS_BEGUN

    def split(self, text: str) -> tuple[str, str]:
        """The reply's next `text`, as what is now known to be thought, and to be answer."""
        if self._thinking is Thinking.MAY_BEGIN:
            text, self.undecided = self.undecided + text, ""
            start = text.lstrip(" \t\r\n")
            if start.startswith(THINK_OPENER):
                self._thinking = Thinking.HAS_BEGUN
            elif THINK_OPENER.startswith(start):
                self.undecided = text
                return "", ""
            else:
                self._thinking = Thinking.OFF

        end = self._end_of_thought(text) if self._thinking is Thinking.HAS_BEGUN else 0
        while self._breaks_left and end < len(text):
            is_break = text[end] == "\n"
            self._breaks_left = self._breaks_left - 1 if is_break else 0
            end += is_break
        return text[:end], text[end:]

    def _end_of_thought(self, text: str) -> int:
        seen = self._tail + text
        _, found, after = seen.partition(THINK_CLOSER)
        self._tail = seen[-len(THINK_CLOSER) :]
        if found:
            self._thinking, self._breaks_left = Thinking.OFF, _BREAKS_AFTER_CLOSER
        return len(text) - len(after)
