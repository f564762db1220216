"""One HTTP request and its response, whoever carries them: an id and a bounded body."""

import asyncio
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import REQUEST_ID_PATTERN
from octavo._server.protocol.choices import Usage
from octavo._server.protocol.errors import ApiError
from octavo._stall import LOOK_SECONDS, StallClock

_JOINED_BYTES = 2**20
_EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Exchange(ABC):
    """Reading and writing raise `ConnectionError` if the client has gone."""

    stream_interval = 0.0
    """The least seconds between a stream's writes. Tokens that come meanwhile are merged."""
    can_stream = True
    default_seed: int | None = None
    """For a request with no seed. Without it, the seed depends on the order of arrival."""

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
        self.response_headers: dict[str, str] = {}
        """Sent with any response, an error too."""
        self._options = options

        # For the log.
        self.usage: Usage | None = None
        self.error: ApiError | None = None
        self.unknown_fields: Sequence[str] = ()
        self.unenforced: Sequence[str] = ()

    async def read(self, reserve: Callable[[int], None]) -> bytes:
        """`reserve` is told the body's size so far, and may refuse it."""
        self._check_size(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding", "identity") != "identity":
            raise ApiError(415, "Content-Encoding is not supported; send the body as it is")
        data, seconds = bytearray(), self._options.client_timeout
        clock, size = StallClock(seconds), 0
        reading = asyncio.ensure_future(self._read_into(data, reserve))
        try:
            while (await asyncio.wait([reading], timeout=LOOK_SECONDS))[1]:
                if clock.has_run_out(progressed=len(data) > size):
                    raise ApiError(408, f"the body stalled for {seconds:g} s (--client-timeout)")
                size = len(data)
            reading.result()
            return bytes(data)
        finally:
            reading.cancel()
            data.clear()

    async def send(
        self, *pieces: bytes, content_type: str = "application/json", status: int = 200
    ) -> None:
        await self.begin(content_type, status, sum(map(len, pieces)))
        if self.method != "HEAD":
            await self.write_all(pieces)

    async def write_all(self, pieces: Sequence[bytes]) -> None:
        """A small whole is written at once. A large one is not copied."""
        for data in pieces if sum(map(len, pieces)) > _JOINED_BYTES else [b"".join(pieces)]:
            await self.write(data)

    async def begin(self, content_type: str, status: int = 200, length: int | None = None) -> None:
        headers = {
            "Content-Type": content_type,
            "X-Request-Id": self.id,
            "Request-Id": self.id,  # Where Anthropic's clients look for it.
            "Cache-Control": "no-cache",
            **({} if length is None else {"Content-Length": str(length)}),
            **_EXTRA_HEADERS.get(status, {}),
            **self.response_headers,
        }
        self.has_begun = True
        await self._write_head(status, headers)

    def note_queued(self) -> None:  # noqa: B027
        """Called once its completions are in the engine's queue."""

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def _write_head(self, status: int, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    def _body_pieces(self) -> AsyncIterator[bytes]: ...

    async def _read_into(self, data: bytearray, reserve: Callable[[int], None]) -> None:
        async for piece in self._body_pieces():
            data += piece
            self._check_size(len(data))
            reserve(len(data))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            raise ApiError(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
