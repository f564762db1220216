"""The layout that a chat request asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo._checks import BadInput
from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import ChatBody
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.reply.layout import CALL_FORMATS, Layout
from octavo._text.schemas import Fitted, fit_schema
from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking

_Json = Mapping[str, Any]
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def read_layout(body: ChatBody, prompt: str, options: ServerOptions) -> Layout:
    layout = Layout(many_calls=body.parallel_tool_calls)
    if options.reasoning_parser is not None:
        layout = replace(layout, thinking=_thinking(body, prompt))
    if options.tool_call_parser is not None:
        layout = replace(layout, call_format=CALL_FORMATS[options.tool_call_parser])

    offered = _functions(body.tools)
    match body.tool_choice:
        case "none":
            return layout
        case "auto":
            if offered and options.tool_call_parser is None:
                advice = "start the server with --tool-call-parser, or require a call"
                raise ApiError(
                    400, f"tool_choice is auto, but no format is known; {advice}", "tools"
                )
            schemas = {n: _fit(f).schema if f.get("strict") else None for n, f in offered.items()}
            return replace(layout, functions=schemas)
        case "required":
            if not offered:
                raise ApiError(400, "tool_choice is required, but there are no tools", "tools")
            return _requiring(layout, offered)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in offered:
                message = f"tool_choice names {name[:100]!r}, which is not among the tools"
                raise ApiError(400, message, "tool_choice")
            return _requiring(replace(layout, many_calls=False), {name: offered[name]})
    named = '{"type": "function", "function": {"name": ...}}'
    raise ApiError(400, f"tool_choice must be none, auto, required or {named}", "tool_choice")


def _thinking(body: ChatBody, prompt: str) -> Thinking:
    """A template may open the thought itself, or write an empty one to switch thinking off."""
    if body.continue_final_message:
        begun = str(body.messages[-1].get("content"))
        is_open = begun.rfind(THINK_OPENER) > begun.rfind(THINK_CLOSER)
        return Thinking.HAS_BEGUN if is_open else Thinking.OFF
    if prompt.rstrip().endswith(THINK_OPENER):
        return Thinking.HAS_BEGUN
    return Thinking.OFF if prompt.rstrip().endswith(THINK_CLOSER) else Thinking.MAY_BEGIN


def _functions(tools: Sequence[_Json]) -> dict[str, _Json]:
    functions: dict[str, _Json] = {}
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                if name in functions:
                    raise ApiError(400, f"two tools are named {name[:100]!r}", "tools")
                functions[name] = function
            case _:
                form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise ApiError(400, f"tools[{index}] must be like {form}", "tools")
    return functions


def _requiring(layout: Layout, functions: Mapping[str, _Json]) -> Layout:
    fitted = {name: _fit(function) for name, function in functions.items()}
    return replace(
        layout,
        functions={name: each.schema for name, each in fitted.items()},
        unenforced=[
            f"{keyword} of the tool {name[:100]!r}"
            for name, each in fitted.items()
            for keyword in each.unenforced
        ],
        must_call=True,
    )


def _fit(function: _Json) -> Fitted:
    name, schema = function["name"][:100], function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise ApiError(400, f"the parameters of {name!r} must be the schema of an object", "tools")
    try:
        return fit_schema({**schema, "type": "object"}, strict=bool(function.get("strict")))
    except BadInput as error:
        raise ApiError(400, f"the tool {name!r}: {error}", "tools") from None
