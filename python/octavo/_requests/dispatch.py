"""Between the engine's events and the completions that they belong to."""

import logging
from collections.abc import Iterable, Sequence

from octavo._core import engine as native
from octavo._requests.request import Request

_log = logging.getLogger("octavo")


class Dispatcher:
    """Whoever polls the engine gives it the events. It never waits."""

    def __init__(self, engine: native.Engine) -> None:
        self.tokens = 0
        """Generated so far."""
        self._engine = engine
        self._running: dict[int, Request] = {}

    @property
    def unfinished(self) -> int:
        """Completions."""
        return len(self._running)

    def add(self, requests: Sequence[Request]) -> None:
        """If this raises, `abort` them all the same: Ctrl-C may have come between two lines."""
        self._running |= {id_: request for request in requests for id_ in request.completions}
        self._engine.add([each for request in requests for each in request.engine_requests])

    def deliver(self, event: native.Event) -> Request | None:
        """The request that the event has advanced, unless that was aborted."""
        request = self._running.get(event.id)
        if request is None:
            return None
        completion = request.completions[event.id]
        completion.advance(event)
        self.tokens += event.token is not None
        if completion.finish_reason is not None:
            del self._running[event.id]
            if event.finish_reason is None:  # It met a stop string, which the engine cannot see.
                self._engine.abort([event.id])
            elif event.finish_reason == "error":
                _log.warning("a completion failed: %s", event.message)
        return request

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
