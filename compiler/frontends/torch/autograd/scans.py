"""torch's `scan`, `associative_scan` and `map`, whose bodies are traced like any other Python.

The body runs once, between operators whose rule makes a loop of the nodes that lie between them:

    scan(f, init, xs)   ->   c = turn(init);  x = turn(xs[0]);  scan(f(c, x), [c, x], init, xs)
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.autograd.marks import mark
from pullback.compiler.frontends.torch.autograd.recorder import Recorder
from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.loops import Tensors, define, following
from pullback.ir.errors import UnsupportedError

_scan, _associative, _map, _utils = (
    importlib.import_module(f"torch._higher_order_ops.{name}")
    for name in ("scan", "associative_scan", "map", "utils")
)
_TO_DYNAMO = "_maybe_compile_and_run_fn"


def _refuse_real_data(*_: object) -> NoReturn:
    raise UnsupportedError(
        f"cannot compile Python that needs a value in or after a scan, in {current_place()}"
    )


def _fake_scan(results: Tensors, turns: Tensors, init: Tensors, xs: Tensors) -> Tensors:
    shapes = [x.shape for x in init] + [(xs[0].shape[0], *y.shape) for y in results[len(init) :]]
    pairs = zip(results, shapes, strict=True)
    return [following([*results, *init, *xs], y, shape) for y, shape in pairs]


# With `steps` beside it, the tracer does not take the turn of a constant for a constant.
define(
    "turn",
    "(Tensor x, Tensor steps) -> Tensor",
    _refuse_real_data,
    lambda x, steps: following([x], x, x.shape),
)
define(
    "scan",
    "(Tensor[] results, Tensor[] turns, Tensor[] init, Tensor[] xs) -> Tensor[]",
    _refuse_real_data,
    _fake_scan,
)


class Scans:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        for module in (_scan, _associative, _utils):
            if hasattr(module, _TO_DYNAMO):
                recorder.divert(module, _TO_DYNAMO, lambda run, *args: run(*args))
        recorder.divert(type(_scan.scan_op), "__call__", self._scan)
        recorder.divert(type(_associative.associative_scan_op), "__call__", self._associative_scan)
        recorder.divert(type(_map.map_impl), "__call__", self._map)

    def _scan(
        self, _: object, body: Callable[..., Any], init: Tensors, xs: Tensors, *rest: Any, **__: Any
    ) -> Any:
        (others,) = rest
        is_enabled, steps = torch.is_grad_enabled(), torch.arange(xs[0].shape[0])
        # The sum is never computed. It gives a slice its type, even if there is none.
        likes = [*init, *(x.sum(0, dtype=x.dtype) for x in (*xs, steps))]
        *turns, step = (torch.ops.pullback.turn(x, steps) for x in likes)
        for carry in turns[: len(init)]:
            if is_enabled and carry.is_floating_point() and not carry.requires_grad:
                carry.requires_grad_()  # Later ones may need a gradient, where the first does not.
        mark("loop", 0, [step])
        self._recorder.vmaps += 1
        try:
            with _Writes() as writes:
                leaves, structure = pytree.tree_flatten(body(*turns, *others))
        finally:
            self._recorder.vmaps -= 1
        mark("looped")
        if writes.reach_outside():
            self._recorder.refuse("a scan whose body writes to a tensor that it has not made")
        results = [y for y in leaves if y is not None]
        found = iter(torch.ops.pullback.scan(results, [*turns, step], list(init), [*xs, steps]))
        return structure.unflatten([None if y is None else next(found) for y in leaves])

    def _associative_scan(
        self, _: object, combine: Callable[..., Any], xs: Tensors, additional_inputs: Sequence[Any]
    ) -> Any:
        structures = []

        def body(*arguments: Any) -> Any:
            totals, structure = pytree.tree_flatten(combine(*arguments))
            structures.append(structure)
            return totals, totals

        _, later = self._scan(_, body, [x[0] for x in xs], [x[1:] for x in xs], additional_inputs)
        pairs = zip(xs, later, strict=True)
        return structures[0].unflatten([torch.cat([x[:1], y]) for x, y in pairs])

    def _map(self, _: object, body: Callable[..., Any], xs: Tensors, others: Sequence[Any]) -> Any:
        return self._scan(_, body, [], xs, others)


class _Writes(TorchFunctionMode):
    """Notes the version of each tensor that the code within takes, and has not made."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for x in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
            if id(x) not in self._made:
                self._versions.setdefault(id(x), (x, x._version))
        result = func(*args, **(kwargs or {}))
        self._made |= {id(y): y for y in pytree.tree_leaves(result)}
        return result

    def reach_outside(self) -> bool:
        return any(x._version != version for x, version in self._versions.values())
