"""Python's numbers as scalars of a graph: a learning rate, a count of steps, a tensor's `item()`.

Python computes with them in float64, which also holds its integers exactly.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.compiler.jit.python.places import is_a
from pullback.ir import Graph, Node, Tensor, as_tensor
from pullback.ir.graph import ancestry
from pullback.ir.primitives import Input
from pullback.ir.types import BOOL, FLOAT64
from pullback.ops.pointwise import trunc


class Flow(Protocol):
    """The run that a number belongs to."""

    def decide(self, condition: Tensor) -> bool: ...

    def require(self, ok: Tensor, problem: str, error: type[Exception] | None) -> None: ...


class Refusal(BaseException):
    """Of what it names. The step's own `except` must not catch it, and go on another way."""


class ValueNeeded(Refusal):
    """The trace may start again with plain numbers for those that these come from."""

    def __init__(self, *numbers: Number) -> None:
        super().__init__("an index, a size or a call of C that takes a number which varies")
        self.nodes = [x.value.node for x in numbers]


class Number:
    __slots__ = ("flow", "is_numpy", "kind", "value")

    def __init__(self, value: Tensor, kind: type, flow: Flow, is_numpy: bool = False) -> None:
        """`kind` is bool, int or float. numpy's own give ∞ or NaN where Python's raise."""
        self.value, self.kind, self.flow, self.is_numpy = value, kind, flow, is_numpy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A subclass of float would give C functions a value without a word."""
        return self.kind

    def __bool__(self) -> bool:
        return self.flow.decide(self.value if self.value.dtype == BOOL else self.value != 0)

    def __float__(self) -> float:
        return float(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return UNKNOWN

    def clip(self, low: Any, high: Any, out: None = None) -> Any:
        """`np.clip` asks for it."""
        above = self if low is None else np.maximum(self, low)
        return above if high is None else np.minimum(above, high)

    def __array__(self, *_: object, **__: object) -> Any:
        return np.array(fixed(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc.__name__ in _FUNCTIONS and method == "__call__" and not options:
            plain = [x.item() if is_a(x, np.ndarray) and not x.ndim else x for x in operands]
            if (result := _apply(ufunc.__name__, *plain, is_numpy=True)) is not NotImplemented:
                return result
        return getattr(ufunc, method)(*map(fixed, operands), **options)

    @classmethod
    def __torch_function__(cls, *_: object) -> Any:
        """With this, torch's functions accept one. The tracer then sees it first."""
        return NotImplemented


UNKNOWN = "⟨a number⟩"
"""The text of any `Number`, as in an error's message."""


def number_of(value: Tensor, kind: type, flow: Flow) -> Any:
    """A plain one if it follows from constants alone, as a count does at the first step."""
    if any(isinstance(node.op, Input) for node in ancestry([value.node])):
        return Number(value, kind, flow)
    return kind(_folded(value.node))


@functools.lru_cache(maxsize=64)
def _folded(node: Node) -> Any:
    return compile_graph(Graph((), (node,)), "reference")()[0]


def kind_of(x: object) -> type | None:
    if type(x) is Number:
        return x.kind
    kinds = (bool, np.bool_), (int, np.integer), (float, np.floating)
    return next((family[0] for family in kinds if is_a(x, family)), None)


def fixed(x: Any) -> Any:
    """A plain value, where Python will not go on without one."""
    if type(x) is not Number:
        return x
    if x.kind is bool:
        return bool(x)
    raise ValueNeeded(x)


def scalar_of(x: Any) -> Tensor:
    return as_tensor(x.value if type(x) is Number else float(x), FLOAT64)


def _logarithm(x: Tensor, base: Tensor | None = None) -> Tensor:
    return ops.log(x) if base is None else ops.log(x) / ops.log(base)


def _is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


# By numpy's names, with the kind of the result. None is that of the widest operand.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], type | None]] = {
    "add": (operator.add, None),
    "subtract": (operator.sub, None),
    "multiply": (operator.mul, None),
    "divide": (operator.truediv, float),
    "floor_divide": (operator.floordiv, None),
    "remainder": (operator.mod, None),
    "power": (operator.pow, None),
    "negative": (operator.neg, None),
    "positive": (lambda x: x, None),
    "absolute": (abs, None),
    "maximum": (ops.maximum, None),
    "minimum": (ops.minimum, None),
    "less": (operator.lt, bool),
    "less_equal": (operator.le, bool),
    "greater": (operator.gt, bool),
    "greater_equal": (operator.ge, bool),
    "equal": (operator.eq, bool),
    "not_equal": (operator.ne, bool),
    "isnan": (ops.isnan, bool),
    "isinf": (lambda x: abs(x) == math.inf, bool),
    "isfinite": (_is_finite, bool),
    "floor": (lambda x: x.map("floor"), int),
    "ceil": (lambda x: x.map("ceil"), int),
    "rint": (lambda x: x.map("round"), int),
    "trunc": (trunc, int),
    "float": (lambda x: x, float),
    "fabs": (abs, float),
    "float_power": (operator.pow, float),
    "log": (_logarithm, float),
    "log2": (lambda x: ops.log(x) / math.log(2), float),
    "log10": (lambda x: ops.log(x) / math.log(10), float),
    # Python's own keep the first operand unless the second beats it, which tells with NaN.
    "max": (lambda a, b: ops.where(b > a, b, a), None),
    "min": (lambda a, b: ops.where(b < a, b, a), None),
}
for _name in ("sqrt", "exp", "expm1", "log1p", "sin", "cos", "tanh", "erf"):
    _FUNCTIONS[_name] = getattr(ops, _name), float

