"""Compute a batch's loss and gradients from *statistics*, to which each micro-batch adds its part.

Every reduction over the examples, in the forward or the backward pass, becomes a statistic. One
that needs the total of another takes a further pass over the micro-batches. So that a mean does
not, scalars that come from totals are carried past all that is linear, and applied last:

    dw = xᵀ · (dy / count) + 2·w      ->      dw = total(xᵀ · dy) / total(count) + 2·w

Dice's cotangent has two such scalars, and its gradients wait for the second pass.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.simplify import splat_value
from pullback.compiler.training.domain import BATCH
from pullback.compiler.training.example_axis import (
    ExampleAxes,
    operands,
    refuse,
    stays_in_its_batch,
)
from pullback.compiler.training.linearity import is_among, linear_in, linear_nodes
from pullback.compiler.training.model import Model
from pullback.compiler.transforms.autodiff import gradient_sources, gradients
from pullback.compiler.transforms.size_values import size_value
from pullback.ir import Graph, Node, Size, Tensor, as_tensor, full, named, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, attributed_to, dependents, fold, postorder, replace
from pullback.ir.types import FLOAT64, is_half

# Each is compiled, and runs the model again. Batch norm written by hand takes four for each layer.
MOST_PASSES = 8


class Statistic(NamedTuple):
    total: Tensor
    """A placeholder."""
    part: Tensor
    """What one micro-batch adds."""
    wait: int = 0
    """How many passes must be over before that is known."""
    is_maximum: bool = False

    def added(self, is_first: Tensor) -> Tensor:
        """The next total. Before the first micro-batch, the present one may hold anything."""
        if self.is_maximum:
            return is_first.select(self.part, self.total.map("maximum", self.part))
        return is_first.select(0, self.total) + self.part


@dataclass(frozen=True)
class Joined:
    outputs: Mapping[str, Tensor]
    """The loss and the gradients, from totals and from what is the same for all examples."""
    sums: Mapping[str, Statistic]
    """The bulk of each gradient, shaped like it. Only `outputs` reads these."""
    statistics: Sequence[Statistic]
    """All others, as float64 vectors."""
    spans_processes: bool = True
    """Whether the one batch is that of all processes. If not, they average what each has found."""
    ratios: Sequence[float] = ()
    """Between the sizes that share one statistic. Micro-batches must agree on them."""

    def named(self) -> tuple[dict[str, Statistic], dict[str, Statistic]]:
        """The sums and the other statistics, under the names that their totals have as state."""
        sums = {f"sum/{name}": x for name, x in self.sums.items()}
        return sums, {f"total/{i}": x for i, x in enumerate(self.statistics)}


def examples_in(model: Model) -> Size:
    """A first input that is longer than the target holds parts of examples."""
    batch = list(model.inputs.values())
    if any(x.shape[:1] == (named(BATCH),) for x in batch):
        return named(BATCH)
    ends = [x.shape[0] for x in (batch[0], batch[-1]) if x.ndim]
    return min((n for n in ends if isinstance(n, int)), default=ends[0])


def by_examples(model: Model, are_sums: bool = False) -> Joined:
    """The micro-batches' own results, averaged. Gradients that `are_sums` just add up."""
    outputs, weight = model.outputs, as_tensor(examples_in(model), FLOAT64)
    count, loss = (
        Statistic(placeholder(label, (1,), FLOAT64), x.reshape(1))
        for label, x in (("examples", weight), ("loss", weight * outputs["loss"]))
    )
    share = 1 / count.total.reshape().map("maximum", 1)
    sums, means = {}, {"loss": (loss.total.reshape() * share).astype(outputs["loss"].dtype)}
    for name, grad in outputs.items():
        if name != "loss":
            total = placeholder(name, grad.shape, grad.dtype)
            sums[name] = Statistic(total, grad if are_sums else weight.astype(grad.dtype) * grad)
            means[name] = total if are_sums else total * share.astype(grad.dtype)
    return Joined(means, sums, [count, loss])


