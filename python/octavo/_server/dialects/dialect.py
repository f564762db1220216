"""What every dialect does."""

import abc
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

from msgspec.json import encode

from octavo._model import Model
from octavo._reply.syntaxes import Syntaxes
from octavo._server.options import ServerOptions
from octavo._server.protocol.answer import Answer
from octavo._server.protocol.bodies import GeneratingBody
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Generation, Json
from octavo._server.protocol.order import Order

_B = TypeVar("_B", bound=GeneratingBody)
_KINDS = {401: "authentication_error", 404: "not_found_error", 503: "service_unavailable_error"}

Render = Callable[[Order, str], Answer]
"""Takes the request's id too. It must not keep the body, which may be huge."""


class Parsed(NamedTuple):
    generation: Generation
    render: Render


class Dialect(abc.ABC, Generic[_B]):
    PATH: ClassVar[str]
    BODY: type[_B]

    def __init__(self, model: Model, options: ServerOptions, syntaxes: Syntaxes) -> None:
        self._model = model
        self._options = options
        self._syntaxes = syntaxes

    async def recall(self, data: bytes) -> bytes:
        """What the server has stored of the conversation that a body goes on from."""
        return b""

    @abc.abstractmethod
    def parse(self, body: _B, recalled: bytes) -> Parsed:
        """Any thread may call it. For a bad request, it raises `ApiError` or `BadInput`."""

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return encode({"error": openai_error(error)})


def openai_error(error: ApiError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "message": str(error),
        "type": _KINDS.get(error.status, usual),
        "param": error.param,
        "code": error.code or error.status,
    }
