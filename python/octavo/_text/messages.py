"""A conversation as clients write it, checked and put in the one form that templates are given."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo._checks import BadInput

Message = Mapping[str, Any]

_NAMES_OF_A_THOUGHT = ("reasoning_content", "thinking", "reasoning")


def conversations_in(given: Sequence[Any]) -> Sequence[Sequence[Message]]:
    """A list of conversations as it is, or one conversation in a list."""
    match given:
        case [[*_], *_]:
            return given
    return [given]


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise BadInput("a conversation must be a list of one or more messages")
    return [_plain_message(message, index) for index, message in enumerate(messages)]


def function_of(call: Message) -> Message:
    """Its `name` and `arguments`. transformers also takes calls that hold them directly."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def with_function(call: Message, **fields: object) -> Message:
    function = function_of(call)
    return {**call, **fields} if function is call else {**call, "function": {**function, **fields}}


def _plain_message(message: Message, index: int) -> Message:
    """A copy whose content is one string, which is all that text models' templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise BadInput(f'message {index} must be like {{"role": "user", "content": "..."}}')
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # It only called tools.
        content = ""
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, index) for part in content)
    if not isinstance(content, str):
        raise BadInput(f"message {index} needs content: a string or a list of text parts")
    # Clients send unset fields as null, and templates ask only whether a field is there.
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := plain.pop("tool_calls", None):
        listed = calls if isinstance(calls, list | tuple) else [None]
        plain["tool_calls"] = [_plain_call(call, index) for call in listed]
    if thoughts := [plain[name] for name in _NAMES_OF_A_THOUGHT if name in plain]:
        plain = {**dict.fromkeys(_NAMES_OF_A_THOUGHT, thoughts[0]), **plain}
    return plain | {"content": content}


def _plain_call(call: Any, index: int) -> Message:
    match call:
        case {"function": {"name": str(), "arguments": str(text)}}:
            return with_function(call, arguments=_parsed_arguments(text))
        case {"function": {"name": str()}} | {"name": str()}:
            return dict(call)
    form = '{"function": {"name": "...", "arguments": "{...}"}}'
    raise BadInput(f"message {index}: tool_calls must be a list, each like {form}")


def _parsed_arguments(text: str) -> Mapping[str, Any] | str:
    """The protocol carries a JSON object as text. What a model got wrong or cut short stays so."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # JSON can spell half a character.
            return arguments
    return text


def _part_text(part: object, index: int) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise BadInput(f"message {index} has a part of type {kind!r}; only text is supported")
    raise BadInput(f'message {index} has a part that is not {{"type": "text", "text": "..."}}')
