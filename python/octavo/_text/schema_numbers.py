"""A schema's numbers that are too large for llguidance to hold exactly."""

import math
from decimal import Decimal
from typing import Any, TypeGuard

from octavo._checks import BadInput
from octavo._text.schema_facts import Schema

# llguidance holds every number as a double, and an integer's bounds in 64 bits.
_EXACT = 2**53
_LARGEST = 2**63 - 1024


def check_constants(node: Schema) -> None:
    unseen = [node.get("const"), node.get("enum")]
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
            raise BadInput(
                f"the schema's constant {str(value)[:100]} is past 2^53, and would be rounded; "
                "make it a string"
            )


def fit_bounds(node: Schema) -> None:
    """A large bound moves inwards to the next double, so that whatever it allows is valid."""
    is_integer = node.get("type") == "integer"
    for sign, closed, open_ in (
        (1, "maximum", "exclusiveMaximum"),
        (-1, "minimum", "exclusiveMinimum"),
    ):
        if _is_large(node.get(open_)):
            inside, own = int(node.pop(open_)) - sign, node.get(closed)
            node[closed] = sign * min(sign * inside, sign * own) if _is_number(own) else inside
        if _is_large(bound := node.get(closed)):
            if node.get(open_) is True:  # As draft 4 writes it.
                bound = int(bound) - sign
                del node[open_]
            node[closed] = sign * _double_at_most(sign * int(bound), is_integer)
            if sign * node[closed] <= -(10**18):  # llguidance then needs the other bound too.
                node.setdefault("minimum" if sign > 0 else "maximum", -sign * _LARGEST)


def _double_at_most(bound: int, is_integer: bool) -> int:
    """Where fractions are allowed, llguidance goes by a double's shortest spelling."""
    double = float(min(bound, _LARGEST))
    while double > bound or (not is_integer and Decimal(repr(double)) > bound):
        double = math.nextafter(double, -math.inf)
    return int(double)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _is_large(bound: Any) -> TypeGuard[float]:
    return _is_number(bound) and abs(bound) >= _EXACT
