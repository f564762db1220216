"""The fields of a request for a response."""

import msgspec
from msgspec import field

from octavo._server.protocol.bodies import Budget, Count, Effort, Format, GeneratingBody, Section
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Json

_ECHOED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
    *("reasoning", "text", "store", "previous_response_id", "metadata"),
)


class _Reasoning(Section, kw_only=True):
    effort: Effort | None = None


class _Text(Section, kw_only=True):
    format: Json | None = field(default_factory=lambda: {"type": "text"})

    def answer_format(self) -> Format | None:
        if self.format and "json_schema" in self.format:
            message = "text.format has chat's json_schema; give schema and strict beside type"
            raise ApiError(400, message, "text")
        try:
            return msgspec.convert(self.format, Format) if self.format else None
        except msgspec.ValidationError as error:
            raise ApiError(400, f"text.format: {error}", "text") from None


class ResponsesBody(GeneratingBody, kw_only=True):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    include_reasoning: bool = True
    thinking_token_budget: Budget = -1
    include: list[str] = []
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    def echo(self) -> Json:
        """The fields that the response repeats."""
        return {name: getattr(self, name) for name in _ECHOED}
