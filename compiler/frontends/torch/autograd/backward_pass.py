"""Recording backward passes: those within the forward pass, and the one that will follow it.

torch's own engine walks the graph of fake tensors. So the user's backwards, hooks and checkpoints
run when they would in eager torch, with the same Nones and the same errors. But only that code is
recorded, on cotangents that are blanks. torch's formulas leave no trace.

    dx = autograd.grad(y, x)   ->   seed(y);  the user's code;  dx = blank;  gradients(x, dx)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import GradientEdge
from torch.fx.experimental.proxy_tensor import has_proxy_slot

from pullback.compiler.frontends.torch.autograd.assignments import Assignments
from pullback.compiler.frontends.torch.autograd.functions import CustomFunctions
from pullback.compiler.frontends.torch.autograd.marks import MARK, Tensors, listed, mark
from pullback.compiler.frontends.torch.autograd.recorder import Recorder
from pullback.compiler.frontends.torch.autograd.reruns import Reruns
from pullback.compiler.frontends.torch.autograd.scans import Scans
from pullback.compiler.frontends.torch.autograd.transforms import Transforms
from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.packing import is_bypassed
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import postorder


class BackwardPass:
    """It is told of every call of torch's, and takes over those in `handlers`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._functions = recorder, CustomFunctions(recorder)
        self.reruns, self.assignments = Reruns(recorder), Assignments(recorder)
        Transforms(recorder)
        Scans(recorder)
        self._leaves: dict[int, torch.Tensor] = {}
        """Those that require a gradient, by identity. Parameters are not among them."""
        self._grad_mode, self._oldest = (
            torch.is_grad_enabled(),
            torch._C._autograd._get_sequence_nr(),
        )
        self._accumulates = self._has_graph = False
        # A reentrant checkpoint asks whether it is in `backward`, for which `grad` stands in here.
        recorder.divert(torch.autograd, "_is_checkpoint_valid", lambda: self._accumulates)
        tensor: Any = torch.Tensor
        self.handlers: dict[Any, Callable[..., Any]] = {
            torch._C._set_grad_enabled: self._set_grad_mode,
            tensor.requires_grad.__set__: self._require,
            tensor.requires_grad_: self._require,
            tensor.grad.__set__: self._set_grad,
            tensor.grad_fn.__get__: self._grad_fn,
            tensor.register_hook: self._hook,
            tensor.backward: self._backward,
            torch.autograd.backward: self._backward,
            torch.autograd.grad: self._grad,
        }

    def before_call(self, tensors: Sequence[torch.Tensor]) -> None:
        """Record what has happened in C++, out of any mode's sight."""
        self.reruns.stop_if_complete()
        if torch.is_grad_enabled() != self._grad_mode:
            self._set_grad_mode(torch.is_grad_enabled())
        with torch._C.DisableTorchFunction():
            leaves = [x for x in tensors if id(x) not in self._leaves and _is_variable(x)]
        for x in leaves:
            self._leaves[id(x)] = x
            mark("leaf", True, [x])

    def finish(self, results: Sequence[torch.Tensor]) -> None:
        """Trace the backward pass that will follow from `results`."""
        recorder = self._recorder
        with recorder.off():
            roots = [y for y in results if y.requires_grad]
            steps = [x for x, _ in self._edges(roots) if x._sequence_nr() >= self._oldest]
            for step in steps:
                self._functions.refuse_if_unseen(step)
                self.assignments.refuse_saved(step)
            self.assignments.allow_writes(steps)
            reached = [self._variables([y]) for y in roots if self._has_graph]
        if recorder.sites and roots:
            mark("seed")
            # As torch advises, `backward` is called outside autocast.
            with recorder.off(), torch._C._DisableAutocast():
                seeds = [torch.empty_like(y) for y in roots]
                self._run_engine(True, roots, self._ends(roots), seeds, retain_graph=True)
        for y, variables in zip(roots, reached, strict=False):
            mark("reaches", 0, [y], variables)
        if torch.is_grad_enabled() != self._grad_mode:
            torch._C._set_grad_enabled(torch.is_grad_enabled())
        if (recorder.sites or self._has_graph) and torch.compiler.is_exporting():
            _mark_grad_modes(recorder.tracer.graph)

    # torch's graph

    def _run_engine(
        self, accumulates: bool, outputs: Any, inputs: Any, seeds: Any, **options: Any
    ) -> Tensors:
        """If it `accumulates`, it stands for a call of `backward`."""
        steps = [step for step, _ in self._edges(outputs)]
        if any(step.name().endswith("WarnNotImplemented") for step in steps):
            # The engine would find no gradient behind it, and skip what the IR's does not.
            raise UnsupportedError(
                "cannot compile an autograd.Function, a hook or a call of autograd together with "
                "torch.func or an operator without a backward"
            )
        for step in steps:
            self.assignments.refuse_saved(step)
        outer, self._accumulates = self._accumulates, accumulates
        options = {"allow_unused": True} | options
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return torch.autograd.grad(outputs, inputs, seeds, **options) if inputs else ()
            finally:
                self._accumulates = outer

    def _edges(self, roots: Sequence[torch.Tensor]) -> list[tuple[Any, int]]:
        """As far back as the recording goes."""

        def earlier(edge: tuple[Any, int]) -> list[tuple[Any, int]]:
            is_recorded = edge[0]._sequence_nr() >= self._oldest
            return [x for x in edge[0].next_functions if x[0] is not None and is_recorded]

        return postorder([(y.grad_fn, y.output_nr) for y in roots if y.grad_fn], earlier)

    def _ends(self, roots: Sequence[torch.Tensor]) -> list[Any]:
        # A fake input that is no leaf comes from a step which only raises, and has no number.
        edges = (x for x in self._edges(roots) if not hasattr(x[0], "variable"))
        numbers = range(self._oldest, torch._C._autograd._get_sequence_nr())
        older = [GradientEdge(*x) for x in edges if x[0]._sequence_nr() not in numbers]
        return [*older, *self._variables(roots)]

    def _variables(self, roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The leaves that they reach, but for those that torch has made for itself."""
        found = [step.variable for step, _ in self._edges(roots) if hasattr(step, "variable")]
        real = [x for x in found if not isinstance(x, FakeTensor)]
        if any(x._backward_hooks for x in real):
            raise UnsupportedError("cannot compile a backward hook on a parameter")
        fakes = [x for x in (*found, *roots) if isinstance(x, FakeTensor) and x.is_leaf]
        return real + [x for x in fakes if has_proxy_slot(x, self._recorder.tracer)]

    # The handlers

    def _set_grad_mode(self, enabled: bool) -> Any:
        self._grad_mode = enabled
        return torch._C._set_grad_enabled(enabled)

    def _require(self, x: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        with self._recorder.off():
            before = x.requires_grad
            x.requires_grad_(requires_grad)
        if requires_grad != before:
            if not isinstance(x, FakeTensor):
                self._recorder.undo.callback(x.requires_grad_, before)
            self._leaves[id(x)] = x
            mark("leaf", requires_grad, [x])
        return x

    def _set_grad(self, x: torch.Tensor, grad: torch.Tensor | None) -> None:
        if id(x) not in self._leaves and self._recorder.backwards:
            self._recorder.refuse("assigning to a weight's .grad, in a backward")
        if not isinstance(x, FakeTensor):
            self._recorder.undo.callback(setattr, x, "grad", x.grad)
        x.grad = grad

    def _grad_fn(self, x: torch.Tensor) -> Any:
        with self._recorder.off():
            return x.grad_fn and _GuardedStep(x.grad_fn, self._recorder)

    def _grad(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Tensors:
        return self._differentiate(False, outputs, inputs, grad_outputs, **options)

    def _differentiate(
        self, accumulates: bool, outputs: Any, inputs: Any, seeds: Any, **options: Any
    ) -> Tensors:
        if options.get("is_grads_batched"):
            raise UnsupportedError(
                f"cannot compile is_grads_batched, in {current_place()}; use torch.func.jacrev"
            )
        seeds = listed(seeds) if seeds is not None else [None] * len(outputs)
        mark("seed", 0, outputs, seeds)
        with self._recorder.off():
            given = self._run_engine(accumulates, outputs, inputs, seeds, **options)
        grads = self._recorder.blanks(inputs, given)
        mark("gradients", options["create_graph"], inputs, grads)
        self._has_graph |= options["create_graph"]
        return tuple(grads)

    def _backward(self, outputs: Any, seeds: Any = None, **options: Any) -> None:
        """Within a backward, as in a reentrant checkpoint, it adds to what that one returns."""
        if not self._recorder.backwards:
            self._recorder.refuse("backward() in the forward pass; use autograd.grad")
            return
        outputs, inputs = listed(outputs), options.get("inputs")
        seeds = options.get("gradient", options.get("grad_tensors", seeds))
        with self._recorder.off():
            inputs = listed(inputs) if inputs is not None else self._variables(outputs)
        options = {name: options[name] for name in ("retain_graph", "create_graph")}
        grads = self._differentiate(True, outputs, inputs, seeds, **options)
        for x, grad in zip(inputs, grads, strict=True):
            if grad is not None:
                mark("accumulate", 0, [x], [grad])
                if id(x) in self._leaves:
                    self._set_grad(x, grad if x.grad is None else x.grad + grad)

    def _hook(self, x: torch.Tensor, hook: Callable[..., Any]) -> Any:
        recorder = self._recorder
        number, step = recorder.next_number("a backward hook"), recorder.refusals.step

        def traced(given: torch.Tensor | None) -> Any:
            with recorder.in_backward(step):
                mark("cotangents", number, grads := recorder.blanks([x], [given]))
                changed = hook(*grads)
                mark("rule", number, results := grads if changed is None else [changed])
                return results[0]

        with recorder.off():
            handle = x.register_hook(traced)  # type: ignore[no-untyped-call]
            if x.is_leaf:
                recorder.refuse("a backward hook on a leaf tensor")
            if is_bypassed(x):
                recorder.refuse("a backward hook on a packed sequence's data")
        recorder.undo.callback(handle.remove)
        recorder.sites += 1
        mark("hook", number, [x])
        return handle


class _GuardedStep:
    """A `grad_fn` to look at. Its own hooks would run unrecorded."""

    def __init__(self, step: Any, recorder: Recorder) -> None:
        self._step, self._recorder = step, recorder

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook", "next_functions"):
            self._recorder.refuse(f"grad_fn.{name}")
        return getattr(self._step, name)


def _is_variable(x: torch.Tensor) -> bool:
    """Asked for `is_leaf`, a view may have to renew its `grad_fn`, and the tracer then hangs."""
    if isinstance(x, nn.Parameter) or not x.requires_grad:
        return False
    return (x._base is None or not x._base.requires_grad) and x.is_leaf


def _mark_grad_modes(graph: torch.fx.Graph) -> None:
    """torch.export would cut the graph at each change, in a time that grows with their square."""
    for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        with graph.inserting_before(node):
            arguments: Any = "grad_mode", int(node.args[0]), [], []
            graph.call_function(MARK, arguments).meta = node.meta
        graph.erase_node(node)
