"""The figures of a run, and the file that keeps them."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from octavo._files import write_whole

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # Version 1 lacks only `Point.conversations`.

_Amount = Annotated[float, Meta(ge=0)]


class Spread(Struct):
    """In milliseconds."""

    mean: _Amount
    median: _Amount
    p99: _Amount
    max: _Amount


class Turns(Struct, kw_only=True):
    """The successful requests at some places in their conversations."""

    completed: int
    input_tokens: int
    cached_percent: _Amount | None
    """Of `input_tokens`. None if no reply counted cached tokens."""
    ttft: Spread | None


class Conversations(Struct):
    by_turn: Annotated[list[Turns], Meta(min_length=1)]
    later: Turns
    """All but the first turns, together."""

    @property
    def first(self) -> Turns:
        return self.by_turn[0]


class Point(Struct, kw_only=True):
    """One level of load. A spread is None where there was nothing to measure."""

    request_rate: _Amount | None
    """None is all at once."""
    max_concurrency: int | None
    completed: int
    failed: int
    first_error: str | None
    seconds: _Amount
    input_tokens: int
    output_tokens: int
    requests_per_second: _Amount
    output_tokens_per_second: _Amount
    total_tokens_per_second: _Amount
    goodput: _Amount
    """Requests a second that met every objective."""
    ttft: Spread | None
    itl: Spread | None
    tpot: Spread | None
    e2el: Spread | None
    disturbance_ttft: Spread | None
    conversations: Conversations | None = None
    """Of the agents workload."""

    def figure(self, field: str) -> float:
        return figure_of(self, field)


class Result(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    label: str
    settings: dict[str, Any]
    points: Annotated[list[Point], Meta(min_length=1)]


def figure_of(figures: Point | Turns, field: str) -> float:
    """By a name such as "goodput" or "ttft.p99". NaN if it was not measured."""
    value: Any = figures
    for name in field.split("."):
        if (value := getattr(value, name)) is None:
            return math.nan
    return float(value)


def save(result: Result, path: Path) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def load(path: Path) -> Result:
    try:
        values = json.loads(path.read_bytes())
        version = values.get("format_version") if isinstance(values, dict) else None
        if version not in _READABLE_VERSIONS:
            raise ValueError(f"its format_version is {version!r}, not 1 to {FORMAT_VERSION}")
        return msgspec.convert(values | {"format_version": FORMAT_VERSION}, Result)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a result of `octavo bench serve`: {error}") from None
