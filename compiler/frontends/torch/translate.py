"""From an exported aten graph to the IR.

The graph is read as torch recorded it, with its in-place operators, views and `no_grad` blocks:
`run_decompositions` would erase what they mean for gradients. An operator without a rule is
expanded only if torch defines it as a composition of others. Autograd differentiates that same
composition, so the gradient cannot change.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from pullback import ir
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Alias, Reassigned, Storage, View
from pullback.compiler.frontends.torch.autograd.graph import AutogradGraph
from pullback.compiler.frontends.torch.autograd.marks import MARK
from pullback.compiler.frontends.torch.expansion import expand
from pullback.compiler.frontends.torch.from_data import FromData
from pullback.compiler.frontends.torch.halves import in_float32
from pullback.compiler.frontends.torch.locations import module_of, place_of
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.frontends.torch.pairs import has_complex, on_pairs
from pullback.compiler.frontends.torch.rules import RULES, Mutation
from pullback.compiler.frontends.torch.rules.complex import COMPLEX_RULES
from pullback.compiler.frontends.torch.rules.table import Rule
from pullback.compiler.frontends.torch.symbols import Symbols, as_inferred, number_of, type_of
from pullback.ir import Tensor, as_tensor, placeholder
from pullback.ir.errors import LimitError, PullbackError, UnsupportedError
from pullback.ir.graph import attributed_to
from pullback.ir.types import kind

# What these assert about sizes is among the trace's guards, and about dtypes in its types.
_ASSERTIONS = {
    "aten::_assert_tensor_metadata",
    "aten::sym_constrain_range_for_size",
}
_OVERWRITING = re.compile("aten::(copy|fill|zero|eq|ne|lt|le|gt|ge)_")
_MODULAR = re.compile(r"aten::(add|r?sub|mul|clamp|\w*fill|full(_like)?|scatter|scalar_tensor)_?")
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


@dataclass(frozen=True)
class _Unknown:
    """Stands for the result of a refused operator, so that the search for others can go on."""

    reason: str | None = None


class Translator:
    def __init__(
        self,
        symbols: Symbols,
        trainable: Collection[ir.Node],
        refusals: Refusals,
        grad_enabled: bool = True,
    ) -> None:
        self.data = FromData(symbols)
        """All results must go through its `finish`."""
        self._refusals = refusals
        self._autograd = AutogradGraph(trainable, refusals, grad_enabled)
        self._expansions: dict[str, GraphModule] = {}
        self._given: set[Storage] = set()
        self._reassigned = Reassigned()
        self._autocast: torch.dtype | None = None
        self.key = placeholder("random_key", (), "int64")
        """All random numbers follow from it."""

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        """The module's results."""
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        kinds = {x.args[0] for g in graphs for x in g.find_nodes(op="call_function", target=MARK)}
        self._autograd.tells_tensors_apart = not kinds.isdisjoint(["gradients", "hook"])
        self._autograd.note(arguments)
        self._given |= {x.storage for x in arguments if isinstance(x, Storage | View)}
        results = self._run(module, arguments)
        read = pytree.tree_leaves((list(arguments), results, self._reassigned.aliases))
        self._autograd.finish(read, self.data.checks)
        return self._reassigned.settle(arguments, results, self._refusals)

    def _run(self, module: GraphModule, arguments: Sequence[Any], within: str = "") -> Any:
        """`within` is the place of the operator that the module expands."""
        *nodes, output = module.graph.nodes
        values: dict[Node, Any] = dict(zip(nodes, arguments, strict=False))
        for node in nodes[len(arguments) :]:
            place = within or place_of(node)
            self._refusals.step = node.meta.get("step", self._refusals.step)
            try:
                with attributed_to("" if within else module_of(node)):
                    values[node] = self._evaluate(module, node, values, place)
            except LimitError as error:
                raise error if within else LimitError(f"{error}, in {place}") from None
            except UnsupportedError as error:
                name = "" if node.target is MARK else _name(node)
                self._refusals.add(f"{name} {error}".strip(), place)
                values[node] = self._stand_in(node)
            except PullbackError as error:
                raise error if within else type(error)(f"{error}\n  in {place}") from None
            _note_examples(values[node], node.meta.get("val"))
            if not within:
                self._autograd.note(values[node])
        return map_arg(output.args[0], values.__getitem__)

    def _evaluate(self, module: GraphModule, node: Node, values: dict[Node, Any], at: str) -> Any:
        args: Any
        kwargs: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        fake, op = node.meta.get("val"), node.target
        if node.op == "get_attr":
            return _attribute(getattr(module, str(op)))
        if op is operator.getitem:
            return self._item(node, *args)
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._with_grad_mode(*args)
        if op is torch._C._set_grad_enabled:
            (self._autograd.is_enabled,) = args
            return None
        if op is MARK and args[0] == "assign":
            return self._reassigned.add(args[2][0], args[3][0], at)
        if op is MARK:
            return self._mark(*args)
        if op is torch.ops.higher_order.wrap_with_autocast:
            return self._with_autocast(args[1] if args[2] else None, *args[4:])
        if node.meta.get("unbacked_bindings"):
            # Of `x[mask]`, only the mask decides the size.
            deciding = args[1:] if op is torch.ops.aten.index.Tensor else args
            self._autograd.require_known(pytree.tree_leaves((deciding, kwargs)))
        if op in _ITEMS:
            if not isinstance(args[0], _Unknown):
                self.data.define_item(fake, args[0].read(), at)
            return self.number(fake)
        if op is torch.ops.aten._assert_scalar.default:
            return self.data.require(map_arg(node.args, lambda x: x.meta["val"])[0], at)
        if getattr(op, "overloadpacket", None) is torch.ops.aten._assert_async:
            return self.data.require_true(args[0].read(), [*args, "expected true"][1], at)
        is_number = isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
        if is_number and (not isinstance(op, OpOverload) or op._name.startswith("aten::sym_")):
            return self.number(fake)
        if not isinstance(op, OpOverload):
            raise UnsupportedError
        if op._name in _ASSERTIONS:
            return None
        twin = _without_out(op)
        examples = _by_name(twin, *map_arg((node.args, node.kwargs), lambda x: x.meta.get("val")))
        is_complex = has_complex([*examples.values(), fake])
        rule = (COMPLEX_RULES if is_complex else RULES).get(_pure_name(twin))
        if rule is None and not op._can_decompose():
            raise UnsupportedError("of complex numbers" if is_complex else "")
        leaves = pytree.tree_leaves((args, kwargs))
        if unknown := [leaf for leaf in leaves if isinstance(leaf, _Unknown)]:
            if reasons := [leaf.reason for leaf in unknown if leaf.reason]:
                raise UnsupportedError(reasons[0])
            return self._stand_in(node)
        if rule is None:
            expansion = expand(op, node, self._expansions, self._autocast)
            sources = [values[source] for source in node.all_input_nodes]
            return self.data.expanding(lambda: self._run(expansion, sources, at), fake, at)
        given = _by_name(twin, args, kwargs)
        self.data.prepare(_pure_name(twin), given, examples, fake, at)
        if op is torch.ops.aten.as_strided.default:
            given |= self._memory(given, examples["self"])
        if is_complex:
            rule = on_pairs(rule, list(map(examples.get, given)), fake)
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            rule = in_float32(_pure_name(twin), rule, self._autocast is not None)
        if twin is op:
            return self._apply(op, rule, given, self._types(fake))
        destination, type = kwargs["out"], self._types(fake)
        if destination.read().type != type:
            raise UnsupportedError("that resizes its out= tensor")
        self._write(destination, self._apply(twin, rule, given, type).read())
        return destination

    def _apply(self, op: OpOverload, rule: Rule, arguments: dict[str, Any], out: Any) -> Any:
        if is_random := torch.Tag.nondeterministic_seeded in op.tags:
            if arguments.get("generator") is not None:
                raise UnsupportedError("with a generator of its own")
            rule = functools.partial(rule, self._autograd.next_key(self.key))
        first, *rest = _wrapped_around(op, arguments, out)
        is_in_place = _pure_name(op) != op._name
        if op.is_view or torch.Tag.inplace_view in op.tags:
            view = self._view(op, first, lambda base: rule(out, base, *rest), out)
            if _may_repeat_cells(op, arguments, out):
                view.may_overlap = True
            return view
        result = rule(out, *map_aggregate((first, *rest), self._read))
        if not op._schema.returns and isinstance(result, Tensor):
            self.data.checks.append(result)  # The operator is an assertion.
            return None
        if isinstance(result, Mutation):
            for name, value in result.writes.items():
                self._write(arguments[name], value.astype(arguments[name].read().dtype))
            result = result.result
        if result is None:
            return first
        if is_in_place:
            result = _verified(result, out)
            if _OVERWRITING.fullmatch(op._schema.name) or is_random:
                result = self._autograd.reaching(result, [first, *rest])
            self._write(first, result)
            return first
        if isinstance(result, Tensor):
            return Storage(_verified(result, out))
        pairs = zip(result, out, strict=True)
        return [None if y is None else Storage(_verified(y, type)) for y, type in pairs]

    def _memory(self, arguments: dict[str, Any], base: torch.Tensor) -> dict[str, Any]:
        """How the input of `as_strided` lies there."""
        # The offset counts from the start of the storage, where a caller's tensor need not start.
        if arguments["storage_offset"] is not None and arguments["self"].storage in self._given:
            raise UnsupportedError("with a storage_offset into a tensor that may be a slice")
        strides, offset = list(map(self.number, base.stride())), self.number(base.storage_offset())
        return {"own_strides": strides, "own_offset": offset}

    def _view(self, op: OpOverload, base: Alias, move: Callable[[Tensor], Any], out: Any) -> Any:
        detaches = not self._autograd.is_enabled and op.is_view
        if _pure_name(op) == "aten::detach":
            if not op.is_view and isinstance(base, Storage) and base not in self._given:
                self._autograd.on_leaf(False, [base], [])  # Its views stay its own.
                return base
            is_idle = not op.is_view and not self._autograd.needs_gradient(base.read())
            return base if is_idle else View(base, lambda x: x, detaches=True)
        is_unseen = not (op.is_view or self._autograd.is_enabled or "squeeze" in op._name)
        if is_unseen and self._autograd.needs_gradient(base.read()):
            # Eager torch would send the gradient back as if no cell had moved.
            raise UnsupportedError("of a tensor that needs a gradient, under no_grad")
        if isinstance(out, ir.TensorType):
            views = [View(base, lambda x: as_inferred(move(x), out.shape), detaches)]
        else:
            views = [View(base, _nth(move, i), detaches) for i in range(len(out))]
        for view, type in zip(views, pytree.tree_leaves(out), strict=True):
            _verified(view.read(), type)
        return views[0] if isinstance(out, ir.TensorType) else views

    def _read(self, argument: Any) -> Any:
        return self._autograd.read(argument) if isinstance(argument, Storage | View) else argument

    def _write(self, target: Alias, value: Tensor) -> None:
        if target.storage.is_parameter:
            raise UnsupportedError("that writes to a parameter during the forward pass")
        self._autograd.write(target, value)

    def _mark(self, kind: str, number: int, first: Sequence[Any], second: Sequence[Any]) -> None:
        """After a refusal the marks may not fit together, and nothing depends on them any more."""
        if kind == "grad_mode" or not self._refusals.found:
            getattr(self._autograd, f"on_{kind}")(number, first, second)

    def _with_grad_mode(self, enabled: bool, body: GraphModule, *arguments: Any) -> Any:
        outer, self._autograd.is_enabled = self._autograd.is_enabled, enabled
        results = self._run(body, arguments)
        self._autograd.is_enabled = outer
        return results

    def _with_autocast(self, dtype: torch.dtype | None, body: GraphModule, *arguments: Any) -> Any:
        """Only a saved program has such blocks."""
        outer, self._autocast = self._autocast, dtype
        results = self._run(body, arguments)
        self._autocast = outer
        return results

    def _item(self, node: Node, results: Any, position: int) -> Any:
        if isinstance(results, _Unknown):
            return self._stand_in(node)
        if results[position] is None and node.users:
            raise UnsupportedError(f"of the indices that {_name(node.all_input_nodes[0])} returns")
        return results[position]

    def number(self, fake: Any) -> Any:
        """A number that cannot be translated is refused only if an operator takes it."""
        if not isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
            return fake
        try:
            return number_of(fake, self.data.symbols)
        except UnsupportedError as error:
            return _Unknown(str(error))

    def _types(self, fake: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: type_of(x, self.data.symbols), fake)

    def _stand_in(self, node: Node) -> Storage | _Unknown:
        try:
            type = self._types(node.meta.get("val"))
        except UnsupportedError:
            return _Unknown()
        if not isinstance(type, ir.TensorType):
            return _Unknown()
        return Storage(placeholder("unsupported", type.shape, type.dtype))


