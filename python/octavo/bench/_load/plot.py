"""Results drawn over each other. matplotlib is imported only when a plot is wanted."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path

from octavo.bench._load.results import Point, Result
from octavo.bench._pictures import save_picture

_PANELS = {
    "output_tokens_per_second": "output tokens/s",
    "ttft.median": "time to first token, median (ms)",
    "ttft.p99": "time to first token, p99 (ms)",
    "goodput": "goodput (requests/s)",
    "itl.median": "time between tokens, median (ms)",
    "itl.p99": "time between tokens, p99 (ms)",
}
_WIDEST_LINEAR_RANGE = 20  # Past it, one overloaded point would flatten all the others.


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    load, load_name = _load_axis([point for result in results for point in result.points])
    figure = Figure(figsize=(13, 7), layout="constrained")
    for number, (field, title) in enumerate(_PANELS.items(), start=1):
        panel = figure.add_subplot(2, 3, number, title=title, xlabel=load_name)
        for result, marker in zip(results, itertools.cycle("os^Dv")):
            points = sorted(result.points, key=operator.attrgetter(load))
            xs, ys = ([point.figure(name) for point in points] for name in (load, field))
            panel.plot(xs, ys, marker=marker, fillstyle="none")
        least, most = panel.dataLim.intervaly
        if "(ms)" in title and 0 < least < most / _WIDEST_LINEAR_RANGE:
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter("{x:,g}")
            panel.yaxis.set_minor_formatter(NullFormatter())
        else:
            panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
        panel.grid(alpha=0.3)
    labels = [result.label.replace("$", r"\$") for result in results]
    figure.legend(panel.lines, labels, loc="outside upper center", ncols=4)
    save_picture(figure, path, dpi=120)


def _load_axis(points: Sequence[Point]) -> tuple[str, str]:
    """What was swept, if every point has it."""
    rates = {point.request_rate for point in points}
    if len(rates) == 1 and all(point.max_concurrency for point in points):
        return "max_concurrency", "concurrent requests"
    if None not in rates:
        return "request_rate", "offered requests/s"
    return "requests_per_second", "completed requests/s"
