"""A torch model and its loss, as an IR function of the batch, the parameters and the buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn

from pullback.backends.runtime import strides
from pullback.compiler.collector import collector_paused
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Storage
from pullback.compiler.frontends.torch.batches import flatten_batch
from pullback.compiler.frontends.torch.capture import Capture, LossFunction, Objective, capture
from pullback.compiler.frontends.torch.capture_checks import has_gradient_hook
from pullback.compiler.frontends.torch.first_axes import (
    BATCH,
    Assumptions,
    FirstAxes,
    Guards,
    Lengths,
    lengths_of,
)
from pullback.compiler.frontends.torch.metadata import dtype_of, layout_of
from pullback.compiler.frontends.torch.symbols import Symbols, size_of, type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import gradient_sources
from pullback.ir import Graph, Size, Tensor, as_tensor, named, placeholder, sizes
from pullback.ir.errors import (
    ArgumentError,
    PullbackError,
    ShapeError,
    UnsupportedError,
)
from pullback.ir.graph import ancestry

Naming: TypeAlias = Callable[[Assumptions], Symbols]


@dataclass(frozen=True, eq=False)
class ImportedLoss:
    batch: list[Tensor]
    """The tensors of the inputs and the target. Their first axes are named, or fixed."""
    parameters: dict[str, Tensor]
    """Frozen and unused ones too. A tied one appears once, under its first name."""
    buffers: dict[str, Tensor]
    """Also the other tensors that the model or the loss function reads."""
    values: dict[str, torch.Tensor]
    """The live tensor of each parameter and buffer."""
    loss: Tensor
    buffer_updates: dict[str, Tensor]
    key: Tensor | None
    """`random_key`, an int64 scalar, if the model draws random numbers."""
    axes: FirstAxes

    @property
    def batch_size(self) -> Size:
        """A first input that is longer than the target holds parts of examples."""
        if BATCH in self.axes.example:
            return named(BATCH)
        ends = [x.shape[0] for x in (self.batch[0], self.batch[-1]) if x.ndim]
        return min((n for n in ends if isinstance(n, int)), default=ends[0])

    @property
    def trained(self) -> list[str]:
        """The parameters to which `loss.backward()` would give a gradient."""
        reached = gradient_sources(self.loss)
        return [
            name
            for name, x in self.parameters.items()
            if x.node in reached and self.values[name].requires_grad
        ]

    @property
    def graph(self) -> Graph:
        """From the batch, parameters, buffers and key, to the loss and the buffers' updates."""
        inputs = [*self.batch, *self.parameters.values(), *self.buffers.values()]
        inputs += [] if self.key is None else [self.key]
        outputs = [self.loss, *self.buffer_updates.values()]
        return Graph(tuple(x.node for x in inputs), tuple(y.node for y in outputs))


@collector_paused()
def import_loss(model: nn.Module, loss_fn: LossFunction, batch: Sequence[Any]) -> ImportedLoss:
    """`loss_fn(model(*batch[:-1]), batch[-1])`, in the model's present mode.

    The result holds at the example's lengths, and at all others that its `axes` suit.
    """
    if not isinstance(model, nn.Module) or not callable(loss_fn):
        raise ArgumentError(
            "expected a torch.nn.Module and a loss function, "
            f"got {type(model).__name__} and {type(loss_fn).__name__}"
        )
    example = _Example(Objective(model, loss_fn), batch)
    for trace, name in example.guesses():
        try:
            imported = example.imported(trace(), name)
        except PullbackError:
            # The model may fix a size, as `view(32, -1)` does. If not, the fault comes up again.
            continue
        try:
            if imported.axes.suit(example.lengths):
                return imported
        except ShapeError:
            return imported  # Batch norm may reject an example of one, and accept real batches.
    return example.imported_at(example.lengths)


def import_loss_at(objective: Objective, batch: Sequence[Any], size: int) -> ImportedLoss:
    """The loss for batches of exactly `size` examples, which are shaped like those of `batch`."""
    example = _Example(objective, batch)
    return example.imported_at(example.resized(size))


