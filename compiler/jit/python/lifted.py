"""Numbers that change between calls, as inputs of a trace rather than its constants.

While the code is traced, a `Lifted` lies in the number's place. It records Python's arithmetic on
a `Tape`, which each call runs again on the present values. Wherever the code needs the value
itself, as in a branch, the tape notes that the trace holds for this value only.

    warm = min(1, step / 100); if step % 2: …   ->   min(1, step / 100) is an input
                                                      bool(step % 2) must stay True
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback.compiler.jit.python.places import MISSING, Place, value_key
from pullback.ir import trees
from pullback.ir.errors import TracingError


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_late: bool
    """Whether it needs results of the call."""


class Tape:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        """`convert` lifts the tracer's own symbolic numbers, and leaves other operands alone."""
        self.steps: list[Step] = []
        self.conditions: dict[int, object] = {}
        self.values: list[Any] = []
        """Of each step, at the latest run."""
        self.convert = convert
        self.is_showing: Callable[[], bool] = bool
        """Whether text that is made now is merely printed or logged."""

    def leaf(self, read: Callable[[], Any], value: Any = MISSING) -> Lifted:
        """Without a value, it is late."""
        return self._push(Step(read, (), value is MISSING), value)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Lifted:
        arguments = tuple(map(self.convert, arguments))
        is_late = any(self.steps[x._index].is_late for x in arguments if type(x) is Lifted)
        step = Step(function, arguments, is_late)
        return self._push(step, MISSING if is_late else self._evaluate(step))

    @property
    def signature(self) -> object:
        """Equal for tapes that compute alike."""

        def name(x: Any) -> object:
            return x._index if type(x) is Lifted else getattr(x, "__qualname__", None) or repr(x)

        return [list(map(name, (x.function, *x.arguments))) for x in self.steps], self.conditions

    def run(self) -> bool:
        """Before a call. False if the code would now take another way, or fail."""
        try:
            for index, step in enumerate(self.steps):
                if not step.is_late:
                    self.values[index] = value = self._evaluate(step)
                    if index in self.conditions and value_key(value) != self.conditions[index]:
                        return False
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return False
        return True

    def finish(self) -> None:
        """After a call."""
        for index, step in enumerate(self.steps):
            if step.is_late:
                self.values[index] = self._evaluate(step)

    def sources(self, indices: Iterable[int]) -> set[int]:
        """Those steps, and all that they depend on."""
        needed = set(indices)
        for index in reversed(range(len(self.steps))):
            if index in needed:
                needed.update(x._index for x in self.steps[index].arguments if type(x) is Lifted)
        return needed

    def _evaluate(self, step: Step) -> Any:
        values = self.values
        return step.function(
            *[values[x._index] if type(x) is Lifted else x for x in step.arguments]
        )

    def _push(self, step: Step, value: Any) -> Lifted:
        self.steps.append(step)
        self.values.append(value)
        return Lifted(self, len(self.steps) - 1)


def value_of(x: Lifted) -> Any:
    """At the latest run. The trace must not depend on it."""
    return x._tape.values[x._index]


def fixed(x: Any) -> Any:
    """Its value, for which alone the trace then holds."""
    if type(x) is not Lifted:
        return x
    if x._tape.steps[x._index].is_late:
        raise TracingError("expected a number that is known before the call, got a tensor's value")
    x._tape.conditions[x._index] = value_key(value_of(x))
    return value_of(x)


