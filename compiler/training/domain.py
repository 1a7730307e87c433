"""The sizes at which a traced graph is what its model does.

A step in memory traces again at any other size. A file cannot, so it has to check.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from pullback import ops
from pullback.backends.runtime.interface import Span
from pullback.ir import Tensor, as_tensor, named
from pullback.ir.errors import ShapeError

BATCH = "batch"
COMPLAINT = "the model was traced for other sizes"


@dataclass(frozen=True, order=True)
class Condition:
    text: str
    names: frozenset[str]
    """The sizes that it is about."""
    ok: Tensor = field(compare=False)
    """A bool scalar."""

    @property
    def message(self) -> str:
        return f"{COMPLAINT}: expected {self.text}"


@dataclass(frozen=True)
class Case:
    """The sizes that one trace covers: a span for each name, less what the conditions rule out."""

    spans: Mapping[str, Span]
    conditions: frozenset[Condition] = frozenset()

    def requirements(self) -> Iterator[Condition]:
        for name, span in self.spans.items():
            size, names = as_tensor(named(name)), frozenset([name])
            if span.least == span.most:
                yield Condition(f"{name} == {span.least}", names, size == span.least)
            elif span.least and span.most is not None:
                is_within = (size >= span.least) & (size <= span.most)
                yield Condition(f"{span.least} <= {name} <= {span.most}", names, is_within)
            elif span.least:
                yield Condition(f"{name} >= {span.least}", names, size >= span.least)
            elif span.most is not None:
                yield Condition(f"{name} <= {span.most}", names, size <= span.most)
        yield from sorted(self.conditions)


class Domain:
    """A union of cases, at least one."""

    def __init__(self, cases: Sequence[Case]) -> None:
        for name in cases[0].spans:
            cases = _joined(cases, name)
        self._cases = cases

    @property
    def spans(self) -> dict[str, Span]:
        """The narrowest that hold all cases."""
        names = self._cases[0].spans
        return {name: _hull([case.spans[name] for case in self._cases]) for name in names}

    @property
    def condition(self) -> Condition | None:
        """None if any size will do."""
        cases = [list(case.requirements()) for case in self._cases]
        if not all(cases):
            return None
        return Condition(
            ", or ".join(" and ".join(part.text for part in case) for case in cases),
            frozenset(name for case in cases for part in case for name in part.names),
            reduce(operator.or_, (reduce(operator.and_, (x.ok for x in case)) for case in cases)),
        )

    def guard(self, y: Tensor) -> Tensor:
        """y, in a run that stops at sizes that lie within `spans` and yet in no case."""
        first, *others = self._cases
        conditions = [self.condition] if others else sorted(first.conditions)
        for condition in filter(None, conditions):
            # The error goes on with "got" and this size, so among several it must be named.
            first_name, *rest = sorted(condition.names)
            size, title = as_tensor(named(first_name)), f"{first_name}: " if rest else ""
            checked = ops.check(size, condition.ok, title + condition.message, ShapeError)
            y = (checked == size).select(y, ops.zeros((), y.dtype))
        return y


def _joined(cases: Iterable[Case], name: str) -> list[Case]:
    """Cases that differ only in this size, and leave no gap in it, become one."""
    result: list[Case] = []
    latest: dict[object, int] = {}
    for case in sorted(cases, key=lambda case: case.spans[name].least):
        own = case.spans[name]
        rest = case.conditions, *(span for other, span in case.spans.items() if other != name)
        if rest in latest:
            earlier = result[latest[rest]].spans[name]
            if earlier.most is None or own.least <= earlier.most + 1:
                spans = {**case.spans, name: _hull([earlier, own])}
                result[latest[rest]] = Case(spans, case.conditions)
                continue
        latest[rest] = len(result)
        result.append(case)
    return result


def _hull(spans: Sequence[Span]) -> Span:
    ends = [span.most for span in spans if span.most is not None]
    return Span(min(span.least for span in spans), max(ends) if len(ends) == len(spans) else None)


ANY_SIZE = Domain([Case({})])