class _Example:
    """The shapes, strides, dtypes and devices of a batch, which can be traced at any lengths."""

    def __init__(self, objective: Objective, batch: Sequence[Any]) -> None:
        batch, self._form = flatten_batch(batch)
        self._objective = objective
        self.lengths = lengths_of(batch)
        with torch._C.DisableTorchFunctionSubclass():
            self._views = [(x.shape, layout_of(x), x.new_empty(0)) for x in batch]
        self._is_like_first = [x.shape[:1] == batch[0].shape[:1] for x in batch]

    def resized(self, size: int) -> Lengths:
        """With every tensor that is as long as the first at that size."""
        pairs = zip(self.lengths, self._is_like_first, strict=True)
        return tuple(size if is_like_first else n for n, is_like_first in pairs)

    def guesses(self) -> Iterator[tuple[Callable[[], Capture], Naming]]:
        """Ways to trace and to name the first axes, the most general first."""
        # torch takes a size of 1 for a constant.
        if len(set(self.lengths) - {0, 1}) > 1:
            varying = [n > 1 for n in self.lengths]
            trace = functools.cache(lambda: self._trace(self.lengths, varying))
            for anchor in (len(varying) - 1, 0):
                yield trace, functools.partial(Assumptions.solved, anchor=anchor)
        yield (
            lambda: self._trace(self.resized(max(self.lengths[0], 2)), self._is_like_first),
            lambda assumptions: dict.fromkeys(assumptions.symbols, named(BATCH)),
        )

    def imported(self, captured: Capture, name: Naming) -> ImportedLoss:
        assumptions = Assumptions(captured.batch)
        symbols = name(assumptions)
        guards = Guards(assumptions, symbols)

        def holds(lengths: Lengths, bound: Mapping[str, int]) -> bool:
            return guards.hold(bound) or self._is_alike(
                self.imported_at(lengths), captured, guards.values(bound)
            )

        first = [size_of(length, symbols) for length in assumptions.lengths]
        retrace = functools.partial(self._retrace, captured, symbols, first)
        axes = FirstAxes(first, self.lengths, holds, guards, retrace)
        return _translate(captured, symbols, axes)

    def imported_at(self, lengths: Lengths) -> ImportedLoss:
        return self.imported(self._trace(lengths, [False] * len(lengths)), lambda _: {})

    def _trace(self, lengths: Lengths, varying: list[bool]) -> Capture:
        batch = []
        for (given, layout, like), n in zip(self._views, lengths, strict=True):
            shape = (n, *given[1:]) if given else ()
            batch.append(like.new_empty_strided(shape, strides.dense_strides(shape, layout)))
        return capture(self._objective, batch, self._form, varying)

    def _retrace(
        self, captured: Capture, symbols: Symbols, first: Sequence[Size], bound: Mapping[str, int]
    ) -> tuple[Guards, bool]:
        lengths = tuple(sizes.evaluate(size, bound) for size in first)
        pairs = zip(first, lengths, strict=True)
        tiny = {name for size, n in pairs if n < 2 for name in sizes.names_in(size)}
        own = self._trace(lengths, [not sizes.names_in(size) <= tiny for size in first])
        assumptions = Assumptions(own.batch)
        traced = list(zip(assumptions.lengths, first, strict=True))
        fixed = {
            x: bound[x.text] for n, size in traced if n.is_Integer for x in sizes.names_in(size)
        }
        guards = Guards(
            assumptions,
            {n: sizes.substitute(size, fixed) for n, size in traced if n.is_Symbol},
            {name.text: value for name, value in fixed.items()},
        )
        values = {symbol: sizes.substitute(size, fixed) for symbol, size in symbols.items()}
        return guards, self._is_alike(
            self.imported(own, lambda _: guards.symbols), captured, values
        )

    def _is_alike(self, own: ImportedLoss, captured: Capture, values: Symbols) -> bool:
        """Whether `captured`, with those values for its symbols, is the same graph as `own`."""
        try:
            general = self.imported(captured, lambda _: values)
        except PullbackError:
            return False
        if list(map(id, own.values.values())) != list(map(id, general.values.values())):
            return False
        # Nodes are interned, so equal computations are the same objects.
        mine, theirs = (inline_calls(side.graph) for side in (own, general))
        same_updates = list(own.buffer_updates) == list(general.buffer_updates)
        return same_updates and mine.outputs == theirs.apply(mine.inputs)


def _translate(captured: Capture, symbols: Symbols, axes: FirstAxes) -> ImportedLoss:
    nodes, fakes = captured.placeholders, captured.batch
    batch = [
        placeholder(_label(position, len(fakes)), type.shape, type.dtype)
        for position, type in enumerate(type_of(x, symbols) for x in fakes)
    ]
    refusals = captured.refusals.copy()
    state = _State(refusals)
    held = [state.hold(*item, node) for item, node in zip(captured.state, nodes, strict=False)]
    trainable = {x.node for name, x in state.parameters.items() if state.values[name].requires_grad}
    translator = Translator(symbols, trainable, refusals)
    result, *assigned = translator.run(captured.program.graph_module, [*held, *map(Storage, batch)])
    refusals.raise_if_any()
    final = {key: storage.read() for key, storage in state.storages.items()}
    final |= {id(x): new.read() for x, new in zip(captured.rebound, assigned, strict=True)}
    updates = {}
    for name, old in state.buffers.items():
        if (new := final[id(state.values[name])]).node is not old.node:
            if new.type != old.type:
                raise UnsupportedError(
                    f"buffer {name}: expected it to stay {old.type}, got {new.type}"
                )
            updates[name] = new
    loss = result.read().reshape()
    draws = translator.key.node in ancestry(y.node for y in (loss, *updates.values()))
    key = translator.key if draws else None
    return ImportedLoss(
        batch, state.parameters, state.buffers, state.values, loss, updates, key, axes
    )


class _State:
    """One placeholder for each live tensor, however many names it has."""

    def __init__(self, refusals: Refusals) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.values: dict[str, torch.Tensor] = {}
        self.storages: dict[int, Storage] = {}
        self._refusals = refusals

    def hold(self, path: str, value: torch.Tensor, node: torch.fx.Node) -> Storage:
        if {user.target for user in node.users} == {torch.ops.aten.lift_fresh_copy.default}:
            # A literal, such as torch.tensor([1, 2]).
            return Storage(as_tensor(value.numpy(force=True)))
        if id(value) not in self.storages:
            name = path.removeprefix("model.")
            name = path if name in self.values else name
            dtype_of(value, name)
            if has_gradient_hook(value):
                self._refusals.add("a backward hook on a parameter", path)
            if value.grad_fn is not None:
                self._refusals.add("a tensor computed from parameters before the step", path)
            type = type_of(value, {})
            x = placeholder(name, type.shape, type.dtype)
            is_parameter = isinstance(value, nn.Parameter) or value.requires_grad
            (self.parameters if is_parameter else self.buffers)[name] = x
            self.values[name] = value
            self.storages[id(value)] = Storage(x, is_parameter)
        return self.storages[id(value)]


def _label(position: int, count: int) -> str:
    return "target" if position == count - 1 else "input" if count == 2 else f"input_{position}"
