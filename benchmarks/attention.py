"""Attention through `torch.compile`: its forward pass and every gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Self

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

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

    def distances(self, like: torch.Tensor | None = None) -> torch.Tensor:
        """From each query back to each key."""
        positions = torch.arange(self.length, device=None if like is None else like.device)
        return positions[:, None] - positions


class Variant(Attention):
    """Written in plain torch. FlexAttention is a peer on a GPU, where it has a backward pass."""

    def flexible(self) -> Operator:
        raise NotImplementedError

    def compiled_peers(self) -> dict[str, Operator]:
        if torch.get_default_device().type != "cuda":
            return {}
        return {"FlexAttention": torch.compile(self.flexible(), dynamic=False)}

    def blocks(self, window: int) -> object:
        """FlexAttention's mask for the latest keys."""

        def is_seen(_: object, __: object, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
            return (i >= j) & (i - j < window)

        device = torch.get_default_device()
        return create_block_mask(is_seen, None, None, self.length, self.length, device)


@dataclass(frozen=True)
class Windowed(Variant):
    window: int = 256

    def __str__(self) -> str:
        return f"{super().__str__()}, the latest {self.window} keys"

    def varied(self, random: Random) -> Self:
        return replace(super().varied(random), window=near(random, self.window))

    def mask(self, like: torch.Tensor | None = None) -> torch.Tensor:
        return (self.distances(like) >= 0) & (self.distances(like) < self.window)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return self.scores(q, k).masked_fill(~self.mask(q), -math.inf).softmax(-1) @ v

    def other_peers(self) -> dict[str, Operator]:
        mask = self.mask()
        return {"fused kernel": lambda *x: functional.scaled_dot_product_attention(*x, mask)}

    def flexible(self) -> Operator:
        blocks = self.blocks(self.window)
        return lambda q, k, v: flex_attention(q, k, v, block_mask=blocks)


@dataclass(frozen=True)
class Capped(Variant):
    def __str__(self) -> str:
        return f"{super().__str__()}, causal, capped by tanh"

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = 50 * torch.tanh(self.scores(q, k) / 50)
        return scores.masked_fill(self.distances(q) < 0, -math.inf).softmax(-1) @ v

    def flexible(self) -> Operator:
        def capped(score: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
            return 50 * torch.tanh(score / 50)

        blocks = self.blocks(self.length)
        return lambda q, k, v: flex_attention(q, k, v, capped, blocks)


@dataclass(frozen=True)
class Biased(Variant):
    reach: int = 128

    def __str__(self) -> str:
        return f"{super().__str__()}, a learned bias for {2 * self.reach + 1} distances"

    def varied(self, random: Random) -> Self:
        return replace(super().varied(random), reach=near(random, self.reach))

    def inputs(self) -> list[torch.Tensor]:
        return [*super().inputs(), torch.randn(self.heads, 2 * self.reach + 1, requires_grad=True)]

    def bias(self, table: torch.Tensor) -> torch.Tensor:
        return table[:, self.distances(table).clamp(-self.reach, self.reach) + self.reach]

    def attend(self, q: torch.Tensor, k: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        v, table = others
        return (self.scores(q, k) + self.bias(table)).softmax(-1) @ v

    def other_peers(self) -> dict[str, Operator]:
        def fused(*x: torch.Tensor) -> torch.Tensor:
            return functional.scaled_dot_product_attention(*x[:3], self.bias(x[3]))

        return {"scaled_dot_product_attention": fused}

    def flexible(self) -> Operator:
        def attend(*x: torch.Tensor) -> torch.Tensor:
            def biased(score: torch.Tensor, *at: torch.Tensor) -> torch.Tensor:
                _, head, i, j = at
                return score + x[3][head, (i - j).clamp(-self.reach, self.reach) + self.reach]

            return flex_attention(*x[:3], biased)

        return attend
