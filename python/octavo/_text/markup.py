"""What a stream of text must know of a reply's syntax."""

from dataclasses import dataclass

from octavo._text.thoughts import Thinking


@dataclass(frozen=True)
class Markup:
    thinking: Thinking = Thinking.OFF


PLAIN = Markup()
