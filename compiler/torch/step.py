"""A whole training step as one native call on the memory of the user's own tensors."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from pullback.compiler import strides
from pullback.compiler.driver import compile_graph
from pullback.compiler.torch.capture import LossFunction, Objective
from pullback.compiler.torch.importer import import_loss, require_batch
from pullback.compiler.torch.optimizer import SgdUpdate, structure_of
from pullback.compiler.torch.snapshot import Snapshot
from pullback.compiler.torch.tensors import TORCH_DTYPES, dtype_of, layout_of
from pullback.compiler.training import Phase, chain, with_gradients
from pullback.ir import Layout
from pullback.ir.errors import ArgumentError, DTypeError, UnsupportedError

MOST_VARIANTS = 8


class TrainStep:
    """`loss = step(*inputs, target)` runs the forward pass, the backward pass and the update.

    It changes the model's and the optimizer's own tensors, and neither reads nor sets `.grad`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        optimizer: torch.optim.Optimizer,
        example_batch: Sequence[torch.Tensor],
        target: str,
    ) -> None:
        self._objective = Objective(model, loss_fn)
        self._optimizer = optimizer
        self._target = target
        self._variants = [_Variant(self._objective, optimizer, example_batch, target)]
        """One for each state that the model was seen in, such as eval mode; the latest first."""

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        require_batch(batch)
        variant = next((known for known in self._variants if known.suits(batch)), None)
        if variant is None:
            variant = _Variant(self._objective, self._optimizer, batch, self._target)
        if variant is not self._variants[0]:
            others = [known for known in self._variants if known is not variant]
            self._variants = [variant, *others][:MOST_VARIANTS]
        return variant.run(batch)

    def explain(self) -> str:
        """The graph of the latest step, then its kernels, their schedules and its memory."""
        return self._variants[0].program.explain()


