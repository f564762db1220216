"""What is refused before llguidance sees it. Past these sizes, its time and memory grow fast."""

from collections.abc import Iterator, Mapping
from typing import Any

_MAX_SOURCE_BYTES = 2**19
_MAX_REGEX = 2048
_MAX_ALL_REGEXES = 16384
_MAX_PROPERTIES = 400
_MAX_ALL_PROPERTIES = 5000


def check_source(lark: str) -> None:
    _check_size(len(lark.encode()), _MAX_SOURCE_BYTES, "bytes in the grammar")


def check_regex(regex: str) -> None:
    _check_size(len(regex), _MAX_REGEX, "characters in one regex")


def check_schema(schema: Mapping[str, Any]) -> None:
    regexes: set[str] = set()
    if isinstance(style := schema.get("x-guidance"), Mapping):  # Its strings are all regexes.
        regexes.update(value for value in style.values() if isinstance(value, str))
    all_properties = 0
    for node in _objects(schema):
        if isinstance(target := node.get("$ref"), str) and not target.startswith("#"):
            raise ValueError(
                f"the schema refers to {target[:200]!r}, but nothing outside it is ever fetched; "
                "put that schema under $defs"
            )
        if isinstance(regex := node.get("pattern"), str):
            regexes.add(regex)
        if isinstance(by_regex := node.get("patternProperties"), Mapping):
            regexes.update(by_regex)
        for names in (node.get("properties"), node.get("required")):
            if isinstance(names, Mapping | list):
                _check_size(len(names), _MAX_PROPERTIES, "properties in one object")
                all_properties += len(names) if isinstance(names, Mapping) else 0
    _check_size(all_properties, _MAX_ALL_PROPERTIES, "properties in the schema")
    check_regex(max(regexes, key=len, default=""))
    _check_size(sum(map(len, regexes)), _MAX_ALL_REGEXES, "characters in the schema's regexes")


def _objects(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    unseen: list[object] = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, Mapping):
            yield node
            unseen += node.values()
        elif isinstance(node, list | tuple):
            unseen += node


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(f"there are {size} {what}, but the limit is {limit}; make it smaller")
