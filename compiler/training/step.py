"""From a model whose output is a loss, to its training step. Each stage returns another `Model`.

    step_gradients → noised → updated

Micro-batches and other processes come between the gradients and the rest, and split the step:

    step_gradients → passes over each micro-batch  |  closing → noised → updated

In a private step the gradients are sums of clipped ones. Any other has nothing to be noised.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from pullback import ops
from pullback.backends.runtime.interface import PRIVATE_STEPS, Role
from pullback.compiler.passes.halves import without_float16
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.bags import NO_BAGS, Bags
from pullback.compiler.training.joining import Joined
from pullback.compiler.training.model import RANDOM_KEY, Model, Variable, swapped
from pullback.compiler.training.noise import KEY_WORDS, example_keys, with_noise
from pullback.compiler.training.optimizers import Optimizer
from pullback.compiler.training.privacy import Privacy, require_number
from pullback.compiler.training.scaling import (
    GROWTH_TRACKER,
    SCALE,
    passes_through_float16,
    scale_of,
    scaling_state,
    updated_if_finite,
)
from pullback.compiler.transforms.autodiff import gradients
from pullback.compiler.transforms.per_example import Examples, clipped_sums, require_apart
from pullback.compiler.transforms.vmap import Vmap
from pullback.ir import Graph, Size, Tensor, iota, placeholder, sizes
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.graph import ancestry
from pullback.ir.types import INT64
from pullback.ir.verify import sizes_used

NOISE_KEY = "privacy/key"
IS_FIRST = "sum/is_first"
SHARE = "sum/share"

MicroBatches: TypeAlias = Literal["exact", "mean"]


@dataclass(frozen=True)
class StepConfig:
    privacy: Privacy | None = None
    clip_grad_norm: float | None = None
    micro_batches: MicroBatches = "exact"
    loss_scaling: bool = True

    def __post_init__(self) -> None:
        if not isinstance(privacy := self.privacy, Privacy | None):
            raise ArgumentError(f"privacy: expected a pullback.Privacy or None, got {privacy!r}")
        if (limit := self.clip_grad_norm) is not None:
            require_number("clip_grad_norm", limit, "a positive number", lambda x: x > 0)
        if (how := self.micro_batches) not in get_args(MicroBatches):
            raise ArgumentError(f"micro_batches: expected 'exact' or 'mean', got {how!r}")
        if not isinstance(scales := self.loss_scaling, bool):
            raise ArgumentError(f"loss_scaling: expected True or False, got {scales!r}")

    def scaling(self, model: Model, weights: Mapping[str, Tensor]) -> dict[str, Variable]:
        """The variables of a loss scale for the model to hold, if the step is to have one."""
        # In a private step, a skip or a change of scale would give the examples away.
        return scaling_state(model, weights) if self.loss_scaling and self.privacy is None else {}


def require_independent_examples(model: Model, bags: Bags = NO_BAGS) -> None:
    """Its inputs hold `PROOF_SIZE` examples, with one look-up in each bag.

    Then the model of one says all there is to say.
    """
    _refuse_records(model)
    model = bags.numbered(model, iota)
    require_apart([y.node for y in model.outputs.values()], [x.node for x in model.inputs.values()])


def per_example(
    one: Model, size: Size, typical_sizes: Mapping[str, int] | None = None, bags: Bags = NO_BAGS
) -> Model:
    """From the model of a batch of one, to that of `size` examples which each count as such."""
    _refuse_records(one)
    one = bags.numbered(one, lambda lookups: ops.zeros(lookups, "int64"))
    batch, stacks = {}, {}
    for i, (name, x) in enumerate(one.inputs.items()):
        batch[name] = placeholder(name, (bags.length(i, size, x.shape[0]), *x.shape[1:]), x.dtype)
        stacks[x.node] = batch[name] if i in bags.lists else batch[name][:, None]
    if (key := one.key) is not None:
        stacks[key.node] = ops.derive_key(key, iota(size)).astype(key.dtype)
    examples = Examples(size, stacks, typical_sizes, bags.owners(list(batch.values())))
    return one.replace(inputs=batch, examples=examples)


def _refuse_records(model: Model) -> None:
    """Each example has random numbers of its own, so they count as data. So do lengths."""
    data = {x.node for x in (*model.inputs.values(), model.key) if x is not None}
    for name, new in model.updates.items():
        if not data.isdisjoint(ancestry([new.node])):
            raise UnsupportedError(
                f"{new.node.origin or 'the model'} mixes the examples of a batch into the buffer "
                f"{name}: expected a model that keeps no statistics or counts of its inputs; use "
                "GroupNorm in place of batch norm, and bags with use_cache=False"
            )
        if sizes_used(Graph((), (new.node,))):
            raise UnsupportedError(
                f"the buffer {name} would reveal the lengths of a batch: expected a model that "
                "keeps no counts of its inputs, got an update that depends on an axis that changes"
            )


def differentiated(
    model: Model,
    variables: Mapping[str, Tensor],
    privacy: Privacy | None = None,
    may_underflow: bool = False,
) -> Model:
    """Its outputs are `loss`, and `<name>_grad` for each of `variables`.

    Per example, the loss is the mean of the examples' own, and 0 for a batch of none. The gradients
    are stacked, or with `privacy` clipped and summed.

    Without a loss scale, cotangents are float32 instead of float16, unless they `may_underflow`.
    """
    loss, scale, wrt = model.outputs["loss"], scale_of(model), list(variables.values())
    seed = ops.ones_like(loss) if scale is None else scale.astype(loss.dtype)
    if scale is None and not may_underflow and passes_through_float16(model, variables):
        grads = float32_gradients([loss], [seed], wrt)
    else:
        grads = gradients([loss], [seed], wrt)
    if (examples := model.examples) is not None:
        # Inlined, the loss and the gradients share one forward pass.
        own, *nodes = inline_calls(Graph((), tuple(y.node for y in (loss, *grads)))).outputs
        loss = examples.stack(own).widened().sum() / sizes.maximum(examples.count, 1)
        loss = loss.astype(own.dtype)
        if privacy is None:
            grads = list(map(examples.stack, nodes))
        else:
            assert isinstance(examples, Examples)
            grads = clipped_sums(examples, list(map(Tensor, nodes)), privacy.max_grad_norm)
    by_name = {f"{name}_grad": grad for name, grad in zip(variables, grads, strict=True)}
    model = model.replace(outputs={"loss": loss, **by_name}, examples=None)
    if examples is None or privacy is None or privacy.seed is not None:
        return model
    return _drawing_in_secret(model, examples)


def float32_gradients(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], wrt: Sequence[Tensor]
) -> list[Tensor]:
    """As `gradients`, but each is rounded to its variable's type only at the end."""
    seeds = {placeholder("seed", x.shape, x.dtype).node: x.node for x in cotangents}
    grads = [x.node for x in gradients(outputs, list(map(Tensor, seeds)), wrt)]
    nodes = without_float16(grads, seeds)
    return [Tensor(y).astype(x.dtype) for x, y in zip(wrt, nodes, strict=True)]


