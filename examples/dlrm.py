"""A small DLRM-style click model, with a dense table and with a tensor-train one.

    python examples/dlrm.py

The clicks are generated: items are popular by Zipf's law, and each has a hidden appeal.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import pullback as pb

WIDTH, FEATURES, BATCH_SIZE = 32, 8, 512


class ClickModel(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items = items
        self.bottom = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.top = nn.Sequential(nn.Linear(2 * WIDTH + 1, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features, indices, offsets):
        user, history = self.bottom(features), self.items(indices, offsets)
        interaction = (user * history).sum(1, keepdim=True)
        return self.top(torch.cat([user, history, interaction], 1))[:, 0]


def clicks(appeal):
    """A batch: dense features, a history of 1 to 8 items for each user, and whether they click."""
    rows, lengths = len(appeal), torch.randint(1, 9, (BATCH_SIZE,))
    indices = (rows ** torch.rand(int(lengths.sum()), dtype=torch.float64)).long() * 7919 % rows
    offsets, features = F.pad(lengths.cumsum(0), (1, 0)), torch.randn(BATCH_SIZE, FEATURES)
    odds = features[:, 0] + F.embedding_bag(indices, appeal, offsets[:-1], mode="sum")[:, 0]
    return features, indices, offsets, torch.bernoulli(odds.sigmoid())


def train(name, items, batches, held_out):
    model, loss_fn = ClickModel(items), F.binary_cross_entropy_with_logits
    # Adagrad leaves a row without a gradient alone, so the step touches only the rows it looked up.
    step = pb.train_step(model, loss_fn, torch.optim.Adagrad(model.parameters(), 0.03), batches[0])
    seconds = []
    for number, batch in enumerate(batches):
        if number == len(batches) // 5 and isinstance(items, pb.nn.TTEmbeddingBag):
            items.cache_populate()
        start = time.perf_counter()
        step(*batch)
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        loss = statistics.mean(loss_fn(model(*batch[:-1]), batch[-1]).item() for batch in held_out)
    size = sum(x.nbytes for x in items.parameters()) / 1e6
    print(f"{name:24}{size:10.2f}{loss:12.4f}{1e3 * statistics.median(seconds):10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    torch.manual_seed(0)
    appeal = torch.randn(options.rows, 1)
    batches, held_out = ([clicks(appeal) for _ in range(n)] for n in (options.steps, 20))
    dense = nn.EmbeddingBag(options.rows, WIDTH, mode="sum", include_last_offset=True)
    nn.init.normal_(dense.weight, std=options.rows**-0.5)
    adagrad = {"optimizer": pb.nn.OptimType.EXACT_ADAGRAD, "learning_rate": 0.03}
    shape = options.rows, WIDTH, [16, 16]
    tables = {
        "dense": dense,
        "tensor train": pb.nn.TTEmbeddingBag(*shape, use_cache=False, **adagrad),
        "tensor train with cache": pb.nn.TTEmbeddingBag(
            *shape, cache_size=options.rows // 100, **adagrad
        ),
    }
    print(f"{'Table':24}{'MB':>10}{'Test loss':>12}{'ms a step':>10}")
    for name, items in tables.items():
        train(name, items, batches, held_out)


if __name__ == "__main__":
    main()
