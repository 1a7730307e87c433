"""Traced functions on torch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.compiler.jit.arguments import Arguments, Template
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.dispatcher import Dispatcher
from pullback.compiler.jit.function import TracedFunction
from pullback.ir import Tensor, trees
from pullback.torch import autograd, tensors


def call_function(function: TracedFunction, given: Arguments, inputs: Sequence[Any]) -> Any:
    """`inputs` stand for the given tensors. Some may be numpy arrays."""
    if is_intercepted := autograd.is_intercepted(inputs):  # An array is no ordinary tensor either.
        inputs = list(map(tensors.from_array, inputs))
        is_intercepted = autograd.is_intercepted(inputs)
    if is_intercepted:
        from pullback.torch import recording

        found, call = recording.specialize(function, given, inputs), autograd.call
    elif torch._C._is_torch_function_mode_enabled():
        # A mode may put other tensors in their place, but only in torch's functions.
        inputs = [x[...] for x in inputs]
        found, call = function.specialize(given, inputs, tensors.type_of), autograd.call
    else:
        found, call = function.specialize(given, inputs, tensors.type_of), autograd.call_directly
    layouts = function.result_layouts(found.dispatcher, inputs)
    return found.results.fill(call(found.dispatcher, inputs, layouts))


def compile_for(function: TracedFunction, dispatcher: Dispatcher, inputs: Sequence[Any]) -> None:
    """Compile as a call would, but do not run."""
    inputs = list(map(tensors.from_array, inputs))
    tensors.call_for(dispatcher, inputs, function.result_layouts(dispatcher, inputs))


class UpdatingFunction(TracedFunction):
    """The function returns `(new state, results)`. The state is the first of its tensors.

    A call overwrites the state, and returns the results. Nothing is differentiated, and a failed
    assertion changes nothing.
    """

    def dispatcher_of(self, trace: Trace) -> Dispatcher:
        count = len(trace.outputs) - len(trace.results.last_item.paths())
        updates = {position: position for position in range(count)}
        return Dispatcher(
            trace.graph, self.target, self.options, self.typical_sizes, updates=updates
        )

    def invoke(self, template: Template, tensors: Sequence[Tensor]) -> Any:
        """It computes at least in float32, and the state is rounded once."""
        state, results = super().invoke(template, [x.widened() for x in tensors])
        leaves, structure = trees.flatten(state)
        pairs = zip(leaves, tensors, strict=False)
        return structure.build(new.astype(old.dtype) for new, old in pairs), results

    def __call__(self, *args: Any) -> Any:
        inputs = (given := Arguments(args, {})).tensors
        found = self.specialize(given, inputs, tensors.type_of)
        state = inputs[: len(found.dispatcher.updates)]
        layouts = (*map(layout_of, state), *found.dispatcher.row_major_outputs[len(state) :])
        # Ctrl-C need not wait for the compiler.
        call = tensors.call_for(found.dispatcher, inputs, layouts)
        with Uninterrupted():
            results = call(inputs)
        return found.results.last_item.fill(results)
