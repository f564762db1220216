"""What a reply may hold, and how the model marks each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking

REASONING_PARSERS = ("qwen3",)


class CallFormat(NamedTuple):
    """A call is a JSON object with a `name` and arguments."""

    opener: str
    closer: str
    """With one, calls may follow text. Without, they begin the reply, and need no opener."""
    arguments_key: str
    separator: str


CALL_FORMATS = {
    "hermes": CallFormat("<tool_call>", "</tool_call>", "arguments", "\n"),
    "llama3_json": CallFormat("<|python_tag|>", "", "parameters", "; "),
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    thinking: Thinking = Thinking.OFF
    call_format: CallFormat = CALL_FORMATS["llama3_json"]
    functions: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    """Those that may be called, by name, each with the schema that it is held to, if any."""
    unenforced: Sequence[str] = ()
    """What had to be left out of those schemas."""
    must_call: bool = False
    many_calls: bool = True

    def is_plain(self) -> bool:
        return self.thinking is Thinking.OFF and not self.functions

    def restricts_calls(self) -> bool:
        has_schema = any(schema is not None for schema in self.functions.values())
        return bool(self.functions) and (self.must_call or has_schema or not self.many_calls)

    def markers(self) -> list[str]:
        """Those that the parser must see."""
        thought = [] if self.thinking is Thinking.OFF else [THINK_OPENER, THINK_CLOSER]
        is_tagged = self.functions and self.call_format.closer
        return thought + ([self.call_format.opener, self.call_format.closer] if is_tagged else [])
