"""The routes, and what they all share: keys, errors and the log."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec.json import encode

import octavo
from octavo._model import Model
from octavo._reply.syntaxes import AUTO, choose_syntaxes
from octavo._server.admission import Admission, Keys
from octavo._server.answering import Answering
from octavo._server.bridge import Bridge
from octavo._server.dialects.chat import Chat
from octavo._server.dialects.completions import Completions
from octavo._server.dialects.dialect import Dialect
from octavo._server.dialects.messages import Messages
from octavo._server.dialects.messages.body import MessagesBody
from octavo._server.dialects.responses import Responses
from octavo._server.dialects.responses.store import Store
from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError, as_api_error
from octavo._server.protocol.planner import Planner
from octavo._server.protocol.prompter import Prompter
from octavo._server.protocol.reading import BodyReader
from octavo._server.protocol.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize

_log = logging.getLogger("octavo")
_Route = Callable[[Exchange], Awaitable[None]]

_NEED_NO_KEY = ("/health", "/live", "/version", "/metrics")
_ONE_MODEL = "/v1/models/"


class Routes:
    def __init__(
        self,
        model: Model,
        options: ServerOptions,
        bridge: Bridge,
        admission: Admission,
        store: Store,
        read_metrics: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._model = model
        self._options = options
        self._bridge = bridge
        self._admission = admission
        self._read_metrics = read_metrics
        self._keys = Keys(options.api_keys)
        self._started = int(time.time())
        self._prompter = Prompter(model, options)
        dialects = _dialects(model, options, store)
        self._reader = BodyReader(options, [dialect.BODY for dialect in dialects])
        answering = Answering(self._reader, Planner(model, options), bridge, admission)

        gets: dict[str, _Route] = {
            "/health": self._health,
            "/live": self._live,
            "/version": self._version,
            "/metrics": self._exposition,
            "/v1/models": self._models,
            _ONE_MODEL: self._one_model,
        }
        convert = answering.convert
        posts: dict[str, _Route] = {
            "/tokenize": partial(convert, TokenizeBody, partial(tokenize, model, self._prompter)),
            "/detokenize": partial(convert, DetokenizeBody, partial(detokenize, model)),
            f"{Messages.PATH}/count_tokens": partial(convert, MessagesBody, self._count_tokens),
        }
        for dialect in dialects:
            many = isinstance(dialect, Completions)
            posts[dialect.PATH] = partial(answering.generate, dialect)
            posts[f"{dialect.PATH}/render"] = partial(answering.render, dialect, many=many)
        self._table = {path: ("GET", route) for path, route in gets.items()}
        self._table |= {path: ("POST", route) for path, route in posts.items()}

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
        except Exception as fault:
            error = as_api_error(fault, exchange.id)
        if exchange.has_begun:
            await exchange.write(error.last_events)
        else:
            dialect = Messages if exchange.path.startswith(Messages.PATH) else Dialect
            await exchange.send(dialect.error_body(error), status=error.status)
        return error.status

    def _route(self, exchange: Exchange) -> _Route:
        path = _ONE_MODEL if exchange.path.startswith(_ONE_MODEL) else exchange.path
        if path not in _NEED_NO_KEY:
            self._keys.check(exchange.headers)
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

    def _count_tokens(self, body: MessagesBody) -> dict[str, int]:
        return {"input_tokens": len(self._prompter.conversation(body.conversation()).token_ids)}


def _dialects(model: Model, options: ServerOptions, store: Store) -> list[Dialect[Any]]:
    """Chat parses only what a flag names. The others choose from the model where none does."""
    choose = partial(choose_syntaxes, model.tokenizer, options.chat_template)
    calls, thoughts = options.tool_call_parser, options.reasoning_parser
    named, found = choose(calls, thoughts), choose(calls or AUTO, thoughts or AUTO)
    _log.info("parsers for %s: %s", Chat.PATH, named)
    _log.info("parsers for %s and %s: %s", Responses.PATH, Messages.PATH, found)
    return [
        Completions(model, options, named),
        Chat(model, options, named),
        Responses(model, options, found, store),
        Messages(model, options, found),
    ]
