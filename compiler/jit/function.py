"""A Python function that is traced and compiled once for each signature it is called with.

A signature is the types of the tensors among the arguments, and the values of everything else.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.compiler.jit import dynamic_axes as axes
from pullback.compiler.jit.arguments import Arguments, Template, is_torch
from pullback.compiler.jit.derivatives import Trace, is_tracing, to_traced
from pullback.compiler.jit.dispatcher import Launch, Layouts, Routine, array_view
from pullback.ir import Tensor, TensorType, types
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import DEFAULTS, Options

if TYPE_CHECKING:
    import torch

MOST_REMEMBERED_CALLS = 256

FUNCTIONS: weakref.WeakValueDictionary[int, TracedFunction] = weakref.WeakValueDictionary()
_handles = itertools.count()
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


@dataclass(frozen=True)
class Specialization:
    """The function at one signature."""

    routine: Routine
    arguments: Template
    results: Template

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether the shapes are its own, but for named sizes."""
        for node, shape in zip(self.routine.graph.inputs, shapes, strict=True):
            if len(shape) != len(own := node.type.shape):
                return False
            for size, length in zip(own, shape, strict=True):
                if isinstance(size, int) and size != length:
                    return False
        return True


class TracedFunction:
    """Runs on numpy arrays or torch tensors. Within a trace, it is the plain function.

    Without a target, it runs on the device that its tensors are on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None = None,
        dynamic_axes: axes.DynamicAxes | None = None,
        options: Options = DEFAULTS,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"expected a function to compile, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.target, self.options = target, options
        self.typical_sizes: dict[str, int] = {}
        """Values of named sizes to tune for, in place of the first call's."""
        self.latest: Specialization | None = None
        self._dynamic = axes.parse(dynamic_axes)
        self._by_signature: dict[Hashable, Specialization] = {}
        # Calls differ in their dynamic sizes too. Remembering them skips working out a signature.
        self._by_call: dict[Hashable, Specialization] = {}
        self._latest_of_kind: dict[Hashable, Specialization] = {}
        # Unnamed axes get their names by which of them are equal, which any call may change.
        self._are_axes_named = all(None not in own.values() for own in self._dynamic.values())
        self._handle = next(_handles)
        FUNCTIONS[self._handle] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from pullback.torch.recording import call_unseen

            return call_unseen(self._handle, args, kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = (given := Arguments(args, kwargs)).tensors
        if is_tracing():
            return self._invoke(given.template, list(map(to_traced, inputs)))
        if inputs and is_torch(inputs[0]) and _autograd().are_ordinary(inputs):
            return self._call(self._specialize(given, inputs), inputs, _autograd().call_directly)
        if any(isinstance(x, Tensor) for x in inputs):
            return self._invoke(given.template, list(map(to_traced, inputs)))
        if any(map(is_torch, inputs)):
            return self._run_on_torch(given, inputs)
        arrays = list(map(np.asarray, inputs))
        found = self._specialize(given, arrays)
        return found.results.fill(found.routine(arrays))

    def specialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialization:
        """Trace for these arguments, but neither compile nor run."""
        inputs = (given := Arguments(args, kwargs)).tensors
        return self._specialize(given, [x if is_torch(x) else np.asarray(x) for x in inputs])

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
        """Trace and compile for these arguments, but do not run."""
        routine, inputs = self.specialize(args, kwargs).routine, Arguments(args, kwargs).tensors
        if not any(map(is_torch, inputs)):
            views = tuple(array_view(np.asarray(x)) for x in inputs)
            return routine.prepare(views, routine.row_major_outputs)
        from pullback.torch import tensors

        inputs = _as_torch(inputs)
        return tensors.prepare(routine, inputs, self.result_layouts(routine, inputs)).launch

    def routine_of(self, trace: Trace) -> Routine:
        return Routine(
            trace.graph, self.target, origin=trace, typical=self.typical_sizes, options=self.options
        )

    def result_layouts(self, routine: Routine, inputs: Sequence[torch.Tensor]) -> Layouts:
        """The layouts of the torch tensors that a call returns."""
        return routine.row_major_outputs

    def forget(self) -> None:
        """Trace anew at the next call."""
        self._by_signature.clear()
        self._by_call.clear()
        self._latest_of_kind.clear()

    def _run_on_torch(self, given: Arguments, inputs: Sequence[Any]) -> Any:
        from pullback.torch import autograd, half_precision

        inputs = _as_torch(inputs)
        if half_precision.are_among(inputs):
            return half_precision.narrowed(
                self._run_on_torch(given, half_precision.widened(inputs)), inputs
            )
        if autograd.is_intercepted(inputs):
            from pullback.torch.recording import specialize

            labelled = dict(zip(self._labels(given.template), inputs, strict=True))
            trace = functools.partial(self._trace, given)
            found = specialize(labelled, self._generalizer(given.template), trace)
        else:
            inputs = autograd.as_modes_see_them(inputs)
            found = self._specialize(given, inputs)
        return self._call(found, inputs, autograd.call)

    def _call(self, found: Specialization, inputs: Sequence[Any], call: Callable[..., Any]) -> Any:
        layouts = self.result_layouts(found.routine, inputs)
        return found.results.fill(call(found.routine, inputs, layouts))

    def _specialize(self, given: Arguments, inputs: Sequence[Any]) -> Specialization:
        try:
            kind, shapes = (given.key, *map(_dtype, inputs)), tuple(map(_shape, inputs))
            found = self._by_call.get((kind, shapes))
        except (TypeError, RuntimeError):
            # This says which argument is not hashable, or has no shape.
            self.latest = self._traced_for(given, inputs)
            return self.latest
        if found is None:
            found = self._latest_of_kind.get(kind)
            if found is None or not (self._are_axes_named and found.takes(shapes)):
                found = self._traced_for(given, inputs)
            if len(self._by_call) >= MOST_REMEMBERED_CALLS:
                self._by_call.clear()
            self._by_call[kind, shapes] = self._latest_of_kind[kind] = found
        self.latest = found
        return found

    def _traced_for(self, given: Arguments, inputs: Sequence[Any]) -> Specialization:
        labels = self._labels(given.template)
        found = dict(zip(labels, map(type_of, inputs, labels), strict=True))
        return self._trace(given, self._generalizer(given.template)(found))

    def _trace(self, given: Arguments, signature: dict[str, TensorType]) -> Specialization:
        template = given.template
        for leaf in template.leaves:
            if not isinstance(leaf, Hashable | slice):
                raise ArgumentError(
                    f"{self.name}: expected arguments that are tensors, hashable values, or "
                    f"tuples, lists and dicts of those; got a {type(leaf).__name__}"
                )
        key = (given.key, *signature.values())
        if key not in self._by_signature:
            trace = Trace(functools.partial(self._invoke, template), signature)
            self._by_signature[key] = Specialization(
                self.routine_of(trace), template, trace.results
            )
        return self._by_signature[key]

    def _invoke(self, template: Template, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = template.fill(tensors)
        return self.function(*args, **kwargs)

    def _generalizer(
        self, template: Template
    ) -> Callable[[dict[str, TensorType]], dict[str, TensorType]]:
        positional, keywords = template.structure.children
        count = max(len(positional.keys), len(self._parameters))
        arguments = self._argument_names(count)
        known = {*arguments, *map(str, keywords.keys)}
        return lambda given: axes.generalize(given, self._dynamic, arguments, known)

    def _labels(self, template: Template) -> list[str]:
        """A distinct name for each tensor: its argument's, then its path within that."""
        names = self._argument_names(len(template.structure.children[0].keys))
        labels: dict[str, None] = {}
        for path in template.paths():
            group, argument, *below = path.split(".")
            label = ".".join([names[int(argument)] if group == "0" else argument, *below])
            labels[f"{label}_{len(labels)}" if label in labels else label] = None
        return list(labels)

    def _argument_names(self, count: int) -> list[str]:
        return [
            *self._parameters[:count],
            *(f"arg{i}" for i in range(len(self._parameters), count)),
        ]

    @cached_property
    def _parameters(self) -> list[str]:
        """The names of the parameters that can be passed by position."""
        listed = inspect.signature(self.function).parameters.values()
        return [x.name for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def type_of(value: Any, label: str) -> TensorType:
    """The type of a traced tensor, a torch tensor or a numpy array."""
    if is_torch(value):
        from pullback.torch.tensors import dtype_of

        dtype = dtype_of(value, label)
        return TensorType(tuple(value.shape), dtype)
    try:
        return TensorType(value.shape, types.as_dtype(value.dtype))
    except DTypeError as error:
        raise DTypeError(f"{label}: {error}") from None


@functools.cache
def _autograd() -> Any:
    """An import statement would cost every call microseconds."""
    return importlib.import_module("pullback.torch.autograd")


def _as_torch(inputs: Sequence[Any]) -> list[torch.Tensor]:
    from pullback.torch.tensors import from_array

    return [x if is_torch(x) else from_array(x) for x in inputs]
