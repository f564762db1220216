"""Between the engine's thread and an event loop. It knows nothing of HTTP."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from octavo._core import engine as native
from octavo._metrics.engine import EngineMetrics, Timeline
from octavo._requests.request import Request
from octavo._server.protocol.errors import ApiError
from octavo._stall import StepWatch

_POLL_SECONDS = 0.1


class Job:
    """Completions that are awaited together.

    Tokens gather in the completions and not in a queue, so a reader that falls behind delays no
    one, costs no more than its whole answer, and later takes all that it missed at once.
    """

    def __init__(self, ids: list[int], streamed: bool, pay: Callable[[], None]) -> None:
        self.ids = ids
        self.unfinished = len(ids)
        self.pay = pay
        """Called for each token. An `ApiError` from it ends the job."""
        self.streamed = streamed
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def progress(self) -> None:
        """Waits for new tokens if streamed, and else for the end. Raises the job's error."""
        await self.changed.wait()
        self.changed.clear()
        if self.error is not None:
            raise self.error

    @contextlib.contextmanager
    def waking_every(self, seconds: float) -> Iterator[None]:
        """Meanwhile, `progress` also returns this often with nothing new."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def wake() -> None:
            nonlocal timer
            self.changed.set()
            timer = loop.call_later(seconds, wake)

        timer = loop.call_later(seconds, wake)
        try:
            yield
        finally:
            timer.cancel()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.changed.set()


class Bridge:
    def __init__(self, engine: native.Engine, metrics: EngineMetrics, step_timeout: float) -> None:
        self._engine = engine
        self._metrics = metrics
        self._step_timeout = step_timeout
        self._running: dict[int, tuple[Job, Timeline]] = {}
        self._closed_by: ApiError | None = None

    @contextlib.contextmanager
    def submit(
        self,
        requests: Sequence[Request],
        *,
        arrival: float,
        streamed: bool,
        pay: Callable[[], None],
    ) -> Iterator[Job]:
        """Whatever is unfinished when the block is left, in any way, is aborted."""
        if self._closed_by is not None:
            raise ApiError(self._closed_by.status, str(self._closed_by))
        submitted = time.monotonic()
        try:
            self._engine.add([each for request in requests for each in request.engine_requests])
        except ValueError as refusal:  # It checks what only it can, such as float32's range.
            raise ApiError(400, str(refusal)) from None
        for request in requests:
            request.engine_requests.clear()  # The engine has its own copies.
        ids = [id_ for request in requests for id_ in request.completions]
        job = Job(ids, streamed, pay)
        for request in requests:
            for id_, completion in request.completions.items():
                self._running[id_] = job, Timeline(request, completion, arrival, submitted)
        try:
            yield job
        finally:
            self._abort(job)

    def check_alive(self) -> None:
        """Raises once no job can finish any more."""
        if self._closed_by is not None:
            raise ApiError(503, str(self._closed_by))

    def close(self, error: ApiError) -> None:
        """Gives `error` to every job, and to every later submission."""
        self._closed_by = self._closed_by or error
        for job, _ in self._running.values():
            job.fail(ApiError(error.status, str(error)))

    async def pump(self) -> None:
        """Delivers events until it is cancelled. Raises if the engine fails or a step hangs."""
        loop = asyncio.get_running_loop()
        watch = StepWatch(self._engine, self._step_timeout, "--step-timeout")
        with ThreadPoolExecutor(1, "octavo-poll") as poller:
            while True:
                # One poll at a time: while the loop is busy, events gather into a larger batch.
                events = await loop.run_in_executor(poller, self._engine.poll, _POLL_SECONDS)
                self._deliver(events, time.monotonic())
                watch.check(had_events=bool(events))

    def _deliver(self, events: Sequence[native.Event], now: float) -> None:
        for event in events:
            running = self._running.get(event.id)
            if running is None:  # It was aborted.
                continue
            job, timeline = running
            timeline.completion.advance(event)
            if event.token is not None:
                self._metrics.count_token(timeline, event, now)
            if timeline.completion.finish_reason is not None:
                self._metrics.count_end(timeline, now)
                self._finish(job, event)
            elif job.streamed:
                job.changed.set()
            self._charge(job)

    def _charge(self, job: Job) -> None:
        try:
            job.pay()
        except ApiError as error:
            # Its handler may be waiting for a slow reader, so the work is ended here.
            job.fail(error.with_traceback(None))
            self._abort(job)

    def _abort(self, job: Job) -> None:
        if left := [id_ for id_ in job.ids if self._running.pop(id_, None)]:
            self._engine.abort(left)
            self._metrics.count_aborts(len(left))

    def _finish(self, job: Job, event: native.Event) -> None:
        del self._running[event.id]
        if event.finish_reason is None:  # It met a stop string, which the engine cannot see.
            self._engine.abort([event.id])
        job.unfinished -= 1
        if event.token is None:
            job.fail(ApiError(500, event.message))
        elif job.streamed or not job.unfinished:
            job.changed.set()
