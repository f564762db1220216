"""Values between tags, where strings have no quotes, so that the schema must tell their types."""

from octavo._reply.arguments.literals import CONSTANTS, NUMBER, LiteralReader, escaped
from octavo._reply.arguments.tool_grammar import ToolGrammar
from octavo._reply.rules import either
from octavo._reply.tape import SPACE, Reading, Sink, Tape
from octavo._text import lark
from octavo._text.schema_branches import Schemas
from octavo._text.schema_facts import ALL_KINDS
from octavo._text.schema_kinds import Kinds

_KIND_BY_FIRST_LETTER = {
    **{"{": "object", "[": "array"},
    **dict.fromkeys("-0123456789", "number"),
    **{word[0]: "null" if value == "null" else "boolean" for word, value in CONSTANTS.items()},
}
# The texts that may be read as each kind, and those whose first line may.
_LINE_END = rf'/[ \t\r]*/ ("\n" {lark.ANY_BYTES})?'
_LOOKALIKES = {
    "object": f'"{{" {lark.ANY_BYTES}',
    "array": f'"[" {lark.ANY_BYTES}',
    "number": f"/{NUMBER}/ {_LINE_END}",
    "null": f"/null|None/ {_LINE_END}",
    "boolean": f"/true|false|True|False/ {_LINE_END}",
}


class BareValue:
    """Turns one value's text into JSON: a string, unless it can be of another of its kinds."""

    def __init__(self, kinds: Kinds, write: Sink) -> None:
        self._kinds, self._write = kinds, write
        self._tape = Tape()
        self._is_well_formed = False
        self._reading = self._read()

    def add(self, text: str) -> None:
        self._tape.extend(text, is_last=False)
        next(self._reading, None)

    def close(self) -> bool:
        """Returns whether it was well formed."""
        self._tape.extend("", is_last=True)
        next(self._reading, None)
        return self._is_well_formed

    def _read(self) -> Reading[None]:
        tape, kinds = self._tape, self._kinds
        if kinds != {"string"}:
            yield from tape.skip_any(SPACE)
            kind = _KIND_BY_FIRST_LETTER.get((yield from tape.peek()))
            if kind in kinds & {"object", "array"} and "string" not in kinds:
                self._is_well_formed = yield from self._read_literal(self._write)
                return
            pieces: list[str] = []
            if kind in kinds and (yield from self._read_literal(pieces.append)):
                self._write("".join(pieces))
                self._is_well_formed = True
                return
            tape.rewind()
        self._write('"')
        yield from tape.pour(lambda text: self._write(escaped(text)))
        self._write('"')
        self._is_well_formed = True

    def _read_literal(self, write: Sink) -> Reading[bool]:
        if not (yield from LiteralReader(self._tape, write).read_value()):
            return False
        yield from self._tape.skip_any(SPACE)
        return not (yield from self._tape.peek())


def bare_value_options(
    tool: ToolGrammar, key: str | None, schemas: Schemas
) -> tuple[str | None, str | None]:
    """A terminal's expression for the value's strings, and a rule's for its other kinds."""
    if all(schema is True for schema in schemas):
        return lark.ANY_TEXT, None
    strings = tool.strings(schemas)
    # A string must not be read back as a value of another kind, which the schema might not allow.
    if strings and (rivals := sorted(tool.kinds.of(key) - {"string"})):
        lookalike = rf"/[ \t\r\n]*/ {either(_LOOKALIKES[kind] for kind in rivals)}"
        strings = f"{strings} & ~{tool.rules.terminal(lookalike)}"
    others = [tool.json(schemas, ALL_KINDS - {"string"}), *tool.python_constants(schemas)]
    return strings, either(others)
