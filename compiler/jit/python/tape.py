"""The Python that each call of a trace runs again, on the present values.

An *early* step runs before the compiled code, which may take its value. A *condition* says that the
trace holds for one value of it only. A *late* step runs afterwards, once the call has succeeded: it
needs results of the call, or has an effect.

    warm = min(1, step / 100)        early
    if step % 2: …                   early, and bool(step % 2) must stay True
    log.write(f"{loss.item()}")      late
    counts[0] += 1; x / counts[0]    the write is late, but also rehearsed early and then undone
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.jit.python.opaque import is_channel, is_table
from pullback.compiler.jit.python.places import (
    ARRAYS,
    BUFFERS,
    CONTAINERS,
    MISSING,
    VIEWS,
    is_a,
    refill,
    value_key,
)

# Their last argument has no bearing on the length.
_STORES = ("append", "appendleft", "__setitem__", "__setattr__")


class Slot:
    """The value of one step."""

    __slots__ = ("_index",)
    _index: int


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_late: bool
    label: str
    """Of where its value comes from, for errors."""
    roots: frozenset[int]
    """The leaves whose mutable objects its value may be a part of."""


@dataclass(frozen=True)
class Call:
    """Of its first argument, or of that one's method. The last arguments are the keywords."""

    method: str | None
    keywords: tuple[str, ...]
    invoke: Callable[..., Any] = field(repr=False)

    def __call__(self, callee: Any, *values: Any) -> Any:
        count = len(values) - len(self.keywords)
        function = callee if self.method is None else getattr(callee, self.method)
        options = dict(zip(self.keywords, values[count:], strict=True))
        return self.invoke(function, values[:count], options)


