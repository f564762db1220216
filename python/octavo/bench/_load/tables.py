"""A result as text."""

import math
from collections.abc import Mapping

from octavo.bench._load.results import Point, Result

# Each heading's figure, and its format.
_COLUMNS = {
    "ok": ("completed", ".0f"),
    "failed": ("failed", ".0f"),
    "req/s": ("requests_per_second", ",.2f"),
    "goodput": ("goodput", ",.2f"),
    "out tok/s": ("output_tokens_per_second", ",.1f"),
    "all tok/s": ("total_tokens_per_second", ",.1f"),
    "TTFT p50": ("ttft.median", ",.1f"),
    "TTFT p99": ("ttft.p99", ",.1f"),
    "ITL p50": ("itl.median", ",.1f"),
    "ITL p99": ("itl.p99", ",.1f"),
    "ITL max": ("itl.max", ",.1f"),  # A rare stall hides from any percentile.
}
_DISTURBANCES = {"long TTFT p50": ("disturbance_ttft.median", ",.1f")}
_TURNS = {
    f"{turns} {heading}": (f"conversations.{turns}.{field}", ",.1f")
    for turns in ("first", "later")
    for heading, field in (
        ("TTFT p50", "ttft.median"),
        ("TTFT p99", "ttft.p99"),
        ("cached %", "cached_percent"),
    )
}


def table(result: Result) -> str:
    """Conversations get a second one, which tells first turns from later ones."""
    points = result.points
    disturbed = any(point.disturbance_ttft for point in points)
    lines = _lines(points, _COLUMNS | _DISTURBANCES if disturbed else _COLUMNS)
    if any(point.conversations for point in points):
        lines += ["", *_lines(points, _TURNS)]
    return "\n".join([f"{result.label} (latencies in ms)", *lines])


def _lines(points: list[Point], columns: Mapping[str, tuple[str, str]]) -> list[str]:
    rows = [["rate", "clients", *columns]]
    for point in points:
        rate = "inf" if point.request_rate is None else f"{point.request_rate:g}"
        cells = (_cell(point.figure(field), style) for field, style in columns.values())
        rows.append([rate, str(point.max_concurrency or "-"), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)
