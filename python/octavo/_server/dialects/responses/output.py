"""A response's output items, each with the events in which a stream spells it out."""

import abc
import secrets
from collections.abc import Callable

from msgspec import Raw

from octavo._server.dialects.responses.custom_input import CustomInput
from octavo._server.dialects.responses.tools import Callee
from octavo._server.protocol.generation import Json

Emit = Callable[[str, Json], None]


class OutputItem(abc.ABC):
    """`json` is the item as it stands."""

    def __init__(self, emit: Emit, index: int, prefix: str, fields: Json) -> None:
        self.json = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        self._emit = emit
        self._place = {"item_id": self.json["id"], "output_index": index}
        emit("response.output_item.added", {"output_index": index, "item": self.json})

    @abc.abstractmethod
    def grow(self, text: str) -> None:
        """The model's next text for it."""

    def close(self, text: str, is_whole: bool) -> None:
        self.json["status"] = "completed" if is_whole else "incomplete"
        self._fill(text, is_whole)
        index = self._place["output_index"]
        self._emit("response.output_item.done", {"output_index": index, "item": self.json})

    @abc.abstractmethod
    def _fill(self, text: str, is_whole: bool) -> None: ...


class Prose(OutputItem):
    """A message or a thought."""

    def __init__(self, emit: Emit, index: int, *, is_thought: bool) -> None:
        if is_thought:
            super().__init__(emit, index, "rs", {"type": "reasoning", "summary": [], "content": []})
            self._part: Json = {"type": "reasoning_text", "text": ""}
        else:
            fields = {"type": "message", "role": "assistant", "content": []}
            super().__init__(emit, index, "msg", fields)
            self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._place["content_index"] = 0
        self._text_place: Json = self._place | ({} if is_thought else {"logprobs": []})
        self._delta = f"response.{self._part['type']}.delta"
        emit("response.content_part.added", {**self._place, "part": self._part})

    def grow(self, text: str) -> None:
        self._emit(self._delta, {**self._text_place, "delta": text})

    def _fill(self, text: str, is_whole: bool) -> None:
        self._part["text"] = text
        self.json["content"] = [self._part]
        self._emit(f"response.{self._part['type']}.done", {**self._text_place, "text": text})
        self._emit("response.content_part.done", {**self._place, "part": self._part})


class FunctionCall(OutputItem):
    def __init__(self, emit: Emit, index: int, callee: Callee) -> None:
        super().__init__(emit, index, "fc", _call("function_call", callee) | {"arguments": ""})

    def grow(self, text: str) -> None:
        self._emit("response.function_call_arguments.delta", {**self._place, "delta": text})

    def _fill(self, text: str, is_whole: bool) -> None:
        self.json["arguments"] = text
        done = {**self._place, "name": self.json["name"], "arguments": text}
        self._emit("response.function_call_arguments.done", done)


class CustomCall(OutputItem):
    """One that is cut short ends with no input, since its tool could not tell a part from all."""

    def __init__(self, emit: Emit, index: int, callee: Callee) -> None:
        super().__init__(emit, index, "ctc", _call("custom_tool_call", callee) | {"input": ""})
        self._input = CustomInput()

    def grow(self, text: str) -> None:
        self._send(self._input.feed(text))

    def _fill(self, text: str, is_whole: bool) -> None:
        if is_whole:
            self.json["input"], rest = self._input.finish(text)
            self._send(rest)
        done = {**self._place, "input": self.json["input"]}
        self._emit("response.custom_tool_call_input.done", done)

    def _send(self, text: str) -> None:
        if text:
            self._emit("response.custom_tool_call_input.delta", {**self._place, "delta": text})


class SearchCall(OutputItem):
    def __init__(self, emit: Emit, index: int, callee: Callee) -> None:
        fields = {"type": "tool_search_call", "call_id": _call_id(), "execution": "client"}
        super().__init__(emit, index, "tsc", fields | {"arguments": {}})

    def grow(self, text: str) -> None:
        """The protocol has no event for it."""

    def _fill(self, text: str, is_whole: bool) -> None:
        if is_whole:
            self.json["arguments"] = Raw(text)


CALLS: dict[str, Callable[[Emit, int, Callee], OutputItem]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": SearchCall,
}


def _call(kind: str, callee: Callee) -> Json:
    namespace = {"namespace": callee.namespace} if callee.namespace else {}
    return {"type": kind, "call_id": _call_id(), "name": callee.name, **namespace}


def _call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
