"""The options by which the commands choose what to train, and their account of the choice."""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from pullback.compiler.training.choice import stored_names
from pullback.compiler.training.model import Model

_MOST_GROUPS = 8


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
    print(f"  trained: {_summary(trained)}")
    if weights := [name for name in frozen if name in model.weights]:
        print(f"  frozen:  {_summary(weights)}")
    if constants := [name for name in frozen if name not in model.weights]:
        print(f"  frozen by default: {_summary(constants)}")


def _summary(names: Iterable[str]) -> str:
    """Those that differ only in numbers are one pattern. The rarest come first."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "*", name)].append(name)
    ranked = sorted(groups.items(), key=lambda group: len(group[1]))
    shown = [f"{key} ({len(x)})" if x[1:] else x[0] for key, x in ranked[:_MOST_GROUPS]]
    more = sum(len(x) for _, x in ranked[_MOST_GROUPS:])
    return ", ".join(shown) + (f" and {more} more" if more else "")
