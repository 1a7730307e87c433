"""Catching what `torch.export` drops without a word.

It records the operators of one forward pass and nothing else. All the rest is rewritten into
operators, here and in `autograd/`, or refused.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.modules import module as every_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch import autocast
from pullback.compiler.frontends.torch.autograd.assignments import WHAT
from pullback.compiler.frontends.torch.autograd.backward_pass import BackwardPass
from pullback.compiler.frontends.torch.autograd.recorder import Recorder
from pullback.compiler.frontends.torch.foreach import unrolled
from pullback.compiler.frontends.torch.locations import current_place, is_deliberate
from pullback.compiler.frontends.torch.loops import LOOPS
from pullback.compiler.frontends.torch.python_state import PythonState
from pullback.compiler.frontends.torch.recording import unwatched
from pullback.compiler.frontends.torch.stride_guard import StrideUses
from pullback.compiler.frontends.torch.tracing import CELLS, grouped_result
from pullback.compiler.jit.python.places import refill

_REFUSED: dict[Any, str] = {
    torch.Tensor.retain_grad: "retain_grad(); take that gradient with torch.autograd.grad",
    torch.Tensor.register_post_accumulate_grad_hook: "a backward hook on a leaf tensor",
    torch._pack_padded_sequence: "torch._pack_padded_sequence; call pack_padded_sequence",
}
_RESHAPES = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
_PADS = (nn.functional.pad, torch.constant_pad_nd)


class CaptureChecks(TorchFunctionMode):
    """Sees every torch call of the forward pass before `torch.export` does."""

    def __init__(
        self,
        root: nn.Module,
        refusals: Refusals,
        signals: Uninterrupted,
        python: PythonState | None = None,
    ) -> None:
        super().__init__()
        self._refusals, self._signals, self._python = refusals, signals, python
        self.read: dict[int, torch.Tensor] = {}
        """Every tensor that a call has taken, by identity."""
        self.strides = StrideUses()
        self._reshaped: list[str] = []
        """Where the code has changed a shape in place, under autograd."""
        # With momentum=None, batch norm reads its count of batches into a Python float.
        self._counts = {
            id(norm.running_mean): norm.num_batches_tracked
            for norm in root.modules()
            if isinstance(norm, _BatchNorm) and norm.momentum is None and norm.training
            if norm.num_batches_tracked is not None and norm.track_running_stats
        }

    def __enter__(self) -> Self:
        super().__enter__()  # type: ignore[no-untyped-call]
        self._recorder = Recorder(self, self._refusals)
        self.backward = BackwardPass(self._recorder)
        """Its `finish` must be the last thing that runs under these checks."""
        self._recorder.divert(nn.Module, "_apply", self._convert_module)
        self._recorder.divert(torch, "cond", _branch)
        self._recorder.patch(torch._meta_registrations, "_meta_grouped_mm_common", grouped_result)
        self._recorder.patch(get_proxy_mode(), "decomposition_table", autocast.Casts())
        return self

    def __exit__(self, *error: Any) -> None:
        if "is a view and its base" in str(error[1]):
            self.backward.assignments.refuse_exposed()
        elif type(error[1]) in (RuntimeError, ValueError) and not is_deliberate(error[1]):
            # Autograd replays the view, or runs the backward, at the old shape.
            for place in self._reshaped:
                what = "changing a shape in place, behind a view or an autograd.Function"
                self._refusals.add(f"{what}; write `x = x.t()` for `x.t_()`, and so on", place)
        with self._recorder.off():
            self._recorder.undo.close()
        autocast.erase_switches(self._recorder.tracer.graph)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._signals.stop_at_ctrl_c()  # Here the tracer expects errors, as the model's own.
        with unwatched():
            result = self._call(func, args, kwargs or {})
            self.backward.reruns.stop_if_complete()
            return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assignments = self.backward.assignments
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._assign_data(*args)
        if (name := getattr(func, "__name__", "")).startswith("_foreach_"):
            return [self._call(*call) for call in unrolled(name, args, kwargs)]
        if not assignments.present:
            return self._run(func, args, kwargs)
        first = args[0] if args else None
        args, kwargs = pytree.tree_map(assignments.use, (args, kwargs))
        result = self._run(func, args, kwargs)
        return first if args and result is args[0] else result  # as `x += 1` needs it

    def _assign_data(self, x: torch.Tensor, value: torch.Tensor) -> None:
        if self._python is None:
            self._refusals.add(WHAT, current_place())
        else:
            self._call(torch.Tensor.dim, [x], {})  # Thus it counts as read.
            self.backward.assignments.assign(x, self._call(torch.Tensor.detach, [value], {}))

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        self.read.update({id(x): x for x in tensors})
        self.backward.before_call(tensors)
        _forget_stale_constants(tensors, self._recorder.tracer)
        if func in self.backward.handlers:
            return self.backward.handlers[func](*args, **kwargs)
        if func in autocast.SWITCHES:  # From Dynamo's graph. The tracer would only record them.
            with torch._C.DisableTorchFunction():
                return func(*args)
        if func in _REFUSED:
            self._refusals.add(_REFUSED[func], current_place())
        elif func is torch.Tensor.storage_offset and _is_callers(args[0]):
            self._refusals.add("storage_offset of a tensor that may be a slice", current_place())
        elif func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            func = torch.Tensor.detach
            self.backward.assignments.expose(args[0])
        elif func in _PADS and args and not torch.is_grad_enabled():
            args = (args[0].detach(), *args[1:])  # Else the fake result requires a gradient.
        elif func is torch.Tensor.__float__ and any(args[0] is n for n in self._counts.values()):
            return 1.0
        elif func is nn.functional.batch_norm and id(args[1]) in self._counts:
            return self._cumulative_batch_norm(func, *args, **kwargs)
        elif torch.is_inference_mode_enabled() and any(x.requires_grad for x in tensors):
            what = "torch.inference_mode on a tensor that needs a gradient"
            self._refusals.add(what, current_place())
        func = LOOPS.get(func, CELLS.get(func, func))
        if self._python is None:
            return func(*args, **kwargs)
        if (name := getattr(func, "__name__", "")) in _RESHAPES and tensors[0].requires_grad:
            self._reshaped.append(current_place())
        result = self._python.call(func, args, kwargs, leaves)
        with torch._C.DisableTorchFunction():
            self.strides.note(name, next(iter(tensors), None), result)
        return result

    def _convert_module(
        self, module: nn.Module, convert: Callable[..., Any], recurse: bool = True
    ) -> nn.Module:
        """`module.to(…)` would swap the fake weights, even where it changes nothing."""
        with self._recorder.off(), torch.no_grad():
            tensors = [*module.parameters(recurse), *module.buffers(recurse)]
            if any(convert(x) is not x for x in tensors):
                self._recorder.refuse("converting a module's dtype or device in the forward pass")
                self._refusals.raise_if_any()
        return module

    def _cumulative_batch_norm(
        self, batch_norm: Callable[..., Any], x: torch.Tensor, *running: Any, **options: Any
    ) -> Any:
        """The module's momentum is now 1, so scratch statistics receive those of the batch."""
        latest = [torch.zeros_like(statistic) for statistic in running[:2]]
        y = batch_norm(x, *latest, *running[2:], **options)
        count = self._counts[id(running[0])]
        for average, statistic in zip(running, latest, strict=False):
            average.add_((statistic - average) / count)
        return y


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    """`torch.cond`, as Python's `if`."""
    return (true_fn if pred else false_fn)(*operands)


