"""The one batch that a trace's micro-batches stand for, and the proof that torch would agree."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pullback import ops
from pullback.backends.runtime.calls import read_sizes
from pullback.compiler.frontends.torch.axes import Lengths, first_lengths
from pullback.compiler.frontends.torch.trace import MOST_VERDICTS, Trace
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.carried import deferred, is_same_update, refuse_reading
from pullback.compiler.training.example_axis import refuse
from pullback.compiler.training.fixed_sizes import EXAMPLES, generalized, specialized
from pullback.compiler.training.joining import Joined, Statistic, joined
from pullback.compiler.training.model import Model, Variable
from pullback.compiler.training.rerolling import rerolled
from pullback.compiler.training.scaling import SCALE
from pullback.compiler.training.step import step_gradients
from pullback.compiler.transforms.data_sizes import resized
from pullback.ir import Graph, Shape, Size, Tensor, as_tensor, sizes
from pullback.ir.errors import PullbackError, ShapeError, UnsupportedError
from pullback.ir.graph import ancestry

# A prime that few models have as a size, so that it marks the tensors that hold examples.
_STRETCH = 61


class OneBatch:
    """Where the trace has fixed the number of examples, others at other sizes show what follows it.

    `retrace` takes tensors like those of `batch`. Raises if micro-batches cannot be joined.
    The models hold the variables of a loss scale, if `scaling` has them.
    If it `joins_branches`, the update checks that the one batch takes their way through the code.
    """

    def __init__(
        self,
        trace: Trace,
        weights: Collection[str],
        batch: Sequence[torch.Tensor],
        retrace: Callable[[Sequence[torch.Tensor]], Trace],
        joins_branches: bool,
        scaling: Mapping[str, Variable],
    ) -> None:
        self._scaling = scaling
        self._own, self._weights, self._retrace = trace, weights, retrace
        self.outcomes = trace.outcomes if joins_branches else {}
        self._likes = [
            ((*x.shape[:1], *own[1:]), x.new_empty(0))
            for x, own in zip(batch, trace.shapes, strict=True)
        ]
        self._trace, self._fixed = trace, [False] * len(batch)
        self._graph, self._size = self._graph_of(trace), 0
        shapes = [x.shape for x in trace.model.inputs.values()]
        try:
            self._generalize(shapes)
            self.joined = self._joined(trace.model)
        except UnsupportedError:
            # `for i in range(len(x))` fixes x, and leaves y free though it reads y[i].
            is_free = not any(isinstance(shape[0], int) for shape in shapes if shape)
            if is_free or len({len(x) for x in batch if x.ndim}) > 1:
                raise
            self._retrace = lambda batch: trace.at(first_lengths(batch))
            self._own, self._fixed = self._retrace(batch), [False] * len(batch)
            self._generalize([tuple(x.shape) for x in batch])
            self.joined = self._joined(trace.model)
        self._suits = functools.lru_cache(MOST_VERDICTS)(self._is_traced_alike)

    def is_current(self) -> bool:
        """If Python has moved on, a trace of the one batch would differ for that reason."""
        return self._own.python.holds()

    def require_lengths(self, lengths: Lengths) -> None:
        """Those of the one batch. Python may branch on them."""
        if not self._suits(lengths):
            refuse("", f"a model that does other things to a batch of the lengths {list(lengths)}")

    def _generalize(self, shapes: Sequence[Shape]) -> None:
        ends = [shape[0] for shape in shapes if shape]
        for n in dict.fromkeys(n for n in (ends[0], ends[-1]) if isinstance(n, int)):
            earlier, self._fixed = self._fixed, [shape[:1] == (n,) for shape in shapes]
            try:
                found = self._with_a_name_for(n, is_first=n == ends[0])
            except _NoTraceError:
                if n == ends[0]:
                    refuse("", f"a model that takes no other number of examples than {n}")
                self._fixed = earlier  # These hold no examples, but something like class weights.
                continue
            if any(earlier):
                refuse("", f"a model that fixes two lengths, {ends[0]} and {n}")
            self._trace, self._size, self._graph = found

    def _with_a_name_for(self, n: int, is_first: bool) -> tuple[Trace, int, Graph]:
        # At a size of 1, axes come and go.
        trace, size = (self._own, n) if n > 1 else (self._at(2), 2)
        graph = self._graph_of(trace)
        if not isinstance(graph.inputs[self._fixed.index(True)].shape[0], int):
            return trace, size, graph
        try:
            return trace, size, self._between(trace, size, 2 * size)
        except _NoTraceError:
            if not is_first:
                raise
        with _StretchedViews(size):
            return trace, size, self._between(trace, size, _STRETCH * size)

    def _between(self, trace: Trace, size: int, other_size: int) -> Graph:
        other, at = self._at(other_size), (size, other_size)
        with contextlib.suppress(UnsupportedError, ShapeError):
            return generalized(self._graph_of(trace), self._graph_of(other), at)
        try:
            return generalized(self._graph_of(trace, size), self._graph_of(other, other_size), at)
        except ShapeError:
            refuse("", "a model with sizes that are no multiples of the number of examples")

    def _at(self, size: int) -> Trace:
        pairs = zip(self._likes, self._fixed, strict=True)
        batch = [
            x.new_empty((size, *shape[1:]) if is_fixed else shape) for (shape, x), is_fixed in pairs
        ]
        try:
            return self._retrace(batch)
        except PullbackError as error:
            raise _NoTraceError from error

    def _graph_of(self, trace: Trace, iterations: int = 0) -> Graph:
        """Of the loss and the gradients, with loops of that many `iterations` rerolled."""
        model, own = trace.model, self._own.model
        if [*model.state, *model.updates] != [*own.state, *own.updates]:
            refuse("", "a model that reads or writes other tensors at other numbers of examples")
        if trace.python.hidden_constants != self._own.python.hidden_constants:
            refuse("", "a changing Python number that is computed from the number of examples")
        for name in deferred(own, own.updates):
            if not is_same_update(name, own, model):
                refuse_reading(name)
        if iterations:
            model = model.replace(outputs={"loss": rerolled(model.outputs["loss"], iterations)})
        weights = {name: model.state[name].tensor for name in self._weights}
        model = step_gradients(model.holding(self._scaling), weights).replace(updates={})
        if self.outcomes and trace.held is not None:
            model = model.replace(outputs={**model.outputs, "held": trace.held})
        return model.graph

    def _joined(self, own: Model) -> Joined:
        """In terms of the trace's own inputs."""
        graph, own = self._graph, own.holding(self._scaling)
        leaves = dict(zip([*own.inputs, *own.state], map(Tensor, graph.inputs), strict=True))
        names = ["loss", *(f"{name}_grad" for name in self._weights)]
        outputs = dict(zip([*names, "held"], map(Tensor, graph.outputs), strict=False))
        examples = self._own.example_names([leaves[name].shape for name in own.inputs])
        found = joined(
            outputs, [leaves[name] for name in self._weights], examples, leaves.get(SCALE)
        )
        if "held" in outputs:
            found = _checked(found, next(iter(self.outcomes)).place)
        read = set(ancestry(y.node for y in found.outputs.values()))
        for name, x in own.inputs.items():
            if x.size != 1 and leaves[name].node in read:
                refuse("", f"sums that meet {name}, which may or may not hold examples")
        if not any(self._fixed):
            return found
        inputs = dict(zip(graph.inputs, own.graph.inputs, strict=True))
        bound: dict[sizes.Name, Size] = {}
        for a, b, (shape, _) in zip(graph.inputs, own.graph.inputs, self._likes, strict=False):
            if a.shape and isinstance(atom := sizes.as_atom(a.shape[0]), sizes.Name):
                bound[atom] = shape[0] if atom.text == EXAMPLES else b.shape[0]
                inputs[a] = _of_length(Tensor(b), bound[atom]).node
        statistics = [*found.sums.values(), *found.statistics]
        roots = [y.node for y in (*found.outputs.values(), *(x.part for x in statistics))]
        new = dict(zip(roots, map(Tensor, specialized(roots, inputs, bound)), strict=True))

        def moved(x: Statistic) -> Statistic:
            return x._replace(part=new[x.part.node])

        return dataclasses.replace(
            found,
            outputs={name: new[y.node] for name, y in found.outputs.items()},
            sums={name: moved(x) for name, x in found.sums.items()},
            statistics=list(map(moved, found.statistics)),
        )

    def _is_traced_alike(self, lengths: Lengths) -> bool:
        """True also where torch cannot run the one batch, since nothing then says otherwise."""
        types = [x.type for x in self._graph.inputs[: len(lengths)]]
        examples = self._own.example_names([type.shape for type in types])
        bound = read_sizes(types, [(n,) for n in lengths])
        bound = {name: n for name, n in bound.items() if sizes.Name(name) in examples}
        try:
            if EXAMPLES not in bound:
                return self._trace.suits(self._trace.lengths_at(bound))
            if bound[EXAMPLES] in (self._size, 2 * self._size):
                return True
            # Nodes are interned, so equal computations are the same objects.
            again = self._between(self._trace, self._size, bound[EXAMPLES])
            mine, other = map(inline_calls, (self._graph, again))
            return other.apply(mine.inputs) == mine.outputs
        except (_NoTraceError, ShapeError):
            return True


