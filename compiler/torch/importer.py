"""A torch model and its loss, as an IR function of the batch, the parameters and the buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pullback.compiler.autodiff import gradient_sources
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.refusals import Refusals
from pullback.compiler.torch.aliasing import Storage
from pullback.compiler.torch.batches import flatten_batch
from pullback.compiler.torch.capture import Capture, LossFunction, Objective, capture
from pullback.compiler.torch.symbols import type_of
from pullback.compiler.torch.tensors import dtype_of, layout_of
from pullback.compiler.torch.translate import Translator
from pullback.compiler.torch.watch import has_gradient_hook
from pullback.ir import Graph, Size, Tensor, as_tensor, named, placeholder
from pullback.ir.errors import (
    ArgumentError,
    PullbackError,
    ShapeError,
    UnsupportedError,
)
from pullback.ir.graph import ancestry

BATCH = named("batch")


@dataclass(frozen=True, eq=False)
class ImportedLoss:
    batch: list[Tensor]
    """The tensors of the inputs and the target. The first axis is `batch`, unless that is fixed."""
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
    fits: Callable[[int], bool] = field(default=lambda size: True, repr=False)
    """Whether the model computes this graph at that batch size. Raises if it fails there."""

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


def import_loss(model: nn.Module, loss_fn: LossFunction, batch: Sequence[Any]) -> ImportedLoss:
    """`loss_fn(model(*batch[:-1]), batch[-1])`, in the model's present mode.

    The result holds at the example's batch size, and at every other that `fits`.
    """
    if not isinstance(model, nn.Module) or not callable(loss_fn):
        raise ArgumentError(
            "expected a torch.nn.Module and a loss function, "
            f"got {type(model).__name__} and {type(loss_fn).__name__}"
        )
    example = _Example(Objective(model, loss_fn), batch)
    try:
        general = example.trace_any_size()
        imported = _translate(general, BATCH, _SizeOracle(example, general))
    except PullbackError:
        # The model may fix the size, as `view(32, -1)` does. If not, the fault comes up again.
        pass
    else:
        try:
            if imported.fits(example.size):
                return imported
        except ShapeError:
            return imported  # Batch norm may reject an example of one, and accept real batches.
    return example.import_fixed_size()


class _Example:
    """The shapes, dtypes and strides of a batch, which can be traced at any size."""

    def __init__(self, objective: Objective, batch: Sequence[Any]) -> None:
        batch, self._form = flatten_batch(batch)
        self.objective = objective
        self.size = len(batch[0])
        self._views = [(x.shape, layout_of(x), x.dtype) for x in batch]
        self._varying = [x.shape[:1] == (self.size,) for x in batch]

    def trace_any_size(self) -> Capture:
        # torch takes a size of 1 for a constant.
        return capture(self.objective, self._resized(max(self.size, 2)), self._form, self._varying)

    def trace_at(self, size: int) -> Capture:
        return capture(
            self.objective, self._resized(size), self._form, [False] * len(self._varying)
        )

    def import_fixed_size(self) -> ImportedLoss:
        return _translate(self.trace_at(self.size), self.size, lambda size: size == self.size)

    def _resized(self, size: int) -> list[torch.Tensor]:
        return [
            torch.empty_permuted((size, *shape[1:]) if varies else shape, layout, dtype=dtype)
            for (shape, layout, dtype), varies in zip(self._views, self._varying, strict=True)
        ]


class _SizeOracle:
    """Decides at which batch sizes a symbolic trace is what the model does."""

    def __init__(self, example: _Example, general: Capture) -> None:
        self._example, self._general = example, general
        size = general.placeholders[len(general.state)].meta["val"].shape[0]
        if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
            raise ShapeError("the model fixes its batch size")
        self._assumptions: Any = size.node.shape_env
        self._verdicts: dict[int, bool] = {}

    def __call__(self, size: int) -> bool:
        if size not in self._verdicts:
            self._verdicts[size] = self._is_assumed(size) or self._traces_alike(size)
        return self._verdicts[size]

    def _is_assumed(self, size: int) -> bool:
        """torch lists its assumptions, except that it always takes a size to be at least 2."""
        shapes = self._assumptions
        asserted = (a for group in shapes.deferred_runtime_asserts.values() for a in group)
        conditions = [condition.expr for condition in (*shapes.guards, *asserted)]
        return all(size in valid for valid in shapes.var_to_range.values()) and all(
            condition.subs(dict.fromkeys(condition.free_symbols, size)) for condition in conditions
        )

    def _traces_alike(self, size: int) -> bool:
        own = _translate(self._example.trace_at(size), size)
        try:
            general = _translate(self._general, size)
        except PullbackError:
            return False
        if list(map(id, own.values.values())) != list(map(id, general.values.values())):
            return False
        # Nodes are interned, so equal computations are the same objects.
        mine, theirs = (inline_calls(side.graph) for side in (own, general))
        same_updates = list(own.buffer_updates) == list(general.buffer_updates)
        return same_updates and mine.outputs == theirs.apply(mine.inputs)


def _translate(
    captured: Capture, size: Size, fits: Callable[[int], bool] = lambda size: True
) -> ImportedLoss:
    nodes, count = captured.placeholders, len(captured.state)
    fakes = [node.meta["val"] for node in nodes[count:]]
    lengths = [n for x in fakes for n in x.shape if isinstance(n, torch.SymInt)]
    symbols = {symbol: size for n in lengths for symbol in n.node.expr.free_symbols}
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
        batch, state.parameters, state.buffers, state.values, loss, updates, key, fits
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
            return Storage(
                as_tensor(value.numpy(force=True))
            )  # a literal, such as torch.tensor([1, 2])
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
