"""Let the heavy kernels of a strip fetch from far away what the strip will need next.

    t[n] = a[i[n]] · b[j[n]]      heavy: while at n, it fetches kept[n] and table[k[n]]
    table[k[n]] += f(kept[n])     light: it finds them in the cache

A light kernel can only wait for memory, since it asks faster than lines arrive. Spread over a
heavy kernel's arithmetic, the same requests cost next to nothing. For itself, a light kernel
fetches only the next rows of its tables, from the second level of the cache to the first.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pullback.backends.common.arena import CACHE_LINE
from pullback.backends.common.tiling import LEVELS, Strips
from pullback.backends.cpu.schedule import Context
from pullback.backends.cpu.schedule.tiles import lane_count, operations
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Errand, Kernel, MapReduce, Scatter, Store, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import axes_in, extent, volume
from pullback.ir.sizes import Name

# Memory delivers a line in the time of this many vector operations.
_OPERATIONS_PER_LINE = 16
# A kernel is heavy if each point of the strip leaves time for this many lines.
_FEWEST_LINES = 32
# The second level of the cache is at least this many times as fast.
_NEAR_LINES_PER_FAR = 2
# How many points ahead a kernel fetches for itself.
_AHEAD = 2
# A row that is too long for one point is fetched in pieces, by this many. That completes it if
# they all name it, as sorted indices do.
_PIECES = 16


@dataclass
class _Carrier:
    kernel: MapReduce | Scatter
    axis: Name
    spare_lines: int
    errands: list[Errand] = field(default_factory=list)

    def take(self, errand: Errand, axis: Name, at: Size) -> bool:
        """Fetch what is needed at that point of `axis`, if there is time."""
        if (lines := _lines(errand)) > self.spare_lines:
            return False
        self.spare_lines -= lines
        self.errands.append(errand.rewritten(scalars.Substitution({axis: at})))
        return True

    def take_in_pieces(self, errand: Errand, axis: Name) -> bool:
        if not scalars.data_in(errand.start) or _lines(errand) < _PIECES:
            return False
        count = errand.count // _PIECES
        piece = Errand(errand.buffer, errand.start + axis.size % _PIECES * count, count)
        return self.take(piece, axis, _later(self.axis, _PIECES))

    def take_for_a_later_kernel(self, errand: Errand, axis: Name) -> bool:
        return self.take(errand, axis, self.axis.size) or self.take_in_pieces(errand, axis)

    def take_for_itself(self, errand: Errand) -> bool:
        if scalars.data_in(errand.start):
            return self.take_in_pieces(errand, self.axis)
        return self.take(errand, self.axis, _later(self.axis, _AHEAD))


def with_errands(cut: Strips, context: Context) -> list[Kernel | Strips]:
    steps, carriers = list(cut.steps), dict[int, _Carrier]()
    length = LEVELS[cut.level][1].size
    for position, kernel in enumerate(cut.steps):
        if not isinstance(kernel, MapReduce | Scatter):
            continue
        axis = next((axis for axis in kernel.axes if extent(axis) == length), None)
        if axis is None:
            continue
        earlier = max(carriers, default=None)
        if (lines := _spare_lines(kernel, axis, context)) >= _FEWEST_LINES:
            carriers[position] = _Carrier(kernel, axis, lines)
        elif lines:
            own = list(_next_rows(kernel, axis))
            if sum(map(_lines, own)) <= _NEAR_LINES_PER_FAR * lines:
                steps[position] = dataclasses.replace(kernel, errands=tuple(own))
        for errand in _far_needs(kernel, axis, cut, context):
            is_taken = (
                earlier is not None
                and _is_ready(errand, cut, earlier)
                and carriers[earlier].take_for_a_later_kernel(errand, axis)
            )
            if not is_taken and position in carriers:
                carriers[position].take_for_itself(errand)
    for position, carrier in carriers.items():
        steps[position] = dataclasses.replace(carrier.kernel, errands=tuple(carrier.errands))
    return steps


def _spare_lines(kernel: MapReduce | Scatter, axis: Name, context: Context) -> int:
    """How many lines can arrive while the kernel works on one point of the axis."""
    picks = (value for access in accesses(kernel) for value in scalars.data_in(access.index))
    if not any(value.names & set(kernel.axes) == {axis} for value in picks):
        # Its loop may merge with the inner ones, over which errands would have to be spread.
        return 0
    plain = MapReduce(kernel.axes, kernel.stores)
    work = context.volume(set(kernel.axes) - {axis}) * operations(plain)
    return work // lane_count(plain, context) // _OPERATIONS_PER_LINE


def _far_needs(kernel: Kernel, axis: Name, cut: Strips, context: Context) -> Iterator[Errand]:
    """The unbroken stretches that one point touches, outside of this core's cache."""
    for access in accesses(kernel):
        buffer = access.buffer
        is_large = context.size(buffer.count) * buffer.dtype.itemsize >= context.machine.cache_bytes
        is_contended = isinstance(access, Store) and buffer in cut.accumulated
        inner = axes_in(access.index) - {axis}
        start, count = sizes.substitute(access.index, dict.fromkeys(inner, 0)), volume(inner)
        if buffer in cut.private or not (is_large or is_contended) or not isinstance(count, int):
            continue
        if axis in axes_in(start) and sizes.bounds(access.index - start) == (0, count - 1):
            yield Errand(buffer, start, count, is_contended=is_contended)


def _next_rows(kernel: Kernel, axis: Name) -> Iterator[Errand]:
    """The rows that it gathers a little later. It would wait even for the second level."""
    ends: dict[tuple[Buffer, Size], float] = defaultdict(float)
    for load in (load for load in kernel.loads if scalars.data_in(load.index)):
        start = sizes.substitute(load.index, dict.fromkeys(axes_in(load.index) - {axis}, 0))
        start -= sizes.terms_of(start).get((), 0)
        ends[load.buffer, start] = max(
            ends[load.buffer, start], sizes.bounds(load.index - start)[1]
        )
    later = scalars.Substitution({axis: _later(axis, _AHEAD)})
    for (buffer, start), end in ends.items():
        if CACHE_LINE <= (end + 1) * buffer.dtype.itemsize < math.inf:
            yield Errand(buffer, later.size(start), int(end) + 1, level=1)


def _later(axis: Name, points: int) -> Size:
    return sizes.minimum(axis.size + points, extent(axis) - 1)


def _lines(errand: Errand) -> int:
    return -(-errand.count * errand.buffer.dtype.itemsize // CACHE_LINE)


def _is_ready(errand: Errand, cut: Strips, position: int) -> bool:
    """Whether the step at `position` knows the address, and does not fetch it anyway."""
    step, (target, *indices) = cut.steps[position], errand.buffers
    written_later = {buffer for later in cut.steps[position:] for buffer in later.writes}
    return target not in (*step.reads, *step.writes) and written_later.isdisjoint(indices)
