"""`AsyncLLM`: generation for asyncio, streamed."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from octavo import _checks
from octavo._core import engine as native
from octavo._engine_args import EngineArgs
from octavo._metrics.snapshot import Metric, snapshot
from octavo._options import EngineOptions
from octavo._outputs import RequestOutput
from octavo._public_tokenizer import PublicTokenizer
from octavo._requests.dispatch import Dispatcher
from octavo._requests.prompts import Prompt, encode_prompts, with_priority
from octavo._requests.request import Checked, Request
from octavo._requests.updates import Updates
from octavo._resident import ASLEEP, Resident
from octavo._sampling import RequestOutputKind, SamplingParams
from octavo._stall import HungStep, StepWatch
from octavo._vllm.keywords import refuse_adapter
from octavo.inputs import PromptType

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Stream:
    id: str
    request: Request | None = None
    """None while its prompt is being prepared."""
    is_aborted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncLLM:
    """Any number of tasks, of one event loop at a time, may call it at once."""

    def __init__(self, engine_args: EngineArgs) -> None:
        options = dict(vars(engine_args))  # They are checked again, in case one has been changed.
        self._resident = Resident(EngineOptions.from_keywords(options.pop("model"), options))
        self._dispatcher = Dispatcher(self._resident.model.engine, self._resident.metrics)
        self._streams: set[_Stream] = set()
        self._submitted: dict[str, _Stream] = {}
        self._waiter = ThreadPoolExecutor(1, "octavo-poll")
        """Whatever waits for the engine runs here, one call at a time."""
        self._last_sleep: Future[None] | None = None
        self._events: deque[native.Event] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._failure: str | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. The last is `finished`.

        A reader that falls behind gets all that it missed in one output. Cancelling it, or closing
        the generator, aborts the request.
        """
        refuse_adapter(lora_request)
        self._streams.add(stream := _Stream(request_id))
        try:
            prepared, checked = await asyncio.to_thread(self._prepare, prompt, sampling_params)
            prepared = with_priority(self._resident.model, prepared, priority)
            updates = self._start(stream, prepared, checked)
            while True:
                await stream.changed.wait()
                stream.changed.clear()
                if (output := updates.take()) and output.finished:
                    break
                self._require_alive()
                if output:
                    yield output
        finally:
            self._end(stream)
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each gets a last output, whose `finish_reason` is `abort`. Unknown ids are ignored."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for stream in [stream for stream in self._streams if stream.id in ids]:
            self._end(stream)

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._resident.model.require_tokenizer("get_tokenizer"))

    def get_metrics(self) -> list[Metric]:
        return list(snapshot(self._resident.metrics.collect()))

    def get_num_unfinished_requests(self) -> int:
        return len(self._streams)

    async def check_health(self) -> None:
        self._require_alive()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """As `LLM.reset_prefix_cache`."""
        self._resident.maker.forget_prefixes()
        return True

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`. Running requests are aborted."""
        self._require_alive()
        self._resident.check_can_sleep(level)
        for stream in list(self._streams):
            self._end(stream)
        self._last_sleep = self._waiter.submit(self._resident.sleep, level)
        await asyncio.shield(asyncio.wrap_future(self._last_sleep))

    async def wake_up(self, tags: Collection[str] | None = None) -> bool:
        self._require_alive()
        return await asyncio.wrap_future(self._waiter.submit(self._resident.wake_up, tags))

    async def is_sleeping(self) -> bool:
        return self._is_falling_asleep or self._resident.is_sleeping

    def shutdown(self) -> None:
        """Frees the memory. Unfinished requests raise RuntimeError."""
        self._fail("it has been shut down")
        self._waiter.shutdown()
        self._resident.close()

    @property
    def _is_falling_asleep(self) -> bool:
        """A queued sleep would close the engine under any request that started meanwhile."""
        return self._last_sleep is not None and not self._last_sleep.done()

    def _prepare(self, prompt: PromptType, params: SamplingParams) -> tuple[Prompt, Checked]:
        if not isinstance(params, SamplingParams):
            _checks.reject("sampling_params", "a SamplingParams", params)
        return encode_prompts(self._resident.model, [prompt])[0], self._resident.maker.check(params)

    def _start(self, stream: _Stream, prompt: Prompt, checked: Checked) -> Updates:
        self._require_alive()
        kind = checked.params.output_kind
        streamed = kind is not RequestOutputKind.FINAL_ONLY
        stream.request = request = self._resident.maker.make(prompt, checked, streamed=streamed)
        updates = Updates(request, stream.id, kind)
        if stream.is_aborted:
            for completion in request.completions.values():
                completion.abort()
            return updates
        if self._is_falling_asleep:
            raise RuntimeError(ASLEEP)
        self._resident.require_awake()
        if not self._dispatcher.unfinished:  # After a sleep, the engine is a new one.
            self._dispatcher = Dispatcher(self._resident.model.engine, self._resident.metrics)
        self._submitted[request.id] = stream
        self._dispatcher.add([request])
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._deliver_events())
        return updates

    def _end(self, stream: _Stream) -> None:
        stream.is_aborted = True
        self._streams.discard(stream)
        if stream.request is not None:
            self._submitted.pop(stream.request.id, None)
            self._dispatcher.abort([stream.request])
        stream.changed.set()

    async def _deliver_events(self) -> None:
        """It runs only while there are requests, so an idle `AsyncLLM` is tied to no loop."""
        resident = self._resident
        watch = StepWatch(resident.model.engine, resident.step_timeout, "step_timeout")
        try:
            while self._dispatcher.unfinished and self._failure is None:
                await asyncio.wrap_future(self._waiter.submit(self._poll))
                watch.check(had_events=bool(self._events))
                resident.model.acceptance.check()
                while self._events:
                    if request := self._dispatcher.deliver(self._events.popleft()):
                        self._submitted[request.id].changed.set()
            resident.model.warn()
        except Exception as error:
            if isinstance(error, HungStep):
                resident.abandon()
            self._fail(str(error))

    def _poll(self) -> None:
        """The events wait in a queue, where they are safe even if the pump is cancelled."""
        self._events += self._resident.model.engine.poll(_POLL_SECONDS)

    def _fail(self, cause: str) -> None:
        self._failure = self._failure or cause
        for stream in self._streams:
            stream.changed.set()

    def _require_alive(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"the engine has stopped: {self._failure}")


AsyncLLMEngine = AsyncLLM
"""vLLM's older name for it."""
