"""What a reply may hold, and how the model marks each part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo._reply.syntaxes import CALL_FORMATS, CallFormat, Syntaxes
from octavo._reply.tools import BadTools, Tool, ToolChoice
from octavo._text.markup import Markup
from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking
from octavo._text.tokenizer import Tokenizer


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
    whole_calls: bool = True
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The tokenizer's markers."""
    needs_special_tokens: bool = False
    """Whether `skip_special_tokens` must be off."""

    @property
    def markup(self) -> Markup:
        return Markup(self.thinking)

    def is_plain(self) -> bool:
        """Whether the reply is all text, and needs no parser."""
        return self.thinking is Thinking.OFF and not self.functions

    def restricts_calls(self) -> bool:
        has_schema = any(schema is not None for schema in self.functions.values())
        return bool(self.functions) and (self.must_call or has_schema or not self.many_calls)


def make_layout(
    syntaxes: Syntaxes,
    tokenizer: Tokenizer,
    tools: Sequence[Tool],
    choice: ToolChoice,
    *,
    prompt: str,
    continued: str | None = None,
    whole_calls: bool = False,
) -> Layout:
    """`continued` is the final message, if the reply goes on from it.

    With `whole_calls`, hermes and llama3_json give a call only once it is known to be one.
    """
    offered = choice.among(tools)
    must_call = choice.mode == "required"
    if offered and not must_call and syntaxes.calls is None:
        advice = "start the server with --tool-call-parser, or require a call"
        raise BadTools(f"tool_choice is auto, but no format is known; {advice}")
    fitted = {tool.name: tool.fit() for tool in offered if must_call or tool.strict}
    thinking = _thinking(prompt, continued) if syntaxes.thoughts else Thinking.OFF
    form = CALL_FORMATS[syntaxes.calls or "llama3_json"]
    tags = [] if thinking is Thinking.OFF else [THINK_OPENER, THINK_CLOSER]
    tags += [form.opener, form.closer] if offered and form.closer else []
    return Layout(
        thinking=thinking,
        call_format=form,
        functions={t.name: fitted[t.name].schema if t.name in fitted else None for t in offered},
        unenforced=[
            f"{keyword} of the tool {name[:100]!r}"
            for name, each in fitted.items()
            for keyword in each.unenforced
        ],
        must_call=must_call,
        many_calls=choice.parallel,
        whole_calls=whole_calls,
        tokens=tokenizer.markers,
        needs_special_tokens=any(tokenizer.markers.get(t) in tokenizer.special_ids for t in tags),
    )


def _thinking(prompt: str, continued: str | None) -> Thinking:
    """A template may open the thought itself, or write an empty one to switch thinking off."""
    if continued is not None:
        is_open = continued.rfind(THINK_OPENER) > continued.rfind(THINK_CLOSER)
        return Thinking.HAS_BEGUN if is_open else Thinking.OFF
    if prompt.rstrip().endswith(THINK_OPENER):
        return Thinking.HAS_BEGUN
    return Thinking.OFF if prompt.rstrip().endswith(THINK_CLOSER) else Thinking.MAY_BEGIN
