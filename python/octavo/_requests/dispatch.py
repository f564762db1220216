"""Between the engine's events and the completions that they belong to."""

import logging
import time
from collections.abc import Iterable, Sequence

from octavo._core import engine as native
from octavo._metrics.engine import EngineMetrics, Timeline
from octavo._requests.request import Request

_log = logging.getLogger("octavo")


class Dispatcher:
    """Whoever polls the engine gives it the events. It never waits."""

    def __init__(self, engine: native.Engine, metrics: EngineMetrics | None) -> None:
        self.tokens = 0
        """Generated so far."""
        self._engine = engine
        self._metrics = metrics
        self._running: dict[int, Timeline] = {}

    @property
    def unfinished(self) -> int:
        """Completions."""
        return len(self._running)

    def add(self, requests: Sequence[Request]) -> None:
        """If this raises, `abort` them all the same: Ctrl-C may have come between two lines."""
        now = time.monotonic()
        self._running |= {
            id_: Timeline(request, completion, arrival=now, submitted=now)
            for request in requests
            for id_, completion in request.completions.items()
        }
        self._engine.add([each for request in requests for each in request.engine_requests])

    def deliver(self, event: native.Event) -> Request | None:
        """The request that the event has advanced, unless that was aborted."""
        timeline = self._running.get(event.id)
        if timeline is None:
            return None
        completion = timeline.completion
        completion.advance(event)
        self.tokens += event.token is not None
        if self._metrics and event.token is not None:
            self._metrics.count_token(timeline, event, time.monotonic())
        if completion.finish_reason is not None:
            del self._running[event.id]
            if self._metrics:
                self._metrics.count_end(timeline, time.monotonic())
            if event.finish_reason is None:  # It met a stop string, which the engine cannot see.
                self._engine.abort([event.id])
            elif event.finish_reason == "error":
                _log.warning("a completion failed: %s", event.message)
        return timeline.request

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends whatever of them is unfinished."""
        left = {
            id_: completion
            for request in requests
            for id_, completion in request.completions.items()
            if self._running.pop(id_, None)
        }
        if left:
            self._engine.abort(list(left))
        for completion in left.values():
            completion.abort()
        if self._metrics:
            self._metrics.count_aborts(len(left))
