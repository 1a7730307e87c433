"""One linear layer with a bias: the forward pass and every gradient, through autograd."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from random import Random

import torch
from torch.nn.functional import linear

from benchmarks.contest import near
from benchmarks.operators import Operation, Operator


@dataclass(frozen=True)
class Linear(Operation):
    rows: int
    depth: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.depth} → {self.columns}"

    @property
    def size(self) -> float:
        return self.rows * self.depth * self.columns

    def varied(self, random: Random) -> Linear:
        return Linear(*(near(random, length) for length in astuple(self)))

    def inputs(self) -> list[torch.Tensor]:
        shapes = (self.rows, self.depth), (self.columns, self.depth), (self.columns,)
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    def operators(self) -> tuple[Operator, Operator]:
        # Dynamo would give up after a few shapes.
        torch.compiler.reset()
        return torch.compile(linear, backend="pullback", fullgraph=True, dynamic=False), linear
