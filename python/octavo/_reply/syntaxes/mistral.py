"""`[TOOL_CALLS]f[ARGS]{"a": 1}`. Older tokenizers lack `[ARGS]`, and have a JSON list of calls."""

from collections.abc import Mapping

from octavo._reply.arguments import json_calls
from octavo._reply.markers import Marker, required
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.syntaxes.bases import CallSyntax, list_rule, read_list, skip_name
from octavo._reply.tape import SPACE, Reading, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import FLAG


class Mistral(CallSyntax):
    SAMPLE = r"\[TOOL_CALLS]"

    def __init__(self, tokens: Mapping[str, int]) -> None:
        (self.opener,) = required(tokens, "[TOOL_CALLS]")
        self._id, self._arguments = Marker("[CALL_ID]", tokens), Marker("[ARGS]", tokens)
        self.markers = [self.opener, self._id, self._arguments]

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        if (yield from tape.skip_spaced("[")):
            yield from read_list(tape, out, lambda: json_calls.read_call(tape, out, parts))
            return
        yield from tape.skip_any(SPACE)
        if name := (yield from skip_name(tape, parts)):
            if (yield from tape.skip_word(self._id.word)):  # The server gives ids of its own.
                yield from tape.text_to(FLAG, "{")
            yield from tape.skip_word(self._arguments.word)
            yield from json_calls.read_arguments(tape, out, name)

    def rule(self, rules: Rules, parts: Parts) -> str:
        if self._arguments.token is None:
            call = rules.rule(json_calls.call_rule(parts.functions, "arguments"))
            return f'" "? {list_rule(call, parts)}'
        id_ = "" if self._id.token is None else f"({self._id.rule} /[A-Za-z0-9]{{9}}/)?"
        calls = either(
            f"{lark.literal(name)} {id_} {self._arguments.rule} "
            + rules.rule(lark.json_value(schema or json_calls.ANY_ARGUMENTS))
            for name, schema in parts.functions.items()
        )
        return self._repeated(rules, parts, f"{calls}")
