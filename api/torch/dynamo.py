"""`torch.compile(model, backend="pullback")`.

Dynamo's graph is recorded again as aten operators, above autograd, and imported like any model.
torch's own derivatives and decompositions take no part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.capture_checks import CaptureChecks
from pullback.compiler.frontends.torch.locations import place_of
from pullback.compiler.frontends.torch.tracing import tracer_lock
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch.regions import Recording, Region


def compile_fx(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The options are `target`, `precision` and `tune`. No `mode` makes a difference."""
    try:
        given = dict(options or {})
        if unknown := sorted(given.keys() - {"target", "precision", "tune"}):
            raise ArgumentError(f"options: expected 'target', 'precision' or 'tune', got {unknown}")
        target = given.pop("target", None)
        return Region(record(module, example_inputs), target, Options(**given))
    except PullbackError as error:
        if torch._dynamo.config.suppress_errors:
            raise  # The user has asked Dynamo to fall back to eager torch.
        return _raising(error)


def record(module: GraphModule, example_inputs: Sequence[Any]) -> Recording:
    refusals = Refusals()
    _refuse_special_backwards(module, refusals)
    refusals.raise_if_any()
    fake_mode = detect_fake_mode(example_inputs) or FakeTensorMode(shape_env=ShapeEnv())
    fakes = [_fake(x, fake_mode) for x in example_inputs]
    needs_grad = [getattr(x, "requires_grad", False) for x in fakes]
    grad_modes = [torch.is_grad_enabled()]

    def forward(*arguments: Any) -> Any:
        with CaptureChecks(module, refusals, signals) as checks:
            results = _Inliner(module).run(*arguments)
        for y in pytree.tree_leaves(results):
            if isinstance(y, torch.Tensor):
                checks.refuse_custom_backward(y)
        grad_modes.append(torch.is_grad_enabled())
        return results

    with tracer_lock() as signals, fake_mode, enable_python_dispatcher(), preserve_node_meta():
        try:
            aten = make_fx(forward, pre_dispatch=True)(*fakes)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"torch cannot trace this without data; {cause}") from error
        finally:
            torch.set_grad_enabled(grad_modes[0])
    return Recording(aten, refusals, needs_grad, *grad_modes)


class _Inliner(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A checkpoint changes no value, and what to keep is the compiler's own choice."""
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":
            return _Inliner(args[0]).run(*args[1:])
        return super().call_function(target, args, kwargs)


def _refuse_special_backwards(module: GraphModule, refusals: Refusals) -> None:
    """Recording would keep the forward passes of these, and derive another backward."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            if "autograd_function_apply" in str(node.target):
                # torch 2.11 turns a hook on an intermediate tensor into such a function.
                what = "the custom backward of an autograd.Function or of a hook"
                refusals.add(what, place_of(node))
            elif "register_hook" in str(node.target):
                refusals.add("a backward hook on a tensor", place_of(node))


def _fake(x: Any, mode: FakeTensorMode) -> Any:
    """With the same symbolic sizes as Dynamo gave it."""
    if not isinstance(x, torch.Tensor) or (isinstance(x, FakeTensor) and x.fake_mode is mode):
        return x
    tracing = TracingContext.try_get()
    if tracing is None or x not in tracing.tensor_to_context:
        return mode.from_tensor(x, static_shapes=True)
    sizes = tracing.tensor_to_context[x]
    return mode.from_tensor(x, symbolic_context=sizes, source=sizes.tensor_source, trace=False)


def _raising(error: PullbackError) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of the compilation in its own, so the call raises it."""

    def refuse(*_: object) -> NoReturn:
        raise error

    return refuse
