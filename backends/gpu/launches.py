"""A compiled stage as plain data: source code, and the list of its launches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

from pullback.backends.common.arena import Arena
from pullback.backends.common.progress import tracked
from pullback.backends.gpu.threads import CHUNK
from pullback.backends.runtime.cores import usable_cores
from pullback.ir import Array, Size, sizes
from pullback.ir.errors import ShapeError
from pullback.ir.kernels import Buffer
from pullback.ir.lazy import cached_property

S = TypeVar("S")
T = TypeVar("T")

MOST_BLOCKS = (1 << 31) - 1
# Enough for the sizes of Poisson batches, which lie within a few √n of their mean n.
_MOST_CALLS = 256


@dataclass(frozen=True)
class Code:
    """One kernel. It takes each named size as an int64, and then its buffers."""

    symbol: str
    source: str
    threads: int
    shared_bytes: int = 0
    """What a launch must provide in CUDA. Other languages declare their own."""


@dataclass(frozen=True, eq=False)
class Launch:
    code: Code
    blocks: Size
    buffers: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    is_deterministic: bool | None
    """Unless None, it runs only in calls that ask for determinism, or only in the others."""
    description: str = ""


@dataclass(frozen=True, eq=False)
class Call:
    """A launch list at given sizes, where everything is a number."""

    sizes: tuple[int, ...]
    launches: tuple[tuple[Launch, int], ...]
    """Those that have work to do, in order, each with its number of blocks.

    For a backend that `runs_loops`, one launch may come many times.
    """
    lengths: Mapping[Buffer, int]
    """In bytes, as are the next two."""
    offsets: Mapping[Buffer, int]
    """Of the temporaries within the arena."""
    arena_length: int


@dataclass(frozen=True, eq=False)
class LaunchList:
    launches: tuple[Launch, ...]
    size_names: tuple[str, ...]
    arguments: tuple[Buffer, ...]
    constants: Mapping[Buffer, Array]
    arena: Arena
    ceilings: Mapping[str, int]
    """The code is right for named sizes up to these."""
    description: str
    loops: tuple[tuple[range, Size], ...] = ()
    """Runs of launches that are repeated, and how often. Each follows those within it."""
    aligned: tuple[int, ...] = ()
    """The numbers of the arguments that must start at a multiple of 16 bytes, for tensor cores."""

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(buffer for launch in self.launches for buffer in launch.writes)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The arguments, the constants, and then the temporaries."""
        return *self.arguments, *self.constants, *self.arena.offsets

    @cached_property
    def codes(self) -> list[Code]:
        return list(dict.fromkeys(launch.code for launch in self.launches))

    def built(self, build: Callable[[Code], T]) -> dict[Code, T]:
        """`build` of each distinct kernel, several at a time."""
        return dict(zip(self.codes, build_all(build, self.codes), strict=True))

    def unlabelled(self) -> LaunchList:
        """Without descriptions, and with each buffer named by its place in `buffers`."""
        new = {x: replace(x, name=f"<buffer {i}>") for i, x in enumerate(self.buffers)}

        def renamed(buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
            return tuple(new[x] for x in buffers)

        launches = (
            replace(x, buffers=renamed(x.buffers), writes=renamed(x.writes), description="")
            for x in self.launches
        )
        return replace(
            self,
            launches=tuple(launches),
            arguments=renamed(self.arguments),
            constants={new[x]: array for x, array in self.constants.items()},
            arena=replace(self.arena, offsets={new[x]: at for x, at in self.arena.offsets.items()}),
            description="",
        )

    def misaligned(self, places: Mapping[Buffer, int]) -> list[Buffer]:
        """The arguments for which the kernels need an aligned copy."""
        needy = (self.arguments[number] for number in self.aligned)
        return [buffer for buffer in needy if places.get(buffer, 0) % CHUNK]

    def admits(self, values: Sequence[int]) -> bool:
        pairs = zip(self.size_names, values, strict=True)
        return all(value <= self.ceilings.get(name, value) for name, value in pairs)

    def call(self, values: Sequence[int]) -> Call:
        """What to launch for these sizes. It heeds `torch.use_deterministic_algorithms`."""
        torch = sys.modules.get("torch")
        is_deterministic = torch is not None and torch.are_deterministic_algorithms_enabled()
        return self._calls(tuple(values), is_deterministic)

    @cached_property
    def _calls(self) -> Callable[[tuple[int, ...], bool], Call]:
        return lru_cache(_MOST_CALLS)(self._evaluate)

    def _evaluate(self, values: tuple[int, ...], is_deterministic: bool) -> Call:
        bound = dict(zip(self.size_names, values, strict=True))
        if not self.admits(values):  # Only a file holds no other code.
            raise ShapeError(
                f"expected sizes up to {self.ceilings}, for which the saved code's 32-bit indices "
                f"suffice; got {bound}"
            )
        runs: list[list[tuple[Launch, int]]] = []
        for launch in self.launches:
            is_chosen = launch.is_deterministic in (None, is_deterministic)
            blocks = sizes.evaluate(launch.blocks, bound) if is_chosen else 0
            runs.append([(launch, blocks)] if blocks > 0 else [])
            if blocks > MOST_BLOCKS:
                raise ShapeError(
                    f"{launch.code.symbol}: expected at most {MOST_BLOCKS} blocks of threads, "
                    f"got {blocks} for the sizes {bound}"
                )
        for span, count in self.loops:
            one_pass = [x for i in span for x in runs[i]]
            runs[span.start : span.stop] = [[] for _ in span]
            runs[span.start] = one_pass * sizes.evaluate(count, bound)
        return Call(
            values,
            tuple(x for run in runs for x in run),
            {b: sizes.evaluate(b.nbytes, bound) for b in self.buffers},
            {b: sizes.evaluate(offset, bound) for b, offset in self.arena.offsets.items()},
            sizes.evaluate(self.arena.size, bound),
        )


def build_all(build: Callable[[S], T], sources: Sequence[S]) -> list[T]:
    """Several at a time, since compilers run without the interpreter's lock."""
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        return tracked(pool.map(build, sources), len(sources))