def _checked(found: Joined, where: str) -> Joined:
    outputs = dict(found.outputs)
    message = (
        "cannot join micro-batches into one batch, which would take another way than each of them "
        f'through the branches from {where} on; pass micro_batches="mean". Expected True'
    )
    held = outputs.pop("held")
    held = ops.check(held, held, message, UnsupportedError)
    outputs["loss"] = ops.check(outputs["loss"], held, "expected the way that was traced")
    return dataclasses.replace(found, outputs=outputs)


def _of_length(x: Tensor, length: Size) -> Tensor:
    if x.shape[0] == length:
        return x
    cut = resized(x, (length, *x.shape[1:]))
    message = f"expected {length} examples in each tensor of the micro-batch"
    return ops.check(cut, as_tensor(x.shape[0]) == length, message, ShapeError)


class _NoTraceError(Exception):
    pass


class _StretchedViews(TorchFunctionMode):
    """Lets a model with a size written out, as in `x.view(32, -1)`, take `_STRETCH` batches."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.view, torch.Tensor.reshape, torch.reshape):
            x, *shape = tree_leaves(args)
            is_spelled_out = shape and all(type(n) is int and n % _STRETCH for n in shape)
            if is_spelled_out and shape[0] % self._size == int(x.numel()) % _STRETCH == 0:
                args = x, (shape[0] * _STRETCH, *shape[1:])
        return function(*args, **(kwargs or {}))
