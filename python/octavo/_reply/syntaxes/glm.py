"""`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`"""

from collections.abc import Mapping

from octavo._reply.arguments.bare_values import BareValue, bare_value_options
from octavo._reply.arguments.literals import escaped
from octavo._reply.arguments.tool_grammar import MemberForm, ToolGrammar
from octavo._reply.markers import Marker, required
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import CallSyntax, skip_name
from octavo._reply.tape import SPACE, Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import FLAG
from octavo._text.schema_branches import Schemas

_TAGS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


class Glm47(CallSyntax):
    SAMPLE = "<tool_call>f<arg_key>"

    closer: Marker

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.markers = required(tokens, *_TAGS)
        self.opener, self.closer, self._key, self._key_end, self._value, self._end = self.markers
        self._gap = lark.literal(self.SEPARATOR) if self.SEPARATOR else ""

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        yield from tape.skip_any(SPACE)
        name = yield from skip_name(tape, parts)
        yield from tape.skip_any(SPACE)
        if not name or (yield from tape.peek()) != FLAG:
            return
        out.begin_call(name)
        out.arguments("{")
        comma = ""
        while (yield from tape.skip_spaced(self._key.word)):
            key, _ = yield from tape.text_to(FLAG)
            if not (yield from tape.skip_spaced(self._key_end.word, self._value.word)):
                return
            out.arguments(f'{comma}"{escaped(key)}": ')
            comma = ", "
            value = BareValue(parts.kinds[name].of(key), out.arguments)
            yield from tape.skip_to(value.add, self._end.word)
            if not (yield from tape.skip_word(self._end.word)) or not value.close():
                return
        if (yield from tape.skip_spaced(self.closer.word)):
            out.arguments("}")
            out.end_call()

    def rule(self, rules: Rules, parts: Parts) -> str:
        form = MemberForm(r"[^\n]+", self._member)
        calls = either(
            f"{lark.literal(name)} {self._gap} {ToolGrammar(rules, parts, name).arguments(form)}"
            for name in parts.functions
        )
        return self._repeated(rules, parts, f"{calls} {self.closer.rule}")

    def _member(
        self, tool: ToolGrammar, key: str, name: str | None, schemas: Schemas
    ) -> str | None:
        strings, others = bare_value_options(tool, name, schemas)
        value = either([strings and tool.rules.terminal(strings), others])
        return value and tool.rules.rule(
            f"{self._key.rule} {key} {self._key_end.rule} {self._gap} "
            f"{self._value.rule} {value} {self._end.rule} {self._gap}"
        )


class Glm45(Glm47):
    """The same, with each key and each value on a line of its own."""

    SAMPLE = "<tool_call>f\n<arg_key>"
    BREAKS = 1
    SEPARATOR = "\n"
