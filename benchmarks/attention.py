"""Attention through `torch.compile`: its forward pass and every gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Self

import torch
from torch.nn import functional

from benchmarks.contest import near
from benchmarks.operators import Operation, Operator


@dataclass(frozen=True)
class Attention(Operation):
    """`scaled_dot_product_attention`."""

    REFORMATTED = ()

    batch: int
    heads: int
    length: int
    width: int
    is_causal: bool = False

    def __str__(self) -> str:
        shape = "×".join(map(str, (self.batch, self.heads, self.length, self.width)))
        return f"{shape}, causal" if self.is_causal else shape

    @property
    def size(self) -> float:
        return self.batch * self.heads * self.length**2 * self.width

    def varied(self, random: Random) -> Self:
        names = "batch", "heads", "length", "width"
        return replace(self, **{name: near(random, getattr(self, name)) for name in names})

    def inputs(self) -> list[torch.Tensor]:
        shape = self.batch, self.heads, self.length, self.width
        return [torch.randn(shape, requires_grad=True) for _ in range(3)]

    def operators(self) -> tuple[Operator, Operator]:
        # Dynamo keeps a few compilations of a function's code, and runs any later one eagerly.
        torch.compiler.reset()
        return torch.compile(self.attend, backend="pullback", dynamic=False), self.attend

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)

    def scores(self, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return q @ k.transpose(-2, -1) / math.sqrt(self.width)

    def distances(self) -> torch.Tensor:
        """From each query back to each key."""
        positions = torch.arange(self.length)
        return positions[:, None] - positions


@dataclass(frozen=True)
class Windowed(Attention):
    window: int = 256

    def __str__(self) -> str:
        return f"{super().__str__()}, the latest {self.window} keys"

    def varied(self, random: Random) -> Self:
        return replace(super().varied(random), window=near(random, self.window))

    def mask(self) -> torch.Tensor:
        return (self.distances() >= 0) & (self.distances() < self.window)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return self.scores(q, k).masked_fill(~self.mask(), -math.inf).softmax(-1) @ v

    def other_peers(self) -> dict[str, Operator]:
        mask = self.mask()
        return {"fused kernel": lambda *x: functional.scaled_dot_product_attention(*x, mask)}


@dataclass(frozen=True)
class Capped(Attention):
    def __str__(self) -> str:
        return f"{super().__str__()}, causal, capped by tanh"

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = 50 * torch.tanh(self.scores(q, k) / 50)
        return scores.masked_fill(self.distances() < 0, -math.inf).softmax(-1) @ v


@dataclass(frozen=True)
class Biased(Attention):
    reach: int = 128

    def __str__(self) -> str:
        return f"{super().__str__()}, a learned bias for {2 * self.reach + 1} distances"

    def varied(self, random: Random) -> Self:
        return replace(super().varied(random), reach=near(random, self.reach))

    def inputs(self) -> list[torch.Tensor]:
        return [*super().inputs(), torch.randn(self.heads, 2 * self.reach + 1, requires_grad=True)]

    def bias(self, table: torch.Tensor) -> torch.Tensor:
        return table[:, self.distances().clamp(-self.reach, self.reach) + self.reach]

    def attend(self, q: torch.Tensor, k: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        v, table = others
        return (self.scores(q, k) + self.bias(table)).softmax(-1) @ v

    def other_peers(self) -> dict[str, Operator]:
        def fused(*x: torch.Tensor) -> torch.Tensor:
            return functional.scaled_dot_product_attention(*x[:3], self.bias(x[3]))

        return {"scaled_dot_product_attention": fused}
