"""A training step with its entry points, for a model from an ONNX or a .pt2 file."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from pullback.compiler.training.accumulating import accumulating, require_dynamic_batch
from pullback.compiler.training.example_axis import refuse
from pullback.compiler.training.joining import by_examples, joined
from pullback.compiler.training.model import Model
from pullback.compiler.training.optimizers import Optimizer
from pullback.compiler.training.scaling import scale_of
from pullback.compiler.training.step import StepConfig, differentiated, step_gradients, updated
from pullback.ir import Tensor, sizes
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry
from pullback.ir.stage import Options
from pullback.saving import EntryPoints, Module


@dataclasses.dataclass(frozen=True)
class FileStep:
    model: Model
    """With its loss."""
    add_loss: Callable[[Model], Model]
    in_eval_mode: Callable[[], Model]
    """Without a loss."""
    optimizer: Optimizer
    config: StepConfig

    def module(
        self, options: Options, typical: Mapping[str, int], entry_points: EntryPoints
    ) -> Module:
        """`typical` has the sizes to schedule `evaluate` and `predict` for."""
        model, weights, privacy = self.model, self.optimizer.weights, self.config.privacy
        model = model.holding(self.config.scaling(model, weights))
        gradients = step_gradients(model, weights, privacy)
        step = Module(updated(gradients, self.optimizer, self.config), options)
        inference = dataclasses.replace(step, typical_sizes=typical)
        plain = functools.cache(self._plain)
        makers: Mapping[str, Callable[[], Mapping[str, Module]]] = {
            "accumulate": lambda: {n: step.stage(x) for n, x in self._split(gradients).items()},
            "evaluate": lambda: {
                "evaluate": inference.reader(differentiated(self.add_loss(plain()), {}))
            },
            "predict": lambda: {"predict": inference.reader(plain())},
        }
        return step.with_entry_points(makers, entry_points)

    def _split(self, model: Model) -> dict[str, Model]:
        config, examples = self.config, set[sizes.Name]()
        found = by_examples(model, are_sums=config.privacy is not None)
        if config.privacy is None and config.micro_batches == "exact":
            require_dynamic_batch(model)
            firsts = (x.shape[0] for x in model.inputs.values() if x.ndim)
            examples = {name for size in firsts for name in sizes.names_in(size)}
            weights = self.optimizer.weights.values()
            found = joined(model.outputs, weights, examples, scale_of(model))
            for name in _read_by(found.outputs, model):
                refuse("", f"sums that meet {name}, which may or may not hold examples")
        return accumulating(model, found, self.optimizer, config, {}, examples)

    def _plain(self) -> Model:
        """A file does not say what else its model would do in eval mode."""
        model = self.in_eval_mode()
        if model.key is not None or _read_by(model.updates, model):
            does = "keeps statistics" if model.key is None else "draws random numbers"
            raise UnsupportedError(
                f"expected a model that can be put in eval mode, got one that {does} besides "
                "its dropout and its norms; export it in eval mode"
            )
        return model


def _read_by(results: Mapping[str, Tensor], model: Model) -> list[str]:
    """The names of some of its inputs."""
    read = set(ancestry(y.node for y in results.values()))
    return [name for name, x in model.inputs.items() if x.node in read]
