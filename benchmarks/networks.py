"""The models that steps train. `str` gives the shape of an example, and then the model's."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from random import Random
from typing import Protocol, Self

import torch
import torchvision
from torch import nn

from benchmarks.contest import near

Examples = tuple[torch.Tensor, torch.Tensor]


class Network(Protocol):
    @property
    def size(self) -> float:
        """In proportion to the arithmetic for one example."""

    def varied(self, random: Random) -> Self: ...

    def model(self) -> nn.Module: ...

    def examples(self, count: int) -> Examples:
        """Random inputs and classes."""


@dataclass(frozen=True)
class Mlp:
    widths: tuple[int, ...] = (784, 256, 256, 10)

    def __str__(self) -> str:
        return " → ".join(map(str, self.widths))

    @property
    def size(self) -> float:
        return sum(a * b for a, b in itertools.pairwise(self.widths))

    def varied(self, random: Random) -> Mlp:
        return Mlp(tuple(near(random, width) for width in self.widths))

    def model(self) -> nn.Module:
        layers = []
        for widths in itertools.pairwise(self.widths):
            layers += [nn.Linear(*widths), nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def examples(self, count: int) -> Examples:
        return torch.randn(count, self.widths[0]), torch.randint(self.widths[-1], (count,))


@dataclass(frozen=True)
class _Classifier:
    """Of colour images. A published network keeps its widths when it is varied."""

    image: tuple[int, int]
    classes: int

    def __str__(self) -> str:
        return f"3×{self.image[0]}×{self.image[1]} → {self.classes}"

    @property
    def size(self) -> float:
        return math.prod(self.image)

    def varied(self, random: Random) -> Self:
        image = tuple(near(random, length) for length in self.image)
        return replace(self, image=image, classes=near(random, self.classes))

    def examples(self, count: int) -> Examples:
        return torch.randn(count, 3, *self.image), torch.randint(self.classes, (count,))


@dataclass(frozen=True)
class ResNet18(_Classifier):
    has_group_norm: bool = False

    def model(self) -> nn.Module:
        norm = functools.partial(nn.GroupNorm, 32) if self.has_group_norm else nn.BatchNorm2d
        return torchvision.models.resnet18(num_classes=self.classes, norm_layer=norm)


class MobileNetV2(_Classifier):
    def model(self) -> nn.Module:
        # Without dropout, so that all contestants compute the same gradient.
        return torchvision.models.mobilenet_v2(num_classes=self.classes, dropout=0.0)


@dataclass(frozen=True)
class Cnn(_Classifier):
    """For each width, a block of 3×3 convolution, group norm, ReLU and pooling."""

    widths: tuple[int, ...] = (32, 64, 128, 128)
    groups: int = 8

    def __str__(self) -> str:
        return f"{super().__str__()}, widths {'·'.join(map(str, self.widths))}"

    @property
    def size(self) -> float:
        pairs = itertools.pairwise((3, *self.widths))
        return super().size * sum(a * b / 4**depth for depth, (a, b) in enumerate(pairs))

    def varied(self, random: Random) -> Cnn:
        groups = near(random, self.groups)
        widths = tuple(groups * near(random, width // self.groups) for width in self.widths)
        return replace(super().varied(random), widths=widths, groups=groups)

    def model(self) -> nn.Module:
        blocks = [
            nn.Sequential(
                nn.Conv2d(narrow, wide, 3, padding=1),
                nn.GroupNorm(self.groups, wide),
                nn.ReLU(),
                nn.AvgPool2d(2),
            )
            for narrow, wide in itertools.pairwise((3, *self.widths))
        ]
        places = math.prod(length >> len(blocks) for length in self.image)
        head = nn.Linear(self.widths[-1] * places, self.classes)
        return nn.Sequential(*blocks, nn.Flatten(), head)


@dataclass(frozen=True)
class Encoder:
    """An embedding and transformer layers, whose mean over the tokens is classified."""

    tokens: int = 128
    depth: int = 4
    width: int = 256
    heads: int = 4
    inner: int = 1024
    vocabulary: int = 8192

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens of {self.vocabulary}, {self.depth} layers of width "
            f"{self.width}, {self.heads} heads, {self.inner} inner"
        )

    @property
    def size(self) -> float:
        return self.depth * self.tokens * self.width * (2 * self.width + self.inner + self.tokens)

    def varied(self, random: Random) -> Self:
        heads = near(random, self.heads)
        return replace(
            self,
            tokens=near(random, self.tokens),
            width=heads * near(random, self.width // self.heads),
            heads=heads,
            inner=near(random, self.inner),
            vocabulary=near(random, self.vocabulary),
        )

    def model(self) -> nn.Module:
        return _EncoderModel(self)

    def examples(self, count: int) -> Examples:
        return torch.randint(self.vocabulary, (count, self.tokens)), torch.randint(10, (count,))

    def layers(self, norm_first: bool) -> list[nn.Module]:
        sizes = self.width, self.heads, self.inner
        return [
            nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", batch_first=True, norm_first=norm_first)
            for _ in range(self.depth)
        ]


class Decoder(Encoder):
    """As GPT-2: learned positions, causal attention, norms first, and a class for each token."""

    def model(self) -> nn.Module:
        return _DecoderModel(self)

    def examples(self, count: int) -> Examples:
        return tuple(torch.randint(self.vocabulary, (count, self.tokens)) for _ in range(2))


@dataclass(frozen=True)
class Gpt2(Encoder):
    """transformers' own, without dropout. It computes its loss itself, from the tokens."""

    depth: int = 2
    width: int = 768
    heads: int = 12
    inner: int = 3072
    vocabulary: int = 50257

    @property
    def size(self) -> float:
        return super().size + self.tokens * self.width * self.vocabulary / 2

    def model(self) -> nn.Module:
        import transformers

        config = transformers.GPT2Config(
            vocab_size=self.vocabulary,
            n_embd=self.width,
            n_layer=self.depth,
            n_head=self.heads,
            n_inner=self.inner,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
            **dict.fromkeys(["bos_token_id", "eos_token_id"], 0),
        )
        return _OwnLoss(transformers.GPT2LMHeadModel(config))


