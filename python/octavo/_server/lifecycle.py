"""The server's life: listening, then draining after a signal or failing with the engine."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo._model import Model
from octavo._server.admission import Admission
from octavo._server.bridge import Bridge
from octavo._server.metrics import Metrics
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError
from octavo._server.routes import Routes

_log = logging.getLogger("octavo")

_BACKLOG = 4096
_LAST_WORDS_SECONDS = 2.0
"""How long the errors of an ending server have to reach its clients."""


def bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads. Connections are refused until `serve` listens."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        ) from None
    return listener


class Server:
    """Make it inside the event loop."""

    def __init__(self, model: Model, options: ServerOptions) -> None:
        self._options = options
        self._metrics = Metrics(model.engine, options.model_names[0])
        self._admission = Admission(options.max_queue_len)
        self._bridge = Bridge(model.engine, self._metrics, options.step_timeout)
        routes = Routes(model, options, self._bridge, self._admission, self._metrics)
        self._http = web.Server(
            routes.handle,
            handler_cancellation=True,
            logger=_http_log(),
            access_log=None,
            auto_decompress=False,
        )
        self._signals = 0

    async def serve(self, listener: socket.socket) -> int:
        """Returns the exit status. The engine is left open, since closing a hung one would hang."""
        loop = asyncio.get_running_loop()
        for cause in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(cause, self._on_signal)
        host, port = listener.getsockname()[:2]
        listening = await loop.create_server(self._http, sock=listener, backlog=_BACKLOG)
        _log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

        pump, reports = loop.create_task(self._bridge.pump()), loop.create_task(self._report())
        await _until(lambda: pump.done() or self._signals > 0)
        await _until(
            lambda: pump.done() or self._signals > 1 or self._is_idle(),
            self._options.shutdown_timeout,
        )
        failure = pump.exception() if pump.done() else None
        if failure is None:
            self._bridge.close(ApiError(503, "the server shut down before the request finished"))
        else:
            _log.error("error: the engine failed: %s", failure)
            self._admission.close(f"the engine failed: {failure}")
            self._bridge.close(ApiError(500, f"the engine failed: {failure}"))
        await _until(self._is_idle, _LAST_WORDS_SECONDS)

        listening.close()
        pump.cancel()
        reports.cancel()
        await asyncio.wait([pump, reports])
        return int(failure is not None)

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals == 1:
            self._admission.close("the server is shutting down")
            _log.info(
                "shutting down: %d completions have %g s to finish; a second signal ends them",
                self._admission.taken,
                self._options.shutdown_timeout,
            )

    def _is_idle(self) -> bool:
        transports = (connection.transport for connection in self._http.connections)
        unsent = any(transport.get_write_buffer_size() for transport in transports if transport)
        return not self._admission.taken and not unsent

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(self._options.log_interval)
            if line := self._metrics.report():
                _log.info("%s", line)


def _http_log() -> logging.Logger:
    """aiohttp reports bad HTTP with a traceback that quotes it, and so perhaps a prompt."""

    def shorten(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
            record.msg, record.args, record.exc_info = "refused a request: bad HTTP", (), None
        return True

    log = _log.getChild("http")
    log.filters = [shorten]
    return log


async def _until(holds: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while True:
        await asyncio.sleep(0.05)
        if holds() or time.monotonic() > deadline:
            return