def joined(
    outputs: Mapping[str, Tensor],
    weights: Iterable[Tensor],
    examples: Collection[sizes.Name],
    loss_scale: Tensor | None = None,
) -> Joined:
    """`outputs` are the loss and the gradients of a batch whose sizes `examples` count those."""
    graph = inline_calls(Graph((), tuple(y.node for y in outputs.values())), stays_in_its_batch)
    lengths, forward = {n for x in graph.nodes for n in x.shape}, set(ancestry(graph.outputs[:1]))
    joiner = _Joiner(lengths, ExampleAxes(examples), forward)
    for node in postorder(graph.outputs, operands):
        with attributed_to(node.origin):
            joiner.visit(node)
    results = {
        name: Tensor(joiner.result(name, node))
        for name, node in zip(outputs, graph.outputs, strict=True)
    }
    if loss_scale is not None:
        joiner.keep_in_range(loss_scale)
    statistics = {x.total.node: x for x in (*joiner.statistics.values(), *joiner.sums.values())}

    def sources(node: Node) -> Sequence[Node]:
        return [statistics[node].part.node] if node in statistics else node.inputs

    needed = set(postorder([y.node for y in results.values()], sources))
    nodes = postorder([results["loss"].node], sources)
    for node in ancestry([*(y.node for y in results.values()), *needed.intersection(statistics)]):
        used = [*node.shape, node.op.size] if isinstance(node.op, p.SizeValue) else node.shape
        if names := [name.text for size in used for name in sizes.names_in(size)]:
            refuse(node.origin, f"one that meets the size {names[0]}, which is each one's own")
    return Joined(
        results,
        joiner.sums,
        [x for x in joiner.statistics.values() if x.total.node in needed],
        _is_mean(nodes, statistics, {x.node for x in weights}),
        joiner.ratios,
    )


class _Kind(NamedTuple):
    """A value is a sum of terms, one of each kind."""

    scale: frozenset[tuple[Node, int]] = frozenset()
    """Powers of scalars that come from totals. The term is yet to be multiplied by them."""
    is_part: bool = False
    """Whether the term is yet to be summed over the micro-batches."""


_Terms: TypeAlias = dict[_Kind, Node]
_PLAIN = _Kind()


