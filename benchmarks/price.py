"""What privacy costs: pullback's private step against its own plain one, with AdamW."""

from __future__ import annotations

import copy
from typing import Any

import torch

import pullback as pb
from benchmarks.contest import Contest, Peers, Run
from benchmarks.privacy import LIMIT, flat, judge
from benchmarks.steps import LanguageModel, in_a_loop, own_loss

# The time is the same for any. So little can be subtracted again from 50 million float32.
NOISE = 0.01


class Price(LanguageModel):
    def plain_in_eager(self) -> Run:
        model, x, _ = self.parts()
        return in_a_loop(lambda: model(x), torch.optim.AdamW(model.parameters(), fused=True))

    def contest(self, peers: Peers) -> Contest:
        model, x, y = self.parts()

        def compiled(privacy: pb.Privacy | None) -> tuple[Any, torch.optim.AdamW]:
            twin = copy.deepcopy(model)
            optimizer = torch.optim.AdamW(twin.parameters(), 1e-4)
            step = pb.train_step(twin, own_loss, optimizer, (x, y), privacy, x.device.type)
            return step, optimizer

        private, optimizer = compiled(pb.Privacy(LIMIT, NOISE, seed=0))

        def first_gradient(count: int) -> torch.Tensor:
            """The first moment holds it. The weights stay as they are."""
            (group,) = optimizer.param_groups
            optimizer.state.clear()
            private.private_steps = 0
            rate, group["lr"] = group["lr"], 0.0
            private(x[:count], y[:count])
            group["lr"] = rate
            moments = flat(optimizer.state[p]["exp_avg"] for p in group["params"])
            return moments / (1 - group["betas"][0])

        def compare() -> None:
            # Under a seed, an empty batch gives the same noise and nothing else.
            judge(model, own_loss, x, y)(first_gradient(len(x)) - first_gradient(0))

        rivals = {}
        if peers is not Peers.NONE:
            plain, _ = compiled(None)
            rivals["its plain step"] = lambda: plain(x, y)
        return Contest({"pullback": lambda: private(x, y)}, rivals, compare, None)
