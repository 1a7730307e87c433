"""The settings of private training, and the ledger of the steps that have spent privacy."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pullback.backends.runtime.forms import require_form
from pullback.compiler.training.accounting import epsilon_of
from pullback.compiler.training.privacy import Privacy, require_number
from pullback.ir.errors import ArgumentError, VerificationError

__all__ = ["Privacy"]

Settings = tuple[float, float | None]
"""A noise multiplier and a sample rate."""

CELL = "_privacy_ledger"
"""An attribute of trained modules and of loaded parameters: a list of one encoded ledger. Copies
and pickles of a model keep it, without a need for pullback."""

_MOST_MARKS = 64
_MOST_SEALS = 32
_FORM = {
    "steps": [[(float, int), (float, int, None), int]],
    "fault": (str, None),
    "marks?": {str: [int]},
    "seals?": [str],
    "gap?": bool,
}


class Writer:
    """One who adds steps to a ledger, and never goes back to an earlier one."""

    def __init__(self) -> None:
        self._token = secrets.token_hex(8)

    @property
    def name(self) -> str:
        """A forked process goes its own way, so it has another."""
        return f"{self._token}{os.getpid():x}"


@dataclass(frozen=True)
class Ledger:
    """It can only grow. It reveals nothing of the data, such as a batch's size."""

    counts: Counter[Settings] = field(default_factory=Counter)
    fault: str | None = None
    """Why some batches cannot have been Poisson draws."""
    marks: Mapping[str, Counter[Settings]] = field(default_factory=dict)
    """The `counts` as each of the latest writers left them, the last one's first. Two ledgers with
    a writer in common share the steps of its lesser mark. To forget one can only overstate a union.
    """
    seals: tuple[str, ...] = ()
    """Of the first draws of the latest writers, the last one first. See `draws.sealed`."""
    has_gap: bool = False
    """Whether the weights may have had private steps that it lacks."""

    @property
    def steps(self) -> int:
        return self.counts.total()

    def raised_to(self, steps: int, settings: Settings, writer: str) -> Ledger:
        """The steps that it lacks are added at those settings."""
        if steps <= self.steps:
            return self
        counts = self.counts + Counter({settings: steps - self.steps})
        return dataclasses.replace(self, counts=counts)._marked(writer)

    def merged(self, other: Ledger) -> Ledger:
        """The steps of both. Those that they are known to share count once."""
        if other is self:
            return self
        ledger = self._union(other).with_fault(self.fault or other.fault)
        return ledger.with_gap(self.has_gap or other.has_gap)

    def _union(self, other: Ledger) -> Ledger:
        shared: Counter[Settings] = Counter()
        for writer in self.marks.keys() & other.marks.keys():
            shared |= self.marks[writer] & other.marks[writer]
        for whole, part in (self, other), (other, self):
            if shared == part.counts:
                return whole
        marks: dict[str, Counter[Settings]] = {}
        by_age = itertools.chain(*itertools.zip_longest(self.marks.items(), other.marks.items()))
        for writer, mark in filter(None, by_age):
            marks[writer] = marks.get(writer, mark) | mark
        # Whoever merges these two gets the same steps, and so the same name for them.
        name = hashlib.sha256(f"{self.encoded()}{other.encoded()}".encode()).hexdigest()[:16]
        counts = self.counts + other.counts - shared
        return Ledger(counts, None, marks, other.seals).with_seals(self.seals)._marked(name)

    def _marked(self, writer: str) -> Ledger:
        others = [x for x in self.marks.items() if x[0] != writer][: _MOST_MARKS - 1]
        return dataclasses.replace(self, marks=dict([(writer, self.counts), *others]))

    def with_fault(self, fault: str | None) -> Ledger:
        return self if self.fault or not fault else dataclasses.replace(self, fault=fault)

    def with_gap(self, has_gap: bool) -> Ledger:
        return dataclasses.replace(self, has_gap=has_gap)

    def with_seals(self, new: Iterable[str]) -> Ledger:
        return dataclasses.replace(self, seals=(*dict.fromkeys([*new, *self.seals]),)[:_MOST_SEALS])

    def epsilon(self, delta: float, privacy: Privacy) -> float:
        delta = require_number("epsilon: delta", delta, "a number in (0, 1)", lambda x: 0 < x < 1)
        counts = {(noise, rate): n for (noise, rate), n in self.counts.items() if rate is not None}
        if privacy.sample_rate is None or len(counts) < len(self.counts):
            raise ArgumentError(
                "epsilon: expected a Privacy with a sample_rate at every step, got None for it"
            )
        if self.fault:
            raise VerificationError(
                f"epsilon: {self.fault}. No ε holds for this run: start anew with another "
                "model, and give each step one batch from step.batches(dataset, steps)"
            )
        if self.has_gap:
            raise VerificationError(
                "epsilon: expected a ledger of all private steps, got an optimizer or weights with "
                "a past that it does not cover. Load a torch.distributed.checkpoint after "
                "train_step, since it drops the ledger before. Or set step.private_steps to the "
                f"number of all private steps so far, of which the ledger has {self.steps}"
            )
        return epsilon_of(counts, delta)

    def encoded(self) -> str:
        rows = [[*settings, count] for settings, count in self.counts.items()]
        marks = {name: [mark[key] for key in self.counts] for name, mark in self.marks.items()}
        data = {"steps": rows, "fault": self.fault, "marks": marks}
        return json.dumps(data | {"seals": self.seals, "gap": self.has_gap}, separators=(",", ":"))

    @staticmethod
    def decoded(text: str | None) -> Ledger:
        if text is None:
            return Ledger()
        try:
            require_form(data := json.loads(text), _FORM, "ledger")
            counts: Counter[Settings] = Counter()
            for noise, rate, count in data["steps"]:
                Privacy(1, noise, 1, rate)  # checks their ranges
                counts[noise, rate] += count
            # Ledgers without marks pass for one writer's.
            rows = data.get("marks", {"": counts.values()}).items()
            marks = {name: +Counter(dict(zip(counts, row, strict=True))) for name, row in rows}
            seals = tuple(data.get("seals", ()))
            return Ledger(counts, data["fault"], marks, seals, data.get("gap", False))
        except (RecursionError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"expected a privacy ledger as it was saved, got {text!r:.200}: {error}"
            ) from None
