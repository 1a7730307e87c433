"""Complex numbers, as two real tensors. The IR knows nothing of them.

Differentiating by each part gives ∂L/∂x + i·∂L/∂y, which for torch is the gradient by x + iy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from numpy.typing import DTypeLike

from pullback.ir import Composite, Operand, Shape, Tensor, as_tensor
from pullback.ir import primitives as p
from pullback.ir.tensor import broadcast
from pullback.ops import pointwise, trigonometry
from pullback.ops.movement import stack, zeros_like
from pullback.ops.pointwise import maximum, minimum, stop_gradient, where

Number: TypeAlias = "Complex | Operand | complex"


@dataclass(frozen=True, eq=False)
class Complex:
    """The parts have one type. It must stand on the left of an operator."""

    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, z: Number, dtype: DTypeLike) -> Complex:
        if isinstance(z, Complex | complex):
            return cls(as_tensor(z.real, dtype), as_tensor(z.imag, dtype))
        return cls(x := as_tensor(z, dtype), zeros_like(x))

    @classmethod
    def from_pairs(cls, pairs: Tensor) -> Complex:
        """From a last axis of two, as such numbers lie in memory."""
        parts, shape = list(map(Tensor, pairs.node.inputs)), pairs.shape[:-1]
        if pairs.node.op == p.Concat(len(shape)) and [x.shape[-1] for x in parts] == [1, 1]:
            # So a chain of operators never interleaves its parts.
            return cls(parts[0].reshape(shape), parts[1].reshape(shape))
        return cls(pairs[..., 0], pairs[..., 1])

    @property
    def pairs(self) -> Tensor:
        return stack([self.real, self.imag], -1)

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def map(self, linear: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(linear(self.real), linear(self.imag))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def equals(self, other: Number) -> Tensor:
        other = Complex.of(other, self.real.dtype)
        return (self.real == other.real) & (self.imag == other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Number) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(*broadcast(self.real + other, self.imag))

    def __sub__(self, other: Number) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex(*broadcast(self.real - other, self.imag))

    def __mul__(self, other: Number) -> Complex:
        if isinstance(other, Complex | complex):
            return product(Tensor.__mul__, self, Complex.of(other, self.real.dtype))
        return Complex(self.real * other, self.imag * other)

    def __truediv__(self, other: Number) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real / other, self.imag / other)
        # Scaled, so that the divisor's square cannot overflow. Any scale gives the same quotient.
        other = Complex.of(other, self.real.dtype)
        scale = stop_gradient(maximum(abs(other.real), abs(other.imag)))
        unit = select(scale == 0, 1, other / where(scale == 0, 1, scale))
        return self * unit.conj() / ((unit.real**2 + unit.imag**2) * scale)

    def __rtruediv__(self, other: float) -> Complex:
        return Complex.of(other, self.real.dtype) / self


def product(bilinear: Callable[[Tensor, Tensor], Tensor], a: Complex, b: Complex) -> Complex:
    real = bilinear(a.real, b.real) - bilinear(a.imag, b.imag)
    return Complex(real, bilinear(a.real, b.imag) + bilinear(a.imag, b.real))


def select(condition: Tensor, a: Number, b: Complex) -> Complex:
    a = Complex.of(a, b.real.dtype)
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def polar(length: Operand, turn: Tensor) -> Complex:
    return Complex(pointwise.cos(turn), pointwise.sin(turn)) * length


def angle(z: Complex) -> Tensor:
    return trigonometry.arctan2(z.imag, z.real)


def magnitude(z: Complex) -> Tensor:
    return _magnitude(z.real, z.imag)


def direction(z: Complex) -> Complex:
    """z / |z|. At zero it is zero, and flat."""
    is_zero = (length := magnitude(z)) == 0
    return select(is_zero, 0, z / where(is_zero, 1, length))


@Composite
def _magnitude(x: Tensor, y: Tensor) -> Tensor:
    larger, smaller = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where((larger == 0) | (larger == math.inf), 0, smaller / larger)
    return larger * pointwise.sqrt(1 + ratio**2)


@_magnitude.backward
def _outwards(grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    unit = direction(Complex(x, y))
    return grad * unit.real, grad * unit.imag


def _holomorphic(
    value: Callable[..., Complex], *slopes: Callable[..., Complex]
) -> Callable[..., Complex]:
    """For a formula with cases. By each argument, the gradient is grad · conj(slope)."""

    @Composite
    def holomorphic(parts: list[list[Tensor]]) -> list[Tensor]:
        y = value(*(Complex(*pair) for pair in parts))
        return [y.real, y.imag]

    @holomorphic.backward
    def _(grad: list[Tensor], parts: list[list[Tensor]]) -> list[list[Tensor]]:
        arguments = [Complex(*pair) for pair in parts]
        grads = [Complex(*grad) * slope(*arguments).conj() for slope in slopes]
        return [[g.real, g.imag] for g in grads]

    def function(*arguments: Complex) -> Complex:
        parts = broadcast(*(part for z in arguments for part in (z.real, z.imag)))
        return Complex(*holomorphic([parts[i : i + 2] for i in range(0, len(parts), 2)]))

    return function


def exp(z: Complex) -> Complex:
    return polar(pointwise.exp(z.real), z.imag)


def expm1(z: Complex) -> Complex:
    real = pointwise.expm1(z.real) * pointwise.cos(z.imag) - 2 * pointwise.sin(z.imag / 2) ** 2
    return Complex(real, exp(z).imag)


def log(z: Complex) -> Complex:
    return Complex(pointwise.log(magnitude(z)), angle(z))


def cosh(z: Complex) -> Complex:
    x, turn = z.real, polar(1, z.imag)
    return Complex(trigonometry.cosh(x) * turn.real, trigonometry.sinh(x) * turn.imag)


def sinh(z: Complex) -> Complex:
    x, turn = z.real, polar(1, z.imag)
    return Complex(trigonometry.sinh(x) * turn.real, trigonometry.cosh(x) * turn.imag)


def tanh(z: Complex) -> Complex:
    """sinh z / cosh z, with both divided by the real part's cosh, which may overflow."""
    slope, turn = pointwise.tanh(z.real), polar(1, z.imag)
    return Complex(slope * turn.real, turn.imag) / Complex(turn.real, slope * turn.imag)


