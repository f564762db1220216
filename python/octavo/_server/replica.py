"""One engine in a Ray Serve replica."""

import asyncio
import dataclasses
import logging
import os
import secrets

from prometheus_client import Metric, generate_latest
from ray import serve
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo._model import load_model
from octavo._options import EngineOptions
from octavo._server.asgi_exchange import AsgiExchange
from octavo._server.log import start_server_log
from octavo._server.metrics import Merged
from octavo._server.options import ServerOptions
from octavo._server.service import LAST_WORDS_SECONDS, Service, until

_BROADCAST_SECONDS = 8.0
_DELIVERY_SECONDS = 0.5
"""For the last errors to leave the process. Ray does not tell when they have."""


class Replica:
    """Ray calls every method on one event loop, and cancels a request whose client has gone."""

    async def __init__(  # type: ignore[misc]
        self, engine: EngineOptions, options: ServerOptions, has_own_seed: bool
    ) -> None:
        start_server_log()
        if has_own_seed:  # Or every replica would give its first request the same random draws.
            options = dataclasses.replace(options, seed=secrets.randbits(63))
        model = await asyncio.to_thread(load_model, engine)
        context = serve.get_replica_context()
        self._everyone = serve.get_deployment_handle(context.deployment, context.app_name)
        self._options = options
        labels = {"replica": context.replica_tag}
        self._service = Service(model, options, labels, self._scrape, self._find_response)
        self._watch = asyncio.create_task(self._exit_on_failure())

    async def __call__(self) -> Response:
        return _Deferred(self._answer)

    async def check_health(self) -> None:
        """A full queue is healthy. A stuck event loop is not, and Ray's call then times out."""
        if self._service.failure is not None:
            raise RuntimeError(self._service.failure)

    async def collect_metrics(self) -> list[Metric]:
        return list(self._service.metrics.collect())

    async def stored_response(self, id_: str) -> bytes | None:
        return self._service.store.get(id_)

    async def _find_response(self, id_: str) -> bytes | None:
        """Ray may send a conversation's next turn to any replica."""
        answers = await self._ask_everyone("stored_response", id_)
        return next((each for each in answers if isinstance(each, bytes)), None)

    async def _ask_everyone(self, method: str, *arguments: object) -> list[object]:
        """One that fails or is late gives an exception as its answer."""
        calls = self._everyone.broadcast(method, *arguments)
        return list(await calls.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True))

    async def _scrape(self) -> bytes:
        """Ray sends /metrics to the least busy replica, so that one answers for all that live."""
        answers = await self._ask_everyone("collect_metrics")
        return generate_latest(Merged(each for each in answers if isinstance(each, list)))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = AsgiExchange(scope, receive, send, self._options)
        await self._service.routes.handle(exchange)
        await exchange.end()

    async def _exit_on_failure(self) -> None:
        """Ray avoids a dead replica at once, but an unhealthy one only after three checks."""
        await until(lambda: self._service.failure is not None)
        await until(lambda: not self._service.admission.taken, LAST_WORDS_SECONDS)
        await asyncio.sleep(_DELIVERY_SECONDS)
        logging.shutdown()
        os._exit(1)


class _Deferred(Response):
    """A response that reads its request and writes itself, as an ASGI application does."""

    def __init__(self, application: ASGIApp) -> None:
        super().__init__()
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._application(scope, receive, send)
