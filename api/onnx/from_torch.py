"""A torch model's gradients, or its whole training step, as an ONNX file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.torch.batches import flatten_batch
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.examples import ImportedExamples, import_examples
from pullback.compiler.frontends.torch.importer import ImportedLoss, import_loss
from pullback.compiler.jit.arguments import split
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Array, Graph, Node, Tensor, as_tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.graph import ancestry, replace
from pullback.ir.types import INT64
from pullback.onnx.eager import Eager, EagerOracle, Procedure, Tensors, descend
from pullback.onnx.export import export_graph
from pullback.onnx.rng_stub import RiggedDraws, rigged
from pullback.onnx.self_check import Oracle, check_results, precision_of
from pullback.torch.optimizer import Update
from pullback.torch.stateful import refuse_own_updates

_EXAMPLE_KEY = np.array(1, np.int64)
# Example i's dropout has the key of number i, and no batch is this large.
_NOISE_NUMBER = 2**62


@dataclass(frozen=True)
class Export:
    """A graph's outputs, and how eager torch computes the same, except for privacy's noise."""

    outputs: Mapping[str, Tensor]
    eagerly: Procedure
    settings: Mapping[str, tuple[Tensor, Array]] = field(default_factory=dict)
    """Inputs beyond the model's own, each with its default."""
    successors: Mapping[str, str] = field(default_factory=dict)
    """For each output that is an input's next value, that input."""


