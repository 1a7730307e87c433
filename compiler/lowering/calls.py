"""Lower a claimed node to a `LibraryCall`. An operand is copied unless it lies densely already."""

from __future__ import annotations

from collections.abc import Iterable

from pullback.compiler.lowering.expressions import Home, loop_index
from pullback.compiler.lowering.loops import Writer
from pullback.ir import Node
from pullback.ir.kernels import Buffer, LibraryCall, Load, Repeat, Step
from pullback.ir.kernels.calls import Claimed
from pullback.ir.stage import row_major


class CallWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._copies: dict[Node, Buffer] = {}

    def write(self, node: Node, op: Claimed) -> None:
        writer, operands = self._writer, tuple(map(self._operand, node.inputs))
        wanted, index = writer.wanted.get(node), loop_index("i", node.shape)
        home = writer.new_home(node, row_major(node.type.rank))
        if wanted and wanted.address(index) == home.address(index):
            home = wanted
        call = LibraryCall(
            op.callee, op.summary, operands, home.buffer, origin=node.origin, phase=writer.phase
        )
        writer.steps.append(call)
        writer.homes[node] = home
        if wanted and wanted is not home:
            writer.homes[node] = writer.copy(node, wanted)

    def _operand(self, node: Node) -> Buffer:
        if node not in self._copies:
            writer, index = self._writer, loop_index("i", node.shape)
            found = writer.expressions.element(node, index)
            dense: Home = writer.new_home(node, row_major(node.type.rank))
            if isinstance(found, Load) and not found.when and found.index == dense.address(index):
                return found.buffer
            self._copies[node] = writer.copy(node, dense).buffer
        return self._copies[node]


def fallible_results(steps: Iterable[Step]) -> list[Buffer]:
    """What the steps that call a library write. No state may change until all of these exist."""
    return [x for step in steps if _calls(step) for x in step.writes]


def _calls(step: Step) -> bool:
    return any(map(_calls, step.steps)) if isinstance(step, Repeat) else type(step) is LibraryCall
