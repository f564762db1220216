"""What a stream of text must know of a reply's syntax."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

FLAG = "\ud800"
"""Comes before a marker's name where the model wrote its token, and did not spell the name out.

It is half of a surrogate pair, which no decoded text holds.
"""


def unflagged(text: str) -> str:
    return text.replace(FLAG, "")


class Splitter(Protocol):
    """Tells one reply's answer from its thoughts and the markers around them."""

    undecided: str
    """Text that is held until it is known to be one or the other."""

    @property
    def is_thinking(self) -> bool: ...

    def split(self, text: str) -> tuple[str, str]:
        """One token's text, as what is now known to come before the answer, and to be answer."""


@dataclass(frozen=True)
class Markup:
    markers: Mapping[int, str] = field(default_factory=dict)
    """The names of the tokens to flag, by id. Only the reply's parser may be given flagged text."""
    make_splitter: Callable[[], Splitter] | None = None


PLAIN = Markup()
