"""Arguments in JSON, alone or in an object that also holds the function's name."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from octavo._reply.parts import Parts
from octavo._reply.tape import SPACE, Reading, Sink, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import FLAG, unflagged
from octavo._text.schema_facts import Schema

ANY_ARGUMENTS = {"type": "object"}


class _WrittenCall(msgspec.Struct, forbid_unknown_fields=True):
    """With any other field it is no call, for that field would be lost."""

    name: str
    type: Literal["function"] = "function"
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def read_arguments(tape: Tape, out: EventWriter, name: str) -> Reading[bool]:
    """Makes a call of the object that comes next, as it is written. True if it is well formed."""
    yield from tape.skip_any(SPACE)
    if (yield from tape.peek()) != "{":
        return False
    pieces: list[str] = []

    def write(piece: str) -> None:
        pieces.append(piece)
        out.arguments(piece)

    out.begin_call(name)
    yield from _skip_object(tape, write)
    try:
        msgspec.json.decode(unflagged("".join(pieces)), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    out.end_call()
    return True


def read_call(tape: Tape, out: EventWriter, parts: Parts, closer: str = "") -> Reading[bool]:
    """Reads `{"name": ..., "arguments": ...}`, and any `closer`. True if it is a whole call.

    A call whose name comes last cannot begin before its end.
    """
    start = tape.tell()
    key = yield from _skip_key(tape, "{")
    if key == "type" and (yield from tape.skip_spaced('"function"')):
        key = yield from _skip_key(tape, ",")
    if key == "name":
        name = yield from _skip_text(tape)
        if name not in parts.functions:
            return False
        key = yield from _skip_key(tape, ",")
        if key in ("arguments", "parameters") and not parts.whole_calls:
            is_whole = yield from read_arguments(tape, out, name)
            if is_whole:
                yield from _skip_end(tape, closer)
            return is_whole
    elif key not in ("arguments", "parameters"):
        return False
    tape.seek(start)
    return (yield from _read_whole_call(tape, out, parts, closer))


def call_rule(functions: Mapping[str, Schema | None], key: str) -> str:
    """The expression of an object with a `name`, and the arguments under `key`."""

    def call_of(index: int, name: str) -> Schema:
        # With an id of its own, a schema's references still start from its own root. Older
        # drafts would overlook that id.
        arguments = {**(functions[name] or ANY_ARGUMENTS), "$id": f"/tools/{index}"}
        arguments.pop("$schema", None)
        return {
            "type": "object",
            "properties": {"name": {"const": name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": False,
        }

    return lark.json_value({"anyOf": [call_of(*each) for each in enumerate(functions)]})


def _read_whole_call(tape: Tape, out: EventWriter, parts: Parts, closer: str) -> Reading[bool]:
    pieces: list[str] = []
    yield from tape.skip_any(SPACE)
    yield from _skip_object(tape, pieces.append)
    try:
        written = msgspec.json.decode(unflagged("".join(pieces)), type=_WrittenCall)
    except (msgspec.DecodeError, RecursionError):
        return False
    arguments = bytes(written.arguments or written.parameters).decode() or "{}"
    is_ambiguous = written.arguments and written.parameters
    if is_ambiguous or written.name not in parts.functions or not arguments.startswith("{"):
        return False
    if closer:
        yield from tape.skip_any(SPACE)
        if not (yield from tape.skip_word(closer)) and (yield from tape.peek()):
            return False
    out.begin_call(written.name)
    out.arguments(arguments)
    out.end_call()
    return True


def _skip_end(tape: Tape, closer: str) -> Reading[None]:
    """What follows a call's arguments. The server gives each call an id of its own."""
    if (yield from tape.skip_spaced(",", '"id"', ":")):
        yield from _skip_text(tape)
    yield from tape.skip_spaced(",", '"type"', ":", '"function"')
    yield from tape.skip_spaced("}")
    if closer:
        yield from tape.skip_spaced(closer)


def _skip_key(tape: Tape, after: str) -> Reading[str | None]:
    """One of a call's own keys, and its colon."""
    for key in _WrittenCall.__struct_fields__:
        if (yield from tape.skip_spaced(after, f'"{key}"', ":")):
            return key
    return None


def _skip_text(tape: Tape) -> Reading[str]:
    """The value of the string that comes next. Nothing, if there is none."""
    if not (yield from tape.skip_spaced('"')):
        return ""
    pieces = ['"']
    yield from _skip_rest_of_string(tape, pieces.append)
    try:
        return msgspec.json.decode(unflagged("".join(pieces)), type=str)
    except msgspec.DecodeError:
        return ""


def _skip_object(tape: Tape, sink: Sink) -> Reading[None]:
    """From a brace to the one that balances it. It gives up at a marker outside any string."""
    depth = 0
    while (letter := (yield from tape.skip_to(sink, '"', "{", "}", "<", FLAG))) in ('"', "{", "}"):
        sink((yield from tape.skip_letter()))
        depth += (letter == "{") - (letter == "}")
        if letter == '"':
            yield from _skip_rest_of_string(tape, sink)
        elif depth == 0:
            return


def _skip_rest_of_string(tape: Tape, sink: Sink) -> Reading[None]:
    while (yield from tape.skip_to(sink, '"', "\\")) == "\\":
        sink((yield from tape.skip_letter()))
        sink((yield from tape.skip_letter()))
    sink((yield from tape.skip_letter()))
