"""An exchange that another server carries, and hands over by ASGI."""

from collections.abc import AsyncIterator, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions


class AsgiExchange(Exchange):
    stream_interval = 0.02  # Each write crosses to another process, and never has to wait.

    def __init__(self, scope: Scope, receive: Receive, send: Send, options: ServerOptions) -> None:
        self._request = request = Request(scope, receive)
        self._send = send
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        super().__init__(request.method, path, request.headers, options)

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self) -> None:
        if self.has_begun:
            await self._send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _write_head(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _body_pieces(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._request.stream():
                yield piece
        except ClientDisconnect:
            raise ConnectionResetError from None
