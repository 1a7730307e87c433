"""The ratios to the fastest peers that docs/performance.md shows, as charts."""

from __future__ import annotations

import re
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.tables import PAGE

_WIN, _LOSS = "#2a7ab0", "#c8553d"
_IMAGES = PAGE.parent / "images"

# The README's rows: each family with its peers.
_FAMILIES = {
    "step": "Training steps, from an MLP to a transformer (torch)",
    "lm": "Language-model steps (torch)",
    "attention": "Attention (torch's fused kernel)",
    "variant": "Attention of one's own (torch)",
    "own": "Other layers of one's own (torch)",
    "scan": "LSTM, GRU and selective scan (torch)",
    "matmul": "Matrix products (torch)",
    "conv": "Convolutions (torch)",
    "grid": "grid_sample (torch)",
    "deform": "Deformable convolution (torchvision)",
    "tt": "Tensor-train embeddings (torch)",
    "short": "Short calls (torch)",
    "private": "Private steps (Opacus)",
    "infer": "ONNX inference (ONNX Runtime)",
}


def draw() -> None:
    speed = PAGE.read_text().partition("\n## Speed\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (\S+) \|.*?\| ([\d.]+)× \|", speed, re.MULTILINE)
    ratios = {name: float(ratio) for name, ratio in rows}
    _workloads(ratios)
    _families(ratios)


def _workloads(ratios: dict[str, float]) -> None:
    figure, axes = _frame(list(ratios), list(ratios.values()))
    for row, ratio in enumerate(ratios.values()):
        axes.barh(row, ratio - 1, left=1, color=_colour(ratio))
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.2f}×", va="center", fontsize=8)
    figure.savefig(_IMAGES / "speed.png", dpi=120)


def _families(ratios: dict[str, float]) -> None:
    """A dot for each workload, drawn shapes included, and a bar to their geometric mean."""
    figure, axes = _frame(list(_FAMILIES.values()), list(ratios.values()))
    for row, family in enumerate(_FAMILIES):
        members = [ratio for name, ratio in ratios.items() if name.startswith(f"{family}.")]
        mean = geometric_mean(members)
        axes.barh(row, mean - 1, left=1, color=_colour(mean), alpha=0.3)
        axes.scatter(members, [row] * len(members), s=9, c=list(map(_colour, members)))
        axes.text(max(members) * 1.1, row, f"{mean:.1f}×", va="center", fontsize=8)
    figure.savefig(_IMAGES / "families.png", dpi=120)


def _frame(labels: list[str], ratios: list[float]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 0.6 + 0.22 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", xlabel="the fastest peer's time ÷ pullback's")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(min(0.7, 0.9 * min(ratios)), 2 * max(ratios)), ylim=(len(labels) - 0.4, -0.6))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.minorticks_off()
    return figure, axes


def _colour(ratio: float) -> str:
    return _WIN if ratio >= 1 else _LOSS
