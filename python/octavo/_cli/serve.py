"""`octavo serve`."""

import argparse
import logging
import os
import socket
from pathlib import Path
from typing import NoReturn

import uvloop

from octavo._cli.flags import add_engine_flags, count, engine_options, positive
from octavo._files import read_utf8
from octavo._model import Model, load_model
from octavo._options import EngineOptions
from octavo._reply.syntaxes import REASONING_PARSERS, TOOL_CALL_PARSERS
from octavo._server.lifecycle import Server, bind
from octavo._server.log import log_without_waiting
from octavo._server.options import ServerOptions
from octavo._sockets import allow_many_sockets
from octavo._stall import DEFAULT_STEP_TIMEOUT
from octavo._text.chat import check_template

_PARSER_DEFAULT = "(default: none in chat, and auto in /v1/responses and /v1/messages)"
_LIMITS = {
    "max_body_bytes": (count, "N", "the largest request body"),
    "max_n": (count, "N", "the most completions of one prompt"),
    "max_queue_len": (count, "N", "the most completions that are waiting, running or being sent"),
    "max_request_memory": (count, "N", "the most bytes of host memory for one request"),
    "max_queue_memory": (count, "N", "the most bytes of host memory for all accepted requests"),
    "max_stored_bytes": (count, "N", "the most bytes of responses kept for previous_response_id"),
    "client_timeout": (positive, "S", "seconds for which a client may neither send nor read"),
    "shutdown_timeout": (positive, "S", "seconds for accepted requests to finish after SIGTERM"),
    "log_interval": (positive, "S", "seconds between lines about load"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("address")
    group.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    group.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 takes a free one")
    add_service_flags(parser)


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    """All but the address."""
    group = parser.add_argument_group("server")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="names for clients (default: MODEL)"
    )
    group.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file, or its text, in place of the model's"
    )
    group.add_argument(
        "--tool-call-parser",
        choices=TOOL_CALL_PARSERS,
        help=f"how the model writes tool calls {_PARSER_DEFAULT}",
    )
    group.add_argument(
        "--enable-auto-tool-choice", action="store_true", help="implied by --tool-call-parser"
    )
    group.add_argument(
        "--reasoning-parser",
        choices=REASONING_PARSERS,
        help=f"how the model marks its reasoning {_PARSER_DEFAULT}",
    )
    group.add_argument(
        "--stream-tool-arguments",
        action="store_true",
        help="in chat, send hermes and llama3_json calls as they are written, and not whole",
    )
    group.add_argument(
        "--strict-fields", action="store_true", help="refuse a request with an unknown field"
    )
    group.add_argument(
        "--special-tokens-in-messages",
        action="store_true",
        help="read a special token's name in a message as that token; only for trusted clients",
    )
    group.add_argument(
        "--health-ignores-load", action="store_true", help="/health stays 200 with a full queue"
    )
    group.add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="clients must send one of these (default: $VLLM_API_KEY, if it is set)",
    )
    for name, (kind, metavar, meaning) in _LIMITS.items():
        default = getattr(ServerOptions, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            default=default,
            metavar=metavar,
            help=f"{meaning} (default: {default})",
        )
    add_engine_flags(parser)


def server_options(args: argparse.Namespace, engine: EngineOptions) -> ServerOptions:
    if args.enable_auto_tool_choice and args.tool_call_parser is None:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser")
    if args.max_request_memory > args.max_queue_memory:
        raise ValueError("--max-request-memory is more than --max-queue-memory; raise the latter")
    return ServerOptions(
        model_names=args.served_model_name or [args.model],
        model_root=args.model,
        seed=engine.seed,
        chat_template=None if args.chat_template is None else _template(args.chat_template),
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        stream_tool_arguments=args.stream_tool_arguments,
        strict_fields=args.strict_fields,
        special_tokens_in_messages=args.special_tokens_in_messages,
        api_keys=_keys(args.api_key),
        health_ignores_load=args.health_ignores_load,
        step_timeout=engine.step_timeout or DEFAULT_STEP_TIMEOUT,
        **{name: getattr(args, name) for name in _LIMITS},
    )


def run(args: argparse.Namespace) -> int:
    engine = engine_options(args)
    options = server_options(args, engine)
    allow_many_sockets()
    with bind(args.host, args.port) as listener:
        return uvloop.run(_serve_and_exit(load_model(engine), options, listener))


async def _serve_and_exit(model: Model, options: ServerOptions, port: socket.socket) -> NoReturn:
    """A tidy exit would wait for the engine's step and for the tokenizer, perhaps for ever."""
    log_without_waiting()
    status = await Server(model, options).serve(port)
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


def _template(file_or_text: str) -> str:
    is_text = "{{" in file_or_text or "{%" in file_or_text
    if not is_text and not Path(file_or_text).is_file():
        raise FileNotFoundError(f"--chat-template: there is no file {file_or_text!r}")
    try:
        source = file_or_text if is_text else read_utf8(Path(file_or_text))
    except ValueError as error:
        raise ValueError(f"--chat-template: {error}") from None
    check_template(source, "--chat-template" if is_text else f"--chat-template {file_or_text}")
    return source
