"""`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, a line each."""

from collections.abc import Mapping

from octavo._reply.arguments.bare_values import BareValue, bare_value_options
from octavo._reply.arguments.literals import escaped
from octavo._reply.arguments.tool_grammar import MemberForm, ToolGrammar
from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import CallSyntax, skip_name
from octavo._reply.tape import SPACE, Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.prefixes import Prefixes
from octavo._text.schema_branches import Schemas

_KEY, _VALUE_END, _END = "<parameter=", "</parameter>", "</function>"
_LAST_LINE = f"\n{_VALUE_END}"
_AFTER_A_VALUE = Prefixes([_KEY, _END])


class Qwen3Coder(CallSyntax):
    SAMPLE = r"<tool_call>\s*<function=f>"
    BREAKS = 2
    SEPARATOR = "\n"
    FIRST = "<function="

    closer: Marker

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.markers = [Marker(tag, tokens) for tag in ("<tool_call>", "</tool_call>")]
        self.opener, self.closer = self.markers

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        name = (yield from tape.skip_spaced(self.FIRST)) and (yield from skip_name(tape, parts))
        if not name or not (yield from tape.skip_word(">")):
            return
        out.begin_call(name)
        out.arguments("{")
        comma = ""
        # A grammar puts the tag on a line of its own, so any other is part of the value.
        ends = [_LAST_LINE] if parts.restricts_calls() else [_LAST_LINE, _VALUE_END]
        while (yield from tape.skip_spaced(_KEY)):
            key, end = yield from tape.text_to(">", "\n")
            if end != ">":
                return
            out.arguments(f'{comma}"{escaped(key)}": ')
            comma = ", "
            value = BareValue(parts.kinds[name].of(key), out.arguments)
            if not (yield from _read_value(tape, value, ends)):
                return
        if (yield from tape.skip_spaced(_END)):
            out.arguments("}")
            out.end_call()
            yield from tape.skip_spaced(self.closer.word)

    def rule(self, rules: Rules, parts: Parts) -> str:
        form = MemberForm(r"[^>\n]+", _member)
        calls = either(
            f'{lark.literal(name)} ">\\n" {ToolGrammar(rules, parts, name).arguments(form)}'
            for name in parts.functions
        )
        call = f'"\\n{self.FIRST}" {calls} "{_END}\\n" {self.closer.rule}'
        return self._repeated(rules, parts, call)


def _read_value(tape: Tape, value: BareValue, ends: list[str]) -> Reading[bool]:
    """A file may hold the closing tag, so that counts only before a key or the call's end."""
    yield from tape.skip_word(">")
    yield from tape.skip_word("\n")
    while end := (yield from tape.skip_to(value.add, *ends, to_end=False)):
        yield from tape.skip_word(end)
        after = tape.tell()
        yield from tape.skip_any(SPACE)
        tag = yield from tape.skip_longest(_AFTER_A_VALUE)
        is_over = tag in (_KEY, _END) or not (yield from tape.peek())
        tape.seek(after)
        if is_over:
            return value.close()
        value.add(end)
    return False


def _member(tool: ToolGrammar, key: str, name: str | None, schemas: Schemas) -> str | None:
    strings, others = bare_value_options(tool, name, schemas)
    end = lark.literal(_LAST_LINE)
    if strings:  # One terminal, since only its last line tells where the string ends.
        unended = tool.rules.terminal(lark.text_without(_LAST_LINE))
        strings = tool.rules.terminal(f"({strings} & {unended}) {end}")
    value = either([strings, others and f"{others} {end}"])
    return value and tool.rules.rule(f'"{_KEY}" {key} ">\\n" {value} "\\n"')
