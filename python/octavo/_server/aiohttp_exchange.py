"""An exchange on a connection of the server's own."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError

_WRITE_BYTES = 2**16


class AiohttpExchange(Exchange):
    def __init__(self, request: web.BaseRequest, options: ServerOptions) -> None:
        super().__init__(request.method, request.path, request.headers, options)
        self.response = web.StreamResponse()
        self._request = request
        self._loop = asyncio.get_running_loop()

    async def write(self, data: bytes) -> None:
        """Waits while the client's buffers are full, and hangs up on one that has stopped."""
        for start in range(0, len(data), _WRITE_BYTES):
            patience = self._loop.call_later(self._options.client_timeout, self._hang_up)
            try:
                await self.response.write(data[start : start + _WRITE_BYTES])
            finally:
                patience.cancel()

    async def _write_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.response.set_status(status)
        self.response.headers.update(headers)
        await self.response.prepare(self._request)

    async def _body_pieces(self) -> AsyncIterator[bytes]:
        if self.headers.get("Expect", "").lower() == "100-continue":
            await self._request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async for piece in self._request.content.iter_any():
                yield piece
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "the body's framing is not valid HTTP") from None

    def _hang_up(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()
