"""One HTTP request and its response: an id, bounded reads and writes, and a log line."""

import asyncio
import logging
import re
import secrets
import time
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import REQUEST_ID_PATTERN
from octavo._server.protocol.errors import ApiError

_log = logging.getLogger("octavo")

_WRITE_BYTES = 2**16
_EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Exchange:
    def __init__(self, request: web.BaseRequest, options: ServerOptions) -> None:
        given = request.headers.get("X-Request-Id", "")
        self.id = given if re.match(REQUEST_ID_PATTERN, given) else secrets.token_hex(12)
        self.arrival = time.monotonic()
        self.request = request
        self.response = web.StreamResponse()
        self.usage: dict[str, Any] | None = None
        """For the log."""
        self._options = options
        self._loop = asyncio.get_running_loop()

    async def read(self) -> bytes:
        seconds = self._options.client_timeout
        self._check_size(self.request.content_length or 0)
        if self.request.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding is not supported; send the body as it is")
        if self.request.headers.get("Expect", "").lower() == "100-continue":
            await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            return await asyncio.wait_for(self._read_all(), seconds)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body took over {seconds:g} s (--client-timeout)") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "the body's framing is not valid HTTP") from None

    async def send(self, body: bytes, content_type: str = "application/json") -> None:
        self.response.content_length = len(body)
        await self.begin(content_type)
        if self.request.method != "HEAD":
            await self.write(body)

    async def refuse(self, error: ApiError) -> None:
        self.response.set_status(error.status)
        self.response.headers.update(_EXTRA_HEADERS.get(error.status, {}))
        await self.send(error.body())

    async def begin(self, content_type: str) -> None:
        self.response.headers.update(
            {"Content-Type": content_type, "X-Request-Id": self.id, "Cache-Control": "no-cache"}
        )
        await self.response.prepare(self.request)

    async def write(self, data: bytes) -> None:
        """Waits while the client's buffers are full, and hangs up on one that has stopped."""
        for start in range(0, len(data), _WRITE_BYTES):
            patience = self._loop.call_later(self._options.client_timeout, self._hang_up)
            try:
                await self.response.write(data[start : start + _WRITE_BYTES])
            finally:
                patience.cancel()

    def log(self, outcome: object) -> None:
        """An error's message may quote the request, so only its status is logged."""
        tokens = ""
        if self.usage is not None:
            tokens = ", {prompt_tokens} tokens in, {completion_tokens} out".format(**self.usage)
        route = f"{self.request.method} {self.request.rel_url.raw_path[:100]}"
        seconds = time.monotonic() - self.arrival
        _log.info("request %s: %s %s in %.3f s%s", self.id, route, outcome, seconds, tokens)

    async def _read_all(self) -> bytes:
        data = bytearray()
        async for piece in self.request.content.iter_any():
            data += piece
            self._check_size(len(data))
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            raise ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")

    def _hang_up(self) -> None:
        if self.request.transport is not None:
            self.request.transport.abort()
