"""The table as Markdown. `python -m octavo._vllm.page FILE` renews the end of that page."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from octavo._files import read_utf8, write_whole
from octavo._vllm import table
from octavo._vllm.rules import RULES, Rule

MARK = "<!-- What follows is made from python/octavo/_vllm/table.py by `make docs`. -->"


def renewed(page: str) -> str:
    return "\n".join([page[: page.index(MARK)] + MARK, *_lines(), ""])


def _lines() -> Iterator[str]:
    yield from _section("Supported", "for", "flags")
    for topic, names in table.SUPPORTED.items():
        yield f"| {topic} | {', '.join(f'`--{name}`' for name in names.split())} |"
    pairs = (f"`{other}` is `{flag}`" for other, flag in table.OTHER_NAMES.items())
    yield from ("", f"Other names: {', '.join(pairs)}.")
    yield from _section("Accepted, with no effect", "why", "flags")
    yield from _rows(rule for rule in RULES.values() if not rule.is_refused)
    yield from _section("Refused", "why", "flags (accepted with these values)")
    yield from _rows(rule for rule in RULES.values() if rule.is_refused)


def _section(title: str, left: str, right: str) -> list[str]:
    return ["", f"### {title}", "", f"| {left} | {right} |", "|---|---|"]


def _rows(rules: Iterable[Rule]) -> Iterator[str]:
    for reason, group in itertools.groupby(rules, lambda rule: rule.reason):
        yield f"| {reason} | {', '.join(map(_shown, group))} |"


def _shown(rule: Rule) -> str:
    values = f" ({', '.join(rule.harmless)})" if rule.harmless else ""
    return f"`--{rule.name}`{values}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    write_whole(path, renewed(read_utf8(path)))
