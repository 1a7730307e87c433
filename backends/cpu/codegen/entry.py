"""`pullback_stage(frame)`, which every thread runs from top to bottom. See `runtime.ll`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pullback.backends.arena import CACHE_LINE, Arena
from pullback.backends.cpu import launches
from pullback.backends.cpu.codegen.builder import Builder, Value, integer
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.backends.cpu.launches import Launch, Launches, Step, StripLoop
from pullback.backends.cpu.loops import THREADS
from pullback.backends.strips import LEVELS
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Guard
from pullback.ir.sizes import Name
from pullback.ir.types import INT32, INT64


def entry_function(sequence: Launches) -> Any:
    entry = _Entry(sequence)
    entry.emit(sequence.steps, entry.outermost)
    return entry.b.finish("pullback_stage")


@dataclass(frozen=True)
class _Place:
    """Where in the stage a step stands."""

    scope: Scope
    arenas: tuple[tuple[Arena, Value, Scope], ...]
    """Each with its address, and the sizes that it was laid out for."""
    is_alone: bool

    def size(self, size: Size) -> Value:
        return Vectorizer(self.scope).size(size)


class _Entry:
    def __init__(self, sequence: Launches) -> None:
        self.b = b = Builder()
        self._frame = b.pointer_parameter(INT64)
        self._counters, scratch, arena = map(self._word, range(launches.FRAME_HEADER))
        named = enumerate(sequence.size_names, start=launches.FRAME_HEADER)
        scope = Scope(b, {}, {name: self._word(position) for position, name in named})
        self.outermost = _Place(scope, ((sequence.arena, arena, scope),), is_alone=False)
        first = launches.FRAME_HEADER + len(sequence.size_names)
        self._slots = {buffer: first + i for i, buffer in enumerate(sequence.external)}
        self._timers = {launch: launches.TIMES + i for i, launch in enumerate(sequence.flat)}
        self._thread = b.call("pullback_join", self._counter(launches.JOINED))
        self._scratch = self._beyond(scratch, integer(sequence.scratch_bytes), self._thread)
        self._next_queue = b.variable(self._beyond(self._counters, integer(sequence.first_queue)))

    def emit(self, steps: Sequence[Step], place: _Place) -> None:
        for step in steps:
            if isinstance(step, Guard):
                self._guard(step, place)
            elif isinstance(step, StripLoop):
                self._strips(step, place)
            else:
                self._launch(step, place)

    def _guard(self, guard: Guard, place: _Place) -> None:
        b = self.b
        for buffer in guard.reads:
            verdict = b.load(b.pointer_at(self._address(buffer, place), INT64), integer(0))
            with b.block() as stop:
                b.leave()
            b.branch(b.operation("GE", verdict, integer(0)), stop)

    def _launch(self, launch: Launch, place: _Place) -> None:
        offsets = launches.scratch_offsets(launch.routine)[:-1]
        arguments = [
            *(place.scope.names[name] for name in launch.size_names),
            *(self._address(buffer, place) for buffer in launch.buffers),
            *(self._beyond(self._scratch, integer(offset)) for offset in offsets),
        ]
        timer, tasks = self._timers[launch], place.size(launch.routine.tasks)
        with self.b.loop(tasks) if place.is_alone else self._shared(tasks, timer) as task:
            self.b.call(launch.symbol, task, *arguments, returns=INT32)
        if place.is_alone:
            self._lap(timer)

    def _strips(self, loop: StripLoop, place: _Place) -> None:
        b, rooms = self.b, self._address(loop.rooms, place)
        if place.is_alone:
            with b.loop(place.size(loop.count)) as strip:
                self._strip(loop, place, strip, loop.strips.length, rooms)
            return
        with b.loop(place.size(loop.team_count)) as strip:
            self._strip(loop, place, strip, loop.team_length, rooms)
        alone = _Place(place.scope.naming({Name(str(THREADS)): integer(1)}), place.arenas, True)
        own = self._beyond(rooms, alone.size(loop.rooms.count), self._thread)
        left = loop.count * (1 - sizes.minimum(loop.team_count, 1))
        with self._shared(place.size(left), launches.IDLE) as strip:
            self._lap(launches.IDLE)
            self._strip(loop, alone, strip, loop.strips.length, own)

    def _strip(self, loop: StripLoop, at: _Place, number: Value, most: Size, room: Value) -> None:
        start, length = LEVELS[loop.strips.level]
        scope = at.scope.naming({start: self.b.operation("Mul", number, at.size(most))})
        actual = Vectorizer(scope).size(sizes.minimum(most, loop.strips.total - start.size))
        scope = scope.naming({length: actual})
        self.emit(loop.steps, _Place(scope, (*at.arenas, (loop.arena, room, scope)), at.is_alone))

    @contextmanager
    def _shared(self, tasks: Value, timer: int) -> Iterator[Value]:
        """A loop over the tasks that this thread claims. It ends when all tasks are finished."""
        b = self.b
        queue = b.read(self._next_queue)
        b.assign(self._next_queue, self._beyond(queue, integer(CACHE_LINE)))
        timing = self._counter(launches.CLOCK), self._counter(timer), self.outermost.size(THREADS)
        task = b.variable(b.call("pullback_claim", queue, tasks))
        with b.while_not_negative(task):
            yield b.read(task)
            b.assign(task, b.call("pullback_finish", queue, tasks, *timing))

    def _lap(self, timer: int) -> None:
        self.b.call("pullback_lap", self._scratch, self._counter(timer), integer(1))

    def _address(self, buffer: Buffer, place: _Place) -> Value:
        for arena, start, scope in place.arenas:
            if buffer in arena.offsets:
                return self._beyond(start, Vectorizer(scope).size(arena.offsets[buffer]))
        # An empty tensor may have no address, and a masked load needs one.
        is_empty = self.b.operation("EQ", place.size(buffer.count), integer(0))
        return self.b.operation("Select", is_empty, self._counters, self._word(self._slots[buffer]))

    def _word(self, position: int) -> Value:
        return self.b.load(self._frame, integer(position))

    def _counter(self, position: int) -> Value:
        return self._beyond(self._counters, integer(position * launches.WORD))

    def _beyond(self, base: Value, offset: Value, times: Value | None = None) -> Value:
        scaled = offset if times is None else self.b.operation("Mul", offset, times)
        return self.b.operation("Add", base, scaled)
