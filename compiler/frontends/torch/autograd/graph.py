"""What a recording's marks say of torch's autograd, in terms of the IR.

Each `grad_fn` that matters is a call of a function of its own, which returns its first arguments.
Interning therefore cannot confuse two tensors, and a gradient can be taken by any of them. A
backward pass gives some of these functions a rule, as the user's code has just computed it. In the
end, those that have one for the last pass are closed over what it reads, and the others go:

    call(f, v, x), where f's rule is g ↦ -λ·g   ->   call(f', v, x, λ)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback import ops
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Alias, Storage, View, with_storages
from pullback.compiler.frontends.torch.autograd.checkpoints import Barrier, Checkpoint
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import (
    gradient_inputs,
    gradient_sources,
    rerouted,
    sparse_gradients,
)
from pullback.ir import Graph, Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import Cotangents, ancestry, dependents, fold, postorder, replace, rewrite
from pullback.ops.pointwise import with_gradient_of

Aliases = Sequence[Any]
"""Each is an alias, or None."""


@dataclass(eq=False)
class _Rule:
    """One run of a backward, or of all the hooks on a tensor."""

    cotangents: Sequence[Tensor]
    grads: dict[int, Tensor] = field(default_factory=dict)
    """By position among the call's arguments."""
    accumulated: dict[Node, Tensor] = field(default_factory=dict)
    """What it adds to the `.grad` of other tensors."""


@dataclass
class _Pass:
    seeds: dict[Node, Tensor]
    start: int
    """The position in the log of aliases."""
    rules: dict[p.Function, _Rule] = field(default_factory=dict)
    cotangents: dict[Node, Node] = field(default_factory=dict)
    """What the rules' have turned out to be."""


@dataclass
class _Site:
    """A call of a custom function, or a hook."""

    step: str | None
    inputs: Sequence[Tensor] = ()
    stamps: dict[Storage, int] = field(default_factory=dict)
    """Of the inputs that need a gradient."""
    within: Sequence[Checkpoint] = ()
    """The outermost around it, if any."""
    function: p.Function | None = None
    outputs: Sequence[int] = (0,)
    """Which of its results are the function's."""


def _dependence(
    is_source: Callable[[Node], bool], inputs: Callable[[Node], Sequence[Node]]
) -> Callable[[Node], bool]:
    """Whether a node is computed from a source. It remembers, since it is asked at every node."""
    known: dict[Node, bool] = {}
    return lambda node: fold(
        node, known, lambda x: is_source(x) or any(known[y] for y in inputs(x)), inputs
    )


