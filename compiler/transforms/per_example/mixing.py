"""Prove that a graph keeps the examples of a batch apart, by following the axis that holds them.

    x[n, c] -> reshape -> [n·c] -> exp      each element still belongs to one example
    x[n, c] -> sum over n -> [1, c]         refused

Only a scalar may belong to several, since that is how a loss ends.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import Array, Graph, Node, Size, full, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, dependents, postorder
from pullback.ir.verify import size_names
from pullback.ops.recurrent import longest

# A prime that few models have as a size, so that no other axis passes for that of the examples.
PROOF_SIZE = 11


@dataclass(frozen=True)
class _Place:
    """Position i along `axis` belongs to example `i // run % PROOF_SIZE`."""

    axis: int
    run: Size = 1


_Places: TypeAlias = dict[Node, _Place | None]
"""None where examples have met. A node that depends on no example is absent."""


def require_apart(outputs: Sequence[Node], batch: Collection[Node]) -> None:
    """Each of `batch` holds `PROOF_SIZE` examples along its first axis."""
    graph = inline_calls(Graph((), tuple(outputs)), _is_padded_length)
    _follow(graph, dict.fromkeys(batch, _Place(0)))


def _is_padded_length(node: Node) -> bool:
    """Like the length of an axis, it is then each example's own."""
    return isinstance(node.op, p.Call) and node.op.function.name == longest.name


def _operands(node: Node) -> Sequence[Node]:
    """A check changes no value, whatever it compares."""
    if _is_padded_length(node):
        return ()
    return node.inputs[:1] if isinstance(node.op, p.Check) else node.inputs


def _follow(graph: Graph, places: _Places) -> _Places:
    loops = functools.cache(lambda loop, inputs: _in_loop(loop, inputs, places))
    for node in postorder(graph.outputs, _operands):
        sources = [(i, places[x]) for i, x in enumerate(_operands(node)) if x in places]
        if sources and isinstance(node.op, p.Scan):
            found = loops(node.op.loop, node.inputs)[node.op.output]
        else:
            found = {place and _followed(node, i, place) for i, place in sources}
        if not found:
            continue
        places[node] = _agreed(found)
        if places[node] is None and node.type.count != 1:
            hint = "; use GroupNorm or LayerNorm instead" if "BatchNorm" in node.origin else ""
            if isinstance(node.op, p.Scan):
                hint = "; give the examples the batch's first axis, as batch_first=True does"
            raise UnsupportedError(
                f"{node.origin or 'the function'} mixes the examples of a batch, or moves them in "
                "a way that cannot be followed: expected each example's result to depend on that "
                f"example alone, got a {node.op.name} across the examples in "
                f"{node.inputs[sources[0][0]].type}{hint}"
            )
    return places


def _agreed(found: set[_Place | None]) -> _Place | None:
    return next(iter(found)) if len(found) == 1 else None


def _in_loop(loop: p.Loop, inputs: Sequence[Node], outer: _Places) -> list[set[_Place | None]]:
    """For each result, the places that its examples may have."""
    sources = zip(loop.inputs, inputs, strict=True)
    given = {x: outer[source] for x, source in sources if source in outer}
    carries, xs, _ = loop.split(loop.inputs)
    for x in filter(given.__contains__, xs):
        if (place := given[x]) is not None and place.axis == 0:  # The steps are the examples.
            return [{None}] * len(loop.outputs)
        given[x] = place and _Place(place.axis - 1, place.run)
    while True:
        inner = _follow(loop.body, dict(given))
        pairs = zip(carries, loop.outputs, strict=False)
        carried = [{inner[x] for x in pair if x in inner} for pair in pairs]
        settled = {x: _agreed(found) for x, found in zip(carries, carried, strict=True) if found}
        if settled.items() <= given.items():
            break
        given |= settled
    stacked = ([inner[y]] if y in inner else [] for y in loop.outputs[loop.carries :])
    return [*carried, *({x and _Place(x.axis + 1, x.run) for x in found} for found in stacked)]


