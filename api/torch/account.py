"""A private step's account in torch: in its optimizer for checkpoints, and on its model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pullback.account import Account, Books
from pullback.compiler.frontends.torch.optimizer.roots import groups_of, optimizers_in
from pullback.privacy import CELL, Ledger, Privacy
from pullback.torch.accumulation import Group
from pullback.torch.sampling import Batches, Sampler

LEDGER = "privacy_ledger"
"""A key of the first parameter group. Every optimizer saves and loads its groups as they are, while
it would drop a key of the `state_dict()` itself, and may expect its own entries throughout `state`.
"""


@dataclass
class _Books(Books):
    """What an optimizer keeps whatever becomes of its groups. A copy of it starts from those."""

    text: str | None = None
    parts: dict[int, weakref.ref[Any]] = field(default_factory=dict)
    """The modules and parameters of its models, any of which may have a cell."""
    cells: dict[int, list[str]] = field(default_factory=dict)
    """Those of the modules that it trains, and of all that hold them."""
    found: set[str] = field(default_factory=set)
    """What the parts held when the ledger was last written."""

    def carried(self) -> set[str]:
        parts = (vars(x) for part in self.parts.values() if (x := part()) is not None)
        return {x[CELL][0] for x in parts if CELL in x}


_BOOKS: weakref.WeakKeyDictionary[Any, _Books] = weakref.WeakKeyDictionary()


class TorchAccount(Account):
    _books: _Books

    def __init__(
        self, privacy: Privacy, optimizer: torch.optim.Optimizer, group: Group, joint: str
    ) -> None:
        # The innermost optimizer's books serve all its wrappers.
        books = [*_books_of(optimizer).values()][-1]
        super().__init__(privacy, books, None if group is None else joint)
        self._optimizer = optimizer
        self._sampler = Sampler(privacy, group, books.history, self._source)
        is_new = books.text is None and not any(LEDGER in x for x in groups_of(optimizer))
        has_gap = is_new and any(map(_has_a_past, optimizers_in(optimizer).values()))
        # From here on, torch.distributed.checkpoint finds a key to load the ledger into.
        self.write(self.ledger.with_gap(True) if has_gap else self.ledger)

    @property
    def ledger(self) -> Ledger:
        return _read(self._optimizer)

    def write(self, ledger: Ledger) -> None:
        _write(self._optimizer, ledger)

    def follow(self, model: torch.nn.Module) -> None:
        """Take on what its weights have cost, and keep that up to date for any other optimizer."""
        books, own = self._books, [self.ledger.encoded()]
        books.parts |= {id(x): weakref.ref(x) for x in (*model.modules(), *model.parameters())}
        ledger, groups = self.ledger, groups_of(self._optimizer)
        trained = {id(x) for group in groups for x in group["params"] if x.requires_grad}
        for module in model.modules():
            # An adapter may be merged into its frozen layer, and then only their holder is left.
            if not trained.isdisjoint(map(id, module.parameters())):
                cell = vars(module).setdefault(CELL, own)
                books.cells[id(cell)] = cell
        self.write(ledger)

    def batches(
        self, dataset: Any, steps: int, most: int | None, options: dict[str, Any]
    ) -> Batches:
        return Batches(self._sampler, dataset, steps, most, options, self.ledger.steps)


def _has_a_past(optimizer: Any) -> bool:
    """Whether it has taken steps or loaded a checkpoint, even one of which no state has arrived."""
    own = vars(optimizer)
    states = (x for x in own.get("state", {}).values() if isinstance(x, dict))
    # `state_dict` moves "params" behind a group's settings, while a new group gets them after it.
    ends = ([*group][[*group].index("params") :] for group in own.get("param_groups", ()))
    defaults = own.get("defaults", {}).keys()
    is_loaded = bool(defaults) and any(map(defaults.isdisjoint, ends))
    # Adagrad starts with a state, at step 0. An empty one comes from a flattened checkpoint.
    return is_loaded or any(x.get("step", True) for x in states)


def _books_of(optimizer: Any) -> dict[Any, _Books]:
    """Its own, and those of the optimizers that it wraps: any of them may be saved or loaded."""
    owners = optimizers_in(optimizer).values()
    for x in (x for x in owners if x not in _BOOKS):
        _BOOKS[x] = _Books()
        for name, hook in _HOOKS.items():
            # A wrapper may have no hooks, or borrow them, which loading would put an end to.
            if (hooks := getattr(x, f"_optimizer_{name}s", None)) is not None:
                vars(x).setdefault(f"_optimizer_{name}s", hooks)
                if hook not in hooks.values():
                    getattr(x, f"register_{name}")(hook)
    return {x: _BOOKS[x] for x in owners}


def _read(optimizer: Any) -> Ledger:
    kept = _books_of(optimizer)
    known = [x.text for x in kept.values()]
    # A checkpoint that closes a gap may reach only the optimizer within a wrapper.
    ledgers = [b.ledger.with_gap(False) if _wraps(x) else b.ledger for x, b in kept.items()]
    texts = [group.get(LEDGER) for x in kept for group in vars(x).get("param_groups", ())]
    texts += sorted(text for x in kept.values() for text in x.carried() - x.found)
    new = [Ledger.decoded(x) for x in texts if x not in (None, *known)]
    return functools.reduce(Ledger.merged, [*ledgers, *new])


def _wraps(optimizer: Any) -> bool:
    return len(optimizers_in(optimizer)) > 1


def _write(optimizer: Any, ledger: Ledger) -> None:
    text = ledger.encoded()
    for x, books in _books_of(optimizer).items():
        for cell in books.cells.values():
            cell[0] = text
        books.ledger, books.text, books.found = ledger, text, books.carried()
        for position, group in enumerate(vars(x).get("param_groups", ())):
            if position == 0 or LEDGER in group:
                group[LEDGER] = text


def _settle(optimizer: Any) -> None:
    _write(optimizer, _read(optimizer))


def _before_loading(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Keep what the groups hold, and refuse a broken ledger while nothing has changed."""
    groups = state.get("param_groups", ())
    brought = [Ledger.decoded(group[LEDGER]) for group in groups if LEDGER in group]
    ledger = _read(optimizer)
    # Before the first step, a checkpoint replaces all that the optimizer's past was.
    _write(optimizer, ledger if ledger.steps else ledger.with_gap(not brought))


_HOOKS = {
    "state_dict_pre_hook": _settle,
    "load_state_dict_pre_hook": _before_loading,
    "load_state_dict_post_hook": _settle,
}
