"""What is refused before llguidance sees it. Past these sizes, its time and memory grow fast."""

import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from octavo._checks import BadInput

_MAX_SOURCE_BYTES = 2**19
_MAX_REGEX = 2048
_MAX_ALL_REGEXES = 16384
_MAX_PROPERTIES = 400
_MAX_ALL_PROPERTIES = 5000
_MAX_ALL_REMAINDERS = 2**20

_OF_THE_SAME_VALUE = frozenset({"allOf", "anyOf", "oneOf", "$ref", "patternProperties"})
_OF_ITS_OWN = frozenset(
    {"multipleOf", "properties", "additionalProperties", "items", "prefixItems", "additionalItems"}
)


def check_source(lark: str) -> None:
    check_source_size(len(lark.encode()))


def check_source_size(size: int) -> None:
    _check_size(size, _MAX_SOURCE_BYTES, "bytes in the grammar")


def check_regex(regex: str) -> None:
    _check_size(len(regex), _MAX_REGEX, "characters in one regex")


def checked_text(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"the schema is not valid JSON: {error}") from None
    check_source(text)  # Before the slow part.
    check_schema(schema)
    return text


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def check_schema(schema: Mapping[str, Any]) -> None:
    regexes: set[str] = set()
    if isinstance(style := schema.get("x-guidance"), Mapping):  # Its strings are all regexes.
        regexes.update(value for value in style.values() if isinstance(value, str))
    all_properties = 0
    divisors: set[float] = set()
    for node in _objects(schema):
        if isinstance(target := node.get("$ref"), str) and not target.startswith("#"):
            raise BadInput(
                f"the schema refers to {target[:200]!r}, but nothing outside it is ever fetched; "
                "put that schema under $defs"
            )
        if isinstance(regex := node.get("pattern"), str):
            regexes.add(regex)
        if isinstance(by_regex := node.get("patternProperties"), Mapping):
            regexes.update(by_regex)
        if isinstance(divisor := node.get("multipleOf"), int | float):
            divisors.add(divisor)
        for names in (node.get("properties"), node.get("required")):
            if isinstance(names, Mapping | list):
                _check_size(len(names), _MAX_PROPERTIES, "properties in one object")
                all_properties += len(names) if isinstance(names, Mapping) else 0
    _check_size(all_properties, _MAX_ALL_PROPERTIES, "properties in the schema")
    _check_divisors(divisors, len(divisors) > 1 and any(map(_intersects, _objects(schema))))
    check_regex(max(regexes, key=len, default=""))
    _check_size(sum(map(len, regexes)), _MAX_ALL_REGEXES, "characters in the schema's regexes")


def _intersects(node: Mapping[str, Any]) -> bool:
    """Whether it can put one value under two schemas."""
    ways = len(_OF_THE_SAME_VALUE & node.keys()) + (not _OF_ITS_OWN.isdisjoint(node))
    return ways > 1 or (isinstance(parts := node.get("allOf"), list | tuple) and len(parts) > 1)


def _check_divisors(divisors: Collection[float], may_meet: bool) -> None:
    """Divisors that meet become their least common multiple."""
    wholes = [_without_point(divisor) or 1 for divisor in divisors]
    _check_size(sum(map(_remainders, wholes)), _MAX_ALL_REMAINDERS, "remainders of multipleOf")
    for common in itertools.accumulate(wholes if may_meet else (), math.lcm):
        _check_size(_remainders(common), _MAX_ALL_REMAINDERS, "remainders of combined multipleOf")


def _without_point(divisor: float) -> int:
    """0.25 has as many remainders as 25."""
    exact = Decimal(repr(+divisor))
    return abs(int(exact.scaleb(-min(int(exact.normalize().as_tuple().exponent), 0))))


def _remainders(divisor: int) -> int:
    """About how many llguidance makes a state for. It needs few for a round number."""
    digits = str(divisor)
    leading = digits.rstrip("0")
    return divisor if len(leading) > 2 else int(leading) * int(3 ** (len(digits) - len(leading)))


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
        raise BadInput(f"there are {size} {what}, but the limit is {limit}; make it smaller")
