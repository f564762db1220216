"""What each route does."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.json import encode

import octavo
from octavo._checks import BadInput
from octavo._model import Model
from octavo._requests.grammars import compile_grammar
from octavo._server.admission import Admission, Keys, Ticket
from octavo._server.bridge import Bridge, Job
from octavo._server.exchange import Exchange
from octavo._server.lanes import Lane
from octavo._server.options import ServerOptions
from octavo._server.protocol.answers import Answer, ChatAnswer, CompletionAnswer
from octavo._server.protocol.choices import Choices
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.order import Order
from octavo._server.protocol.reader import Reader

_log = logging.getLogger("octavo")
_T = TypeVar("_T")

_NEED_NO_KEY = ("/health", "/live", "/version", "/metrics")
_ONE_MODEL = "/v1/models/"
_LONG_BODY_BYTES = 2**15
_UNENFORCED_LOGGED = 20


class Routes:
    def __init__(
        self,
        model: Model,
        options: ServerOptions,
        bridge: Bridge,
        admission: Admission,
        read_metrics: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._model = model
        self._options = options
        self._bridge = bridge
        self._admission = admission
        self._read_metrics = read_metrics
        self._keys = Keys(options.api_keys)
        self._reader = reader = Reader(model, options)
        self._started = int(time.time())
        # Slow work stays off the event loop, and short requests do not queue behind long ones.
        self._short_work = Lane("short", threads=1, queued=64)
        self._long_work = Lane("long", threads=2)
        self._compiling = Lane("compile", threads=4)
        self._writing = Lane("write", threads=2)
        render_completion, render_chat = reader.render_completion, reader.render_chat
        self._table: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/health": ("GET", self._health),
            "/live": ("GET", self._live),
            "/version": ("GET", self._version),
            "/metrics": ("GET", self._exposition),
            "/v1/models": ("GET", self._models),
            _ONE_MODEL: ("GET", self._one_model),
            "/v1/completions": ("POST", partial(self._answer, reader.completion, CompletionAnswer)),
            "/v1/chat/completions": ("POST", partial(self._answer, reader.chat, ChatAnswer)),
            "/v1/completions/render": ("POST", partial(self._convert, render_completion)),
            "/v1/chat/completions/render": ("POST", partial(self._convert, render_chat)),
            "/tokenize": ("POST", partial(self._convert, reader.tokenize)),
            "/detokenize": ("POST", partial(self._convert, reader.detokenize)),
        }

    async def handle(self, exchange: Exchange) -> None:
        """A disconnect cancels this, at whichever `await` it has reached."""
        outcome: object = "disconnected"
        try:
            with contextlib.suppress(ConnectionError):
                outcome = await self._respond(exchange)
        finally:
            if outcome != 200 or exchange.path not in _NEED_NO_KEY:  # Probes would drown the log.
                exchange.log(outcome)

    async def _respond(self, exchange: Exchange) -> int:
        try:
            await self._route(exchange)(exchange)
            return 200
        except ConnectionError:
            raise
        except (ApiError, BadInput) as refusal:
            error = refusal if isinstance(refusal, ApiError) else ApiError.of(refusal)
            # Its frames hold the request, in a cycle that might not be collected for long.
            refusal.__traceback__ = refusal.__context__ = None
        except Exception:
            _log.exception("request %s failed", exchange.id)
            error = ApiError(500, f"the server failed; its log has request {exchange.id}")
        if exchange.has_begun:
            await exchange.write(Answer.error_events(error))
        else:
            await exchange.refuse(error)
        return error.status

    def _route(self, exchange: Exchange) -> Callable[[Exchange], Awaitable[None]]:
        path = _ONE_MODEL if exchange.path.startswith(_ONE_MODEL) else exchange.path
        if path not in _NEED_NO_KEY:
            self._keys.check(exchange.headers.get("Authorization", ""))
        if path not in self._table:
            raise ApiError(404, f"there is no route {path[:100]}")
        method, route = self._table[path]
        if exchange.method != method and (exchange.method, method) != ("HEAD", "GET"):
            raise ApiError(405, f"{path} takes {method}, not {exchange.method}")
        return route

    async def _health(self, exchange: Exchange) -> None:
        self._admission.check_open()
        if not self._options.health_ignores_load:
            self._admission.check_room()
        await exchange.send(content_type="text/plain")

    async def _live(self, exchange: Exchange) -> None:
        self._bridge.check_alive()
        await exchange.send(content_type="text/plain")

    async def _version(self, exchange: Exchange) -> None:
        await exchange.send(encode({"version": octavo.__version__}))

    async def _exposition(self, exchange: Exchange) -> None:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        await exchange.send(await self._read_metrics(), content_type=kind)

    async def _models(self, exchange: Exchange) -> None:
        cards = [self._card(name) for name in self._options.model_names]
        await exchange.send(encode({"object": "list", "data": cards}))

    async def _one_model(self, exchange: Exchange) -> None:
        name = exchange.path.removeprefix(_ONE_MODEL)
        self._reader.check_model(name)
        await (exchange.send(encode(self._card(name))) if name else self._models(exchange))

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "octavo",
            "root": self._options.model_root,
            "parent": None,
            "max_model_len": self._model.max_model_len,
        }

    async def _convert(self, convert: Callable[[bytes], object], exchange: Exchange) -> None:
        with self._admission.admit() as ticket:
            body = await self._read(exchange, ticket, lambda data: encode(convert(data)))
            ticket.reserve(len(body))
            await exchange.send(body)

    async def _answer(
        self, read: Callable[[bytes], Order], kind: type[Answer], exchange: Exchange
    ) -> None:
        with contextlib.ExitStack() as held:
            ticket = held.enter_context(self._admission.admit())
            order = await self._read(exchange, ticket, read)
            form, cost = order.form, order.cost
            ticket.take_id(form.request_id)
            ticket.take_places(len(order.requests) * order.params.n - 1)
            ticket.reserve(cost.fixed)
            exchange.id = form.request_id or exchange.id
            await self._compile(order, exchange.id)
            job = held.enter_context(
                self._bridge.submit(
                    order.requests,
                    arrival=exchange.arrival,
                    streamed=form.stream,
                    pay=partial(ticket.grow, cost.token + cost.scores),
                )
            )
            answer = kind(order, exchange.id, self._options.model_names[0], self._model.tokenizer)
            held.callback(answer.abandon)
            if form.stream:
                await self._stream(exchange, order, job, answer, ticket)
            else:
                await self._send(exchange, order, job, answer)

    async def _compile(self, order: Order, request_id: str) -> None:
        if order.grammar is not None and not order.grammar.is_compiled():
            try:
                await self._compiling.run(partial(compile_grammar, order.grammar))
            except BadInput:
                await self._compiling.run(partial(self._reader.blame_a_tool, order.layout))
                raise
        if order.unenforced:
            listed = ", ".join(order.unenforced[:_UNENFORCED_LOGGED])
            more = ", and more" if len(order.unenforced) > _UNENFORCED_LOGGED else ""
            _log.warning("request %s: not enforced: %s%s", request_id, listed, more)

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
            is_over = False
            while not is_over:
                await job.progress()
                is_over, deltas = not job.unfinished, choices.take_deltas()
                usage = choices.usage() if answer.usage_in_every_event else None
                if answer.is_slow(deltas):
                    events = await self._writing.run(partial(answer.events, deltas, usage))
                else:
                    events = answer.events(deltas, usage)
                await exchange.write_all(events)
                if order.cost.scores:
                    ticket.shrink(order.cost.scores * sum(len(d.token_ids) for d in deltas))
                if exchange.stream_interval and not is_over:
                    await asyncio.sleep(exchange.stream_interval)
        finally:
            exchange.usage = choices.usage()
        await exchange.write(answer.last_events(exchange.usage))

    async def _read(self, exchange: Exchange, ticket: Ticket, read: Callable[[bytes], _T]) -> _T:
        data = await exchange.read(ticket.reserve)
        lane = self._long_work if len(data) > _LONG_BODY_BYTES else self._short_work
        return await lane.run(partial(read, data))
