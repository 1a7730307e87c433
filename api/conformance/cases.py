"""A case: a function of tensors, and how to draw its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pullback import ir
from pullback.ir import Array, Shape, Size, TensorType, sizes
from pullback.ir.types import is_float

N = ir.named("n")


@dataclass(frozen=True)
class Given:
    """An input. Without a dtype it has the one under test."""

    shape: Shape
    dtype: str | None = None
    between: tuple[Any, Any] | None = None

    def type(self, dtype: DTypeLike) -> TensorType:
        return TensorType(self.shape, np.dtype(self.dtype or dtype))

    def draw(self, rng: np.random.Generator, dtype: DTypeLike, n: int) -> Array:
        shape = [sizes.evaluate(size, {"n": n}) for size in self.shape]
        dtype = self.type(dtype).dtype
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.5)
        if is_float(dtype):
            low, high = self.between or (-2, 2)
            return np.asarray(rng.uniform(low, high, shape), dtype)
        low, high = self.between or (0 if dtype.kind == "u" else -9, 9)
        return np.asarray(rng.integers(low, high, shape, endpoint=True), dtype)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    inputs: tuple[Given, ...]
    dtypes: tuple[str, ...] = ("float32",)
    """Those for which backends are compared. Derivatives are always checked in float64."""
    step: float = 1e-6
    """For finite differences."""
    typical: int = 32
    """The value of N that it is scheduled for. A large one gets large tiles even for small data."""

    def __str__(self) -> str:
        return self.name

    def types(self, dtype: DTypeLike) -> list[TensorType]:
        return [given.type(dtype) for given in self.inputs]

    def graph(self, dtype: DTypeLike) -> ir.Graph:
        return ir.trace(self.function, {f"x{i}": x for i, x in enumerate(self.types(dtype))})

    def draw(self, dtype: DTypeLike, n: int) -> list[Array]:
        rng = np.random.default_rng(n)
        return [given.draw(rng, dtype, n) for given in self.inputs]


def case(
    name: str,
    function: Callable[..., Any] | ir.Primitive,
    *inputs: Given | Shape,
    dtypes: str = "float32",
    **options: Any,
) -> Case:
    """`function` may be a primitive, and an input a bare shape."""

    def traced(first: ir.Tensor, *rest: ir.Tensor) -> Any:
        if isinstance(function, ir.Primitive):
            return first.apply(function, *rest)
        return function(first, *rest)

    given = tuple(x if isinstance(x, Given) else Given(x) for x in inputs)
    return Case(name, traced, given, tuple(dtypes.split()), **options)


def index(*shape: Size, dtype: str = "int64", between: tuple[int, int] = (-2, 6)) -> Given:
    """Indices that repeat, and that fall off both ends of a table of five rows."""
    return Given(shape, dtype, between)
