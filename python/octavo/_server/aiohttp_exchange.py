"""An exchange on a connection of the server's own."""

import asyncio
import fcntl
import sys
import termios
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError
from octavo._stall import LOOK_SECONDS, StallClock

_WRITE_BYTES = 2**16


def bytes_in_kernel(transport: asyncio.Transport) -> int:
    """Those that were written to the socket and have not reached the client."""
    socket = transport.get_extra_info("socket")
    if socket is None or transport.is_closing() or socket.fileno() < 0:
        return 0
    return int.from_bytes(fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)


class AiohttpExchange(Exchange):
    def __init__(self, request: web.BaseRequest, options: ServerOptions) -> None:
        super().__init__(request.method, request.path, request.headers, options)
        self.response = web.StreamResponse()
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._watch: asyncio.TimerHandle

    async def write(self, data: bytes) -> None:
        """Waits while the client's buffers are full, and hangs up on one that has stopped."""
        for start in range(0, len(data), _WRITE_BYTES):
            self._watch = self._loop.call_later(LOOK_SECONDS, self._look)
            try:
                await self.response.write(data[start : start + _WRITE_BYTES])
            finally:
                self._watch.cancel()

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
            message = "the body's framing is not valid HTTP"
            raise ApiError(400, message, reason="invalid_http") from None

    def _look(self, clock: StallClock | None = None, were_unread: int = 0) -> None:
        """The kernel buffers megabytes, so a write can wait long on a client that reads on."""
        transport = self._request.transport
        if transport is None or transport.is_closing():
            return
        clock = clock or StallClock(self._options.client_timeout)
        unread = transport.get_write_buffer_size() + bytes_in_kernel(transport)
        if clock.has_run_out(progressed=unread != were_unread):
            transport.abort()
        else:
            self._watch = self._loop.call_later(LOOK_SECONDS, self._look, clock, unread)
