"""One line of a batch's output, in OpenAI's form."""

import secrets

import msgspec
from msgspec.json import decode, encode

from octavo._server.batch.requests import Line
from octavo._server.protocol.errors import ApiError

_ID_PREFIX = "batch_req_v1_"
_START = b'{"id":"%b' % _ID_PREFIX.encode()


class Saved(msgspec.Struct):
    """What resuming reads of a result."""

    id: str
    custom_id: str | None
    error: object


def result_id(line: Line, model_name: str) -> str:
    """A success has this id, by which a resumed run knows its request."""
    return _ID_PREFIX + line.fingerprint(model_name)


def success(line: Line, model_name: str, request_id: str, body: bytes) -> bytes:
    return _result(result_id(line, model_name), line, 200, request_id, body, None)


def failure(line: Line, error: ApiError, request_id: str, body: bytes) -> bytes:
    """OpenAI's clients look for an error in `response`, and vLLM's in `error`. It is in both."""
    cause = {"code": error.reason, "message": f"line {line.number}: {error}", "line": line.number}
    return _result(_ID_PREFIX + secrets.token_hex(16), line, error.status, request_id, body, cause)


def read_result(data: bytes) -> Saved | None:
    try:
        return decode(data, type=Saved)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def could_begin_a_result(data: bytes) -> bool:
    return _START.startswith(data[: len(_START)])


def _result(
    id_: str, line: Line, status: int, request_id: str, body: bytes, error: object
) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    data = encode({"id": id_, "custom_id": line.custom_id, "response": response, "error": error})
    # JSON allows these in strings, but readers such as `str.splitlines` end a line at them.
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"