def lifting(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function, which now also takes lifted numbers, and gives one."""

    def lifted(*arguments: Any, **options: Any) -> Any:
        tape = next((x._tape for x in arguments if type(x) is Lifted), None)
        if tape is None or any(type(x) is Lifted for x in options.values()):
            return function(*arguments, **options)
        return tape.apply(
            functools.partial(function, **options) if options else function, *arguments
        )

    return lifted


class Lifted:
    """Where the other operand is no number, such as a tensor, it is left to that operand."""

    __slots__ = ("_index", "_tape")
    __array_priority__ = 100

    def __init__(self, tape: Tape, index: int) -> None:
        self._tape, self._index = tape, index

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(value := value_of(self), name):
            raise AttributeError(name)
        if name in ("item", "astype", "sum", "mean", "copy", "clip", "is_integer"):
            return functools.partial(lifting(getattr(type(value), name)), self)
        if name in ("shape", "ndim", "dtype", "size"):
            return fixed(self._tape.apply(getattr, self, name))
        raise TracingError(f"expected arithmetic on a number that changes, got .{name}")

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if "out" in options:
            return NotImplemented
        return lifting(getattr(ufunc, method))(*arguments, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        arguments, options = (
            trees.map_leaves(fixed, (arguments, options)) if options else (arguments, {})
        )
        if any(type(x) is Lifted for x in arguments):
            return self._tape.apply(function, *arguments)
        return function(*trees.map_leaves(fixed, arguments), **options)

    def __iter__(self) -> Iterator[Lifted]:
        return iter([self._tape.apply(operator.getitem, self, i) for i in range(len(self))])

    def __len__(self) -> int:
        length: int = fixed(self._tape.apply(len, self))
        return length

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any, options: Any = None) -> Any:
        """With this, torch's functions accept one. The tracer then sees it first."""
        arguments, options = trees.map_leaves(fixed, (arguments, options or {}))
        return function(*arguments, **options)


def _define_operators() -> None:
    def binary(function: Any, is_reflected: bool = False) -> Any:
        def method(self: Lifted, other: Any) -> Any:
            if type(other := self._tape.convert(other)) is not Lifted:
                if hasattr(other, "__torch_function__"):
                    return NotImplemented
                if function is not operator.getitem and not hasattr(other, "__float__"):
                    self = fixed(self)
                    return function(other, self) if is_reflected else function(self, other)
            return self._tape.apply(function, *((other, self) if is_reflected else (self, other)))

        return method

    def unary(function: Any, is_fixed: bool) -> Any:
        def method(self: Lifted, *rest: Any) -> Any:
            result = self._tape.apply(function, self, *rest)
            return fixed(result) if is_fixed else result

        return method

    def text(function: Any) -> Any:
        def method(self: Lifted, *rest: Any) -> Any:
            if not self._tape.is_showing():
                return fixed(self._tape.apply(function, self, *rest))
            return "?" if value_of(self) is MISSING else function(value_of(self), *rest)

        return method

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
        setattr(Lifted, f"__{name}__", binary(getattr(operator, f"__{name}__")))
        setattr(Lifted, f"__r{name}__", binary(getattr(operator, f"__{name}__"), True))
    for name in ["lt", "le", "gt", "ge", "eq", "ne", "getitem"]:
        setattr(Lifted, f"__{name}__", binary(getattr(operator, name)))
    for pure in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
        setattr(Lifted, f"__{pure.__name__}__", unary(pure, is_fixed=False))
    # Python insists on plain results from these.
    for plain in (bool, int, float, operator.index, hash):
        setattr(Lifted, f"__{plain.__name__}__", unary(plain, is_fixed=True))
    for spelling in (str, repr, format):
        setattr(Lifted, f"__{spelling.__name__}__", text(spelling))


_define_operators()


@contextlib.contextmanager
def substituted(places: Sequence[Place], tape: Tape) -> Iterator[dict[int, Any]]:
    """Meanwhile each of the places holds a leaf of the tape.

    A tuple is replaced whole. This gives the original of each new one, by the latter's identity.
    """
    holders = [x.parent for x in places if isinstance(x.owner, tuple) and x.parent is not None]
    tuples = [holder.read() for holder in holders]
    originals = [(x, x.read()) for x in (*holders, *places) if not isinstance(x.owner, tuple)]
    try:
        for place in places:
            place.write(tape.leaf(place.read, place.read()))
        yield {id(holder.read()): x for holder, x in zip(holders, tuples, strict=True)}
    finally:
        for place, value in originals:
            place.write(value)
