"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`"""

from collections.abc import Mapping

from octavo._reply.arguments import json_calls
from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules
from octavo._reply.syntaxes.bases import CallSyntax
from octavo._reply.tape import Reading, Tape
from octavo._reply.writer import EventWriter


class Hermes(CallSyntax):
    SAMPLE = r'<tool_call>\s*\{\s*"name": ?"f"'
    BREAKS = 1
    SEPARATOR = "\n"
    FIRST = "{"

    closer: Marker

    def __init__(self, tokens: Mapping[str, int]) -> None:
        tags = ("<tool_call>", "</tool_call>")
        self.markers = [Marker(tag, tokens, may_be_spelt=True) for tag in tags]
        self.opener, self.closer = self.markers

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[object]:
        return json_calls.read_call(tape, out, parts, self.closer.word)

    def rule(self, rules: Rules, parts: Parts) -> str:
        call = json_calls.call_rule(parts.functions, "arguments")
        return self._repeated(rules, parts, f'"\\n" {call} "\\n" {self.closer.rule}')