class TorchModel:
    def __init__(
        self,
        objective: Objective,
        batch: Sequence[Any],
        privacy: Privacy | None,
        per_example: bool = False,
    ) -> None:
        if privacy is not None and not isinstance(privacy, Privacy):
            raise ArgumentError(f"privacy: expected a pullback.Privacy or None, got {privacy!r}")
        tensors, form = flatten_batch(batch)
        if privacy is not None or per_example:
            imported: ImportedLoss = import_examples(objective, batch)
        else:
            imported = import_loss(objective.model, objective.loss_fn, batch)
        self._imported = imported
        self._privacy = privacy and privacy.for_batches_of(len(tensors[0]))
        self._key = placeholder("random_key", (), INT64) if imported.key is None else imported.key
        self._held = imported.parameters | imported.buffers
        names = _batch_names(batch, taken=self._held)
        self._batch = dict(zip(names, imported.batch, strict=True))
        self._example = {name: x.numpy(force=True) for name, x in zip(names, tensors, strict=True)}
        self._loss = imported.loss
        self._eager = Eager(objective, form, names, imported.values)

    def gradients(self, wrt: Sequence[str] | None, privacy: Privacy | None) -> Export:
        grads, eagerly = self._differentiate(self._variables(wrt), privacy)
        return Export({"loss": self._loss, **{f"{n}_grad": g for n, g in grads.items()}}, eagerly)

    def step(
        self, optimizer: torch.optim.Optimizer, limit: float | None, privacy: Privacy | None
    ) -> Export:
        imported = self._imported
        refuse_own_updates(self._eager.objective, "export_step")
        trained = {name: (self._held[name], imported.values[name]) for name in imported.trained}
        update = Update(optimizer, trained)
        update.load()
        by_name, differentiate = self._differentiate(update.parameters, privacy)
        grads = list(by_name.values())
        grads = grads if limit is None else ops.clip_by_global_norm(grads, limit)
        phase = update.phase
        fed = {x: grad.node for x, grad in zip(phase.inputs, grads, strict=False)}
        writes = dict(zip(phase.writes, replace(list(phase.writes.values()), fed), strict=True))
        writes |= {self._held[name].node: y.node for name, y in imported.buffer_updates.items()}
        defaults = [*(x.numpy(force=True) for x in update.state), *map(np.asarray, update.scalars)]
        pairs = zip(phase.inputs[2 * len(grads) :], defaults, strict=True)
        settings = {_label(x): (Tensor(x), value) for x, value in pairs}
        # `train_step` clears the flags of a first step from outside. Here they are state too.
        flags = {name: x for name, (x, _) in settings.items() if x.dtype == bool}
        writes |= {x.node: as_tensor(False).node for x in flags.values()}
        inputs = self._held | {name: x for name, (x, _) in settings.items()}
        state = {name: Tensor(writes[x.node]) for name, x in inputs.items() if x.node in writes}

        def eagerly(values: Tensors, precision: torch.dtype) -> list[torch.Tensor]:
            loss, *found = differentiate(values, precision)
            twins = {id(imported.values[name]): values[name] for name in update.parameters}
            values |= descend(optimizer, update.slots, values, twins, found, limit)
            values |= dict.fromkeys(flags, torch.tensor(False))
            return [loss, *(values[name] for name in state)]

        outputs = {"loss": self._loss, **{f"{name}_next": y for name, y in state.items()}}
        return Export(outputs, eagerly, settings, {f"{name}_next": name for name in state})

    def write(
        self,
        build: Callable[[Privacy | None], Export],
        path: str | os.PathLike[str],
        check: bool,
        opset: int,
    ) -> None:
        export = build(self._privacy)
        graph, values = self._closed(export)
        oracle: Oracle | None = EagerOracle(export.eagerly, list(values), self._imported.values)
        if check and "random_key" in values:
            # The file is then compared with the IR, which draws the same numbers.
            oracle = None
            quiet = self._privacy and dataclasses.replace(self._privacy, noise_multiplier=0)
            self._check_without_chance(build(quiet) if quiet else export)
        fed = [name for name in (*self._batch, "random_key") if name in values]
        domain = domain_of(self._imported.axes)
        export_graph(
            graph,
            path,
            input_names=list(values),
            output_names=list(export.outputs),
            initializers={name: value for name, value in values.items() if name not in fed},
            example=[values[name] for name in fed] if check else None,
            oracle=oracle,
            successors=export.successors,
            opset=opset,
            condition=None if domain is None else domain.condition,
        )

    def _closed(self, export: Export) -> tuple[Graph, dict[str, Array]]:
        """The graph, and for each of its inputs the example's value or the default."""
        imported, outputs = self._imported, tuple(y.node for y in export.outputs.values())
        read, written = set(ancestry(outputs)), set(export.successors.values())
        inputs = {name: (x, self._example[name]) for name, x in self._batch.items()}
        # In training mode, batch norm's running statistics take no part in the loss.
        inputs |= {
            name: (x, imported.values[name].numpy(force=True))
            for name, x in self._held.items()
            if name in imported.parameters or x.node in read or name in written
        }
        inputs |= export.settings
        if self._key.node in read:
            inputs["random_key"] = self._key, _EXAMPLE_KEY
        graph = Graph(tuple(x.node for x, _ in inputs.values()), outputs)
        return graph, {name: value for name, (_, value) in inputs.items()}

    def _check_without_chance(self, export: Export) -> None:
        graph, values = self._closed(export)
        program, precision = compile_graph(rigged(graph), "reference"), precision_of(graph)
        oracle = EagerOracle(export.eagerly, list(values), self._imported.values)

        def run() -> dict[str, Array]:
            return dict(zip(export.outputs, program(*values.values()), strict=True))

        with RiggedDraws(precision):
            check_results(run, values, oracle, precision, export.successors)

    def _variables(self, wrt: Sequence[str] | None) -> dict[str, Tensor]:
        imported = self._imported
        known = (
            {} if isinstance(imported, ImportedExamples) else self._batch
        ) | imported.parameters
        if wrt is None:
            wrt = [name for name in imported.parameters if imported.values[name].requires_grad]
        if not wrt:
            raise ArgumentError("export: expected a parameter that requires grad, got none")
        for name in (names := [wrt] if isinstance(wrt, str) else wrt):
            if name not in known:
                raise ArgumentError(f"wrt: expected names among {', '.join(known)}; got {name!r}")
            if not known[name].type.is_float:
                raise DTypeError(f"wrt: expected floats, got {name}, a {known[name].type}")
        return {name: known[name] for name in names}

    def _differentiate(
        self, variables: Mapping[str, Tensor], privacy: Privacy | None
    ) -> tuple[dict[str, Tensor], Procedure]:
        """The gradients, and how eager torch finds the loss and the same."""
        imported, tensors, names = self._imported, list(variables.values()), list(variables)
        if not isinstance(imported, ImportedExamples):
            grads = gradients([imported.loss], [ops.ones_like(imported.loss)], tensors)
            eagerly = partial(self._eager.gradients, names)
        elif privacy is None:
            grads = imported.each_gradient(tensors)
            eagerly = partial(self._eager.each_gradient, names)
        else:
            sums = imported.clipped_sums(tensors, privacy.max_grad_norm)
            grads = privacy.noisy_means(sums, ops.derive_key(self._key, _NOISE_NUMBER))
            eagerly = partial(self._eager.clipped_means, names, privacy)
        return dict(zip(names, grads, strict=True)), eagerly


def _label(x: Node) -> str:
    assert isinstance(x.op, p.Input)
    return x.op.label


def _batch_names(batch: Sequence[Any], taken: Collection[str]) -> list[str]:
    """`input` or `input_0`, `input_1`, …, then `target`. A keyword's tensor has its name."""
    *features, target = batch
    roots = {"input" if len(batch) == 2 else f"input_{i}": x for i, x in enumerate(features)}
    if isinstance(features[-1], Mapping):
        roots.popitem()
        roots |= features[-1]
    names = []
    for root, item in [*roots.items(), ("target", target)]:
        _, template = split(dict(item) if isinstance(item, Mapping) else item, torch.is_tensor)
        names += template.paths(root)
    return [f"batch.{name}" if name in taken else name for name in names]
