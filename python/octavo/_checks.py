"""Checks of the values that users pass. Each returns the value as a plain Python type."""

import contextlib
import numbers
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

INT32_MAX = 2**31 - 1


class BadInput(ValueError):
    """The caller's mistake. The server takes any other ValueError for a fault of its own."""


def reject(name: str, expected: str, value: object) -> NoReturn:
    shown = " ".join(reprlib.repr(value).split())
    raise BadInput(f"{name} must be {expected}, not {shown}")


def integer(name: str, value: object, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        reject(name, "an integer", value)
    whole = int(value)
    if least is not None and whole < least:
        reject(name, f"at least {least}", value)
    if most is not None and whole > most:
        reject(name, f"at most {most}", value)
    return whole


def real(name: str, value: object, expected: str, holds: Callable[[float], bool]) -> float:
    """`holds` is made of comparisons, so that NaN fails it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # An integer can be too large for a float.
            if holds(float(value)):
                return float(value)
    reject(name, expected, value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        reject(name, "True or False", value)
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        reject(name, f"one of {', '.join(choices)}", value)
    return value


def token_ids(name: str, value: Any) -> list[int]:
    """Takes any sequence of integers, such as a NumPy array."""
    try:
        return list(map(operator.index, value))
    except TypeError:
        reject(name, "a list of token ids", value)


def in_vocabulary(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise BadInput(
                f"{name} holds token id {token}, but the model's ids run from 0 to {vocab_size - 1}"
            )
