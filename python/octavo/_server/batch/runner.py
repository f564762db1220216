"""Feeds a batch to a service, just fast enough to keep its engine full."""

import asyncio
from collections.abc import Callable
from functools import partial

from octavo._server.batch import result
from octavo._server.batch.exchange import LineExchange
from octavo._server.batch.requests import Line, Requests
from octavo._server.batch.results import Results
from octavo._server.dialects.dialect import Dialect
from octavo._server.service import Service, until

_LINES_PREPARED = 16
"""At once. A line's size is known only once it is tokenised, so these can overfill the queue."""


class Runner:
    """The service must not refuse requests when it is full. This holds them back instead."""

    def __init__(
        self, service: Service, results: Results, max_inflight: int, on_result: Callable[[], object]
    ) -> None:
        self.failures = 0
        self.first_failure: tuple[int, str] | None = None
        """Its line's number, and its message."""
        self._service = service
        self._options = service.admission.options
        self._results = results
        self._max_inflight = min(max_inflight, self._options.max_queue_len)
        self._on_result = on_result
        self._tasks: set[asyncio.Task[None]] = set()
        self._preparing: set[int] = set()
        self._changed = asyncio.Event()
        self._fault: BaseException | None = None

    async def run(self, requests: Requests, is_interrupted: Callable[[], bool]) -> None:
        """Raises if a file or the engine fails. Unfinished requests are then left out."""
        service = self._service
        self._watch(asyncio.create_task(self._feed(requests)))
        await until(
            lambda: bool(not self._tasks or self._fault or service.failure or is_interrupted())
        )
        for task in self._tasks:
            task.cancel()
        if self._fault is not None:
            raise self._fault
        if service.failure is not None:
            raise RuntimeError(service.failure)

    async def _feed(self, requests: Requests) -> None:
        for index, line in enumerate(requests):
            await asyncio.sleep(0)  # Or a long run of finished lines would hold the loop.
            if self._results.has(index):
                continue
            while not self._has_room():
                self._changed.clear()
                await self._changed.wait()
            self._preparing.add(index)
            self._watch(asyncio.create_task(self._answer(index, line)))

    def _has_room(self) -> bool:
        admission = self._service.admission
        return (
            len(self._preparing) < _LINES_PREPARED
            and admission.taken < self._max_inflight
            and admission.memory < self._options.max_queue_memory
        )

    async def _answer(self, index: int, line: Line) -> None:
        exchange = LineExchange(line, self._options, partial(self._make_room, index))
        if line.error is None:
            await self._service.routes.handle(exchange)
        else:
            await exchange.send(Dialect.error_body(line.error))
        self._make_room(index)

        error, body = line.error or exchange.error, b"".join(exchange.written)
        if error is None:
            data = result.success(line, self._options.model_names[0], exchange.id, body)
        elif self._service.failure is None:
            data, failure = (
                result.failure(line, error, exchange.id, body),
                (line.number, str(error)),
            )
            self.failures += 1
            self.first_failure = min(self.first_failure or failure, failure)
        else:
            return
        self._results.add(index, data)
        self._on_result()

    def _make_room(self, index: int) -> None:
        self._preparing.discard(index)
        self._changed.set()

    def _watch(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            fault = task.exception()
            self._fault = self._fault or fault