@dataclass(frozen=True)
class Llama(Gpt2):
    """With RMS norms, rotary positions, grouped queries, SwiGLU and an untied head."""

    tokens: int = 512
    depth: int = 4
    width: int = 512
    heads: int = 8
    inner: int = 1408
    vocabulary: int = 8192
    key_heads: int = 4

    def __str__(self) -> str:
        return super().__str__().replace(" heads", f" heads over {self.key_heads}")

    def varied(self, random: Random) -> Self:
        key_heads = near(random, self.key_heads)
        heads = key_heads * near(random, self.heads // self.key_heads)
        width = heads * near(random, self.width // self.heads)
        return replace(super().varied(random), width=width, heads=heads, key_heads=key_heads)

    def model(self) -> nn.Module:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            num_hidden_layers=self.depth,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            # Rotary positions turn pairs of channels.
            head_dim=self.width // self.heads // 2 * 2,
            intermediate_size=self.inner,
        )
        return _OwnLoss(transformers.LlamaForCausalLM(config))


class _EncoderModel(nn.Module):
    def __init__(self, shape: Encoder) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.Sequential(*shape.layers(norm_first=False))
        self.head = nn.Linear(shape.width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


class _DecoderModel(nn.Module):
    def __init__(self, shape: Decoder) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.randn(shape.tokens, shape.width))
        self.layers = nn.ModuleList(shape.layers(norm_first=True))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(shape.tokens))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        # cross_entropy has the classes on axis 1.
        return self.head(self.norm(x)).transpose(1, 2)


class _OwnLoss(nn.Module):
    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.language_model(tokens, labels=tokens).loss
