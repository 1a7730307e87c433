"""Recording custom `autograd.Function`s. torch still applies them, and so keeps their contexts.

y = Reverse.apply(x)   ->   enter(x);  y = x.clone();  leave(y)
its backward           ->   g = blank;  cotangents(g);  dx = -g;  rule(dx)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionMeta

from pullback.compiler.frontends.torch.autograd.marks import Tensors, listed, mark
from pullback.compiler.frontends.torch.autograd.recorder import Recorder


class CustomFunctions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._running: list[tuple[int, Any]] = []
        """The number of each forward, and its context if it takes one."""
        self._contexts: dict[int, Any] = {}
        # `apply` may have been bound long ago, but it looks these two up at each call.
        for name, wrap in ("forward", self._forward), ("setup_context", self._setup_context):
            lookup = functools.partial(self._method, name, wrap)
            recorder.patch(FunctionMeta, name, property(lookup))

    def refuse_if_unseen(self, step: Any) -> None:
        """Of a step in torch's graph."""
        if isinstance(step, BackwardCFunction) and id(step) not in self._contexts:
            function = vars(type(step))["_forward_cls"]
            # An operator is differentiated as its rule, or refused for the lack of one.
            if not function.__name__.startswith("GeneratedBackwardFor_"):
                what = f"the custom backward of the autograd.Function {function.__name__}"
                self._recorder.refusals.add(what, function.__module__)

    def _method(self, name: str, wrap: Callable[..., Any], kind: type) -> Any:
        own = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
        method = own.__get__(None, kind)
        # pullback's own hold what no trace may: a secret key, or an optimizer.
        is_users = not str(method.__module__).startswith(("pullback.", "torch.autograd.function"))
        if not (is_users and self._recorder.is_on):
            return method
        return functools.wraps(method)(functools.partial(wrap, method))

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ctx: Any = args[0] if args and isinstance(args[0], BackwardCFunction) else None
        is_running = ctx is not None and any(ctx is other for _, other in self._running)
        if torch._C._is_fwd_grad_enabled() or is_running:
            return forward(*args, **kwargs)  # It is called as a plain function.
        inputs, depth = [*args[ctx is not None :], *kwargs.values()], len(self._running)
        self._running.append((number := self._recorder.next_number("an autograd.Function"), ctx))
        mark("enter", number, tensors := [x for x in inputs if isinstance(x, torch.Tensor)])
        versions = {id(x): x._version for x in tensors}
        returned = forward(*args, **kwargs)
        del self._running[depth + 1 :]
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        dirty = {id(x) for x in tensors if x._version != versions[id(x)]}
        if ctx is not None:
            dirty = set(map(id, ctx.dirty_tensors or ()))
        # torch forbids writing to such a result, so a copy does as well, and has its own gradient.
        copies = {
            id(y): y.clone()
            for y in outputs
            if isinstance(y, torch.Tensor) and id(y) not in dirty and _is_borrowed(y, tensors)
        }
        results = [copies.get(id(y), y) for y in outputs]
        if ctx is not None:
            ctx.mark_non_differentiable(
                *(copies.get(id(y), y) for y in ctx.non_differentiable or ())
            )
            self._leave(ctx, inputs, results)
        return tuple(results) if isinstance(returned, tuple) else results[0]

    def _setup_context(self, setup: Callable[..., Any], ctx: Any, inputs: Any, output: Any) -> None:
        setup(ctx, inputs, output)
        if self._running and self._running[-1][1] is None:
            self._leave(ctx, inputs, output if isinstance(output, tuple) else [output])

    def _leave(self, ctx: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        number, constants = self._running.pop()[0], set(map(id, ctx.non_differentiable or ()))
        tensors = [y if isinstance(y, torch.Tensor) else None for y in results]
        has_backward = any(source is not None for source, _ in ctx.next_functions)
        outputs = [
            y
            if has_backward and y.dtype.to_real().is_floating_point and id(y) not in constants
            else None
            for y in tensors
            if y is not None
        ]
        mark("leave", number, outputs, ctx.dirty_tensors or ())
        if any(y is not None for y in outputs):
            self._await_backward(ctx, number, inputs, tensors)

    def _await_backward(self, ctx: Any, number: int, inputs: Sequence[Any], ys: Tensors) -> None:
        recorder, kind, saved = self._recorder, type(ctx), tuple(ctx.to_save or ())
        step = recorder.refusals.step

        def saved_tensors(_: Any) -> Tensors:
            """Unpacking checks their versions, but gives tensors that the tracer never saw."""
            with recorder.off():
                kind.saved_tensors.__get__(ctx)
            return saved

        def apply(_: Any, *given: Any) -> Any:
            with recorder.in_backward(step):
                grads = recorder.blanks(ys, given)
                pairs = zip(ys, grads, strict=True)
                mark("cotangents", number, [grad for y, grad in pairs if y is not None])
                returned = kind.apply(ctx, *grads)
                found = zip(inputs, listed(returned), ctx.needs_input_grad, strict=False)
                wanted = [(x, g if needs else None) for x, g, needs in found if torch.is_tensor(x)]
                mark("rule", number, [_summed_to(grad, x) for x, grad in wanted])
                return returned

        methods = {"apply": apply, "apply_boxed": lambda _, grads: apply(ctx, *grads)}
        members = {"saved_tensors": property(saved_tensors), **methods}
        ctx.__class__ = type(kind.__name__, (kind,), members)
        recorder.undo.callback(setattr, ctx, "__class__", kind)
        recorder.sites += 1
        self._contexts[id(ctx)] = ctx


def _is_borrowed(y: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    is_shared = any(y.untyped_storage() is x.untyped_storage() for x in inputs)
    return is_shared or y._is_view() or y.requires_grad


def _summed_to(grad: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | None:
    """The engine does this for a backward that has broadcast an input."""
    return grad if grad is None or grad.shape == x.shape else grad.sum_to_size(x.shape)
