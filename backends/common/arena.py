"""Place temporaries in one arena, sharing bytes between those that are never live together.

Offsets must hold for every value of the named sizes. Buffers whose sizes are multiples of one
expression, such as the batch size, are therefore packed together, in units of that expression.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Estimator

_CACHE_WAY = 4096


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Buffer, Size]
    """In bytes."""
    size: Size


@dataclass
class _LiveRange:
    buffer: Buffer
    first: int
    last: int
    units: int = 0
    offset: int = 0


_Regions: TypeAlias = dict[tuple[Size, int], list[_LiveRange]]
"""By their unit and their alignment."""


def plan_arena(
    uses: Sequence[Iterable[Buffer]], estimate: Estimator | None = None, word: int = 8
) -> Arena:
    """`uses` holds the temporaries that each step touches, in the order of the steps.

    Every offset is a multiple of `word`.
    """
    ranges: dict[Buffer, _LiveRange] = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            ranges.setdefault(buffer, _LiveRange(buffer, step, step)).last = step
    regions: _Regions = defaultdict(list)
    for live in ranges.values():
        length = live.buffer.nbytes
        factor = math.gcd(*sizes.terms_of(length).values()) or 1
        # Padding is multiplied by the unit, so a few bytes per unit are only padded to a word.
        alignment = CACHE_LINE if isinstance(length, int) or factor >= CACHE_LINE else word
        live.units = round_up(factor, alignment)
        if isinstance(length, int) and length % _CACHE_WAY == 0:
            # Else such buffers would all start in one set of the cache, and evict each other.
            live.units += CACHE_LINE
        regions[length // factor, alignment].append(live)
    if estimate is not None:
        _merge_constants(regions, estimate)
    offsets: dict[Buffer, Size] = {}
    start: Size = 0
    for layer in _layers(regions):
        height: Size = 0
        for unit, members in layer:
            height = sizes.maximum(height, unit * _pack(members))
            offsets |= {live.buffer: start + unit * live.offset for live in members}
        start += height
    return Arena(offsets, start)


def _layers(regions: _Regions) -> list[list[tuple[Size, list[_LiveRange]]]]:
    """Regions that are never in use together share their bytes. The best aligned come first."""
    layers: list[list[tuple[Size, list[_LiveRange]]]] = []
    busy: list[int] = []
    for (unit, alignment), members in sorted(regions.items(), key=lambda region: -region[0][1]):
        steps = reduce(operator.or_, ((2 << x.last) - (1 << x.first) for x in members))
        free = [i for i, taken in enumerate(busy) if not taken & steps]
        if free and alignment == CACHE_LINE:
            layers[free[0]].append((unit, members))
            busy[free[0]] |= steps
        else:
            layers.append([(unit, members)])
            busy.append(steps)
    return layers


def _merge_constants(regions: _Regions, estimate: Estimator) -> None:
    """Let buffers of constant size share the bytes of the largest region, if that is the larger.

    Its unit then counts as at least its typical value, which a share of each buffer is sized for.
    """
    heights = {key: estimate.size(key[0]) * _pack(members) for key, members in regions.items()}
    constant, largest = (1, CACHE_LINE), max(heights, key=heights.__getitem__, default=None)
    if (
        constant not in regions
        or largest is None
        or largest == constant
        or largest[1] != CACHE_LINE
    ):
        return
    typical = estimate.size(largest[0])
    for live in regions[constant]:
        live.units = round_up(-(-live.units // typical), CACHE_LINE)
    merged = [*regions.pop(largest), *regions.pop(constant)]
    regions[sizes.maximum(largest[0], typical), CACHE_LINE] += merged


def _pack(ranges: Sequence[_LiveRange]) -> int:
    """Largest first, each into the lowest gap that is free for its whole life."""
    ranges = sorted(ranges, key=lambda live: -live.units)
    first, last, units = np.array([(x.first, x.last, x.units) for x in ranges]).T
    offsets = np.zeros_like(units)
    for i, live in enumerate(ranges):
        (conflicts,) = np.nonzero((first[:i] <= last[i]) & (first[i] <= last[:i]))
        conflicts = conflicts[np.argsort(offsets[conflicts])]
        # The gap below each conflict starts above all the lower ones. The last gap has no end.
        floors = np.maximum.accumulate(np.append(0, offsets[conflicts] + units[conflicts]))
        fits = np.append(floors[:-1] + units[i] <= offsets[conflicts], True)
        offsets[i] = live.offset = int(floors[fits.argmax()])
    return int((offsets + units).max())
