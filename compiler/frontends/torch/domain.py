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
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.training.domain import ANY_SIZE, BATCH, Case, Domain
from pullback.ir.errors import PullbackError

MOST_TRACES = 20
"""For sizes of 0 and 1 on several axes at once; and as many for each other kind of probe."""

Sizes = dict[str, int]


def domain_of(trace: Trace, least_batch: int = 0) -> Domain:
    example = {name: max(size, 2) for name, size in trace.example.items()}
    if not example:
        return ANY_SIZE
    cases = [trace.guards.case(example)]
    settled = [trace.guards]  # of the traces that are known to be alike, or to take another branch

    def is_open(probe: Sizes) -> bool:
        is_wanted = probe.get(BATCH, least_batch) >= least_batch
        return is_wanted and not any(guards.hold(probe) for guards in settled)

    def explore(probe: Sizes) -> None:
        guards, is_alike = None, False
        with contextlib.suppress(PullbackError):
            guards, is_alike = trace.retrace(probe)
        if guards is not None and is_alike:
            cases.append(guards.case(probe))
        elif max(probe.values()) > 1 and trace.suits(trace.lengths_at(probe)):
            # Only the formulas differ, as when `batch // 2` is 1. At these very sizes they agree.
            cases.append(Case({name: Span(n, n) for name, n in probe.items()}))
            return
        if guards is not None:
            settled.append(guards)

    for probes, most in (
        (_tiny(example, [1]), None),
        (_tiny(example, range(2, len(example) + 1)), MOST_TRACES),
        (_outliers(example, trace.guards.landmarks), MOST_TRACES),
        (() if trace.guards.divisors else _remainders(example), None),
    ):
        for probe in itertools.islice(filter(is_open, probes), most):
            # What is special in a batch is so for a single example too, as `predict` often has.
            alone = [probe | {BATCH: 1}] if probe.get(BATCH) == example.get(BATCH, 0) else []
            for sizes in [probe, *filter(is_open, alone)]:
                # The second is torch's way to say that it is out of memory.
                with contextlib.suppress(PullbackError, RuntimeError):
                    explore(sizes)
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


def _remainders(example: Sizes) -> Iterator[Sizes]:
    """The example, with each remainder of its inner sizes, such as an odd height and an odd width.

    A crop that cuts nothing leaves its tensor contiguous, and torch notes that among its guards.
    """
    names = [name for name in example if name != BATCH]
    shifts = itertools.product(range(4 if len(names) <= 2 else 2), repeat=len(names))
    for shift in itertools.islice(shifts, MOST_TRACES):
        probe = example | {name: example[name] + n for name, n in zip(names, shift, strict=True)}
        yield from (probe, probe | {BATCH: 1}) if BATCH in example else [probe]
