"""The flags that decide how a request is answered, whether it comes by HTTP or from a file."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

from octavo._cli.flags import count, json_object
from octavo._files import read_utf8
from octavo._options import EngineOptions
from octavo._reply.syntaxes import REASONING_PARSERS, TOOL_CALL_PARSERS
from octavo._server.options import ServerOptions
from octavo._text.chat import check_template

Limits = Mapping[str, tuple[Callable[[str], float], str, str]]
"""By its field of `ServerOptions`: a flag's type, its metavar and its meaning."""

_PARSER_DEFAULT = "(default: none in chat, and auto in /v1/responses and /v1/messages)"
_LIMITS: Limits = {
    "max_body_bytes": (count, "N", "the largest request body"),
    "max_n": (count, "N", "the most completions of one prompt"),
    "max_queue_len": (count, "N", "the most completions that are waiting, running or being sent"),
    "max_request_memory": (count, "N", "the most bytes of host memory for one request"),
    "max_queue_memory": (count, "N", "the most bytes of host memory for all accepted requests"),
}


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="names for clients (default: MODEL)"
    )
    group.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file, or its text, in place of the model's"
    )
    group.add_argument(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="variables for the chat template; a request's own values win",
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
        "--return-tokens-as-token-ids",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="log-probabilities name each token as token_id:N, unless a request says otherwise",
    )
    group.add_argument(
        "--strict-fields", action="store_true", help="refuse a request with an unknown field"
    )
    group.add_argument(
        "--special-tokens-in-messages",
        action="store_true",
        help="read a special token's name in a message as that token; only for trusted clients",
    )
    add_limits(group, _LIMITS)


def add_limits(group: argparse._ArgumentGroup, limits: Limits) -> None:
    for name, (kind, metavar, meaning) in limits.items():
        default = getattr(ServerOptions, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            default=default,
            metavar=metavar,
            help=f"{meaning} (default: {default})",
        )


def answer_options(args: argparse.Namespace, engine: EngineOptions) -> ServerOptions:
    """Options that these flags do not set have their defaults."""
    if args.enable_auto_tool_choice and args.tool_call_parser is None:
        raise ValueError("--enable-auto-tool-choice needs --tool-call-parser")
    if args.max_request_memory > args.max_queue_memory:
        raise ValueError("--max-request-memory is more than --max-queue-memory; raise the latter")
    return ServerOptions(
        model_names=args.served_model_name or [args.model],
        model_root=args.model,
        seed=engine.seed,
        chat_template=None if args.chat_template is None else _template(args.chat_template),
        default_chat_template_kwargs=args.default_chat_template_kwargs or {},
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        return_tokens_as_token_ids=args.return_tokens_as_token_ids,
        strict_fields=args.strict_fields,
        special_tokens_in_messages=args.special_tokens_in_messages,
        **{name: getattr(args, name) for name in _LIMITS},
    )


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
