"""Values that change between calls, as inputs of a trace rather than its constants.

While the code is traced, it has a `Lifted` in the place of such a value: a number, a history, a
file. What it does with that is recorded on a tape. Wherever it needs the value itself, as in a
branch, the trace then holds for this value only.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.compiler.jit.python.opaque import QUESTIONS, is_channel, is_table, returns_nothing
from pullback.compiler.jit.python.places import MISSING, Place, attributes_of, is_a, value_key
from pullback.compiler.jit.python.tape import Call, Slot, Tape, is_mutable
from pullback.ir import trees

# The methods that change a container or an array: those without a result, and all.
_STORES = {"append", "appendleft", "extend", "extendleft", "insert", "remove", "clear", "update"}
_STORES |= {"sort", "reverse", "rotate", "fill", "put", "add", "discard", "subtract"}
_CHANGES = _STORES | {"pop", "popleft", "popitem", "setdefault"}
_CHANGES |= {"__setitem__", "__delitem__", "__setattr__"}


class Recorder:
    """It writes a tape. A subclass knows the tracer's own values, and the code that is running."""

    def __init__(self) -> None:
        self.tape = Tape()
        self.thread = threading.get_ident()
        self.shapes: dict[int, tuple[Any, ...]] = {}
        """Of the late steps that are known to be arrays."""

    def convert(self, x: Any) -> Any:
        """An argument as the tape takes it: lifted, or a constant."""
        raise NotImplementedError

    def spell(self, function: Callable[..., str], x: Any, *rest: Any) -> str:
        """For `str`, `repr` and `format`."""
        raise NotImplementedError

    def lift_next_time(self, container: Any) -> None:
        """The tape would do better with it than guards and writes."""
        raise NotImplementedError

    def is_statement(self) -> bool:
        """Whether the code drops the result of the call that it is making."""
        raise NotImplementedError

    def refuse(self, what: str, advice: str) -> Exception:
        raise NotImplementedError

    def invoker(self) -> Callable[..., Any]:
        """A function that calls another with a tuple and a dict of arguments."""
        raise NotImplementedError

    def decide(self, x: Lifted) -> Any:
        """The value of a late step, if the compiled code can check it."""
        raise needed_early(x)

    def notice_change(self, x: Lifted) -> None:
        """The code is about to change that object."""

    def add(self, add: Callable[..., int], *arguments: Any) -> Lifted:
        return Lifted(self, add(*arguments))

    def leaf(self, read: Callable[[], Any], label: str, value: Any = MISSING) -> Lifted:
        return self.add(self.tape.add_leaf, read, label, value)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Lifted:
        return self.add(self.tape.add_step, function, tuple(map(self.convert, arguments)))

    def call(
        self,
        callee: Any,
        method: str | None,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        changed: Sequence[Lifted] | None = None,
    ) -> Any:
        """It is an effect if it takes a channel, or if `changed` lists what it changes."""
        call = Call(method, tuple(options), self.invoker())
        operands = tuple(map(self.convert, (callee, *arguments, *options.values())))
        channels = [x for x in operands if type(x) is Lifted and is_channel(value_of(x))]
        if changed is None and (method in QUESTIONS or not channels):
            return _plain_if_need_be(self.add(self.tape.add_step, call, operands))
        name = f"{label_of(callee)}.{method}" if method else getattr(callee, "__name__", "a call")
        changed = [*(changed or ()), *channels]
        for x in changed:
            self.notice_change(x)
        return self.add(self.tape.add_effect, call, operands, changed, f"the result of {name}")


def value_of(x: Lifted) -> Any:
    """At the latest run. The trace must not depend on it."""
    return x._recorder.tape.values[x._index]


def label_of(x: Lifted) -> str:
    return x._recorder.tape.steps[x._index].label


def fixed(x: Any) -> Any:
    """Its value, for which alone the trace then holds."""
    if type(x) is not Lifted:
        return x
    if is_mutable(value_of(x)) and not is_channel(value_of(x)):
        x = x._recorder.apply(copy.copy, x)
    if value_of(x) is MISSING:
        return x._recorder.decide(x)
    if is_channel(value_of(x)):
        raise needed_early(x)
    x._recorder.tape.conditions[x._index] = value_key(value_of(x))
    return value_of(x)


