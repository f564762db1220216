"""A custom tool's input, out of the arguments `{"input": "..."}` that the model writes for it."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
_HEX = "[0-9a-fA-F]"
# Whole characters only: the first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})*"
)
_LONGEST_ESCAPE = 12


class CustomInput:
    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = False
        self._is_stuck = False
        self._length = 0

    def feed(self, arguments: str) -> str:
        """The input that their next piece makes certain."""
        if self._is_stuck:
            return ""
        unread = self._unread + arguments
        if not self._has_opened:
            if (opening := _OPENING.match(unread)) is None:
                self._unread, self._is_stuck = unread, len(unread) > _LONGEST_OPENING
                return ""
            self._has_opened, unread = True, unread[opening.end() :]
        characters = _CHARACTERS.match(unread)
        assert characters is not None
        self._unread = unread[characters.end() :]
        self._is_stuck = len(self._unread) > _LONGEST_ESCAPE
        text: str = json.loads(f'"{characters[0]}"', strict=False)
        self._length += len(text)
        return text

    def finish(self, arguments: str) -> tuple[str, str]:
        """From all of a whole call's arguments: the input, and the part that `feed` has not given.

        Arguments that hold no input are the input themselves, for the tool to refuse.
        """
        try:
            text = json.loads(arguments).get("input")
            text.encode()
        except (ValueError, AttributeError, RecursionError):
            text = arguments
        return text, text[self._length :]
