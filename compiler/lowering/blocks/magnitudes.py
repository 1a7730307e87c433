"""Bound a sweep's values before it runs, from the largest elements of its operands.

    |Σ q·k / 8 + bias|   <=   depth · max|q| · max|k| / 8 + max|bias|

A finite fill, such as −1e9, hides a column only while the scores are far smaller. The bound is
crude, but it has orders of magnitude to spare, and it reads no square.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from pullback.compiler.lowering.blocks.regions import Member, Region
from pullback.ir.kernels import Buffer, Contraction, Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import volume
from pullback.ir.kernels.scalars import Apply, Literal, apply, index_value, literal
from pullback.ir.types import BOOL, FLOAT32

# The greatest magnitude of a finite result.
_BOUNDED = {"tanh": 1, "sigmoid": 1, "erf": 1, "sin": 1, "cos": 1, "sign": 1, "arctan": 2}
_BOUNDED |= {"log": 745, "log1p": 745}
_NO_LARGER = ("negative", "abs", "relu", "cast")


class Maxima:
    """The kernels that measure operands. Sweeps that read the same operand share one."""

    def __init__(self) -> None:
        self._known: dict[Scalar, Load] = {}
        self._pending: list[MapReduce] = []

    def of(self, x: Scalar) -> Scalar:
        """The greatest magnitude of `x` at any point, or NaN if it is ever that."""
        size = apply("abs", _as_float(x))
        axes = tuple(sorted((name for name in x.names if name.extent is not None), key=str))
        if not axes:
            return size
        if x not in self._known:
            self._known[x] = Load(Buffer(f"largest#{len(self._known)}", FLOAT32, 1), 0, ())
            store = Store(self._known[x].buffer, 0, size, "maximum")
            self._pending.append(MapReduce(axes, (store,)))
        return self._known[x]

    def new_kernels(self) -> list[MapReduce]:
        kernels, self._pending = self._pending, []
        return kernels


class Magnitudes:
    """Each bound is a float32 scalar without axes, and is infinite where nothing is known."""

    def __init__(
        self,
        region: Region,
        members: Sequence[Member],
        maxima: Maxima,
        is_filled: Callable[[Scalar, float], bool],
        fill: float,
    ) -> None:
        self.region, self.maxima, self.is_filled, self.fill = region, maxima, is_filled, fill
        self.writers = {member.store.buffer: member for member in members}
        self.of = functools.cache(self._of)

    def _of(self, x: Scalar, fill: float | None = None) -> Scalar:
        """Terms of at most `fill` belong to the mask, and do not count."""
        if fill is not None and not self.is_filled(x, fill):
            return self.of(x)
        if isinstance(x, Literal):
            return _number(abs(x.value) if fill is None else 0)
        if x.dtype == BOOL:
            return _number(1)
        if isinstance(x, Load) and self.region.is_inner(x):
            return self._written(self.writers[x.buffer], fill)
        if self._is_operand(x) and (fill is None or not has_fill(x)):
            return self.maxima.of(x if fill is None else _without(x, fill))
        return self._applied(x, fill) if isinstance(x, Apply) else _number(math.inf)

    def _is_operand(self, x: Scalar) -> bool:
        return not any(map(self.region.is_inner, scalars.loads_in([x])))

    def _written(self, member: Member, fill: float | None) -> Scalar:
        kernel, store = member.kernel, member.store
        if isinstance(kernel, Contraction):
            if not isinstance(store.value, scalars.Product):
                return _number(math.inf)
            term = apply("multiply", self.of(kernel.left.value), self.of(kernel.right.value))
            return apply("multiply", _as_float(index_value(volume(kernel.summed))), term)
        if store.combine == "maximum":
            # A row that sees some column has its peak there, and any other row skips nothing.
            return self.of(store.value, self.fill)
        if store.combine and isinstance(kernel, MapReduce):
            count = _as_float(index_value(volume(kernel.reduced)))
            return apply("multiply", count, self.of(store.value))
        return self.of(store.value, fill)

    def _applied(self, x: Apply, fill: float | None) -> Scalar:
        of = self.of
        match x:
            case Apply("add", (a, b)):
                return apply("add", of(a, fill), of(b, fill))
            case Apply("subtract", (a, b)):
                return apply("add", of(a, fill), of(apply("negative", b), fill))
            case Apply("fma", (a, b, c)):
                return apply("add", of(apply("multiply", a, b), fill), of(c, fill))
            case Apply("multiply", (a, Literal() as by) | (Literal() as by, a)) if by.value > 0:
                return apply("multiply", of(a, fill and fill / by.value), of(by))
            case Apply("divide", (a, Literal() as by)) if by.value > 0:
                return apply("divide", of(a, fill and fill * by.value), of(by))
            case Apply("multiply", (a, b)):
                return apply("multiply", of(a), of(b))
            case Apply("divide", (a, b)) if self._is_operand(b):
                return apply("multiply", of(a), of(apply("divide", literal(1, b.dtype), b)))
            case Apply("maximum", (a, Literal() as by) | (Literal() as by, a)) if by.value <= 0:
                return of(a, fill)
            case Apply("select" | "maximum" | "minimum", (*_, a, b)):
                return apply("maximum", of(a, fill), of(b, fill))
            case Apply(function, (a,)) if function in _NO_LARGER and x.dtype.kind not in "iu":
                return of(a, fill if function == "cast" else None)
        return _number(_BOUNDED.get(x.function, math.inf))


def has_fill(x: Scalar) -> bool:
    """Whether it is a sum of which one term is a `select`, whose test says more than the sum."""
    match x:
        case Apply("select"):
            return True
        case Apply("add" | "fma" | "cast", operands):
            return any(map(has_fill, operands))
    return False


def _without(x: Scalar, fill: float) -> Scalar:
    is_low = apply("less_equal", x, literal(fill, x.dtype), dtype=BOOL)
    return apply("select", is_low, literal(0, x.dtype), x)


def _as_float(x: Scalar) -> Scalar:
    return x if x.dtype == FLOAT32 else apply("cast", x, dtype=FLOAT32)


def _number(value: float) -> Scalar:
    return literal(value if value < 1e38 else math.inf, FLOAT32)
