"""Write one kernel for each stored node, in an order that is right but not yet fused.

New state is computed into temporaries and copied back at the very end, behind the guard. Fusion
later moves each copy into its producer where the dependencies allow it, which is what turns a
pure graph into updates in place.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from pullback.compiler.lowering import layout as layouts
from pullback.compiler.lowering.calls import CallWriter, fallible_results
from pullback.compiler.lowering.expressions import Expressions, Home, Index, combine_of, loop_index
from pullback.compiler.lowering.loops import LoopWriter
from pullback.compiler.lowering.materialization import Materialization, term_shape
from pullback.compiler.lowering.phases import phases_of
from pullback.compiler.lowering.rows import RowStager, Staged
from pullback.compiler.lowering.sparse import is_mostly_untouched, row_updates
from pullback.ir import Array, DType, Graph, Layout, Node, Size, Stage, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Guard,
    Kernel,
    MapReduce,
    Operand,
    Plan,
    Recurrence,
    Scalar,
    Scatter,
    Step,
    Store,
    Target,
    scalars,
)
from pullback.ir.kernels.calls import Claimed
from pullback.ir.kernels.indexing import is_tiny
from pullback.ir.loops import runs_in
from pullback.ir.sizes import Name
from pullback.ir.stage import row_major


def write_kernels(stage: Stage, target: Target, lower_body: Callable[[Stage], Plan]) -> Plan:
    sparse = row_updates(stage.graph, stage.updates, Estimator(stage.typical_sizes))
    outputs = [sparse[i].rows if i in sparse else y for i, y in enumerate(stage.graph.outputs)]
    graph = Graph(stage.graph.inputs, (*outputs, *(update.index for update in sparse.values())))
    writer = _Writer(graph, Estimator(stage.typical_sizes), target)
    inputs = list(map(writer.new_home, graph.inputs, stage.input_layouts))
    results = {i: writer.new_home(graph.outputs[i], stage.output_layouts[i]) for i in stage.results}
    writer.homes.update(zip(graph.inputs, inputs, strict=True))
    writer.wanted = {graph.outputs[i]: home for i, home in results.items()}
    viewed = {y for y in list(writer.wanted) if writer.want_beneath_views(y)}
    loops, runs = LoopWriter(writer, stage, lower_body), runs_in(graph.nodes)
    calls = CallWriter(writer)
    for node, phase in phases_of(graph).items():
        writer.phase = phase
        if node in viewed:
            writer.homes[node] = writer.wanted[node]
        elif isinstance(node.op, p.Scan) and node not in writer.homes:
            loops.write(node.op.loop, node.inputs, runs[node.op.loop, node.inputs])
        elif isinstance(node.op, Claimed):
            calls.write(node, node.op)
        elif node in writer.storage.stored and node not in writer.homes:
            writer.store(node)
    writer.phase = 0  # A copy may join any kernel.
    for i, home in results.items():
        if writer.homes[graph.outputs[i]] is not home:
            writer.copy(graph.outputs[i], home)

    updates = {i: inputs[state] for i, state in stage.updates.items()}
    # State that stays as it is needs no copy.
    updates = {i: state for i, state in updates.items() if writer.homes[outputs[i]] is not state}
    for new in (outputs[i] for i in updates):
        if isinstance(new.op, p.Input):
            # Two states that trade places must both be read before either is written.
            writer.homes[new] = writer.copy(new, writer.new_home(new, writer.homes[new].layout))
    fallible = fallible_results(writer.steps)
    if (stage.alarms or fallible) and updates:
        flags, values = ([results[i + k].buffer for i in stage.alarms] for k in (0, 1))
        writer.steps.append(Guard(flags, values + fallible))
    for i, state in updates.items():
        if i in sparse:
            writer.scatter(sparse[i].rows, sparse[i].index, 0, state)
        else:
            writer.copy(outputs[i], state)
    arguments = tuple(home.buffer for home in (*inputs, *results.values()))
    return Plan(
        arguments, writer.constants, tuple(writer.steps), stage.typical_sizes, stage.options
    )


class _Writer:
    def __init__(self, graph: Graph, estimate: Estimator, target: Target) -> None:
        self.graph, self.estimate, self.target = graph, estimate, target
        self.storage = Materialization(graph, estimate, target)
        self.expressions = Expressions(self.storage)
        self.homes = self.expressions.homes
        self.wanted: dict[Node, Home] = {}
        """Results, which are computed straight into the caller's memory."""
        self.constants: dict[Buffer, Array] = {}
        self.steps: list[Step] = []
        self.phase = 0
        self._origin = ""
        self._serial = itertools.count()
        self._rows = RowStager(estimate, target, self.new_buffer)

    def new_buffer(self, stem: str, dtype: DType, count: Size) -> Buffer:
        return Buffer(f"{stem}#{next(self._serial)}", dtype, count)

    def new_home(self, node: Node, layout: Layout) -> Home:
        stem = node.op.label if isinstance(node.op, p.Input) else node.op.name
        return Home(self.new_buffer(stem, node.dtype, node.type.count), node.shape, layout)

    def want_beneath_views(self, result: Node) -> bool:
        """If a result only rearranges a stored node, have that computed in the result's memory."""
        graph, home, node = self.graph, self.wanted[result], result
        while isinstance(node.op, p.Reshape | p.Transpose):
            (source,) = node.inputs
            layout = layouts.before_view(node, home.layout)
            if layout is None or len(graph.users[source]) > 1 or source in graph.outputs:
                return False
            home, node = Home(home.buffer, source.shape, layout), source
        if (
            node is result
            or node not in self.storage.stored
            or isinstance(node.op, p.Leaf | p.Scan)
        ):
            return False
        if isinstance(node.op, p.Interleave) and any(
            node.op.steps[axis] > 1 for axis in home.layout[-1:]
        ):
            return False
        self.wanted[node] = home
        return True

    def store(self, node: Node) -> None:
        self._origin = node.origin
        match node.op:
            case p.Const() as const:
                home = self.new_home(node, row_major(node.type.rank))
                self.constants[home.buffer] = const.value
            case p.Assembly() as op:
                home = self._assemble(node, op.places([piece.shape for piece in node.inputs]))
            case p.Scatter(batch):
                home = self._scatter(node, batch)
            case p.Tally(rows):
                home = self._tally(node, rows)
            case p.ChaCha20():
                home = self._chacha20(node)
            case p.Contract() as op if self.storage.is_matrix_product(node):
                home = self._matrix_product(node, op)
            case p.Contract():
                home = self._thin_product(node)
            case _:
                home = self._map_reduce(node)
        self.homes[node] = home

    def copy(self, node: Node, home: Home) -> Home:
        self._origin = node.origin
        index = loop_index("i", node.shape)
        self._map(index, home, index, self.expressions.element(node, index))
        return home

    def _home(self, node: Node, layout: Layout) -> Home:
        return self.wanted.get(node) or self.new_home(node, layout)

    def _add(self, kernel: Kernel, initial: Scalar | None = None) -> None:
        """With `initial`, the kernel's buffer is first filled with that."""
        if any(store.buffer.count == 0 for store in kernel.stores):
            return
        # A scatter can go through a copy only if that stands for its whole, freshly filled table.
        is_fixed = isinstance(kernel, Scatter) and (
            initial is None or not scalars.data_in(kernel.stores[0].index)
        )
        staged = Staged([], kernel, []) if is_fixed else self._rows.stage(kernel)
        fills = [] if initial is None else [staged.filling(initial)]
        for step in (*staged.before, *fills, staged.kernel, *staged.after):
            self.steps.append(dataclasses.replace(step, origin=self._origin, phase=self.phase))

    def _map(self, loops: Index, home: Home, at: Sequence[Size], value: Scalar) -> None:
        self._add(MapReduce(_axes(loops), (Store(home.buffer, home.address(at), value),)))

    def _map_reduce(self, node: Node, layout: Layout | None = None) -> Home:
        index = loop_index("i", node.shape)
        inner: Index = ()
        combine = None
        if isinstance(node.op, p.Reduction | p.Contract | p.Unwindow) and (
            node not in self.storage.unrolled
        ):
            inner = loop_index("k", term_shape(node))
            value = self.expressions.term(node, index, inner)
            combine = combine_of(node)
        else:
            value = self.expressions.element(node, index)
        is_product = isinstance(node.op, p.Contract) and bool(_axes(inner))
        if not layout and is_product:
            layout = layouts.in_vectors(value, index, self.estimate, self.target.short_row)
        home = self._home(node, layout or layouts.following(value, index, self.estimate))
        store = Store(home.buffer, home.address(index), value, combine if _axes(inner) else None)
        has_runs = is_product and self._has_runs(node)
        self._add(MapReduce(_axes(index + inner), (store,), has_runs=has_runs))
        return home

    def _has_runs(self, product: Node) -> bool:
        """Whether the larger operand is gathered in runs."""
        large = max(product.inputs, key=lambda x: self.estimate.size(x.type.count))
        return isinstance(large.op, p.Gather) and large.op.has_runs and large not in self.homes

    def _assemble(self, node: Node, places: Sequence[p.Slice]) -> Home:
        indices = [loop_index("i", piece.shape) for piece in node.inputs]
        values = list(map(self.expressions.element, node.inputs, indices))
        pieces = list(zip(places, indices, values, strict=True))
        _, index, value = max(pieces, key=lambda piece: len(piece[2].names))
        home = self._home(node, layouts.following(value, index, self.estimate))
        for place, index, value in pieces:
            if sizes.product(place.shape) != 0:
                at = [
                    s + i * step
                    for s, i, step in zip(place.starts, index, place.steps, strict=True)
                ]
                self._map(index, home, at, value)
        return home

    def _scatter(self, node: Node, batch: int) -> Home:
        values, rows = node.inputs
        home = self._home(node, row_major(node.type.rank))
        combine = combine_of(node)
        identity = scalars.identity(combine, node.dtype)
        # If it is read back only where it is written, the rest may hold anything.
        is_read_back = node not in self.graph.outputs and all(
            isinstance(user.op, p.Gather) and user.op.batch == batch and user.inputs == (node, rows)
            for user in self.graph.users[node]
        )
        if is_read_back and is_mostly_untouched(node, self.estimate):
            blank = Tensor(Node(identity.const)).broadcast_to(values.shape)
            self.scatter(blank.node, rows, batch, home)
            self.scatter(values, rows, batch, home, combine)
        else:
            self.scatter(values, rows, batch, home, combine, identity)
        return home

    def scatter(
        self,
        values: Node,
        rows: Node,
        batch: int,
        home: Home,
        combine: str | None = None,
        initial: Scalar | None = None,
    ) -> None:
        index, picks = loop_index("i", values.shape), rows.type.rank
        row = scalars.as_index(self.expressions.element(rows, index[:picks]))
        address = home.address([*index[:batch], row, *index[picks:]])
        inside = scalars.in_range(row, home.shape[batch])
        if values in self.storage.absorbed:
            inner = loop_index("k", term_shape(values))
            value = self.expressions.term(values, index, inner)
        else:
            inner, value = (), self.expressions.element(values, index)
        # In the order of the rows' memory. Axes that they lack go last, and reuse what is loaded.
        strides = layouts.strides_in(value, index, self.estimate, _axes(index[picks:]))
        walk = [index[axis] for axis in sorted(range(batch, picks), key=lambda a: -strides[a])]
        colliding = _axes([*walk, *inner])
        if not _axes(index[picks:]):
            # Single elements: tiny axes, such as an interpolation's taps, go last to be unrolled.
            colliding = tuple(sorted(colliding, key=is_tiny))
        stores = (Store(home.buffer, address, value, combine, inside),)
        has_runs = values in self.storage.absorbed
        self._add(Scatter(_axes(index + inner), stores, colliding, has_runs=has_runs), initial)

    def _tally(self, node: Node, rows: int) -> Home:
        (values, picks), order = node.inputs, row_major(node.type.rank)
        shape, home = (*node.shape[:-1], rows), self._home(node, order)
        totals = Home(self.new_buffer("totals", node.dtype, sizes.product(shape)), shape, order)
        cells, index = loop_index("i", shape), loop_index("i", node.shape)
        self._map(cells, totals, cells, scalars.literal(0, node.dtype))
        row = scalars.as_index(self.expressions.element(picks, index))
        address, inside = totals.address([*index[:-1], row]), scalars.in_range(row, rows)
        held = scalars.load(totals.buffer, address, inside)
        total = scalars.apply("add", held, self.expressions.element(values, index))
        stores = (
            Store(home.buffer, home.address(index), held),
            Store(totals.buffer, address, total, when=inside),
        )
        self._add(Recurrence(_axes(index), stores, _axes(index[-1:])))
        return home

    def _chacha20(self, node: Node) -> Home:
        """A point stores all words of its block, since they are computed together."""
        index = loop_index("i", node.shape[:-1])
        home = self._home(node, (len(index), *range(len(index))))
        state = (self.expressions.element(x, index) for x in node.inputs)
        block = scalars.apply("chacha20", *state, dtype=node.dtype)
        stores = (
            Store(home.buffer, home.address([*index, i]), scalars.word(block, i))
            for i in range(p.ChaCha20.WORDS)
        )
        self._add(MapReduce(_axes(index), tuple(stores)))
        return home

    def _matrix_product(self, node: Node, op: p.Contract) -> Home:
        index, inner = loop_index("i", node.shape), loop_index("k", term_shape(node))
        at = dict(zip(op.result + op.summed, index + inner, strict=True))
        left = self._operand("l", node.inputs[0], [at[label] for label in op.left])
        right = self._operand("r", node.inputs[1], [at[label] for label in op.right])
        reads_square = not self.storage.squares.isdisjoint(node.inputs)
        home = self._home(node, layouts.of_product(node, self.graph.users[node], reads_square))
        store = Store(home.buffer, home.address(index), scalars.Product(node.dtype))
        self._add(Contraction(_axes(index), (store,), _axes(inner), left, right))
        return home

    def _operand(self, side: str, node: Node, index: Sequence[Size]) -> Operand:
        if not isinstance(node.op, p.Window) or node in self.homes:
            return Operand(self.expressions.element(node, index))
        count = len(node.op.slides)
        lead = len(index) - 2 * count
        under, positions = list(index[:lead]), []
        for axis, slide in enumerate(node.op.slides, start=lead):
            reach = index[axis] * slide.stride + index[axis + count] * slide.dilation
            if len(sizes.names_in(reach)) == 2:
                length = (node.shape[axis] - 1) * slide.stride + slide.span
                positions.append((Name(f"%{side}{axis}", length), reach))
                reach = positions[-1][0].size
            under.append(reach - slide.padding[0])
        return Operand(self.expressions.under_window(node, under), tuple(positions))

    def _thin_product(self, node: Node) -> Home:
        """Depthwise convolution and its kin: the large operand sets the order of the result."""
        large = max(node.inputs, key=lambda operand: self.estimate.size(operand.type.count))
        if not isinstance(large.op, p.Window) or not large.op.slides:
            return self._map_reduce(node)
        (image,) = large.inputs
        index = loop_index("i", image.shape)
        strides = layouts.strides_in(self.expressions.element(image, index), index, self.estimate)
        axis = min(range(len(index)), key=lambda a: strides[a] or float("inf"))
        is_channel = axis < len(index) - len(large.op.slides)
        order = layouts.channels_last(node) if is_channel else row_major(node.type.rank)
        return self._map_reduce(node, order)


def _axes(index: Sequence[Size]) -> tuple[Name, ...]:
    return tuple(atom for atom in map(sizes.as_atom, index) if isinstance(atom, Name))
