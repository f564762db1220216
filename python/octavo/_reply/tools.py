"""The tools that a request offers, and which of them the model may or must call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from octavo._checks import BadInput
from octavo._text.schemas import Fitted, fit_schema

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class BadTools(BadInput):
    def __init__(self, message: str, field: Literal["tools", "tool_choice"] = "tools") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Any = None
    """The JSON schema of its arguments, as the client sent it."""
    strict: bool = False

    def fit(self) -> Fitted:
        """Its schema, as a grammar can enforce it."""
        name, schema = self.name[:100], self.parameters or _NO_ARGUMENTS
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise BadTools(f"the parameters of {name!r} must be the schema of an object")
        try:
            return fit_schema({**schema, "type": "object"}, strict=self.strict)
        except BadInput as error:
            raise BadTools(f"the tool {name!r}: {error}") from None


@dataclass(frozen=True)
class ToolChoice:
    """One named function is `ToolChoice("required", [name], parallel=False)`."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The only tools that may be called, if not all."""
    parallel: bool = True

    def among(self, tools: Sequence[Tool]) -> list[Tool]:
        """Those that may be called."""
        by_name: dict[str, Tool] = {}
        for tool in tools:
            if tool.name in by_name:
                raise BadTools(f"two tools are named {tool.name[:100]!r}")
            by_name[tool.name] = tool
        if self.mode == "none":
            return []
        names = dict.fromkeys(by_name if self.names is None else self.names)
        for name in names:
            if name not in by_name:
                message = f"tool_choice names {name[:100]!r}, which is not among the tools"
                raise BadTools(message, "tool_choice")
        if self.mode == "required" and not names:
            raise BadTools("tool_choice is required, but there are no tools")
        return [by_name[name] for name in names]
