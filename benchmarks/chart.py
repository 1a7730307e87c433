"""The ratios to the fastest peers that docs/performance.md shows, as bars."""

from __future__ import annotations

import re

from matplotlib.figure import Figure

from benchmarks.tables import PAGE

_WIN, _LOSS = "#2a7ab0", "#c8553d"


def draw() -> None:
    speed = PAGE.read_text().partition("\n## Speed\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (\S+) \|.*?\| ([\d.]+)× \|", speed, re.MULTILINE)
    names, ratios = [name for name, _ in rows], [float(ratio) for _, ratio in rows]
    figure = Figure(figsize=(7, 0.9 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        names,
        [ratio - 1 for ratio in ratios],
        left=1,
        color=[_WIN if ratio >= 1 else _LOSS for ratio in ratios],
    )
    for row, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.2f}×", va="center", fontsize=8)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="the fastest peer's time ÷ pullback's")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set(xlim=(min(0.5, *ratios), 1.6 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.minorticks_off()
    figure.savefig(PAGE.parent / "images" / "speed.png", dpi=120)
