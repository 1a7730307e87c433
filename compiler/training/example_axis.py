"""Follow the examples of a batch through a graph, along the one axis whose size counts them.

    x[n, c] -> reshape -> [n·c] -> exp      each element still belongs to one example
    x[n, c] -> sum over n -> [1, c]         a sum, to which every micro-batch adds its part
    x[n, c] @ x[n, c]ᵀ -> [n, n]            refused: examples meet each other
    arange(n) * x[n]                        refused: it matters where an example stands

Positions are harmless as long as they only lead each example to its own rows: `x[arange(n), y]`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, NoReturn

from pullback.compiler.passes.simplify import splat_value
from pullback.compiler.training.linearity import is_among, linear_nodes
from pullback.ir import Node, Size, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import beneath, postorder
from pullback.ir.loops import Run
from pullback.ops.ctc import places_in_list
from pullback.ops.embedding import bag_of_each, first_in_bag
from pullback.ops.normalization import standardize, standardize_cotangent
from pullback.ops.quantization import grid_of_batch
from pullback.ops.tensor_train import route

_BAGS = {bag_of_each.name, first_in_bag.name, route.name, places_in_list.name}
_BATCH_NORM = {standardize.name, standardize_cotangent.name}


class Rows(NamedTuple):
    """Position i along the named axis belongs to example `i // run % n`."""

    run: Size | None = None
    """None where any will do, as in a tensor of ones."""
    stride: Size | None = None
    """Of an index: how much it grows from one example to the next. 0 if it only depends on n."""
    is_bag: bool = False
    """Whether it comes from the numbering of this batch's bags and look-ups."""


def stays_in_its_batch(call: Node) -> bool:
    """These look across examples, and are meant to see each micro-batch alone."""
    assert isinstance(call.op, p.Call)
    function = call.op.function
    return function.name in (*_BAGS, grid_of_batch.name) or (
        function.name in _BATCH_NORM and function.options.get("axes.0") == 0
    )


def operands(node: Node) -> Sequence[Node]:
    """The inputs that count. Conditions of checks and counters of random numbers do not."""
    match node.op:
        case p.Check():
            return node.inputs[:1]
        case p.Random():
            return ()
        case p.Call(function) if function.name in _BAGS:
            return ()
    return node.inputs


def refuse(where: str, got: str) -> NoReturn:
    raise UnsupportedError(
        f"cannot join micro-batches into one batch{where and ', in '}{where}: expected a loss that "
        f'is a function of sums over the examples, got {got}; pass micro_batches="mean" to '
        "average the micro-batches' own losses"
    )


