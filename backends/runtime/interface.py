"""How a saved program is called: its tensors, its sizes and its assertions."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pullback.ir import Layout, Size, TensorType, trees
from pullback.ir.calls import Assertion
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import row_major


class Role(enum.StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    STATE = "state"
    """Kept in the file: a weight, a moment, a learning rate. The code may overwrite it."""
    FIRST = "first"
    """State that is cleared after a call: whether that was a momentum's first step."""
    KEY = "key"
    """State that grows by one after a call, so that the next draws other random numbers."""
    SECRET = "secret"
    """Drawn from the operating system before a call, and never stored."""
    SUM = "sum"
    """What the micro-batches so far have added up to. It is never stored."""

    @property
    def is_stored(self) -> bool:
        return self in (Role.STATE, Role.FIRST, Role.KEY)


@dataclass(frozen=True)
class Port:
    """One of the addresses that a call passes."""

    name: str
    role: Role
    type: TensorType
    layout: Layout
    is_complex: bool = False
    """Whether its last axis holds the real and the imaginary parts of the model's numbers."""

    @cached_property
    def is_row_major(self) -> bool:
        return self.layout == row_major(self.type.rank)


@dataclass(frozen=True)
class Span:
    """The values of a named size for which the code is right."""

    least: int = 0
    most: int | None = None

    def __contains__(self, value: int) -> bool:
        return self.least <= value and (self.most is None or value <= self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"at least {self.least}"
        return str(self.most) if self.most == self.least else f"from {self.least} to {self.most}"


@dataclass(frozen=True)
class Interface:
    kind: Literal["function", "step"]
    ports: Sequence[Port]
    """In the order of the addresses: inputs, what is held, outputs. The error flags follow."""
    sizes: Mapping[str, Span]
    assertions: Sequence[Assertion]
    positional: Sequence[str]
    """The names of the arguments that may come by position."""
    returns: trees.Structure
    """Its leaves are the outputs, in order, among `constant_results`."""
    constant_results: Mapping[int, str | None] = field(default_factory=dict)
    constant_arguments: Mapping[str, str] = field(default_factory=dict)
    """The `repr` of each argument that was compiled in."""
    state_dict: Mapping[str, str] = field(default_factory=dict)
    """For each key of the model's `state_dict()`, its port. Tied parameters share one."""
    hyperparameters: Sequence[Mapping[str, str]] = ()
    """For each of the optimizer's groups, the port of each of its settings."""
    privacy: Mapping[str, Any] | None = None
    """The arguments of `Privacy`, and the `ledger` of the steps before it was saved."""
    counts: Sequence[Size] = ()
    """The elements of its largest tensors, inner ones included."""

    def __post_init__(self) -> None:
        # safetensors has a name of its own.
        stored = ["__metadata__", *(port.name for port in self.stored)]
        for names in ([port.name for port in self.having(Role.INPUT)], stored):
            for name, count in Counter(names).items():
                if count > 1:
                    raise UnsupportedError(f"expected a name for each tensor, got {name!r} for two")

    def having(self, role: Role) -> list[Port]:
        return [port for port in self.ports if port.role is role]

    @cached_property
    def settings(self) -> set[str]:
        """The optimizer's ports, which a schedule may change at every step. None is frozen."""
        return {name for group in self.hyperparameters for name in group.values()}

    @property
    def held(self) -> list[Port]:
        """Those that the caller does not give."""
        return [port for port in self.ports if port.role not in (Role.INPUT, Role.OUTPUT)]

    @property
    def stored(self) -> list[Port]:
        return [port for port in self.ports if port.role.is_stored]


PRIVATE_STEPS = "privacy/steps"
"""The port that counts a private step's calls, for its accountant."""
WAITING = "sum/micro_batches"
"""The port that counts the micro-batches that wait. Clearing it discards them."""

ENTRY_POINTS = ("run", "accumulate", "evaluate", "predict")
STAGES = ("run", "accumulate", "finish", "evaluate", "predict")
"""A call runs one. While micro-batches wait, `finish` takes the place of `run`."""
READ_ONLY = ("evaluate", "predict")
