"""A batch's input file. It is read a line at a time, and more than once."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TypeVar

import msgspec

from octavo._server.batch.jsonl import RawLine, raw_lines
from octavo._server.dialects.chat import Chat
from octavo._server.dialects.completions import Completions
from octavo._server.dialects.messages import Messages
from octavo._server.dialects.responses import Responses
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError

_N = TypeVar("_N", bound="_Name")

_URLS = (Chat.PATH, Completions.PATH, Responses.PATH, Messages.PATH)
_ENVELOPE_BYTES = 2**16
"""How much longer than the largest body a line may be."""


class _Name(msgspec.Struct):
    custom_id: str


class _Envelope(_Name):
    method: str
    url: str
    body: msgspec.Raw


@dataclass(slots=True)
class Line:
    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    error: ApiError | None = None
    """Why it cannot be sent."""

    def fingerprint(self, model_name: str) -> str:
        """Equal for the same request to the same model, however its JSON is spaced.

        Saved results hold it, so a change here needs a new version of their ids.
        """
        digest = hashlib.sha256(msgspec.json.encode([model_name, self.custom_id, self.url]))
        digest.update(msgspec.json.format(self.body, indent=-1))
        return digest.hexdigest()[:32]

    def seed(self, engine_seed: int) -> int:
        """Its own, so that its answer depends on no other line and on no interruption."""
        digest = hashlib.sha256(f"{engine_seed} {self.custom_id}".encode()).digest()
        return int.from_bytes(digest[:7], "big")


class Requests:
    def __init__(self, file: IO[bytes], name: str, options: ServerOptions) -> None:
        self.name = name
        self._file = file
        self._max_body_bytes = options.max_body_bytes
        self._version = self._stat()

    def __iter__(self) -> Iterator[Line]:
        first_uses: dict[bytes, int] = {}  # By digest, since an id may be long.
        for raw in raw_lines(self._file, self._max_body_bytes + _ENVELOPE_BYTES):
            self._check_unchanged()
            line = Line(raw.number)
            try:
                self._fill(line, raw, first_uses)
            except ApiError as error:
                line.error = error
            yield line
        self._check_unchanged()

    def _fill(self, line: Line, raw: RawLine, first_uses: dict[bytes, int]) -> None:
        if raw.is_too_long:
            limit = self._max_body_bytes
            raise ApiError(413, f"the line is larger than {limit} bytes (--max-body-bytes)")
        line.custom_id = custom_id = _decode(raw.data, _Name).custom_id
        first = first_uses.setdefault(hashlib.sha256(custom_id.encode()).digest(), raw.number)
        envelope = _decode(raw.data, _Envelope)
        line.url, line.body = envelope.url, bytes(envelope.body)
        if first != raw.number:
            message = f"the custom_id is already that of line {first}"
            raise ApiError(400, message, "custom_id", "duplicate_custom_id")
        if envelope.method.upper() != "POST":
            raise ApiError(405, f"the method must be POST, not {envelope.method[:100]!r}", "method")
        if envelope.url not in _URLS:
            message = f"the url {envelope.url[:100]!r} is not one of {', '.join(_URLS)}"
            raise ApiError(404, message, "url")

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._stat() != self._version:
            raise OSError(f"{self.name} changed while it was being read")


def _decode(data: bytes, kind: type[_N]) -> _N:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        reason = "missing_field" if str(error).startswith("Object missing") else None
        raise ApiError(400, str(error), reason=reason) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"not valid JSON in UTF-8: {error}", reason="invalid_json") from None
