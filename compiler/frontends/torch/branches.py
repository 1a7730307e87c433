"""Python that branches on a tensor's value: assume the way that the batch at hand takes, and check.

    if mask.any():          ->      check(any(mask) == True)
        x = x * mask                x = x * mask

Checks precede every write, so a batch that goes another way has changed nothing. The failed check
tells which way that is, and the step is traced again.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import walk_stack
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from pullback import ops
from pullback.compiler.frontends.torch.data_calls import DATA_CALLS, with_signed_bases
from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.recording import SYMBOLIC, patched, unwatched
from pullback.compiler.frontends.torch.watching import Twins
from pullback.ir import Tensor, as_tensor
from pullback.ir.errors import BranchError, OutOfRangeError

Tensors: TypeAlias = Sequence[torch.Tensor]

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


class Branch(NamedTuple):
    place: str
    visit: int
    """Counted from 1, since a line may run many times."""

    def message(self, outcome: int) -> str:
        again = f" (visit {self.visit})" if self.visit > 1 else ""
        return (
            f"the model branches on a tensor's value, in {self.place}{again}: "
            f"expected {outcome}, as when it was traced"
        )


Outcomes: TypeAlias = Mapping[Branch, int]
"""In the order in which they were met: a condition's truth, or a number that Python has needed."""


class Branches(TorchFunctionMode):
    """Those of one trace. They go as `known` says, and otherwise as the real batch does.

    If it `assumes_integers`, it also assumes each one that Python takes from a tensor.
    """

    def __init__(
        self, known: Outcomes, real_batch: Callable[[], Tensors], assumes_integers: bool
    ) -> None:
        super().__init__()
        self._assumes_integers, self.has_integers = assumes_integers, False
        self.outcomes: dict[Branch, int] = {}
        self._known, self._real_batch = known, real_batch
        self._conditions: dict[Branch, Any] = {}
        self._visits: Counter[str] = Counter()

    @contextlib.contextmanager
    def deciding(self, batch: Sequence[Any], twins: Twins) -> Iterator[None]:
        shape_env = batch[0].fake_mode.shape_env
        evaluate = shape_env.evaluate_sym_node
        self._probe = probe = _Probe(batch, self._real_batch, twins)
        decided: dict[Any, int] = {}

        def decide(number: Any, *args: Any, **kwargs: Any) -> Any:
            if number.expr not in decided:
                try:
                    return evaluate(number, *args, **kwargs)
                except GuardOnDataDependentSymNode:
                    # The cache of fake tensors only tries whether it could store one.
                    if any(x.f_code.co_name == "_make_cache_entry" for x, _ in walk_stack(None)):
                        raise
                    # A float would be another one at every call.
                    if number.pytype is float or (outcome := self._decide(number, probe)) is None:
                        raise
                    decided[number.expr] = outcome
            return sympy.sympify(decided[number.expr])

        shape_env.evaluate_sym_node = decide
        try:
            with self, with_signed_bases(), _branching_on_floats():
                yield
        finally:
            del shape_env.evaluate_sym_node, self._probe
        needed = {symbol for x in self._conditions.values() for symbol in x.expr.free_symbols}
        for number in probe.numbers:
            if number.node.expr.free_symbols & needed:
                torch.scalar_tensor(number)  # torch.export drops a number that nothing reads.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = _COMPARISONS.get(func, DATA_CALLS.get(func, func))(*args, **(kwargs or {}))
        if func in (torch.Tensor.item, torch.Tensor.tolist):
            self.has_integers |= torch.SymInt in map(type, pytree.tree_leaves(result))
            if self._assumes_integers:
                return pytree.tree_map_only(torch.SymInt, int, result)
        return result

    def peek(self, x: torch.Tensor) -> torch.Tensor | None:
        """For the text of an error that the model raises after a branch."""
        return self._probe.tensor_of(x) if self.outcomes else None

    def held(self, value_of: Callable[[Any], Tensor]) -> Tensor | None:
        """True, or the first assumption that fails raises. `value_of` translates sympy."""
        held = None
        for branch, outcome in self.outcomes.items():
            value = value_of(self._conditions[branch].expr)
            # Each check follows the one before, and so is reported after it.
            ok = (value == outcome) & (as_tensor(True) if held is None else held)
            held = ops.check(value, ok, branch.message(outcome), BranchError) == outcome
        return held

    def _decide(self, number: Any, probe: _Probe) -> int | None:
        self._visits[place := current_place()] += 1
        branch = Branch(place, self._visits[place])
        if (outcome := self._known.get(branch)) is None:
            with unwatched():
                outcome = probe.value_of(number)
        if outcome is not None:
            self.outcomes[branch], self._conditions[branch] = outcome, number
        return outcome


