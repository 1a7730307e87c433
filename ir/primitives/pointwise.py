"""Pointwise primitives, and the one table of scalar functions with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pullback.ir.errors import DTypeError
from pullback.ir.graph import Cotangents, Primitive
from pullback.ir.types import BOOL, DType, TensorType, kind

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor

# Sets of numpy's dtype kinds.
FLOATS, INTEGERS, NUMBERS, ANY = "f", "iu", "fiu", "fiub"


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    accepts: str
    derivative: Callable[..., Cotangents] | None = None
    """`(g, y, *inputs)` to the inputs' cotangents, where y is the result. None: always zero."""
    is_predicate: bool = False
    is_costly: bool = False
    """Worth storing rather than computing twice."""


def _extremum(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Cotangents]:
    def derivative(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Cotangents:
        share = (a == b).select(g * 0.5, g)
        return beats(b, a).select(0, share), beats(a, b).select(0, share)

    return derivative


def _power(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Cotangents:
    # a⁰ is flat in a, and 0ᵇ is flat in b: the general formulas would give 0·∞ there.
    is_flat = (b == 0) & ~(abs(1 / a) < math.inf)
    by_base = b * a ** is_flat.select(0, b - 1)
    by_exponent = y * ((a == 0) & (b >= 0)).select(1, a).map("log")
    return g * by_base, g * by_exponent


def _abs(g: Tensor, y: Tensor, x: Tensor) -> Cotangents:
    # No slope at NaN, so that a loss can mask its missing targets afterwards.
    return [g * x.map("isnan").select(0, x.map("sign"))]


def _costly(derivative: Callable[[Tensor, Tensor, Tensor], Tensor]) -> ScalarFunction:
    return ScalarFunction(1, FLOATS, lambda g, y, x: [derivative(g, y, x)], is_costly=True)


SCALAR_FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(2, NUMBERS, lambda g, y, a, b: (g, g)),
    "subtract": ScalarFunction(2, NUMBERS, lambda g, y, a, b: (g, -g)),
    "multiply": ScalarFunction(2, NUMBERS, lambda g, y, a, b: (g * b, g * a)),
    "divide": ScalarFunction(2, FLOATS, lambda g, y, a, b: (g / b, -(g / b) * y)),
    # Dividing by zero gives zero.
    "floor_divide": ScalarFunction(2, INTEGERS, is_costly=True),
    # Exactly what is left of a after a whole number of b, with the sign of a.
    "fmod": ScalarFunction(
        2, FLOATS, lambda g, y, a, b: (g, -g * ((a - y) / b).map("round")), is_costly=True
    ),
    "power": ScalarFunction(2, FLOATS, _power, is_costly=True),
    # Both return NaN if either side is NaN, and split the gradient evenly on a tie.
    "maximum": ScalarFunction(2, ANY, _extremum(lambda a, b: a > b)),
    "minimum": ScalarFunction(2, ANY, _extremum(lambda a, b: a < b)),
    "negative": ScalarFunction(1, NUMBERS, lambda g, y, x: [-g]),
    "abs": ScalarFunction(1, NUMBERS, _abs),
    # Tested on the result, which the next layer keeps anyway, so that x need not be kept.
    "relu": ScalarFunction(1, NUMBERS, lambda g, y, x: [(y <= 0).select(0, g)]),
    "sign": ScalarFunction(1, NUMBERS),
    "floor": ScalarFunction(1, FLOATS),
    "ceil": ScalarFunction(1, FLOATS),
    # Halves go to the even neighbour.
    "round": ScalarFunction(1, FLOATS),
    "sqrt": _costly(lambda g, y, x: g / (2 * y)),
    "exp": _costly(lambda g, y, x: g * y),
    "expm1": _costly(lambda g, y, x: g * x.map("exp")),
    "log": _costly(lambda g, y, x: g / x),
    "log1p": _costly(lambda g, y, x: g / (1 + x)),
    "sin": _costly(lambda g, y, x: g * x.map("cos")),
    "cos": _costly(lambda g, y, x: -g * x.map("sin")),
    "arctan": _costly(lambda g, y, x: g / (1 + x * x)),
    "tanh": _costly(lambda g, y, x: g * (1 - y * y)),
    "sigmoid": _costly(lambda g, y, x: g * y * (1 - y)),
    "erf": _costly(lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).map("exp")),
    "less": ScalarFunction(2, ANY, is_predicate=True),
    "less_equal": ScalarFunction(2, ANY, is_predicate=True),
    "equal": ScalarFunction(2, ANY, is_predicate=True),
    "not_equal": ScalarFunction(2, ANY, is_predicate=True),
    "isnan": ScalarFunction(1, FLOATS, is_predicate=True),
    "logical_and": ScalarFunction(2, "b"),
    "logical_or": ScalarFunction(2, "b"),
    "logical_not": ScalarFunction(1, "b"),
    "bitwise_and": ScalarFunction(2, INTEGERS),
    "bitwise_or": ScalarFunction(2, INTEGERS),
    "bitwise_xor": ScalarFunction(2, INTEGERS),
    # A count outside [0, width) shifts every bit out. A signed right shift copies the sign.
    "left_shift": ScalarFunction(2, INTEGERS),
    "right_shift": ScalarFunction(2, INTEGERS),
    # The first input is a bool condition; `accepts` speaks of the other two.
    "select": ScalarFunction(3, ANY, lambda g, y, c, a, b: (None, c.select(g, 0), c.select(0, g))),
    "stop_gradient": ScalarFunction(1, ANY),
}


@dataclass(frozen=True)
class Elementwise(Primitive):
    """A scalar function over tensors of one shape and dtype. Nothing is broadcast or promoted."""

    function: str
    barrier: int = 0
    """Of a `stop_gradient`. If not 0, lowering keeps what follows it apart from the same work on
    its input, and starts that only when all else is done. Higher numbers come first."""

    @property
    def name(self) -> str:
        return self.function

    @property
    def definition(self) -> ScalarFunction:
        return SCALAR_FUNCTIONS[self.function]

    @property
    def is_arithmetic(self) -> bool:
        """Whether it reads its operands as numbers, and does not only pass their bits on."""
        return self.function not in ("select", "stop_gradient")

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        if len(inputs) != self.definition.arity or len({x.shape for x in inputs}) != 1:
            self.refuse(f"{self.definition.arity} tensors of one shape", _listed(inputs))
        if self.function == "select":
            condition, *inputs = inputs
            if condition.dtype != BOOL:
                self.refuse("a bool condition", condition, DTypeError)
        if len({x.dtype for x in inputs}) != 1:
            self.refuse("tensors of one dtype", _listed(inputs), DTypeError)
        if kind(inputs[0].dtype) not in self.definition.accepts:
            kinds = {FLOATS: "floats", NUMBERS: "numbers", INTEGERS: "integers", "b": "bools"}
            self.refuse(kinds[self.definition.accepts], _listed(inputs), DTypeError)
        return TensorType(inputs[0].shape, BOOL) if self.definition.is_predicate else inputs[0]

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        derivative = self.definition.derivative
        return derivative(grad, result, *inputs) if derivative else [None] * len(inputs)


@dataclass(frozen=True)
class Cast(Primitive):
    """Convert to `dtype`. A float is cut towards zero; one that does not fit gives some integer.

    As in torch, the way to a 16-bit float is through float32, and rounds to the nearest even.
    """

    dtype: DType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        return TensorType(x.shape, self.dtype)

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.astype(inputs[0].dtype)]


def _listed(types: Sequence[TensorType]) -> str:
    return ", ".join(map(str, types))