_NAMES = {id(vars(math)[name]): name for name in {*_FUNCTIONS} & {*vars(math)} - {"remainder"}}
_NAMES |= {id(math.pow): "float_power", id(float): "float", id(int): "trunc"}


def _divides(_: Tensor, divisor: Tensor) -> Tensor:
    return divisor != 0


def _is_real(result: Tensor, *operands: Tensor) -> Tensor:
    """∞ and NaN may go through, but not arise."""
    return functools.reduce(operator.or_, (~_is_finite(x) for x in operands), _is_finite(result))


def _require_defined(name: str, result: Number, operands: list[Node | str]) -> None:
    """Where Python raises, or goes on with a complex number."""
    require, value = result.flow.require, result.value.node
    if name in ("divide", "floor_divide", "remainder"):
        if isinstance(operands[1], Node) or not float.fromhex(operands[1]):
            require(_built(_divides, *operands), "division by zero", ZeroDivisionError)
    elif name in ("floor", "ceil", "rint", "trunc"):
        require(_built(_is_finite, value), "cannot convert ∞ or NaN to an integer", None)
    elif name in ("power", "float_power"):
        require(_built(_is_real, value, *operands), "a power that is infinite or complex", None)
    elif name in ("exp", "expm1"):
        require(_built(_is_real, value, *operands), "math range error", OverflowError)
    elif name in ("sqrt", "log", "log2", "log10", "log1p", "sin", "cos"):
        require(_built(_is_in_domain, value, *operands), "math domain error", ValueError)


def _is_in_domain(result: Tensor, x: Tensor, *base: Tensor) -> Tensor:
    return _is_real(result, x, *base) & (ops.isnan(x) | ~ops.isnan(result))


def _apply(name: str, *operands: Any, is_numpy: bool | None = None) -> Any:
    """By default, the arithmetic is numpy's if an operand is."""
    if None in (kinds := list(map(kind_of, operands))):
        return NotImplemented
    function, kind = _FUNCTIONS[name]
    flow = next(x.flow for x in operands if type(x) is Number)
    if is_numpy is None:
        is_numpy = any(x.is_numpy if type(x) is Number else is_a(x, np.generic) for x in operands)
    is_fraction = name == "power" and float not in kinds and operands[1] < 0
    widest = float if float in kinds or is_fraction else int
    keys = [x.value.node if type(x) is Number else float(x).hex() for x in operands]
    result = Number(_built(function, *keys), kind or widest, flow, is_numpy)
    if not is_numpy:
        _require_defined(name, result, keys)
    return result


@functools.lru_cache(maxsize=256)
def _built(function: Callable[..., Tensor], *operands: Node | str) -> Tensor:
    """Much of the arithmetic is the same for every parameter."""
    values = (Tensor(x) if isinstance(x, Node) else float.fromhex(x) for x in operands)
    return function(*(as_tensor(x, FLOAT64) for x in values))


def stand_in(function: Any) -> Any:
    """For one of Python's functions that would ask a number, or a tensor, for its value."""

    def elementary(*operands: Any, **options: Any) -> Any:
        items = [x.item() if isinstance(x, torch.Tensor) else x for x in operands]
        if options or Number not in map(type, items):
            return function(*items, **options)
        return _apply(_NAMES[id(function)], *items, is_numpy=False)

    def extreme(*operands: Any, **options: Any) -> Any:
        items = list(operands[0] if len(operands) == 1 else operands)
        # Where the kinds differ, the result's depends on a choice.
        if options or Number not in map(type, items) or len(set(map(kind_of, items))) > 1:
            return function(items, **options)
        return functools.reduce(better, items)

    def better(*pair: Any) -> Any:
        return _apply(function.__name__, *pair) if Number in map(type, pair) else function(pair)

    if function is max or function is min:
        return extreme
    if function is type:
        return lambda x, *rest: x.kind if type(x) is Number else type(x, *rest)
    return elementary if id(function) in _NAMES else function


def _define_operators() -> None:
    def method(name: str, is_reflected: bool = False) -> Any:
        return lambda *operands: _apply(name, *(operands[::-1] if is_reflected else operands))

    arithmetic = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
    arithmetic |= {"floordiv": "floor_divide", "mod": "remainder", "pow": "power"}
    others = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
    others |= {"eq": "equal", "ne": "not_equal", "neg": "negative", "pos": "positive"}
    others |= {"abs": "absolute", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}
    for short, name in (arithmetic | others).items():
        setattr(Number, f"__{short}__", method(name))
    for short, name in arithmetic.items():
        setattr(Number, f"__r{short}__", method(name, is_reflected=True))
    for short in ("and", "or", "xor", "rand", "ror", "rxor"):
        setattr(Number, f"__{short}__", functools.partialmethod(_on_values, f"__{short}__"))
    Number.__round__ = _rounded  # type: ignore[attr-defined]


def _on_values(x: Number, method: str, other: Any) -> Any:
    return getattr(fixed(x), method)(fixed(other))


def _rounded(x: Number, digits: int | None = None) -> Any:
    return _apply("rint", x) if digits is None else round(fixed(x), digits)


_define_operators()
