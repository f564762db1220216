"""From Anthropic's content blocks and tools to chat's messages and tools."""

from collections.abc import Sequence

from octavo._server.dialects.transcript import Transcript
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import MAX_TOOLS, Json, function_tool

_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code begins with it. It differs in each request, and so would defeat the prefix cache."""


class BlockReader:
    def __init__(self, tools: Sequence[Json]) -> None:
        self.transcript = Transcript()
        self._tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
        self._places = {tool["function"]["name"]: place for place, tool in enumerate(self._tools)}
        self._removed: set[str] = set()

    def tools(self) -> list[Json]:
        """Those that are on offer at the conversation's end."""
        return [tool for tool in self._tools if tool["function"]["name"] not in self._removed]

    def read(self, role: str, content: str | list[Json], where: str) -> None:
        """A user's text comes after the results of calls that are beside it."""
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not blocks and role != "system":  # Left out, it would change whose turn it is.
            self.transcript.add_text(role, "")
        texts = []
        for block in blocks:
            match role, block:
                case "assistant", {"type": "text", "text": str(text)}:
                    self.transcript.add_text(role, text)
                case "system", {"type": "text", "text": str(text)}:
                    if text.startswith(_BILLING_HEADER):
                        text = text.partition("\n")[2].lstrip("\n")
                    texts += [text] if text else []
                case _, {"type": "text", "text": str(text)}:
                    texts.append(text)
                case _:
                    self._read_other(role, block, where)
        if texts:
            self.transcript.add_text(role, "\n".join(texts))

    def _read_other(self, role: str, block: Json, where: str) -> None:
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                self.transcript.add_thought(thought)
            case "assistant", {"type": "redacted_thinking"}:  # Only Anthropic can read it.
                pass
            case "assistant", {
                "type": "tool_use",
                "id": str(id_),
                "name": str(name),
                "input": dict(),
            }:
                self.transcript.add_call(id_, name, block["input"])
            case "user", {"type": "tool_result", "tool_use_id": str(id_)}:
                text = _result(block.get("content") or "", where)
                self.transcript.add_result(id_, f"Error: {text}" if block.get("is_error") else text)
            case "system", {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                self._define(_tool(definition, where))
            case "system", {"type": "tool_addition" | "tool_removal", "tool": {"name": str(name)}}:
                if name not in self._places:
                    raise ApiError(400, f"{where} names {name[:100]!r}, which is not a tool")
                is_removal = block["type"] == "tool_removal"
                (self._removed.add if is_removal else self._removed.discard)(name)
            case _:
                raise _bad_block(block, f"{where}, with the role {role},")

    def _define(self, tool: Json) -> None:
        name = tool["function"]["name"]
        place = self._places.setdefault(name, len(self._tools))
        if place == MAX_TOOLS:
            raise ApiError(400, f"the request declares more than {MAX_TOOLS} tools", "tools")
        self._tools[place : place + 1] = [tool]
        self._removed.discard(name)


def _result(content: object, where: str) -> str:
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "tool_reference", "tool_name": str(name)}:
                texts.append(name)
            case _:
                raise _bad_block(block, f"a tool_result in {where}")
    return "\n".join(texts)


def _tool(tool: Json, where: str) -> Json:
    if (kind := tool.get("type") or "custom") != "custom":
        advice = "only tools with an input_schema, which the client runs, are supported"
        raise ApiError(400, f"{where} is of the type {kind!r:.100}; {advice}", "tools")
    match tool:
        case {"name": str(name), "input_schema": dict(schema)} if name:
            return function_tool(name, tool.get("description"), schema, bool(tool.get("strict")))
    raise ApiError(400, f"{where} needs a name and an input_schema", "tools")


def _bad_block(block: object, where: str) -> ApiError:
    kind = block.get("type") if isinstance(block, dict) else None
    return ApiError(
        400,
        f"{where} has a block of the type {kind!r:.100} that is not supported there, or lacks a "
        "field; send text, thinking, tool_use and tool_result",
        "messages",
    )
