"""torch's *unbacked* symbols, which stand for a mask's count or for the result of `item()`.

Each gets its meaning where it first appears. All that torch has assumed of it becomes a check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from pullback import ops
from pullback.compiler.frontends.torch.aliasing import Alias, Storage, View
from pullback.compiler.frontends.torch.pairs import real_parts
from pullback.compiler.frontends.torch.rules.indexing import SIZED_BY_DATA
from pullback.compiler.frontends.torch.symbols import Symbols, scalar_of, size_of, text_of, type_of
from pullback.compiler.transforms.data_sizes import after, as_number, data_in, expecting, resized
from pullback.compiler.transforms.padding import needs_padding, padded
from pullback.ir import Size, Tensor, as_tensor, named, sizes, types
from pullback.ir.errors import ShapeError, UnsupportedError
from pullback.ir.types import Shape

# torch's tracer does not assert what these require.
_EXTREMES = {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "mode"}


class FromData:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = dict(symbols)
        self.checks: list[Tensor] = []
        """Integer scalars, each with a check."""
        self._places: dict[Any, str] = {}
        """Where each unbacked symbol comes from."""
        self._equals: dict[Size, set[Size]] = {}
        """Sizes that are asserted to be equal, though each was known before."""
        self._bounds: dict[Size, Size] = {}

    def scalar(self, expr: Any) -> Tensor:
        return scalar_of(expr, self.symbols)

    def finish(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For all that leaves a translation. The first tensor then carries the checks."""
        tensors = [*(after(y, self.checks) for y in tensors[:1]), *tensors[1:]]
        if not needs_padding(tensors):
            return tensors
        for y in tensors:
            if data_in(*y.shape):
                raise UnsupportedError(
                    "cannot return or keep a tensor whose size depends on data, from "
                    f"{y.node.origin or 'the function'}; keep the whole tensor and its mask"
                )
        return padded(tensors, self._bounds)

    def define_item(self, number: Any, x: Tensor, place: str) -> None:
        """`number` is what the tracer got from `x.item()`."""
        if number is None:
            return  # It was a constant, which the tracer has put in its place.
        expr = _expr(number)
        if not x.type.is_float:
            # A bool is the relation `symbol == 1`, unless its value has been assumed.
            if isinstance(number, torch.SymBool | bool):
                expr = expr.lhs if expr.is_Relational else sympy.Integer(bool(expr))
            self._unify(number, as_number(x), place, expr)
        elif expr.is_Symbol and expr not in self.symbols:
            self._define(expr, ops.stop_gradient(x.reshape().astype("float64")), place)

    def prepare(
        self, name: str, arguments: dict[str, Any], examples: dict[str, Any], fake: Any, place: str
    ) -> None:
        """Before an operator's rule, which takes the types of its results."""
        if self._equals:
            self._align(arguments, pytree.tree_leaves(fake))
        if self._places and name in ("aten::view", "aten::_unsafe_view"):
            arguments["self"] = self._regrouped(arguments["self"], fake, place)
        if name in SIZED_BY_DATA or self._places:
            read = {
                key: real_parts(map_aggregate(x, _read), examples[key])
                for key, x in arguments.items()
            }
            self._notice(name, read, fake, place)

    def expanding(self, run: Callable[[], Any], fake: Any, place: str) -> Any:
        """An operator's composition has symbols of its own, which its next use defines anew."""
        outer = set(self._places)
        result = run()
        if not (inner := self._places.keys() - outer):
            return result
        for symbol in inner:
            del self.symbols[symbol], self._places[symbol]

        def adopted(y: Any, example: Any) -> Any:
            if not isinstance(example, torch.Tensor):
                return y
            for number, size in zip(example.shape, y.read().shape, strict=False):
                self._unify(number, size, place)
            shape = type_of(example, self.symbols).shape
            return _moved(y, shape, functools.partial(resized, shape=shape))

        is_list = isinstance(fake, list | tuple)
        return list(map(adopted, result, fake)) if is_list else adopted(result, fake)

    def _regrouped(self, x: Alias, fake: Any, place: str) -> Alias:
        """For a view such as `[n, c] -> [k, n // k, c]`, whose counts only data makes equal."""
        old, new = x.read().shape, type_of(fake, self.symbols).shape
        if sizes.product(old) == sizes.product(new):
            return x
        common = 0
        while common < min(len(old), len(new)) and old[~common] == new[~common]:
            common += 1
        got, count = (sizes.product(shape[: len(shape) - common]) for shape in (old, new))
        self.checks += expecting(got, count, f"in {place}: expected {count} elements for a view")
        shape = (count, *old[len(old) - common :])
        return _moved(x, shape, lambda y: resized(y.reshape(got, shape[1:]), shape))

    def _align(self, arguments: dict[str, Any], fakes: Sequence[Any]) -> None:
        """Of sizes that are asserted to be equal, all take that of the result, or the first."""
        exprs = [_expr(n) for y in fakes if isinstance(y, torch.Tensor) for n in y.shape]
        met = [size_of(n, self.symbols) for n in exprs if n.free_symbols <= self.symbols.keys()]

        def aligned(x: Any) -> Any:
            if not isinstance(x, Storage | View):
                return x
            met.extend(own := x.read().shape)
            shape = tuple(next(m for m in met if m in self._equals.get(n, [n])) for n in own)
            return _moved(x, shape, functools.partial(resized, shape=shape))

        arguments.update(map_aggregate(arguments, aligned))

    def _notice(self, name: str, arguments: Any, fake: Any, place: str) -> None:
        kind, x = name.removeprefix("aten::").partition(".")[0], next(iter(arguments.values()))
        if name in SIZED_BY_DATA:
            own = pytree.tree_leaves(SIZED_BY_DATA[name](*arguments.values()))[0]
            for number, size in zip(pytree.tree_leaves(fake)[0].shape, own.shape, strict=True):
                self._unify(number, size, place)
        elif kind == "slice":
            self._slice(fake, place, *arguments.values())
        elif kind == "select" and data_in(index := arguments["index"]):
            length = x.shape[arguments["dim"]]
            is_inside = (as_tensor(index) >= -length) & (as_tensor(index) < length)
            self._check(index, is_inside, f"expected an index in [{-length}, {length})", place)
        elif kind in _EXTREMES or (kind == "batch_norm" and arguments["training"]):
            axes = arguments.get("dim") if x.ndim else None
            axes = types.normalize_axes(None if axes == [] else axes, x.ndim)
            if data_in(count := sizes.product(x.shape[axis] for axis in axes)):
                self._check(count, as_tensor(count) > 0, f"{kind}: expected some elements", place)

    def require(self, condition: Any, place: str) -> None:
        """One of torch's assertions. Those of the batch's sizes alone are the trace's guards."""
        expr = _expr(condition)
        own = [symbol for symbol in self._places if symbol in expr.free_symbols]
        if not own or self._is_evident(expr):
            return
        names = {symbol: named("n" if len(own) == 1 else f"n{i}") for i, symbol in enumerate(own)}
        origins = (f"{name} is from {self._places[symbol]}" for symbol, name in names.items())
        message = f"expected {text_of(expr, self.symbols | names)}, where {' and '.join(origins)}"
        if isinstance(expr, sympy.Eq) and expr.lhs.is_integer and expr.rhs.is_integer:
            sides = [size_of(side, self.symbols) for side in expr.args]
            equals = {n for side in sides for n in self._equals.get(side, [side])}
            self._equals |= dict.fromkeys(equals, equals)
        ok, first = self.scalar(expr), self.scalar(own[0])
        checked = ops.check(first, ok, message, ShapeError)
        self.checks.append((checked > 0).astype("int64"))

    def require_true(self, x: Tensor, message: str, place: str) -> None:
        ok = x.reshape().astype(bool)
        # The error goes on with what it got.
        expected = f"in {place}: {message.removesuffix('.')}"
        self.checks.append(ops.check(ok, ok, expected).astype("int64"))

    def _check(self, size: Size, ok: Tensor, expected: str, place: str) -> None:
        self.checks.append(ops.check(size, ok, f"in {place}: {expected}", ShapeError))

    def _define(self, symbol: Any, value: Size | Tensor, place: str) -> None:
        self.symbols[symbol], self._places[symbol] = value, place

    def _is_evident(self, expr: Any) -> bool:
        if not isinstance(expr, sympy.Ge | sympy.Le | sympy.Eq):
            return False
        if not (expr.lhs.is_integer and expr.rhs.is_integer):
            return False
        gap = size_of(expr.lhs, self.symbols) - size_of(expr.rhs, self.symbols)
        if isinstance(expr, sympy.Eq):
            return gap == 0
        return sizes.at_most(0, gap if isinstance(expr, sympy.Ge) else -gap)

    def _unify(self, number: Any, size: Size, place: str, item: Any = None) -> None:
        """torch's `number` is `size`. Sizes that must be equal become one, as the rules need."""
        expr = _expr(number) if item is None else item
        if fresh := expr.free_symbols - self.symbols.keys():
            symbol, known = min(fresh, key=str), number.node.shape_env
            asserted = (a.expr for group in known.deferred_runtime_asserts.values() for a in group)
            zeros = [known.replace(x.lhs - x.rhs) for x in asserted if isinstance(x, sympy.Eq)]
            own = size if item is None else _clamped(size, known.bound_sympy(expr))
            for side, value in (*((zero, 0) for zero in zeros), (expr, own)):
                if (solution := self._solved(symbol, side, value)) is not None:
                    self._define(symbol, solution, place)
                    break
        expected = size_of(expr, self.symbols)
        if size != expected and (fresh or data_in(size, expected)):
            self._bounds[size] = expected
            what = "a size" if item is None else "an item"
            self.checks += expecting(size, expected, f"in {place}: expected {what} of {expected}")

    def _solved(self, symbol: Any, expr: Any, value: Size) -> Size | None:
        """The symbol, given that `expr` is `value`, if that is all that is unknown in it."""
        for sign in (1, -1):
            rest = sympy.expand(expr - sign * symbol)
            if rest.is_integer and rest.free_symbols <= self.symbols.keys():
                return sign * (value - size_of(rest, self.symbols))
        return None

    def _slice(
        self, fake: Any, place: str, x: Tensor, axis: int, start: Any, stop: Any, step: int
    ) -> None:
        length = x.shape[axis]
        ends = (0 if start is None else start, length if stop is None else stop)
        if _expr(fake.shape[axis]).free_symbols <= self.symbols.keys() and not data_in(*ends):
            return
        first, last = (
            sizes.minimum(sizes.maximum(sizes.from_start(end, length), 0), length) for end in ends
        )
        count = sizes.maximum(sizes.ceil_divide(last - first, step), 0)
        self._unify(fake.shape[axis], count, place)


def _clamped(item: Size, valid: Any) -> Size:
    """To the range that torch has assumed, which may give it an upper bound."""
    for end, limited in (valid.lower, sizes.maximum), (valid.upper, sizes.minimum):
        if end.is_Integer and abs(end) < 2**62:  # The largest int64 stands for no bound.
            item = limited(item, int(end))
    return item


def _moved(x: Alias, shape: Shape, move: Callable[[Tensor], Tensor]) -> Alias:
    return x if x.read().shape == shape else View(x, move, detaches=False)


def _read(x: Any) -> Any:
    return x.read() if isinstance(x, Storage | View) else x


def _expr(number: Any) -> Any:
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if is_symbolic else sympy.sympify(number)
