"""`octavo serve`."""

import argparse
import dataclasses
import logging
import os
import socket
import ssl
from typing import NoReturn

import uvloop

from octavo._cli.answer_flags import Limits, add_answer_flags, add_limits, answer_options
from octavo._cli.cors import add_cors_flags, cors_options
from octavo._cli.flags import add_engine_flags, count, engine_options, non_negative, positive
from octavo._cli.tls import add_tls_flags, tls_context
from octavo._model import Model, load_model
from octavo._options import EngineOptions
from octavo._server.lifecycle import Server, bind
from octavo._server.log import flush_log, start_server_log
from octavo._server.options import ServerOptions
from octavo._sockets import allow_many_sockets
from octavo._stall import DEFAULT_STEP_TIMEOUT

_SWITCHES = {
    "stream-tool-arguments": "in chat, send hermes and llama3_json calls as they are written",
    "health-ignores-load": "/health stays 200 with a full queue",
    "disable-log-stats": "leave the lines about load out of the log",
    "enable-request-id-headers": "always so: every response has X-Request-Id",
}
_LIMITS: Limits = {
    "max_stored_bytes": (count, "N", "the most bytes of responses kept for previous_response_id"),
    "client_timeout": (positive, "S", "seconds for which a client may neither send nor read"),
    "shutdown_timeout": (non_negative, "S", "seconds for accepted requests to end after SIGTERM"),
    "log_interval": (positive, "S", "seconds between lines about load"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("address")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 takes a free one")
    add_tls_flags(parser)
    add_service_flags(parser)
    parser.set_defaults(start_log=start_server_log)


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    """All but the address and TLS."""
    group = parser.add_argument_group("server")
    group.add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="clients must send one of these (default: $VLLM_API_KEY, if it is set)",
    )
    group.add_argument(
        "--root-path",
        default="",
        metavar="PATH",
        help="a proxy's prefix, such as /llm; routes answer with it and without it",
    )
    for name, meaning in _SWITCHES.items():
        group.add_argument(f"--{name}", action="store_true", help=meaning)
    add_limits(group, _LIMITS)
    add_cors_flags(parser)
    add_answer_flags(parser)
    add_engine_flags(parser)


def server_options(args: argparse.Namespace, engine: EngineOptions) -> ServerOptions:
    return dataclasses.replace(
        answer_options(args, engine),
        api_keys=_keys(args.api_key),
        root_path=f"/{args.root_path.strip('/')}".rstrip("/"),
        stream_tool_arguments=args.stream_tool_arguments,
        health_ignores_load=args.health_ignores_load,
        log_stats=not args.disable_log_stats,
        step_timeout=engine.step_timeout or DEFAULT_STEP_TIMEOUT,
        **{name: getattr(args, name) for name in _LIMITS},
        **cors_options(args),
    )


def run(args: argparse.Namespace) -> int:
    engine = engine_options(args)
    options, tls = server_options(args, engine), tls_context(args)
    allow_many_sockets()
    start_server_log()
    try:
        with bind(args.host, args.port) as listener:
            return uvloop.run(_serve_and_exit(load_model(engine), options, listener, tls))
    finally:
        flush_log()  # So that an error is the last line.


async def _serve_and_exit(
    model: Model, options: ServerOptions, port: socket.socket, tls: ssl.SSLContext | None
) -> NoReturn:
    """A tidy exit would wait for the engine's step and for the tokenizer, perhaps for ever."""
    status = await Server(model, options).serve(port, tls)
    logging.shutdown()
    os._exit(status)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _keys(given: list[str] | None) -> list[str]:
    keys = given or ([key] if (key := os.environ.get("VLLM_API_KEY")) else [])
    if not all(key.strip() for key in keys):
        raise ValueError("--api-key is empty; give a key, or leave it out")
    return [key.strip() for key in keys]
