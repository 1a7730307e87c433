"""The options by which the commands choose what to train, and their account of the choice."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from pullback.compiler.training.choice import stored_names
from pullback.compiler.training.model import Model

Names: TypeAlias = list[list[str]]
"""Each is cut into text and numbers, in turn."""

_WIDTH = 100


def add_choice_options(parser: argparse._ActionsContainer) -> None:
    for flag, text in (
        (
            "--wrt",
            "differentiate by these names, or patterns such as 'fc.*' (default: every weight)",
        ),
        ("--freeze", "but not by these"),
    ):
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="NAME", help=text)


def print_choice(model: Model, trained: Collection[str]) -> None:
    """`model` is as it was imported."""
    floats = [name for name in stored_names(model) if model.state[name].tensor.type.is_float]
    frozen = [name for name in floats if name not in trained]
    lines = {
        "trained:": trained,
        "frozen: ": [name for name in frozen if name in model.weights],
        "frozen by default:": [name for name in frozen if name not in model.weights],
    }
    for title, names in lines.items():
        own, everything = ([model.old_names.get(x, x) for x in xs] for xs in (names, floats))
        if patterns := _summary(own, everything):
            line = f"  {title} {', '.join(patterns)}"
            print(line if len(line) <= _WIDTH else "\n    ".join([f"  {title.strip()}", *patterns]))


def _summary(names: Iterable[str], everything: Iterable[str]) -> list[str]:
    """Those that differ only in numbers are one pattern."""
    own = [re.split(r"(\d+)", name) for name in names]
    others = [re.split(r"(\d+)", name) for name in {*everything} - {*map("".join, own)}]
    found = (x for group in _grouped(own, slice(None, None, 2)) for x in _patterns(group, others))
    return [f"{text} ({count})" if count > 1 else text for text, count in found]


def _patterns(group: Names, others: Names) -> Iterator[tuple[str, int]]:
    """Each with the number of names that it stands for. It fits none of the `others`."""
    varying = [i for i, parts in enumerate(zip(*group, strict=True)) if len(set(parts)) > 1]

    def starred(name: list[str]) -> list[str]:
        return ["*" if i in varying else part for i, part in enumerate(name)]

    if (pattern := starred(group[0])) not in map(starred, others):
        yield "".join(pattern), len(group)
        return
    for part in _grouped(group, slice(varying[0] + 1)):
        yield from _patterns(part, others)


def _grouped(names: Names, by: slice) -> Iterable[Names]:
    groups = defaultdict(list)
    for name in names:
        groups[tuple(name[by])].append(name)
    return groups.values()
