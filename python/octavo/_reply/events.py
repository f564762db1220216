"""What a reply is made of, in the order in which the model wrote it. No text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    """Only this call's `Arguments` come between this and its `CallEnded`."""

    index: int
    """Among the reply's calls."""
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    index: int
    is_whole: bool
    """If not, the call was cut short or malformed, and its arguments are not valid JSON."""


Event = Reasoning | Text | CallBegun | Arguments | CallEnded
