"""`[f(a="text", b=1), g()]`, at the start of the answer."""

from collections.abc import Mapping

from octavo._reply.arguments.literals import LiteralReader
from octavo._reply.arguments.tool_grammar import MemberForm, ToolGrammar
from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import CallSyntax, list_rule, read_list, skip_name
from octavo._reply.tape import SPACE, Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.schema_branches import Schemas

_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[\\'"nrt])*'/"""


class Pythonic(CallSyntax):
    SAMPLE = r"\[f\(a="
    FIRST = "["
    FOLLOWS_TEXT = False

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.opener = Marker("<|python_tag|>", tokens)
        self.markers = [self.opener]

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        if (yield from tape.skip_spaced(self.FIRST)):
            yield from read_list(tape, out, lambda: _read_call(tape, out, parts))

    def rule(self, rules: Rules, parts: Parts) -> str:
        form = MemberForm(r"""[^\s=,)"']+""", _member, separator=", ")
        calls = either(
            f'{lark.literal(name)} "(" {ToolGrammar(rules, parts, name).arguments(form)} ")"'
            for name in parts.functions
        )
        return list_rule(rules.rule(f"{calls}"), parts)


def _read_call(tape: Tape, out: EventWriter, parts: Parts) -> Reading[bool]:
    yield from tape.skip_any(SPACE)
    name = yield from skip_name(tape, parts)
    if not name or not (yield from tape.skip_word("(")):
        return False
    out.begin_call(name)
    if is_whole := (yield from LiteralReader(tape, out.arguments).read_members("=", ")")):
        out.end_call()
    return is_whole


def _member(tool: ToolGrammar, key: str, _: str | None, schemas: Schemas) -> str | None:
    """JSON is Python but for its constants, and the reader takes both."""
    single = _SINGLE_QUOTED if tool.allows_any_string(schemas) else None
    value = either([tool.json(schemas), single, *tool.python_constants(schemas)])
    return value and tool.rules.rule(f'{key} "=" {value}')
