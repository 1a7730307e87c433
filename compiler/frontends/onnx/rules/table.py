"""The table from ONNX's operators to rules.

A rule takes the node's inputs in order, with None for one left out, and its attributes by name,
with the schema's defaults. What a later opset turned from an attribute into an input is therefore
the same parameter in both. An attribute that a rule has no parameter for is refused.

onnx's version converter is not used: what it makes of Upsample depends on its release, and it
passes over functions. Where the old specifications are vague, onnxruntime decides.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError

Function: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Function)
T = TypeVar("T")


class Rule:
    def __init__(self, function: Function, known: list[str], settings: list[str]) -> None:
        self.function, self.signature = function, inspect.signature(function)
        self.known = known
        """Inputs that decide a shape. They arrive as numbers or lists, perhaps of named sizes."""
        self.settings = settings
        """Float inputs that are no weights, though a model may store them as it does those."""

    def takes(self, attribute: str) -> bool:
        parameters = self.signature.parameters.values()
        return any(x.name == attribute or x.kind == x.VAR_KEYWORD for x in parameters)


RULES: dict[str, dict[int, Rule]] = {}
"""By operator, then by the first opset that a rule serves."""


def rule(
    operators: str | Mapping[str, object], since: int = 1, known: str = "", settings: str = ""
) -> Callable[[F], F]:
    """Register a rule. Each string is a list of names, separated by spaces.

    A mapping has, for each operator, a first argument that tells it from the others.
    """

    def register(function: F) -> F:
        variants: dict[str, Function] = (
            {operators: function}
            if isinstance(operators, str)
            else {names: partial(function, first) for names, first in operators.items()}
        )
        for names, variant in variants.items():
            for name in names.split():
                RULES.setdefault(name, {})[since] = Rule(variant, known.split(), settings.split())
        return function

    return register


def rule_for(operator: str, opset: int) -> Rule | None:
    serving = [since for since in RULES.get(operator, ()) if since <= opset]
    return RULES[operator][max(serving)] if serving else None


def choose(attribute: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ArgumentError(f"expected {attribute} among {', '.join(choices)}; got {value!r}")
    return choices[value]


def only(value: Any) -> Any:
    """A known input that may be a scalar or a vector of one."""
    (number,) = value if isinstance(value, list) else [value]
    return number
