"""From Responses' input items to chat's messages."""

import json

from octavo._server.dialects.responses.tools import TOOL_SEARCH, Tools, model_name
from octavo._server.dialects.transcript import Transcript
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json

_ROLES = ("user", "assistant", "system", "developer")


class ItemReader:
    def __init__(self, tools: Tools) -> None:
        self.transcript = Transcript()
        self._tools = tools

    def read(self, item: Json, where: str) -> None:
        transcript, kind = self.transcript, item.get("type") or "message"
        call_id = str(item.get("call_id") or item.get("id") or "")
        match kind, item:
            case "message", {"tool_calls": [_, *_]}:
                message = f"{where} has chat's tool_calls; send each as an item of the type"
                raise ApiError(400, f"{message} function_call", "input")
            case "message", {"role": role, "content": content} if role in _ROLES:
                transcript.add_text(role, _text(content, where))
            case "agent_message", {"content": content}:  # From another of Codex's agents.
                transcript.add_text("user", _text(content, where))
            case "reasoning", _:  # Only OpenAI can read its `encrypted_content`.
                if thought := _text(item.get("content") or item.get("summary") or "", where):
                    transcript.add_thought(thought)
            case "function_call", {"name": str(name), "arguments": str(arguments)}:
                transcript.add_call(call_id, model_name(name, item.get("namespace")), arguments)
            case "custom_tool_call", {"name": str(name), "input": str(text)}:
                name = model_name(name, item.get("namespace"))
                transcript.add_call(call_id, name, {"input": text})
            case "function_call_output" | "custom_tool_call_output", {"output": output}:
                transcript.add_result(call_id, _text(output, where))
            case "tool_search_call", {"arguments": str() | dict() as arguments}:
                transcript.add_call(call_id, TOOL_SEARCH, arguments)
            case "tool_search_output", {"tools": tools}:
                found = self._tools.load(tools, f"{where}.tools")
                lines = (json.dumps(tool, ensure_ascii=False) for tool in found)
                transcript.add_result(call_id, "\n".join(lines))
            case "additional_tools", {"tools": tools}:
                self._tools.offer_more(tools, f"{where}.tools")
            case _:
                raise ApiError(
                    400,
                    f"{where} is an item of the type {kind!r:.100} that is not supported, or that "
                    "has a field missing or wrong; send messages, reasoning, calls and outputs",
                    "input",
                )


def _text(content: object, where: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case (
                str(text)
                | {"type": "input_text" | "output_text" | "text", "text": str(text)}
                | {"type": "reasoning_text" | "summary_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
                # For providers other than OpenAI, Codex puts plain text there.
                | {"type": "encrypted_content", "encrypted_content": str(text)}
            ):
                texts.append(text)
            case _:
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                message = f"{where} has a part of type {kind!r:.100}; only text is supported"
                raise ApiError(400, message, "input")
    return "\n".join(texts)
