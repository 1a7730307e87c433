"""The operators of `ai.onnx.preview.training`. Their formulas are not quite torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import aligned
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Tensor, placeholder
from pullback.ir.errors import ArgumentError
from pullback.ir.graph import replace
from pullback.ops.optimizers import with_decay

DOMAIN = "ai.onnx.preview.training"


@rule(f"{DOMAIN}.Gradient")
def _gradient(
    *point: Tensor, xs: Sequence[str], y: str, zs: Sequence[str] = (), site: Site
) -> list[Tensor]:
    """The graph from `xs` and `zs` to `y` is a function, differentiated at the node's inputs."""
    if len(point) != len(xs) + len(zs):
        raise ArgumentError(f"expected an input for each of {[*xs, *zs]}, got {len(point)}")
    free = {name: placeholder(name, x.shape, x.dtype) for name, x in zip(xs, point, strict=False)}
    # What `zs` stands for may itself depend on `xs`, but not on their placeholders.
    value = site.recompute(y, free | dict(zip(zs, point[len(xs) :], strict=True)))
    grads = gradients([value], [ops.ones_like(value)], list(free.values()))
    actual = {x.node: at.node for x, at in zip(free.values(), point, strict=False)}
    return list(map(Tensor, replace([grad.node for grad in grads], actual)))


def _momentum(
    rate: Tensor, step: Tensor, tensors: list[Tensor], alpha: float, beta: float, mode: str
) -> list[Tensor]:
    x, grad, velocity = tensors
    velocity = alpha * velocity + ops.where(step > 0, beta * grad, grad)
    direction = choose("mode", mode, {"standard": velocity, "nesterov": grad + alpha * velocity})
    return [x - rate.astype(x.dtype) * direction, velocity]


def _adagrad(
    rate: Tensor, step: Tensor, tensors: list[Tensor], decay_factor: float, epsilon: float
) -> list[Tensor]:
    x, grad, squares = tensors
    squares = squares + grad * grad
    decayed = rate.astype(x.dtype) / (1 + step.astype(x.dtype) * decay_factor)
    return [x - decayed * grad / (ops.sqrt(squares) + epsilon), squares]


def _adam(
    rate: Tensor, step: Tensor, tensors: list[Tensor], alpha: float, beta: float, **rest: float
) -> list[Tensor]:
    (x, grad, mean, square), count = tensors, step.astype("float64")
    unbiased = rate * ops.where(step > 0, ops.sqrt(1 - beta**count) / (1 - alpha**count), 1)
    mean = alpha * mean + (1 - alpha) * grad
    square = beta * square + (1 - beta) * grad * grad
    x = x - unbiased.astype(x.dtype) * mean / (ops.sqrt(square) + rest["epsilon"])
    return [(1 - rest["norm_coefficient_post"]) * x, mean, square]


# Each with how many tensors it takes for one parameter.
_UPDATES = {"Momentum": (_momentum, 3), "Adagrad": (_adagrad, 3), "Adam": (_adam, 4)}


@rule({f"{DOMAIN}.{name}": entry for name, entry in _UPDATES.items()}, settings="rate")
def _optimizer(
    entry: tuple[Callable[..., list[Tensor]], int],
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    norm_coefficient: float,
    **options: object,
) -> list[Tensor]:
    """Inputs and outputs list all parameters, then all of the next kind, and so on."""
    update, kinds = entry
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise ArgumentError(f"expected {kinds} tensors for each parameter, got {len(tensors)}")
    results = []
    for x, grad, *state in (aligned(*tensors[i::count]) for i in range(count)):
        decayed = with_decay(grad, x, norm_coefficient)
        results.append(update(rate, step, [x, decayed, *state], **options))
    return list(chain(*zip(*results, strict=True)))
