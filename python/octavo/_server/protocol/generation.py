"""What a request asks the model for, in no dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from octavo._reply.syntaxes import Syntaxes
from octavo._reply.tools import ToolChoice
from octavo._text.messages import Message

Json = dict[str, Any]
MAX_MESSAGES = 16384
MAX_TOOLS = 4096
"""Where a dialect rewrites tools, which can make a prompt far longer than its body."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages and tools have chat's form, which is the one that templates read."""

    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    loaded_tools: Sequence[Json] = ()
    """Those that a message describes. They may be called, but the template does not list them."""
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Truncation(NamedTuple):
    tokens: int
    """The most to keep. -1 leaves room for `max_tokens`."""
    side: Literal["left", "right"]
    """Where the others are dropped."""


@dataclass(frozen=True, kw_only=True)
class Delivery:
    request_id: str | None
    stream: bool
    repeats_prompt: bool = False
    """Whether every choice holds the prompt's text or ids."""
    prompt_only: bool = False
    """max_tokens was 0. The engine draws one token all the same, and the answer leaves it out."""
    kept_bytes: int = 0
    """What else of the body the answer keeps or repeats."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    input: Conversation | Sequence[str | list[int]]
    add_special_tokens: bool = False
    truncation: Truncation | None = None
    cache_salt: str = ""
    priority: int = 0

    sampling: Mapping[str, Any]
    """Arguments of `SamplingParams`. The model recommends the others."""
    default_max_tokens: int | None = None
    unenforced: Sequence[str] = ()
    """What it asks of the answer's form that will not be enforced, for the log."""

    syntaxes: Syntaxes = field(default_factory=Syntaxes)
    whole_calls: bool = False
    thinking_budget: int | None = None
    delivery: Delivery


def function_tool(name: str, description: object, parameters: object, strict: bool) -> Json:
    """Templates print it as JSON, so its keys have the order in which chat's clients send them."""
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | ({"strict": True} if strict else {})}
