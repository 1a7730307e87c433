"""A saved private step's code, with all that trains or saves entered in its account."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pullback.account import Account, Books
from pullback.backends.runtime.bundle import Bundle
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import PRIVATE_STEPS, READ_ONLY, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.runner import Runner, as_array
from pullback.ir import Array
from pullback.privacy import Ledger, Privacy


class PrivateRunner(Runner):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        settings = dict(self.interface.privacy or {})
        ledger = Ledger.decoded(settings.pop("ledger", None))
        self.account = account = Account(Privacy(**settings), Books())
        # A file from 0.1.0 has only the program's own count.
        counted = int(self.copies([PRIVATE_STEPS])[0])
        account.write(account.raised(ledger, counted, account.privacy.sample_rate))
        self._inputs = [port.name for port in self.interface.having(Role.INPUT)]
        self._accounting = threading.Lock()

    def __call__(self, entry_point: str, given: Mapping[str, Any]) -> list[Array]:
        if entry_point in READ_ONLY:
            return super().__call__(entry_point, given)
        with Uninterrupted(), self._accounting:
            outputs = super().__call__(entry_point, given)
            self.account.add([as_array(name, given[name]) for name in self._inputs])
            if entry_point == "run":
                self.account.join([self.account.share()])
                self.account.commit()
        return outputs

    def discard(self) -> int:
        with Uninterrupted(), self._accounting:
            self.account.discard()
            return super().discard()

    def save(self, path: AnyPath) -> None:
        with Uninterrupted(most_presses=0), self._accounting:
            stages, interface = self.bundle.stages, self.bundle.interface
            entry = {**(interface.privacy or {}), "ledger": self.account.ledger.encoded()}
            interface = dataclasses.replace(interface, privacy=entry)
            run = dataclasses.replace(stages["run"], interface=interface)
            self.bundle = dataclasses.replace(self.bundle, stages={**stages, "run": run})
            super().save(path)

    def set_steps(self, count: int) -> None:
        with Uninterrupted(), self._accounting:
            self._require_between_steps("set private_steps")
            self.account.set_steps(count)
            self._recount()

    def inherit(self, ledgers: Iterable[str], counted: int) -> None:
        """What new weights have cost. A library has `counted` its steps, but not their settings."""
        with Uninterrupted(), self._accounting:
            ledger = self.account.ledger
            for text in ledgers:
                ledger = ledger.merged(Ledger.decoded(text))
            self.account.write(ledger.with_gap(ledger.has_gap or counted > ledger.steps))
            self._recount()

    def _recount(self) -> None:
        self.assign({PRIVATE_STEPS: np.array(self.account.ledger.steps)})
