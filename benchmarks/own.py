"""Layers that pullback has never heard of, in plain torch as their users write them.

Each goes through `torch.compile`, for its forward pass and every gradient.
"""

from __future__ import annotations

import abc
import itertools
import math
from dataclasses import dataclass, replace
from random import Random

import torch
from torch.nn import functional

from benchmarks.contest import near
from benchmarks.operators import Operation, Operator
from benchmarks.sampling import off_the_kinks

LEVELS = 4


class _Layer(Operation):
    @abc.abstractmethod
    def forward(self) -> Operator: ...

    def operators(self) -> tuple[Operator, Operator]:
        # Dynamo keeps a few compilations of a function's code, and runs any later one eagerly.
        torch.compiler.reset()
        return torch.compile(self.forward(), backend="pullback", dynamic=False), self.forward()


@dataclass(frozen=True)
class DeformableAttention(_Layer):
    """Each pixel of a pyramid attends to a few sampled points on each of its levels."""

    batch: int
    image: tuple[int, int]
    heads: int = 8
    width: int = 32
    points: int = 4

    def __str__(self) -> str:
        image = "×".join(map(str, self.image))
        heads = f"{self.heads} heads of {self.width}"
        return f"{self.batch}×{image} and its halvings, {heads}, {self.points} points"

    @property
    def size(self) -> float:
        return self.batch * math.prod(self.image) * self.heads * self.width * self.points

    def varied(self, random: Random) -> DeformableAttention:
        lengths = (self.batch, self.heads, self.width, self.points, *self.image)
        batch, heads, width, points, *image = (near(random, length) for length in lengths)
        return DeformableAttention(batch, tuple(image), heads, width, points)

    @property
    def pyramid(self) -> list[tuple[int, int]]:
        return [tuple(-(-n // 2**level) for n in self.image) for level in range(LEVELS)]

    def inputs(self) -> list[torch.Tensor]:
        centres = torch.cat(
            [
                torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in level)).flip(1)
                for level in self.pyramid
            ]
        )
        shape = self.batch, len(centres), self.heads, LEVELS, self.points
        lengths = torch.tensor(self.pyramid).flip(1)[:, None]
        pixels = centres[:, None, None, None] * lengths - 0.5 + 2 * torch.randn(*shape, 2)
        inputs = [
            torch.randn(*shape[:3], self.width),
            (off_the_kinks(pixels) + 0.5) / lengths,
            torch.randn(shape).flatten(3).softmax(3).view(shape),
        ]
        return [x.requires_grad_() for x in inputs]

    def forward(self) -> Operator:
        pyramid = self.pyramid

        def attend(value: torch.Tensor, where: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            batch, queries, heads, width = value.shape
            grids, sampled = 2 * where - 1, []
            for level, image in enumerate(value.split([h * w for h, w in pyramid], 1)):
                image = image.flatten(2).transpose(1, 2).reshape(-1, width, *pyramid[level])
                grid = grids[:, :, :, level].transpose(1, 2).flatten(0, 1)
                sampled.append(functional.grid_sample(image, grid, align_corners=False))
            weights = weights.transpose(1, 2).reshape(batch * heads, 1, queries, -1)
            y = (torch.stack(sampled, -2).flatten(-2) * weights).sum(-1)
            return y.view(batch, heads * width, queries).transpose(1, 2).contiguous()

        return attend


@dataclass(frozen=True)
class Correlation(_Layer):
    """Optical flow's cost volume: each pixel against those near it in a second image."""

    REFORMATTED = (0, 1)

    batch: int
    channels: int
    image: tuple[int, int]
    side: int = 7

    def __str__(self) -> str:
        shape = "×".join(map(str, (self.batch, self.channels, *self.image)))
        return f"{shape}, {self.side}×{self.side} shifts"

    @property
    def size(self) -> float:
        return self.batch * self.channels * math.prod(self.image)

    def varied(self, random: Random) -> Correlation:
        batch, channels, *image = (
            near(random, length) for length in (self.batch, self.channels, *self.image)
        )
        return replace(self, batch=batch, channels=channels, image=tuple(image))

    def inputs(self) -> list[torch.Tensor]:
        return [torch.randn(self.batch, self.channels, *self.image).requires_grad_() for _ in "ab"]

    def forward(self) -> Operator:
        side = self.side

        def correlate(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
            height, width = first.shape[2:]
            padded = functional.pad(second, [side // 2] * 4)
            costs = [
                (first * padded[:, :, i : i + height, j : j + width]).mean(1, keepdim=True)
                for i, j in itertools.product(range(side), repeat=2)
            ]
            return torch.cat(costs, 1)

        return correlate


@dataclass(frozen=True)
class Messages(_Layer):
    """A residual gated graph convolution: each edge's message is gated by both of its ends."""

    nodes: int
    edges: int
    width: int

    def __str__(self) -> str:
        return f"{self.nodes} nodes of {self.width}, {self.edges} edges"

    @property
    def size(self) -> float:
        return self.edges * self.width

    def varied(self, random: Random) -> Messages:
        return Messages(*(near(random, n) for n in (self.nodes, self.edges, self.width)))

    def inputs(self) -> list[torch.Tensor]:
        x = torch.randn(self.nodes, self.width)
        weights = [torch.randn(self.width, self.width) / self.width**0.5 for _ in range(3)]
        edges = torch.randint(self.nodes, (2, self.edges))
        return [x.requires_grad_(), edges, *(weight.requires_grad_() for weight in weights)]

    def forward(self) -> Operator:
        def convolve(x: torch.Tensor, edges: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
            source, target = edges
            key, query, value = (functional.linear(x, weight) for weight in weights)
            gate = torch.sigmoid(key.index_select(0, target) + query.index_select(0, source))
            return x.index_add(0, target, gate * value.index_select(0, source))

        return convolve
