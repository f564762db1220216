"""The fields of a request for a message, or for a count of its tokens."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from octavo._reply.tools import ToolChoice
from octavo._server.dialects.messages.blocks import BlockReader
from octavo._server.protocol.bodies import Count, Effort, Format, GeneratingBody, Section, Stops
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import MAX_MESSAGES, MAX_TOOLS, Conversation, Json


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Thinking(Section, kw_only=True):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _OutputConfig(Section, kw_only=True):
    effort: Effort | None = None
    format: Format | None = None


class _ToolChoice(Section, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type != "tool":
            return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)
        if self.name is None:
            raise ApiError(400, "a tool_choice of the type tool needs its name", "tool_choice")
        return ToolChoice("required", [self.name], parallel=False)


class MessagesBody(GeneratingBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
    system: str | list[Json] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = field(default_factory=lambda: _ToolChoice(type="auto"))
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: Format | None = None
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        """If the assistant's text comes last, the reply goes on from it."""
        reader = BlockReader(self.tools)
        reader.read("system", self.system, "system")
        for index, message in enumerate(self.messages):
            reader.read(message.role, message.content, f"messages[{index}]")
        messages = reader.transcript.messages()
        last = messages[-1] if messages else {}
        is_continued = last.get("role") == "assistant" and "tool_calls" not in last

        variables, effort = self.chat_template_kwargs, self.output_config.effort
        if self.thinking is not None:
            thinks = self.thinking.type in ("enabled", "adaptive")
            variables = {"enable_thinking": thinks, **variables}
        return Conversation(
            messages=messages,
            tools=reader.tools(),
            tool_choice=self.tool_choice.choice(),
            variables=variables,
            reasoning_effort=effort,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
        )
