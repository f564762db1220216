"""`{"name": "f", "parameters": {"a": 1}}`, at the start of the answer."""

from collections.abc import Mapping

from octavo._reply.arguments import json_calls
from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules
from octavo._reply.syntaxes.bases import CallSyntax
from octavo._reply.tape import Reading, Tape
from octavo._reply.writer import EventWriter


class Llama3Json(CallSyntax):
    SAMPLE = r'"name": ?"f", ?"parameters": ?\{"a"'
    SEPARATOR = "; "
    FIRST = "{"
    FOLLOWS_TEXT = False

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.opener = Marker("<|python_tag|>", tokens, may_be_spelt=True)
        self.markers = ()

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[object]:
        return json_calls.read_call(tape, out, parts)

    def rule(self, rules: Rules, parts: Parts) -> str:
        return self._repeated(rules, parts, json_calls.call_rule(parts.functions, "parameters"))
