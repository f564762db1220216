"""Between the engine's thread and an event loop. It knows nothing of HTTP."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from octavo._core import engine as native
from octavo._requests.completion import Completion
from octavo._requests.request import Request
from octavo._server.metrics import Metrics
from octavo._server.protocol.errors import ApiError

_POLL_SECONDS = 0.1


class Job:
    """Completions that are awaited together.

    Tokens gather in the completions and not in a queue, so a reader that falls behind delays no
    one, costs no more than its whole answer, and later takes all that it missed at once.
    """

    def __init__(self, unfinished: int, arrival: float, streamed: bool) -> None:
        self.unfinished = unfinished
        self.arrival = arrival
        """By `time.monotonic`."""
        self.streamed = streamed
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def progress(self) -> None:
        """Waits for new tokens if streamed, and else for the end. Raises the job's error."""
        await self.changed.wait()
        self.changed.clear()
        if self.error is not None:
            raise self.error

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.changed.set()


@dataclass(slots=True)
class _Running:
    job: Job
    completion: Completion
    prompt_tokens: int
    last_token_time: float | None = None


class Bridge:
    def __init__(self, engine: native.Engine, metrics: Metrics, step_timeout: float) -> None:
        self._engine = engine
        self._metrics = metrics
        self._step_timeout = step_timeout
        self._running: dict[int, _Running] = {}
        self._closed_by: ApiError | None = None

    @contextlib.contextmanager
    def submit(
        self, requests: Sequence[Request], *, arrival: float, streamed: bool
    ) -> Iterator[Job]:
        """Whatever is unfinished when the block is left, in any way, is aborted."""
        if self._closed_by is not None:
            raise ApiError(self._closed_by.status, str(self._closed_by))
        self._engine.add([each for request in requests for each in request.engine_requests])
        ids = [id_ for request in requests for id_ in request.completions]
        job = Job(len(ids), arrival, streamed)
        for request in requests:
            for id_, completion in request.completions.items():
                self._running[id_] = _Running(job, completion, len(request.prompt.token_ids))
        try:
            yield job
        finally:
            if left := [id_ for id_ in ids if self._running.pop(id_, None)]:
                self._engine.abort(left)
                self._metrics.endings["abort"] += len(left)

    def close(self, error: ApiError) -> None:
        """Gives `error` to every job, and to every later submission."""
        self._closed_by = self._closed_by or error
        for running in self._running.values():
            running.job.fail(ApiError(error.status, str(error)))

    async def pump(self) -> None:
        """Delivers events until it is cancelled. Raises if the engine fails or a step hangs."""
        loop = asyncio.get_running_loop()
        steps, last_sign_of_life = 0, time.monotonic()
        with ThreadPoolExecutor(1, "octavo-poll") as poller:
            while True:
                # One poll at a time: while the loop is busy, events gather into a larger batch.
                events = await loop.run_in_executor(poller, self._engine.poll, _POLL_SECONDS)
                now, stats = time.monotonic(), self._engine.stats()
                self._deliver(events, now)
                if events or stats.steps != steps or not stats.running + stats.waiting:
                    steps, last_sign_of_life = stats.steps, now
                elif now - last_sign_of_life > self._step_timeout:
                    raise RuntimeError(
                        f"a step has run for more than {self._step_timeout:g} s (--step-timeout)"
                    )

    def _deliver(self, events: Sequence[native.Event], now: float) -> None:
        for event in events:
            running = self._running.get(event.id)
            if running is None:  # It was aborted.
                continue
            running.completion.advance(event)
            if event.token is not None:
                self._count_token(running, event, now)
            if running.completion.finish_reason is not None:
                self._finish(running, event, now)
            elif running.job.streamed:
                running.job.changed.set()

    def _count_token(self, running: _Running, event: native.Event, now: float) -> None:
        metrics = self._metrics
        metrics.generation_tokens += 1
        if running.last_token_time is None:
            metrics.prompt_tokens += running.prompt_tokens
            metrics.queue_time.observe(event.queue_seconds)
            metrics.first_token.observe(now - running.job.arrival)
        else:
            metrics.between_tokens.observe(now - running.last_token_time)
        running.last_token_time = now

    def _finish(self, running: _Running, event: native.Event, now: float) -> None:
        job = running.job
        del self._running[event.id]
        if event.finish_reason is None:  # It met a stop string, which the engine cannot see.
            self._engine.abort([event.id])
        self._metrics.endings[running.completion.finish_reason or "error"] += 1
        self._metrics.end_to_end.observe(now - job.arrival)
        job.unfinished -= 1
        if event.token is None:
            job.fail(ApiError(500, event.message))
        elif job.streamed or not job.unfinished:
            job.changed.set()
