"""Decide which nodes are stored, and which are computed again by each kernel that needs them.

Memory traffic is what costs. A value is recomputed as long as that reads no more than storing it
would: `relu(batch_norm(x))` reads only x, so it is never stored, while `a + b` with two users is.
Erring towards storing is cheap, because fusion removes a store whose readers all join its kernel.

Of a cast between 16 and 32 bits, only the narrow side is stored, and of an argument no copy at all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pullback.compiler.lowering.phases import barrier_of
from pullback.compiler.lowering.squares import squares_in
from pullback.compiler.passes.halves import is_rounding, is_widening, rounding_after
from pullback.compiler.passes.simplify import beneath_views
from pullback.ir import Graph, Node, Shape, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import beneath, postorder
from pullback.ir.kernels import Estimator, Target
from pullback.ir.kernels.calls import Claimed
from pullback.ir.types import is_half, widened

# With a gathered operand, matrices that take this many multiplications cannot pay for packing.
SMALL_PRODUCT = 1 << 14
# Reductions this short are written out term by term, and so become pointwise.
UNROLLED_TERMS = 4
UNROLLED_TAPS = 49
# A 3×3 window of stride 2 fetches each element this many times.
FEW_FETCHES = 2.25
LONG_ROW = 32
CHEAP_OPERATIONS = 8
COSTLY_FUNCTION = 16
# These have no quick polynomial, and nor has anything in float64.
_SLOW_FUNCTIONS = ("power", "arctan")
RANDOM_BITS = 120
LARGEST_EXPRESSION = 400
DEEPEST_EXPRESSION = 40

_VIEWS = p.Reshape | p.Transpose | p.Flip | p.Slice | p.Pad | p.Broadcast | p.Window


@dataclass(frozen=True)
class _Cost:
    """What it takes to compute one element from stored nodes."""

    reads: frozenset[Node] = frozenset()
    steps: Mapping[Node, int] = field(default_factory=dict)
    """Each node's operations, which all paths to it share unless they move its index."""
    depth: int = 0
    slides: bool = False

    @property
    def operations(self) -> int:
        return sum(self.steps.values())


@dataclass(frozen=True)
class _Demand:
    """Who computes with a node, seen through any views."""

    users: frozenset[Node] = frozenset()
    repeated: bool = False
    """Some user reads each element several times."""
    packed: bool = False
    """A matrix product or a sparse window fetches each element a few times."""


