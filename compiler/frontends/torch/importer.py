"""A torch model and its loss, as a `Model` of the batch, the parameters and the buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from pullback.backends.runtime import strides
from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Storage
from pullback.compiler.frontends.torch.batches import flatten_batch, require_rows
from pullback.compiler.frontends.torch.capture import Capture, Objective, capture
from pullback.compiler.frontends.torch.capture_checks import has_gradient_hook
from pullback.compiler.frontends.torch.metadata import dtype_of, layout_of
from pullback.compiler.frontends.torch.size_guards import (
    Lengths,
    SizeGuards,
    lengths_of,
    name_lengths,
    symbolic_lengths,
)
from pullback.compiler.frontends.torch.symbols import Symbols, size_of, type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.frontends.torch.watching import racing_clocks
from pullback.compiler.jit.python.guards import Moves, liftable
from pullback.compiler.jit.python.places import Place
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.domain import BATCH
from pullback.compiler.training.model import Model, Variable
from pullback.compiler.training.step import per_example, require_independent_examples
from pullback.compiler.transforms.per_example import PROOF_SIZE
from pullback.ir import Node, Tensor, as_tensor, named, placeholder, sizes
from pullback.ir.errors import ArgumentError, PullbackError, ShapeError, UnsupportedError
from pullback.ir.graph import ancestry

MOST_VERDICTS = 4096


@collector_paused()
def import_loss(
    objective: Objective,
    batch: Sequence[Any],
    by_example: bool = False,
    lifted: Sequence[Place] | None = None,
) -> Trace:
    """`loss_fn(model(*batch[:-1]), batch[-1])`, in the model's present mode.

    With `by_example`, example i's loss is that of `[x[i:i+1] for x in batch]`, and any batch size
    fits, 0 too.

    The Python numbers in `lifted` are inputs if they can be, and so are those that the code changes
    itself. Without it the trace is for a file, which takes all that Python holds for constant.
    """
    if not isinstance(objective.model, nn.Module) or not callable(objective.loss_fn):
        raise ArgumentError(
            "expected a torch.nn.Module and a loss function, "
            f"got {type(objective.model).__name__} and {type(objective.loss_fn).__name__}"
        )
    if by_example:
        whole = _Tracer(Objective(objective.model, _sum_of_outputs), batch, by_example)
        require_independent_examples(whole.at(whole.resized(PROOF_SIZE)).model)

    def lifting(places: Sequence[Place]) -> Trace | None:
        # Some code takes nothing but a real number.
        with contextlib.suppress(PullbackError):
            return _import(objective, batch, by_example, places)
        return None

    first = trace = (lifted and lifting(lifted)) or _import(objective, batch, by_example, ())
    while len(more := liftable([*trace.python.lifted, *trace.python.unlifted])) > len(
        trace.python.lifted
    ):
        if (wider := lifting(more)) is None:
            break
        trace = wider
    if lifted is None or by_example:
        trace.refuse_carried_state("a file" if lifted is None else "a private step")
    if lifted is not None and by_example:
        trace.refuse_kept_data()
    return first if lifted is None else trace


def _import(
    objective: Objective, batch: Sequence[Any], by_example: bool, lifted: Sequence[Place]
) -> Trace:
    tracer = _Tracer(objective, batch, by_example, lifted)
    if by_example:
        trace = tracer.at(tracer.resized(1))
        trace.model = per_example(trace.model, named(BATCH))
        return trace
    captured = functools.cache(tracer.capture)
    for lengths, varying, anchor in tracer.guesses():
        try:
            program = captured(lengths, varying)
            trace = Trace(tracer, program, name_lengths(program.batch, anchor))
        except PullbackError:
            # The model may fix a size, as `view(32, -1)` does. If not, the fault comes up again.
            continue
        try:
            if trace.suits(tracer.lengths):
                return trace
        except ShapeError:
            return trace  # Batch norm may reject an example of one, and accept real batches.
    return tracer.at(tracer.lengths)


def _sum_of_outputs(output: Any, target: Any) -> torch.Tensor:
    """Stands in for the loss function, which is free to mix examples since it gets only one."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(output))
    return sum((y.sum() for y in tensors if y.is_floating_point()), torch.zeros(()))


