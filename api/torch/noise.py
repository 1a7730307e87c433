"""The memory behind a private step's noise: its key, and the account that numbers the steps."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from pullback.compiler.training.privacy import Privacy
from pullback.ir.errors import ArgumentError
from pullback.privacy import Writer
from pullback.torch.account import TorchAccount
from pullback.torch.accumulation import Group


def new_scalar() -> torch.Tensor:
    """An int64 that may be written in any mode."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device="cpu")


class Noise:
    """Every process adds the same noise to the same sum, so that there is one draw in all."""

    def __init__(
        self, privacy: Privacy, example_size: int, optimizer: torch.optim.Optimizer, group: Group
    ) -> None:
        self._group = group
        gathered = self._from_all((privacy, example_size, Writer().name))
        if len({dataclasses.replace(own, seed=None) for own, _, _ in gathered}) > 1:
            got = ", ".join(str(own) for own, _, _ in gathered)
            raise ArgumentError(f"privacy: expected the same settings on every process, got {got}")
        self.privacy: Privacy = gathered[0][0].for_batches_of(sum(size for _, size, _ in gathered))
        self.account = TorchAccount(self.privacy, optimizer, group, joint=gathered[0][2])
        with torch.inference_mode(False):
            key = torch.zeros(self.privacy.key().shape, dtype=torch.int64, device="cpu")
        self.key, self.steps = self.state = [key, new_scalar()]

    def draw(self) -> None:
        """Before each step."""
        keys, shares = zip(*self._from_all((self.privacy.key(), self.account.share())), strict=True)
        self.key.copy_(torch.from_numpy(keys[0]))
        self.steps.fill_(self.account.join(shares))

    def _from_all(self, value: object) -> list[Any]:
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self._group.size()
        dist.all_gather_object(values, value, self._group)
        return values
