"""The routes, and what they all share: CORS, keys, errors and the log."""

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
from octavo._server.cors import Cors, is_preflight
from octavo._server.dialects.chat import Chat
from octavo._server.dialects.completions import Completions
from octavo._server.dialects.dialect import Dialect
from octavo._server.dialects.messages import Messages
from octavo._server.dialects.messages.body import MessagesBody
from octavo._server.dialects.responses import Responses
from octavo._server.dialects.responses.store import Store
from octavo._server.exchange import Exchange
from octavo._server.metrics import Metrics
from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError, as_api_error
from octavo._server.protocol.planner import Planner
from octavo._server.protocol.prompter import Prompter
from octavo._server.protocol.reading import BodyReader
from octavo._server.protocol.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from octavo._server.request_log import RequestLog

_log = logging.getLogger("octavo")
_Route = Callable[[Exchange], Awaitable[None]]

_PROBES = ("/health", "/live", "/version", "/metrics")
"""These need no key."""
_MODELS = "/v1/models/"
_ONE_MODEL = f"{_MODELS}NAME"


class Routes:
    def __init__(
        self,
        model: Model,
        options: ServerOptions,
        bridge: Bridge,
        admission: Admission,
        store: Store,
        metrics: Metrics,
        read_metrics: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._model = model
        self._options = options
        self._bridge = bridge
        self._admission = admission
        self._metrics = metrics
        self._read_metrics = read_metrics
        self._cors = Cors(options)
        self._keys = Keys(options.api_keys)
        self._started = int(time.time())
        self._prompter = Prompter(model, options)
        dialects = _dialects(model, options, store)
        bodies = [dialect.BODY for dialect in dialects]
        self._reader = BodyReader(options, bodies)
        self._request_log = RequestLog(options, [*bodies, TokenizeBody, DetokenizeBody])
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
        if self._name(exchange.path) is None:
            exchange.path = self._without_root(exchange.path)
        name, is_complete = self._name(exchange.path), False
        try:
            with contextlib.suppress(ConnectionError):
                await self._respond(exchange, name)
                is_complete = True
        finally:
            error, is_probe = exchange.error, name in _PROBES
            if error is not None and not (is_probe and error.status == 503):
                self._metrics.errors[error.status, error.reason] += 1
            if error is not None or not (is_probe and is_complete):  # Probes would drown the log.
                self._request_log.write(exchange, name, is_complete=is_complete)

    def _name(self, path: str) -> str | None:
        """Its route's key in the table."""
        name = _ONE_MODEL if path.startswith(_MODELS) else path
        return name if name in self._table else None

    def _without_root(self, path: str) -> str:
        root = self._options.root_path
        return path.removeprefix(root) if path.startswith(f"{root}/") else path

    async def _respond(self, exchange: Exchange, name: str | None) -> None:
        try:
            exchange.response_headers |= self._cors.response_headers(exchange.headers)
            return await self._route(exchange, name)(exchange)
        except ConnectionError:
            raise
        except Exception as fault:
            exchange.error = error = as_api_error(fault, exchange.id)
        if exchange.has_begun:
            await exchange.write(error.last_events)
        else:
            dialect = Messages if exchange.path.startswith(Messages.PATH) else Dialect
            await exchange.send(dialect.error_body(error), status=error.status)

    def _route(self, exchange: Exchange, name: str | None) -> _Route:
        if is_preflight(exchange.method, exchange.headers):  # A browser sends no key with one.
            return self._preflight
        if name not in _PROBES:
            self._keys.check(exchange.headers)
        if name is None:
            raise ApiError(404, f"there is no route {exchange.path[:100]}")
        method, route = self._table[name]
        if exchange.method != method and (exchange.method, method) != ("HEAD", "GET"):
            raise ApiError(405, f"{name} takes {method}, not {exchange.method}")
        return route

    async def _preflight(self, exchange: Exchange) -> None:
        exchange.response_headers |= self._cors.preflight_headers(exchange.headers)
        await exchange.send(content_type="text/plain")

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
        name = exchange.path.removeprefix(_MODELS)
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