def step_gradients(
    model: Model, weights: Mapping[str, Tensor], privacy: Privacy | None = None
) -> Model:
    """As `differentiated`, but at least in float32, and free of the loss scale if it holds one."""
    # A plain step that has no scale was asked not to scale.
    model = differentiated(model, weights, privacy, may_underflow=privacy is None)
    grads = {name: x.widened() for name, x in _gradients_of(model).items()}
    if (scale := scale_of(model)) is not None:
        grads = {name: x * (1 / scale) for name, x in grads.items()}
    return model.replace(outputs={**model.outputs, **grads})


def _drawing_in_secret(model: Model, examples: Vmap) -> Model:
    """Under a known key, one example more would give all later ones other masks."""
    if model.key is None:
        return model
    key = Variable.of("random_key", np.zeros(KEY_WORDS, INT64), Role.SECRET)
    swap = {examples.stack(model.key.node).node: example_keys(key.tensor, examples.count).node}
    outputs = swapped(model.outputs, swap)
    return model.replace(outputs=outputs, state={**model.state, RANDOM_KEY: key})


def noised(model: Model, privacy: Privacy | None) -> Model:
    """From sums of clipped gradients to noisy means. It holds a key, and counts its steps."""
    if privacy is None:
        return model
    assert privacy.expected_batch_size is not None
    key = Variable.of("noise_key", np.array(privacy.key()))
    if privacy.seed is None:
        key = key._replace(value=np.zeros_like(key.value), role=Role.SECRET)
    steps = Variable.of("private_steps", np.array(0))
    sums, deviation = _gradients_of(model), privacy.noise_multiplier * privacy.max_grad_norm
    noisy = with_noise(list(sums.values()), key.tensor, steps.tensor, deviation)
    scale = 1 / privacy.expected_batch_size
    grads = {name: x * scale for name, x in zip(sums, noisy, strict=True)}
    model = model.replace(outputs={**model.outputs, **grads}, privacy=privacy)
    return model.holding({NOISE_KEY: key, PRIVATE_STEPS: steps}, {PRIVATE_STEPS: steps.tensor + 1})


