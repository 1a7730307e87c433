"""A tensor-train bag's forward pass, backward pass and SGD update."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random

import torch

import pullback as pb
from benchmarks.contest import Contest, Peers, Run, Work, near, wrong

LEARNING_RATE, TOLERANCE = 0.1, 1e-4


@dataclass(frozen=True)
class Bags:
    count: int
    look_ups: int = 20
    """In each bag."""
    p: tuple[int, ...] = (200, 220, 250)
    q: tuple[int, ...] = (4, 4, 4)
    ranks: tuple[int, ...] = (32, 32)
    zipf: bool = False
    """Rows by Zipf's law with exponent 1. The peer is then the same bag without its cache."""

    def __str__(self) -> str:
        p, q, ranks = ("·".join(map(str, each)) for each in (self.p, self.q, self.ranks))
        return f"{p} rows of {q}, ranks {ranks}, {self.count} bags of {self.look_ups}"

    @property
    def size(self) -> float:
        ranks = (1, *self.ranks, 1)
        each = (math.prod(self.q[: k + 1]) * ranks[k] * ranks[k + 1] for k in range(len(self.q)))
        return self.count * self.look_ups * sum(each)

    def varied(self, random: Random) -> Bags:
        (count, look_ups), p, q, ranks = (
            tuple(near(random, length) for length in lengths)
            for lengths in ((self.count, self.look_ups), self.p, self.q, self.ranks)
        )
        return replace(self, count=count, look_ups=look_ups, p=p, q=q, ranks=ranks)

    def indices(self) -> torch.Tensor:
        shape, rows = (self.count * self.look_ups,), math.prod(self.p)
        if not self.zipf:
            return torch.randint(rows, shape)
        # A prime scatters the popular rows over the table.
        return (rows ** torch.rand(shape, dtype=torch.float64)).long() * 1_000_003 % rows

    def layer(self, use_cache: bool) -> torch.nn.Module:
        table = math.prod(self.p), math.prod(self.q), self.ranks, self.p, self.q
        return pb.nn.TTEmbeddingBag(*table, use_cache=use_cache, learning_rate=LEARNING_RATE)

    def in_plain_torch(self, cores: list[torch.Tensor], indices: torch.Tensor) -> torch.Tensor:
        """Gathers and batched products."""
        rows = None
        for position, (core, rank) in enumerate(zip(cores, (1, *self.ranks), strict=True)):
            digits = indices // math.prod(self.p[position + 1 :]) % self.p[position]
            slices = core[0].index_select(0, digits).view(len(indices), rank, -1)
            rows = slices if rows is None else rows.view(len(indices), -1, rank).bmm(slices)
        return rows.view(self.count, self.look_ups, -1).sum(1)

    def contest(self, peers: Peers) -> Contest:
        torch.manual_seed(0)
        indices, grad = self.indices(), torch.randn(self.count, math.prod(self.q)) / self.count
        offsets = torch.arange(self.count + 1) * self.look_ups
        initial: list[torch.Tensor] = []
        trained: dict[str, list[torch.Tensor]] = {}

        def compiled(name: str, use_cache: bool) -> Run:
            torch.manual_seed(1)
            bag = self.layer(use_cache)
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

        ours, rivals = {"pullback": compiled("pullback", self.zipf)}, {}
        if peers is not Peers.NONE and self.zipf:
            rivals["pullback, no cache"] = compiled("pullback, no cache", False)
        elif peers is not Peers.NONE:
            rivals["eager"] = plain("eager", self.in_plain_torch)
            if peers is Peers.ALL:
                torch.compiler.reset()
                forward = torch.compile(self.in_plain_torch, dynamic=False)
                rivals["torch.compile"] = plain("torch.compile", forward)

        def compare() -> None:
            exact = [plain("exact", self.in_plain_torch, torch.float64)(), *trained["exact"]]
            for name, run in (ours | rivals).items():
                # With a cache, the hits train their rows and not the cores.
                found = [run(), *trained.get(name, [])]
                for got, expected, old in zip(found, exact, [0, *initial], strict=False):
                    error = ((got - expected).abs().max() - 1e-7) / (expected - old).abs().max()
                    if not error <= TOLERANCE:
                        raise wrong(name, f"{error:.1e} of the largest change")

        traffic = indices.nbytes + 2 * sum(x.nbytes for x in (grad, *initial))
        work = Work(rivals["eager"], traffic) if "eager" in rivals else None
        return Contest(ours, rivals, compare, work)
