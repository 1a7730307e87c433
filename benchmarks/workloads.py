"""Every workload. They use only pullback's public names, so that any checkout can run them."""

from __future__ import annotations

from collections.abc import Collection
from random import Random

from torch import nn

from benchmarks.attention import Attention, Biased, Capped, Windowed
from benchmarks.contest import Shape, Workload
from benchmarks.convolutions import Convolution
from benchmarks.embeddings import Bags
from benchmarks.inference import Image, MiniLm
from benchmarks.networks import Cnn, Decoder, Encoder, Gpt2, Llama, Mlp, MobileNetV2, ResNet18
from benchmarks.own import Correlation, DeformableAttention, Messages
from benchmarks.price import Price
from benchmarks.privacy import PrivateTraining
from benchmarks.products import Linear
from benchmarks.recurrences import Recurrent, SelectiveScan
from benchmarks.sampling import Deformable, Grid
from benchmarks.steps import LanguageModel, Training

LISTED: dict[str, Shape] = {
    "conv.56": Convolution(32, 64, 64, (56, 56)),
    "conv.14": Convolution(32, 256, 256, (14, 14)),
    "conv.stride2": Convolution(32, 64, 128, (56, 56), stride=2),
    "conv.1x1": Convolution(32, 256, 64, (56, 56), taps=1),
    "conv.stem": Convolution(16, 3, 64, (224, 224), taps=7, stride=2, needs_input_gradient=False),
    "conv.grouped": Convolution(16, 128, 128, (56, 56), groups=32),
    "conv.depthwise": Convolution(16, 144, 144, (56, 56), groups=144),
    "matmul.wide": Linear(2048, 768, 3072),
    "matmul.thin": Linear(64, 1024, 4096),
    "attention.1024": Attention(2, 8, 1024, 64, is_causal=True),
    "attention.197": Attention(16, 6, 197, 64),
    "variant.window": Windowed(1, 8, 2048, 64),
    "variant.capped": Capped(2, 8, 1024, 128),
    "variant.biased": Biased(4, 8, 512, 64),
    "grid.features": Grid(8, 32, (128, 128)),
    "grid.image": Grid(16, 3, (256, 256)),
    "grid.grid_only": Grid(16, 3, (256, 256), needs_input_gradient=False),
    "deform.56": Deformable(4, 64, (56, 56)),
    "deform.groups": Deformable(2, 256, (28, 28), groups=4),
    "tt.11M": Bags(512),
    "tt_cache.zipf": Bags(512, zipf=True),
    "own.attention": DeformableAttention(2, (32, 32)),
    "own.correlation": Correlation(4, 64, (48, 64)),
    "own.messages": Messages(20_000, 200_000, 64),
    "step.mlp": Training(Mlp(), 64),
    "step.cnn": Training(Cnn((32, 32), 10), 128),
    "step.resnet18": Training(ResNet18((128, 128), 1000), 16),
    "step.mobilenet_v2": Training(MobileNetV2((128, 128), 1000), 16),
    "step.encoder": Training(Encoder(), 16),
    "lm.gpt2": LanguageModel(Gpt2(), 4),
    "lm.llama": LanguageModel(Llama(), 2),
    "scan.lstm": Training(Recurrent(nn.LSTM, steps=100, width=256, depth=2), 32),
    "scan.gru": Training(Recurrent(nn.GRU, steps=200, width=128), 16),
    "scan.selective": SelectiveScan(4, 256, 256, 16),
    "infer.resnet18": Image(ResNet18((224, 224), 1000)),
    "infer.mobilenet_v2": Image(MobileNetV2((224, 224), 1000)),
    "infer.minilm": MiniLm(128),
    "private.cnn": PrivateTraining(Cnn((32, 32), 10), 128),
    "private.resnet18": PrivateTraining(ResNet18((32, 32), 10, has_group_norm=True), 32),
    "price.gpt2": Price(Gpt2(), 8),
    # Far smaller than any shape that is drawn.
    "short.conv": Convolution(1, 96, 80, (33, 33)),
    "short.grid": Grid(1, 19, (151, 151)),
    "short.grey": Grid(63, 1, (29, 29)),
    "short.deform": Deformable(1, 27, (41, 41)),
    "short.encoder": Training(Encoder(tokens=97), 1),
}
DRAWN_FAMILIES = (
    "conv",
    "matmul",
    "attention",
    "variant",
    "grid",
    "deform",
    "tt",
    "own",
    "step",
    "lm",
    "scan",
    "infer",
    "private",
    "price",
)

# These are timed from the model to the end of its first step.
COLD: dict[str, Shape] = {
    "cold.resnet18": Training(ResNet18((128, 128), 1000), 8),
    "cold.mobilenet_v2": Training(MobileNetV2((128, 128), 1000), 8),
    "cold.encoder": Training(Encoder(), 16),
    "cold.decoder": Training(Decoder(depth=12), 4),
}

# One of each family, for checking the benchmarks themselves. The CUDA simulator gets through them.
SMALL: dict[str, Shape] = {
    "conv.small": Convolution(2, 8, 8, (9, 9)),
    "grid.small": Grid(2, 4, (9, 9)),
    "deform.small": Deformable(1, 8, (6, 6)),
    "tt.small": Bags(4),
    "step.small": Training(Mlp(), 4),
    "private.small": PrivateTraining(Mlp(), 4),
}

WORKLOADS = [Workload(name, shape) for name, shape in (LISTED | COLD).items()]
FAMILIES = list(dict.fromkeys(workload.family for workload in WORKLOADS))


def chosen(names: Collection[str], draws: int, seed: int) -> dict[str, list[Workload]]:
    """The named workloads and families, by family. Each gains `draws` shapes near its members'."""
    families: dict[str, list[Workload]] = {}
    for workload in WORKLOADS:
        if workload.name in names or workload.family in names:
            families.setdefault(workload.family, []).append(workload)
    for family in families.keys() & DRAWN_FAMILIES:
        members = Random(f"{family} {seed}").sample(families[family], len(families[family]))
        for i in range(draws):
            lap, member = divmod(i, len(members))
            families[family].append(members[member].drawn(seed, lap + 1))
    return families
