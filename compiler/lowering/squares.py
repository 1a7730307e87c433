"""Which products are squares: so much larger than their operands that blocks of them pay."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.ir import Graph, Node, Size, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import postorder
from pullback.ir.kernels import Estimator

# Up to this depth, a product takes little longer than storing and loading its result.
SHALLOW = 256
_FEWEST_ROWS = 32
_FEWEST_COLUMNS = 96
# With an operand that all rows share, a hidden layer is no square, and a vocabulary is one.
_COLUMNS_PER_DEPTH = 8
# And it is computed again only for this many rows, which make it far larger than that operand.
ROWS_PER_DEPTH = 4
# A named size may later be far above its typical value.
_NAMED_LENGTH = 2048
_VIEWS = p.Reshape | p.Transpose


def generous(estimate: Estimator) -> Estimator:
    return estimate.at_least(_NAMED_LENGTH)


def is_square(is_batched: bool, rows: Size, columns: Size, depth: Size) -> bool:
    """`is_batched` says whether both operands have an axis of the result, such as the heads."""
    if not isinstance(depth, int) or sizes.at_most(rows, _FEWEST_ROWS - 1):
        return False
    if not isinstance(columns, int):
        return depth <= SHALLOW and not isinstance(rows, int)
    return columns >= max(_FEWEST_COLUMNS, depth * (1 if is_batched else _COLUMNS_PER_DEPTH))


def families_in(graph: Graph) -> dict[Node, set[Node]]:
    """Each square product, with what is computed from it point by point."""

    def pointwise_users(node: Node) -> list[Node]:
        return [x for x in graph.users[node] if isinstance(x.op, p.Elementwise | p.Cast | _VIEWS)]

    products = filter(_is_square_product, graph.nodes)
    return {product: set(postorder([product], pointwise_users)) for product in products}


def members_of(graph: Graph) -> set[Node]:
    return set().union(*families_in(graph).values())


def squares_in(graph: Graph) -> dict[Node, set[Node]]:
    """Those families that nothing needs whole."""
    found, outputs = {}, set(graph.outputs)
    for product, family in families_in(graph).items():
        users = {user for node in family for user in graph.users[node]} - family
        if family.isdisjoint(outputs) and all(map(_takes_blocks, users)):
            found[product] = family
    return found


def _takes_blocks(user: Node) -> bool:
    return isinstance(user.op, p.Reduction | p.Contract | p.Scatter) or is_one_pick(user)


def is_one_pick(node: Node) -> bool:
    """Whether it gathers one element from each row."""
    if not isinstance(node.op, p.Gather):
        return False
    rows = node.inputs[0].shape[:-1]
    return node.op.batch == len(rows) and node.type.count == sizes.product(rows)


def is_worth_repeating(square: Node, has_statistics: bool) -> bool:
    """A batch of products is. One with a shared weight is only if its result is far the larger.

    A hidden layer is not: nothing reduces its rows, so it would not run in blocks.
    """
    is_batched, rows, columns, depth = _geometry(square)
    is_layer = not has_statistics and isinstance(columns, int) and columns != rows
    is_tall = not isinstance(rows, int) or sizes.at_most(ROWS_PER_DEPTH * depth, rows)
    return is_batched or (is_tall and not is_layer)


def _is_square_product(node: Node) -> bool:
    if not isinstance(node.op, p.Contract) or any(isinstance(x.op, p.Window) for x in node.inputs):
        return False
    return node.type.is_float and is_square(*_geometry(node))


def _geometry(product: Node) -> tuple[bool, Size, Size, Size]:
    op = product.op
    assert isinstance(op, p.Contract)
    extents = op.extents(product.inputs)

    def volume(labels: Sequence[str]) -> Size:
        return sizes.product(extents[label] for label in labels)

    rows = volume([label for label in op.result if label not in op.right])
    columns = volume([label for label in op.result if label not in op.left])
    is_batched = any(label in op.left and label in op.right for label in op.result)
    return is_batched, rows, columns, volume(op.summed)
