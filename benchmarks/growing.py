"""Narrow models for `scaling`: some of any depth, and some for batches of any size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import pullback as pb


@dataclass(frozen=True)
class Job:
    """`model` takes the depth, and `batch` the size."""

    model: Callable[[int], nn.Module]
    batch: Callable[[int], tuple[Tensor, Tensor]]
    least: int
    """The first depth or size, which is then multiplied."""
    loss: Callable[[Tensor, Tensor], Tensor] = functional.mse_loss
    optimizer: type[torch.optim.Optimizer] = torch.optim.SGD
    options: dict[str, Any] = field(default_factory=dict)

    def step(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> pb.TrainStep:
        optimizer = self.optimizer(model.parameters(), lr=1e-4)
        return pb.train_step(model, self.loss, optimizer, batch, **self.options)


class Composed(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function: Callable[..., Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.layers)


def _stack(layer: Callable[[], nn.Module]) -> Callable[[int], nn.Module]:
    return lambda depth: nn.Sequential(*(layer() for _ in range(depth)))


def _residual(*layers: nn.Module) -> nn.Module:
    return Composed(lambda x, body: x + body(x).relu() / 16, nn.Sequential(*layers))


def _dense() -> nn.Module:
    return _residual(nn.Linear(64, 64))


def _convolution() -> nn.Module:
    return _residual(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))


def _encoder() -> nn.Module:
    return nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)


def _unrolled(x: Tensor, inward: nn.Module) -> Tensor:
    states = [torch.zeros(())]
    for part in inward(x).unbind(1):
        states.append(torch.tanh(part + states[-1]))
    return torch.stack(states[1:], 1)


def _attention(x: Tensor, inward: nn.Module) -> Tensor:
    q, k, v = inward(x)[:, None].chunk(3, -1)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


def _messages(x: Tensor, inward: nn.Module) -> Tensor:
    receivers = torch.arange(x.shape[0]) * 7919 % x.shape[0]
    return torch.zeros_like(x).index_add(0, receivers, inward(x))


def _after_linear(function: Callable[[Tensor], Tensor]) -> Callable[[int], nn.Module]:
    return lambda _: Composed(lambda x, inward: function(inward(x)), nn.Linear(8, 8))


def _pair(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(shape), torch.randn(shape)


_LENGTH = {"dynamic_axes": {name: {0: "batch", 1: "length"} for name in ("input", "target")}}
_PRIVATE = {"privacy": pb.Privacy(1.0, 1.0, expected_batch_size=256, sample_rate=0.01)}

DEEP = {
    "MLP with AdamW and clipping": Job(
        _stack(_dense),
        lambda _: _pair(256, 64),
        20,
        optimizer=torch.optim.AdamW,
        options={"clip_grad_norm": 1.0},
    ),
    "Private MLP": Job(_stack(_dense), lambda _: _pair(256, 64), 8, options=_PRIVATE),
    "Residual CNN": Job(_stack(_convolution), lambda _: _pair(16, 8, 16, 16), 8),
    "Transformer": Job(_stack(_encoder), lambda _: _pair(16, 32, 32), 2),
    "Python's loop over time": Job(
        lambda _: Composed(_unrolled, nn.Linear(64, 64)), lambda n: _pair(256, n, 64), 12
    ),
}

LONG = {
    "Attention: length": Job(
        lambda _: Composed(_attention, nn.Linear(32, 96)),
        lambda n: _pair(2, n, 32),
        32,
        options=_LENGTH,
    ),
    "LSTM: length": Job(
        lambda _: Composed(lambda x, lstm: lstm(x)[0], nn.LSTM(32, 32, batch_first=True)),
        lambda n: _pair(16, n, 32),
        16,
        options=_LENGTH,
    ),
    "Cumulative sum: length": Job(
        _after_linear(lambda x: x.cumsum(1)), lambda n: _pair(4, n, 8), 512, options=_LENGTH
    ),
    "Sort: length": Job(
        _after_linear(lambda x: x.sort(1).values), lambda n: _pair(4, n, 8), 32, options=_LENGTH
    ),
    "Convolutions: batch": Job(lambda _: _stack(_convolution)(2), lambda n: _pair(n, 8, 32, 32), 4),
    "Cross-entropy of 8,192 classes: batch": Job(
        lambda _: nn.Linear(32, 8192),
        lambda n: (torch.randn(n, 32), torch.randint(8192, (n,))),
        32,
        loss=functional.cross_entropy,
    ),
    "Embedding of a million rows: batch": Job(
        lambda _: nn.Embedding(1_000_000, 32),
        lambda n: (torch.randint(1_000_000, (n,)), torch.randn(n, 32)),
        1024,
    ),
    "Scatter: batch": Job(
        lambda _: Composed(_messages, nn.Linear(32, 32)), lambda n: _pair(n, 32), 1024
    ),
}
