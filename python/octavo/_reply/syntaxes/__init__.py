"""Models' syntaxes for calls and thoughts, under vLLM's names, and choosing among them."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER
from octavo._text.tokenizer import Tokenizer

AUTO = "auto"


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
TOOL_CALL_PARSERS = (AUTO, *CALL_FORMATS)
REASONING_PARSERS = (AUTO, "qwen3")


@dataclass(frozen=True)
class Syntaxes:
    """The names of a model's parsers, where it has them."""

    calls: str | None = None
    thoughts: str | None = None

    def __str__(self) -> str:
        return f"tool calls: {self.calls or 'none'}, reasoning: {self.thoughts or 'none'}"


def choose_syntaxes(
    tokenizer: Tokenizer | None, template: str | None, calls: str | None, thoughts: str | None
) -> Syntaxes:
    """From the flags' values. `auto` looks at the chat template, which `template` replaces.

    Raises ValueError if a named parser cannot work with this tokenizer.
    """
    source = tokenizer.chat_template.all_source(template) if tokenizer else ""
    can_think = tokenizer is not None and {THINK_OPENER, THINK_CLOSER} <= tokenizer.markers.keys()
    if calls == AUTO:
        signs = {"hermes": "<tool_call>", "llama3_json": "ipython"}
        calls = next((name for name, sign in signs.items() if sign in source), None)
    if thoughts == AUTO:
        thoughts = "qwen3" if can_think and THINK_CLOSER in source else None
    if thoughts is not None and not can_think:
        raise ValueError(
            f"--reasoning-parser needs {THINK_OPENER} and {THINK_CLOSER} to be tokens, and this "
            "tokenizer lacks them; leave it out"
        )
    return Syntaxes(calls, thoughts)
