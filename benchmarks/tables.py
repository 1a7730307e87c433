"""Markdown tables, and their places in docs/performance.md."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A line at a time, as the rows come. A column whose name ends in `:` is aligned right."""
    yield _line(name.removesuffix(":") for name in columns)
    yield _line("--:" if name.endswith(":") else "---" for name in columns)
    yield from map(_line, rows)


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def geometric_means(ratios: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Of the ratios in each group."""
    groups = defaultdict(list)
    for group, ratio in ratios:
        groups[group].append(ratio)
    return {group: statistics.geometric_mean(each) for group, each in groups.items()}


def publish(section: str, lines: Sequence[str]) -> None:
    """Replace what stands between the section's two markers."""
    start, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
    before, _, after = re.split(f"{start}(.*){end}", PAGE.read_text(), flags=re.DOTALL)
    PAGE.write_text("\n".join([before + start, *lines, "", end + after]))
