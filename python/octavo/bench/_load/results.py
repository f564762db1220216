"""The figures of a run, and the file that keeps them."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from octavo._files import write_whole

FORMAT_VERSION = 1

_Amount = Annotated[float, Meta(ge=0)]


class Spread(Struct):
    """In milliseconds."""

    mean: _Amount
    median: _Amount
    p99: _Amount
    max: _Amount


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

    def figure(self, field: str) -> float:
        """By a name such as "goodput" or "ttft.p99". NaN if it was not measured."""
        name, _, part = field.partition(".")
        value = getattr(self, name)
        return math.nan if value is None else float(getattr(value, part) if part else value)


class Result(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    label: str
    settings: dict[str, Any]
    points: Annotated[list[Point], Meta(min_length=1)]


def save(result: Result, path: Path) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def load(path: Path) -> Result:
    try:
        values = json.loads(path.read_bytes())
        version = values.get("format_version") if isinstance(values, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version!r}, not {FORMAT_VERSION}")
        return msgspec.convert(values, Result)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a result of `octavo bench serve`: {error}") from None


def table(result: Result) -> str:
    latencies = [
        ("TTFT p50", "ttft", "median"),
        ("TTFT p99", "ttft", "p99"),
        ("ITL p50", "itl", "median"),
        ("ITL p99", "itl", "p99"),
        ("ITL max", "itl", "max"),  # A rare stall hides from any percentile.
    ]
    if any(point.disturbance_ttft for point in result.points):
        latencies.append(("long TTFT p50", "disturbance_ttft", "median"))
    rows = [["rate", "clients", "ok", "failed", "req/s", "goodput", "out tok/s", "all tok/s"]]
    rows[0] += [heading for heading, _, _ in latencies]
    for point in result.points:
        row = [
            "inf" if point.request_rate is None else f"{point.request_rate:g}",
            str(point.max_concurrency or "-"),
            str(point.completed),
            str(point.failed),
            f"{point.requests_per_second:,.2f}",
            f"{point.goodput:,.2f}",
            f"{point.output_tokens_per_second:,.1f}",
            f"{point.total_tokens_per_second:,.1f}",
        ]
        for _, name, statistic in latencies:
            spread = getattr(point, name)
            row.append(f"{getattr(spread, statistic):,.1f}" if spread else "-")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([f"{result.label} (latencies in ms)", *lines])
