"""`vmap`, with JAX's conventions. Like `grad`, it works on arrays and within a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pullback import ops
from pullback.compiler.jit.arguments import is_tensor, split
from pullback.compiler.jit.derivatives import Trace, to_traced
from pullback.compiler.transforms.vmap import Vmap
from pullback.function import JitFunction
from pullback.ir import Tensor, trees
from pullback.ir.errors import ArgumentError, ShapeError


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`function` for each position along an axis of its arguments, with the results stacked.

    `in_axes` is an axis or None for all positional arguments, or a tuple with an entry for each,
    which may be nested as the argument is. None passes a tensor whole. Keyword arguments are mapped
    along their first axis. `out_axes` says in the same way where the results get the axis.
    """
    if not callable(function):
        raise ArgumentError(f"vmap: expected a function, got {function!r}")

    @functools.wraps(function, updated=())
    def symbolic(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        axes = [*_spread("in_axes", in_axes, args), *_spread("in_axes", 0, kwargs)]
        labels = trees.flatten(args)[1].paths("argument") + trees.flatten(kwargs)[1].paths("")
        stacks = {
            i: _moved("in_axes", labels[i], leaf, axis)
            for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and leaf is not None
        }
        if len(counts := {x.shape[0] for x in stacks.values()}) != 1:
            got = ", ".join(f"{x.shape[0]} in {labels[i]}" for i, x in stacks.items())
            raise ShapeError(f"vmap: expected mapped axes of one length, got {got or 'none'}")

        def one(tensors: Any) -> Any:
            given = dict(zip(stacks, tensors, strict=True))
            own, keywords = structure.build(given.get(i, x) for i, x in enumerate(leaves))
            return function(*own, **keywords)

        trace = Trace(one, {f"x{i}": x.type.with_shape(x.shape[1:]) for i, x in stacks.items()})
        pairs = zip(trace.inputs, stacks.values(), strict=True)
        examples = Vmap(counts.pop(), {x.node: stack for x, stack in pairs})
        return _placed(examples, trace.results.fill(trace.outputs), out_axes)

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return JitFunction(symbolic)(*args, **kwargs)

    return mapped


def _placed(examples: Vmap, results: Any, out_axes: Any) -> Any:
    axes = _spread("out_axes", out_axes, results)
    axes = [axis for x, axis in zip(trees.flatten(results)[0], axes, strict=True) if is_tensor(x)]
    tensors, template = split(results, is_tensor)
    placed = []
    for y, axis, label in zip(tensors, axes, template.paths("result"), strict=True):
        if axis is None and examples.varies(y.node):
            raise ArgumentError(
                f"vmap: expected an axis in out_axes for {label}, which differs along the mapped "
                "axis; got None"
            )
        if axis is not None:
            _require_axis("out_axes", label, stack := examples.stack(y.node), axis)
            y = ops.moveaxis(stack, 0, axis)
        placed.append(y)
    return template.fill(placed)


def _spread(option: str, axes: Any, tree: Any) -> list[int | None]:
    """The axis of each leaf of `tree`, of which `axes` has the outer containers."""
    if axes is None or type(axes) is int:
        return [axes] * len(trees.flatten(tree)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(axes[key], item) for key, item in tree.items()]
    elif all(isinstance(x, tuple | list) for x in (axes, tree)) and len(axes) == len(tree):
        pairs = list(zip(axes, tree, strict=True))
    else:
        raise ArgumentError(
            f"vmap: expected {option} to be an int, None, or those nested like {tree!r}; "
            f"got {axes!r}"
        )
    return [axis for pair in pairs for axis in _spread(option, *pair)]


def _moved(option: str, label: str, leaf: Any, axis: int) -> Tensor:
    if not is_tensor(leaf):
        raise ArgumentError(
            f"vmap: expected a tensor to map as {label}, or None in {option}; got {leaf!r}"
        )
    _require_axis(option, label, x := to_traced(leaf), axis)
    return ops.moveaxis(x, axis, 0)


def _require_axis(option: str, label: str, x: Tensor, axis: int) -> None:
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            f"vmap: expected {option} to name an axis of {label}, a {x.type}; got {axis}"
        )
