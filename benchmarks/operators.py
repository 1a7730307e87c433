"""The contest for one operator: its forward pass and every gradient, through autograd."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection
from typing import ClassVar

import torch

from benchmarks.contest import Contest, Peers, Work, formats, wrong

Operator = Callable[..., torch.Tensor]

# Of the largest value in a result.
TOLERANCE = 1e-4
# In 16 bits, a result may also be this many times as far from float64 as eager's.
EAGER_MULTIPLE = 2


class Operation(abc.ABC):
    REFORMATTED: ClassVar[Collection[int]] = (0,)
    """The inputs that are given in each memory format, as the result's gradient is."""

    @abc.abstractmethod
    def inputs(self) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def operators(self) -> tuple[Operator, Operator]:
        """pullback's and its peer's."""

    def other_peers(self) -> dict[str, Operator]:
        """Other ways to the same result in eager torch."""
        return {}

    def compiled_peers(self) -> dict[str, Operator]:
        """Other ways that need `torch.compile`."""
        return {}

    def contest(self, peers: Peers, dtype: torch.dtype = torch.float32) -> Contest:
        torch.manual_seed(0)
        others = self.other_peers() | (self.compiled_peers() if peers is Peers.ALL else {})
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in self.inputs()]
        return _contest(*self.operators(), others, inputs, peers, self.REFORMATTED, dtype)


def _contest(
    ours: Operator,
    theirs: Operator,
    others: dict[str, Operator],
    inputs: list[torch.Tensor],
    peers: Peers,
    reformatted: Collection[int],
    dtype: torch.dtype,
) -> Contest:
    cotangent = torch.randn(theirs(*inputs).shape).to(dtype)

    def contestant(
        operator: Operator, memory: torch.memory_format, dtype: torch.dtype = dtype
    ) -> Callable[[], list[torch.Tensor]]:
        def own(x: torch.Tensor, is_reformatted: bool) -> torch.Tensor:
            order = memory if is_reformatted else torch.contiguous_format
            kind = dtype if x.is_floating_point() else x.dtype
            copy = x.detach().to(kind, memory_format=order, copy=True)
            return copy.requires_grad_(x.requires_grad)

        arguments = [own(x, i in reformatted) for i, x in enumerate(inputs)]
        wanted, grad = [x for x in arguments if x.requires_grad], own(cotangent, True)

        def run() -> list[torch.Tensor]:
            y = operator(*arguments)
            return [y.detach(), *torch.autograd.grad(y, wanted, grad)]

        return run

    def entrants(operators: dict[str, Operator]) -> dict[str, Callable[[], list[torch.Tensor]]]:
        return {
            name + label: contestant(operator, memory)
            for name, operator in operators.items()
            for label, memory in formats(peers if reformatted else Peers.NONE, cotangent).items()
        }

    mine = entrants({"pullback": ours})
    rivals = {} if peers is Peers.NONE else entrants({"eager": theirs, **others})
    if peers is Peers.ALL:
        torch.compiler.reset()
        rivals |= entrants({"torch.compile": torch.compile(theirs, dynamic=False)})

    def compare() -> None:
        exact = contestant(theirs, torch.contiguous_format, torch.float64)()

        def errors(run: Callable[[], list[torch.Tensor]]) -> list[float]:
            pairs = zip(run(), exact, strict=True)
            return [float((x - y).abs().max() / y.abs().max()) for x, y in pairs]

        limits = [TOLERANCE] * len(exact)
        if dtype != torch.float32:
            usual = errors(contestant(theirs, torch.contiguous_format))
            limits = [max(EAGER_MULTIPLE * error, TOLERANCE) for error in usual]
        for name, run in (mine | rivals).items():
            for error, limit in zip(errors(run), limits, strict=True):
                if not error <= limit:
                    raise wrong(name, f"{error:.1e} of the largest value")

    traffic = 2 * cotangent.nbytes + sum(x.nbytes * (1 + x.requires_grad) for x in inputs)
    return Contest(mine, rivals, compare, Work(rivals["eager"], traffic) if rivals else None)
