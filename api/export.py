"""A torch model's loss and gradients, as one ONNX graph."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

import torch

from pullback import ops
from pullback.compiler.autodiff import gradients
from pullback.compiler.onnx import export_graph
from pullback.compiler.onnx.eager import EagerOracle
from pullback.compiler.torch.capture import LossFunction, Objective
from pullback.compiler.torch.importer import ImportedLoss, import_loss
from pullback.ir import Graph, Tensor, as_tensor, full
from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ir.graph import ancestry

_PROBED_BATCH_SIZES = (*range(2, 17), 32, 64, 128, 256, 512, 1024)


def export_gradient(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    batch: Sequence[torch.Tensor],
    path: str | os.PathLike[str],
    *,
    check: bool = True,
) -> None:
    """Write the ONNX graph of `loss_fn(model(*batch[:-1]), batch[-1])` and its gradients.

    The graph takes the batch, in order, at any size. It holds the parameters as initializers that
    a caller may override, and returns `loss` and `<parameter name>_grad` for each parameter that
    is not frozen. The model is exported in its present mode, and is not changed.

    Unless `check` is false, the graph first runs in onnxruntime on `batch`, and is written only if
    it matches torch's autograd.
    """
    imported = import_loss(model, loss_fn, batch)
    trained = [name for name in imported.parameters if imported.values[name].requires_grad]
    if not trained:
        raise ArgumentError("export_gradient: expected a parameter that requires grad, got none")
    loss = imported.loss
    grads = gradients([loss], [full((), 1, loss.dtype)], [imported.parameters[n] for n in trained])
    outputs = tuple(y.node for y in (_guarded_loss(imported, len(batch[0])), *grads))
    # In training mode, batch norm's running statistics take no part in the loss.
    read = set(ancestry(outputs))
    state = imported.parameters | {
        name: x for name, x in imported.buffers.items() if x.node in read
    }
    export_graph(
        Graph(tuple(x.node for x in (*imported.batch, *state.values())), outputs),
        path,
        input_names=[*_batch_names(len(batch), taken=state), *state],
        output_names=["loss", *(f"{name}_grad" for name in trained)],
        initializers={name: imported.values[name].numpy(force=True) for name in state},
        example=[x.numpy(force=True) for x in batch] if check else None,
        oracle=EagerOracle(Objective(model, loss_fn), imported.values, list(state), trained),
    )


def _guarded_loss(imported: ImportedLoss, example: int) -> Tensor:
    """The loss, behind a check that stops a run at sizes where the model does something else."""
    size = imported.batch[0].shape[0]
    if isinstance(size, int):
        return imported.loss

    def fits(other: int) -> bool:
        try:
            return imported.fits(other)
        except ShapeError:
            return False

    if not all(map(fits, (example + 1, *_PROBED_BATCH_SIZES))):
        ok, expected = as_tensor(size) == example, f"a batch of {example}"
    elif not fits(1):
        ok, expected = as_tensor(size) != 1, "a batch of more than one"
    else:
        return imported.loss
    return ops.check(imported.loss, ok, f"the model depends on its batch size: expected {expected}")


def _batch_names(count: int, taken: Collection[str]) -> list[str]:
    names = ["input"] if count == 2 else [f"input_{position}" for position in range(count - 1)]
    return [f"batch.{name}" if name in taken else name for name in (*names, "target")]