class _Tracer:
    """Traces at any lengths, on tensors with the strides, dtypes and devices of a batch's."""

    def __init__(
        self,
        objective: Objective,
        batch: Sequence[Any],
        by_example: bool = False,
        lifted: Sequence[Place] = (),
    ) -> None:
        self.lifted = lifted
        self._is_timeless = False
        """Whether two traces at different times have been found the same."""
        batch, self._form = flatten_batch(batch, may_be_empty=by_example)
        if by_example:
            require_rows(batch)
        self._objective, self.lengths = objective, lengths_of(batch)
        with torch._C.DisableTorchFunctionSubclass():
            self._views = [(x.shape, layout_of(x), x.new_empty(0)) for x in batch]
        self._is_like_first = tuple(x.shape[:1] == batch[0].shape[:1] for x in batch)

    def resized(self, size: int) -> Lengths:
        """With every tensor that is as long as the first at that size."""
        pairs = zip(self.lengths, self._is_like_first, strict=True)
        return tuple(size if is_like_first else n for n, is_like_first in pairs)

    def guesses(self) -> list[tuple[Lengths, tuple[bool, ...], int | None]]:
        """Lengths to trace at, which of them vary, and an anchor. The most general come first."""
        # torch takes a size of 1 for a constant.
        alike = self.resized(max(self.lengths[0], 2)), self._is_like_first, None
        if len(set(self.lengths) - {0, 1}) <= 1:
            return [alike]
        varying = tuple(n > 1 for n in self.lengths)
        return [(self.lengths, varying, len(varying) - 1), (self.lengths, varying, 0), alike]

    def at(self, lengths: Lengths) -> Trace:
        return Trace(self, self.capture(lengths, [False] * len(lengths)), {})

    def capture(self, lengths: Lengths, varying: Sequence[bool]) -> Capture:
        batch = []
        for (given, layout, like), n in zip(self._views, lengths, strict=True):
            shape = (n, *given[1:]) if given else ()
            batch.append(like.new_empty_strided(shape, strides.dense_strides(shape, layout)))
        again = functools.partial(capture, self._objective, batch, self._form)
        captured = again(list(varying), self.lifted)
        if captured.python.clocks and not self._is_timeless:
            self._is_timeless = True
            now = self.at(lengths)
            with racing_clocks():
                later = again([False] * len(lengths), self.lifted)
            if not now.is_same(later):
                self._is_timeless = False
                _refuse("reading the time, to keep it or compute with it", captured.python.clocks)
        return captured


class Trace:
    """A model whose one output is `loss`, and the lengths at which that is what torch computes."""

    def __init__(self, tracer: _Tracer, captured: Capture, symbols: Symbols) -> None:
        self._tracer, self._captured = tracer, captured
        self._sizes = [size_of(n, symbols) for n in symbolic_lengths(captured.batch)]
        self.example = self._bound(tracer.lengths)
        """The value of each name in the example."""
        if {name.text for size in self._sizes for name in sizes.names_in(size)} - set(self.example):
            raise ShapeError(f"expected each name to be a whole axis, got {self._sizes}")
        self.guards = SizeGuards(captured.batch, symbols, {})
        self.python = captured.python
        tracer.lifted = self.python.lifted  # These move along with their owners.
        whole = _translate(captured, symbols)
        loss, *self.kept = whole.outputs.values()
        """The tensors that the code leaves in Python."""
        self.model = whole.replace(outputs={"loss": loss})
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

    def refuse_carried_state(self, user: str) -> None:
        weights = {self.model.state[name].tensor.node for name in self.model.weights}
        # What starts as None and is then set from constants alone is merely a cache.
        started = self.python.started.intersection(self._kept_from(self._data | weights))
        what = f"for {user}, Python state that each call reads and changes; make it a buffer"
        _refuse(what, [*self.python.carried, *sorted(started)])

    def refuse_kept_data(self) -> None:
        what = "for a private step, keeping what is computed from the examples"
        _refuse(what, self._kept_from(self._data))

    def _kept_from(self, sources: set[Node]) -> list[str]:
        pairs = zip(self.python.kept_by, self.kept, strict=True)
        return [label for label, x in pairs if not sources.isdisjoint(ancestry([x.node]))]

    def at(self, lengths: Lengths) -> Trace:
        """Another trace, for just those lengths."""
        return self._tracer.at(lengths)

    def lengths_at(self, bound: Mapping[str, int]) -> Lengths:
        return tuple(sizes.evaluate(size, bound) for size in self._sizes)

    def retrace(self, bound: Mapping[str, int]) -> tuple[SizeGuards, bool]:
        """The guards of a trace at those sizes, and whether within them its graph is the same."""
        lengths = self.lengths_at(bound)
        pairs = zip(self._sizes, lengths, strict=True)
        tiny = {name for size, n in pairs if n < 2 for name in sizes.names_in(size)}
        own = self._tracer.capture(lengths, [not sizes.names_in(x) <= tiny for x in self._sizes])
        traced = list(zip(symbolic_lengths(own.batch), self._sizes, strict=True))
        fixed = {
            x: bound[x.text] for n, size in traced if n.is_Integer for x in sizes.names_in(size)
        }
        symbols = {n: sizes.substitute(size, fixed) for n, size in traced if n.is_Symbol}
        values = {n: sizes.substitute(size, fixed) for n, size in self.guards.symbols.items()}
        guards = SizeGuards(own.batch, symbols, {name.text: n for name, n in fixed.items()})
        return guards, self._is_alike(own, symbols, values)

    def is_same(self, other: Capture) -> bool:
        """Of a trace for fixed lengths, and another for the same."""
        return self._is_alike(other, {}, {}) and other.python.signature == self.python.signature

    def _suits(self, lengths: Lengths) -> bool:
        """True also for lengths that contradict each other, which the program then reports."""
        if self.model.examples is not None or len(lengths) != len(self._sizes):
            return True
        pairs = zip(self._sizes, lengths, strict=True)
        if any(isinstance(size, int) and size != n for size, n in pairs):
            return False
        bound = self._bound(lengths)
        if self.lengths_at(bound) != lengths or self.guards.hold(bound):
            return True
        other = self._tracer.capture(lengths, [False] * len(lengths))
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
        other = _translate(captured, symbols)
        try:
            own = _translate(self._captured, values)
        except PullbackError:
            return False
        reads_alike = _identities(own, self._captured) == _identities(other, captured)
        if not reads_alike or (own.key is None) != (other.key is None):
            return False
        # Nodes are interned, so equal computations are the same objects.
        mine, theirs = (inline_calls(model.graph) for model in (own, other))
        same_updates = list(own.updates) == list(other.updates)
        return same_updates and theirs.outputs == mine.apply(theirs.inputs)