def _name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target).removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


@functools.cache
def _pure_name(op: OpOverload) -> str:
    """aten::add_.Tensor is aten::add.Tensor."""
    name, dot, overload = str(op._name).partition(".")
    return (name if name.endswith("__") else name.removesuffix("_")) + dot + overload


@functools.cache
def _without_out(op: OpOverload) -> OpOverload:
    """The overload that returns what `op` writes to its `out`. Any other operator stays."""

    def slots(overload: OpOverload) -> list[str]:
        return [f"{slot.type} {slot.name}" for slot in overload._schema.arguments]

    family = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    return next((other for other in family if [*slots(other), "Tensor out"] == slots(op)), op)


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        slot.name: args[i] if i < len(args) else kwargs.get(slot.name, slot.default_value)
        for i, slot in enumerate(op._schema.arguments)
    }


def _wrapped_around(op: OpOverload, arguments: dict[str, Any], out: Any) -> list[Any]:
    """The arguments. In a sum, a product or a fill of bytes, torch takes −1 for 255."""
    if not _MODULAR.fullmatch(op._schema.name) or kind(out.dtype) not in "iu":
        return list(arguments.values())
    return [
        np.int64(x).astype(out.dtype).item() if type(x) is int and name != "dim" else x
        for name, x in arguments.items()
    ]


