"""The table from aten operators to rules.

A rule takes the type that torch infers for the result, then every argument of the operator's
schema, in order and with defaults filled in. Tensors arrive as IR tensors and sizes as IR sizes.
The rule of an operator that draws random numbers takes a key of its own, before all else.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pullback.ir import Tensor, TensorType, as_tensor

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By overload, such as "aten::add.Tensor". An in-place operator uses its pure twin's rule."""


@dataclass(frozen=True)
class Mutation:
    """A result, and new values by argument name, for writes that the schema does not declare."""

    result: Tensor
    writes: Mapping[str, Tensor]


def rule(overloads: str) -> Callable[[R], R]:
    """Register a rule for space-separated overloads, which are aten's unless they say otherwise.

    A rule that returns None hands back its first argument itself, as inactive dropout does.
    """

    def register(function: R) -> R:
        for name in overloads.split():
            overload = name if "::" in name else f"aten::{name}"
            assert overload not in RULES, f"{overload} has a rule already"
            RULES[overload] = function
        return function

    return register


def direct(overloads: str, function: Callable[..., Any]) -> None:
    """An operator that is a function of its arguments alone."""
    rule(overloads)(lambda out, *arguments: function(*arguments))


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
