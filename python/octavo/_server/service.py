"""A model behind its routes, for the server, a Ray Serve replica and a batch alike."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from octavo._model import Model
from octavo._server.admission import Admission
from octavo._server.bridge import Bridge
from octavo._server.dialects.responses.store import AskOthers, Store
from octavo._server.metrics import Metrics
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError
from octavo._server.routes import Routes

_log = logging.getLogger("octavo")

LAST_WORDS_SECONDS = 2.0
"""How long the errors of an ending service have to reach its clients."""


class Service:
    """Make it inside the event loop, where it runs until `stop`."""

    def __init__(
        self,
        model: Model,
        options: ServerOptions,
        labels: Mapping[str, str] | None = None,
        read_metrics: Callable[[], Awaitable[bytes]] | None = None,
        find_response: AskOthers | None = None,
    ) -> None:
        """The last three are for one replica among several.

        `labels` go on its metrics, `read_metrics` answers /metrics in their place, and
        `find_response` looks in the others' stores.
        """
        names = {"model_name": options.model_names[0], **(labels or {})}
        self.metrics = Metrics(model.engine, model.max_model_len, names)
        self.admission = Admission(options)
        self._bridge = Bridge(model.engine, self.metrics, options.step_timeout)
        self.store = Store(options.max_stored_bytes, find_response)
        read_metrics = read_metrics or self._read_metrics
        self.routes = Routes(
            model, options, self._bridge, self.admission, self.store, self.metrics, read_metrics
        )
        self._warn = model.warn
        self.failure: str | None = None
        """Set once the engine has failed. Every request then gets it as its error."""
        self._tasks = [
            asyncio.create_task(self._pump()),
            asyncio.create_task(self._report(options)),
        ]

    def end_requests(self) -> None:
        self._bridge.close(ApiError(503, "the server shut down before the request finished"))

    async def stop(self) -> None:
        """The engine is left open, since closing a hung one would hang."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _read_metrics(self) -> bytes:
        return self.metrics.exposition()

    async def _pump(self) -> None:
        try:
            await self._bridge.pump()
        except Exception as error:
            self.failure = f"the engine failed: {error}"
            _log.error("%s", self.failure)
            self.admission.close(self.failure)
            self._bridge.close(ApiError(500, self.failure))

    async def _report(self, options: ServerOptions) -> None:
        while True:
            await asyncio.sleep(options.log_interval)
            if line := self.metrics.report():
                if options.log_stats:
                    _log.info("%s", line)
                self._warn()


async def until(holds: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while True:
        await asyncio.sleep(0.05)
        if holds() or time.monotonic() > deadline:
            return
