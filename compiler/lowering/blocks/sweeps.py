"""A region as passes over its rows, each of which computes every block that it needs.

Results share a sweep unless one is needed whole for the other. The gradients of attention wait for
its output to go through the rest of the model, and so get a second sweep. Those of a mean loss
wait for nothing, so they follow each block's forward pass at once.

Nothing of a region is kept between sweeps, not even a row's maximum. A block thus always agrees
with its own statistics to the bit, which `x == max(x)` relies on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pullback.compiler.lowering.blocks.regions import Finder, Member, Region, coordinates_of
from pullback.compiler.lowering.squares import ROWS_PER_DEPTH, SHALLOW, generous
from pullback.ir.graph import postorder
from pullback.ir.kernels import Buffer, Contraction, Estimator, Plan, Step, Target
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import Rewriter
from pullback.ir.lazy import cached_property

# A deep product with a weight is computed again only to save this many times the cache.
_HUGE = 16


@dataclass(frozen=True, eq=False)
class Sweep:
    region: Region
    members: tuple[Member, ...]
    writes: tuple[Buffer, ...]

    @cached_property
    def reads(self) -> list[Buffer]:
        loads = (load for member in self.members for load in member.kernel.loads)
        return list(dict.fromkeys(x.buffer for x in loads if not self.region.is_inner(x)))

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, *self.writes]

    def rewritten(self, rewriter: Rewriter) -> Sweep:
        members = (replace(x, kernel=x.kernel.rewritten(rewriter)) for x in self.members)
        return replace(self, members=tuple(members))


@dataclass(frozen=True)
class _Choice:
    steps: list[Step | Sweep]
    repeated: int
    """How many products it computes again."""


def with_sweeps(plan: Plan, target: Target) -> list[Step | Sweep]:
    steps: list[Step | Sweep] = list(plan.steps)
    estimate, finder = Estimator(plan.typical_sizes), None
    for seed in plan.steps:
        if not isinstance(seed, Contraction) or not any(coordinates_of(seed, estimate)):
            continue
        finder = finder or Finder(steps, {*plan.arguments}, estimate)
        choices = []
        for region in filter(_is_chain, finder.regions(seed)):
            choice = _swept(steps, region)
            choices += [choice] if _pays(region, choice.repeated, estimate, target) else []
            if choices and choice.repeated <= 1:
                break  # With rows and columns swapped it could do no better.
        if choices:
            steps, finder = min(choices, key=lambda choice: choice.repeated).steps, None
    return steps


def _is_chain(region: Region) -> bool:
    """Whether its rows are reduced: to a statistic, or else by a second product."""
    at, width = region.coordinates, extent(region.coordinates.column)
    is_layer = not at.outer and isinstance(width, int) and width != extent(at.row)
    is_mixed = any(x.summed == {at.column} for x in _products(region.members.values()))
    return region.has_statistics or (is_mixed and not is_layer)


def _products(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if isinstance(member.kernel, Contraction)]


def _pays(region: Region, repeated: int, estimate: Estimator, target: Target) -> bool:
    at, square = region.coordinates, next(iter(region.addresses))
    if repeated > len(_products(region.members.values())):
        return False
    if at.outer or not isinstance(extent(at.column), int):
        return True
    if not repeated or at.depth <= SHALLOW // 2:
        return generous(estimate).size(square.nbytes) >= target.cache_bytes
    is_huge = estimate.size(square.nbytes) >= _HUGE * target.cache_bytes
    return is_huge and estimate.extent(at.row) >= ROWS_PER_DEPTH * at.depth


def _swept(steps: Sequence[Step | Sweep], region: Region) -> _Choice:
    """The steps with sweeps in place of the members, each where its first result was due."""
    after: dict[Buffer, int] = defaultdict(int)
    """How many sweeps must have run before it is whole."""
    last_written: dict[Buffer, int] = defaultdict(int)
    waits: list[int] = []
    earliest: dict[Member, int] = {}
    for position, step in enumerate(steps):
        member = region.members.get(position)
        if member is None:
            waits.append(max((after[buffer] for buffer in step.buffers), default=0))
        else:
            # What the same block wrote needs no finished sweep.
            loads = member.kernel.loads
            needs = [after[x.buffer] - region.is_inner(x) for x in loads]
            waits.append(max([after[member.store.buffer], *needs]))
            leaves = [x.buffer for x in loads if not region.is_inner(x)]
            # A scatter also waits for its table to be filled.
            earliest[member] = max(last_written[x] for x in (*leaves, member.store.buffer))
        for buffer in step.writes:
            after[buffer], last_written[buffer] = waits[-1] + (member is not None), position

    sinks = [i for i, member in region.members.items() if member.store.buffer in region.results]
    order = {i: (i, 0, i) for i in range(len(steps)) if i not in region.members}
    placed = {i: steps[i] for i in order}
    due, repeated = 0, -len(_products(region.members.values()))
    for number in sorted({waits[i] for i in sinks}):
        own = [i for i in sinks if waits[i] == number]
        sweep = _sweep(region, own)
        repeated += len(_products(sweep.members))
        due = max(due, own[0], *(earliest[member] for member in sweep.members))
        for i in [i for i in order if i <= due and waits[i] > number and i not in region.members]:
            order[i] = (due, 2 * number + 2, i)
        order[own[0]], placed[own[0]] = (due, 2 * number + 1, 0), sweep
    return _Choice([placed[i] for i in sorted(order, key=order.__getitem__)], repeated)


def _sweep(region: Region, sinks: Sequence[int]) -> Sweep:
    writers = {member.store.buffer: i for i, member in region.members.items()}

    def sources(position: int) -> list[int]:
        loads = region.members[position].kernel.loads
        return [writers[load.buffer] for load in loads if region.is_inner(load)]

    members = tuple(region.members[i] for i in sorted(postorder(sinks, sources)))
    return Sweep(region, members, tuple(region.members[i].store.buffer for i in sinks))
