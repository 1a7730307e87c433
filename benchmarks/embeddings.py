"""A tensor-train bag's forward pass, backward pass and SGD update."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

import pullback as pb
from benchmarks.contest import Contest, Run, Work, Workload, wrong

P, Q, RANKS = (200, 220, 250), (4, 4, 4), (32, 32)
LOOK_UPS_PER_BAG, LEARNING_RATE, TOLERANCE = 20, 0.1, 1e-4


def in_plain_torch(cores: list[torch.Tensor], indices: torch.Tensor) -> torch.Tensor:
    """Gathers and batched products."""
    rows = None
    for position, (core, rank) in enumerate(zip(cores, (1, *RANKS), strict=True)):
        digits = indices // math.prod(P[position + 1 :]) % P[position]
        slices = core[0].index_select(0, digits).view(len(indices), rank, -1)
        rows = slices if rows is None else rows.view(len(indices), -1, rank).bmm(slices)
    return rows.view(-1, LOOK_UPS_PER_BAG, math.prod(Q)).sum(1)


@dataclass(frozen=True)
class Bags:
    count: int
    zipf: bool = False
    """Rows by Zipf's law with exponent 1. The peer is then the same bag without its cache."""

    def indices(self) -> torch.Tensor:
        shape, rows = (self.count * LOOK_UPS_PER_BAG,), math.prod(P)
        if not self.zipf:
            return torch.randint(rows, shape)
        # A prime scatters the popular rows over the table.
        return (rows ** torch.rand(shape, dtype=torch.float64)).long() * 1_000_003 % rows

    def __call__(self, with_torch_compile: bool) -> Contest:
        torch.manual_seed(0)
        indices, grad = self.indices(), torch.randn(self.count, math.prod(Q)) / self.count
        offsets = torch.arange(self.count + 1) * LOOK_UPS_PER_BAG
        initial: list[torch.Tensor] = []
        trained: dict[str, list[torch.Tensor]] = {}

        def compiled(name: str, use_cache: bool) -> Run:
            torch.manual_seed(1)
            bag = pb.nn.TTEmbeddingBag(
                math.prod(P), math.prod(Q), RANKS, P, Q, use_cache=use_cache,
                learning_rate=LEARNING_RATE,
            )  # fmt: skip
            initial[:] = [core.detach().clone() for core in bag.tt_cores]
            if use_cache:
                for _ in range(200):
                    bag.update_cache(self.indices())
                bag.cache_populate()
            else:
                trained[name] = list(bag.tt_cores)

            def run() -> torch.Tensor:
                (y := bag(indices, offsets)).backward(grad)
                return y

            return run

        def plain(name: str, forward: Run, dtype: torch.dtype = torch.float32) -> Run:
            cores = trained[name] = [x.to(dtype, copy=True).requires_grad_() for x in initial]

            def run() -> torch.Tensor:
                grads = torch.autograd.grad(y := forward(cores, indices), cores, grad.to(dtype))
                with torch.no_grad():
                    torch._foreach_add_(cores, grads, alpha=-LEARNING_RATE)
                return y

            return run

        ours = {"pullback": compiled("pullback", self.zipf)}
        if self.zipf:
            peers = {"pullback, no cache": compiled("pullback, no cache", False)}
        else:
            peers = {"eager": plain("eager", in_plain_torch)}
            if with_torch_compile:
                peers["torch.compile"] = plain("torch.compile", torch.compile(in_plain_torch))

        def compare() -> None:
            exact = [plain("exact", in_plain_torch, torch.float64)(), *trained["exact"]]
            for name, run in (ours | peers).items():
                # With a cache, the hits train their rows and not the cores.
                found = [run(), *trained.get(name, [])]
                for got, expected, old in zip(found, exact, [0, *initial], strict=False):
                    error = ((got - expected).abs().max() - 1e-7) / (expected - old).abs().max()
                    if not error <= TOLERANCE:
                        raise wrong(name, f"{error:.1e} of the largest change")

        traffic = indices.nbytes + 2 * sum(x.nbytes for x in (grad, *initial))
        return Contest(ours, peers, compare, None if self.zipf else Work(peers["eager"], traffic))


WORKLOADS = [
    Workload("tt.11M", Bags(512)),
    Workload("tt_cache.zipf", Bags(512, zipf=True)),
]
