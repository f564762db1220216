"""What one request's reply may hold, joined to how its model marks each part."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from octavo._reply.markers import by_id
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules
from octavo._reply.syntaxes import Syntaxes
from octavo._reply.syntaxes.bases import ReplySyntax
from octavo._reply.tools import BadTools, Tool, ToolChoice
from octavo._text import grammar_limits
from octavo._text.first_bytes import check_first_bytes
from octavo._text.markup import PLAIN, Markup
from octavo._text.schema_kinds import argument_kinds
from octavo._text.thoughts import Thinking
from octavo._text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Layout(Parts):
    syntax: ReplySyntax = Syntaxes().reply
    markup: Markup = PLAIN
    needs_special_tokens: bool = False
    """Whether `skip_special_tokens` must be off, for markers that `markup` does not flag."""
    call_rules: Rules | None = None
    """The rule `calls` and those that it uses, if a grammar must hold the calls."""
    unenforced: Sequence[str] = ()
    """What had to be left out of the functions' schemas."""

    @property
    def thought_marks(self) -> tuple[str, str] | None:
        """The texts that open and close a thought, if the reply can hold one."""
        return None if self.thinking is Thinking.OFF else self.syntax.thought_marks()

    @property
    def thought_has_begun(self) -> bool:
        """Whether the reply's first token is in a thought even if it is no opener."""
        return self.thinking in (Thinking.HAS_BEGUN, Thinking.MUST_BEGIN)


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
    offered, syntax = choice.among(tools), syntaxes.reply
    must_call = choice.mode == "required"
    if offered and not must_call and syntaxes.calls is None:
        advice = "start the server with --tool-call-parser, or require a call"
        raise BadTools(f"tool_choice is auto, but no format is known; {advice}")
    fitted = {tool.name: tool.fit() for tool in offered if must_call or tool.strict}
    schemas = {name: each.schema for name, each in fitted.items()}
    layout = Layout(
        syntax=syntax,
        thinking=syntax.thinking(prompt, continued),
        functions={tool.name: schemas.get(tool.name) for tool in offered},
        kinds={t.name: argument_kinds(schemas.get(t.name, t.parameters)) for t in offered},
        must_call=must_call,
        many_calls=choice.parallel,
        whole_calls=whole_calls and syntaxes.calls in (None, "hermes", "llama3_json"),
    )

    grammar_limits.checked_text({"anyOf": [*schemas.values()]})  # The limits are for all together.
    rules = write_call_rules(layout) if layout.restricts_calls() else None
    unenforced = []
    for tool in offered:
        beyond = sorted(rules.unenforced.get(tool.name, ())) if rules else []
        if beyond and tool.strict:
            names = ", ".join(f'"{keyword}"' for keyword in beyond)
            raise BadTools(
                f"the tool {tool.name[:100]!r}: the schema's {names} cannot be enforced in the "
                f"syntax {syntaxes.calls}; leave that out"
            )
        keywords = [*fitted[tool.name].unenforced, *beyond] if tool.name in fitted else []
        unenforced += [f"{keyword} of the tool {tool.name[:100]!r}" for keyword in keywords]

    markers = syntax.markers(layout)
    splitter = functools.partial(syntax.make_splitter, layout.thinking)
    return replace(
        layout,
        markup=Markup(by_id(markers), None if layout.thinking is Thinking.OFF else splitter),
        needs_special_tokens=any(
            marker.token in tokenizer.special_ids for marker in markers if not marker.is_flagged
        ),
        call_rules=rules,
        unenforced=unenforced,
    )


def write_call_rules(layout: Layout) -> Rules:
    rules = Rules()
    if layout.functions:
        rules.define("calls", layout.syntax.calls_rule(rules, layout))
        check_first_bytes(rules.terminals())
    return rules
