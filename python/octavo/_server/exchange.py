"""One HTTP request and its response, whoever carries them: an id, a bounded body, a log line."""

import asyncio
import logging
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import REQUEST_ID_PATTERN
from octavo._server.protocol.errors import ApiError

_log = logging.getLogger("octavo")

_EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Exchange(ABC):
    """Reading and writing raise `ConnectionError` if the client has gone."""

    stream_interval = 0.0
    """The least seconds between a stream's writes. Tokens that come meanwhile are merged."""

    def __init__(
        self, method: str, path: str, headers: Mapping[str, str], options: ServerOptions
    ) -> None:
        """`headers` must ignore the case of names."""
        given = headers.get("X-Request-Id", "")
        self.id = given if re.match(REQUEST_ID_PATTERN, given) else secrets.token_hex(12)
        self.arrival = time.monotonic()
        self.method = method
        self.path = path
        self.headers = headers
        self.has_begun = False
        self.usage: dict[str, Any] | None = None
        """For the log."""
        self._options = options

    async def read(self) -> bytes:
        seconds = self._options.client_timeout
        self._check_size(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding is not supported; send the body as it is")
        try:
            return await asyncio.wait_for(self._read_all(), seconds)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body took over {seconds:g} s (--client-timeout)") from None

    async def send(
        self, body: bytes, content_type: str = "application/json", status: int = 200
    ) -> None:
        await self.begin(content_type, status, len(body))
        if self.method != "HEAD":
            await self.write(body)

    async def refuse(self, error: ApiError) -> None:
        await self.send(error.body(), status=error.status)

    async def begin(self, content_type: str, status: int = 200, length: int | None = None) -> None:
        headers = {
            "Content-Type": content_type,
            "X-Request-Id": self.id,
            "Cache-Control": "no-cache",
            **({} if length is None else {"Content-Length": str(length)}),
            **_EXTRA_HEADERS.get(status, {}),
        }
        self.has_begun = True
        await self._write_head(status, headers)

    def log(self, outcome: object) -> None:
        """An error's message may quote the request, so only its status is logged."""
        tokens = ""
        if self.usage is not None:
            tokens = ", {prompt_tokens} tokens in, {completion_tokens} out".format(**self.usage)
        route = f"{self.method} {quote(self.path[:100], errors='replace')[:100]}"
        seconds = time.monotonic() - self.arrival
        _log.info("request %s: %s %s in %.3f s%s", self.id, route, outcome, seconds, tokens)

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def _write_head(self, status: int, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    def _body_pieces(self) -> AsyncIterator[bytes]: ...

    async def _read_all(self) -> bytes:
        data = bytearray()
        async for piece in self._body_pieces():
            data += piece
            self._check_size(len(data))
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            raise ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