class _Variant:
    """The step, compiled for one state of the model and one structure of the optimizer."""

    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        example: Sequence[torch.Tensor],
        target: str,
    ) -> None:
        self._optimizer, self._structure = optimizer, structure_of(optimizer)
        imported = import_loss(objective.model, objective.loss_fn, example)
        _refuse_upstream_gradients(example)
        held = {**imported.parameters, **imported.buffers}
        trained = {name: (held[name], imported.values[name]) for name in imported.trained}
        self._update = SgdUpdate(optimizer, trained)
        forward = Phase(
            imported.graph.inputs,
            [imported.loss.node],
            {held[name].node: new.node for name, new in imported.buffer_updates.items()},
        )
        parameters = self._update.parameters
        step = chain(with_gradients(forward, parameters), self._update.phase, len(parameters))

        self._fits = imported.fits
        self._batch = imported.batch
        self._held = [imported.values[name] for name in held]
        self._snapshot = Snapshot(objective, self._held)
        self._layouts = list(map(layout_of, [*example, *self._held, *self._update.state_owners]))
        self._names = [*held, *("an optimizer's state" for _ in self._update.state_owners)]
        self._written = [position - len(example) for position in step.updates.values()]
        self._copied = [i for i, x in enumerate(self._held) if not _is_dense(x, layout_of(x))]
        for i in set(self._copied).intersection(self._written):
            raise UnsupportedError(
                f"{self._names[i]} is updated in place: expected a dense tensor, "
                f"got shape {list(self._held[i].shape)} with strides {self._held[i].stride()}"
            )
        self._addresses: list[int] = []
        self._edges: list[int] = []
        self._bound: dict[tuple[Any, ...], dict[str, int]] = {}
        self._loss_dtype = TORCH_DTYPES[imported.loss.dtype]
        self.program = compile_graph(
            step.graph,
            target,
            updates=step.updates,
            input_layouts=self._layouts,
            typical_sizes={"batch": len(example[0])},
        )

    def suits(self, batch: Sequence[torch.Tensor]) -> bool:
        return (
            structure_of(self._optimizer) == self._structure
            and self._snapshot.holds()
            and self._fits(len(batch[0]))
        )

    def run(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        _refuse_upstream_gradients(batch)
        bound = self._bind(batch)
        self._update.load()
        state = [*self._held, *self._update.state]
        for i in self._copied:
            state[i] = _copy(state[i], self._layouts[len(batch) + i])
        addresses = list(map(torch.Tensor.data_ptr, state))
        if addresses != self._addresses:
            self._edges = self._written_extents(state)
            self._addresses = addresses
        inputs = list(map(self._readable, batch, self._layouts))
        loss = torch.empty((), dtype=self._loss_dtype, device="cpu")
        self.program.launch(
            [
                *map(torch.Tensor.data_ptr, inputs),
                *addresses,
                *self._update.scalar_addresses,
                loss.data_ptr(),
            ],
            bound,
        )
        # Autograd must notice if it has saved any of these for a backward pass of its own.
        torch.autograd.graph.increment_version([state[i] for i in self._written])
        self._update.commit()
        return loss

    def _bind(self, batch: Sequence[torch.Tensor]) -> dict[str, int]:
        key = tuple([(x.shape, x.dtype) for x in batch])
        if key not in self._bound:
            if len(batch) != len(self._batch):
                raise ArgumentError(
                    f"expected a batch of {len(self._batch)} tensors, got {len(batch)}"
                )
            for position, (x, traced) in enumerate(zip(batch, self._batch, strict=True)):
                if dtype_of(x, label := f"batch[{position}]") != traced.dtype:
                    raise DTypeError(f"{label}: expected dtype {traced.dtype}, got {x.dtype}")
            others = self.program.graph.inputs[len(batch) :]
            shapes = [*(x.shape for x in batch), *(list(map(int, x.shape)) for x in others)]
            self._bound[key] = self.program.bind(shapes)
        return self._bound[key]

    def _written_extents(self, state: Sequence[torch.Tensor]) -> list[int]:
        """The start and the end of each written tensor, ascending. Raises if one is shared."""
        written = set(self._written)
        extents = sorted(
            (x.data_ptr(), x.data_ptr() + x.nbytes, i) for i, x in enumerate(state) if x.numel()
        )
        owned = [extent for extent in extents if extent[2] in written]
        clashes = [(a[2], b[2]) for a, b in pairwise(owned) if b[0] < a[1]]
        edges = [edge for start, stop, _ in owned for edge in (start, stop)]
        for start, stop, i in extents:
            if i not in written and _meets(edges, start, stop):
                clashes.append((owned[bisect.bisect_right(edges, start) // 2][2], i))
        for a, b in clashes:
            raise UnsupportedError(
                f"{self._names[a]} is updated in place, but shares memory with {self._names[b]}; "
                "to tie two parameters, assign the same Parameter to both"
            )
        return edges

    def _readable(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        """x, or a copy if the program cannot read it where it lies or would overwrite it."""
        if _is_dense(x, layout) and not _meets(self._edges, x.data_ptr(), x.data_ptr() + x.nbytes):
            return x
        return _copy(x, layout)


def _meets(edges: Sequence[int], start: int, stop: int) -> bool:
    """Whether [start, stop) touches any of the ranges whose ends `edges` lists."""
    passed = bisect.bisect_right(edges, start)
    return passed % 2 == 1 or (passed < len(edges) and edges[passed] < stop)


def _is_dense(x: torch.Tensor, layout: Layout) -> bool:
    is_plain = not x.is_neg() and x.data_ptr() != 0 and x.data_ptr() % x.element_size() == 0
    return not x.numel() or (is_plain and strides.is_dense(x.shape, x.stride(), layout))


def _copy(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty_permuted(x.shape, layout, dtype=x.dtype, device="cpu").copy_(x.detach())


def _refuse_upstream_gradients(batch: Sequence[torch.Tensor]) -> None:
    for position, x in enumerate(batch):
        if x.requires_grad:
            raise UnsupportedError(
                f"batch[{position}] requires a gradient, which a step does not send back to "
                "where the tensor came from; detach it"
            )
