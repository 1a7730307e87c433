"""Workloads in bfloat16, at sizes that fill an H100."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from random import Random
from typing import Self

import torch

from benchmarks.attention import Attention, Biased, Capped, Windowed
from benchmarks.contest import Contest, Peers, Run, Shape
from benchmarks.convolutions import Convolution
from benchmarks.networks import Decoder, Encoder, Gpt2, Llama, Mlp, ResNet18
from benchmarks.operators import Operation
from benchmarks.steps import LanguageModel, Training


@dataclass(frozen=True)
class InBfloat16:
    """A step under autocast, or an operator on the 16-bit tensors that it would get there."""

    shape: Operation | Training

    def __str__(self) -> str:
        return f"{self.shape}, bfloat16"

    @property
    def size(self) -> float:
        return self.shape.size

    def varied(self, random: Random) -> Self:
        return dataclasses.replace(self, shape=self.shape.varied(random))

    def contest(self, peers: Peers) -> Contest:
        if isinstance(self.shape, Operation):
            return self.shape.contest(peers, torch.bfloat16)
        autocast = functools.partial(
            torch.autocast, torch.get_default_device().type, torch.bfloat16
        )

        def mixed(runs: dict[str, Run]) -> dict[str, Run]:
            return {name: autocast()(run) for name, run in runs.items()}

        with autocast():
            contest = self.shape.contest(peers)
        return Contest(mixed(contest.ours), mixed(contest.peers), autocast()(contest.compare), None)


_LARGE = {
    "conv.56": Convolution(256, 64, 64, (56, 56)),
    "attention.2048": Attention(4, 16, 2048, 64, is_causal=True),
    "step.resnet18": Training(ResNet18((224, 224), 1000), 128),
    "step.decoder": Training(Decoder(1024, 4, 768, 12, 3072, 50257), 8),
    "variant.window": Windowed(2, 8, 4096, 64),
    "conv.14": Convolution(256, 256, 256, (14, 14)),
    "conv.stride2": Convolution(256, 64, 128, (56, 56), stride=2),
    "conv.1x1": Convolution(256, 256, 64, (56, 56), taps=1),
    "variant.capped": Capped(4, 8, 2048, 128),
    "variant.biased": Biased(8, 8, 1024, 64),
    "step.encoder": Training(Encoder(512, 4, 768, 12, 3072), 32),
    "lm.gpt2": LanguageModel(Gpt2(tokens=1024, depth=4), 8),
    "lm.llama": LanguageModel(Llama(1024, 2, 2048, 16, 5632, 32000), 8),
}
_SMALL = {
    "conv.small": Convolution(2, 16, 16, (9, 9)),
    "variant.small": Windowed(1, 2, 131, 16, window=40),
    "step.small": Training(Mlp(), 16),
}
FILLING: dict[str, Shape] = {f"{name}.bfloat16": InBfloat16(x) for name, x in _LARGE.items()}
REHEARSED: dict[str, Shape] = {f"{name}.bfloat16": InBfloat16(x) for name, x in _SMALL.items()}