class ExampleAxes:
    """Raises unless each node keeps the examples apart or reduces them. Operands come first.

    The sizes in `names` count examples. Any other, such as a length, is a micro-batch's own.
    """

    def __init__(self, names: Collection[sizes.Name]) -> None:
        self._names = frozenset(names)
        self.rows: dict[Node, Rows] = {}
        self._sizes: set[Node] = set()
        """Integers that follow from the number of examples alone."""
        self._loops: dict[Run, tuple[ExampleAxes, set[Node]]] = {}

    def names_in(self, size: Size) -> frozenset[sizes.Name]:
        return sizes.names_in(size) & self._names

    def axis_of(self, node: Node) -> int | None:
        axes = [axis for axis, n in enumerate(node.shape) if self.names_in(n)]
        if len(axes) > 1:
            refuse(node.origin, f"pairs of examples in {node.type}")
        return axes[0] if axes else None

    def follow(self, node: Node) -> None:
        if isinstance(node.op, p.Scan):
            return self._follow_result(node, node.op.loop, node.op.output)
        if self._is_size(node):
            self._sizes.add(node)
        sources = {i: x for i, x in enumerate(operands(node)) if x in self.rows}
        if isinstance(node.op, p.Slice | p.Pad):
            starts = zip(node.op.starts, node.inputs[0].shape, strict=True)
            if any(self.names_in(start) and not self.names_in(n) for start, n in starts):
                _refuse_moving(node)
        if isinstance(node.op, p.Gather | p.Scatter):
            self._require_own_rows(node)
        if (axis := self.axis_of(node)) is None:
            if sources and not isinstance(node.op, p.Reduction | p.Contract | p.Scatter):
                _refuse_moving(node)
            self._stride(node)
        elif sources:
            runs = {self._run(node, i) for i in sources} - {None}
            if len(runs) > 1:
                _refuse_moving(node)
            is_bag = node.dtype.kind == "i" and any(self.rows[x].is_bag for x in sources.values())
            self.rows[node] = Rows(next(iter(runs), None), self._stride(node, is_bag), is_bag)
        elif isinstance(node.op, p.Input | p.Iota):
            run = self.per_example(node.shape[axis])
            self.rows[node] = Rows(run, _or_one(run) if isinstance(node.op, p.Iota) else None)
        elif isinstance(node.op, p.Broadcast | p.Random | p.Call):
            self.rows[node] = Rows(is_bag=isinstance(node.op, p.Call))
        else:
            _refuse_moving(node)

    def _follow_result(self, node: Node, loop: p.Loop, output: int) -> None:
        if self.names_in(loop.length) or not self._sizes.isdisjoint(node.inputs):
            _refuse_moving(node)
        if (loop, node.inputs) not in self._loops:
            inner = self._within(node, loop)
            self._loops[loop, node.inputs] = inner, inner._running_sums(node, loop)
        if self.axis_of(node) is not None:
            own = (loop.inputs if output < loop.carries else loop.outputs)[output]
            self.rows[node] = self._loops[loop, node.inputs][0].rows[own]

    def _within(self, node: Node, loop: p.Loop) -> ExampleAxes:
        """Of the body. A carry that starts the same for all examples gets the rows of its next."""
        pairs = zip(loop.inputs, node.inputs, strict=True)
        given = {own: self.rows[x] for own, x in pairs if x in self.rows}
        while True:
            inner = ExampleAxes(self._names)
            inner.rows = dict(given)
            for x in postorder(loop.outputs, operands):
                if not isinstance(x.op, p.Input):
                    inner.follow(x)
            carries = zip(loop.inputs[: loop.carries], loop.outputs, strict=False)
            nexts = {x: inner.rows[y] for x, y in carries if x in given}
            changed = {x: rows for x, rows in nexts.items() if rows not in (given[x], Rows())}
            if inner._sizes or any(given[x] != Rows() for x in changed):
                _refuse_moving(node)
            if not changed:
                return inner
            given |= changed

    def _running_sums(self, node: Node, loop: p.Loop) -> set[Node]:
        """A step may sum over the examples only to add that up: no total is known until later."""
        sums = [x for x in postorder(loop.outputs, operands) if self.reduces(x)]
        parts = linear_nodes(loop, sums, [splat_value(x) == 0 for x in node.inputs])
        operands_of_sums = [source for x in sums for source in operands(x)]
        has_maximum = any(isinstance(x.op, p.Max | p.ScatterMax) for x in sums)
        if parts is None or has_maximum or not parts.isdisjoint([*self.rows, *operands_of_sums]):
            refuse(node.origin, "a scan whose steps need a sum over the examples")
        return parts

    def reduces(self, node: Node) -> bool:
        if isinstance(op := node.op, p.Scan):
            return is_among(op.loop, op.output, self._loops[op.loop, node.inputs][1])
        return node not in self.rows and any(x in self.rows for x in operands(node))

    def is_own_size(self, x: Node, user: Node) -> bool:
        """In an index, a size is that of the micro-batch. Anywhere else it is that of them all."""
        return x in self._sizes and user not in self._sizes and self._is_index(user)

    def _is_index(self, node: Node) -> bool:
        return node in self.rows and (self.rows[node].is_bag or self.rows[node].stride is not None)

    def _is_size(self, node: Node) -> bool:
        if isinstance(node.op, p.SizeValue):
            return bool(self.names_in(node.op.size))
        return (
            node.dtype.kind == "i"
            and isinstance(node.op, p.Elementwise | p.Broadcast | p.Reshape)
            and any(x in self._sizes for x in node.inputs)
            and all(x in self._sizes or self._constant(x) is not None for x in node.inputs)
        )

    def _run(self, node: Node, position: int) -> Size | None:
        """That of the result, going by one input."""
        source = node.inputs[position]
        axis, to, run = self.axis_of(source), self.axis_of(node), self.rows[source].run
        assert axis is not None
        assert to is not None
        length = source.shape[axis]
        match node.op:
            case p.Reshape() if run is not None and node.type.count != 0:
                step = run * sizes.product(source.shape[axis + 1 :])
                inner = sizes.product(node.shape[to + 1 :])
                run = step // inner
                is_kept = step % inner == 0 and self._are_whole([node.shape[to]], run)
            case p.Flip(axes):
                is_kept = axis not in axes
            case p.Slice(starts, steps, shape) | p.Pad(starts, steps, shape):
                # Offsets have one element more than there are bags, and are cut on either side.
                is_whole = steps[axis] == 1 and self._are_whole([starts[axis], shape[to]], run)
                is_kept = () in self._by_names(length) or (axis == to and is_whole)
            case p.Concat(along) if along == axis:
                is_kept = all(x in self.rows for x in node.inputs)
                run = run if self.per_example(node.shape[to]) is not None else None
            case p.Interleave(steps):
                is_kept = steps[axis] == 1
            case p.Window(slides):
                is_kept = axis < source.type.rank - len(slides)
            case p.Unwindow(slides):
                is_kept = to < node.type.rank - len(slides)
            case p.Tally():
                is_kept = axis < node.type.rank - 1
            case p.Gather(batch) if position == 0 and axis == batch:
                return None
            case p.Scatter(batch) if to == batch:
                stride = self.rows[node.inputs[1]].stride
                return stride if _grows(stride) else None
            case _:
                is_kept = True
        if not is_kept:
            _refuse_moving(node)
        return run

    def _require_own_rows(self, node: Node) -> None:
        """Where an index picks among the rows of examples, each must keep to its own."""
        assert isinstance(node.op, p.Gather | p.Scatter)
        index = node.inputs[1]
        table = node.inputs[0] if isinstance(node.op, p.Gather) else node
        picks, names = self.rows.get(index), self.names_in(table.shape[node.op.batch])
        if not names:
            is_own = picks is None or picks.stride is None
        elif picks is None:
            is_own = False
        elif names != self.names_in(index.type.count):
            # Data that links two lists, such as a graph's edges and nodes, cannot leave its batch.
            is_own = not _grows(picks.stride)
        else:
            run = self.rows.get(table, Rows()).run
            is_own = picks.is_bag or (_grows(picks.stride) and run in (None, picks.stride))
        if not is_own:
            _refuse_moving(node)

    def _stride(self, node: Node, is_bag: bool = False) -> Size | None:
        inputs = node.inputs[:1] if isinstance(node.op, p.Gather | p.Scatter) else operands(node)
        if is_bag or node in self._sizes:
            return None
        is_index = node.dtype.kind == "i" and self.axis_of(node) is not None
        strides = [
            0 if is_index and x in self._sizes else self.rows.get(x, Rows()).stride for x in inputs
        ]
        found = [stride for stride in strides if stride is not None]
        if not found:
            return None
        stride, *others = [stride for stride in found if stride != 0] or [0]
        plain = [self._constant(x) for x, own in zip(inputs, strides, strict=True) if own is None]
        match node.op, plain:
            case p.Elementwise("less"), [0] if strides[1] is None:
                return None
            case p.Elementwise("less_equal"), [0] if strides[0] is None:
                return None
            case p.Elementwise("select"), _ if stride == 0 or strides[1] == strides[2]:
                return stride
            case p.Elementwise("multiply"), [_] if stride == 0:
                return 0
            case p.Elementwise("multiply"), [factor] if _grows(factor) and sizes.at_most(0, factor):
                return sizes.product([stride, factor])
            case p.Elementwise("add"), [] if not others:
                return stride
            # What is added to the start of an example's rows is taken to stay within them.
            case p.Elementwise("add"), [None] if stride != 1:
                return stride
            case p.Elementwise("add"), [_] if stride == 0 or _is_below(plain[0], stride):
                return stride
            case p.Reshape() | p.Transpose() | p.Broadcast() | p.Check(), _:
                return stride
            case p.Gather() | p.ScatterMax(), _ if is_index:
                return stride
        refuse(
            node.origin, f"a {node.op.name} that depends on where in the batch an example stands"
        )

    def _constant(self, x: Node) -> Any:
        """The one number that an integer tensor is full of, if it is the same for any examples."""
        x = beneath(x, p.Broadcast, p.Reshape)
        if isinstance(x.op, p.SizeValue):
            return None if self.names_in(x.op.size) else x.op.size
        value = splat_value(x)
        return int(value) if value is not None and x.dtype.kind == "i" else value

    def _by_names(self, length: Size) -> dict[sizes.Monomial, Size]:
        """As a polynomial in what counts examples, with the other sizes in its coefficients."""
        terms: dict[sizes.Monomial, Size] = {}
        for atoms, factor in sizes.terms_of(length).items():
            key = tuple(atom for atom in atoms if atom.names & self._names)
            rest = sizes.product(atom.size for atom in atoms if atom not in key)
            terms[key] = terms.get(key, 0) + factor * rest
        return terms

    def per_example(self, length: Size) -> Size | None:
        """The k of a length k·n."""
        match list(self._by_names(length).items()):
            case [((sizes.Name(),), factor)]:
                return factor
        return None

    def _are_whole(self, lengths: Sequence[Size], run: Size | None) -> bool:
        """Whether each holds every example equally often, in whole runs."""
        terms = [term for length in lengths for term in self._by_names(length).items()]
        return all(
            len(atoms) == 1 and isinstance(atoms[0], sizes.Name) and factor % _or_one(run) == 0
            for atoms, factor in terms
        )


def _refuse_moving(node: Node) -> NoReturn:
    refuse(node.origin, f"a {node.op.name} across the examples, from {node.inputs[0].type}")


def _or_one(run: Size | None) -> Size:
    return run if run is not None and run != 0 else 1


def _grows(stride: Size | None) -> bool:
    return stride is not None and stride != 0


def _is_below(offset: Size, stride: Size) -> bool:
    return sizes.at_most(0, offset) and (offset == 0 or sizes.at_most(offset + 1, stride))
