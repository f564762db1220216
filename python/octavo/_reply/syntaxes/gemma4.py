"""`<|tool_call>call:f{a:<|"|>text<|"|>,b:1}<tool_call|>`"""

from collections.abc import Mapping

from octavo._reply.arguments.literals import LiteralReader
from octavo._reply.arguments.quoted_values import QuotedValues
from octavo._reply.arguments.tool_grammar import ToolGrammar
from octavo._reply.markers import Marker, required
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import CallSyntax, skip_name
from octavo._reply.tape import Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark


class Gemma4(CallSyntax):
    SAMPLE = r"<\|tool_call>call:f\{"
    FIRST = "call:"

    closer: Marker

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.markers = required(tokens, "<|tool_call>", "<tool_call|>", '<|"|>')
        self.opener, self.closer, self._quote = self.markers

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        name = (yield from tape.skip_spaced(self.FIRST)) and (yield from skip_name(tape, parts))
        if not name or not (yield from tape.skip_spaced("{")):
            return
        out.begin_call(name)
        if (yield from LiteralReader(tape, out.arguments, self._quote.word).read_members(":", "}")):
            out.end_call()
            yield from tape.skip_spaced(self.closer.word)

    def rule(self, rules: Rules, parts: Parts) -> str:
        def call_of(name: str) -> str:
            tool = ToolGrammar(rules, parts, name)
            members = tool.arguments(QuotedValues(tool, self._quote.rule).form)
            return f'{lark.literal(name)} "{{" {members}'

        calls = either(map(call_of, parts.functions))
        return self._repeated(rules, parts, f'"{self.FIRST}" {calls} "}}" {self.closer.rule}')
