"""torch's own autograd, as the oracle for an exported gradient graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pullback.compiler.onnx.self_check import Oracle
from pullback.compiler.torch.capture import Objective
from pullback.compiler.torch.tensors import from_array
from pullback.compiler.torch.watch import restoring_attributes
from pullback.ir import Array
from pullback.ir.errors import ArgumentError, OutOfRangeError


class EagerOracle(Oracle):
    """The loss and its gradients, from the user's model run on copies of all its tensors."""

    name = "torch's autograd"

    def __init__(
        self,
        objective: Objective,
        state: Mapping[str, torch.Tensor],
        given: Sequence[str],
        trained: Sequence[str],
    ) -> None:
        """The inputs are the batch, then those of `state` that `given` names."""
        self._objective = objective
        self._state = state
        self._given = given
        self._trained = trained

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._differentiate(inputs, torch.float32)

    def run_in_float64(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._differentiate(inputs, torch.float64)

    def _differentiate(self, inputs: Sequence[Array], precision: torch.dtype) -> list[Array]:
        count = len(inputs) - len(self._given)
        with torch.inference_mode(False), torch.enable_grad():
            *features, target = map(from_array, inputs[:count])
            copies = {name: _cast(x.detach().clone(), precision) for name, x in self._state.items()}
            copies.update(zip(self._given, map(from_array, inputs[count:]), strict=True))
            trained = [copies[name].requires_grad_() for name in self._trained]
            stand_ins = {id(self._state[name]): copy for name, copy in copies.items()}
            try:
                with restoring_attributes(self._objective), _Substitution(stand_ins, precision):
                    loss = self._objective.loss_fn(self._objective.model(*features), target)
            except Exception as error:
                kind = OutOfRangeError if isinstance(error, IndexError) else ArgumentError
                raise kind(f"export: the model fails on the example batch: {error}") from error
            if loss.requires_grad:
                grads = torch.autograd.grad(loss, trained, materialize_grads=True)
            else:
                grads = tuple(map(torch.zeros_like, trained))
        return [y.detach().to_dense().numpy() for y in (loss.reshape(()), *grads)]


class _Substitution(TorchFunctionMode):
    """Hands every torch function the stand-in of each tensor, and `precision` for float32.

    A deep copy of the model would miss what a loss function reaches through its closure.
    """

    def __init__(self, stand_ins: Mapping[int, torch.Tensor], precision: torch.dtype) -> None:
        self._stand_ins = stand_ins
        self._precision = precision

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, options = tree_map_only(torch.Tensor, self._stand_in, (args, kwargs or {}))
        result = func(*args, **options)
        return _cast(result, self._precision) if isinstance(result, torch.Tensor) else result

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        return _cast(self._stand_ins.get(id(x), x), self._precision)


def _cast(x: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
    return x.to(precision) if x.dtype == torch.float32 else x