class Materialization:
    def __init__(self, graph: Graph, estimate: Estimator, target: Target) -> None:
        self.estimate, self.target = estimate, target
        self.stored: set[Node] = set()
        self.unrolled: set[Node] = set()
        """The sums, maxima, contractions and overlap-adds that need no loop of their own."""
        self.absorbed = {x for x in graph.nodes if _is_summed_by_runs(x, graph, estimate)}
        """The contractions whose terms a scatter adds to its table one by one."""
        self.squares = set().union(*squares_in(graph).values()) if target.takes_strips else set()
        demands = self._demands(graph)
        costs = dict.fromkeys(self.absorbed, _Cost())
        # Blocks take no epilogue, and `narrow_stores` sees to their products.
        apart = (x for x in graph.nodes if self.squares.isdisjoint([x, *x.inputs]))
        products = filter(self.is_matrix_product, apart)
        outputs = {*graph.outputs, *(rounding_after(x, graph) for x in products)}
        for node in graph.nodes:
            if node in self.absorbed:
                continue
            cost = self._cost(node, [costs[source] for source in node.inputs])
            if (
                cost is None
                or node in outputs
                or self._is_worth_storing(node, cost, demands[node])
                or self._ends_an_epilogue(node, cost, demands[node], graph)
            ):
                self.stored.add(node)
                cost = _Cost(frozenset([node]))
            costs[node] = cost

    def is_matrix_product(self, node: Node) -> bool:
        """Whether a contraction goes to the tiled kernel. Thinner ones are maps and reductions."""
        op = node.op
        if not isinstance(op, p.Contract) or not node.type.is_float or node in self.absorbed:
            return False
        extents = op.extents(node.inputs)

        def reaches(labels: set[str], least: int) -> bool:
            total = sizes.product(extents[label] for label in labels)
            return not isinstance(total, int) or total >= least

        rows, columns = set(op.left) - set(op.right), set(op.right) - set(op.left)
        is_deep = reaches(set(op.summed), UNROLLED_TERMS + 1)
        is_wide = all(reaches(side, self.target.matrix_side) for side in (rows, columns))
        is_small = not reaches(rows | columns | set(op.summed), SMALL_PRODUCT + 1)
        return is_deep and is_wide and not (is_small and any(map(_is_gathered, node.inputs)))

    def _cost(self, node: Node, sources: list[_Cost]) -> _Cost | None:
        """None if the node needs a kernel of its own."""
        slides = isinstance(node.op, p.Window) or any(source.slides for source in sources)
        steps = {x: count for source in sources for x, count in source.steps.items()}
        operations = inherited = sum(steps.values())
        match node.op:
            case p.Input() | p.Scatter() | p.Tally() | p.Assembly() | p.ChaCha20() | p.Scan():
                return None
            case Claimed():
                return None
            case p.Const() if node.type.count != 1:
                return None
            case p.Elementwise() as op:
                is_slow = op.function in _SLOW_FUNCTIONS or node.dtype.itemsize > 4
                operations += COSTLY_FUNCTION * (1 + is_slow) if op.definition.is_costly else 1
            case p.Random():
                operations += RANDOM_BITS
            case p.Cast() if is_rounding(node) or is_widening(node):
                pass
            case p.Cast() | p.Gather():
                operations += 1
            case p.Reduction() | p.Contract() | p.Unwindow():
                terms = sizes.product(term_shape(node))
                limit = (
                    UNROLLED_TAPS if slides or isinstance(node.op, p.Unwindow) else UNROLLED_TERMS
                )
                if not isinstance(terms, int) or terms > limit or self.is_matrix_product(node):
                    return None
                if _sums_along_rows(node) or (terms > 1 and node.inputs[0] in self.squares):
                    return None
                if terms > 1 and terms * (operations + 1) > LARGEST_EXPRESSION:
                    return None
                self.unrolled.add(node)
                operations = terms * (operations + 1) + COSTLY_FUNCTION * (terms > 1)
                slides = False
        reads = frozenset().union(*(source.reads for source in sources))
        depth = 1 + max((source.depth for source in sources), default=0)
        if isinstance(node.op, p.Elementwise | p.Cast):
            return _Cost(reads, steps | {node: operations - inherited}, depth, slides)
        return _Cost(reads, {node: operations}, depth, slides)

    def _is_worth_storing(self, node: Node, cost: _Cost, demand: _Demand) -> bool:
        if cost.slides and cost.depth <= 2 * DEEPEST_EXPRESSION:
            # Stored windows would be many times the size of their image.
            return False
        if cost.depth > DEEPEST_EXPRESSION or cost.operations > LARGEST_EXPRESSION:
            return True
        is_cheap = cost.operations <= CHEAP_OPERATIONS
        if _is_view(node) or (is_cheap and not cost.reads):
            return False
        if is_cheap and self._picks_rows(node):
            return False
        if demand.repeated:
            return True
        count = self.estimate.size(node.type.count)
        counts = [self.estimate.size(read.type.count) for read in cost.reads]
        if 2 * sum(counts) <= count and all(map(self.is_matrix_product, demand.users)):
            # Like a window, it is far larger than what it is made from: sampled columns, say.
            return False
        if not demand.packed and count * widened(node.dtype).itemsize >= self.target.cache_bytes:
            # Its round trip through memory costs as much as one exp.
            is_cheap = cost.operations <= CHEAP_OPERATIONS + COSTLY_FUNCTION
        large = [x for x in cost.reads if 2 * self.estimate.size(x.type.count) >= count]
        # Beside float32, one 16-bit read is free: it is then kept in place of a wider sum.
        is_mixed = not all(is_half(x.dtype) for x in (node, *large))
        large_reads = int(sum(0.5 if is_mixed and is_half(x.dtype) else 1 for x in large))
        return (len(demand.users) > 1 or demand.packed) and (large_reads > 1 or not is_cheap)

    def _ends_an_epilogue(self, node: Node, cost: _Cost, demand: _Demand, graph: Graph) -> bool:
        """Whether it can be stored in place of a result that nothing else needs, as in inference.

        That costs nothing, and the one matrix product that takes it then reads it as it lies.
        """
        if sum(map(self.is_matrix_product, demand.users)) != 1:
            return False
        sources = [x for x in cost.reads if x.type.count == node.type.count]
        if len(sources) != 1 or cost.slides or not _is_arithmetic(node):
            return False
        (source,) = sources
        if not (isinstance(source.op, p.Contract) or _is_arithmetic(source)):
            return False
        if source in graph.outputs:
            return False
        chain = {source}
        for x in postorder([node], lambda x: () if x in self.stored else x.inputs):
            if not chain.isdisjoint(x.inputs):
                chain.add(x)
        is_in_place = all(
            _is_arithmetic(x) or is_widening(x) or isinstance(x.op, p.Reshape)
            for x in chain - {source}
        )
        return is_in_place and all(chain.issuperset(graph.users[x]) for x in chain - {node})

    def _picks_rows(self, node: Node) -> bool:
        """Whether it gathers rows so long that reading them in their table costs no more."""
        if not isinstance(node.op, p.Gather):
            return False
        row = sizes.product(node.shape[node.inputs[1].type.rank :])
        return self.estimate.size(row) >= LONG_ROW

    def _demands(self, graph: Graph) -> dict[Node, _Demand]:
        demands: dict[Node, _Demand] = {}
        for node in reversed(graph.nodes):
            uses = [self._use(node, user, demands[user]) for user in graph.users[node]]
            demands[node] = _Demand(
                frozenset().union(*(use.users for use in uses)),
                any(use.repeated for use in uses),
                any(use.packed for use in uses),
            )
        return demands

    def _use(self, node: Node, user: Node, onward: _Demand) -> _Demand:
        match user.op:
            case p.Window(slides):
                overlaps = any(slide.span > slide.stride for slide in slides)
                is_dense = math.prod(slide.size / slide.stride for slide in slides) > FEW_FETCHES
                unpacked = not all(map(self.is_matrix_product, onward.users))
                repeated = onward.repeated or (is_dense and unpacked)
                return _Demand(onward.users, repeated, onward.packed or overlaps)
            case p.Broadcast():
                return _Demand(onward.users, True, onward.packed)
            case p.Random():
                # Spelled out it is some 70 levels deep, so one must not nest in another.
                return _Demand(frozenset([user]), repeated=True)
            case _ if _is_view(user):
                return onward
            case p.Contract() if self.is_matrix_product(user):
                return _Demand(frozenset([user]), packed=True)
            case p.Contract() as op:
                points = sizes.product(op.extents(user.inputs).values())
                return _Demand(frozenset([user]), repeated=points != node.type.count)
            case p.Gather() | p.Scatter():
                is_table = isinstance(user.op, p.Gather) and node is user.inputs[0]
                values = user if isinstance(user.op, p.Gather) else user.inputs[0]
                return _Demand(frozenset([user]), is_table or node.shape != values.shape)
        return _Demand(frozenset([user]))