def is_mutable(value: object) -> bool:
    return is_a(value, (*CONTAINERS, *ARRAYS, *VIEWS)) or is_table(value) or is_channel(value)


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.conditions: dict[int, object] = {}
        self.values: list[Any] = []
        """Of each step, at the latest run."""
        self.written: set[int] = set()
        """The roots that effects change."""
        self.overwritten: set[int] = set()
        """The steps whose values a function changes in place, as `+=` and numpy's `out=` do."""
        self.failed: int | None = None
        """The step at which the latest run stopped."""
        self._unsure: set[int] = set()
        """The roots that hold late values."""
        self._blind: set[int] = set()
        """Those of which not even the length is known early."""
        self._pending: list[int] = []
        self._rehearsed: set[int] = set()
        self._undo: list[Callable[[], Any]] = []

    # Around each call

    def run(self) -> bool:
        """Before a call. False if the code would now take another way, or fail."""
        if not self._rehearsed:
            return self._run()
        with Uninterrupted():
            try:
                return self._run()
            finally:
                self.undo()

    def finish(self) -> None:
        """After a call."""
        for index, step in enumerate(self.steps):
            if step.is_late:
                self.values[index] = self._evaluate(step)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _run(self) -> bool:
        with contextlib.suppress(Exception):  # A new trace meets it again, in the user's own code.
            for index, step in enumerate(self.steps):
                self.failed = index
                if index in self._rehearsed:
                    self._rehearse(step)
                elif not step.is_late:
                    self.values[index] = value = self._evaluate(step)
                    if index not in self.conditions:
                        if value is None:  # `is None` tells without asking the tape.
                            return False
                    elif value_key(value) != self.conditions[index]:
                        return False
            self.failed = None
        return self.failed is None

    def _evaluate(self, step: Step) -> Any:
        values = self.values
        return step.function(
            *[values[x._index] if issubclass(type(x), Slot) else x for x in step.arguments]
        )

    def _rehearse(self, step: Step) -> None:
        target = self.values[step.arguments[0]._index]
        if type(target) is list and getattr(step.function, "method", None) == "append":
            self._undo.append(partial(target.__delitem__, slice(len(target), None)))
        else:
            contents = bytes(target) if is_a(target, BUFFERS) else copy.copy(target)
            self._undo.append(partial(refill, target, contents))
        known = [0 if self.is_late(x) else x for x in step.arguments]
        self._evaluate(step._replace(arguments=tuple(known)))

    # After the trace

    @property
    def signature(self) -> object:
        """Equal for tapes that compute alike."""

        def name(x: Any) -> object:
            return x._index if is_a(x, Slot) else getattr(x, "__qualname__", None) or repr(x)

        return [list(map(name, (x.function, *x.arguments))) for x in self.steps], self.conditions

    def sources(self, indices: Iterable[int]) -> set[int]:
        """Those steps, and all that they depend on."""
        needed = set(indices)
        for index in reversed(range(len(self.steps))):
            if index in needed:
                needed.update(x._index for x in self.steps[index].arguments if is_a(x, Slot))
        return needed

    def drop(self, indices: set[int]) -> None:
        """Those of the late steps that no other needs."""
        late = {index for index, step in enumerate(self.steps) if step.is_late}
        for index in late - self.sources(late - indices):
            self.steps[index] = Step(int, (), False, "", frozenset())

    # During the trace

    def is_late(self, x: Any) -> bool:
        return is_a(x, Slot) and self.steps[x._index].is_late

    def add_leaf(self, read: Callable[[], Any], label: str, value: Any) -> int:
        """If the value is `MISSING`, it is late."""
        roots = frozenset([len(self.steps)] if is_mutable(value) else [])
        return self._add(Step(read, (), value is MISSING, label, roots), value)

    def add_step(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
        """Of a function without effects."""
        is_late = self._are_late(arguments, is_counting=function is len or function is bool)
        slots = sorted(self._steps_of(arguments), key=lambda x: not x.is_late)
        label = slots[0].label if slots else ""
        step = Step(function, arguments, is_late, label, self._roots(arguments))
        value = MISSING if is_late else self._evaluate(step)
        is_part = is_late or is_mutable(value) or callable(value)
        return self._add(step if is_part else step._replace(roots=frozenset()), value)

    def add_late(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
        return self._add(Step(function, arguments, True, "", frozenset()), MISSING)

    def add_effect(
        self, call: Call, arguments: tuple[Any, ...], changed: Sequence[Slot], label: str
    ) -> int:
        # Logging changes nothing that code reads.
        changed = [x for x in changed if not is_a(self.values[x._index], logging.Logger)]
        self.written |= (roots := self._roots(changed))
        if call.method is None:
            self.overwritten.update(x._index for x in changed)
        if call.method is not None and changed and self._can_rehearse(call, arguments):
            self._pending.append(len(self.steps))
            if self.is_late(arguments[-1]) or self._roots(arguments[1:]) & self._unsure:
                self._unsure |= roots
        else:
            self._blind |= roots
        return self._add(Step(call, arguments, True, label, roots | {len(self.steps)}), MISSING)

    def _can_rehearse(self, call: Call, arguments: tuple[Any, ...]) -> bool:
        target, *rest = arguments
        is_plain = is_a(self.values[target._index], (*CONTAINERS, *ARRAYS, *BUFFERS))
        if not is_plain or self._roots([target]) & self._blind:
            return False
        if call.method in _STORES:
            self._are_late([rest.pop()])
        return not self._are_late(rest)

    def _are_late(self, arguments: Sequence[Any], is_counting: bool = False) -> bool:
        """If not, the writes that they wait for are now rehearsed."""
        roots = self._roots(arguments)
        is_unknown = roots & self._blind or (roots & self._unsure and not is_counting)
        if is_unknown or any(map(self.is_late, arguments)):
            return True
        for index in [i for i in self._pending if self.steps[i].roots & roots]:
            self._pending.remove(index)
            self._rehearsed.add(index)
            self._rehearse(self.steps[index])
        return False

    def _steps_of(self, arguments: Iterable[Any]) -> list[Step]:
        return [self.steps[x._index] for x in arguments if is_a(x, Slot)]

    def _roots(self, arguments: Iterable[Any]) -> frozenset[int]:
        return frozenset(root for step in self._steps_of(arguments) for root in step.roots)

    def _add(self, step: Step, value: Any) -> int:
        self.steps.append(step)
        self.values.append(value)
        return len(self.steps) - 1
