"""The server's life: listening, then draining after a signal or failing with the engine."""

import asyncio
import logging
import signal
import socket
import ssl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from octavo._model import Model
from octavo._server.aiohttp_exchange import AiohttpExchange, bytes_in_kernel
from octavo._server.log import ADDRESS_LOG
from octavo._server.metrics import Metrics
from octavo._server.options import ServerOptions
from octavo._server.service import LAST_WORDS_SECONDS, Service, until

_log = logging.getLogger("octavo")

_BACKLOG = 4096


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
        self._service = Service(model, options)
        self._http = web.Server(
            self._handle,
            handler_cancellation=True,
            logger=_http_log(self._service.metrics),
            access_log=None,
            auto_decompress=False,
        )
        self._signals = 0

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> int:
        """Returns the exit status."""
        loop = asyncio.get_running_loop()
        for cause in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(cause, self._on_signal)
        host, port = listener.getsockname()[:2]
        listening = await loop.create_server(self._http, sock=listener, backlog=_BACKLOG, ssl=tls)
        scheme, host = "https" if tls else "http", f"[{host}]" if ":" in host else host
        ADDRESS_LOG.info("listening on %s://%s:%d", scheme, host, port)

        service = self._service
        await until(lambda: service.failure is not None or self._signals > 0)
        await until(
            lambda: service.failure is not None or self._signals > 1 or self._is_idle(),
            self._options.shutdown_timeout,
        )
        service.end_requests()
        await until(self._is_idle, LAST_WORDS_SECONDS)

        listening.close()
        await service.stop()
        return int(service.failure is not None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = AiohttpExchange(request, self._options)
        await self._service.routes.handle(exchange)
        return exchange.response

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals == 1:
            self._service.admission.close("the server is shutting down")
            _log.info(
                "shutting down: %d completions have %g s to finish; a second signal ends them",
                self._service.admission.taken,
                self._options.shutdown_timeout,
            )

    def _is_idle(self) -> bool:
        transports = (connection.transport for connection in self._http.connections)
        unsent = any(_has_unsent(transport) for transport in transports if transport)
        return not self._service.admission.taken and not unsent


def _has_unsent(transport: asyncio.Transport) -> bool:
    """A TLS transport does not count the buffer below it, which is empty once the kernel's is."""
    is_tls = transport.get_extra_info("sslcontext") is not None
    return bool(transport.get_write_buffer_size() or (is_tls and bytes_in_kernel(transport)))


def _http_log(metrics: Metrics) -> logging.Logger:
    """aiohttp reports bad HTTP with a traceback that quotes it, and so perhaps a prompt."""

    def shorten(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
            record.msg, record.args, record.exc_info = "refused a request: bad HTTP", (), None
            record.levelno, record.levelname = logging.WARNING, "WARNING"
            metrics.errors[400, "invalid_http"] += 1
        return _log.isEnabledFor(record.levelno)

    log = _log.getChild("http")
    log.setLevel(logging.DEBUG)  # The filter must see every refusal, to count it.
    log.filters = [shorten]
    return log