def term_shape(node: Node) -> Shape:
    """The extents of the axes that a reducing node sums over."""
    match node.op:
        case p.Reduction(axes):
            return tuple(node.inputs[0].shape[axis] for axis in axes)
        case p.Contract() as op:
            extents = op.extents(node.inputs)
            return tuple(extents[label] for label in op.summed)
    assert isinstance(node.op, p.Unwindow)
    # The taps that an overlap-add has to try for one element.
    return tuple(-(-x.size // x.stride) if x.dilation == 1 else x.size for x in node.op.slides)


def _is_summed_by_runs(node: Node, graph: Graph, estimate: Estimator) -> bool:
    """Whether it is a product for each index, which a scatter with runs had better add itself."""
    op, users = node.op, graph.users[node]
    if not isinstance(op, p.Contract) or not node.type.is_float or node in graph.outputs:
        return False
    if len(users) != 1 or not isinstance(scatter := users[0].op, p.ScatterAdd):
        return False
    if not scatter.has_runs or scatter.batch or users[0].inputs[1].type.rank != 1:
        return False
    is_batched = op.result[0] in op.left and op.result[0] in op.right
    is_long = sizes.at_most(LONG_ROW, sizes.product(node.shape[1:]))
    # That saves storing it and loading it again, but leaves the operands as they lie.
    operands = sum(estimate.size(x.type.count) for x in node.inputs)
    return is_batched and is_long and operands <= 2 * estimate.size(node.type.count)


def _is_view(node: Node) -> bool:
    if is_rounding(node):
        return isinstance(beneath_views(node.inputs[0]).op, p.Input)
    return isinstance(node.op, _VIEWS) or is_widening(node) or barrier_of(node) > 0


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node.op, p.Elementwise) or is_rounding(node)


def _is_gathered(node: Node) -> bool:
    return isinstance(beneath(node, p.Reshape).op, p.Gather)


def _sums_along_rows(node: Node) -> bool:
    """Such a sum is one vector operation, where its terms written out would each be a gather."""
    if not isinstance(op := node.op, p.Contract) or sizes.product(term_shape(node)) == 1:
        return False
    return any(
        isinstance(x.op, p.Gather) and set(op.summed) == set(labels[x.inputs[1].type.rank :])
        for x, labels in zip(node.inputs, (op.left, op.right), strict=True)
    )