def _forget_stale_constants(tensors: Sequence[torch.Tensor], tracer: Any) -> None:
    """The tracer folds `torch.tensor(1.0)`, and misses a write through one of its views."""
    for x in tensors:
        slot = get_proxy_slot(x, tracer, None)
        if slot is not None and slot.constant is not None and isinstance(x, FakeTensor):
            with torch._C.DisableTorchFunction():
                if x.constant is None and not x.is_inference() and x._version:
                    slot.constant = None


def _is_callers(x: torch.Tensor) -> bool:
    """Whether x lies in the memory of one of the trace's inputs."""
    if (mode := get_proxy_mode()) is None:  # Then it is torch that asks.
        return False
    nodes = mode.tracer.graph.find_nodes(op="placeholder")
    inputs = filter(torch.is_tensor, (node.meta.get("val") for node in nodes))
    storages = [y.untyped_storage() for y in inputs]
    return not isinstance(x, FakeTensor) or x.untyped_storage() in storages


def has_gradient_hook(x: torch.Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def refuse_hooks(root: nn.Module, refusals: Refusals) -> None:
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        refusals.add("a global backward hook", "torch.nn.modules.module")
    for path, module in root.named_modules():
        where = f"{path} ({type(module).__name__})"
        if module._backward_hooks or module._backward_pre_hooks:
            refusals.add("a backward hook on a module", where)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            refusals.add("averaging gradients over processes", where)


def containers_of(root: nn.Module) -> list[Any]:
    """Each module's attributes, and the dicts and lists among them, such as its parameters."""
    return [
        container
        for module in root.modules()
        for container in (vars(module), *vars(module).values())
        if isinstance(container, dict | list)
    ]


@contextlib.contextmanager
def restoring_attributes(root: nn.Module) -> Iterator[None]:
    """torch.export leaves copies in the place of the modules' lists and dicts."""
    saved = [(container, copy.copy(container)) for container in containers_of(root)]
    try:
        yield
    finally:
        with Uninterrupted():
            for container, content in saved:
                refill(container, content)
