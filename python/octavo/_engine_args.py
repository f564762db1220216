"""`EngineArgs`: an engine's options, as an object and as a script's flags."""

import argparse
import os
from typing import Any, TypeVar

from octavo._cli.flags import add_option_flags, engine_options
from octavo._options import EngineOptions

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)
_Args = TypeVar("_Args", bound="EngineArgs")


class EngineArgs(EngineOptions):
    """Takes what `LLM` takes. Each option is then an attribute."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(**vars(EngineOptions.from_keywords(model, options)))

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """`LLM(**vars(parser.parse_args()))` takes what these flags give."""
        parser.add_argument("--model", help="a hub name or a folder")
        add_option_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls: type[_Args], args: argparse.Namespace) -> _Args:
        return cls(**vars(engine_options(args)))


class AsyncEngineArgs(EngineArgs):
    """The same, by the name that vLLM's `AsyncLLM` knows."""
