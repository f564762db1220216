"""Responses' tools, as the plain functions that models know."""

import itertools
from typing import Literal, NamedTuple

from octavo._reply.tools import ToolChoice
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import MAX_TOOLS, Json, function_tool

TOOL_SEARCH = "tool_search"
_LONGEST_NAMESPACE = 128  # It is repeated in the name of each of its tools.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class Callee(NamedTuple):
    """A tool as its client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None


class Tools:
    def __init__(self) -> None:
        self.listed: list[Json] = []
        self.loaded: list[Json] = []
        """By a tool search, whose result describes them."""
        self.callees: dict[str, Callee] = {}
        """By the name that the model uses."""
        self.unenforced: list[str] = []
        self._count = 0

    def offer(self, tools: object, where: str) -> None:
        self.listed += self._functions(tools, where, None)

    def offer_more(self, tools: object, where: str) -> None:
        """A conversation may declare a tool again."""
        self.listed += self._new_functions(tools, where)[1]

    def load(self, tools: object, where: str) -> list[Json]:
        functions, new = self._new_functions(tools, where)
        self.loaded += new
        return functions

    def choice(self, choice: str | Json, parallel: bool) -> ToolChoice:
        match choice:
            case "none" | "auto" | "required" as mode:
                return ToolChoice(mode, parallel=parallel)
            case {"type": "allowed_tools", "mode": "auto" | "required" as among, "tools": [*some]}:
                return ToolChoice(among, list(map(_chosen, some)), parallel)
        return ToolChoice("required", [_chosen(choice)], parallel=False)

    def _new_functions(self, tools: object, where: str) -> tuple[list[Json], list[Json]]:
        """All of them, and those that were not known."""
        known = len(self.callees)
        functions = self._functions(tools, where, None)
        new = set(itertools.islice(reversed(self.callees), len(self.callees) - known))
        return functions, [each for each in functions if each["function"]["name"] in new]

    def _functions(self, tools: object, where: str, namespace: str | None) -> list[Json]:
        if not isinstance(tools, list):
            raise ApiError(400, f"{where} must be a list of tools", "tools")
        functions = []
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(name)} if namespace is None:
                    functions += self._namespace(tool, name, f"{where}[{index}]")
                case _:
                    functions.append(self._function(tool, f"{where}[{index}]", namespace))
        return functions

    def _namespace(self, tool: Json, name: str, where: str) -> list[Json]:
        """Its description is given once, with its first tool's."""
        if len(name) > _LONGEST_NAMESPACE:
            raise ApiError(400, f"{where} has a name of over {_LONGEST_NAMESPACE} letters", "tools")
        functions = self._functions(tool.get("tools"), f"{where}.tools", name)
        if functions and tool.get("description"):
            first = functions[0]["function"]
            about = _paragraphs(tool["description"], first.get("description"))
            strict = "strict" in first
            functions[0] = function_tool(first["name"], about, first.get("parameters"), strict)
        return functions

    def _function(self, tool: object, where: str, namespace: str | None) -> Json:
        match tool:
            case {"type": "function" | "custom" as kind, "name": str(name), **rest} if name:
                callee = Callee(kind, name, namespace)
            case {"type": "tool_search", "execution": "client", **rest}:
                callee = Callee("tool_search", TOOL_SEARCH, None)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                message = f"{where} is the hosted tool {kind[:100]!r}, which is not supported"
                raise ApiError(400, f"{message}; offer only tools that the client runs", "tools")
            case _:
                raise ApiError(400, f"{where} must be a tool with a type and a name", "tools")
        name = model_name(callee.name, callee.namespace)
        self.callees.setdefault(name, callee)
        self._count += 1
        if self._count > MAX_TOOLS:
            raise ApiError(400, f"the request declares more than {MAX_TOOLS} tools", "tools")
        about = rest.get("description")
        if callee.kind != "custom":
            return function_tool(name, about, rest.get("parameters"), bool(rest.get("strict")))
        match rest.get("format"):
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                about = _paragraphs(about, f"Its input follows this {syntax} grammar:", definition)
                self.unenforced.append(f"the grammar of the tool {name[:100]!r}")
        return function_tool(name, about, _CUSTOM_PARAMETERS, strict=False)


def model_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


def _chosen(choice: object) -> str:
    match choice:
        case {"type": "function" | "custom", "name": str(name), **rest}:
            return model_name(name, rest.get("namespace"))
    named = '{"type": "function", "name": ...}'
    message = f"tool_choice must be none, auto, required, {named}, or allowed_tools that are such"
    raise ApiError(400, message, "tool_choice")


def _paragraphs(*texts: object) -> str:
    return "\n\n".join(str(text) for text in texts if text)
