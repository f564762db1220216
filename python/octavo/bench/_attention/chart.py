"""A report as a chart of each peer's time over Octavo's. Needs matplotlib."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from octavo.bench._pictures import save_picture

_COLOURS = {"FlashInfer": "tab:blue", "cuDNN": "tab:orange"}


def draw(report: dict[str, Any], path: Path) -> None:
    results, peers = report["results"], report["peers"]
    figure = Figure(figsize=(7, 1.5 + 0.35 * len(results)), layout="constrained")
    panel = figure.add_subplot(
        title=f"{report['device']}: {report['kv_cache_dtype']} cache, {report['math']} math",
        xlabel="the peer's time over Octavo's; left of the line, the peer is faster",
    )
    height = 0.8 / len(peers)
    for number, (name, version) in enumerate(peers.items()):
        ratios = [r["peers"][name].get("time_us", math.nan) / r["time_us"] for r in results]
        rows = [row - 0.4 + (number + 0.5) * height for row in range(len(results))]
        bars = panel.barh(rows, ratios, height, color=_COLOURS[name], label=f"{name} {version}")
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_yticks(range(len(results)), [r["name"].replace("$", r"\$") for r in results])
    panel.set_ylim(len(results) - 0.5, -0.5)
    panel.margins(x=0.08)
    figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
    save_picture(figure, path, dpi=100)
