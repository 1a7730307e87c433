"""One trace of a model and its loss, and the batches for which it holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pullback import ops
from pullback.backends.runtime.calls import bind_sizes
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.axes import Lengths
from pullback.compiler.frontends.torch.batches import input_names
from pullback.compiler.frontends.torch.branches import Outcomes
from pullback.compiler.frontends.torch.capture import Capture
from pullback.compiler.frontends.torch.captured_model import model_of
from pullback.compiler.frontends.torch.kept_views import KeptViews
from pullback.compiler.frontends.torch.metadata import as_pairs, dtype_of
from pullback.compiler.frontends.torch.size_guards import SizeGuards, symbolic_lengths
from pullback.compiler.frontends.torch.stride_guard import StrideGuard
from pullback.compiler.frontends.torch.symbols import Symbols, size_of
from pullback.compiler.jit.arguments import Template
from pullback.compiler.jit.python.guards import Moves
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.domain import BATCH
from pullback.compiler.training.model import Model
from pullback.compiler.transforms.autodiff import sparse_gradients
from pullback.ir import Graph, Node, Shape, Tensor, sizes
from pullback.ir.errors import PullbackError, ShapeError, UnsupportedError
from pullback.ir.graph import ancestry

if TYPE_CHECKING:
    from pullback.compiler.frontends.torch.tracer import Tracer

MOST_VERDICTS = 4096


class Trace:
    """A model whose one output is `loss`, and the lengths at which that is what torch computes."""

    def __init__(
        self,
        tracer: Tracer,
        captured: Capture,
        symbols: Symbols,
        names: Mapping[int, str],
        is_one_example: bool,
    ) -> None:
        self._tracer, self._captured, self._names = tracer, captured, names
        self._is_one_example, self.axes, self.bags = is_one_example, tracer.axes, tracer.bags
        traced = self.axes.lengths(captured.batch)
        self._sizes = [size_of(n, symbols) for n in symbolic_lengths(traced)]
        self.example = self._bound(tracer.lengths)
        """The value of each name in the example."""
        if {name.text for size in self._sizes for name in sizes.names_in(size)} - set(self.example):
            raise ShapeError(f"expected each name to be a whole axis, got {self._sizes}")
        self._strides = StrideGuard(captured, tracer.batch, copies=is_one_example)
        self.python = captured.python
        tracer.lifted = self.python.lifted  # These move along with their owners.
        self.outcomes: Outcomes = captured.branches.outcomes
        whole, divisors = _least_assuming(captured, symbols)
        self.guards = SizeGuards(traced, symbols, {}, divisors)
        outputs = dict(whole.outputs)
        self.model = whole.replace(outputs={"loss": outputs.pop("loss")})
        self.held = outputs.pop("held", None)
        """If it branches on data: whether all goes as in `outcomes`. The loss checks that."""
        self.extras = captured.extras
        self.returned = {name: x for name, x in outputs.items() if name.startswith("extras/")}
        """The tensors of `extras`, but for the loss."""
        self.written = {name: x for name, x in outputs.items() if name.startswith("written/")}
        """The new values of the batch's tensors that the code changes in place, by position."""
        self.kept = {name: x for name, x in outputs.items() if name.startswith("kept/")}
        """Those that the code leaves in Python."""
        self.kept_views = KeptViews(captured)
        self.former = {name: x for name, x in outputs.items() if name.startswith("former/")}
        """The last values of the buffers that the code puts others in the place of."""
        results = zip([*self.returned, *self.kept], captured.results, strict=True)
        self.complex = {name for name, y in results if y.is_complex()}
        """Those of `returned` and `kept` that are pairs."""
        live = self.model.values
        self.replaced = [name for name, x in live.items() if id(x) in captured.replaced]
        """The state to which eager torch gives other memory, where a step writes in place."""
        renewed = captured.replaced | set(map(id, captured.rebound))
        self.overwritten = [
            n for n, x in live.items() if n in whole.updates and id(x) not in renewed
        ]
        """The state that eager torch, too, writes in place."""
        self._data = {x.node for x in (*whole.inputs.values(), whole.key) if x is not None}
        self.suits = functools.lru_cache(MOST_VERDICTS)(self._suits)

    def replace_tensors(self, moves: Moves) -> None:
        """Python now holds others in the place of some that the model reads."""

        def now(x: torch.Tensor) -> Any:
            return moves.get(id(x), (x, x))[1]

        state = self._captured.state
        state[:] = [(path, now(x)) for path, x in state]
        self._captured.rebound[:] = map(now, self._captured.rebound)
        values = self.model.values.items()
        self.model = self.model.with_values({name: now(x) for name, x in values if id(x) in moves})

    def rebind(self, former: Sequence[torch.Tensor]) -> None:
        """After a call has updated those buffers in place. Whoever holds one finds it as it was."""
        news: dict[int, torch.Tensor] = {}
        for x, home, old in zip(self._captured.rebound, self._captured.homes, former, strict=True):
            if id(x) not in news:
                with torch.inference_mode(x.is_inference()), torch.no_grad():
                    news[id(x)] = x.clone()
                    as_pairs(x).copy_(old)
            home.write(news[id(x)])

    def refuse_carried_state(self, user: str) -> None:
        weights = {self.model.state[name].tensor.node for name in self.model.weights}
        # What starts as None and is then set from constants alone is merely a cache.
        started = self.python.started.intersection(self._kept_from(self._data | weights))
        what = f"for {user}, Python state that each call reads and changes; make it a buffer"
        _refuse(what, [*self.python.carried, *sorted(started)])

    @property
    def successors(self) -> dict[str, Tensor]:
        """The model's updates, and the new values of the plain attributes that it replaces."""
        names = {id(x): name for name, x in self.model.values.items()}
        kept = dict(zip(self.python.kept_by, self.kept.values(), strict=True))
        olds = {id(x.read()): kept[x.label] for x in self.python.written if x.label in kept}
        return {**self.model.updates, **{names[i]: y for i, y in olds.items() if i in names}}

    def refuse_kept_data(self) -> None:
        what = "for a private step, keeping what is computed from the examples"
        pairs = zip(self._captured.homes, self.former.values(), strict=True)
        former = [home.label for home, x in pairs if not self._data.isdisjoint(ancestry([x.node]))]
        _refuse(what, [*self._kept_from(self._data), *former])

    def _kept_from(self, sources: set[Node]) -> list[str]:
        pairs = zip(self.python.kept_by, self.kept.values(), strict=True)
        return [label for label, x in pairs if not sources.isdisjoint(ancestry([x.node]))]

    def refuse_fixed_axes(self, batch: Sequence[Any]) -> None:
        """A step in memory compiles again for each length, which a file cannot."""
        inputs = dict(zip(input_names(batch), self.model.inputs.values(), strict=True))
        for position, (name, x) in enumerate(inputs.items()):
            for axis, size in enumerate(x.shape):
                if (position, axis) in self.axes.names and isinstance(size, int):
                    raise UnsupportedError(
                        f"dynamic_axes: expected a model that takes any length on axis {axis} of "
                        f"{name}, got one that fixes it at {size}: {self._tracer.obstacle}"
                    )

    def assumptions(self, batch: Sequence[Any]) -> dict[str, tuple[int, ...]]:
        """The lengths that it fixes and its ways through branches, by their words in a warning."""
        found: dict[str, tuple[int, ...]] = {}
        for name, x in zip(input_names(batch), self.model.inputs.values(), strict=True):
            for axis, size in enumerate(x.shape):
                if isinstance(size, int):
                    found[f"length of axis {axis} of {name}: {self._tracer.obstacle}"] = (size,)
        for branch, outcome in self.outcomes.items():
            cause = (
                f"way through the branch in {branch.place}. Choose with torch.where instead, or if "
                "it drops layers at random, turn that off (in transformers, layerdrop=0.0)"
            )
            found[cause] = (*found.get(cause, ()), outcome)
        return found

    def extras_for_file(self) -> tuple[dict[str, Tensor], Template | None]:
        """By the names that a file gives them, and the structure of the whole result."""
        if self.extras is None:
            return {}, None
        if self._is_one_example:
            raise UnsupportedError(
                "loss_fn: for a private or per-example file, expected the loss alone, got a tuple"
            )
        names, template = self.extras.for_file()
        return dict(zip(names, self.returned.values(), strict=True)), template

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Of the example."""
        return self._tracer.shapes

    def at(self, firsts: Lengths) -> Trace:
        """Another trace, whose first axes are fixed at those lengths."""
        inner = {i: name for i, name in self._names.items() if i >= len(firsts)}
        rest = self._tracer.lengths[len(firsts) :]
        return self._tracer.at((*firsts, *(max(n, 2) if inner else n for n in rest)), inner)

    def example_names(self, shapes: Sequence[Shape]) -> set[sizes.Name]:
        """Of inputs with those shapes, the sizes that count examples or their parts.

        They are those of first axes, except in a tensor that has `batch` on another axis.
        """
        given = {position: axis for (position, axis), x in self.axes.names.items() if x == BATCH}
        lengths = [shape[given.get(i, 0)] for i, shape in enumerate(shapes) if shape]
        inner = {
            name
            for position, axis in self.axes.inner
            if axis != given.get(position)
            for name in sizes.names_in(shapes[position][axis])
        }
        # Flattened targets have batch·length rows.
        whole = {name for n in lengths if isinstance(name := sizes.as_atom(n), sizes.Name)}
        return whole | ({name for n in lengths for name in sizes.names_in(n)} - inner)

    def fits(self, batch: Sequence[torch.Tensor]) -> bool:
        """True also for other ranks and dtypes, which the program then reports."""
        if [x.ndim for x in batch] != list(map(len, self.shapes)):
            return True
        lengths = self.axes.lengths(batch)
        is_resized = self.axes.resized(self.shapes, lengths) == [x.shape for x in batch]
        return is_resized and self._strides.holds(batch) and self.suits(lengths)

    def require_types(self, batch: Sequence[torch.Tensor]) -> None:
        types = [(name, x.type) for name, x in self.model.inputs.items()]
        bind_sizes(types, [(tuple(x.shape), (), dtype_of(x, "batch")) for x in batch])

    def lengths_at(self, bound: Mapping[str, int]) -> Lengths:
        return tuple(sizes.evaluate(size, {**self.example, **bound}) for size in self._sizes)

    def retrace(self, bound: Mapping[str, int]) -> tuple[SizeGuards, bool]:
        """The guards of a trace at those sizes, and whether within them its graph is the same."""
        lengths = self.lengths_at(bound)
        pairs = zip(self._sizes, lengths, strict=True)
        tiny = {name for size, n in pairs if n < 2 for name in sizes.names_in(size)}
        varying = [i for i, size in enumerate(self._sizes) if not sizes.names_in(size) <= tiny]
        own = self._tracer.capture(lengths, varying)
        own_lengths = self.axes.lengths(own.batch)
        traced = list(zip(symbolic_lengths(own_lengths), self._sizes, strict=True))
        fixed = {
            x: bound[x.text] for n, size in traced if n.is_Integer for x in sizes.names_in(size)
        }
        symbols = {n: sizes.substitute(size, fixed) for n, size in traced if n.is_Symbol}
        values = {n: sizes.substitute(size, fixed) for n, size in self.guards.symbols.items()}
        constants = {name.text: n for name, n in fixed.items()}
        guards = SizeGuards(
            own_lengths, symbols, constants, own.divisors if self.guards.divisors else {}
        )
        return guards, self._is_alike(own, symbols, values)

    def _suits(self, lengths: Lengths) -> bool:
        if self._is_one_example:
            lengths = (*self._tracer.resized(1)[: len(self.shapes)], *lengths[len(self.shapes) :])
        if self.lengths_at(bound := self._bound(lengths)) != lengths:
            return False
        if self.guards.hold(bound):
            return True
        try:
            other = self._tracer.capture(lengths)
        except PullbackError:
            if self.outcomes:
                return False  # The batch may well go another way.
            raise
        is_alike = self._is_alike(other, {}, self.guards.values(bound))
        if not is_alike or other.python.signature != self.python.signature:
            return False
        self.python.guards.extend(other.python.guards)
        return True

    def _bound(self, lengths: Lengths) -> dict[str, int]:
        pairs = reversed(list(zip(map(sizes.as_atom, self._sizes), lengths, strict=True)))
        return {atom.text: length for atom, length in pairs if isinstance(atom, sizes.Name)}

    def _is_alike(self, captured: Capture, symbols: Symbols, values: Symbols) -> bool:
        """Whether this trace, with those values for its symbols, is the same graph as another."""
        other = model_of(captured, symbols, captured.divisors if self.guards.divisors else {})
        try:
            own = model_of(self._captured, values, self.guards.divisors)
        except PullbackError:
            return False
        reads_alike = _identities(own, self._captured) == _identities(other, captured)
        if not reads_alike or (own.key is None) != (other.key is None):
            return False
        if captured.extras != self.extras:
            return False
        # Nodes are interned, so equal computations are the same objects.
        mine, theirs = (inline_calls(_with_gradients(model)) for model in (own, other))
        same_updates = list(own.updates) == list(other.updates)
        return same_updates and theirs.outputs == mine.apply(theirs.inputs)


def _least_assuming(captured: Capture, symbols: Symbols) -> tuple[Model, Mapping[Any, int]]:
    """The model, and the divisors that it needs. torch's guards may have others, for strides."""
    if captured.divisors:
        with contextlib.suppress(PullbackError):
            return model_of(captured, symbols, {}), {}
    return model_of(captured, symbols, captured.divisors), captured.divisors


def _with_gradients(model: Model) -> Graph:
    """A custom backward may depend on sizes where the forward pass does not."""
    graph, loss = model.graph, model.outputs["loss"]
    grads = sparse_gradients([loss], [ops.ones_like(loss)], list(map(Tensor, graph.inputs)))
    return Graph(graph.inputs, (*graph.outputs, *(x.node for x in grads if x is not None)))


def _identities(model: Model, captured: Capture) -> list[int]:
    """Of the live tensors. Each trace has its own for the lifted numbers, which count by order."""
    lifted = {id(x): position for position, (x, *_) in enumerate(captured.python.inputs)}
    return [lifted.get(id(x), id(x)) for x in model.values.values()]


def _refuse(what: str, labels: Sequence[str]) -> None:
    refusals = Refusals()
    for label in labels:
        refusals.add(what, label)
    refusals.raise_if_any()