def corrected(assumed: Outcomes, error: BranchError) -> dict[Branch, int]:
    """What a failed check proves about the batch: all before it held."""
    known: dict[Branch, int] = {}
    for branch, outcome in assumed.items():
        if branch.message(outcome) == error.assumption:
            return {**known, branch: type(outcome)(error.value)}
        known[branch] = outcome
    raise error


def _branching_on_floats() -> contextlib.AbstractContextManager[None]:
    """torch.export drops a `torch._check` of a float, so that becomes a branch."""
    defer = SymNode.expect_true

    def expect(condition: SymNode, file: str, line: int) -> bool:
        is_whole = all(symbol.is_integer for symbol in condition.expr.free_symbols)
        return defer(condition, file, line) if is_whole else condition.guard_bool(file, line)

    return patched(SymNode, "expect_true", expect)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


# Fake tensors have no symbol for the results of these.
_COMPARISONS: dict[object, Callable[..., bool]] = {
    torch.equal: _equal,
    torch.Tensor.equal: _equal,
    torch.allclose: _allclose,
    torch.Tensor.allclose: _allclose,
    torch.is_nonzero: bool,
    torch.Tensor.is_nonzero: bool,
}


class _Probe:
    """Runs the trace so far in eager torch, on copies. It only picks the way to go on."""

    def __init__(self, batch: Tensors, real_batch: Callable[[], Tensors], twins: Twins) -> None:
        mode: Any = get_proxy_mode()
        self._tracer, self._real_batch = mode.tracer, real_batch
        self._batch = [get_proxy_slot(x, mode.tracer).proxy.node for x in batch]
        slots = [(get_proxy_slot(fake, mode.tracer, None), x) for fake, x in twins]
        self._real = {slot.proxy.node: x for slot, x in slots if slot is not None}
        self._values: dict[Node, Any] = {}
        self._symbols: dict[Any, Any] = {}

    @property
    def numbers(self) -> list[Any]:
        """The symbolic ones that the trace has taken from tensors."""
        items = (x.meta.get("val") for x in self._tracer.graph.nodes if x.target in _ITEMS)
        return [x for x in items if isinstance(x, SYMBOLIC)]

    def value_of(self, number: Any) -> int | None:
        """None if it is about a size within an operator that is still being traced."""
        self._run_for_real()
        value = number.expr.xreplace(self._symbols)
        return None if value.free_symbols else number.pytype(value)

    def tensor_of(self, x: torch.Tensor) -> torch.Tensor | None:
        """None after a random draw, since the step's own would be another."""
        tags = (getattr(node.target, "tags", ()) for node in self._tracer.graph.nodes)
        if any(torch.Tag.nondeterministic_seeded in own for own in tags):
            return None
        self._run_for_real()
        return self._values.get(get_proxy_slot(x, self._tracer).proxy.node)

    def _run_for_real(self) -> None:
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.random.fork_rng([]),
            torch.no_grad(),
            torch._C._PreserveDispatchKeyGuard(),
            torch._C._DisableAutocast(),  # Its casts are in the trace.
        ):
            torch._C._set_meta_in_tls_dispatch_include(False)  # A fake kernel may be what asks.
            self._catch_up()

    def _catch_up(self) -> None:
        if not self._values:
            self._real |= zip(self._batch, self._real_batch(), strict=True)
        for node in list(self._tracer.graph.nodes)[len(self._values) :]:
            value, fake = self._run(node), node.meta.get("val")
            are_tensors = (
                torch.is_tensor(fake) and torch.is_tensor(value) and fake.ndim == value.ndim
            )
            # Within an operator, autocast may have changed the result's dtype.
            self._values[node] = value.to(fake.dtype) if are_tensors else value
            pairs = zip(fake.shape, value.shape, strict=True) if are_tensors else [(fake, value)]
            for symbolic, real in pairs:
                if isinstance(symbolic, SYMBOLIC):
                    self._bind(symbolic.node.expr, real)

    def _run(self, node: Node) -> Any:
        if node.op != "call_function":
            x = getattr(self._tracer.root, str(node.target)) if node.op == "get_attr" else None
            x = self._real.get(node, x)
            return x.detach().clone() if isinstance(x, torch.Tensor) else x
        function: Any = node.target
        if not (
            function._schema.returns if isinstance(function, OpOverload) else "val" in node.meta
        ):
            return None  # an assertion, or a change of mode
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        try:
            return function(*args, **kwargs)
        except IndexError as error:
            raise OutOfRangeError(f"{error}, before the branch in {current_place()}") from None

    def _bind(self, expr: Any, value: float) -> None:
        if isinstance(expr, sympy.Eq) and expr.rhs == 1:  # how torch writes a bool's item
            expr, value = expr.lhs, int(value)
        if expr.is_Symbol:
            self._symbols.setdefault(expr, sympy.sympify(value))
