"""Models' syntaxes for calls and thoughts, under vLLM's names, and choosing among them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from octavo._reply.markers import MissingTokens
from octavo._reply.syntaxes import thoughts as thought_syntaxes
from octavo._reply.syntaxes.bases import CallSyntax, ReplySyntax
from octavo._reply.syntaxes.gemma4 import Gemma4
from octavo._reply.syntaxes.glm import Glm45, Glm47
from octavo._reply.syntaxes.harmony import Harmony
from octavo._reply.syntaxes.hermes import Hermes
from octavo._reply.syntaxes.llama3_json import Llama3Json
from octavo._reply.syntaxes.mistral import Mistral
from octavo._reply.syntaxes.pythonic import Pythonic
from octavo._reply.syntaxes.qwen3_coder import Qwen3Coder
from octavo._reply.syntaxes.tagged import Tagged
from octavo._text.tokenizer import Tokenizer

_T = TypeVar("_T")

AUTO = "auto"
_HARMONY_CALLS, _HARMONY_THOUGHTS = "openai", "openai_gptoss"
_CALLS: dict[str, type[CallSyntax]] = {
    "hermes": Hermes,
    "qwen3_coder": Qwen3Coder,
    "qwen3_xml": Qwen3Coder,
    "gemma4": Gemma4,
    "mistral": Mistral,
    "glm45": Glm45,
    "glm47": Glm47,
    "pythonic": Pythonic,
    "llama3_json": Llama3Json,
}
_THOUGHTS: dict[str, type[thought_syntaxes.ThoughtSyntax]] = {
    "qwen3": thought_syntaxes.Qwen3Thoughts,
    "deepseek_r1": thought_syntaxes.DeepSeekThoughts,
    "gemma4": thought_syntaxes.GemmaThoughts,
    "mistral": thought_syntaxes.MistralThoughts,
    "glm45": thought_syntaxes.GlmThoughts,
    "glm47": thought_syntaxes.GlmThoughts,
}
TOOL_CALL_PARSERS = (AUTO, *_CALLS, _HARMONY_CALLS)
REASONING_PARSERS = (AUTO, *_THOUGHTS, _HARMONY_THOUGHTS)


@dataclass(frozen=True)
class Syntaxes:
    calls: str | None = None
    thoughts: str | None = None
    """The parsers' names, where the model has them."""
    reply: ReplySyntax = Tagged(Llama3Json({}), None)  # noqa: RUF009 (it never changes)

    def __str__(self) -> str:
        return f"tool calls: {self.calls or 'none'}, reasoning: {self.thoughts or 'none'}"


def choose_syntaxes(
    tokenizer: Tokenizer | None, template: str | None, calls: str | None, thoughts: str | None
) -> Syntaxes:
    """From the flags' values. `auto` looks at the chat template, which `template` replaces.

    Raises ValueError if a named parser cannot work with this tokenizer, or with the other.
    """
    tokens = tokenizer.markers if tokenizer else {}
    if calls == _HARMONY_CALLS or thoughts == _HARMONY_THOUGHTS:
        if {calls, thoughts} - {None, AUTO, _HARMONY_CALLS, _HARMONY_THOUGHTS}:
            raise ValueError(
                f"the parsers {calls} and {thoughts} cannot work together, since gpt-oss has one "
                f"syntax for calls and thoughts; use {_HARMONY_CALLS} and {_HARMONY_THOUGHTS}"
            )
        flag = f"--tool-call-parser {calls}" if calls == _HARMONY_CALLS else None
        harmony = _made(Harmony, tokens, flag or f"--reasoning-parser {thoughts}")
        return Syntaxes(_HARMONY_CALLS, _HARMONY_THOUGHTS, harmony)

    if AUTO in (calls, thoughts):
        source = tokenizer.chat_template.all_source(template) if tokenizer else ""
        is_harmony = all(tag in source for tag in Harmony.TAGS) and _works(Harmony, tokens)
        if is_harmony and {calls, thoughts} <= {None, AUTO}:
            return Syntaxes(_HARMONY_CALLS, _HARMONY_THOUGHTS, Harmony(tokens))
        sample = tokenizer.chat_template.sample_call(template) if tokenizer else ""
        shown = (name for name, kind in _CALLS.items() if re.search(kind.SAMPLE, sample))
        own_calls = next((name for name in shown if _works(_CALLS[name], tokens)), None)
        calls = own_calls if calls == AUTO else calls
        thoughts = _own_thoughts(source, tokens, own_calls) if thoughts == AUTO else thoughts
    reply = Tagged(
        _made(_CALLS[calls or "llama3_json"], tokens, f"--tool-call-parser {calls}"),
        _made(_THOUGHTS[thoughts], tokens, f"--reasoning-parser {thoughts}") if thoughts else None,
    )
    return Syntaxes(calls, thoughts, reply)


def _own_thoughts(source: str, tokens: Mapping[str, int], calls: str | None) -> str | None:
    """The template must name one of its markers. Of those with the same, the calls' tells."""
    for name in (calls, "qwen3", "gemma4", "mistral"):
        kind = _THOUGHTS.get(name or "")
        if kind and any(tag in source for tag in kind.TAGS) and _works(kind, tokens):
            return name
    return None


def _works(kind: Callable[[Mapping[str, int]], object], tokens: Mapping[str, int]) -> bool:
    try:
        kind(tokens)
    except MissingTokens:
        return False
    return True


def _made(kind: Callable[[Mapping[str, int]], _T], tokens: Mapping[str, int], flag: str) -> _T:
    try:
        return kind(tokens)
    except MissingTokens as missing:
        raise ValueError(
            f"{flag} needs {missing} to be tokens, and this tokenizer lacks them; leave it out"
        ) from None