class AutogradGraph:
    def __init__(self, trainable: Collection[Node], refusals: Refusals, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.tells_tensors_apart = False
        """Whether every tensor that needs a gradient gets a function."""
        self._refusals = refusals
        self._counts: dict[p.Function, int] = {}
        """Each function's number of results."""
        self._grad_fns: dict[Alias, tuple[p.Function, int]] = {}
        """With the stamp of the value that it is for."""
        self._leaves: dict[Storage, dict[Alias, p.Function]] = defaultdict(dict)
        self._variables: set[p.Function | None] = set()
        self._blanks: set[Node] = set()
        self._exposed: set[Storage] = set()
        """Those whose `.data` was taken: a write through that changes what autograd has saved."""
        self._needs_gradient = _dependence(
            lambda x: x in trainable or _function_of(x) in self._variables, gradient_inputs
        )
        self._is_pending = _dependence(self._blanks.__contains__, lambda x: x.inputs)
        self._log: list[Alias] = []
        """Those that have been made or written."""
        self._sites: dict[int, _Site] = {}
        self._forwards: list[_Site] = []
        self._backwards: list[tuple[_Rule, Barrier]] = []
        self._passes: list[_Pass] = []
        self._checkpoints: dict[int, Checkpoint] = {}
        self._open: list[Checkpoint] = []
        self._draws = 0
        self._saved_draws: dict[int, int] = {}
        self._steps: list[Tensor] = []
        """The number of the step, in each scan that is open."""

    def needs_gradient(self, x: Tensor) -> bool:
        return self._needs_gradient(x.node)

    def read(self, alias: Alias) -> Tensor:
        """As an operator does."""
        value = self._through_barriers(alias)
        return value if self.is_enabled else self._detached(value)

    def write(self, target: Alias, value: Tensor) -> None:
        storage = target.storage
        is_hidden = target.is_detached or not self.is_enabled
        is_allowed = storage in self._leaves[storage] or any(
            storage in site.stamps for site in self._forwards
        )
        before = storage.value
        keeps_gradient = is_hidden and not is_allowed and self.needs_gradient(before)
        is_shared = isinstance(before.node.op, p.Input) or storage in self._exposed
        if keeps_gradient and (is_shared or self.tells_tensors_apart):
            raise UnsupportedError(
                "that changes a tensor which needs a gradient, under no_grad or through detach"
            )
        target.write(value)
        if self.is_enabled and isinstance(root := target.root, View):
            root.history = root.read() if self.needs_gradient(root.read()) else None
        if keeps_gradient:
            # The gradient goes on as if nothing had changed, as after the clamp in Gamma.rsample.
            storage.write(with_gradient_of(storage.value, before))
        elif is_hidden and not is_allowed:
            storage.write(storage.value)  # Each view finds its gradient again.
        self._log.append(target)
        for leaf, function in self._leaves[storage].items():
            leaf.relabel(self._detached(leaf.read()).apply(p.Call(function, 0)))

    def reaching(self, value: Tensor, operands: Aliases) -> Tensor:
        """For a value that ignores them. They get zeros, with which weights still decay."""
        olds = [x.read() for x in operands if isinstance(x, Storage | View)]
        olds = [x for x in olds if self.is_enabled and self.needs_gradient(x)]
        return rerouted(value, value, *olds) if olds else value

    def note(self, result: Any) -> None:
        """Of each operator."""
        for alias in result if isinstance(result, list | tuple) else [result]:
            if isinstance(alias, Storage | View):
                self._log.append(alias)
                is_new = self.tells_tensors_apart and self._grad_fn(alias) is None
                if is_new and self.needs_gradient(alias.read()):
                    self._grad_fns[alias] = self._label([alias]), alias.storage.stamp

    def next_key(self, key: Tensor) -> Tensor:
        """For one draw. What is computed again draws again, and keeps no mask."""
        for barrier in (*(x for _, x in self._backwards), *(x.barrier for x in self._open)):
            key = barrier(key)
        for step in self._steps:
            key = ops.derive_key(ops.derive_key(key, self._draws), step)
        self._draws += 1
        return ops.derive_key(key, self._draws - 1)

    def finish(self, given: Sequence[Any], checks: Sequence[Tensor]) -> None:
        """Close the functions in the values of those, which are all that will be read."""
        if not self._counts or self._refusals.found:
            return
        aliases = with_storages(x for x in given if isinstance(x, Storage | View))
        rules = self._passes.pop().rules if self._passes else {}
        parts = {function: self._parts(rule) for function, rule in rules.items()}
        outer = [x for f, rule in rules.items() for x in (*rule.accumulated, *parts[f][1])]
        plain = dict(zip(outer, self._inlined(Graph((), tuple(outer))).outputs, strict=True))
        closed: dict[p.Function, p.Function] = {}

        def close(node: Node) -> Node:
            if not isinstance(op := node.op, p.Call) or op.function not in self._counts:
                return node
            if (rule := rules.get(op.function)) is None:
                return node.inputs[op.output]
            (graph, captured), values = parts[op.function], node.inputs[: self._counts[op.function]]
            targets = [*(node.inputs[i] for i in rule.grads), *map(plain.get, rule.accumulated)]
            arguments: Any = [*values, *targets, *(_constant(plain[x]) for x in captured)]
            if op.function not in closed:
                closed[op.function] = _with_rule(self._inlined(graph), len(values), arguments)
            return Node(p.Call(closed[op.function], op.output), *arguments)

        values = rewrite([alias.read().node for alias in aliases], close)
        for alias, value in zip(aliases, values, strict=True):
            alias.relabel(Tensor(value))
        if kept := [x for x in (*values, *(x.node for x in checks)) if self._is_pending(x)]:
            origin = next(x.origin for x in ancestry(kept) if x in self._blanks)
            self._refusals.add("a backward or a hook that keeps or checks its gradient", origin)

    def require_known(self, arguments: Sequence[Any]) -> None:
        """Of an operator that gives Python a number or a size."""
        if any(self._is_pending(x.read().node) for x in arguments if isinstance(x, Storage | View)):
            raise UnsupportedError("of a gradient, in a backward or a hook")

    # One for each kind of mark

    def on_grad_mode(self, enabled: int, *_: Aliases) -> None:
        self.is_enabled = bool(enabled)

    def on_expose(self, _: int, tensors: Aliases, __: Aliases) -> None:
        self._exposed.update(x.storage for x in tensors)

    def on_save_draws(self, number: int, *_: Aliases) -> None:
        self._saved_draws[number] = self._draws

    def on_restore_draws(self, number: int, *_: Aliases) -> None:
        self._draws = self._saved_draws[number]

    def on_loop(self, _: int, step: Aliases, __: Aliases) -> None:
        self._steps.append(step[0].read())

    def on_looped(self, *_: Any) -> None:
        self._steps.pop()

    def on_leaf(self, requires_grad: int, tensors: Aliases, _: Aliases) -> None:
        (x,) = tensors
        if requires_grad and self.needs_gradient(x.read()):
            return
        if x is x.storage and x.is_parameter:
            raise UnsupportedError("changing a parameter's requires_grad")
        self._log.append(x)
        if not requires_grad:
            self._leaves[x.storage].pop(x, None)
            self._grad_fns.pop(x, None)
            x.relabel(self._detached(x.read()))
            return
        for _rule, barrier in self._backwards:
            x.relabel(barrier(x.read()))  # The backward is about to compute something again.
        self._leaves[x.storage][x] = function = self._label([x])
        self._variables.add(function)

    def on_enter(self, number: int, inputs: Aliases, _: Aliases) -> None:
        stamps = {x.storage: x.storage.stamp for x in inputs if self.needs_gradient(x.read())}
        values = list(map(self._through_barriers, inputs))
        self._sites[number] = _Site(self._refusals.step, values, stamps, self._open[:1])
        self._forwards.append(self._sites[number])

    def on_leave(self, number: int, results: Aliases, dirty: Aliases) -> None:
        site = self._sites[number]
        while self._forwards.pop() is not site:
            pass
        site.outputs = [i for i, y in enumerate(results) if y is not None]
        outputs = [results[i] for i in site.outputs]
        written = {x for x, stamp in site.stamps.items() if x.stamp != stamp}
        if written - {x.storage for x in dirty if x in outputs}:
            raise UnsupportedError("an autograd.Function that changes an input without mark_dirty")
        for y in outputs:
            y.relabel(self._detached(y.read()))
        if outputs:
            site.function = self._label(outputs, site.inputs)
        for y in outputs:
            if y in dirty:
                y.write(y.read())
            self._grad_fns.pop(y, None)
        self.note(outputs)

    def on_hook(self, number: int, tensors: Aliases, _: Aliases) -> None:
        self._sites[number] = _Site(self._refusals.step, function=self._own_grad_fn(*tensors))

    def on_seed(self, _: int, outputs: Aliases, seeds: Aliases) -> None:
        """A backward pass begins. The last one has no seeds yet, and never ends."""
        self._passes.append(current := _Pass({}, len(self._log)))
        for y, seed in zip((x.read() for x in outputs), seeds, strict=True):
            value = ops.ones_like(y) if seed is None else self._through_barriers(seed)
            _add(current.seeds, y.node, value.astype(y.dtype))

    def on_cotangents(self, number: int, blanks: Aliases, _: Aliases) -> None:
        site, rules = self._sites[number], self._passes[-1].rules
        self._refusals.step, function = site.step, site.function
        assert function is not None
        if function in rules:  # A second hook gets the result of the first.
            values = list(rules[function].grads.values())
        else:
            values = [placeholder("grad", y.shape, y.dtype) for y in function.body.outputs]
            self._blanks.update(x.node for x in values)
            rules[function] = _Rule(values)
        for position, value in zip(site.outputs, values, strict=False):
            if blanks[position] is not None:
                blanks[position].write(value)
        self.note(blanks)
        for checkpoint in site.within:
            checkpoint.switch()
        self._backwards.append((rules[function], Barrier(number)))

    def on_rule(self, number: int, grads: Aliases, _: Aliases) -> None:
        site, (rule, _barrier) = self._sites[number], self._backwards.pop()
        assert site.function is not None
        arguments = site.function.body.inputs
        rule.grads = {
            position: grad.read().astype(arguments[position].dtype)
            for position, grad in enumerate(grads, len(site.outputs) if site.inputs else 0)
            if grad is not None
        }
        for checkpoint in site.within:
            checkpoint.switch()

    def on_accumulate(self, _: int, tensors: Aliases, grads: Aliases) -> None:
        leaf = tensors[0].read()
        if any(isinstance(x.op, p.Input) for x in gradient_sources(leaf)):
            _add(self._backwards[-1][0].accumulated, leaf.node, grads[0].read())

    def on_gradients(self, creates_graph: int, inputs: Aliases, blanks: Aliases) -> None:
        current = self._passes[-1]
        wanted = [(x, blank) for x, blank in zip(inputs, blanks, strict=True) if blank is not None]
        functions = [self._own_grad_fn(x) for x, _ in wanted]
        # A leaf stays the same tensor when it is written to.
        nodes = [x for x in ancestry(current.seeds) if _function_of(x) in set(functions)]
        outputs, seeds = list(map(Tensor, current.seeds)), list(current.seeds.values())
        found: dict[Any, Tensor] = {}
        grads = sparse_gradients(outputs, seeds, list(map(Tensor, nodes)))
        for x, grad in zip(nodes, grads, strict=True):
            if grad is not None:
                _add(found, _function_of(x), grad)
        for (_, blank), function in zip(wanted, functions, strict=True):
            if function in found:
                # Its hooks come first.
                (grad,) = self._pull_back(function, [found[function]], [blank.read()])
                grad = blank.read() if grad is None else grad
                blank.write(grad if creates_graph else self._detached(grad))
        self._passes.pop()
        made = with_storages(self._log[current.start :])
        values = replace([x.read().node for x in made], current.cotangents)
        for alias, value in zip(made, values, strict=True):
            alias.relabel(Tensor(value))
        self.note(blanks)

    def on_reaches(self, _: int, results: Aliases, variables: Aliases) -> None:
        """torch's formulas for second derivatives give some weights zeros, which still decay."""
        (y,) = results
        y.relabel(rerouted(y.read(), y.read(), *(x.read() for x in variables)))

    def on_checkpoint(self, number: int, *_: Aliases) -> None:
        self._checkpoints[number] = Checkpoint(number, len(self._log), self._refusals.step)
        self._open.append(self._checkpoints[number])

    def on_checkpointed(self, *_: Any) -> None:
        checkpoint = self._open.pop()
        checkpoint.close(self._log[checkpoint.start :], self.needs_gradient)

    def on_recompute(self, number: int, *_: Aliases) -> None:
        self._refusals.step = self._checkpoints[number].step
        self._checkpoints[number].require_same_state()

    # The functions

    def _through_barriers(self, alias: Alias) -> Tensor:
        value = alias.read()
        for checkpoint in self._open:
            value = checkpoint.read(alias.storage, value)
        return value

    def _detached(self, x: Tensor) -> Tensor:
        return ops.stop_gradient(x) if self.needs_gradient(x) else x

    def _grad_fn(self, alias: Alias) -> p.Function | None:
        function, stamp = self._grad_fns.get(alias, (None, None))
        return self._leaves[alias.storage].get(
            alias, function if stamp == alias.storage.stamp else None
        )

    def _own_grad_fn(self, alias: Alias) -> p.Function:
        if (function := self._grad_fn(alias)) is None:
            raise UnsupportedError("a gradient by a tensor that was changed through another view")
        return function

    def _label(self, aliases: Sequence[Alias], inputs: Sequence[Tensor] = ()) -> p.Function:
        """Make them the results of a new function."""
        arguments = [*(x.read() for x in aliases), *inputs]
        own = tuple(placeholder("x", x.shape, x.dtype).node for x in arguments)
        body = Graph(own, own[: len(aliases)])

        def backward(grads: Sequence[Tensor], given: Sequence[Tensor]) -> Cotangents:
            return self._pull_back(made, grads, given)

        made = p.Function("grad_fn", body, backward)
        self._counts[made] = len(aliases)
        for i, alias in enumerate(aliases):
            alias.relabel(arguments[0].apply(p.Call(made, i), *arguments[1:]))
        return made

    def _pull_back(
        self, function: p.Function, grads: Sequence[Tensor], arguments: Sequence[Tensor]
    ) -> Cotangents:
        is_custom = len(arguments) > len(grads)
        if is_custom and not self._passes:
            raise UnsupportedError("a custom autograd.Function under torch.func")
        if (rule := self._passes[-1].rules.get(function) if self._passes else None) is None:
            return [None] * len(arguments) if is_custom else grads
        pairs = zip(rule.cotangents, grads, strict=True)
        self._passes[-1].cotangents |= {blank.node: grad.node for blank, grad in pairs}
        graph, captured = self._parts(rule)
        # One backward may have handed its gradient to the next, in Python.
        if any(map(self._is_pending, captured)):
            captured = replace(captured, self._passes[-1].cotangents)
        results = map(Tensor, graph.apply([*(grad.node for grad in grads), *captured]))
        found = dict(zip(rule.grads, results, strict=False))
        for x, grad in zip(rule.accumulated, results, strict=True):
            if not self._backwards:
                raise UnsupportedError("autograd.grad through a backward that calls backward()")
            _add(self._backwards[-1][0].accumulated, x, grad)
        return list(map(found.get, range(len(arguments))))

    def _parts(self, rule: _Rule) -> tuple[Graph, Sequence[Node]]:
        """A graph from the cotangents and from other nodes to the gradients; and those nodes."""
        cotangents = [x.node for x in rule.cotangents]
        roots = [grad.node for grad in (*rule.grads.values(), *rule.accumulated.values())]
        nodes = postorder(roots, lambda x: x.inputs if self._is_pending(x) else ())
        own = dependents(nodes, cotangents)
        read = [*(source for x in nodes if x in own for source in x.inputs), *roots]
        captured = {x: placeholder("saved", x.shape, x.dtype).node for x in read if x not in own}
        return Graph((*cotangents, *captured.values()), replace(roots, captured)), list(captured)

    def _inlined(self, graph: Graph) -> Graph:
        return inline_calls(graph, keep=lambda call: _function_of(call) not in self._counts)


def _function_of(node: Node) -> p.Function | None:
    return node.op.function if isinstance(node.op, p.Call) else None


def _add(sums: dict[Any, Tensor], key: Any, term: Tensor) -> None:
    sums[key] = sums[key] + term if key in sums else term


def _constant(node: Node) -> Node:
    """Whether a weight is trained goes by the arguments that a gradient could reach."""
    return ops.stop_gradient(Tensor(node)).node if node.type.is_float else node


def _with_rule(rule: Graph, count: int, arguments: Sequence[Node]) -> p.Function:
    """It takes its `count` results, what `rule` gives the gradients of, and what `rule` reads."""
    inputs = tuple(placeholder("x", x.shape, x.dtype).node for x in arguments)
    first_saved = count + len(rule.outputs)

    def backward(grads: Sequence[Tensor], given: Sequence[Tensor]) -> Cotangents:
        found = rule.apply([x.node for x in (*grads, *given[first_saved:])])
        results = [_once(Tensor(grad), given[count:first_saved]) for grad in found]
        return [*[None] * count, *results, *[None] * (len(given) - first_saved)]

    return p.Function("custom", Graph(inputs, inputs[:count]), backward, {"backward": str(rule)})


def _once(grad: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The last pass is traced without `create_graph`, so its derivative would lack terms."""

    def refuse(*_: object) -> Cotangents:
        raise UnsupportedError("cannot compile a second derivative of a custom backward")

    own = tuple(placeholder("x", x.shape, x.dtype).node for x in (grad, *inputs))
    return grad.apply(p.Call(p.Function("once", Graph(own, own[:1]), refuse), 0), *inputs)
