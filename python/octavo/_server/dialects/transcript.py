"""A conversation's messages, gathered from the items or blocks that a dialect splits them into."""

from dataclasses import dataclass, field
from typing import Any

from octavo._checks import BadInput
from octavo._server.protocol.generation import MAX_MESSAGES, Json


@dataclass
class _Turn:
    """One reply of the model's, which chat holds in one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.texts)}
        if self.thoughts:
            message["reasoning"] = "".join(self.thoughts)
        return message | ({"tool_calls": self.calls} if self.calls else {})


class Transcript:
    """The model's neighbouring thoughts, texts and calls join, as they do in a chat reply."""

    def __init__(self) -> None:
        self._entries: list[Json | _Turn] = []
        self._has_just_spoken = False

    def add_text(self, role: str, text: str) -> None:
        if role != "assistant":
            self._add({"role": role, "content": text})
            return
        texts = self._turn().texts
        texts += ["\n", text] if texts and self._has_just_spoken else [text]
        self._has_just_spoken = True

    def add_thought(self, text: str) -> None:
        self._turn().thoughts.append(text)
        self._has_just_spoken = False

    def add_call(self, id_: str, name: str, arguments: Any) -> None:
        """`arguments` are an object, or its JSON."""
        function = {"name": name, "arguments": arguments}
        self._turn().calls.append({"id": id_, "type": "function", "function": function})
        self._has_just_spoken = False

    def add_result(self, id_: str, text: str) -> None:
        self._add({"role": "tool", "tool_call_id": id_, "content": text})

    def messages(self) -> list[Json]:
        return [each.message() if isinstance(each, _Turn) else each for each in self._entries]

    def _turn(self) -> _Turn:
        last = self._entries[-1] if self._entries else None
        if not isinstance(last, _Turn):
            self._add(last := _Turn())
        return last

    def _add(self, entry: Json | _Turn) -> None:
        if len(self._entries) == MAX_MESSAGES:
            raise BadInput(f"the conversation has more than {MAX_MESSAGES} messages")
        self._entries.append(entry)
