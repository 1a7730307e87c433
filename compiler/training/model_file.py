"""The model in an ONNX or .pt2 file, as a blueprint of itself, its gradients or its training."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pullback import ops
from pullback.backends.runtime.interface import PRIVATE_STEPS, Interface, Role, Span
from pullback.compiler.jit.module import Blueprint, Held, port
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training import step as training
from pullback.compiler.training.domain import Condition
from pullback.compiler.training.losses import Loss
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.training.step import Phase, chain
from pullback.compiler.transforms.autodiff import gradient_sources, gradients
from pullback.compiler.transforms.per_example import (
    PROOF_SIZE,
    Examples,
    clipped_sums,
    require_apart,
)
from pullback.ir import Array, Graph, Node, Size, Tensor, iota, placeholder, sizes, trees
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pullback.ir.graph import attributed_to


@dataclass(frozen=True)
class FileModel:
    inputs: Mapping[str, Tensor]
    held: Mapping[str, Tensor]
    values: Mapping[str, Array]
    weights: Sequence[str]
    """Those of `held` that may be trained."""
    outputs: Mapping[str, Tensor]
    key: Tensor | None
    sizes: Mapping[str, int]
    """The dynamic axes that have been fixed, as the file calls them."""
    at: Callable[[Mapping[str, int]], FileModel]
    """The same model, with other such sizes."""
    axis_names: Mapping[str, str]
    """What the file calls each named size."""
    updates: Mapping[str, Tensor] = field(default_factory=dict)
    spans: Mapping[str, Span] = field(default_factory=dict)
    aliases: Mapping[str, str] | None = None
    """Its `state_dict`, if that is not simply all that it holds."""
    conditions: Sequence[Condition] = ()
    """On the sizes, beyond their spans."""

    def fixing(self, size: Size, length: int) -> FileModel:
        return self.at({**self.sizes, self.axis_names[str(size)]: length})


@dataclass(frozen=True)
class _Optimizer:
    update: Callable[..., tuple[Tensor | None, ...]]
    moments: tuple[str, ...]
    settings: Mapping[str, float]
    """Besides the learning rate. These are torch's defaults."""
    options: Mapping[str, bool] = field(default_factory=dict)