def _followed(node: Node, position: int, place: _Place) -> _Place | None:
    """Where the examples of one input are in the result."""
    source, axis, run = node.inputs[position], place.axis, place.run
    match node.op:
        case p.Reshape():
            return _with_stride(node, run * sizes.product(source.shape[axis + 1 :]))
        case p.Transpose(order):
            return _Place(order.index(axis), run)
        case p.Contract(left, right, result):
            label = (left, right)[position][axis]
            return _Place(result.index(label), run) if label in result else None
        case p.Flip(axes) | p.Reduction(axes):
            is_kept = axis not in axes
        case p.Slice(starts, steps, shape) | p.Pad(starts, steps, shape):
            is_kept = steps[axis] == 1 and _are_multiples(
                [starts[axis], shape[axis]], run * PROOF_SIZE
            )
        case p.Concat():
            is_kept = _are_multiples([x.shape[axis] for x in node.inputs], run * PROOF_SIZE)
        case p.Interleave(steps):
            is_kept = steps[axis] == 1
        case p.Window(slides):
            is_kept = axis < source.type.rank - len(slides)
        case p.Unwindow(slides):
            is_kept = axis < node.type.rank - len(slides)
        case p.Gather(batch) if position == 0 and axis >= batch:
            if axis == batch:
                return _gathered(node, run)
            return _Place(axis + node.type.rank - source.type.rank, run)
        case p.Scatter(batch) if axis >= batch:
            if axis < node.inputs[1].type.rank:
                return _scattered(node, place)
            return _Place(axis + node.type.rank - source.type.rank, run)
        case p.Tally():
            is_kept = axis < node.type.rank - 1
        case p.Gather() | p.Scatter():
            is_kept = True
        case op:
            is_kept = isinstance(op, p.Elementwise | p.Cast | p.Check | p.Random | p.Broadcast)
    return place if is_kept else None


def _with_stride(node: Node, stride: Size) -> _Place | None:
    """Where the examples are, if in row-major order the next begins every `stride` elements."""
    for axis, length in enumerate(node.shape):
        step = sizes.product(node.shape[axis + 1 :])
        if _are_multiples([stride], step) and _are_multiples([step * length], stride * PROOF_SIZE):
            return _Place(axis, stride // step)
    return None


def _are_multiples(lengths: Sequence[Size], unit: Size) -> bool:
    return unit != 0 and all(length % unit == 0 for length in lengths)


def _gathered(node: Node, run: Size) -> _Place | None:
    """Rows of examples are picked, which is in order if the index can be shown to be."""
    table, index = node.inputs
    assert isinstance(node.op, p.Gather)
    rows = table.shape[node.op.batch]
    places = (_Place(a, span) for a, n in enumerate(index.shape) for span in _runs(n))
    pairs = ((place, run) for place in places)
    return next((place for place, _ in _matching(index, rows, pairs)), None)


def _scattered(node: Node, place: _Place) -> _Place | None:
    """The look-ups of an embedding bag are added up like this, each example's in its own rows."""
    assert isinstance(node.op, p.Scatter)
    pairs = ((place, run) for run in _runs(node.op.rows))
    matches = _matching(node.inputs[1], node.op.rows, pairs)
    return next((_Place(node.op.batch, run) for _, run in matches), None)


def _matching(
    index: Node, rows: Size, pairs: Iterable[tuple[_Place, Size]]
) -> Iterator[tuple[_Place, Size]]:
    """The places of the picks and runs of the rows under which no pick meets another's row."""
    if (choices := _choices(index)) is None or not isinstance(rows, int):
        return
    positions = np.indices(choices.shape[1:], sparse=True)
    is_outside = (choices < 0) | (choices >= rows)
    for place, run in pairs:
        owners = positions[place.axis] // int(place.run) % PROOF_SIZE
        if np.all((choices // int(run) % PROOF_SIZE == owners) | is_outside):
            yield place, run


def _runs(length: Size) -> list[int]:
    """Those at which the examples fill an axis of that length."""
    share = length // PROOF_SIZE if isinstance(length, int) and length % PROOF_SIZE == 0 else 0
    low = [run for run in range(1, math.isqrt(share) + 1) if share % run == 0]
    return [*(share // run for run in low), *low]


def _choices(index: Node) -> Array | None:
    """All that it can be, along a new first axis, if data at most chooses among constants."""
    nodes = ancestry([index])
    variable = dependents(nodes, (x for x in nodes if isinstance(x.op, p.Input)))
    choices: dict[Node, list[Node]] = {}

    def sources(node: Node) -> Sequence[Node]:
        if node not in variable:
            return ()
        if isinstance(node.op, p.Reshape | p.Transpose | p.Slice | p.Concat):
            return node.inputs
        return node.inputs[1:] if node.op == p.Elementwise("select") else ()

    unknown = np.iinfo(index.dtype).max
    for node in postorder([index], sources):
        lists = [choices[x] for x in sources(node)]
        if not lists:
            choices[node] = [
                full(node.shape, unknown, node.dtype).node if node in variable else node
            ]
        elif isinstance(node.op, p.Elementwise):
            choices[node] = list(dict.fromkeys(x for own in lists for x in own))
        else:
            turns = range(max(map(len, lists)))
            choices[node] = [Node(node.op, *(own[i % len(own)] for own in lists)) for i in turns]
    if size_names(graph := Graph((), tuple(choices[index]))):
        return None
    values = np.stack(compile_graph(graph, "reference")())
    return None if unknown in values else values
