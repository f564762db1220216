"""The server's CORS flags."""

import argparse
import contextlib
import json
import re
from typing import Any

from octavo._server.options import ServerOptions

_TOKEN = r"[\w!#$%&'*+.^`|~-]+"
_LISTS = {
    # name: what its entries match, an example, and its default in words
    "origins": (r"\*|null|[A-Za-z][\w+.-]*://[^/\s*,]+", "https://example.com:3000", "none"),
    "methods": (_TOKEN, "POST", "all"),
    "headers": (_TOKEN, "Authorization", "all"),
}


def add_cors_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("CORS", "A list is several words, or JSON; * allows all.")
    for name, (_, example, default) in _LISTS.items():
        group.add_argument(
            f"--allowed-{name}",
            nargs="+",
            default=getattr(ServerOptions, f"allowed_{name}"),
            metavar=name[:-1].upper(),
            help=f"that web pages may use, such as {example} (default: {default})",
        )
    group.add_argument(
        "--allow-credentials",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="let those pages send cookies and client certificates",
    )


def cors_options(args: argparse.Namespace) -> dict[str, Any]:
    """Arguments of `ServerOptions`. An entry that no browser could ever match is refused."""
    options = {"allow_credentials": args.allow_credentials}
    for name, (pattern, example, _) in _LISTS.items():
        entries = [entry for word in getattr(args, f"allowed_{name}") for entry in _entries(word)]
        for entry in entries:
            if not (isinstance(entry, str) and re.fullmatch(pattern, entry, re.ASCII)):
                raise ValueError(
                    f"--allowed-{name}: {entry!r} is neither * nor like {example}; "
                    "give several words, or a JSON list of strings"
                )
        options[f"allowed_{name}"] = tuple(entries)
    return options


def _entries(word: str) -> list[object]:
    with contextlib.suppress(ValueError):
        if isinstance(listed := json.loads(word), list):
            return listed
    return [word]
