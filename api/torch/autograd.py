"""Routines as steps of torch's autograd.

A routine's backward pass is another routine, called in the same way, so every order works.

Ordinary tensors go straight to the kernels. Whatever records or intercepts operators
(`torch.compile`, `torch.export`, tensor subclasses, dispatch modes) instead sees one custom
operator, `pullback::call`, whose first argument names the routine.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from pullback.backends.runtime import strides
from pullback.compiler.jit.dispatcher import Layouts, Routine, bind_names
from pullback.compiler.jit.names import dispatcher_named, name_of
from pullback.ir import Size, sizes
from pullback.torch import half_precision, tensors

Gradients = Sequence[torch.Tensor | None]

_ORDINARY = frozenset([torch.Tensor, torch.nn.Parameter])


def call(
    routine: Routine, inputs: Sequence[torch.Tensor], layouts: Layouts
) -> Sequence[torch.Tensor]:
    """The routine's results, each in its given layout and each with a gradient function."""
    if not is_intercepted(inputs):
        return call_directly(routine, inputs, layouts)
    results: Sequence[torch.Tensor]
    results = _call(name_of(routine), list(inputs), list(itertools.chain(*layouts)))
    return results


def call_directly(
    routine: Routine, inputs: Sequence[torch.Tensor], layouts: Layouts
) -> Sequence[torch.Tensor]:
    if _is_watched():
        results: Sequence[torch.Tensor] = _Direct.apply(routine, layouts, *inputs)
        return results
    return tensors.run(routine, inputs, layouts)


def _is_watched() -> bool:
    """Whether autograd of any kind may want to know of a call. A plain backward pass does not."""
    return (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def are_ordinary(inputs: Sequence[Any]) -> bool:
    """Whether kernels can take them as they are, with nothing in between."""
    return not (
        is_intercepted(inputs)
        or torch._C._is_torch_function_mode_enabled()
        or half_precision.are_among(inputs)
    )


def is_intercepted(inputs: Sequence[torch.Tensor]) -> bool:
    """Whether something stands between torch's operators and the tensors' memory."""
    return torch._C._len_torch_dispatch_stack() > 0 or not _ORDINARY.issuperset(map(type, inputs))


def as_modes_see_them(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """A torch function mode may put other tensors in their place, but only in torch's functions."""
    return [x[...] for x in inputs] if torch._C._is_torch_function_mode_enabled() else inputs


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routine: Routine, layouts: Layouts, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        _remember(ctx, routine, inputs, ctx.needs_input_grad[2:])
        return tuple(tensors.run(routine, inputs, layouts))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        return None, None, *_pull_back(ctx, grads)


def _remember(
    ctx: Any, routine: Routine, inputs: Sequence[torch.Tensor], needs_grad: Sequence[bool]
) -> None:
    if any(needs_grad):
        ctx.routine = routine
        ctx.wanted = tuple([i for i, needed in enumerate(needs_grad) if needed])
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)


def _pull_back(ctx: Any, grads: Gradients) -> Gradients:
    inputs = ctx.saved_tensors
    given = {i: grad for i, grad in enumerate(grads) if grad is not None}
    adjoint = ctx.routine.adjoint(ctx.wanted, tuple(given))
    found: dict[int, torch.Tensor] = {}
    if adjoint.reached:
        arguments = [*(inputs[i] for i in adjoint.saved), *given.values()]
        # In the input's own layout, autograd takes a gradient over without copying it.
        layouts = tuple([tensors.layout_of(inputs[i]) for i in adjoint.reached])
        found = dict(zip(adjoint.reached, call(adjoint.routine, arguments, layouts), strict=True))
    return [found.get(i) for i in range(len(inputs))]


routine_named = dispatcher_named


def _unpack(routine: Routine, axes: Sequence[int]) -> Layouts:
    supply = iter(axes)
    return tuple(tuple(itertools.islice(supply, y.type.rank)) for y in routine.graph.outputs)


@torch.library.custom_op("pullback::call", mutates_args=())
def _call(name: str, inputs: list[torch.Tensor], layouts: list[int]) -> list[torch.Tensor]:
    routine = routine_named(name)
    return tensors.run(routine, inputs, _unpack(routine, layouts))


@_call.register_fake
def _without_data(name: str, inputs: list[torch.Tensor], layouts: list[int]) -> list[torch.Tensor]:
    routine = routine_named(name)
    bound = bind_names(routine.graph, [x.shape for x in inputs])
    device = tensors.device_of(zip(routine.labels, inputs, strict=True))
    results = []
    for y, layout in zip(routine.graph.outputs, _unpack(routine, layouts), strict=True):
        shape = [_evaluate(size, bound) for size in y.shape]
        steps = strides.dense_strides(shape, layout)
        dtype = tensors.TORCH_DTYPES[y.dtype]
        results.append(inputs[0].new_empty_strided(shape, steps, dtype=dtype, device=device))
    return results


def _evaluate(size: Size, bound: Mapping[str, Any]) -> Any:
    """As `sizes.evaluate`, but torch's symbolic integers stay symbolic."""
    total = 0
    for monomial, term in sizes.terms_of(size).items():
        for atom in monomial:
            match atom:
                case sizes.Name(text):
                    term = term * bound[text]
                case sizes.Quotient(dividend, divisor):
                    term = term * (_evaluate(dividend, bound) // _evaluate(divisor, bound))
                case sizes.Extremum(kind, left, right):
                    pick: Any = torch.sym_min if kind == "min" else torch.sym_max
                    term = term * pick(_evaluate(left, bound), _evaluate(right, bound))
        total = total + term
    return total


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    name, arguments, _ = inputs
    _remember(ctx, routine_named(name), arguments, [x.requires_grad for x in arguments])


def _backward(ctx: Any, grads: Gradients) -> tuple[Any, ...]:
    # torch takes an empty list of integers for a list of tensors, and expects one back.
    return None, _pull_back(ctx, grads), [] if ctx.needs_input_grad[2] == [] else None


_call.register_autograd(_backward, setup_context=_set_up)