def updated(
    model: Model, optimizer: Optimizer, config: StepConfig, own: Collection[str] = ()
) -> Model:
    """The rest of a step, after `step_gradients`. Of the outputs, only the loss remains.

    `own` names the updates that layers with an optimizer of their own have made.
    """
    model = noised(model, config.privacy)
    grads = clipped = [x.widened() for x in _gradients_of(model).values()]
    if config.clip_grad_norm is not None and grads:
        clipped = ops.clip_by_global_norm(grads, config.clip_grad_norm)
    loss = {name: y for name, y in model.outputs.items() if name == "loss"}
    model = model.replace(outputs=loss, hyperparameters=optimizer.hyperparameters)
    if SCALE in model.state:
        return updated_if_finite(model, optimizer, grads, clipped, own)
    return model.holding(optimizer.state, optimizer.updates(clipped))


class SplitStep(NamedTuple):
    """The totals are state: `sum/<name>_grad` and `total/<number>`."""

    passes: list[Model]
    """Each runs on every micro-batch in turn, and returns its parts of some `total/`s, by name.

    The first also has the model's own outputs and updates. The last adds to the `sum/`s, from zero
    if `sum/is_first`.
    """
    closing: Model
    """From the totals, to the loss and the gradients that `updated` takes."""


def split_step(
    model: Model, joined: Joined, weights: Collection[str], once: Mapping[str, Tensor] | None = None
) -> SplitStep:
    """After `step_gradients`, for several batches. The updates in `once` wait for the closing."""
    sums, statistics = joined.named()
    totals = {name: Variable(x.total, None) for name, x in (sums | statistics).items()}
    is_first = Variable.of("is_first", np.array(True))

    def reading(outputs: Mapping[str, Tensor], updates: Mapping[str, Tensor]) -> Model:
        state = {**model.state, **totals, IS_FIRST: is_first}
        return Model(model.inputs, outputs, state, updates=updates).pruned()

    passes = []
    last = max((x.wait for x in (sums | statistics).values()), default=0)
    for wait in range(last + 1):
        outputs = {name: x.part for name, x in statistics.items() if x.wait == wait}
        updates = {}
        if wait == 0:
            own = {name: y for name, y in model.outputs.items() if name not in _gradients_of(model)}
            outputs, updates = own | outputs, dict(model.updates)
        if wait == last:
            updates |= {name: x.added(is_first.tensor) for name, x in sums.items()}
        passes.append(reading(outputs, updates))
    closing = reading(joined.outputs, once or {})
    inputs = {name: x for name, x in model.inputs.items() if x.node in closing.graph.nodes}
    state = {**closing.state, **_for_the_update(model, weights)}
    return SplitStep(passes, closing.replace(inputs=inputs, state=state))


def averaged(closing: Model, weights: Collection[str]) -> tuple[Model, Model]:
    """`closing` in two. Between them the processes add up their gradients, in the `sum/`s."""
    grads = {f"sum/{name}": grad for name, grad in _gradients_of(closing).items()}
    sums = {name: Variable(placeholder(name, x.shape, x.dtype), None) for name, x in grads.items()}
    share = Variable.of(SHARE, np.array(1.0))
    means = {
        n.removeprefix("sum/"): x * share.tensor.astype(x.dtype) for n, (x, *_) in sums.items()
    }
    state = {**sums, SHARE: share, **_for_the_update(closing, weights)}
    loss = {"loss": closing.outputs["loss"]}
    if SCALE in closing.state:  # The update's own loss is added to the averaged one.
        means["loss"] = ops.zeros((), loss["loss"].dtype)
    first = Model(closing.inputs, loss, sums | {**closing.state}, updates=grads)
    return first.holding({}, closing.updates), Model({}, means, state)


def _for_the_update(model: Model, weights: Collection[str]) -> dict[str, Variable]:
    scaling = [SCALE, GROWTH_TRACKER] if SCALE in model.state else []
    return {name: model.state[name] for name in (*weights, *scaling)}


def _gradients_of(model: Model) -> dict[str, Tensor]:
    return {name: y for name, y in model.outputs.items() if name.endswith("_grad")}
