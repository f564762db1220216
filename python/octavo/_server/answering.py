"""A request's way through admission, threads and the engine. It is the same in every dialect."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.json import encode

from octavo._checks import BadInput
from octavo._requests.grammars import compile_grammar
from octavo._server.admission import Admission, Ticket
from octavo._server.bridge import Bridge, Job
from octavo._server.dialects.dialect import Dialect, Render
from octavo._server.exchange import Exchange
from octavo._server.lanes import Lane
from octavo._server.protocol.answer import Answer
from octavo._server.protocol.bodies import Body
from octavo._server.protocol.choices import Choices
from octavo._server.protocol.errors import ApiError, as_api_error, refusing_as
from octavo._server.protocol.order import Order
from octavo._server.protocol.planner import Planner
from octavo._server.protocol.reading import BodyReader

_B = TypeVar("_B", bound=Body)
_T = TypeVar("_T")

_LONG_BODY_BYTES = 2**15
_KEEP_ALIVE_SECONDS = 5.0


class Answering:
    def __init__(
        self, reader: BodyReader, planner: Planner, bridge: Bridge, admission: Admission
    ) -> None:
        self._reader = reader
        self._planner = planner
        self._bridge = bridge
        self._admission = admission
        # Slow work stays off the event loop, and short requests do not queue behind long ones.
        self._short_work = Lane("short", threads=1, queued=64)
        self._long_work = Lane("long", threads=2)
        self._compiling = Lane("compile", threads=4)
        self._writing = Lane("write", threads=2)

    async def convert(
        self, kind: type[_B], convert: Callable[[_B], object], exchange: Exchange
    ) -> None:
        """For a route that needs no engine."""
        with self._admission.admit() as ticket:
            data = await exchange.read(ticket.reserve)
            read = partial(self._read_body, exchange, data, kind)
            body = await self._run(len(data), lambda: encode(convert(read())))
            ticket.reserve(len(body))
            await exchange.send(body)

    async def render(self, dialect: Dialect[Any], exchange: Exchange, *, many: bool) -> None:
        """The tokens that each prompt would have. vllm-router chooses a replica by them."""
        with self._admission.admit() as ticket:
            order, _ = await self._read_order(dialect, exchange, ticket)
            ticket.reserve(order.cost.fixed)
            prompts = [{"token_ids": each.prompt.token_ids} for each in order.requests]
            await exchange.send(encode(prompts if many else prompts[0]))

    async def generate(self, dialect: Dialect[Any], exchange: Exchange) -> None:
        with contextlib.ExitStack() as held:
            ticket = held.enter_context(self._admission.admit())
            order, render = await self._read_order(dialect, exchange, ticket)
            delivery, cost = order.delivery, order.cost
            ticket.take_id(delivery.request_id)
            ticket.take_places(len(order.requests) * order.params.n - 1)
            ticket.reserve(cost.fixed)
            exchange.id = delivery.request_id or exchange.id
            exchange.unenforced = order.unenforced
            await self._compile(order)
            job = held.enter_context(
                self._bridge.submit(
                    order.requests,
                    arrival=exchange.arrival,
                    streamed=delivery.stream,
                    pay=partial(ticket.grow, cost.token + cost.scores),
                )
            )
            exchange.note_queued()
            answer = render(order, exchange.id)
            held.callback(answer.abandon)
            if delivery.stream:
                held.enter_context(job.waking_every(_KEEP_ALIVE_SECONDS / 2))
                await self._stream(exchange, order, job, answer, ticket)
            else:
                await self._send(exchange, order, job, answer)

    async def _read_order(
        self, dialect: Dialect[Any], exchange: Exchange, ticket: Ticket
    ) -> tuple[Order, Render]:
        data = await exchange.read(ticket.reserve)
        recalled = await dialect.recall(data)
        size = len(data) + len(recalled)
        if size > (limit := self._admission.options.max_body_bytes):
            what = "the body and the conversation that it goes on from"
            raise ApiError(413, f"{what} are larger than {limit} bytes (--max-body-bytes)")
        ticket.reserve(size)

        def plan() -> tuple[Order, Render]:
            body = self._read_body(exchange, data, dialect.BODY)
            if body.stream and not exchange.can_stream:
                message = "stream is not supported in a batch; leave it out"
                raise ApiError(400, message, "stream", reason="unsupported_field")
            generation, render = dialect.parse(body, recalled)
            generation = self._planner.prioritise(generation, exchange.headers)
            return self._planner.order(generation, exchange.default_seed), render

        return await self._run(size, plan)

    def _read_body(self, exchange: Exchange, data: bytes, kind: type[_B]) -> _B:
        body, exchange.unknown_fields = self._reader.read(data, kind)
        return body

    async def _run(self, body_bytes: int, work: Callable[[], _T]) -> _T:
        lane = self._long_work if body_bytes > _LONG_BODY_BYTES else self._short_work
        return await lane.run(work)

    async def _compile(self, order: Order) -> None:
        if order.grammar is None or order.grammar.is_compiled():
            return
        with refusing_as("invalid_schema"):
            try:
                await self._compiling.run(partial(compile_grammar, order.grammar))
            except BadInput:
                await self._compiling.run(partial(self._planner.blame_a_tool, order.layout))
                raise

    async def _send(self, exchange: Exchange, order: Order, job: Job, answer: Answer) -> None:
        choices = Choices(order)
        await job.progress()
        deltas, exchange.usage = choices.take_deltas(), choices.usage()
        render = partial(answer.whole, deltas, exchange.usage)
        is_slow = answer.is_slow(deltas)
        await exchange.send(*(await self._writing.run(render) if is_slow else render()))

    async def _stream(
        self, exchange: Exchange, order: Order, job: Job, answer: Answer, ticket: Ticket
    ) -> None:
        choices = Choices(order)
        await exchange.begin("text/event-stream")
        try:
            is_over, written_at = False, time.monotonic()
            while not is_over:
                await job.progress()
                is_over, deltas = not job.unfinished, choices.take_deltas()
                usage = choices.usage() if answer.usage_in_every_event else None
                if answer.is_slow(deltas):
                    events = await self._writing.run(partial(answer.events, deltas, usage))
                else:
                    events = answer.events(deltas, usage)
                if not events and time.monotonic() - written_at >= _KEEP_ALIVE_SECONDS:
                    events = answer.keep_alive()
                if events:
                    await exchange.write_all(events)
                    written_at = time.monotonic()
                if order.cost.scores:
                    ticket.shrink(order.cost.scores * sum(len(d.token_ids) for d in deltas))
                if exchange.stream_interval and not is_over:
                    await asyncio.sleep(exchange.stream_interval)
            await exchange.write_all(answer.last_events(choices.usage()))
        except ConnectionError:
            raise
        except Exception as fault:
            error = as_api_error(fault, exchange.id)
            error.last_events = answer.error_events(error)
            raise error from None
        finally:
            exchange.usage = choices.usage()
