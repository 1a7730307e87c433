"""A region as passes over its rows, each of which computes every block that it needs.

Results share a sweep unless one is needed whole for the other. The gradients of attention wait for
its output to go through the rest of the model, and so get a second sweep. Those of a mean loss
wait for nothing, so they follow each block's forward pass at once.

Nothing of a region is kept between sweeps, not even a row's maximum. A block thus always agrees
with its own statistics to the bit, which `x == max(x)` relies on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.compiler.lowering.blocks.regions import Finder, Member, Region, coordinates_of
from pullback.compiler.lowering.squares import ROWS_PER_DEPTH, generous
from pullback.ir.graph import postorder
from pullback.ir.kernels import Buffer, Contraction, Estimator, Plan, Scatter, Step, Target
from pullback.ir.kernels.indexing import extent
from pullback.ir.lazy import cached_property

# A shared operand's product is computed again only if that saves this many times the cache.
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


def with_sweeps(plan: Plan, target: Target) -> list[Step | Sweep]:
    steps: list[Step | Sweep] = list(plan.steps)
    estimate, finder = Estimator(plan.typical_sizes), None
    for seed in plan.steps:
        if not isinstance(seed, Contraction) or not any(coordinates_of(seed, estimate)):
            continue
        finder = finder or Finder(steps, {*plan.arguments}, estimate)
        if (region := _chosen(finder, seed)) is None:
            continue
        rewritten = _swept(steps, region)
        sweeps = [x for x in rewritten if isinstance(x, Sweep) and x.region is region]
        if _pays(region, sweeps, estimate, target):
            steps, finder = rewritten, None
    return steps


def _chosen(finder: Finder, seed: Contraction) -> Region | None:
    """Rows are what is reduced along. Otherwise a second batch of products must sum them."""
    fallback = None
    for region in finder.regions(seed):
        if region.has_statistics:
            return region
        at = region.coordinates
        products = [x for x in region.members.values() if isinstance(x.kernel, Contraction)]
        if at.outer and any(x.summed == {at.column} for x in products):
            fallback = fallback or region
    return fallback


def _pays(region: Region, sweeps: Sequence[Sweep], estimate: Estimator, target: Target) -> bool:
    def products(members: Sequence[Member]) -> int:
        return sum(isinstance(member.kernel, Contraction) for member in members)

    needed = products(list(region.members.values()))
    repeated = sum(products(sweep.members) for sweep in sweeps) - needed
    at = region.coordinates
    if repeated > needed or at.outer:
        return repeated <= needed
    square = next(iter(region.addresses))
    if not repeated:
        return generous(estimate).size(square.count) * square.dtype.itemsize >= target.cache_bytes
    if not isinstance(extent(at.column), int):
        return True
    is_huge = estimate.size(square.count) * square.dtype.itemsize >= _HUGE * target.cache_bytes
    return is_huge and estimate.extent(at.row) >= ROWS_PER_DEPTH * at.depth


def _swept(steps: Sequence[Step | Sweep], region: Region) -> list[Step | Sweep]:
    """The steps with sweeps in place of the members, each where its first result was due."""
    after: dict[Buffer, int] = defaultdict(int)
    """How many sweeps must have run before it is whole."""
    last_written: dict[Buffer, int] = defaultdict(int)
    waits: list[int] = []
    for position, step in enumerate(steps):
        member = region.members.get(position)
        if member is None:
            waits.append(max((after[buffer] for buffer in step.buffers), default=0))
        else:
            # What the same block wrote needs no finished sweep.
            loads = member.kernel.loads
            needs = [after[x.buffer] - region.is_inner(x) for x in loads]
            waits.append(max([after[member.store.buffer], *needs]))
        for buffer in step.writes:
            after[buffer], last_written[buffer] = waits[-1] + (member is not None), position

    sinks = [i for i, member in region.members.items() if member.store.buffer in region.results]
    order = {i: (i, 0, i) for i in range(len(steps)) if i not in region.members}
    placed = {i: steps[i] for i in order}
    due = 0
    for number in sorted({waits[i] for i in sinks}):
        own = [i for i in sinks if waits[i] == number]
        sweep = _sweep(region, own)
        # A scatter's table is filled just before it.
        scatters = [i for i in own if isinstance(steps[i], Scatter)]
        due = max(due, own[0], *scatters, *(last_written[buffer] for buffer in sweep.reads))
        for i in [i for i in order if i <= due and waits[i] > number and i not in region.members]:
            order[i] = (due, 2 * number + 2, i)
        order[own[0]], placed[own[0]] = (due, 2 * number + 1, 0), sweep
    return [placed[i] for i in sorted(order, key=order.__getitem__)]


def _sweep(region: Region, sinks: Sequence[int]) -> Sweep:
    writers = {member.store.buffer: i for i, member in region.members.items()}

    def sources(position: int) -> list[int]:
        loads = region.members[position].kernel.loads
        return [writers[load.buffer] for load in loads if region.is_inner(load)]

    members = tuple(region.members[i] for i in sorted(postorder(sinks, sources)))
    return Sweep(region, members, tuple(region.members[i].store.buffer for i in sinks))
