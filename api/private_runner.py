"""The account of a private step that was loaded from a file."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import PRIVATE_STEPS, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.runner import Runner, as_array
from pullback.draws import Given, History, Source
from pullback.ir import Array
from pullback.ir.errors import PullbackError
from pullback.privacy import Ledger, Privacy, Writer


class LoadedAccount:
    """All that trains or saves goes through it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, settings = runner, dict(runner.interface.privacy or {})
        self.ledger = Ledger.decoded(settings.pop("ledger", None))
        self.privacy = Privacy(**settings)
        self._inputs = [port.name for port in runner.interface.having(Role.INPUT)]
        self._writer, self._history, self._given = Writer(), History(), Given()
        self._source = Source(self.privacy.sample_rate or 1)
        self._lock = threading.Lock()
        self._count(self.privacy.sample_rate)

    @property
    def steps(self) -> int:
        return int(self._runner.copies([PRIVATE_STEPS])[0])

    def __call__(self, entry_point: str, inputs: Mapping[str, Any]) -> list[Array]:
        with Uninterrupted(), self._lock:
            outputs = self._runner(entry_point, inputs)
            if self.privacy.sample_rate is not None:
                self._given.add([as_array(name, inputs[name]) for name in self._inputs])
            if entry_point == "run":
                given, self._given = self._given, Given()
                self._count(self._check(given))
        return outputs

    def discard(self) -> int:
        with Uninterrupted(), self._lock:
            self._given = Given()
            return self._runner.discard()

    def save(self, path: AnyPath) -> None:
        with Uninterrupted(most_presses=0), self._lock:
            bundle = self._runner.bundle
            entry = {**(bundle.interface.privacy or {}), "ledger": self.ledger.encoded()}
            interface = dataclasses.replace(bundle.interface, privacy=entry)
            run = dataclasses.replace(bundle.stages["run"], interface=interface)
            self._runner.bundle = dataclasses.replace(bundle, stages={**bundle.stages, "run": run})
            self._runner.save(path)

    def _check(self, given: Given) -> float | None:
        """Notes any fault of the batch, and returns the rate to account for."""
        rate, mean = self.privacy.sample_rate, self.privacy.expected_batch_size
        if rate is None or mean is None:
            return rate
        history, step, source = self._history, self.ledger.steps + 1, self._source.of(given)
        rate = max(rate, source[0])
        sizes = history.size_fault(given.examples, step, mean, *source)
        self.ledger = self.ledger.with_fault(history.reuse(given, rate, step) or sizes)
        history.remember(given, rate)
        return rate

    def _count(self, rate: float | None) -> None:
        """Bring the ledger up to the program's own count of its steps."""
        settings = self.privacy.noise_multiplier, rate
        self.ledger = self.ledger.raised_to(self.steps, settings, self._writer.name)


def note_discarded(error: BaseException, count: int) -> None:
    """A private step that fails drops its micro-batches. They would join the next draw, which may
    hold the same example, and that would move the sum by twice the bound.
    """
    note = f"The private step has discarded its micro-batches, {count} in all."
    if count and isinstance(error, PullbackError) and len(error.args) == 1:
        error.args = (f"{error}\n{note}",)
    elif count:
        error.add_note(note)