_ADAM = ("step", "exp_avg", "exp_avg_sq"), {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
OPTIMIZERS = {
    "sgd": _Optimizer(ops.sgd, (), {"weight_decay": 0}),
    "momentum": _Optimizer(ops.sgd, ("momentum_buffer",), {"momentum": 0.9, "weight_decay": 0}),
    "adam": _Optimizer(ops.adam, _ADAM[0], _ADAM[1] | {"weight_decay": 0}),
    "adamw": _Optimizer(ops.adam, _ADAM[0], _ADAM[1] | {"weight_decay": 0.01}, {"decoupled": True}),
    "adagrad": _Optimizer(ops.adagrad, ("step", "sum"), {"lr_decay": 0, "eps": 1e-10}),
}


def inference(model: FileModel) -> Blueprint:
    forward = _forward(model, model.inputs, list(model.outputs.values()))
    return _blueprint(model, model.inputs, forward, list(model.outputs))


def gradient_function(model: FileModel, kind: Loss) -> Blueprint:
    batch, loss, weights = _objective(model, kind)
    phase = training.with_gradients(_forward(model, batch, [loss]), list(weights.values()))
    return _blueprint(model, batch, phase, ["loss", *(f"{name}_grad" for name in weights)])


def training_step(
    model: FileModel, kind: Loss, optimizer: str, lr: float, privacy: Privacy | None = None
) -> Blueprint:
    state: dict[Node, Held] = {}
    if privacy is None:
        batch, loss, weights = _objective(model, kind)
        phase = training.with_gradients(_forward(model, batch, [loss]), list(weights.values()))
    else:
        model, batch, weights, phase = _clipped(model, kind, privacy)
        noising = training.noising(list(weights.values()), privacy)
        phase = chain(phase, noising, len(weights))
        key, steps = noising.inputs[-2:]
        state[key] = "privacy/key", Role.SECRET, np.array(0)
        state[steps] = PRIVATE_STEPS, Role.STATE, np.array(0)
    method = OPTIMIZERS[optimizer]
    values = {"lr": lr, **method.settings}
    ports = {key: f"optimizer/group_0.{key}" for key in values}
    settings = {key: _hold(state, ports[key], np.array(float(values[key]))) for key in values}
    phase = chain(phase, _descent(weights, method, settings, state), len(weights))
    blueprint = _blueprint(model, batch, phase, ["loss"], state)
    interface = dataclasses.replace(
        blueprint.interface,
        kind="step",
        hyperparameters=[ports],
        privacy=None if privacy is None else dataclasses.asdict(privacy),
    )
    return dataclasses.replace(blueprint, interface=interface)


def _objective(model: FileModel, kind: Loss) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
    """The batch, the loss of the first float output, and the weights that it depends on."""
    first = next((name for name, y in model.outputs.items() if y.type.is_float), None)
    if first is None:
        raise DTypeError(f"expected a float output, got only {', '.join(model.outputs)}")
    if "target" in model.inputs:
        raise ArgumentError("expected to add the input 'target', got a model that has it already")
    target, loss = kind.attach(
        model.outputs[first], model.sizes, lambda n: model.at(n).outputs[first]
    )
    reached = gradient_sources(loss)
    weights = {n: model.held[n] for n in model.weights if model.held[n].node in reached}
    if not weights:
        raise ArgumentError("expected a weight that the loss depends on, got none")
    return {**model.inputs, "target": target}, loss, weights


def _forward(model: FileModel, batch: Mapping[str, Tensor], results: Sequence[Tensor]) -> Phase:
    inputs = [*batch.values(), *model.held.values(), *([] if model.key is None else [model.key])]
    writes = {model.held[name].node: new.node for name, new in model.updates.items()}
    return Phase([x.node for x in inputs], [y.node for y in results], writes)


def _clipped(
    model: FileModel, kind: Loss, privacy: Privacy
) -> tuple[FileModel, dict[str, Tensor], dict[str, Tensor], Phase]:
    """The model of one example, the batch, the weights, and their sums of clipped gradients."""
    firsts = {x.shape[0] if x.ndim else 1 for x in model.inputs.values()}
    if len(firsts) != 1 or isinstance(size := next(iter(firsts)), int):
        raise UnsupportedError(
            f"privacy: expected the same dynamic first axis on all inputs, got {list(firsts)}"
        )
    whole = model.fixing(size, PROOF_SIZE)
    require_apart([y.node for y in whole.outputs.values()], [x.node for x in whole.inputs.values()])
    # Each example is a batch of its own, so what the model assumes of a batch's size is moot.
    others = [condition for condition in model.conditions if str(size) not in condition.names]
    one = dataclasses.replace(model.fixing(size, 1), conditions=others)
    for name in one.updates:
        raise UnsupportedError(f"privacy: expected a model that updates no buffer, got {name}")
    example, loss, weights = _objective(one, kind)
    if (target := example["target"]).shape[:1] != (1,):
        raise ShapeError(f"privacy: expected a target for each example, got {target.type} for one")
    batch = {name: placeholder(name, (size, *x.shape[1:]), x.dtype) for name, x in example.items()}
    stacks = {example[name].node: x[:, None] for name, x in batch.items()}
    if one.key is not None:
        stacks[one.key.node] = ops.derive_key(one.key, iota(size)).astype(one.key.dtype)
    examples = Examples(size, stacks)
    found = [loss, *gradients([loss], [ops.ones_like(loss)], list(weights.values()))]
    own_loss, *grads = inline_calls(Graph((), tuple(y.node for y in found))).outputs
    sums = clipped_sums(examples, list(map(Tensor, grads)), privacy.max_grad_norm)
    mean = examples.stack(own_loss).sum() / sizes.maximum(size, 1)
    return one, batch, weights, _forward(one, batch, [mean, *sums])


def _descent(
    weights: Mapping[str, Tensor],
    method: _Optimizer,
    settings: Mapping[str, Tensor],
    state: dict[Node, Held],
) -> Phase:
    """Takes the gradients, the weights and `state`, to which it adds the optimizer's moments."""
    grads = []
    writes: dict[Node, Node] = {}
    for name, x in weights.items():
        moments = [
            _hold(state, f"optimizer/{name}.{key}", np.zeros(_shape_of(key, x), x.dtype))
            for key in method.moments
        ]
        grads.append(placeholder(f"{name}.grad", x.shape, x.dtype))
        with attributed_to(f"update of {name}"):
            new = method.update(x, grads[-1], *moments, **settings, **method.options)
        pairs = zip((x, *moments), new, strict=False)
        writes |= {old.node: y.node for old, y in pairs if y is not None}
    return Phase([*(x.node for x in (*grads, *weights.values())), *state], [], writes)


def _shape_of(moment: str, weight: Tensor) -> list[int]:
    return [] if moment == "step" else list(map(int, weight.shape))


def _hold(state: dict[Node, Held], name: str, value: Array) -> Tensor:
    x = placeholder(name, value.shape, value.dtype)
    state[x.node] = name, Role.STATE, value
    return x


def _blueprint(
    model: FileModel,
    batch: Mapping[str, Tensor],
    phase: Phase,
    outputs: Sequence[str],
    extra: Mapping[Node, Held] | None = None,
) -> Blueprint:
    state = {x.node: (name, Role.STATE, model.values[name]) for name, x in model.held.items()}
    if model.key is not None:
        state[model.key.node] = "random/key", Role.KEY, np.array(0)
    state |= extra or {}
    ports = [
        *(port(name, Role.INPUT, x.node) for name, x in batch.items()),
        *(port(*state[x][:2], x) for x in phase.inputs[len(batch) :]),
        *(port(name, Role.OUTPUT, y) for name, y in zip(outputs, phase.results, strict=True)),
    ]
    _, returns = trees.flatten(tuple(outputs) if len(outputs) > 1 else outputs[0])
    aliases = {name: name for name in model.held} if model.aliases is None else model.aliases
    interface = Interface(
        "function", ports, model.spans, (), list(batch), returns, state_dict=aliases
    )
    values = {name: value for name, role, value in state.values() if role.is_stored}
    first, *rest = phase.graph.outputs
    for condition in model.conditions:
        first = condition.guard(Tensor(first)).node
    return Blueprint(Graph(phase.graph.inputs, (first, *rest)), interface, values, phase.updates)
