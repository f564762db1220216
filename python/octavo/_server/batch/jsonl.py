"""The lines of a JSON Lines file. They are bytes, so that bad UTF-8 spoils only its own line."""

import codecs
import itertools
from collections.abc import Iterator
from typing import IO, NamedTuple


class RawLine(NamedTuple):
    number: int
    """From 1, as an editor counts."""
    offset: int
    data: bytes
    is_too_long: bool
    """Then `data` is only its start."""


def raw_lines(file: IO[bytes], limit: int = -1) -> Iterator[RawLine]:
    """Those that are not blank, from the file's start. No more than `limit` bytes are held."""
    file.seek(0)
    for number in itertools.count(1):
        offset = file.tell()
        if not (data := file.readline(limit)):
            return
        rest, is_too_long = data, False
        while len(rest) == limit and not rest.endswith(b"\n"):
            rest, is_too_long = file.readline(limit), True
        if (data := trimmed(data)) or is_too_long:
            yield RawLine(number, offset, data, is_too_long)


def trimmed(line: bytes) -> bytes:
    """Files that were joined may have a byte order mark on any line."""
    return line.removeprefix(codecs.BOM_UTF8).strip()
