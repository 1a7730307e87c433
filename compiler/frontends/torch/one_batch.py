"""The one batch that a trace's micro-batches stand for, and the proof that torch would agree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pullback.backends.runtime.calls import read_sizes
from pullback.compiler.frontends.torch.importer import MOST_VERDICTS, Trace
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.example_axis import refuse
from pullback.compiler.training.fixed_sizes import EXAMPLES, generalized, specialized
from pullback.compiler.training.joining import Joined, Statistic, joined
from pullback.compiler.training.step import differentiated
from pullback.ir import Graph, Tensor, sizes
from pullback.ir.errors import PullbackError, ShapeError
from pullback.ir.graph import ancestry

# A prime that few models have as a size, so that it marks the tensors that hold examples.
_STRETCH = 61


class OneBatch:
    """Where the trace has fixed the number of examples, others at other sizes show what follows it.

    `retrace` takes tensors like those of `batch`. Raises if micro-batches cannot be joined.
    """

    def __init__(
        self,
        trace: Trace,
        weights: Collection[str],
        batch: Sequence[torch.Tensor],
        retrace: Callable[[Sequence[torch.Tensor]], Trace],
    ) -> None:
        self._own, self._weights, self._retrace = trace, weights, retrace
        self._likes = [(x.shape, x.new_empty(0)) for x in batch]
        self._trace, self._fixed = trace, [False] * len(batch)
        self._graph, self._size = self._graph_of(trace), 0
        self._generalize()
        self._types = [x.type for x in self._graph.inputs[: len(batch)]]
        self.joined = self._joined()
        self._suits = functools.lru_cache(MOST_VERDICTS)(self._is_traced_alike)

    def sizes_of(self, batch: Sequence[torch.Tensor]) -> dict[str, int]:
        return read_sizes(self._types, [x.shape for x in batch])

    def require_size(self, bound: Mapping[str, int]) -> None:
        """Python may branch on the number of examples."""
        if not self._suits(tuple(bound.items())):
            lengths = [sizes.evaluate(x.shape[0], bound) for x in self._types if x.rank]
            refuse("", f"a model that does other things to a batch of the lengths {lengths}")

    def _generalize(self) -> None:
        shapes = [x.shape for x in self._own.model.inputs.values()]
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
            return trace, size, self._between(graph, size, 2 * size)
        except _NoTraceError:
            if not is_first:
                raise
        with _StretchedViews(size):
            return trace, size, self._between(graph, size, _STRETCH * size)

    def _between(self, graph: Graph, size: int, other: int) -> Graph:
        try:
            return generalized(graph, self._graph_of(self._at(other)), (size, other))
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

    def _graph_of(self, trace: Trace) -> Graph:
        model, own = trace.model, self._own.model
        if [*model.state, *model.updates] != [*own.state, *own.updates]:
            refuse("", "a model that reads or writes other tensors at other numbers of examples")
        weights = {name: model.state[name].tensor for name in self._weights}
        return differentiated(model, weights).replace(updates={}).graph

    def _joined(self) -> Joined:
        """In terms of the trace's own inputs."""
        own, graph = self._own.model, self._graph
        leaves = dict(zip([*own.inputs, *own.state], map(Tensor, graph.inputs), strict=True))
        names = ["loss", *(f"{name}_grad" for name in self._weights)]
        outputs = dict(zip(names, map(Tensor, graph.outputs), strict=True))
        found = joined(outputs, [leaves[name] for name in self._weights])
        read = set(ancestry(y.node for y in found.outputs.values()))
        for name, x in own.inputs.items():
            if x.size != 1 and leaves[name].node in read:
                refuse("", f"sums that meet {name}, which may or may not hold examples")
        if not any(self._fixed):
            return found
        inputs = dict(zip(graph.inputs, own.graph.inputs, strict=True))
        named = ((sizes.as_atom(a.shape[0]), b.shape[0]) for a, b in inputs.items() if a.shape)
        bound = {name: size for name, size in named if isinstance(name, sizes.Name)}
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

    def _is_traced_alike(self, items: tuple[tuple[str, int], ...]) -> bool:
        """True also where torch cannot run the one batch, since nothing then says otherwise."""
        bound = dict(items)
        try:
            if EXAMPLES not in bound:
                return self._trace.suits(self._trace.lengths_at(bound))
            if bound[EXAMPLES] in (self._size, 2 * self._size):
                return True
            # Nodes are interned, so equal computations are the same objects.
            again = self._between(self._graph_of(self._trace), self._size, bound[EXAMPLES])
            mine, other = map(inline_calls, (self._graph, again))
            return other.apply(mine.inputs) == mine.outputs
        except (_NoTraceError, ShapeError):
            return True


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
