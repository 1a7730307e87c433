"""torch's own autograd and optimizers, as the oracles for graphs exported from a torch model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pullback.backends.runtime.interface import Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.batches import Form, call_model
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.extras import take_apart
from pullback.compiler.frontends.torch.metadata import array_of, as_pairs
from pullback.compiler.frontends.torch.watching import undoing_writes
from pullback.compiler.training.bags import NO_BAGS, Bags
from pullback.compiler.training.step import StepConfig
from pullback.ir import Array
from pullback.ir.errors import ArgumentError, OutOfRangeError
from pullback.onnx.self_check import Oracle
from pullback.torch.optimizer import AnyOptimizer, RuledOptimizer
from pullback.torch.stateful import suspending_own_updates
from pullback.torch.tensors import from_array

Tensors: TypeAlias = dict[str, torch.Tensor]


@dataclass
class EagerOracle(Oracle):
    """The user's model and optimizer, run on stand-ins for all of their tensors, with no noise."""

    objective: Objective
    form: Form
    live: Mapping[str, torch.Tensor]
    """Those that are not among the graph's `inputs` keep their own values."""
    batch: Sequence[str]
    wrt: Sequence[str]
    per_example: bool
    config: StepConfig
    optimizer: AnyOptimizer | None
    inputs: Sequence[str] = ()
    updated: Sequence[str] = ()
    """With an optimizer, their next values follow the loss, in place of the gradients."""
    bags: Bags = NO_BAGS
    counter: str | None = None
    """Loss scaling's count of good steps. The scale itself must be 1."""
    name: str = "torch's autograd"

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, torch.float32)

    def run_in_float64(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, torch.float64)

    def _run(self, inputs: Sequence[Array], precision: torch.dtype) -> list[Array]:
        # Meanwhile a signal's handler would find stand-ins in the model.
        with Uninterrupted(most_presses=0), torch.inference_mode(False), torch.enable_grad():
            given = {**self.live, **dict(zip(self.inputs, map(from_array, inputs), strict=True))}
            values = {name: _cast(x.detach().clone(), precision) for name, x in given.items()}
            for name in self._complex.intersection(self.inputs):
                values[name] = torch.view_as_complex(values[name])
            privacy = self.config.privacy
            differentiate = self._each_gradient if self.per_example or privacy else self._gradients
            loss, *results = map(as_pairs, differentiate(values, precision))
            if privacy is not None:
                results = [g.to(torch.promote_types(g.dtype, precision)) for g in results]
                norms = torch.cat([g.reshape(len(g), -1) for g in results], 1).norm(dim=1)
                shares = (privacy.max_grad_norm / norms).clamp(max=1) / privacy.expected_batch_size
                kept = norms.isfinite()
                with torch.autocast("cpu", enabled=False):
                    results = [torch.tensordot(shares[kept], grad[kept], 1) for grad in results]
            if self.optimizer is not None:
                with torch.autocast("cpu", enabled=False):
                    self._descend(self.optimizer, values, results, precision)
                results = [values[name] for name in self.updated]
            extras = [x for name, x in values.items() if name.startswith("extras/")]
            return [array_of(y) for y in (loss, *results, *extras)]

    @property
    def _complex(self) -> set[str]:
        """The variables of which the file has pairs."""
        tensors = dict(self.live)
        if (optimizer := self.optimizer) is not None:
            tensors |= {optimizer.state[name].label: x for name, x in optimizer.values.items()}
        return {name for name, x in tensors.items() if x.is_complex()}

    def _gradients(self, values: Tensors, precision: torch.dtype) -> list[torch.Tensor]:
        """The loss, and its gradients. New values of buffers go into `values`."""
        for name in self.wrt:
            values[name].requires_grad_()
        mode = _Substitution({id(x): values[name] for name, x in self.live.items()}, precision)
        # A model may write into its inputs.
        *features, target = self.form.build([values[name].clone() for name in self.batch])
        before = dict(self.objective.named_buffers())
        try:
            undone = undoing_writes(self.objective.model, self.objective.loss_fn)
            with undone, suspending_own_updates(), mode:
                result = self.objective.loss_fn(call_model(self.objective.model, features), target)
                (loss, *extras), _ = take_apart(result)
                grads = self._backward(loss, values)
                after = dict(self.objective.named_buffers())
        except Exception as error:
            kind = OutOfRangeError if isinstance(error, IndexError) else ArgumentError
            raise kind(f"export: the model fails on the example batch: {error}") from error
        rebound = {id(x): after[path] for path, x in before.items() if after.get(path, x) is not x}
        values |= {name: rebound[id(x)] for name, x in self.live.items() if id(x) in rebound}
        values |= {f"extras/{i}": x for i, x in enumerate(extras)}
        return [loss.reshape(()), *grads]

    def _backward(self, loss: torch.Tensor, values: Tensors) -> list[torch.Tensor]:
        """Unlike `loss.backward()`, it leaves the modes on for checkpoints and custom functions."""
        with torch._C.DisableTorchFunction():
            # A custom function is applied to the live tensor, which no mode can exchange.
            kept = [(x, x.grad) for x in (*self.live.values(), *values.values()) if x.is_leaf]
            for x, _ in kept:
                x.grad = None
        try:
            if loss.requires_grad:
                seeds = (torch.ones_like(loss),)
                with torch.autocast("cpu", enabled=False):
                    _engine_run_backward(
                        (loss,), seeds, False, False, (), True, accumulate_grad=True
                    )
            with torch._C.DisableTorchFunction():
                grads = [torch.zeros_like(values[name]) for name in self.wrt]
                for name, total in zip(self.wrt, grads, strict=True):
                    for x in {values[name], self.live.get(name, values[name])}:
                        total += 0 if x.grad is None else x.grad.to_dense()
                return grads
        finally:
            with torch._C.DisableTorchFunction():
                for x, grad in kept:
                    x.grad = grad

    def _each_gradient(self, values: Tensors, precision: torch.dtype) -> list[torch.Tensor]:
        """The mean loss, and the gradients of one example after another."""
        results = []
        for row in self.bags.each_example([values[name] for name in self.batch]):
            # Each example starts from the same buffers, and leaves the same.
            own = {name: x if name in self.wrt else x.clone() for name, x in values.items()}
            own |= zip(self.batch, row, strict=True)
            results.append(self._gradients(own, precision))
        values |= own
        losses, *grads = map(torch.stack, zip(*results, strict=True))
        return [losses.mean(), *grads]

    def _descend(
        self,
        optimizer: AnyOptimizer,
        values: Tensors,
        grads: Sequence[torch.Tensor],
        precision: torch.dtype,
    ) -> None:
        """Step `values` as the user's optimizer would step its own tensors."""
        weights = [values[name] for name in self.wrt]
        for x, grad in zip(weights, grads, strict=True):
            x.grad = (
                torch.view_as_complex(grad.clone()) if x.is_complex() else grad.to(x, copy=True)
            )
        if self.config.clip_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, self.config.clip_grad_norm)
        if isinstance(optimizer, RuledOptimizer):
            self._step_twin(optimizer, values)
        else:
            live = {**self.live, **optimizer.held}
            stand_ins = {id(x): values.get(name, x.detach()) for name, x in live.items()}
            with _Substitution(stand_ins, precision):
                values |= optimizer.step_eagerly(values)
        flags = [x.label for x in optimizer.state.values() if x.role is Role.FIRST]
        values |= dict.fromkeys(flags, torch.tensor(False))
        if self.counter is not None:
            values[self.counter] += 1

    def _step_twin(self, optimizer: RuledOptimizer, values: Tensors) -> None:
        original, twins = optimizer.original, {id(self.live[n]): values[n] for n in self.wrt}
        groups = [
            {
                **tree_map_only(torch.Tensor, torch.Tensor.cpu, {**group, "params": None}),
                "params": [twins[id(x)] for x in group["params"] if id(x) in twins],
                "fused": None,
                "capturable": False,
            }
            for group in original.param_groups
        ]
        for group in groups:
            group.pop("param_names", None)
        twin = type(original)(groups)  # type: ignore[call-arg]
        for slot in optimizer.slots:
            if original.state.get(slot.owner, {}).get(slot.key) is not None:
                twin.state[twins[id(slot.owner)]][slot.key] = values[slot.label]
        twin.step()
        values |= {x.label: twin.state[twins[id(x.owner)]][x.key] for x in optimizer.slots}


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
        if "fake_quant" in getattr(func, "__name__", ""):
            func = functools.partial(_in_float32, func)
        result = func(*args, **options)
        return _cast(result, self._precision) if isinstance(result, torch.Tensor) else result

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        return _cast(self._stand_ins.get(id(x), x), self._precision)


def _in_float32(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For an operator whose scales torch takes in no other dtype. An observer writes to them."""

    def narrowed(x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.dtype == torch.float64 else x

    narrow, named = tree_map_only(torch.Tensor, narrowed, (args, options))
    result = func(*narrow, **named)
    if func is torch.fused_moving_avg_obs_fake_quant:
        for buffer, new in zip(args[3:7], narrow[3:7], strict=True):
            buffer.copy_(new)
    return result.to(args[0].dtype) if args else result


def _cast(x: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
    """On the CPU, where the file is run too, and where no product is rounded to TF32."""
    wider = {torch.float32: precision, torch.complex64: precision.to_complex()}
    if precision == torch.float64:
        wider |= {torch.bfloat16: precision, torch.float16: precision}
    return x.to("cpu", wider.get(x.dtype, x.dtype))