def _may_repeat_cells(op: OpOverload, arguments: dict[str, Any], out: Any) -> bool:
    if op is torch.ops.aten.expand.default:
        return bool(out.count != arguments["self"].read().size)
    if op is torch.ops.aten.unfold.default:
        return not ir.sizes.at_most(arguments["size"], arguments["step"])
    return op is torch.ops.aten.as_strided.default


def _note_examples(result: Any, fake: Any) -> None:
    is_list = isinstance(result, list) and fake
    pairs = zip(result, fake, strict=False) if is_list else [(result, fake)]
    for value, example in pairs:
        if isinstance(value, Storage) and value.example is None:
            value.example = example


def _nth(move: Callable[[Tensor], Sequence[Tensor]], n: int) -> Callable[[Tensor], Tensor]:
    return lambda base: move(base)[n]


def _attribute(value: Any) -> Any:
    """A constant that an expansion made, or the body of a block."""
    return Storage(as_tensor(array_of(value))) if isinstance(value, torch.Tensor) else value


def _verified(result: Tensor, expected: ir.TensorType) -> Tensor:
    """Hold every rule to what torch inferred, and round what it has computed more widely."""
    result = as_inferred(result, expected.shape)
    if result.shape != expected.shape or kind(result.dtype) != kind(expected.dtype):
        raise UnsupportedError(f"where torch gives {expected} and pullback {result.type}")
    return result.astype(expected.dtype)