def _identities(model: Model, captured: Capture) -> list[int]:
    """Of the live tensors. Each trace has its own for the lifted numbers, which count by order."""
    lifted = {id(x): position for position, (x, *_) in enumerate(captured.python.inputs)}
    return [lifted.get(id(x), id(x)) for x in model.values.values()]


def _refuse(what: str, labels: Sequence[str]) -> None:
    refusals = Refusals()
    for label in labels:
        refusals.add(what, label)
    refusals.raise_if_any()


def is_parameter(x: torch.Tensor) -> bool:
    """Any other tensor that the model or the loss function reads counts as a buffer."""
    return isinstance(x, nn.Parameter) or x.requires_grad


def _translate(captured: Capture, symbols: Symbols) -> Model:
    def stand_in(label: str, x: torch.Tensor) -> Tensor:
        type = type_of(x, symbols)
        return placeholder(label, type.shape, type.dtype)

    count, refusals = len(captured.batch), captured.refusals.copy()
    labels = ["input"] if count == 2 else [f"input_{i}" for i in range(count - 1)]
    batch = {n: stand_in(n, x) for n, x in zip([*labels, "target"], captured.batch, strict=True)}
    state: dict[str, Variable] = {}
    storages: dict[int, Storage] = {}  # one for each live tensor, however many names it has
    arguments = []
    for (path, live), node in zip(captured.state, captured.placeholders, strict=False):
        if {user.target for user in node.users} == {torch.ops.aten.lift_fresh_copy.default}:
            # A literal, such as torch.tensor([1, 2]).
            arguments.append(Storage(as_tensor(live.numpy(force=True))))
            continue
        if id(live) not in storages:
            name = path if path.removeprefix("model.") in state else path.removeprefix("model.")
            dtype_of(live, name)
            if has_gradient_hook(live):
                refusals.add("a backward hook on a parameter", path)
            if live.grad_fn is not None:
                refusals.add("a tensor computed from parameters before the step", path)
            state[name] = Variable(stand_in(name, live), live)
            storages[id(live)] = Storage(state[name].tensor, is_parameter(live))
        arguments.append(storages[id(live)])

    weights = [name for name, x in state.items() if x.value.requires_grad]
    translator = Translator(symbols, {state[name].tensor.node for name in weights}, refusals)
    arguments += map(Storage, batch.values())
    loss, *assigned = translator.run(captured.program.graph_module, arguments)
    refusals.raise_if_any()
    storages |= zip(map(id, captured.rebound), assigned, strict=False)
    kept = {f"kept_{i}": x.read() for i, x in enumerate(assigned[len(captured.rebound) :])}
    updates = {}
    for name, (old, live, _) in state.items():
        if not is_parameter(live) and (new := storages[id(live)].read()).node is not old.node:
            if new.type != old.type:
                raise UnsupportedError(
                    f"buffer {name}: expected it to stay {old.type}, got {new.type}"
                )
            updates[name] = new
    model = Model(batch, {"loss": loss.read().reshape(), **kept}, state, weights, updates)
    return model.drawing_from(translator.key)
