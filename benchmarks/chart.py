"""The ratios to the fastest peers, as bars."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed import Result

_WIN, _LOSS = "#2a7ab0", "#c8553d"


def draw(results: Sequence[Result], path: Path) -> None:
    ratios = [result.ratio for result in results]
    figure = Figure(figsize=(7, 0.9 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [result.name for result in results],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=[_WIN if ratio >= 1 else _LOSS for ratio in ratios],
    )
    for row, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.2f}×", va="center", fontsize=8)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="the fastest peer's time ÷ pullback's")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set(xlim=(min(0.5, *ratios), 1.6 * max(ratios)), ylim=(len(results) - 0.4, -0.6))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.minorticks_off()
    figure.savefig(path, dpi=120)
