"""A step in pieces: passes over each micro-batch, and then the update."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from pullback.compiler.frontends.torch.axes import Lengths
from pullback.compiler.frontends.torch.branches import Outcomes
from pullback.compiler.frontends.torch.captured_model import is_parameter
from pullback.compiler.frontends.torch.one_batch import OneBatch
from pullback.compiler.training.joining import Joined
from pullback.compiler.training.model import Model
from pullback.compiler.training.optimizers import Optimizer
from pullback.compiler.training.step import IS_FIRST, SHARE, averaged, split_step
from pullback.ir import Tensor, full
from pullback.ir.graph import dependents, replace
from pullback.torch.in_place import InPlace

Values: TypeAlias = Mapping[str, torch.Tensor]
Compile: TypeAlias = Callable[[Model, Sequence[torch.Tensor], Sequence[torch.Tensor]], InPlace]


class MicroBatch(NamedTuple):
    split: Split
    lengths: Lengths
    values: Values
    """What is read after the first pass, as that pass found it."""
    versions: list[tuple[torch.Tensor, int]]
    """Of the parameters that a further pass reads, which are too large to copy."""


class Split:
    """Tensors go by their names in `split_step`."""

    def __init__(
        self,
        model: Model,
        joined: Joined,
        one_batch: OneBatch | None,
        optimizer: Optimizer,
        is_shared: bool,
        once: Mapping[str, Tensor],
    ) -> None:
        """`is_shared` if there are other processes.

        All micro-batches find the same values of the buffers in `once`, which advance at the end.
        """
        model, self._once = model.without_updates(once), once
        self._model, self._joined, self.one_batch = model, joined, one_batch
        used = [*optimizer.weights, *optimizer.others]
        self._passes, self._closing = split_step(model, joined, used, once)
        self.is_averaged = is_shared and not joined.spans_processes
        self._before_averaging, self.gradients = None, self._closing
        """The model that the optimizer's update continues."""
        if self.is_averaged:
            self._before_averaging, self.gradients = averaged(self._closing, used)
        self.sum_names = [f"sum/{name}_grad" for name in optimizer.weights]
        self.maxima = {name for name, x in joined.named()[1].items() if x.is_maximum}
        self.outcomes: Outcomes = one_batch.outcomes if one_batch else {}
        """Those that all micro-batches must share."""
        self.signature = self._signature()
        """Equal for those whose statistics may be added up."""
        self._compiled: dict[Model, InPlace] = {}
        self._without_examples: InPlace | None = None
        self._replayed = {name for x in self._passes[1:] for name in _names(x)} & {*_names(model)}
        self._overwritten = {*_names(self._closing)} - (model.state.keys() - model.updates)
        self._overwritten &= {*_names(model)}

    @property
    def passes(self) -> int:
        return len(self._passes)

    @property
    def may_refuse_update(self) -> bool:
        return bool(self._compiled[self._update].compiled.assertions)

    @property
    def programs(self) -> list[InPlace]:
        return list(self._compiled.values())

    def compile(
        self, compile: Compile, values: Values, update: Model, rest: Sequence[torch.Tensor]
    ) -> None:
        """`update` continues `gradients`, and its state with `rest`."""
        like, self._compile, self._update = values[self.sum_names[0]], compile, update
        totals = {
            name: like.new_zeros(int(x.total.size), dtype=torch.float64)
            for name, x in self._joined.named()[1].items()
        }
        values = {**values, **totals, **share(1)}
        compiled = {}
        for model in filter(None, [*self._passes, self._before_averaging]):
            compiled[model] = compile(model, *_arguments(model, values))
        batch, state = _arguments(self.gradients, values)
        self._compiled = {**compiled, update: compile(update, batch, [*state, *rest])}

    def named(self, batch: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> Values:
        """The arguments of the model."""
        return dict(zip(_names(self._model), [*batch, *state], strict=True))

    def keep(self, lengths: Lengths, values: Values) -> MicroBatch:
        """Before the first pass, which may write to buffers."""
        parameters = {name for name in self._replayed if is_parameter(values[name])}
        parameters |= self._replayed & self._once.keys()  # The last update must write to these.
        copied = self._replayed - parameters | self._overwritten
        kept = {name: values[name] for name in parameters}
        versions = [(x, x._version) for x in kept.values()]
        kept |= {name: values[name].detach().clone() for name in copied}
        return MicroBatch(self, lengths, kept, versions)

    def run(self, number: int, values: Values, is_first: bool) -> dict[str, torch.Tensor]:
        """One of the passes."""
        model, flag = self._passes[number], np.array(is_first)
        scalars = [flag.ctypes.data] if IS_FIRST in model.state else []
        results = self._compiled[model](*_arguments(model, values), scalars)
        return dict(zip(model.outputs, results, strict=True))

    def close(self, values: Values) -> torch.Tensor:
        """If `is_averaged`: returns this process's loss, and leaves its gradients in the sums."""
        model = self._before_averaging
        assert model is not None
        return self._compiled[model](*_arguments(model, values), [])[0]

    def update(
        self, values: Values, rest: Sequence[torch.Tensor], scalars: Sequence[int]
    ) -> list[torch.Tensor]:
        batch, state = _arguments(self.gradients, values)
        return self._compiled[self._update](batch, [*state, *rest], scalars)

    def loss_of_none(self, values: Values) -> torch.Tensor:
        """That of a batch without examples, which torch's models often cannot take."""
        arguments = _arguments(self._model, values)
        if self._without_examples is None:
            totals = [
                x.tensor for n, x in self._closing.state.items() if n not in self._model.state
            ]
            zeros = {x.node: full(x.shape, 0, x.dtype).node for x in totals}
            (loss,) = replace([self._closing.outputs["loss"].node], zeros)
            model = Model(self._model.inputs, {"loss": Tensor(loss)}, self._model.state)
            self._without_examples = self._compile(model, *arguments)
        return self._without_examples(*arguments, [])[0]

    def _signature(self) -> int:
        state = self._closing.state
        names = {x.tensor.node: name for name, x in state.items() if name not in self._model.state}
        nodes = self._closing.graph.nodes
        own = dependents(nodes, names)
        numbers = {node: i for i, node in enumerate(x for x in nodes if x in own)}
        steps = [(names.get(x, x.op.name), x.type, *map(numbers.get, x.inputs)) for x in numbers]
        statistics = [(x.total.type, x.wait, x.is_maximum) for x in self._joined.statistics]
        rest = self.passes, self._joined.ratios, list(self.outcomes.values())
        return zlib.crc32(repr((steps, statistics, rest)).encode())


def share(processes: int) -> Values:
    return {SHARE: torch.tensor(1 / processes, dtype=torch.float64, device="cpu")}


def _names(model: Model) -> list[str]:
    return [*(f"batch/{name}" for name in model.inputs), *(x for x in model.state if x != IS_FIRST)]


def _arguments(model: Model, values: Values) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    tensors = [values[name] for name in _names(model)]
    return tensors[: len(model.inputs)], tensors[len(model.inputs) :]