def needed_early(x: Lifted) -> Exception:
    return x._recorder.refuse(
        f"code that needs {label_of(x)} before the step has run",
        "it may only be kept or shown, so compute with tensors, and read input outside the step",
    )


def lifting(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function, which now also takes lifted values, and gives one."""

    def lifted(*arguments: Any, **options: Any) -> Any:
        found = next((x for x in (*arguments, *options.values()) if type(x) is Lifted), None)
        if found is None:
            return function(*arguments, **options)
        if options:
            return found._recorder.call(function, None, arguments, options)
        return found._recorder.apply(function, *arguments)

    return lifted


def _plain_if_need_be(x: Lifted) -> Any:
    """What was found within an object. Code tells None and flags by identity."""
    tape, value = x._recorder.tape, value_of(x)
    sources = [tape.values[i] for i in tape.sources([x._index]) if tape.steps[i].roots]
    if value is None or (sources and type(value) in (bool, str)):
        return fixed(x)
    is_object = attributes_of(value) is not None and not is_mutable(value)
    is_opaque = any(is_table(y) or is_channel(y) for y in sources)
    if hasattr(type(value), "__torch_function__") or (is_object and not is_opaque):
        raise x._recorder.refuse(
            f"taking a {type(value).__name__} from {label_of(x)}", "take it outside the step"
        )
    return x


def call_method(x: Lifted, name: str, /, *arguments: Any, **options: Any) -> Any:
    recorder, value = x._recorder, value_of(x)
    is_effect = name in _CHANGES or recorder.is_statement()
    result = recorder.call(x, name, arguments, options, [x] if is_effect else None)
    if is_channel(value):
        return None if returns_nothing(getattr(value, name)) else result
    return None if name in _STORES and value is not MISSING else result


class Lifted(Slot):
    """Where the other operand is a tensor, it is left to that operand."""

    __slots__ = ("_recorder",)
    __array_priority__ = 100
    _recorder: Recorder

    def __init__(self, recorder: Recorder, index: int) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_index", index)

    def __getattr__(self, name: str) -> Any:
        recorder, value = self._recorder, value_of(self)
        if threading.get_ident() != recorder.thread:
            return getattr(value, name)
        known = np.ndarray if self._index in recorder.shapes else value
        if known is np.ndarray and name == "shape":
            return recorder.shapes[self._index]
        is_property = is_a(getattr(type(known), name, None), property)  # Only the tape may run it.
        if name.startswith("_") or not (known is MISSING or is_property or hasattr(known, name)):
            raise AttributeError(name)
        if not is_property and hasattr(getattr(value, name, None), "__self__"):
            return functools.partial(call_method, self, name)
        result = _plain_if_need_be(recorder.apply(getattr, self, name))
        is_layout = name in ("shape", "ndim", "dtype", "size") and not recorder.tape.is_late(result)
        return fixed(result) if is_layout else result

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Until a late attribute is called, nothing tells that it is a method."""
        step = self._recorder.tape.steps[self._index]
        owner, name = step.arguments if step.function is getattr else (self, "__call__")
        return call_method(owner, name, *arguments, **options)

    def __getitem__(self, key: Any) -> Any:
        if is_a(value_of(self), defaultdict):
            return self._recorder.call(self, "__getitem__", [key], {}, [self])
        return _plain_if_need_be(self._recorder.apply(operator.getitem, self, key))

    def __len__(self) -> int:
        shape = self._recorder.shapes.get(self._index)
        return int(shape[0] if shape else fixed(self._recorder.apply(len, self)))

    def __iter__(self) -> Iterator[Any]:
        if is_channel(value_of(self)):
            raise self._recorder.refuse(f"reading {label_of(self)}", "read it outside the step")
        items = self if self._index in self._recorder.shapes else self._recorder.apply(list, self)
        return iter([items[i] for i in range(len(items))])

    def __exit__(self, *_: object) -> None:
        call_method(self, "__exit__", None, None, None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(fixed(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return call_numpy(self._recorder, getattr(ufunc, method), arguments, options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return call_numpy(self._recorder, function, arguments, options)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any, options: Any = None) -> Any:
        """With this, torch's functions accept one. The tracer then sees it first."""
        arguments, options = trees.map_leaves(fixed, (arguments, options or {}))
        return function(*arguments, **options)


def call_numpy(recorder: Recorder, function: Any, arguments: Any, options: Any) -> Any:
    """A function that is called for no result changes its first argument, as `np.add.at` does."""
    changed = None
    if options.get("out") is not None or recorder.is_statement():
        changed = trees.flatten([options.get("out", arguments[:1])])[0]
        if any(type(x) is not Lifted for x in changed):  # The code goes on to use that very array.
            recorder.lift_next_time(changed[0])
            arguments, options = trees.map_leaves(fixed, (arguments, options))
            return function(*arguments, **options)
    return recorder.call(function, None, arguments, options, changed)


def _define_operators() -> None:
    def binary(function: Any, is_reflected: bool = False) -> Any:
        def method(self: Lifted, other: Any) -> Any:
            if type(other) is not Lifted and hasattr(other, "__torch_function__"):
                return NotImplemented
            operands = (other, self) if is_reflected else (self, other)
            if (
                type(other) is not Lifted
                and is_a(other, (list, tuple))
                and function is operator.mul
            ):
                return function(*map(fixed, operands))  # Its items may be anything.
            return self._recorder.apply(function, *operands)

        return method

    def in_place(name: str) -> Any:
        def method(self: Lifted, other: Any) -> Any:
            tape = self._recorder.tape
            may_change = tape.steps[self._index].roots or self._index in self._recorder.shapes
            if is_a(value_of(self), tuple) or not may_change:
                return NotImplemented
            if tape.is_late(self):  # It may be a number.
                call = self._recorder.call
                return call(getattr(operator, name), None, [self, other], {}, [self])
            self._recorder.call(self, name, [other], {}, [self])
            return self

        return method

    def unary(function: Any, is_fixed: bool) -> Any:
        def method(self: Lifted, *rest: Any) -> Any:
            result = self._recorder.apply(function, self, *rest)
            return fixed(result) if is_fixed else result

        return method

    def text(function: Any) -> Any:
        return lambda self, *rest: self._recorder.spell(function, self, *rest)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
        setattr(Lifted, f"__{name}__", binary(getattr(operator, f"__{name}__")))
        setattr(Lifted, f"__r{name}__", binary(getattr(operator, f"__{name}__"), True))
        setattr(Lifted, f"__i{name}__", in_place(f"__i{name}__"))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "matmul"):
        setattr(Lifted, f"__{name}__", binary(getattr(operator, name)))
    for name in ("__setitem__", "__delitem__", "__setattr__", "__enter__"):
        setattr(Lifted, name, lambda self, *rest, name=name: call_method(self, name, *rest))
    pure = (
        operator.neg,
        operator.pos,
        operator.invert,
        abs,
        round,
        math.floor,
        math.ceil,
        math.trunc,
    )
    for function in pure:
        setattr(Lifted, f"__{function.__name__}__", unary(function, is_fixed=False))
    # Python insists on plain results from these.
    for plain in (bool, int, float, operator.index, operator.contains, hash):
        setattr(Lifted, f"__{plain.__name__}__", unary(plain, is_fixed=True))
    for spelling in (str, repr, format):
        setattr(Lifted, f"__{spelling.__name__}__", text(spelling))


_define_operators()


@contextlib.contextmanager
def substituted(places: Sequence[Place], recorder: Recorder) -> Iterator[dict[int, Any]]:
    """Meanwhile each of the places holds a leaf of the tape.

    A tuple is replaced whole. This gives the original of each new one, by the latter's identity.
    """
    holders = [x.parent for x in places if isinstance(x.owner, tuple) and x.parent is not None]
    tuples = [holder.read() for holder in holders]
    originals = [(x, x.read()) for x in (*holders, *places) if not isinstance(x.owner, tuple)]
    try:
        for place in places:
            place.write(recorder.leaf(place.read, place.label, place.read()))
        yield {id(holder.read()): x for holder, x in zip(holders, tuples, strict=True)}
    finally:
        for place, value in originals:
            place.write(value)
