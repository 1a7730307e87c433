"""A progress bar for compilations that take a while. It shows only on a terminal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 2.0
"""The seconds before the bar appears."""


def tracked(kernels: Iterable[T], count: int) -> list[T]:
    """The kernels, each counted once it is built."""
    # Not at the top: a machine that only runs saved code need not have it.
    from tqdm import tqdm

    label = "pullback: compiling"
    return list(
        tqdm(kernels, label, count, leave=False, unit="kernel", delay=PATIENCE, disable=None)
    )
