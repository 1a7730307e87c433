"""The contest for one operator: its forward pass and every gradient, through autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch

from benchmarks.contest import Contest, Work, wrong

Operator = Callable[..., torch.Tensor]

FORMATS = {"": torch.contiguous_format, ", channels-last": torch.channels_last}
# Of the largest value in a result.
TOLERANCE = 1e-4


def operator_contest(
    ours: Operator,
    theirs: Operator,
    inputs: Sequence[torch.Tensor],
    with_torch_compile: bool,
    reformatted: Collection[int],
) -> Contest:
    """The `reformatted` inputs and the result's gradient are given in each memory format."""
    cotangent = torch.randn(theirs(*inputs).shape)

    def contestant(
        operator: Operator, memory: torch.memory_format, dtype: torch.dtype = torch.float32
    ) -> Callable[[], list[torch.Tensor]]:
        def own(x: torch.Tensor, is_reformatted: bool) -> torch.Tensor:
            order = memory if is_reformatted else torch.contiguous_format
            copy = x.detach().to(dtype, memory_format=order, copy=True)
            return copy.requires_grad_(x.requires_grad)

        arguments = [own(x, i in reformatted) for i, x in enumerate(inputs)]
        wanted, grad = [x for x in arguments if x.requires_grad], own(cotangent, True)

        def run() -> list[torch.Tensor]:
            y = operator(*arguments)
            return [y.detach(), *torch.autograd.grad(y, wanted, grad)]

        return run

    rivals = {"eager": theirs}
    if with_torch_compile:
        torch.compiler.reset()
        rivals["torch.compile"] = torch.compile(theirs, dynamic=False)
    mine, peers = (
        {name + label: contestant(f, m) for name, f in side.items() for label, m in FORMATS.items()}
        for side in ({"pullback": ours}, rivals)
    )

    def compare() -> None:
        exact = contestant(theirs, torch.contiguous_format, torch.float64)()
        for name, run in (mine | peers).items():
            for got, expected in zip(run(), exact, strict=True):
                error = float((got - expected).abs().max() / expected.abs().max())
                if not error <= TOLERANCE:
                    raise wrong(name, f"{error:.1e} of the largest value")

    traffic = 2 * cotangent.nbytes + sum(x.nbytes * (1 + x.requires_grad) for x in inputs)
    return Contest(mine, peers, compare, Work(peers["eager"], traffic))
