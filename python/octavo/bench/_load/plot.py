"""Results drawn over each other. matplotlib is imported only when a plot is wanted."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from octavo.bench._load.results import Point, Result, Turns, figure_of
from octavo.bench._pictures import save_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {
    "output_tokens_per_second": "output tokens/s",
    "ttft.median": "time to first token, median (ms)",
    "ttft.p99": "time to first token, p99 (ms)",
    "goodput": "goodput (requests/s)",
    "itl.median": "time between tokens, median (ms)",
    "itl.p99": "time between tokens, p99 (ms)",
}
_TURN_PANELS = {
    "ttft.median": "time to first token, median (ms)",
    "ttft.p99": "time to first token, p99 (ms)",
    "cached_percent": "cached share of the prompt (%)",
}
_LATER_TURN_PANELS = {
    "conversations.later.ttft.median": "later turns' time to first token, median (ms)",
    "conversations.later.ttft.p99": "later turns' time to first token, p99 (ms)",
    "output_tokens_per_second": "output tokens/s",
}
_WIDEST_LINEAR_RANGE = 20  # Past it, one overloaded point would flatten all the others.


_Curve = list[tuple[float, Point | Turns]]
"""One result's figures, each at its place on the horizontal axis."""


class _Panel(NamedTuple):
    field: str
    title: str
    axis_name: str
    curves: list[_Curve]


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = _panels(results)
    rows = len(panels) // 3
    figure = Figure(figsize=(13, 3.5 * rows), layout="constrained")
    for number, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, 3, number, title=panel.title, xlabel=panel.axis_name)
        _draw_panel(axes, panel)
    labels = [result.label.replace("$", r"\$") for result in results]
    figure.legend(axes.lines, labels, loc="outside upper center", ncols=4)
    save_picture(figure, path, dpi=120)


def _panels(results: Sequence[Result]) -> list[_Panel]:
    """Figures against load. If all results are of conversations, against the turn first."""
    load, load_name = _load_axis([point for result in results for point in result.points])
    by_load: list[_Curve] = [
        [(point.figure(load), point) for point in sorted(r.points, key=operator.attrgetter(load))]
        for r in results
    ]
    last_levels = [last for result in results if (last := result.points[-1].conversations)]
    if len(last_levels) < len(results):
        return [_Panel(*names, load_name, by_load) for names in _PANELS.items()]

    is_sweep = any(len(result.points) > 1 for result in results)
    turn_name = "turn, at the last level" if is_sweep else "turn"
    by_turn: list[_Curve] = [list(enumerate(last.by_turn, start=1)) for last in last_levels]
    panels = [_Panel(*names, turn_name, by_turn) for names in _TURN_PANELS.items()]
    if is_sweep:
        panels += [_Panel(*names, load_name, by_load) for names in _LATER_TURN_PANELS.items()]
    return panels


def _draw_panel(axes: "Axes", panel: _Panel) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    for curve, marker in zip(panel.curves, itertools.cycle("os^Dv")):
        values = [figure_of(figures, panel.field) for _, figures in curve]
        axes.plot([place for place, _ in curve], values, marker=marker, fillstyle="none")
    if panel.axis_name.startswith("turn"):
        axes.locator_params("x", integer=True)
    least, most = axes.dataLim.intervaly
    if "(ms)" in panel.title and 0 < least < most / _WIDEST_LINEAR_RANGE:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.grid(alpha=0.3)


def _load_axis(points: Sequence[Point]) -> tuple[str, str]:
    """What was swept, if every point has it."""
    rates = {point.request_rate for point in points}
    if len(rates) == 1 and all(point.max_concurrency for point in points):
        return "max_concurrency", "concurrent requests"
    if None not in rates:
        return "request_rate", "offered requests/s"
    return "requests_per_second", "completed requests/s"
