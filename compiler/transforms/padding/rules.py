"""The padded form of each primitive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from pullback import ops
from pullback.compiler.transforms.data_sizes import Marked, data_in, upper_bound, without_serials
from pullback.compiler.transforms.padding.calls import padded_call
from pullback.compiler.transforms.padding.loops import padded_loop
from pullback.compiler.transforms.padding.scope import (
    Padded,
    Patterns,
    Refusal,
    Scope,
    data_of,
    extents,
    first_of,
    marks,
)
from pullback.ir import Node, Size, Tensor, as_tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, beneath
from pullback.ir.primitives.movement import put
from pullback.ir.types import Shape
from pullback.ops.indexing import gather_across


def padded(tensors: Sequence[Tensor], bounds: Mapping[Size, Size] | None = None) -> list[Tensor]:
    """The same values, whose own shapes are not from data. The caller checks any `bounds`."""
    nodes, bounds = ancestry(y.node for y in tensors), dict(bounds or {})
    # An item has no bound of its own, but as the length of a slice it has that of the whole.
    for cut in (x for x in nodes if isinstance(x.op, p.Slice)):
        pairs = zip(cut.shape, cut.inputs[0].shape, strict=True)
        bounds |= {part: whole for part, whole in pairs if upper_bound(whole) is not None}
    # A checkpoint computes a mask twice. The first serves both, so that their patterns agree.
    masks = {x.shape[0]: x.inputs[0] for x in reversed(nodes) if isinstance(x.op, Marked)}
    scope = Scope(_rebuilt, bounds, masks)
    return [scope.visit(y.node).cells for y in tensors]


def needs_padding(tensors: Sequence[Tensor]) -> bool:
    return any(map(data_of, ancestry(y.node for y in tensors)))


def _rebuilt(scope: Scope, node: Node) -> Padded:
    op, inputs = node.op, [scope.visit(x) for x in node.inputs]

    def result(cells: Tensor, patterns: Patterns = (None,) * node.type.rank) -> Padded:
        return Padded(cells, node.shape, patterns)

    def applied(op: p.Elementwise | p.Cast | p.Check, operands: Sequence[Padded]) -> Padded:
        return result(Tensor(Node(op, *(x.cells.node for x in operands))), operands[0].patterns)

    if isinstance(op, p.Check):
        op = dataclasses.replace(op, message=without_serials(op.message))
    if not data_of(node):
        return result(Tensor(Node(op, *(x.cells.node for x in inputs))))
    try:
        match op:
            case p.SizeValue(size):
                return result(scope.value(size))
            case p.Iota(count):
                return result(scope.ranks_in(pattern := scope.pattern(count), count), [pattern])
            case Marked():
                mask, pattern = scope.marked(node.shape[0])
                return result(scope.ranks_in(mask.patterns[0], mask.shape[0]), [pattern])
            case p.Elementwise() | p.Cast():
                return applied(op, scope.aligned(inputs, node.type.rank))
            case p.Check():
                x, ok = map(scope.spread, scope.aligned(inputs, node.type.rank))
                return applied(op, [x, ok.cleared(True)])
            case p.Random():
                return _random(scope, node, *inputs)
            case p.Broadcast(shape):
                (x,) = inputs
                wide = extents(shape, x.patterns)
                return x._replace(cells=x.cells.broadcast_to(wide), shape=shape, is_clear=False)
            case p.Transpose(order):
                (x,) = inputs
                patterns = [x.patterns[axis] for axis in order]
                return Padded(x.cells.apply(op), node.shape, patterns, x.is_clear)
            case p.Reshape(shape):
                return _reshape(scope, inputs[0], shape)
            case p.Reduction(axes):
                x = scope.spread(inputs[0], axes)
                x = x.cleared(_identity(node)) if any(x.patterns[a] for a in axes) else x
                patterns = [None if a in axes else own for a, own in enumerate(x.patterns)]
                return result(x.cells.apply(op), patterns)
            case p.Contract():
                return _contract(scope, op, node.shape, inputs)
            case p.Concat(axis):
                return _concat(scope, axis, node.shape, inputs)
            case p.Slice() | p.Pad():
                return _lattice(scope, op, inputs[0])
            case p.Flip(axes):
                x = scope.spread(inputs[0], axes)
                pairs = enumerate(x.patterns)
                patterns = [ops.flip(Tensor(y)).node if y and a in axes else y for a, y in pairs]
                return result(x.cells.apply(op), patterns)
            case p.Gather():
                return _gather(scope, op, node, *inputs)
            case p.Scatter():
                return _scatter(scope, op, node, *inputs)
            case p.Tally():
                values, index = map(scope.spread, scope.aligned(inputs, node.type.rank))
                return result(values.cleared().cells.apply(op, index.cells), values.patterns)
            case p.Window() | p.Unwindow():
                return _slide(scope, op, node.shape, inputs[0])
            case p.Call(function, output):
                if (key := (function, node.inputs)) not in scope.calls:
                    scope.calls[key] = padded_call(scope, function, inputs)
                return scope.calls[key][output]
            case p.Scan(loop, output):
                if (loop, node.inputs) not in scope.calls:
                    scope.calls[loop, node.inputs] = padded_loop(scope, loop, inputs)
                return scope.calls[loop, node.inputs][output]
        raise Refusal("expected sizes that are known before the call")
    except Refusal as refusal:
        where = node.origin and f", in {node.origin}"
        raise UnsupportedError(
            f"cannot compile {op.name} over a size that depends on data{where}: {refusal}"
        ) from None


def _random(scope: Scope, node: Node, key: Padded, counter: Padded) -> Padded:
    counter = scope.spread(counter)
    if isinstance(beneath(node.inputs[1], p.Cast, p.Reshape).op, p.Iota):
        # Any distinct counters will do, and these do not depend on the other examples.
        numbers = iota(counter.cells.size).reshape(counter.cells.shape)
        counter = counter._replace(cells=numbers.astype(node.dtype))
    bits = scope.laid(key, counter.patterns).cells.apply(node.op, counter.cells)
    return Padded(bits, node.shape, counter.patterns)


def _reshape(scope: Scope, x: Padded, shape: Shape) -> Padded:
    """Each group of axes is merged into one, and that is split."""
    patterns: list[Node | None] = [None] * len(shape)
    if 0 in shape:
        return Padded(full(extents(shape, patterns), 0, x.cells.dtype), shape, patterns)
    groups = list(_groups(x.shape, shape))
    x = scope.spread(x, [a for old, new in groups if len(old + new) > 2 for a in old])
    lengths = tuple(sizes.product(x.shape[a] for a in old) for old, _ in groups)
    merged = [_merged(x.shape, x.patterns, old) for old, _ in groups]
    for (_, new), pattern in zip(groups, merged, strict=True):
        for axis in new:
            patterns[axis] = scope.pattern(shape[axis]) if new[1:] else pattern
    wanted = [_merged(shape, patterns, new) for _, new in groups]
    if wanted != merged:
        flat = x.cells.reshape(extents(lengths, merged))
        x = scope.laid(Padded(flat, lengths, merged), wanted)
    return Padded(x.cells.reshape(extents(shape, patterns)), shape, patterns, x.is_clear)


def _contract(scope: Scope, op: p.Contract, shape: Shape, inputs: Sequence[Padded]) -> Padded:
    sides = list(zip((op.left, op.right), inputs, strict=True))
    patterns = {}
    for labels, x in sides:
        for label, size in zip(labels, x.shape, strict=True):
            own = [y.patterns[names.index(label)] for names, y in sides if label in names]
            patterns[label] = first_of(own) or scope.pattern(size)
    a, b = (scope.laid(x, [*map(patterns.get, labels)]).cleared().cells for labels, x in sides)
    return Padded(a.apply(op, b), shape, [*map(patterns.get, op.result)]).entered()


def _concat(scope: Scope, axis: int, shape: Shape, inputs: Sequence[Padded]) -> Padded:
    parts = [scope.spread(x, [axis]) for x in inputs]
    patterns = [first_of([x.patterns[a] for x in parts]) for a in range(len(shape))]
    parts = [
        scope.laid(x, [*patterns[:axis], x.patterns[axis], *patterns[axis + 1 :]]) for x in parts
    ]
    if patterns[axis]:
        patterns[axis] = ops.concat([marks(x.patterns[axis], x.shape[axis]) for x in parts]).node
    return Padded(ops.concat([x.cells for x in parts], axis), shape, patterns)


def _lattice(scope: Scope, op: p.Slice | p.Pad, x: Padded) -> Padded:
    starts, steps, shape = list(op.starts), list(op.steps), list(op.shape)
    for axis, (start, step, size) in enumerate(zip(starts, steps, shape, strict=True)):
        if not data_in(start, size, length := x.shape[axis]):
            continue
        if (start, step, size) != (0, 1, length):
            x, pattern = scope.spread(x, [axis]), scope.pattern(size)
            index, first = scope.ranks_in(pattern, size), scope.value(start)
            if isinstance(op, p.Slice):
                index = first + index * step
            else:
                index = ((index - first) % step == 0).select((index - first) // step, -1)
            cells = gather_across(x.cells, scope.cells_at(x.patterns[axis], index), axis)
            if isinstance(op, p.Pad) and op.fill:
                is_inside = (index >= 0) & (index < scope.value(length))
                is_inside = is_inside.reshape(index.shape, [1] * (cells.ndim - axis - 1))
                cells = is_inside.select(cells, as_tensor(op.fill, cells.dtype))
            patterns = [*x.patterns[:axis], pattern, *x.patterns[axis + 1 :]]
            x = Padded(cells, put(x.shape, axis, size), patterns).entered()
        starts[axis], steps[axis], shape[axis] = 0, 1, x.cells.shape[axis]
    rest = dataclasses.replace(op, starts=(*starts,), steps=(*steps,), shape=(*shape,))
    is_idle = set(starts) == {0} and set(steps) == {1} and rest.shape == x.cells.shape
    return Padded(x.cells if is_idle else x.cells.apply(rest), op.shape, x.patterns)


def _gather(scope: Scope, op: p.Gather, node: Node, table: Padded, index: Padded) -> Padded:
    if _picks_by_mask(node.inputs[1], table.shape[0]) and not op.batch:
        mask, pattern = scope.marked(index.shape[0])
        table = scope.laid(table, [*mask.patterns, *table.patterns[1:]])
        return Padded(table.cells, node.shape, [pattern, *table.patterns[1:]]).entered()
    table, index = map(scope.spread, scope.aligned([table, index], op.batch))
    rows, *rest = table.patterns[op.batch :]
    cells = table.cells.apply(op, scope.cells_at(rows, index.cells))
    return Padded(cells, node.shape, [*index.patterns, *rest]).entered()


def _scatter(scope: Scope, op: p.Scatter, node: Node, values: Padded, index: Padded) -> Padded:
    values, index = map(scope.spread, scope.aligned([values, index], len(index.shape)))
    rest = values.patterns[len(index.shape) :]
    if _picks_by_mask(node.inputs[1], op.rows) and not op.batch:
        mask, pattern = scope.marked(index.shape[0])
        cells = scope.laid(values, [pattern, *rest]).cleared(_identity(node)).cells
        return Padded(cells, node.shape, [*mask.patterns, *rest])
    rows = scope.pattern(op.rows)
    wide = dataclasses.replace(op, rows=rows.shape[0]) if rows else op
    cells = values.cleared(_identity(node)).cells.apply(wide, scope.cells_at(rows, index.cells))
    return Padded(cells, node.shape, [*index.patterns[: op.batch], rows, *rest])


def _slide(scope: Scope, op: p.Window | p.Unwindow, shape: Shape, x: Padded) -> Padded:
    """A window needs its neighbours, so the axes under it are packed."""
    lead, rank = min(len(shape), len(x.shape)) - len(op.slides), len(op.slides)
    if data_in(*(width for slide in op.slides for width in slide.padding)):
        raise Refusal("expected padding that is known before the call")
    lengths = op.lengths if isinstance(op, p.Unwindow) else x.shape[lead:]
    bounds = tuple(scope.bound(n) if data_in(n) else n for n in lengths)

    def patterns(shape: Shape) -> Patterns:
        is_windows = len(shape) > lead + rank
        extents = map(p.Slide.positions, op.slides, bounds) if is_windows else bounds
        pairs = zip(shape[lead:], extents, strict=False)
        own = [scope.packed(n, extent) if data_in(n) else None for n, extent in pairs]
        return [*x.patterns[:lead], *own, *[None] * rank * is_windows]

    x = scope.laid(x, patterns(x.shape))
    if isinstance(op, p.Unwindow):
        cells = x.cleared().cells.apply(p.Unwindow(op.slides, bounds))
        return Padded(cells, shape, patterns(shape))
    # Cleared here, a convolution's windows go straight into its product.
    y = Padded(x.cleared(op.fill).cells.apply(op), shape, patterns(shape), not op.fill)
    return y.entered() if data_in(*lengths) else y


def _merged(shape: Shape, patterns: Patterns, axes: Sequence[int]) -> Node | None:
    """The pattern of those axes as one."""
    own, patterns = tuple(shape[a] for a in axes), [patterns[a] for a in axes]
    if len(axes) == 1 or not any(patterns):
        return patterns[0]
    marks = Padded(as_tensor(0), own, patterns).is_real.broadcast_to(extents(own, patterns))
    return marks.reshape(marks.size).node


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements on both sides of a reshape."""
    sources, targets = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    ends = {sizes.product(new[: axis + 1]): i + 1 for i, axis in enumerate(targets)}
    i = j = 0
    for stop, axis in enumerate(sources, 1):
        if end := ends.get(sizes.product(old[: axis + 1])):
            yield sources[i:stop], targets[j:end]
            i, j = stop, end


def _picks_by_mask(index: Node, rows: Size) -> bool:
    return isinstance(index.op, Marked) and index.inputs[0].shape == (rows,)


def _identity(node: Node) -> float:
    return types.lowest(node.dtype) if isinstance(node.op, p.Max | p.ScatterMax) else 0
