"""The table from ONNX's operators to rules.

A rule takes the node's inputs in order, with None for one left out, and its attributes by name,
with the schema's defaults. What a later opset turned from an attribute into an input is therefore
the same parameter in both. An attribute that a rule has no parameter for is refused.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError
from pullback.ir.lazy import cached_property

Function: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Function)
T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    function: Function
    known: list[str]
    """Inputs that decide a shape. They arrive as numbers or lists, which may hold named sizes."""
    settings: list[str]
    """Float inputs that are no weights, though a model may store them as it does those."""

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def takes(self, attribute: str) -> bool:
        parameters = self.signature.parameters.values()
        return any(x.name == attribute or x.kind == x.VAR_KEYWORD for x in parameters)


RULES: dict[str, dict[int, Rule]] = defaultdict(dict)
"""By operator, then by the first opset that a rule serves."""
OLD_RULES: dict[str, dict[int, Rule]] = defaultdict(dict)
"""By operator, then by the first opset that a rule no longer serves. These come first."""


def rule(operators: str, since: int = 1, known: str = "", settings: str = "") -> Callable[[F], F]:
    """Register a rule. Each string is a list of names, separated by spaces."""
    return _registering(RULES, operators, since, known, settings)


def old_rule(operators: str, before: int, known: str = "", settings: str = "") -> Callable[[F], F]:
    return _registering(OLD_RULES, operators, before, known, settings)


def _registering(
    table: Mapping[str, dict[int, Rule]], operators: str, opset: int, known: str, settings: str
) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in operators.split():
            table[name][opset] = Rule(function, known.split(), settings.split())
        return function

    return register


def rule_for(operator: str, opset: int) -> Rule | None:
    if ends := [before for before in OLD_RULES.get(operator, ()) if opset < before]:
        return OLD_RULES[operator][min(ends)]
    serving = [since for since in RULES.get(operator, ()) if since <= opset]
    return RULES[operator][max(serving)] if serving else None


def choose(attribute: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ArgumentError(f"expected {attribute} among {', '.join(choices)}; got {value!r}")
    return choices[value]
