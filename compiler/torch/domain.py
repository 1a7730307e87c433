"""The sizes at which a trace of a torch model holds.

They are those that torch's guards admit, and those of further traces that give the same graph.
torch takes 0 and 1 for constants, so these always need a trace of their own. Where to trace is a
guess, and a poor guess only leaves out sizes that would have been right.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from pullback.compiler.domain import Domain
from pullback.compiler.torch.first_axes import BATCH, FirstAxes
from pullback.ir.errors import PullbackError

MOST_TRACES = 20
"""For sizes of 0 and 1 on several axes at once; and as many for sizes that a guard rules out."""

Sizes = dict[str, int]


def domain_of(axes: FirstAxes, least_batch: int = 0) -> Domain | None:
    """None if there is nothing to check: every size is fixed, or any will do."""
    if axes.guards is None or axes.retrace is None or not axes.example:
        return None
    example = {name: max(size, 2) for name, size in axes.example.items()}
    retrace, seen, cases = axes.retrace, [axes.guards], [axes.guards.case(example)]

    def explore(probes: Iterable[Sizes], most: int | None = None) -> None:
        fresh = (
            probe
            for probe in probes
            if probe.get(BATCH, least_batch) >= least_batch
            and not any(guards.hold(probe) for guards in seen)
        )
        for probe in itertools.islice(fresh, most):
            try:
                guards, is_alike = retrace(probe)
            except (PullbackError, RuntimeError):  # torch's way to say that it is out of memory
                continue
            seen.append(guards)
            if is_alike:
                cases.append(guards.case(probe))

    explore(_tiny(example, [1]))
    explore(_tiny(example, range(2, len(example) + 1)), MOST_TRACES)
    explore(_outliers(example, axes.guards.assumptions.landmarks), MOST_TRACES)
    return Domain(cases)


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
