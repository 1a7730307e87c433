"""The account of a private step, in torch or loaded from a file."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pullback.compiler.training.privacy import require_count
from pullback.draws import Given, History, Source, sealed
from pullback.ir.errors import PullbackError
from pullback.privacy import Ledger, Privacy, Writer

# Draws that are replayed begin at their start, or come round to it.
_SEALED_STEPS = 2


@dataclass
class Books:
    """Where an account is kept. Several steps may share them."""

    ledger: Ledger = field(default_factory=Ledger)
    writer: Writer = field(default_factory=Writer)
    history: History = field(default_factory=History)


class Share(NamedTuple):
    """What one process knows of a step."""

    ledger: Ledger
    examples: int = 0
    rate: float = 1
    """To account for. Another step's draw may have a higher one than this step."""
    source: tuple[float, int | None] = 1, None
    fingerprints: Mapping[bytes, int] = {}
    seal: str | None = None


class Account:
    """A step calls `add` for each micro-batch, then `join`, and `commit` once it has succeeded."""

    def __init__(self, privacy: Privacy, books: Books, joint: str | None = None) -> None:
        """Processes that take the same steps write under one `joint` name."""
        self.privacy, self._books, self._joint = privacy, books, joint
        self._source, self._given = Source(privacy.sample_rate or 1), Given()
        self._shares: Sequence[Share] = ()
        self._taken = 0
        self._replayed = 0
        """How far the number of the next noise lies behind the ledger. It matters under a seed."""

    @property
    def ledger(self) -> Ledger:
        return self._books.ledger

    def write(self, ledger: Ledger) -> None:
        self._books.ledger = ledger

    def epsilon(self, delta: float) -> float:
        return self.ledger.epsilon(delta, self.privacy)

    def set_steps(self, count: int) -> None:
        count = require_count("private_steps", count)
        ledger = self.raised(self.ledger, count, self.privacy.sample_rate)
        self.write(ledger.with_gap(False))
        self._replayed = ledger.steps - count

    def add(self, batch: Sequence[Any]) -> None:
        if self.privacy.sample_rate is not None:
            self._given.add(batch)

    def share(self) -> Share:
        ledger, given, history = self.ledger, self._given, self._books.history
        if (rate := self.privacy.sample_rate) is None:
            return Share(ledger)
        source, draw = self._source.of(given), history.draw_of(given, rate)
        rate = max(rate, source[0], draw.rate if draw else 0)
        seal = sealed(given.fingerprints, rate) if self._taken < _SEALED_STEPS else None
        ledger = ledger.with_fault(history.reuse(given, rate))
        return Share(ledger, given.examples, rate, source, given.fingerprints, seal)

    def join(self, shares: Sequence[Share]) -> int:
        """With those of all processes, of which one may have loaded a checkpoint.

        Returns the number of the step's noise.
        """
        self._shares = shares
        return self._joined().steps - self._replayed

    def commit(self) -> None:
        ledger, history, shares = self._joined(), self._books.history, self._shares
        rate, mean = self.privacy.sample_rate, self.privacy.expected_batch_size
        step = ledger.steps + 1
        if rate is not None and mean is not None:
            rates, shards = zip(*(x.source for x in shares), strict=True)
            is_known = len(set(rates)) == 1 and None not in shards
            source = (rates[0], sum(shards)) if is_known else (rate, None)
            history.remember(self._given, rate)
            rate, size = max(x.rate for x in shares), sum(x.examples for x in shares)
            ledger = ledger.with_fault(history.size_fault(size, step, mean, *source))
            copied = history.copy_fault([x.fingerprints for x in shares], ledger.seals, rate, step)
            ledger = ledger.with_fault(copied).with_seals(x.seal for x in shares if x.seal)
        self.write(self.raised(ledger, step, rate))
        self._taken += 1
        self.discard()

    def discard(self) -> None:
        self._given = Given()

    def raised(self, ledger: Ledger, steps: int, rate: float | None) -> Ledger:
        name = self._joint or self._books.writer.name
        return ledger.raised_to(steps, (self.privacy.noise_multiplier, rate), name)

    def _joined(self) -> Ledger:
        return functools.reduce(Ledger.merged, (x.ledger for x in self._shares))


def note_discarded(error: BaseException, count: int) -> None:
    """A private step that fails drops its micro-batches. They would join the next draw, which may
    hold the same example, and that would move the sum by twice the bound.
    """
    note = f"The private step has discarded its micro-batches, {count} in all."
    if count and isinstance(error, PullbackError) and len(error.args) == 1:
        error.args = (f"{error}\n{note}",)
    elif count:
        error.add_note(note)