def sigmoid(z: Complex) -> Complex:
    small = exp(select(z.real > 0, -z, z))
    return select(z.real > 0, 1, small) / (small + 1)


def _log1p(z: Complex) -> Complex:
    near, far = pointwise.log1p(z.real * (2 + z.real) + z.imag**2) / 2, log(z + 1)
    return Complex(where(magnitude(z) < 0.5, near, far.real), far.imag)


def _sqrt(z: Complex) -> Complex:
    larger = pointwise.sqrt(magnitude(z) / 2 + abs(z.real) / 2)
    smaller = where(larger == 0, 0, abs(z.imag) / (2 * larger))
    root = select(z.real < 0, Complex(smaller, larger), Complex(larger, smaller))
    return Complex(root.real, trigonometry.copysign(root.imag, z.imag))


def _power(z: Complex, w: Complex) -> Complex:
    return select(w.equals(0), 1, select(z.equals(0) & (w.real > 0), 0, exp(w * log(z))))


log1p = _holomorphic(_log1p, lambda z: 1 / (z + 1))
sqrt: Callable[..., Complex] = _holomorphic(_sqrt, lambda z: 0.5 / sqrt(z))
power: Callable[..., Complex] = _holomorphic(
    _power,
    lambda z, w: select(w.equals(0), 0, w * power(z, w - 1)),
    lambda z, w: select(z.equals(0) & (w.real >= 0), 0, power(z, w) * log(z)),
)
