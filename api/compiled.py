"""`compile` and `op`: Python functions of tensors, run as native code."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, Unpack, overload

import numpy as np

from pullback import saving
from pullback.backends.runtime.calls import read_sizes
from pullback.backends.runtime.files import AnyPath
from pullback.compiler.jit.arguments import Arguments, is_torch
from pullback.compiler.jit.dynamic_axes import DynamicAxes
from pullback.compiler.jit.function import Specialization, Types
from pullback.compiler.training.model import Model
from pullback.function import JitFunction, torch_adapter, type_of
from pullback.ir import Array, Composite, Tensor
from pullback.ir.errors import ArgumentError, PullbackError, TracingError
from pullback.ir.stage import DEFAULTS, Options, Precision
from pullback.onnx import DEFAULT_OPSET, export_graph
from pullback.onnx.examples import make_up_inputs

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)


class CompiledFunction(JitFunction):
    """What `compile` returns. Call it as you would the function."""

    follows_python = True

    def trace(self, given: Arguments, signature: Types) -> Specialization:
        try:
            return super().trace(given, signature)
        except (TypeError, AttributeError) as error:
            module = sys.modules["torch"].nn.Module if "torch" in sys.modules else ()
            owner = getattr(self.function, "__self__", self.function)
            if isinstance(error, PullbackError) or not isinstance(owner, module):
                raise
            raise TracingError(
                f"compile: expected a function of pullback.ops, got a {type(owner).__name__} that "
                'calls torch; for a module, use torch.compile(module, backend="pullback"), '
                "pullback.train_step, or `pullback compile` on its .pt2 file"
            ) from error

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The graph, kernels, schedules and memory, for these arguments or the latest call's."""
        found, tensors = self._example("explain", args, kwargs)
        if any(map(is_torch, tensors)):
            torch_adapter().compile_for(self, found.dispatcher, tensors)
        elif tensors:
            found.dispatcher.call_for(tensors)
        return found.dispatcher.latest_compiled().explain()

    def export_onnx(
        self,
        path: AnyPath,
        *args: Any,
        fixed_sizes: bool = False,
        opset: int = DEFAULT_OPSET,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        """Write an ONNX file, for these arguments or the latest call's.

        Inputs are named after the tensor arguments. The result is `output`, or if it is nested,
        `output.0`, `output.key` and so on. Unless `check` is false, the file first runs in
        onnxruntime, on the arguments or on made-up ones, and is written only if it is right.
        With `fixed_sizes`, even the dynamic axes take only the arguments' lengths.
        """
        found, tensors = self._example("export_onnx", args, kwargs)
        example = [_array_of(x) if is_torch(x) else x for x in tensors]
        if fixed_sizes and not tensors:
            raise ArgumentError("fixed_sizes: expected example arguments, got none")
        types = [x.type for x in found.dispatcher.graph.inputs]
        export_graph(
            found.dispatcher.graph,
            path,
            input_names=found.dispatcher.labels,
            output_names=found.results.paths("output"),
            example=(example or make_up_inputs(found.dispatcher.graph)) if check else None,
            opset=opset,
            sizes=read_sizes(types, [x.shape for x in tensors]) if fixed_sizes else None,
        )

    def save(self, path: AnyPath, /, *args: Any, **kwargs: Any) -> None:
        """Write a `.pbk` file for `load`, for these arguments or the latest call's."""
        saving.save(self._module("save", args, kwargs), path, self.target or "cpu")

    def emit_c(self, folder: AnyPath, name: str = "model", /, *args: Any, **kwargs: Any) -> None:
        """Write a C library with its header, for these arguments or the latest call's."""
        saving.emit_c(self._module("emit_c", args, kwargs), folder, name, self.target or "cpu")

    def emit_js(self, folder: AnyPath, name: str = "model", /, *args: Any, **kwargs: Any) -> None:
        """Write an ES module with WebAssembly, for these arguments or the latest call's."""
        saving.emit_js(self._module("emit_js", args, kwargs), folder, name)

    def _module(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> saving.Module:
        found, tensors = self._example(method, args, kwargs)
        graph = found.dispatcher.graph
        if tensors:
            types = [x.type for x in graph.inputs]
            typical = read_sizes(types, [x.shape for x in tensors]) | self.typical_sizes
        else:
            typical = dict(found.dispatcher.latest_compiled().stage.typical_sizes)
        args, kwargs = found.arguments.fill(map(Tensor, graph.inputs))
        names = self.argument_names(len(args))
        arguments = dict(zip(names, args, strict=False)) | kwargs
        module = saving.Module(Model.of(graph), self.options, typical, names, arguments)
        outputs = found.results.paths("output")
        return dataclasses.replace(module, results=found.results, output_names=outputs)

    def _example(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Specialization, list[Any]]:
        """The trace for these arguments, and their tensors. Without any, the latest call's."""
        if args or kwargs:
            given = Arguments(args, kwargs)
            tensors = [x if is_torch(x) else np.asarray(x) for x in given.tensors]
            return self.specialize(given, tensors, type_of), tensors
        if self.latest is None:
            raise ArgumentError(
                f"{self.name}.{method}: expected example arguments or an earlier call, got neither"
            )
        return self.latest, []

    # Like a plain function, it is copied and pickled by reference.
    def __reduce__(self) -> str:
        return getattr(self, "__qualname__", self.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} for {self.target or 'any device'}>"


class Operator(CompiledFunction):
    """What `op` returns: a compiled function that stays one named call in a graph."""

    def __init__(
        self,
        forward: Function,
        target: str | None = None,
        dynamic_axes: DynamicAxes | None = None,
        options: Options = DEFAULTS,
    ) -> None:
        self.composite = Composite(forward)
        super().__init__(self.composite, target, dynamic_axes, options)

    def backward(self, rule: Rule) -> Rule:
        """Use `rule(grad, *arguments)` instead of deriving the gradient.

        The rule is traced like the operator. It returns one gradient per tensor argument, in
        order, with None for zero.
        """
        self.forget()
        return self.composite.backward(rule)


class _Keywords(TypedDict, total=False):
    target: str | None
    dynamic_axes: DynamicAxes | None
    precision: Precision
    tune: bool


@overload
def compile(
    function: Function,
    target: str | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    precision: Precision = "fast",
    tune: bool = False,
) -> CompiledFunction: ...
@overload
def compile(**keywords: Unpack[_Keywords]) -> Callable[[Function], CompiledFunction]: ...
def compile(
    function: Function | None = None,
    target: str | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    precision: Precision = "fast",
    tune: bool = False,
) -> Any:
    """`function`, traced and compiled at its first call with each signature.

    numpy arrays give numpy arrays. torch tensors give torch tensors, and autograd sees through
    the call. Every other argument is a constant of the compiled code. So is what the function
    reads from outside, and a change to that traces it again.

    `dynamic_axes={"x": {0: "batch"}}` names sizes that may vary freely.
    Without a `target`, it runs on the device that its tensors are on.

    `precision="exact"` rules out Winograd's algorithm. `tune=True` times a few schedules for each
    kernel, and keeps the winners in the cache.
    """
    wrap = functools.partial(
        CompiledFunction, target=target, dynamic_axes=dynamic_axes, options=Options(precision, tune)
    )
    return wrap if function is None else wrap(function)


@overload
def op(forward: Function, **keywords: Unpack[_Keywords]) -> Operator: ...
@overload
def op(**keywords: Unpack[_Keywords]) -> Callable[[Function], Operator]: ...
def op(
    forward: Function | None = None,
    *,
    target: str | None = None,
    dynamic_axes: DynamicAxes | None = None,
    precision: Precision = "fast",
    tune: bool = False,
) -> Any:
    """Define an operator by its forward pass. Its gradients are derived, or given by `.backward`.

    @pb.op
    def softplus(x):
        return pb.ops.log(1 + pb.ops.exp(x))
    """
    wrap = functools.partial(
        Operator, target=target, dynamic_axes=dynamic_axes, options=Options(precision, tune)
    )
    return wrap if forward is None else wrap(forward)


def _array_of(tensor: Any) -> Array:
    from pullback.compiler.frontends.torch.metadata import array_of

    return array_of(tensor)
