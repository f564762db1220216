"""Rewriting a conversation into the form that a template can show."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from octavo._text import turns
from octavo._text.messages import Message, function_of, with_function


@dataclass(frozen=True)
class Habits:
    """What a template demands of a conversation. The defaults demand the least."""

    knows_developer: bool = False
    """Else that role is given as `system`."""
    arguments: Literal["object", "text", "either"] = "object"
    """How it takes a call's arguments."""
    short_ids: bool = False
    """Calls' ids must be nine letters and digits."""
    call_as_text: str | None = None
    """If it offers tools but shows only messages' text: a call's form there, with `{}` for JSON."""
    one_call: bool = False
    """A message may hold only one."""
    text_of_calls: Literal["beside", "apart", "gathered"] = "beside"
    """Where the text of a message with calls is shown: in that message, in one of its own, or
    only in the one message of text that may come between two of the user's."""
    system_needs_user: bool = False
    """The system message is shown only if the user has the last word."""
    needs_text: bool = False
    """An assistant's message may not be empty."""
    one_system: bool = False
    """Only one system message may begin a conversation."""
    later_systems: Literal["shown", "not after results", "never"] = "shown"
    """Where it shows a system message after the start. Elsewhere the user says it."""
    joins_users: bool = False
    """The user may not speak twice in a row."""
    answers_results: bool = False
    """Nor twice with only calls and their results between."""
    thought_as_part: bool = False
    """It reads a thought from a message's content, as a part of type `thinking`."""
    needs_whole_tools: bool = False
    """A tool must have a description and parameters."""

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = [self._fit_message(message) for message in messages]
        if self.one_system:
            messages = turns.one_system_first(messages)
        if self.later_systems != "shown":
            is_partial = self.later_systems == "not after results"
            messages = turns.later_systems_as_user(messages, only_after_results=is_partial)
        if self.joins_users:
            messages = list(turns.users_joined(messages))
        if self.call_as_text is not None:
            messages = [_calls_in_text(message, self.call_as_text) for message in messages]
        if self.one_call:
            messages = list(_one_call_each(messages))
        if self.text_of_calls != "beside":
            messages = list(_text_apart(messages))
        if self.text_of_calls == "gathered":
            messages = list(_text_gathered(messages))
        if self.answers_results:
            messages = list(turns.results_answered(messages, " " if self.needs_text else ""))
        if self.thought_as_part:
            messages = list(map(_thought_in_content, messages))
        return _system_in_user(messages) if self.system_needs_user else messages

    def fit_tools(self, tools: Sequence[Message] | None) -> Sequence[Message] | None:
        return list(map(_whole_tool, tools)) if tools and self.needs_whole_tools else tools

    def _fit_message(self, message: Message) -> Message:
        fitted = dict(message)
        if message["role"] == "developer" and not self.knows_developer:
            fitted["role"] = "system"
        if "tool_calls" in message:
            fitted["tool_calls"] = [self._fit_call(call) for call in message["tool_calls"]]
        elif self.needs_text and message["role"] == "assistant":
            fitted["content"] = message["content"] or " "
        if self.short_ids and "tool_call_id" in message:
            fitted["tool_call_id"] = _short_id(message["tool_call_id"])
        return fitted

    def _fit_call(self, call: Message) -> Message:
        if self.short_ids and "id" in call:
            call = {**call, "id": _short_id(call["id"])}
        match self.arguments, function_of(call).get("arguments"):
            case "object", str(text) if "function" in call:
                return with_function(call, arguments={"invalid_arguments": text})
            case "text", dict(arguments):
                return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call


def _whole_tool(tool: Message) -> Message:
    if not isinstance(tool, Mapping):
        return tool
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = function_of(tool)
    return with_function(tool, **{k: v for k, v in blanks.items() if function.get(k) is None})


def _thought_in_content(message: Message) -> Message:
    if message["role"] != "assistant" or not message.get("thinking"):
        return message
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return {**message, "content": [{"type": "thinking", "thinking": message["thinking"]}, *text]}


def _short_id(id_: object) -> str:
    """The same in every turn, so that a conversation's prefix stays in the cache."""
    if isinstance(id_, str) and re.fullmatch("[A-Za-z0-9]{9}", id_):
        return id_
    return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]


def _calls_in_text(message: Message, form: str) -> Message:
    fitted = dict(message)
    for function in map(function_of, fitted.pop("tool_calls", ())):
        call = {"name": function["name"], "arguments": function.get("arguments", {})}
        text = form.format(json.dumps(call, ensure_ascii=False, default=str))
        fitted["content"] = f"{fitted['content']}\n{text}" if fitted["content"] else text
    return fitted


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        message, *results = messages[start:end]
        first, *later = calls = message.get("tool_calls", [None])
        if not later:
            yield from (message, *results)
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls) if "id" in call}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        singles = [{**message, "tool_calls": [first]}]
        singles += [{"role": message["role"], "content": "", "tool_calls": [c]} for c in later]
        for pair in itertools.zip_longest(singles, results):
            yield from filter(None, pair)


def _text_apart(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": message["role"], "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def _text_gathered(messages: Sequence[Message]) -> Iterator[Message]:
    """In a turn with calls, the assistant's last message of text takes that of the others."""
    for _, group in itertools.groupby(messages, key=lambda message: message["role"] == "user"):
        turn = list(group)
        texts = {
            place: message["content"]
            for place, message in enumerate(turn)
            if message["role"] == "assistant" and "tool_calls" not in message
        }
        if texts and any("tool_calls" in message for message in turn):
            last = max(texts)
            turn[last] = {**turn[last], "content": "\n\n".join(texts.values())}
            turn = [each for place, each in enumerate(turn) if place == last or place not in texts]
        yield from turn


def _system_in_user(messages: Sequence[Message]) -> Sequence[Message]:
    """Puts it where such a template had it a turn ago: before the user's last words."""
    system, *rest = messages
    users = [place for place, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system" or not users or rest[-1]["role"] == "user":
        return messages
    user = rest[users[-1]]
    rest[users[-1]] = {**user, "content": f"{system['content']}\n\n{user['content']}"}
    return rest