class _Joiner:
    def __init__(
        self, lengths: Collection[Size], axes: ExampleAxes, forward: Collection[Node]
    ) -> None:
        self._lengths, self._axes, self._forward = lengths, axes, forward
        self._sums_by_kind: dict[_Kind, list[str]] = {}
        self.statistics: dict[Node, Statistic] = {}
        self.sums: dict[str, Statistic] = {}
        self.ratios: list[float] = []
        self._multiples: dict[Size, int] = {}
        self._terms: dict[Node, _Terms] = {}
        self._waits: dict[Node, int] = {}
        self._zeros: set[Node] = set()
        self._factors: dict[Node, int] = {}
        """Numbered, so that every process multiplies them in one order."""

    def visit(self, node: Node) -> None:
        self._axes.follow(node)
        self._terms[node] = self._factored(self._rebuilt(node))

    def result(self, name: str, node: Node) -> Node:
        terms = dict(self._terms[node])
        kind = next((kind for kind in terms if kind.is_part), None)
        if name == "loss" or kind is None:
            return self._evaluated(terms, keeps_zeros=name != "loss")
        part, total = terms.pop(kind), placeholder(name, node.shape, node.dtype)
        self._sums_by_kind.setdefault(kind, []).append(name)
        self.sums[name] = Statistic(total, Tensor(part), self._wait_for_part(part))
        bulk = self._scaled(total, kind, keeps_zeros=True)
        return (bulk + Tensor(self._evaluated(terms, keeps_zeros=True)) if terms else bulk).node

    def keep_in_range(self, loss_scale: Tensor) -> None:
        """Until a mean's count is applied, cotangents are that much larger than the one batch's.

        So the loss scale, which cancels in each part, takes the micro-batch's own count meanwhile.
        """
        parts = {x.total.node: x.part.node for x in self.statistics.values()}
        for kind, names in self._sums_by_kind.items():
            own = Tensor(*replace([self._scaled(loss_scale, kind, keeps_zeros=False).node], parts))
            if self._wait(own.node) or loss_scale.node in ancestry(x for x, _ in kind.scale):
                continue
            own = ((own != 0) & (abs(own) < math.inf)).select(own, loss_scale)
            sums = {name: self.sums[name] for name in names if not self.sums[name].wait}
            nodes = replace([x.part.node for x in sums.values()], {loss_scale.node: own.node})
            for (name, x), node in zip(sums.items(), nodes, strict=True):
                self.sums[name] = x._replace(part=Tensor(node))

    def _rebuilt(self, node: Node) -> _Terms:
        op, reduces = node.op, self._axes.reduces(node)
        match op, [x.op for x in node.inputs]:
            case p.SizeValue(size), _:
                return {_PLAIN: self._size(size).node}
            case p.Cast(), [p.SizeValue(size)] if node.type.is_float and self._axes.names_in(size):
                # Means over n and over 3·n elements have one denominator: the first to be met.
                factor = math.gcd(*sizes.terms_of(size).values())
                first = self._multiples.setdefault(unit := size // factor, factor)
                if factor / first not in (1, *self.ratios):
                    self.ratios.append(factor / first)
                count = self._size(first * unit).astype(FLOAT64)
                return {self._kind_of(count.node): full((), factor / first, node.dtype).node}
            case p.Cast(dtype), _ if is_half(dtype) and node in self._forward:
                # It is the mean that is rounded. Its sum may be beyond float16's range.
                terms = {_PLAIN: Node(op, self._whole(node.inputs[0], node))}
            case p.Check(), _:
                terms = self._terms[node.inputs[0]]
                if node not in self._axes.rows:
                    return terms
                return {kind: Node(op, x, node.inputs[1]) for kind, x in terms.items()}
            case p.Contract() | p.Elementwise("multiply" | "divide"), _ if node.type.is_float:
                terms = self._product(node)
            case p.Elementwise("equal"), _ if self._seeks_total(node):
                refuse(node.origin, "a search for the example that has the batch's extreme")
            case _ if not operands(node):
                return {_PLAIN: node}
            case p.Scan(loop, output), _:
                terms = self._looped(node, loop, output)
            case _ if positions := linear_in(node):
                terms = self._linear(node, positions)
            case _:
                terms = {_PLAIN: Node(op, *(self._whole(x, node) for x in node.inputs))}
        if not reduces:
            return terms
        if isinstance(op, p.Max | p.ScatterMax):
            return {_PLAIN: self._total(terms[_PLAIN], is_maximum=True).node}
        return {kind._replace(is_part=True): x for kind, x in terms.items()}

    def _linear(self, node: Node, positions: Sequence[int]) -> _Terms:
        inputs = {i: self._whole(x, node) for i, x in enumerate(node.inputs) if i not in positions}
        waits = any(map(self._wait, inputs.values()))
        is_spread = isinstance(node.op, p.Broadcast) and node.inputs[0].type.count == 1
        sides, zeros = {}, {}
        for i in positions:
            x = node.inputs[i]
            terms = {_PLAIN: x} if self._axes.is_own_size(x, node) else self._terms[x]
            if waits or is_spread or node in self._axes.rows or self._axes.reduces(node):
                terms = self._single(terms)
            # Zero is of every kind.
            sides[i] = {kind: term for kind, term in terms.items() if not self._is_zero(term)}
            zeros[i] = full(x.shape, 0, x.dtype).node if sides[i] else next(iter(terms.values()))
        result = {}
        for kind in dict.fromkeys(kind for side in sides.values() for kind in side) or [_PLAIN]:
            inputs |= {i: side.get(kind, zeros[i]) for i, side in sides.items()}
            result[kind] = Node(node.op, *(inputs[i] for i in range(len(inputs))))
        if not any(sides.values()):
            self._zeros.add(result[_PLAIN])
        # One tensor for each scale would double the work on everything that follows.
        return self._single(result, keeps_zeros=True) if node in self._axes.rows else result

    def _looped(self, node: Node, loop: p.Loop, output: int) -> _Terms:
        """A backward pass through a loop is linear in its cotangents, and passes on their scale."""
        sides = [next(iter(self._single(self._terms[x]).items())) for x in node.inputs]
        zeros = [self._is_zero(x) for _, x in sides]
        kinds = {
            own: kind
            for own, (kind, _), is_zero in zip(loop.inputs, sides, zeros, strict=True)
            if kind.scale and not is_zero
        }
        if len(set(kinds.values())) == 1 and (scaled := linear_nodes(loop, kinds, zeros)):
            kind = next(iter(kinds.values())) if is_among(loop, output, scaled) else _PLAIN
            return {kind: Node(node.op, *(x for _, x in sides))}
        return {_PLAIN: Node(node.op, *(self._whole(x, node) for x in node.inputs))}

    def _product(self, node: Node) -> _Terms:
        a, b = (self._terms[x] for x in node.inputs)
        is_quotient = node.op == p.Elementwise("divide")
        if node in self._axes.rows or self._axes.reduces(node):
            a, b = self._single(a), self._single(b)
        elif is_quotient or not self._is_known(a) or len(a) > 1:
            b = self._single(b)
            a = a if self._is_known(b) else self._single(a)
        result = {}
        for left, x in a.items():
            for right, y in b.items():
                powers = Counter(dict(left.scale))
                (powers.subtract if is_quotient else powers.update)(dict(right.scale))
                scale = frozenset((factor, n) for factor, n in powers.items() if n)
                result[_Kind(scale, left.is_part or right.is_part)] = Node(node.op, x, y)
        return result

    def _seeks_total(self, equal: Node) -> bool:
        """As a maximum's gradient does. A second pass may round otherwise, and find nothing."""
        rounded = (x for part, x in self.statistics.items() if part.type.is_float)
        maxima = {x.total.node for x in rounded if x.is_maximum}
        sides = (self._whole(x, equal) for x in equal.inputs if x.type.is_float)
        return equal in self._axes.rows and any(
            self._wait(x) and not maxima.isdisjoint(ancestry([x])) for x in sides
        )

    def _is_zero(self, x: Node) -> bool:
        return x in self._zeros or splat_value(x) == 0

    def _is_known(self, terms: _Terms) -> bool:
        """Whether, but for its scale, a micro-batch can multiply its part by it at once."""
        return not any(kind.is_part or self._wait(x) for kind, x in terms.items())

    def _single(self, terms: _Terms, keeps_zeros: bool = False) -> _Terms:
        """As one term that is no part."""
        if len(terms) > 1:
            return self._factored({_PLAIN: self._evaluated(terms, keeps_zeros)})
        ((kind, x),) = terms.items()
        if not kind.is_part:
            return terms
        return self._factored({_Kind(kind.scale): self._total(x).node})

    def _factored(self, terms: _Terms) -> _Terms:
        """A scalar that comes from totals becomes a scale."""
        (kind, x), *others = terms.items()
        if others or kind.is_part or x.type.count != 1 or not (x.type.is_float and self._wait(x)):
            return terms
        return {self._kind_of(Tensor(x).reshape().node, kind): full(x.shape, 1, x.dtype).node}

    def _kind_of(self, factor: Node, times: _Kind = _PLAIN) -> _Kind:
        self._factors.setdefault(factor, len(self._factors))
        powers = dict(times.scale)
        return _Kind(frozenset({**powers, factor: powers.get(factor, 0) + 1}.items()))

    def _whole(self, x: Node, user: Node) -> Node:
        if self._axes.is_own_size(x, user):
            return x
        return self._evaluated(self._terms[x], keeps_zeros=x in self._axes.rows)

    def _evaluated(self, terms: _Terms, keeps_zeros: bool) -> Node:
        values = [
            self._scaled(self._total(x) if kind.is_part else Tensor(x), kind, keeps_zeros)
            for kind, x in terms.items()
        ]
        return functools.reduce(operator.add, values).node

    def _scaled(self, x: Tensor, kind: _Kind, keeps_zeros: bool) -> Tensor:
        """A mean over nothing is NaN, but its mask has stopped the gradient: that `keeps_zeros`."""
        if not kind.scale:
            return x
        scale = as_tensor(1, FLOAT64)
        for factor, power in sorted(kind.scale, key=lambda pair: self._factors[pair[0]]):
            for _ in range(abs(power)):
                scale = scale * Tensor(factor) if power > 0 else scale / Tensor(factor)
        product = (x.widened() * scale.astype(x.widened().dtype)).astype(x.dtype)
        return (x == 0).select(x, product) if keeps_zeros else product

    def _total(self, part: Node, is_maximum: bool = False) -> Tensor:
        x, wait = Tensor(part), self._wait_for_part(part)
        if part not in self.statistics:
            total = placeholder("total", (x.size,), FLOAT64)
            flat = x.reshape(x.size).astype(FLOAT64)
            self.statistics[part] = Statistic(total, flat, wait, is_maximum)
            self._waits[total.node] = wait + 1
        return self.statistics[part].total.astype(x.dtype).reshape(x.shape)

    def _size(self, size: Size) -> Tensor:
        """What it is in the one batch."""
        if not self._axes.names_in(size):
            return as_tensor(size)
        # The micro-batches may differ in length, so k·n is summed whole.
        if self._axes.per_example(size) not in (None, 1):
            return self._total(as_tensor(size).node)
        return size_value(size, self._atom, self._size)

    def _atom(self, atom: sizes.Atom) -> Tensor | None:
        if not self._axes.names_in(atom.size):
            return as_tensor(atom.size)
        if atom.parts:
            return None
        # Offsets may include the last, of which the one batch has only one.
        spare = int(atom.size - 1 in self._lengths)
        return self._total(as_tensor(atom.size - spare).node) + spare

    def _wait_for_part(self, part: Node) -> int:
        if (wait := self._wait(part)) >= MOST_PASSES:
            refuse(part.origin, f"sums that depend on each other more than {MOST_PASSES} deep")
        return wait

    def _wait(self, node: Node) -> int:
        waits = self._waits
        return fold(node, waits, lambda x: max((waits[y] for y in x.inputs), default=0))


def _is_mean(
    nodes: Sequence[Node],
    statistics: Mapping[Node, Statistic],
    weights: set[Node],
) -> bool:
    """Whether the last of `nodes` is linear in the sums that are trained, and divides each by a
    count. Repeating the batch k times then multiplies it by k⁰: its *degree* is 0.
    """
    degrees: dict[Node, int] = {}
    trained = set(weights)
    for node in nodes:
        inputs = [degrees[x] for x in node.inputs]
        if (statistic := statistics.get(node)) is not None:
            degrees[node] = degrees[statistic.part.node] + (not statistic.is_maximum)
            if not trained.isdisjoint(gradient_sources(statistic.part)):
                trained.add(node)
        elif node.op == p.Elementwise("divide"):
            degrees[node] = inputs[0] - inputs[1]
        elif node.op == p.Elementwise("multiply") or isinstance(node.op, p.Contract):
            degrees[node] = sum(inputs)
        else:
            numbers = (x for x in node.inputs if x.dtype.kind != "b" and splat_value(x) != 0)
            degrees[node] = max((degrees[x] for x in numbers), default=0)
    loss, sums = Tensor(nodes[-1]), [x for x in statistics if x in trained]
    slopes = gradients([loss], [full((), 1, loss.dtype)], list(map(Tensor, sums)))
    read = ancestry([*(x.node for x in slopes), *(statistics[x].part.node for x in sums)])
    return degrees[loss.node] <= 0 and not dependents(read, sums).intersection(read)
