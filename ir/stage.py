"""A stage: a pure graph, and how it meets the caller's memory in one native call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from pullback.ir.errors import ArgumentError
from pullback.ir.graph import Graph
from pullback.ir.sizes import Size
from pullback.ir.types import Shape

Layout: TypeAlias = tuple[int, ...]
"""A dense tensor's axes from outermost to innermost in memory. NHWC storage is (0, 2, 3, 1)."""

Precision: TypeAlias = Literal["fast", "exact"]


@dataclass(frozen=True)
class Options:
    """What the user allows a backend to trade for speed. A backend may use none of it."""

    precision: Precision = "fast"
    """Under "exact", a contraction adds up the very products that define it."""
    tune: bool = False
    """Whether to time several schedules, which costs compile time and the same bits everywhere."""
    tf32_matmul: bool = False
    """Whether float32 factors may be rounded to TF32, unless `precision` is "exact"."""
    tf32_convolution: bool = False
    """The same for contractions over windows, for which torch has a switch of its own."""

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise ArgumentError(f"precision: expected 'fast' or 'exact', got {self.precision!r}")
        if not isinstance(self.tune, bool):
            raise ArgumentError(f"tune: expected True or False, got {self.tune!r}")


DEFAULTS = Options()


@dataclass(frozen=True)
class Stage:
    """What a backend compiles.

    A call passes one address per input, then one per output that is not an update.
    """

    graph: Graph
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]
    updates: Mapping[int, int] = field(default_factory=dict)
    """For each output that is new state, the input that it overwrites."""
    alarms: tuple[int, ...] = ()
    """The outputs that are error flags: int64 scalars, each followed by the offending value.

    If any is not negative, no update may be written.
    """
    typical_sizes: Mapping[str, int] = field(default_factory=dict)
    """Every named size, in the order a call passes them, with the value to tune for."""
    options: Options = DEFAULTS
    frozen: tuple[int, ...] = ()
    """The inputs that keep their values from call to call, until `Executable.refresh`.

    A backend may keep whatever it computes from these and from constants.
    """

    @property
    def results(self) -> list[int]:
        """The outputs that get an address of their own."""
        return [i for i in range(len(self.graph.outputs)) if i not in self.updates]


def row_major(rank: int) -> Layout:
    return tuple(range(rank))


def strides(shape: Shape, layout: Layout) -> tuple[Size, ...]:
    """Each axis's stride, in elements."""
    result: list[Size] = [1] * len(shape)
    step: Size = 1
    for axis in reversed(layout):
        result[axis] = step
        step = step * shape[axis]
    return tuple(result)
