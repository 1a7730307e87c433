"""Micro-batches for a saved step, in which each call is one stage that succeeds or fails whole.

    accumulate:  totals += parts
    finish:      update from totals + parts

The totals are state. A count of the micro-batches that wait tells whether they hold anything.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from pullback import ops
from pullback.backends.runtime.interface import WAITING, Role
from pullback.compiler.training.domain import COMPLAINT
from pullback.compiler.training.example_axis import refuse
from pullback.compiler.training.joining import Joined, Statistic
from pullback.compiler.training.model import Model, Variable, swapped
from pullback.compiler.training.optimizers import Optimizer
from pullback.compiler.training.step import StepConfig, updated
from pullback.compiler.transforms.size_values import size_value
from pullback.ir import Size, Tensor, as_tensor, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError
from pullback.ir.graph import ancestry, replace
from pullback.ir.types import INT64


def accumulating(
    model: Model,
    joined: Joined,
    optimizer: Optimizer,
    config: StepConfig,
    extras: Mapping[str, Tensor],
    examples: Collection[sizes.Name] = (),
    once: Collection[str] = (),
) -> dict[str, Model]:
    """The two stages, after `step_gradients`. Both also return their micro-batch's `extras`.

    The sizes in `examples` add up to those of one batch, which must lie in the model's domain.
    The buffers in `once` advance only with the update.
    """
    counted = {
        name: Statistic(placeholder(name.text, (), INT64), as_tensor(name.size))
        for name in sorted(examples, key=str)
    }
    sums, others = dataclasses.replace(
        joined, statistics=[*joined.statistics, *counted.values()]
    ).named()
    statistics = sums | others
    if any(x.wait for x in statistics.values()):
        refuse("a saved step", "one that takes several passes over them")
    waiting = Variable.of("waiting", np.array(0), Role.SUM)
    state = {name: Variable(x.total, None, Role.SUM) for name, x in statistics.items()}
    state[WAITING] = waiting
    totals = {name: x.added(waiting.tensor == 0) for name, x in statistics.items()}
    own_loss = model.outputs["loss"]

    # In a private step all micro-batches find the same buffers, which advance with the update.
    first = model.without_updates(model.updates if config.privacy else once)
    first = first.holding(state, {**totals, WAITING: waiting.tensor + 1})
    first = first.replace(outputs={"loss": own_loss, **extras})

    outputs = dict(joined.outputs)
    loss = after(own_loss, outputs["loss"])
    outputs["loss"] = _within_domain(loss, model, {n: x.total for n, x in counted.items()})
    swaps = {x.total.node: totals[name].node for name, x in statistics.items()}
    last = model.replace(outputs=swapped(outputs, swaps))
    last = updated(last.holding(state, {WAITING: ops.zeros((), INT64)}), optimizer, config)
    return {
        "accumulate": first.pruned(),
        "finish": last.replace(outputs={**last.outputs, **extras}),
    }


def require_dynamic_batch(model: Model) -> None:
    """A file cannot find out what the model would do to a batch of the whole size."""
    batch = list(model.inputs.values())
    for n in (x.shape[0] for x in (batch[0], batch[-1]) if x.ndim):
        if isinstance(n, int):
            refuse("a saved step", f"a model that takes no other number of examples than {n}")


def weight_of(total: str) -> str:
    """The weight whose gradient that total is, if it is one."""
    return total.removeprefix("sum/").removesuffix("_grad") if total.endswith("_grad") else ""


def after(checked: Tensor, y: Tensor) -> Tensor:
    """y, in a run that also makes the checks that the scalar `checked` has been through."""
    return (checked == 0).select(y, y)


def _within_domain(loss: Tensor, model: Model, totals: Mapping[sizes.Atom, Tensor]) -> Tensor:
    """The model's Python may do other things to a batch of the whole size."""
    if not totals or (condition := model.domain.condition) is None:
        return loss
    swaps = {
        node: _value_of(node.op.size, totals).node
        for node in ancestry([condition.ok.node])
        if isinstance(node.op, p.SizeValue)
    }
    (ok,) = replace([condition.ok.node], swaps)
    message = (
        f"cannot join micro-batches into one batch, since {COMPLAINT}: expected {condition.text}"
    )
    return after(ops.check(next(iter(totals.values())), Tensor(ok), message, ShapeError), loss)


def _value_of(size: Size, values: Mapping[sizes.Atom, Tensor]) -> Tensor:
    return size_value(size, values.get, lambda part: _value_of(part, values))
