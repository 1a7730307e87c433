"""A torch model's loss for one example, and from it the gradients of every example in a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pullback import ops
from pullback.compiler.frontends.torch.batches import flatten_batch, with_a_row
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.first_axes import BATCH, FirstAxes, lengths_of
from pullback.compiler.frontends.torch.importer import ImportedLoss, import_loss_at
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import gradients
from pullback.compiler.transforms.per_example import (
    PROOF_SIZE,
    Examples,
    clipped_sums,
    require_apart,
)
from pullback.ir import Graph, Tensor, full, iota, named, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedExamples(ImportedLoss):
    """Its `loss` is the mean of the examples' own losses, and 0 for a batch of none."""

    one: ImportedLoss
    """The loss of a batch of one."""
    examples: Examples

    @property
    def trained(self) -> list[str]:
        return self.one.trained

    def each_gradient(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """For each parameter, `[batch, *shape]`."""
        return [self.examples.stack(grad.node) for grad in self._gradients(parameters)]

    def clipped_sums(self, parameters: Sequence[Tensor], limit: float) -> list[Tensor]:
        return clipped_sums(self.examples, self._gradients(parameters), limit)

    def _gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        loss = self.one.loss
        return _inlined(gradients([loss], [full((), 1, loss.dtype)], parameters))


def import_examples(objective: Objective, batch: Sequence[Any]) -> ImportedExamples:
    """Example i's loss is that of `[x[i:i+1] for x in batch]`. Any batch size fits, 0 too."""
    batch = with_a_row(batch)
    whole = import_loss_at(Objective(objective.model, _sum_of_outputs), batch, PROOF_SIZE)
    _refuse_records(whole)
    require_apart([whole.loss.node], [x.node for x in whole.batch])

    one = import_loss_at(objective, batch, 1)
    _refuse_records(one)
    tensors = [_for_a_batch(x) for x in one.batch]
    stacks = {x.node: stack[:, None] for x, stack in zip(one.batch, tensors, strict=True)}
    key, updates = one.key, one.buffer_updates
    if key is not None:
        stacks[key.node] = ops.derive_key(key, iota(named(BATCH))).astype(key.dtype)
    examples = Examples(named(BATCH), stacks)
    (loss,) = _inlined([one.loss])
    mean = examples.stack(loss.node).sum() / sizes.maximum(named(BATCH), 1)
    return ImportedExamples(
        tensors,
        one.parameters,
        one.buffers,
        one.values,
        mean,
        updates,
        key,
        FirstAxes([x.shape[0] for x in tensors], lengths_of(flatten_batch(batch)[0])),
        one=one,
        examples=examples,
    )


def _sum_of_outputs(output: Any, target: Any) -> torch.Tensor:
    """Stands in for the loss function, which is free to mix examples since it gets only one."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(output))
    return sum((y.sum() for y in tensors if y.is_floating_point()), torch.zeros(()))


def _refuse_records(imported: ImportedLoss) -> None:
    """Each example has random numbers of its own, so they count as data."""
    data = {x.node for x in (*imported.batch, imported.key) if x is not None}
    for name, new in imported.buffer_updates.items():
        if not data.isdisjoint(ancestry([new.node])):
            raise UnsupportedError(
                f"{new.node.origin or 'the model'} mixes the examples of a batch into the buffer "
                f"{name}: expected a model that keeps no statistics or counts of its inputs; use "
                "GroupNorm in place of batch norm, and bags with use_cache=False"
            )


def _for_a_batch(x: Tensor) -> Tensor:
    assert isinstance(x.node.op, p.Input)
    return placeholder(x.node.op.label, (named(BATCH), *x.shape[1:]), x.dtype)


def _inlined(tensors: Sequence[Tensor]) -> list[Tensor]:
    """So that the loss and the gradients share one forward pass."""
    return list(map(Tensor, inline_calls(Graph((), tuple(x.node for x in tensors))).outputs))
