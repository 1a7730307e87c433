"""Lower the peak of a plan's memory.

Whatever frees memory runs as soon as it can: a weight's gradient right after its layer's, and not
at the end of the backward pass. And a large value that only waits for the backward pass is dropped
and computed again, if that is cheap and needs nothing but what is kept anyway.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from pullback.compiler.lowering.fusion import without_dead_stores
from pullback.compiler.lowering.phases import phase_of
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Step,
    Target,
    scalars,
)
from pullback.ir.kernels.axes import all_axes, redirected
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.types import is_half

# In bytes: a buffer whose life does not matter.
_SMALL = 1 << 16
# How many kernels may run again for one buffer.
_MOST_KERNELS = 2
# A product runs again if its share of the peak is this many times its share of the arithmetic.
_MEMORY_PER_TIME = 2
# A buffer may be kept for this many steps longer, to compute another from.
_SOON = 8
_BRIEF = 4


class Footprint:
    def __init__(self, plan: Plan) -> None:
        self.external = plan.external
        self.estimate = Estimator(plan.typical_sizes)

    def of(self, buffer: Buffer) -> int:
        is_own = buffer not in self.external
        return is_own * self.estimate.size(buffer.nbytes)


def reorder(plan: Plan) -> Plan:
    """The steps in their order, except that those which take no more than they free jump ahead."""
    steps, footprint = plan.steps, Footprint(plan)
    dependences = Dependences(steps, footprint.external)
    users, touched = dependences.users, dependences.touched
    followers: dict[int, list[int]] = defaultdict(list)
    waits: Counter[int] = Counter()
    for position in range(len(steps)):
        for i in dependences.predecessors(position):
            waits[position] += 1
            followers[i].append(position)
    left = Counter({buffer: len(positions) for buffer, positions in users.items()})

    def growth(position: int) -> int:
        return sum(
            footprint.of(buffer) * ((left[buffer] == len(users[buffer])) - (left[buffer] == 1))
            for buffer in touched[position]
        )

    ready = [position for position in range(len(steps)) if not waits[position]]
    order = []
    while ready:
        due = (i for i in ready if phase_of(steps[i]) <= phase_of(steps[ready[0]]))
        chosen = next((i for i in due if growth(i) <= _SMALL), ready[0])
        ready.remove(chosen)
        order.append(steps[chosen])
        left.subtract(touched[chosen])
        waits.subtract(followers[chosen])
        ready += [position for position in followers[chosen] if not waits[position]]
        ready.sort()
    return plan.with_steps(order)


def rematerialize(plan: Plan, target: Target) -> Plan:
    """Compute again, after the peak, the large buffers that only wait through it."""
    steps = _Rematerialization(plan.steps, Footprint(plan)).result(target.cache_bytes)
    return without_dead_stores(plan.with_steps(steps))


class _Rematerialization:
    def __init__(self, steps: Sequence[Step], footprint: Footprint) -> None:
        self.steps, self.footprint = list(steps), footprint
        dependences = Dependences(steps, footprint.external)
        self.users, self.writers = dependences.users, dependences.writers
        self.dropped: set[Buffer] = set()
        self.relied_on: set[Buffer] = set()
        changes = [0] * (len(self.steps) + 1)
        for buffer, users in self.users.items():
            changes[users[0]] += self.footprint.of(buffer)
            changes[users[-1] + 1] -= self.footprint.of(buffer)
        self.live = list(itertools.accumulate(changes))
        self.work = sum(self._work(step) for step in steps if isinstance(step, Kernel))

    def _work(self, kernel: Kernel) -> int:
        return self.footprint.estimate.volume(all_axes(kernel))

    def result(self, large: int) -> list[Step]:
        peak = self.live.index(max(self.live))
        inserted: dict[int, list[Step]] = defaultdict(list)
        # Of equal ones the latest first, so that a value goes and what it is computed from stays.
        for buffer in sorted(self.users, key=self.footprint.of)[::-1]:
            users = self.users[buffer]
            late = [position for position in users if position > peak]
            is_waiting = users[0] < peak and late and peak not in users
            # Over a few steps, a backend can keep a buffer small by running them in strips.
            is_waiting = is_waiting and late[0] - users[-len(late) - 1] > _BRIEF
            # A mixed model drops all that it would in float32.
            is_large = self.footprint.of(buffer) * (1 + is_half(buffer.dtype)) >= large
            if not is_waiting or not is_large or buffer in self.relied_on:
                continue
            if not all(isinstance(self.steps[position], Kernel) for position in late):
                continue
            self.dropped.add(buffer)
            # A little early if need be: before a bias that it reads is updated, say.
            for at in range(late[0], max(late[0] - _SOON - 1, peak), -1):
                if (again := self._again(buffer, at, _MOST_KERNELS)) is not None:
                    break
            else:
                self.dropped.remove(buffer)
                continue
            self.relied_on.update(read for kernel in again for read in kernel.reads)
            inserted[at] += again
            for position in late:
                if isinstance(step := self.steps[position], Kernel):
                    self.steps[position] = _reading(step, buffer, again[-1].writes[0])
        return [new for i, step in enumerate(self.steps) for new in (*inserted[i], step)]

    def _again(self, buffer: Buffer, position: int, most: int) -> list[Kernel] | None:
        """Kernels that can run at `position`, the last of which writes a copy of the buffer."""
        (written, *others) = self.writers[buffer]
        kernel = self.steps[written]
        if others or not most or not isinstance(kernel, MapReduce | Contraction):
            return None
        siblings = {
            store.value: Load(store.buffer, store.index, ())
            for store in kernel.stores
            if not store.combine and self._is_there(store.buffer, written, position)
        }
        own = [store for store in kernel.stores if store.buffer is buffer]
        if any(store.combine for store in own):
            return None
        copy = dataclasses.replace(buffer, name=f"{buffer}.again")
        shortcut = scalars.Replacement(siblings)
        stores = tuple(dataclasses.replace(s.rewritten(shortcut), buffer=copy) for s in own)
        clone: Kernel = MapReduce(kernel.axes, stores, origin=kernel.origin)
        if any(isinstance(s, scalars.Product) for s in scalars.subexpressions(clone.roots)):
            assert isinstance(kernel, Contraction)
            if not self._is_worth_repeating(kernel, buffer):
                return None
            clone = dataclasses.replace(kernel, stores=stores)
        before: list[Kernel] = []
        for read in (b for b in clone.reads if not self._is_there(b, written, position)):
            is_transient = read not in self.footprint.external and read not in self.dropped
            chain = self._again(read, position, most - 1 - len(before)) if is_transient else None
            if chain is None:
                return None
            before += chain
            clone = _reading(clone, read, chain[-1].writes[0])
        return [*before, clone]

    def _is_worth_repeating(self, product: Contraction, saved: Buffer) -> bool:
        """Only a batch of products is. One with a shared weight is what a layer's time goes to."""
        batch = product.left.expanded.names & product.right.expanded.names & set(product.axes)
        memory, time = self.footprint.of(saved) / max(self.live), self._work(product) / self.work
        return bool(batch) and memory >= _MEMORY_PER_TIME * time

    def _is_there(self, buffer: Buffer, since: int, until: int) -> bool:
        """Whether it costs nothing to have the buffer at `until`, as it was after `since`."""
        if buffer in self.dropped:
            return False
        if buffer in self.footprint.external:
            return not any(since <= position < until for position in self.writers[buffer])
        return self.footprint.of(buffer) <= _SMALL or self.users[buffer][-1] >= until - _SOON


def _reading(kernel: Kernel, old: Buffer, new: Buffer) -> Kernel:
    while loads := [load for load in kernel.loads if load.buffer is old]:
        kernel = redirected(kernel, {load: (new, load.index) for load in loads})
    return kernel
