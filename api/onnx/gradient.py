"""From an ONNX model to the ONNX graph of its gradients."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from pullback import ops
from pullback.compiler.export.standard import DEFAULT_OPSET
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.untying import untied
from pullback.compiler.training.choice import choose_variables
from pullback.compiler.training.losses import Loss, float_outputs
from pullback.compiler.training.model import Model
from pullback.compiler.training.step import float32_gradients
from pullback.compiler.transforms.autodiff import gradient_sources, gradients
from pullback.ir import Array, Graph, Tensor, as_tensor, placeholder
from pullback.ir.errors import ArgumentError
from pullback.ir.graph import ancestry
from pullback.ir.types import FLOAT16
from pullback.onnx.examples import make_up_inputs
from pullback.onnx.export import export_graph, require_destination
from pullback.onnx.source_check import check_derivative, check_import


@dataclass(frozen=True)
class GradientModel:
    """A model with its backward pass."""

    source: Source
    forward: Model
    backward: Model
    """It also takes a loss's target or each float output's gradient, and also returns any loss and
    then a gradient for each of `variables`."""
    objective: Tensor
    """The scalar whose gradients these are."""
    variables: Sequence[str]
    unreached: list[str]
    """The variables whose gradient is zero whatever the data."""

    def graph(self, outputs: Iterable[Tensor]) -> Graph:
        return Graph(self.backward.graph.inputs, tuple(y.node for y in outputs))


def differentiate(
    source: Source,
    wrt: Sequence[str] = (),
    loss: Loss | None = None,
    sizes: Mapping[str, int] | None = None,
    freeze: Sequence[str] = (),
) -> GradientModel:
    """By default with respect to every weight that the outputs depend on."""
    source = untied(source)
    model = import_model(source, sizes=sizes, variables=wrt)
    leaves, floats = model.leaves, float_outputs(model)
    taken = {*leaves, *model.outputs}
    if loss is None:
        seeds = {
            _fresh(f"{name}_grad", taken): placeholder(f"{name}_grad", y.shape, y.dtype)
            for name, y in floats.items()
        }
        roots, cotangents, results = list(floats.values()), list(seeds.values()), {}
    else:
        target, value = loss.attach(model)
        seeds, results = {_fresh("target", taken): target}, {_fresh("loss", taken): value}
        roots, cotangents = [value], [ops.ones_like(value)]
    objective = sum((y * seed).sum() for y, seed in zip(roots, cotangents, strict=True))
    ended = model.replace(outputs=results or floats)
    variables = choose_variables(ended, wrt, freeze, of_inputs=True)
    has_float16 = any(x.dtype == FLOAT16 for x in ancestry(y.node for y in roots))
    derive = float32_gradients if has_float16 else gradients
    grads = dict(zip(variables, derive(roots, cotangents, list(variables.values())), strict=True))
    results |= {_fresh(f"{name}_grad", taken): grad for name, grad in grads.items()}
    reached = set().union(*map(gradient_sources, roots))
    unreached = [name for name, x in variables.items() if x.node not in reached]
    backward = model.replace(inputs={**model.inputs, **seeds}, outputs={**model.outputs, **results})
    return GradientModel(source, model, backward, as_tensor(objective), [*variables], unreached)


def export_gradient_model(
    model: GradientModel,
    path: str | os.PathLike[str],
    *,
    check: bool = True,
    example: Mapping[str, Array] | None = None,
    opset: int = DEFAULT_OPSET,
) -> list[str]:
    """Returns what was checked, in words. Inputs that `example` lacks are made up."""
    backward = model.backward
    inputs, defaults = backward.leaves, backward.values
    require_destination(path, defaults)
    values, passed = _check(model, defaults, example or {}) if check else ({}, [])
    export_graph(
        backward.graph,
        path,
        input_names=list(inputs),
        output_names=list(backward.outputs),
        initializers=defaults,
        example=[values[n] for n in inputs if n not in defaults] if check else None,
        opset=opset,
        axis_names=backward.axis_names,
    )
    return passed


def _check(
    model: GradientModel, defaults: Mapping[str, Array], example: Mapping[str, Array]
) -> tuple[dict[str, Array], list[str]]:
    """Check all but the file itself. Returns the value of every input, and what will be proved."""
    inputs, outputs = model.backward.leaves, list(model.forward.outputs.values())
    fed = [name for name in inputs if name not in defaults]
    if extra := example.keys() - fed:
        raise ArgumentError(f"expected an example of some of {', '.join(fed)}; got '{min(extra)}'")
    given = {inputs[name].node: np.asarray(x) for name, x in {**defaults, **example}.items()}
    made_up = make_up_inputs(model.graph([*outputs, model.objective]), given)
    values = dict(zip(inputs, made_up, strict=True))
    grads = list(model.backward.outputs.values())[-len(model.variables) :]
    verdicts = {
        "the imported model, against the original in onnxruntime": check_import(
            model.source, model.forward, model.graph(outputs), values
        ),
        "its gradients, against finite differences in float64": check_derivative(
            model.graph([model.objective, *grads]), values, model.variables
        ),
        "the new file in onnxruntime, against the imported model and its gradients": True,
    }
    return values, [claim for claim, holds in verdicts.items() if holds]


def _fresh(name: str, taken: set[str]) -> str:
    """A gradient graph can be differentiated again, and then has these names already."""
    free = next(x for n in count(1) if (x := name if n == 1 else f"{name}_{n}") not in taken)
    taken.add(free)
    return free
