"""Batches whose embedding bags come as one list of look-ups, and the offsets that cut it up.

    indices[length], offsets[batch], target[batch]

An example is its row of the other tensors, and its stretch of the list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.model import Model, swapped
from pullback.ir import Node, Size, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError, UnsupportedError
from pullback.ir.graph import beneath, postorder
from pullback.ops.embedding import bag_of_each, first_in_bag

_ADVICE = "give such a bag a padded [batch, bag] index"


@dataclass(frozen=True)
class Bags:
    """Tensors go by their positions in the batch. Any that is not named has a row an example."""

    ends: Mapping[int, bool] = field(default_factory=dict)
    """For each tensor of offsets, whether the end of the last bag follows."""
    lists: Mapping[int, int] = field(default_factory=dict)
    """For each list, of indices or of their weights, its offsets."""

    @classmethod
    def of(cls, model: Model) -> Bags:
        """From the model of a whole batch."""
        positions = {x.node: i for i, x in enumerate(model.inputs.values())}
        ends: dict[int, bool] = {}
        lists: dict[int, int] = {}
        for call, offsets in _bag_numbers(model).items():
            for pool in (x for x in model.graph.nodes if isinstance(x.op, p.Scatter)):
                # Padding may have been taken out of the bags.
                if call not in (pool.inputs[1], *pool.inputs[1].inputs):
                    continue
                ends.setdefault(offsets, call.inputs[0].shape[0] != pool.shape[0])
                for x in _rows_behind(pool, call):
                    if x in positions and lists.setdefault(positions[x], offsets) != offsets:
                        raise UnsupportedError(
                            f"batch[{positions[x]}]: expected look-ups that one tensor of offsets "
                            f"cuts into examples, got two; {_ADVICE}"
                        )
        return cls(ends, dict(sorted(lists.items())))

    def require_rows(self, shapes: Sequence[Sequence[int]]) -> None:
        """The last tensor counts the examples."""
        if scalars := [position for position, shape in enumerate(shapes) if not shape]:
            raise ShapeError(
                f"batch[{scalars[0]}]: expected one row for each example, got a tensor of no axes. "
                "Pass what all examples share as a Python number, or keep it in a buffer"
            )
        if (last := len(shapes) - 1) in self.lists or self.ends.get(last):
            raise ShapeError(
                f"batch[{last}]: expected the last tensor to have one row for each example, got a "
                "bag's look-ups or offsets; put the labels last"
            )
        count = shapes[self.first_of_rows(len(shapes))][0]
        advice = "Repeat what all examples share along a first axis, or keep it in a buffer"
        if self.ends:
            advice = (
                "With offsets, an nn.EmbeddingBag may have one bag for each example; give any "
                "other a padded [batch, bag] index"
            )
        for position, shape in enumerate(shapes):
            expected = count + self.ends.get(position, False)
            if position not in self.lists and shape[0] != expected:
                raise ShapeError(
                    f"batch[{position}]: expected one row for each of the {count} examples, got "
                    f"shape {[*shape]}. {advice}"
                )

    def first_of_rows(self, count: int) -> int:
        """Among so many tensors, the first with exactly one row for each example."""
        return next(i for i in range(count) if i not in self.lists and not self.ends.get(i))

    def length(self, position: int, examples: Size, lookups: Size) -> Any:
        """Of that tensor's first axis."""
        return lookups if position in self.lists else examples + self.ends.get(position, False)

    def names(self) -> dict[int, str]:
        """For the lists' lengths. Those with the same offsets have the same."""
        firsts = {offsets: i for i, offsets in reversed(list(self.lists.items()))}
        return {i: f"length_{firsts[offsets]}" for i, offsets in self.lists.items()}

    def each_example(self, batch: Sequence[Any]) -> Iterator[list[Any]]:
        """Batches of one, of arrays or of torch's tensors."""
        for i in range(len(batch[-1])):
            example = [x[i : i + 1] for x in batch]
            for position, has_end in self.ends.items():
                example[position] = batch[position][i : i + 1 + has_end] - batch[position][i]
            for position, offsets in self.lists.items():
                bounds = [*batch[offsets][i : i + 2], None]
                example[position] = batch[position][bounds[0] : bounds[1]]
            yield example

    def owners(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """For each list, the example of each of its rows."""
        pairs = [(batch[offsets], batch[i].shape[0]) for i, offsets in self.lists.items()]
        if fixed := [length for _, length in pairs if sizes.as_atom(length) is None]:
            raise UnsupportedError(
                "for per-example gradients, expected a model that takes any number of look-ups, "
                f"got one that needs {fixed[0]}; {_ADVICE}"
            )
        return [bag_of_each(*pair, "embedding_bag") for pair in pairs]

    def numbered(self, model: Model, bag_numbers: Callable[[Size], Tensor]) -> Model:
        """Without its offsets. The argument gives the bag of each of so many look-ups."""
        if not self.ends:
            return model
        swaps = {call: bag_numbers(call.shape[0]).node for call in _bag_numbers(model)}
        model = model.replace(outputs=swapped(model.outputs, swaps))
        _refuse_other_uses(model, self)
        return model


NO_BAGS = Bags()


def _bag_numbers(model: Model) -> dict[Node, int]:
    """The nodes that number the look-ups by an input's offsets, each with that input's position."""
    positions = {x.node: i for i, x in enumerate(model.inputs.values())}
    found = {}
    for call in (x for x in model.graph.nodes if _is_call(x, bag_of_each.name)):
        offsets = beneath(call.inputs[0], p.Cast)
        if offsets in positions:
            found[call] = positions[offsets]
    return found


def _rows_behind(pool: Node, numbers: Node) -> list[Node]:
    """What it is computed from, row by row."""

    def sources(node: Node) -> list[Node]:
        inputs = node.inputs[1:] if isinstance(node.op, p.Gather) else node.inputs
        return [x for x in inputs if x.shape[:1] == numbers.shape and x is not numbers]

    return postorder([pool], sources)


def _refuse_other_uses(model: Model, bags: Bags) -> None:
    """In a whole batch, the offsets and a look-up's position depend on the other examples."""
    inputs = list(model.inputs.values())
    offsets = {inputs[i].node for i in bags.ends}
    lengths = {name for i in bags.lists for name in sizes.names_in(inputs[i].shape[0])}
    for node in inline_calls(model.graph, lambda call: _is_call(call, first_in_bag.name)).nodes:
        is_position = isinstance(node.op, p.Iota) and sizes.names_in(node.shape[0]) & lengths
        is_count = isinstance(node.op, p.SizeValue) and sizes.names_in(node.op.size) & lengths
        if is_position or is_count or not offsets.isdisjoint(node.inputs):
            raise UnsupportedError(
                f"{node.origin or 'the model'}: for per-example gradients, expected the offsets "
                f"and the number of look-ups to serve the bags alone, got another use; {_ADVICE}"
            )


def _is_call(node: Node, name: str) -> bool:
    return isinstance(node.op, p.Call) and node.op.function.name == name
