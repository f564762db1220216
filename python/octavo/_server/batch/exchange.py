"""An exchange in memory, for one line of a batch."""

from collections.abc import AsyncIterator, Callable, Mapping

from octavo._server.batch.requests import Line
from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions


class LineExchange(Exchange):
    can_stream = False

    def __init__(self, line: Line, options: ServerOptions, on_queued: Callable[[], None]) -> None:
        super().__init__("POST", line.url, {}, options)
        self.default_seed = line.seed(options.seed)
        self.written: list[bytes] = []
        self._body = line.body
        self._on_queued = on_queued

    def note_queued(self) -> None:
        self._on_queued()

    async def write(self, data: bytes) -> None:
        self.written.append(data)

    async def _write_head(self, status: int, headers: Mapping[str, str]) -> None:
        """A result has no headers, and `error` tells its status."""

    async def _body_pieces(self) -> AsyncIterator[bytes]:
        yield self._body
