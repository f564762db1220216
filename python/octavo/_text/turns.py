"""Rewriting what agents send for templates with strict rules on who speaks when.

Nothing moves past another message, so the prompt of one turn is still a prefix of the next's.
"""

import itertools
from collections.abc import Iterator, Sequence

from octavo._text.messages import Message

_SYSTEM_ROLES = ("system", "developer")


def one_system_first(messages: Sequence[Message]) -> list[Message]:
    leading = _leading_systems(messages)
    return [_joined(messages[:leading]), *messages[leading:]] if leading else [*messages]


def has_later_system(messages: Sequence[Message]) -> bool:
    return any(each["role"] in _SYSTEM_ROLES for each in messages[_leading_systems(messages) :])


def later_systems_as_user(
    messages: Sequence[Message], *, only_after_results: bool
) -> list[Message]:
    fitted = [*messages]
    is_after_result = False
    for place in range(_leading_systems(messages), len(messages)):
        if (role := messages[place]["role"]) not in _SYSTEM_ROLES:
            is_after_result = role == "tool"
        elif is_after_result or not only_after_results:
            fitted[place] = {**messages[place], "role": "user"}
    return fitted


def users_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for is_user, group in itertools.groupby(messages, lambda message: message["role"] == "user"):
        run = [*group]
        yield from [_joined(run)] if is_user else run


def results_answered(messages: Sequence[Message], blank: str) -> Iterator[Message]:
    """Gives the assistant a blank turn where it has only made calls when the user speaks again."""
    has_spoken, previous = False, ""
    for message in messages:
        role = message["role"]
        if role == "user" and previous == "tool" and not has_spoken:
            yield {"role": "assistant", "content": blank}
        is_text = role == "assistant" and "tool_calls" not in message
        has_spoken, previous = role != "user" and (has_spoken or is_text), role
        yield message


def _leading_systems(messages: Sequence[Message]) -> int:
    others = (place for place, each in enumerate(messages) if each["role"] not in _SYSTEM_ROLES)
    return next(others, len(messages))


def _joined(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(message["content"] for message in messages)}
