"""Cores to start from: random ones, or those of a given table."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from pullback.ir.errors import ArgumentError
from pullback.ops.tensor_train import TensorTrain


def random_core(distribution: str, train: TensorTrain, core: int) -> torch.Tensor:
    if distribution not in _DISTRIBUTIONS:
        raise ArgumentError(
            f"weight_dist: expected one of {', '.join(_DISTRIBUTIONS)}; got {distribution!r}"
        )
    return _DISTRIBUTIONS[distribution](train, core)


def _uniform(train: TensorTrain, core: int) -> torch.Tensor:
    variance = 2 / ((train.rows + math.prod(train.q)) * math.prod(train.ranks))
    return torch.rand(train.core_shape(core)).mul_(variance ** (1 / (2 * len(train.p))))


def _approx_normal(train: TensorTrain, core: int) -> torch.Tensor:
    """The tails |x| ≥ 2 of a standard normal, through the inverse of its distribution."""
    shape, tail = train.core_shape(core), math.erfc(math.sqrt(2)) / 2
    x: torch.Tensor = torch.special.ndtri(tail * (1 - torch.rand(shape, dtype=torch.float64)))
    return (x * _signs(shape)).mul_((3 * train.rows) ** (-1 / 6)).to(torch.get_default_dtype())


def _approx_uniform(train: TensorTrain, core: int) -> torch.Tensor:
    """The last core is uniform. The others only pick one of its entries, and a sign."""
    shape, scale = train.core_shape(core), train.rows ** (-1 / (2 * len(train.p)))
    if core == len(train.p) - 1:
        return torch.empty(shape).uniform_(-scale, scale)
    choices = train.ranks[core + 1]
    picks = torch.randint(choices, (math.prod(shape) // choices, 1))
    values = torch.zeros(len(picks), choices).scatter_(1, picks, scale * _signs(picks.shape))
    return values.view(shape)


def _signs(shape: tuple[int, ...]) -> torch.Tensor:
    return 2.0 * torch.randint(2, shape) - 1


_DISTRIBUTIONS: dict[str, Callable[[TensorTrain, int], torch.Tensor]] = {
    "uniform": _uniform,
    "naive-uniform": lambda train, k: torch.rand(train.core_shape(k)) / math.sqrt(train.rows),
    "normal": lambda train, k: torch.randn(train.core_shape(k)) / math.sqrt(train.rows),
    "approx-normal": _approx_normal,
    "approx-uniform": _approx_uniform,
}


def decomposed(table: torch.Tensor, train: TensorTrain) -> list[torch.Tensor]:
    """TT-SVD: split one core after the other off the table, keeping the largest singular values.

    A rank that is higher than the table can use is filled with zeros.
    """
    count = len(train.p)
    padded = torch.nn.functional.pad(table.double(), (0, 0, 0, math.prod(train.p) - train.rows))
    paired = [axis for core in range(count) for axis in (core, count + core)]
    rest = padded.view(*train.p, *train.q).permute(paired)
    cores = []
    for core in range(count):
        before, columns, after = train.slice_shape(core)
        own = rest.reshape(before * train.p[core] * columns, -1)
        if core < count - 1:
            left, values, right = torch.linalg.svd(own, full_matrices=False)
            missing = after - len(values[:after])
            own = torch.nn.functional.pad(left[:, :after], (0, missing))
            rest = torch.nn.functional.pad(values[:after, None] * right[:after], (0, 0, 0, missing))
        cores.append(own.reshape(before, train.p[core], -1).transpose(0, 1).flatten(1))
    # With equal norms, one learning rate suits all cores.
    norms = torch.stack([core.norm() for core in cores])
    scales = norms.log().mean().exp() / norms if norms.all() else torch.ones_like(norms)
    return [(core * scale).to(table.dtype) for core, scale in zip(cores, scales, strict=True)]
