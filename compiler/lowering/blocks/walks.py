"""A sweep as walks, in which a square never leaves a GPU's registers.

    forward     rows:     s = q·k                 max, total and Σ p·v, online
    backward    rows:     s, dp = dy·v            max, total and Σ p·dp, online
                rows:     s, dp                   dq = Σ ds·k
                columns:  s, dp                   dk = Σ ds·q and dv = Σ p·dy

Each walk computes its scores again, and takes all sums whose statistics are known or can be found
online. Between walks, only those statistics are stored. What is summed over the rows gets a walk
that owns columns, so no two tiles add to one result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pullback.compiler.lowering.blocks.online import Factoring
from pullback.compiler.lowering.blocks.ranges import Ranges
from pullback.compiler.lowering.blocks.regions import Member
from pullback.compiler.lowering.blocks.sweeps import Sweep
from pullback.ir.kernels import (
    Contraction,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Scalar,
    Store,
    Target,
    Walk,
    scalars,
)
from pullback.ir.kernels.indexing import extent, temporary, unflatten, volume
from pullback.ir.kernels.scalars import Apply, apply
from pullback.ir.kernels.walks import GRAIN, Held, Score, Total
from pullback.ir.sizes import Name
from pullback.ir.types import BOOL, is_float


class _Unfit(Exception):
    """A member is none of a walk's parts."""


@dataclass(frozen=True, eq=False)
class _Sum:
    member: Member
    own: Name
    """The one of row and column that the walk keeps."""
    total: Total
    place: Load
    """Where the walk stores it."""
    rest: MapReduce | None = None
    """What is left to add up from there, such as the heads that share their keys."""


def walks_of(
    sweep: Sweep, ranges: Ranges | None, target: Target, plan: Plan
) -> list[Kernel | Walk] | None:
    """None unless they are quicker than the members one by one."""
    if (time := target.time) is None:
        return None

    def cost(steps: Iterable[Kernel | Walk]) -> float:
        return sum(time(step, plan) for step in steps)

    try:
        parts = _Parts(sweep)
        walks = parts.row_walks(is_online=plan.options.precision != "exact")
        if across := [x for x in parts.sums if x.own == parts.at.column]:
            walks += min([parts.walk(across)], [parts.walk([x]) for x in across], key=cost)
    except _Unfit:
        return None
    after = [*(x.rest for x in parts.sums if x.rest), *parts.row_results]
    if cost([*walks, *after]) >= cost(x.kernel for x in sweep.members):
        return None

    before, found = ranges.of(sweep, GRAIN) if ranges else ([], None)
    for i, walk in enumerate(walks if found else ()):
        assert ranges and found
        more, span = ranges.span(found, parts.at, walk.axes[-1], GRAIN)
        before, walks[i] = before + more, replace(walk, span=span)
    return [*before, *walks, *after]


