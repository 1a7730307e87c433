"""Saved steps whose attention weights or logits would take gigabytes."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import pullback as pb
from benchmarks.contest import Run

HEADS, WIDTH = 4, 128


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inward = nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.outward = nn.Linear(HEADS * WIDTH, HEADS * WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.inward(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.outward(mixed.transpose(1, 2).flatten(2))


def _attention(tokens: int) -> Run:
    model, x = SelfAttention(), torch.randn(1, tokens, HEADS * WIDTH)
    optimizer, short = torch.optim.AdamW(model.parameters()), x[:, :128]
    axes = {name: {0: "batch", 1: "length"} for name in ("input", "target")}
    step = pb.train_step(model, functional.mse_loss, optimizer, (short, short), dynamic_axes=axes)
    return _saved(step, x, x)


def _head(tokens: int) -> Run:
    """The first layer stands for the rest of the model, which needs the head's input gradient."""
    model = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 50257, bias=False))
    batch = torch.randn(tokens, 768), torch.randint(50257, (tokens,))
    optimizer = torch.optim.AdamW(model.parameters())
    return _saved(pb.train_step(model, functional.cross_entropy, optimizer, batch), *batch)


def _saved(step: pb.TrainStep, *batch: torch.Tensor) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "step.pbk"))
        return functools.partial(pb.load(path), *(x.numpy() for x in batch))


STEPS: dict[str, Callable[[], Run]] = {
    "Attention, 4 heads of 128, on 1,638 tokens": functools.partial(_attention, 1638),
    "The same on 16,384 tokens": functools.partial(_attention, 16384),
    "GPT-2's head under cross-entropy, on 8,192 tokens": functools.partial(_head, 8192),
}
