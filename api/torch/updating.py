"""Traced functions that overwrite torch tensors."""

from __future__ import annotations

from typing import Any

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.compiler.jit.arguments import Arguments
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.dispatcher import Dispatcher
from pullback.compiler.jit.function import TracedFunction
from pullback.torch import half_precision, tensors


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

    def __call__(self, *args: Any) -> Any:
        inputs = half_precision.widened((given := Arguments(args, {})).tensors)
        found = self.specialize(given, inputs, tensors.type_of)
        state = inputs[: len(found.dispatcher.updates)]
        layouts = (*map(layout_of, state), *found.dispatcher.row_major_outputs[len(state) :])
        # Ctrl-C need not wait for the compiler.
        call = tensors.call_for(found.dispatcher, inputs, layouts)
        with Uninterrupted():
            results = call(inputs)
            for old, new in zip(given.tensors, state, strict=False):
                if old is not new:
                    old.detach().copy_(new.detach())
        return found.results.last_item.fill(results)
