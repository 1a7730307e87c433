"""The operators of `ai.onnx.preview.training`. Their formulas are not quite torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import aligned
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Tensor, placeholder
from pullback.ir.errors import ArgumentError
from pullback.ir.graph import replace
from pullback.ops.optimizers import with_decay

if TYPE_CHECKING:
    from pullback.compiler.frontends.onnx.translate import Site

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


def _each(
    update: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], kinds: int
) -> list[Tensor]:
    """Inputs and outputs list all parameters, then all of the next kind, and so on."""
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise ArgumentError(f"expected {kinds} tensors for each parameter, got {len(tensors)}")
    results = [update(*aligned(*tensors[i::count])) for i in range(count)]
    return list(chain(*zip(*results, strict=True)))


@rule(f"{DOMAIN}.Momentum", settings="rate")
def _momentum(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    if mode not in ("standard", "nesterov"):
        raise ArgumentError(f"expected the mode standard or nesterov, got {mode}")

    def update(x: Tensor, grad: Tensor, velocity: Tensor) -> list[Tensor]:
        grad = with_decay(grad, x, norm_coefficient)
        velocity = alpha * velocity + ops.where(step > 0, beta * grad, grad)
        direction = grad + alpha * velocity if mode == "nesterov" else velocity
        return [x - rate.astype(x.dtype) * direction, velocity]

    return _each(update, tensors, 3)


@rule(f"{DOMAIN}.Adagrad", settings="rate")
def _adagrad(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> list[Tensor]:
    def update(x: Tensor, grad: Tensor, squares: Tensor) -> list[Tensor]:
        grad = with_decay(grad, x, norm_coefficient)
        squares = squares + grad * grad
        decayed = rate.astype(x.dtype) / (1 + step.astype(x.dtype) * decay_factor)
        return [x - decayed * grad / (ops.sqrt(squares) + epsilon), squares]

    return _each(update, tensors, 3)


@rule(f"{DOMAIN}.Adam", settings="rate")
def _adam(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Tensor]:
    count = step.astype("float64")
    unbiased = rate * ops.where(step > 0, ops.sqrt(1 - beta**count) / (1 - alpha**count), 1)

    def update(x: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> list[Tensor]:
        grad = with_decay(grad, x, norm_coefficient)
        mean = alpha * mean + (1 - alpha) * grad
        square = beta * square + (1 - beta) * grad * grad
        x = x - unbiased.astype(x.dtype) * mean / (ops.sqrt(square) + epsilon)
        return [(1 - norm_coefficient_post) * x, mean, square]

    return _each(update, tensors, 4)
