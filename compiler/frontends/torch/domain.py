"""The sizes at which a trace of a torch model holds.

They are those that torch's guards admit, and those of further traces that give the same graph.
torch takes 0 and 1 for constants, so these always need a trace of their own. Where to trace is a
guess, and a poor guess only leaves out sizes that would have been right.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping

from pullback.backends.runtime.interface import Span
from pullback.compiler.frontends.torch.first_axes import BATCH, FirstAxes, Guards, Retrace
from pullback.compiler.training.domain import Case, Domain
from pullback.ir.errors import PullbackError

MOST_TRACES = 20
"""For sizes of 0 and 1 on several axes at once; and as many for sizes that a guard rules out."""

Sizes = dict[str, int]


def domain_of(axes: FirstAxes, least_batch: int = 0) -> Domain | None:
    """None if there is nothing to check: every size is fixed, or any will do."""
    if axes.guards is None or axes.retrace is None or not axes.example:
        return None
    example = {name: max(size, 2) for name, size in axes.example.items()}
    search = _Search(axes, axes.retrace, axes.guards, example, least_batch)
    search.explore(_tiny(example, [1]))
    search.explore(_tiny(example, range(2, len(example) + 1)), MOST_TRACES)
    search.explore(_outliers(example, axes.guards.assumptions.landmarks), MOST_TRACES)
    return Domain(search.cases)


class _Search:
    def __init__(
        self, axes: FirstAxes, retrace: Retrace, first: Guards, example: Sizes, least_batch: int
    ) -> None:
        self._axes, self._retrace, self._least_batch = axes, retrace, least_batch
        self.cases = [first.case(example)]
        self._settled = [first]
        """Of the traces that are known to be alike, or to take another branch."""

    def explore(self, probes: Iterable[Sizes], most: int | None = None) -> None:
        for probe in itertools.islice(filter(self._is_open, probes), most):
            # The second is torch's way to say that it is out of memory.
            with contextlib.suppress(PullbackError, RuntimeError):
                self._try(probe)

    def _is_open(self, probe: Sizes) -> bool:
        is_wanted = probe.get(BATCH, self._least_batch) >= self._least_batch
        return is_wanted and not any(guards.hold(probe) for guards in self._settled)

    def _try(self, probe: Sizes) -> None:
        guards, is_alike = None, False
        with contextlib.suppress(PullbackError):
            guards, is_alike = self._retrace(probe)
        if guards is not None and is_alike:
            self.cases.append(guards.case(probe))
        elif max(probe.values()) > 1 and self._axes.suit(self._axes.lengths_at(probe)):
            # Only the formulas differ, as when `batch // 2` is 1. At these very sizes they agree.
            self.cases.append(Case({name: Span(n, n) for name, n in probe.items()}))
            return
        if guards is not None:
            self._settled.append(guards)


def _tiny(example: Sizes, counts: Iterable[int]) -> Iterator[Sizes]:
    """The example, with so many of its sizes at 1 or 0."""
    for count in counts:
        for names in itertools.combinations(example, count):
            for values in itertools.product((1, 0), repeat=count):
                yield example | dict(zip(names, values, strict=True))


def _outliers(example: Mapping[str, int], landmarks: Iterable[int]) -> Iterator[Sizes]:
    """The example, with one size near a number that it is compared with, or else small."""
    near = sorted({n + shift for n in landmarks for shift in (-1, 0, 1)})
    for size in dict.fromkeys([*near, *range(17)]):
        if size >= 2:
            yield from ({**example, name: size} for name in example)