class _Parts:
    """The members as scores and sums, with all maps written into the sums' terms."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.at = sweep, sweep.region.coordinates
        self.scores: dict[Load, Score] = {}
        """As a walk that owns rows has them."""
        self.sums: list[_Sum] = []
        self.statistics: set[Load] = set()
        self.row_results: list[MapReduce] = []
        self._values: dict[Scalar, Scalar] = {}
        for member in sweep.members:
            self._add(member)
        if any(map(self._is_tie, scalars.subexpressions(x.total.term for x in self.sums))):
            raise _Unfit

    def _add(self, member: Member) -> None:
        kernel, store = member.kernel.rewritten(scalars.Replacement(self._values)), member.store
        result, value = Load(store.buffer, store.index, ()), kernel.stores[0].value
        if store.when or member.split:
            raise _Unfit
        if isinstance(kernel, Contraction) and isinstance(value, scalars.Product):
            if member.summed:
                self._add_product(member, kernel)
            else:
                self.scores[result] = self._score(kernel)
        elif not isinstance(kernel, MapReduce) or not self.at.all >= set(kernel.axes):
            raise _Unfit
        elif member.summed:
            self._add_sum(member, Total(self._held(member), value, store.combine or "add"), [])
        else:
            self._values[result] = value
            if store.buffer in self.sweep.writes:
                self.row_results.append(kernel)

    def _score(self, kernel: Contraction) -> Score:
        at, sides = self.at, (kernel.left.value, kernel.right.value)
        own, walked = sides if at.row in sides[0].names else sides[::-1]
        if at.column in own.names or at.row in walked.names or not at.all >= set(kernel.axes):
            raise _Unfit
        depth, merging = _merged(kernel.summed)
        held = Held(f"score{len(self.scores)}", own.dtype)
        return Score(held, self._operand(own, merging), self._operand(walked, merging), depth)

    def _add_product(self, member: Member, kernel: Contraction) -> None:
        at, sides = self.at, (kernel.left.value, kernel.right.value)
        axes = [x for x in kernel.axes if x not in at.all]
        term, vector = sides if {at.row, at.column} <= sides[0].names else sides[::-1]
        if not at.all >= set(kernel.summed) or not term.names.isdisjoint(axes):
            raise _Unfit
        total = Total(self._held(member), apply("multiply", term, vector))
        if axes:
            if not vector.names.isdisjoint({at.row, at.column} - member.summed):
                raise _Unfit
            if {at.row, at.column} <= member.summed & vector.names:
                raise _Unfit
            width, merging = _merged(axes)
            total = Total(total.held, term, vector=self._operand(vector, merging), width=width)
        self._add_sum(member, total, axes)

    def _add_sum(self, member: Member, total: Total, axes: Sequence[Name]) -> None:
        at, store = self.at, member.store
        if member.summed.isdisjoint((at.row, at.column)) or not is_float(store.buffer.dtype):
            raise _Unfit
        # Where both are summed, the walk is along the one that the vector has.
        is_across = total.vector is not None and at.row in total.vector.names
        own = at.column if is_across or at.column not in member.summed else at.row
        index, rest = _merged(axes)[1].size(store.index), None
        place = Load(store.buffer, index, ())
        if len(member.summed) > 1:
            kept = (*at.outer, own, *filter(None, [total.width]))
            place = temporary(f"{store.buffer}.part", store.buffer.dtype, kept)
            whole = Store(store.buffer, index, place, total.combine)
            rest = MapReduce(kept, (whole,), origin=member.kernel.origin)
        elif store.buffer not in self.sweep.writes:
            place = Load(replace(store.buffer), index, ())
        if store.buffer in self.sweep.region.addresses:
            self._values[Load(store.buffer, store.index, ())] = place
            self.statistics.add(place)
        self.sums.append(_Sum(member, own, total, place, rest))

    def _held(self, member: Member) -> Held:
        return Held(f"total{len(self.sums)}", member.store.buffer.dtype)

    def _operand(self, value: Scalar, merging: scalars.Substitution) -> Scalar:
        if any(x in self.scores or x in self.statistics for x in scalars.loads_in([value])):
            raise _Unfit
        return merging.scalar(value)

    def _is_tie(self, x: Scalar) -> bool:
        """`score == maximum` needs the same bits in each walk, and tensor cores promise none."""
        if not isinstance(x, Apply) or x.dtype != BOOL or not is_float(x.operands[0].dtype):
            return False
        loads = scalars.loads_in([x])
        per_row = scalars.loads_in(y for y in x.operands if self.at.column not in y.names)
        return any(y in self.scores for y in loads) and not self.statistics.isdisjoint(per_row)

    def row_walks(self, is_online: bool) -> list[Walk]:
        waiting, walks = [x for x in self.sums if x.own == self.at.row], []
        while waiting:
            pending = self.statistics.intersection(x.place for x in waiting)
            peaks: dict[Scalar, tuple[Load, Held]] = {}
            factoring = Factoring(self.at.column, pending, peaks)
            taken: dict[_Sum, Total] = {}
            values: dict[Scalar, Scalar] = {}
            for x in waiting:
                total, scale = x.total, None
                if not factoring.needs(total.term):
                    if total.combine == "maximum":
                        peaks[total.term] = x.place, total.held
                elif is_online and total.combine == "add" and (found := factoring.of(total.term)):
                    if not factoring.needs(found.scale) <= values.keys():
                        continue
                    total = replace(total, term=found.term, peak=found.peak)
                    scale = scalars.Replacement(values).scalar(found.scale)
                else:
                    continue
                taken[x], values[x.place] = total, self._finished(total.held, scale)
            walks.append(self.walk([replace(x, total=y) for x, y in taken.items()], values))
            waiting = [x for x in waiting if x not in taken]
        return walks

    def _finished(self, held: Held, scale: Scalar | None) -> Scalar:
        """A sum of no terms is zero, though its scale is not a number."""
        if scale is None:
            return held
        has_terms = scalars.holds(scalars.conditions([extent(self.at.column) - 1]))
        return apply("select", has_terms, apply("multiply", held, scale), held)

    def walk(self, sums: Sequence[_Sum], values: dict[Scalar, Scalar] | None = None) -> Walk:
        at, own = self.at, sums[0].own
        used = scalars.loads_in(x.total.term for x in sums)
        scores = [score for load, score in self.scores.items() if load in used]
        if not scores:
            raise _Unfit
        if own == at.column:
            scores = [replace(x, own=x.walked, walked=x.own) for x in scores]
        stores = (
            Store(x.place.buffer, x.place.index, values[x.place] if values else x.total.held)
            for x in sums
        )
        walk = Walk(
            (*at.outer, own),
            tuple(stores),
            at.column if own == at.row else at.row,
            tuple(scores),
            tuple(x.total for x in sums),
            origin=sums[0].member.kernel.origin,
        )
        holding = scalars.Replacement({load: x.held for load, x in self.scores.items()})
        return walk.rewritten(holding)


def _merged(axes: Sequence[Name]) -> tuple[Name, scalars.Substitution]:
    """One axis for all. Its name goes by its length, so that equal operands are one value."""
    if not isinstance(length := volume(axes), int) or not length:
        raise _Unfit
    merged = Name(f"%d{length}", length)
    digits = unflatten(merged.size, list(map(extent, axes)))
    return merged, scalars.Substitution(dict(zip(axes, digits, strict=True)))
