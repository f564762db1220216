"""Between the engine's thread and an event loop. It knows nothing of HTTP."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from octavo._core import engine as native
from octavo._requests.completion import Completion
from octavo._requests.request import Request
from octavo._server.metrics import Metrics
from octavo._server.protocol.errors import ApiError
from octavo._stall import StepWatch

_POLL_SECONDS = 0.1


class Job:
    """Completions that are awaited together.

    Tokens gather in the completions and not in a queue, so a reader that falls behind delays no
    one, costs no more than its whole answer, and later takes all that it missed at once.
    """

    def __init__(
        self, ids: list[int], arrival: float, streamed: bool, pay: Callable[[], None]
    ) -> None:
        self.ids = ids
        self.unfinished = len(ids)
        self.pay = pay
        """Called for each token. An `ApiError` from it ends the job."""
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


@dataclass(slots=True)
class _Running:
    job: Job
    request: Request
    completion: Completion
    submitted: float
    first_token_time: float = 0.0
    last_token_time: float | None = None


class Bridge:
    def __init__(self, engine: native.Engine, metrics: Metrics, step_timeout: float) -> None:
        self._engine = engine
        self._metrics = metrics
        self._histograms = metrics.histograms
        self._step_timeout = step_timeout
        self._running: dict[int, _Running] = {}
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
        job = Job(ids, arrival, streamed, pay)
        for request in requests:
            for id_, completion in request.completions.items():
                self._running[id_] = _Running(job, request, completion, submitted)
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
        for running in self._running.values():
            running.job.fail(ApiError(error.status, str(error)))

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
            running.completion.advance(event)
            if event.token is not None:
                self._count_token(running, event, now)
            if running.completion.finish_reason is not None:
                self._finish(running, event, now)
            elif running.job.streamed:
                running.job.changed.set()
            self._charge(running.job)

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
            self._metrics.endings["abort"] += len(left)

    def _count_token(self, running: _Running, event: native.Event, now: float) -> None:
        self._metrics.generation_tokens += 1
        histograms = self._histograms
        if running.last_token_time is None:
            running.first_token_time = now
            self._metrics.prompt_tokens += len(running.request.prompt.token_ids)
            histograms.queue.observe(event.queue_seconds)
            histograms.prefill.observe(now - running.submitted - event.queue_seconds)
            histograms.ttft.observe(now - running.job.arrival)
        else:
            histograms.itl.observe(now - running.last_token_time)
        running.last_token_time = now

    def _count_end(self, running: _Running, now: float) -> None:
        histograms, tokens = self._histograms, len(running.completion.token_ids)
        self._metrics.endings[running.completion.finish_reason or "error"] += 1
        histograms.e2e.observe(now - running.job.arrival)
        histograms.prompt.observe(len(running.request.prompt.token_ids))
        histograms.output.observe(tokens)
        if running.last_token_time is not None:
            decode_time = running.last_token_time - running.first_token_time
            histograms.decode.observe(decode_time)
            histograms.tpot.observe(decode_time / max(tokens - 1, 1))
        siblings = running.request.completions.values()
        if all(each.finish_reason for each in reversed(siblings)):  # The last tend to end last.
            histograms.longest_output.observe(max(len(each.token_ids) for each in siblings))

    def _finish(self, running: _Running, event: native.Event, now: float) -> None:
        job = running.job
        del self._running[event.id]
        if event.finish_reason is None:  # It met a stop string, which the engine cannot see.
            self._engine.abort([event.id])
        self._count_end(running, now)
        job.unfinished -= 1
        if event.token is None:
            job.fail(ApiError(500, event.message))
        elif job.streamed or not job.unfinished:
            job.changed.set()
