"""A Python function that is traced once for each signature it is called with.

A signature is the types of the tensors among the arguments, and the values of everything else.
A user's function is traced again when something else that it has read from Python changes.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from pullback.backends.runtime.calls import Memo
from pullback.compiler.jit import dynamic_axes as axes
from pullback.compiler.jit.arguments import Arguments, Template
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.dispatcher import Dispatcher, Layouts
from pullback.compiler.jit.python.following import guarded
from pullback.compiler.jit.python.guards import Guards
from pullback.compiler.jit.python.observer import inherit
from pullback.ir import Tensor, TensorType
from pullback.ir.errors import ArgumentError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import DEFAULTS, Options

Types: TypeAlias = dict[str, TensorType]
TypeOf: TypeAlias = Callable[[Any, str], TensorType]
"""An adapter's way to the type of a tensor, given its label for errors."""

MOST_STATES = 8
"""Of Python, for which the traces at one signature are kept."""

FUNCTIONS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By handle, for recorders whose graphs can hold numbers but no functions."""
_handles = itertools.count()
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


@dataclass(frozen=True)
class Specialization:
    """The function at one signature."""

    dispatcher: Dispatcher
    arguments: Template
    results: Template
    guards: Guards | None = None

    def holds(self) -> bool:
        return self.guards is None or self.guards.are_same() or self.guards.follow() is not None

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether the shapes are its own, but for named sizes."""
        for node, shape in zip(self.dispatcher.graph.inputs, shapes, strict=True):
            if len(shape) != len(own := node.type.shape):
                return False
            for size, length in zip(own, shape, strict=True):
                if isinstance(size, int) and size != length:
                    return False
        return True


class TracedFunction:
    """It finds the dispatcher for some arguments. Calling that is up to an adapter."""

    follows_python = False
    """pullback's own functions read nothing that changes."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None = None,
        dynamic_axes: axes.DynamicAxes | None = None,
        options: Options = DEFAULTS,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"expected a function to compile, got {type(function).__name__}")
        functools.update_wrapper(cast(Any, self), function, updated=())
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.target, self.options = target, options
        self.typical_sizes: dict[str, int] = {}
        """Values of named sizes to tune for, in place of the first call's."""
        self.latest: Specialization | None = None
        self._dynamic = axes.parse(dynamic_axes)
        self._by_signature: dict[Hashable, list[Specialization]] = {}
        # Calls differ in their dynamic sizes too. Remembering them skips working out a signature.
        self._by_call: Memo[Specialization] = Memo()
        self._latest_of_kind: dict[Hashable, Specialization] = {}
        # Unnamed axes get their names by which of them are equal, which any call may change.
        self._are_axes_named = all(None not in own.values() for own in self._dynamic.values())
        self.handle = next(_handles)
        FUNCTIONS[self.handle] = self

    def specialize(
        self, given: Arguments, inputs: Sequence[Any], type_of: TypeOf
    ) -> Specialization:
        """Trace if need be, but neither compile nor run. `inputs` stand for the given tensors."""
        try:
            kind, shapes = (given.key, *map(_dtype, inputs)), tuple(map(_shape, inputs))
            found = self._by_call.get((kind, shapes))
        except (TypeError, RuntimeError):
            # This says which argument is not hashable, or has no shape.
            self.trace(given, self.signature_of(given, inputs, type_of))
            raise
        if found is None or not found.holds():
            found = self._latest_of_kind.get(kind)
            if not (found and self._are_axes_named and found.takes(shapes) and found.holds()):
                found = self.trace(given, self.signature_of(given, inputs, type_of))
            self._latest_of_kind[kind] = self._by_call.remember((kind, shapes), found)
        self.latest = found
        return found

    def signature_of(self, given: Arguments, inputs: Sequence[Any], type_of: TypeOf) -> Types:
        """Each tensor's type, by a distinct label: its argument's name, then its path in that."""
        positional, keywords = given.template.structure.children
        names = self.argument_names(len(positional.keys))
        types: Types = {}
        for path, x in zip(given.template.paths(), inputs, strict=True):
            group, argument, *below = path.split(".")
            label = ".".join([names[int(argument)] if group == "0" else argument, *below])
            label = f"{label}_{len(types)}" if label in types else label
            types[label] = type_of(x, label)
        return axes.generalize(types, self._dynamic, names, {*names, *map(str, keywords.keys)})

    def trace(self, given: Arguments, signature: Types) -> Specialization:
        template = given.template
        for leaf in template.leaves:
            if not isinstance(leaf, Hashable | slice):
                raise ArgumentError(
                    f"{self.name}: expected arguments that are tensors, hashable values, or "
                    f"tuples, lists and dicts of those; got a {type(leaf).__name__}"
                )
        known = self._by_signature.setdefault((given.key, *signature.values()), [])
        if (found := next((x for x in known if x.holds()), None)) is None:
            run = functools.partial(Trace, functools.partial(self.invoke, template), signature)
            trace, guards = guarded(self.function, run) if self.follows_python else (run(), None)
            found = Specialization(self.dispatcher_of(trace), template, trace.results, guards)
            if known and (latest := known[0]).guards is not None and latest.guards.varying():
                found.dispatcher.earlier = latest.dispatcher.earlier or latest.dispatcher
            known[:] = [found, *known][:MOST_STATES]
        if found.guards is not None:
            inherit(found.guards.places)
        return found

    def dispatcher_of(self, trace: Trace) -> Dispatcher:
        return Dispatcher(trace.graph, self.target, self.options, self.typical_sizes, origin=trace)

    def result_layouts(self, dispatcher: Dispatcher, inputs: Sequence[Any]) -> Layouts:
        """For an adapter whose tensors may have any."""
        return dispatcher.row_major_outputs

    def invoke(self, template: Template, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = template.fill(tensors)
        return self.function(*args, **kwargs)

    def forget(self) -> None:
        """Trace anew at the next call."""
        self._by_signature.clear()
        self._by_call.clear()
        self._latest_of_kind.clear()

    def argument_names(self, count: int) -> list[str]:
        """Of all that can be passed by position, and of at least `count`."""
        return [*self._parameters, *(f"arg{i}" for i in range(len(self._parameters), count))]

    @cached_property
    def _parameters(self) -> list[str]:
        listed = inspect.signature(self.function).parameters.values()
        return [x.name for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
