"""The engine's options as command-line flags."""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

from octavo._options import EngineOptions, Option

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmM]?)")
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}

MODEL_FLAGS = (
    "tokenizer",
    "revision",
    "tokenizer_revision",
    "download_dir",
    "device",
    "dtype",
    "hf_overrides",
    "max_model_len",
    "trust_remote_code",
)
"""For a command that runs a model without an engine."""


def add_engine_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    add_option_flags(parser, only)


def add_option_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("engine")
    for name, option in EngineOptions.described().items():
        if only is None or name in only:
            group.add_argument(f"--{name.replace('_', '-')}", help=option.help, **_parsing(option))


def engine_options(args: argparse.Namespace, **defaults: Any) -> EngineOptions:
    """`defaults` are a command's own, for flags that were not given."""
    flags = {name: getattr(args, name, None) for name in EngineOptions.described()}
    given = {name: value for name, value in flags.items() if value is not None}
    return EngineOptions.from_keywords(args.model, defaults | given)


def count(text: str) -> int:
    """A positive whole number, perhaps with a suffix: 32k is 32,000 and 32K is 32,768."""
    match = _SIZE.fullmatch(text)
    value = Decimal(match[1]) * _MULTIPLES[match[2]] if match else 0
    if value < 1 or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 512, 32k or 32K")
    return int(value)


def length(text: str) -> int | str:
    return "auto" if text in ("auto", "-1") else count(text)


def positive(text: str) -> float:
    """A number above 0, which may be inf."""
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def output_file(text: str) -> Path:
    """Checked now, so that a long run is not lost at its end."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written; name a file in a folder")
    return path


def json_object(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def _parsing(option: Option) -> dict[str, Any]:
    if option.choices:
        return {"choices": option.choices}
    by_kind: dict[str, dict[str, Any]] = {
        "flag": {"action": argparse.BooleanOptionalAction},
        "count": {"type": count, "metavar": "N"},
        "length": {"type": length, "metavar": "N"},
        "integer": {"type": int, "metavar": "N"},
        "share": {"type": float, "metavar": "SHARE"},
        "ms": {"type": positive, "metavar": "MS"},
        "seconds": {"type": positive, "metavar": "S"},
        "gib": {"type": non_negative, "metavar": "GIB"},
        "object": {"type": json_object, "metavar": "JSON"},
        "file": {"metavar": "FILE"},
        "folder": {"metavar": "DIR"},
        "layers": {"nargs": "+", "metavar": "LAYER"},
    }
    return by_kind.get(option.kind, {"metavar": "NAME"})
