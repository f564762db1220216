"""Finding out what a template shows, by rendering conversations whose texts are numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from octavo._checks import BadInput
from octavo._text.habits import Habits
from octavo._text.messages import Message, function_of, plain_messages, with_function

Render = Callable[[Sequence[Message]], str]
"""Raises `BadInput` if the template does."""

# Digits pass unchanged through every filter that templates use, such as `upper` and `tojson`.
_LABEL = "73914628505817"
_LABELS = re.compile(rf"{_LABEL}(\d{{8}})")

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}
]
"""What `learn_habits` calls."""
BARE_TOOLS = [{"type": "function", "function": {"name": "f"}}]

_USUAL_ROLES = ("system", "user", "assistant")
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "a"} for role in _USUAL_ROLES)


def lost_messages(messages: Sequence[Message], habits: Habits, render: Render) -> list[int] | None:
    """The indices of those whose text or calls are not all shown. None if the template fails."""
    owners: list[int] = []

    def label(index: int) -> str:
        owners.append(index)
        return f"{_LABEL}{len(owners) - 1:08}"

    def labelled(message: Message, index: int) -> Message:
        copy = {**message, "content": label(index)} if message["content"].strip() else {**message}
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [_labelled_call(call, label(index)) for call in calls]
        return copy

    try:
        text = render(habits.fit([labelled(each, i) for i, each in enumerate(messages)]))
    except BadInput:
        return None
    shown = set(map(int, _LABELS.findall(text)))
    return sorted({index for number, index in enumerate(owners) if number not in shown})


def lost_to_their_roles(messages: Sequence[Message], habits: Habits, render: Render) -> list[int]:
    """Of the lost messages, those of an unusual role that would be shown under a usual one."""
    lost = lost_messages(messages, habits, render) or []
    suspects = {index for index in lost if messages[index]["role"] not in _USUAL_ROLES}
    found: set[int] = set()
    for role in _USUAL_ROLES if suspects else ():
        recast = [{**m, "role": role} if i in suspects else m for i, m in enumerate(messages)]
        if (still_lost := lost_messages(recast, habits, render)) is not None:
            found |= suspects.difference(still_lost)
    return sorted(found)


def shows_no_message(render: Render) -> bool:
    """Whether the template leaves out even a user's only message, which must be on purpose."""
    return bool(lost_messages([_USER], Habits(), render))


def learn_habits(source: str, render: Render) -> Habits:
    habits = Habits(knows_developer=bool(re.search("""['"]developer['"]""", source)))

    def adopt(messages: Sequence[Message], *changes: dict[str, Any]) -> None:
        """Makes the first change, if any is needed, with which all of `messages` are shown."""
        nonlocal habits
        trials = (replace(habits, **change) for change in ({}, *changes))
        habits = next((t for t in trials if lost_messages(messages, t, render) == []), habits)

    adopt([_USER, {**_ASSISTANT, "content": ""}, _USER], {"needs_text": True})
    if lost_messages([_SYSTEM, _USER], habits, render) == []:
        adopt([_SYSTEM, _USER, _ASSISTANT], {"system_needs_user": True})
    adopt([_USER, *_round()], {"short_ids": True}, {"arguments": "text"})
    if "tools" in source and lost_messages([_USER, *_round()], habits, render):
        form = "<tool_call>\n{}\n</tool_call>" if "<tool_call>" in source else "{}"
        adopt([_USER, *_round()], {"call_as_text": form})
    adopt([_USER, *_round(calls=2)], {"one_call": True})
    two_rounds = [_USER, *_round(text="a"), *_round(text="a"), _ASSISTANT, _USER]
    adopt(two_rounds, {"text_of_calls": "apart"}, {"text_of_calls": "gathered"})
    if habits.text_of_calls == "beside" and _shows_text_after_result(habits, render):
        habits = replace(habits, text_of_calls="apart")

    adopt([_USER, _USER], {"joins_users": True})
    adopt([_USER, *_round(), _USER], {"answers_results": True})
    adopt([_SYSTEM, _SYSTEM, _USER], {"one_system": True})
    adopt([_SYSTEM, _USER, _SYSTEM, _ASSISTANT, _USER], {"later_systems": "never"})
    adopt([_USER, *_round(), _SYSTEM], {"later_systems": "not after results"})
    as_part = replace(habits, thought_as_part=True)
    if (
        "thinking" in source
        and not _shows_thought(habits, render)
        and _shows_thought(as_part, render)
    ):
        habits = as_part
    either = replace(habits, arguments="either")
    return either if habits.arguments == "object" and _shows_text(either, render) else habits


def needs_whole_tools(with_tools: Render, with_bare_tools: Render) -> bool:
    """They render with `TOOLS` and with `BARE_TOOLS`."""
    whole, bare = (_shown([_USER], Habits(), each) for each in (with_tools, with_bare_tools))
    return bool(whole) and not bare


def one_call() -> list[Message]:
    return [_USER, *_round()]


def _shows_text(habits: Habits, render: Render) -> bool:
    """Whether arguments that are no JSON are shown as they are."""
    broken = f'{{"a": "{_LABEL}'
    return broken in _shown([_USER, *_round(arguments=broken)], habits, render)


def _shows_text_after_result(habits: Habits, render: Render) -> bool:
    """Gemma 4's does, and then ends the turn, which leaves the model nothing to go on from."""
    call, result = _round(text=f"{_LABEL}1")
    text = _shown([_USER, call, {**result, "content": f"{_LABEL}2"}], habits, render)
    return 0 <= text.find(f"{_LABEL}2") < text.find(f"{_LABEL}1")


def _shows_thought(habits: Habits, render: Render) -> bool:
    """A template that prints a list of parts as Python does has not read it."""
    call, result = _round()
    (call,) = plain_messages([{**call, "thinking": _LABEL}])
    text = _shown([_USER, call, result], habits, render)
    return _LABEL in text and not re.search(f"""['"]{_LABEL}""", text)


def _shown(messages: Sequence[Message], habits: Habits, render: Render) -> str:
    try:
        return render(habits.fit(messages))
    except BadInput:
        return ""


def _round(calls: int = 1, text: str = "", arguments: object = None) -> list[Message]:
    """An assistant's calls, and their results."""
    ids = [f"call_{place:024}" for place in range(calls)]
    function = {"name": "f", "arguments": arguments or {"a": "a"}}
    made = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "name": "f", "content": "a"} for id_ in ids]
    return [{"role": "assistant", "content": text, "tool_calls": made}, *results]


def _labelled_call(call: Message, label: str) -> Message:
    is_text = isinstance(function_of(call).get("arguments"), str)
    return with_function(call, name=label, arguments=label if is_text else {"a": label})
