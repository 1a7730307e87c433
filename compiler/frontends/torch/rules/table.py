"""The table from aten operators to rules.

A rule takes the type that torch infers for the result, then every argument of the operator's
schema, in order and with defaults filled in. Tensors arrive as IR tensors and sizes as IR sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pullback.ir import Tensor, TensorType, as_tensor
from pullback.ir.errors import DTypeError

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By overload, such as "aten::add.Tensor". An in-place operator uses its pure twin's rule."""

DRAWING: set[Rule] = set()
"""The rules that take a random key of their own, before all else."""


@dataclass(frozen=True)
class Mutation:
    """A result, and new values by argument name, for writes that the schema does not declare."""

    result: Tensor
    writes: Mapping[str, Tensor]


def rule(overloads: str) -> Callable[[R], R]:
    """Register a rule for space-separated overloads.

    A rule that returns None hands back its first argument itself, as inactive dropout does.
    """

    def register(function: R) -> R:
        RULES.update({f"aten::{name}": function for name in overloads.split()})
        return function

    return register


def drawing_rule(overloads: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        DRAWING.add(function)
        return rule(overloads)(function)

    return register


def arithmetic(overloads: str, function: Callable[..., Tensor]) -> None:
    """An operator that computes in the dtype of its result."""

    @rule(overloads)
    def _(out: TensorType, *arguments: Any) -> Tensor:
        return function(
            *(as_tensor(x, out.dtype) if isinstance(x, Tensor) else x for x in arguments)
        )


def with_an_axis(x: Tensor) -> Tensor:
    """torch lets a scalar have an axis 0."""
    return x if x.ndim else x.reshape(1)


def require_one_dtype(user: str, *tensors: Tensor | None) -> None:
    """Eager torch refuses mixed dtypes in some operators whose trace lets them pass."""
    given = [x.type for x in tensors if x is not None]
    if len({x.dtype for x in given}) > 1:
        raise DTypeError(f"{user}: expected one dtype, got {', '.join(map(str, given))}")
