"""`pullback_stage(frame)`, which every thread runs from top to bottom. See `runtime.ll`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from pullback.backends.common.arena import CACHE_LINE
from pullback.backends.common.tiling import LEVELS
from pullback.backends.cpu import launches
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.backends.cpu.launches import Launch, Launches, Step, StripLoop
from pullback.backends.cpu.loops import THREADS
from pullback.backends.tir.builder import Builder, Value, integer
from pullback.ir import Size
from pullback.ir.kernels import Buffer, Guard
from pullback.ir.sizes import Name
from pullback.ir.types import INT32, INT64

# LLVM's time grows faster than a function's length, so the steps are spread over many.
_STEPS_PER_PART = 12
_SHARES_PER_THREAD = 4


def entry_functions(sequence: Launches) -> Iterator[Any]:
    """The parts, and then the function that calls them and leaves at a guard that fails."""
    frame = _Frame(Builder(), sequence)
    b = frame.b
    thread = b.call("pullback_join", frame.counter(launches.JOINED))
    if padded := sequence.padded_bytes - CACHE_LINE:
        # Integers left by another stage would read as subnormals, which are slow. NaN is not.
        start = b.operation("Add", frame.scratch_of(thread), integer(CACHE_LINE))
        b.call("memset", start, integer(0xFF, INT32), integer(padded))
    queue: Size = sequence.first_queue
    for number, steps in enumerate(_parts(sequence.steps)):
        if isinstance(guard := steps[0], Guard):
            for buffer in guard.reads:
                verdict = b.load(b.pointer_at(frame.address(buffer), INT64), integer(0))
                with b.block() as stop:
                    b.leave()
                b.branch(b.operation("GE", verdict, integer(0)), stop)
        else:
            yield _Part(sequence, steps, queue).b.finish(symbol := f"pullback_part_{number}")
            b.call(symbol, frame.start, thread, returns=INT32)
        queue += launches.queue_count(steps) * CACHE_LINE
    yield b.finish("pullback_stage")


def _parts(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Each guard is one of its own."""
    for is_guard, group in itertools.groupby(steps, lambda step: isinstance(step, Guard)):
        run, length = list(group), 1 if is_guard else _STEPS_PER_PART
        yield from (run[start : start + length] for start in range(0, len(run), length))


class _Frame:
    """A function's first parameter, and what it leads to."""

    def __init__(self, b: Builder, sequence: Launches) -> None:
        self.b, self._sequence, self.start = b, sequence, b.integer_parameter()
        self._words = b.pointer_at(self.start, INT64)
        self.counters, self._scratch, self._arena = map(self._word, range(launches.FRAME_HEADER))
        named = enumerate(sequence.size_names, start=launches.FRAME_HEADER)
        self.scope = Scope(b, {}, {name: self._word(position) for position, name in named})
        self._sizes = Vectorizer(self.scope)

    def address(self, buffer: Buffer) -> Value:
        """Only for use outside of any loop or branch."""
        b, offsets = self.b, self._sequence.arena.offsets
        if buffer in offsets:
            return b.operation("Add", self._arena, self._sizes.size(offsets[buffer]))
        # An empty tensor may have no address, and a masked load needs one.
        is_empty = b.operation("EQ", self._sizes.size(buffer.count), integer(0))
        given = self._word(self._sequence.slots[buffer])
        return b.operation("Select", is_empty, self.counters, given)

    def scratch_of(self, thread: Value) -> Value:
        offset = self.b.operation("Mul", thread, integer(self._sequence.scratch_bytes))
        return self.b.operation("Add", self._scratch, offset)

    def counter(self, position: int) -> Value:
        return self.b.operation("Add", self.counters, integer(position * launches.WORD))

    def _word(self, position: int) -> Value:
        return self.b.load(self._words, integer(position))


@dataclass(frozen=True)
class _Place:
    """Where in the stage a step stands."""

    scope: Scope
    addresses: Mapping[Buffer, Value]
    is_alone: bool

    def size(self, size: Size) -> Value:
        return Vectorizer(self.scope).size(size)


class _Part:
    """`part(frame, thread)` runs some steps. Their queues start that far into the counters."""

    def __init__(self, sequence: Launches, steps: Sequence[Step], queue: Size) -> None:
        self.b = b = Builder()
        self._frame = frame = _Frame(b, sequence)
        self._thread, self._timers = b.integer_parameter(), sequence.timers
        self._scratch = frame.scratch_of(self._thread)
        buffers = dict.fromkeys(buffer for step in steps for buffer in launches.touched(step))
        place = _Place(frame.scope, {x: frame.address(x) for x in buffers}, False)
        self._threads, self._shares = place.size(THREADS), place.size(THREADS * _SHARES_PER_THREAD)
        self._next_queue = b.variable(self._beyond(frame.counters, place.size(queue)))
        self._busy = b.variable(integer(0))
        """The nanoseconds that this thread's launches have taken in its current strip."""
        self._emit(steps, place)

    def _emit(self, steps: Sequence[Step], place: _Place) -> None:
        for step in steps:
            if isinstance(step, StripLoop):
                self._strips(step, place)
            elif isinstance(step, Launch):
                self._launch(step, place)

    def _launch(self, launch: Launch, place: _Place) -> None:
        offsets = launches.scratch_offsets(launch.routine)[:-1]
        arguments = [
            *(place.scope.names[name] for name in launch.size_names),
            *(place.addresses[buffer] for buffer in launch.buffers),
            *(self._beyond(self._scratch, integer(offset)) for offset in offsets),
        ]
        timer, tasks = self._timers[launch], place.size(launch.routine.tasks)
        with self.b.loop(tasks) if place.is_alone else self._shared(tasks, timer) as task:
            self.b.call(launch.symbol, task, *arguments, returns=INT32)
        if place.is_alone:
            self.b.assign(self._busy, self._beyond(self.b.read(self._busy), self._lap(timer)))

    def _strips(self, loop: StripLoop, place: _Place) -> None:
        b, rooms, length = self.b, place.addresses[loop.rooms], loop.strips.length
        if place.is_alone:
            with b.loop(place.size(loop.count)) as number:
                self._strip(loop, place, number, length, rooms)
            return
        with b.loop(place.size(loop.team_count)) as number:
            self._strip(loop, place, number, loop.team_length, rooms)
        alone = _Place(place.scope.naming({Name(str(THREADS)): integer(1)}), place.addresses, True)
        own = self._beyond(rooms, alone.size(loop.rooms.count), self._thread)
        if loop.strips.accumulated:
            queue = self._new_queue(loop.queues)
            with b.loop(place.size(1 - loop.is_team)):
                self._pipeline(loop, alone, queue, own)
            return
        with self._shared(place.size(loop.count * (1 - loop.is_team)), launches.IDLE) as number:
            self._lap(launches.IDLE)
            self._strip(loop, alone, number, length, own)

    def _strip(self, loop: StripLoop, at: _Place, number: Value, most: Size, room: Value) -> None:
        start = self.b.operation("Mul", number, length := at.size(most))
        self._emit(loop.steps, self._in_strip(loop, at, start, length, room))

    def _pipeline(self, loop: StripLoop, at: _Place, queue: Value, room: Value) -> None:
        """Threads that take turns do equally many strips, so a slower one takes shorter strips."""
        b, most = self.b, integer(loop.strips.length)
        turns = (self._beyond(queue, integer(i * CACHE_LINE)) for i in itertools.count(1))
        claim, wanted = (self._scratch, queue, at.size(loop.strips.total)), b.variable(most)
        claimed = b.variable(b.call("pullback_claim", *claim, most))
        with b.while_not_negative(claimed):
            self._lap(launches.IDLE)
            b.assign(self._busy, integer(0))
            inside = self._in_strip(loop, at, start := b.read(claimed), b.read(wanted), room)
            length = inside.size(LEVELS[loop.strips.level][1].size)
            for is_ordered, steps in loop.sections:
                with self._in_turn(next(turns), start, length) if is_ordered else nullcontext():
                    self._emit(steps, inside)
            b.call("pullback_finish", *claim, *self._timing(launches.IDLE))
            if loop.strips.is_elastic:
                b.assign(wanted, b.call("pullback_pace", queue, b.read(self._busy), length, most))
            b.assign(claimed, b.call("pullback_claim", *claim, b.read(wanted)))

    @contextmanager
    def _in_turn(self, queue: Value, start: Value, length: Value) -> Iterator[None]:
        self.b.call("pullback_await", queue, start)
        self._lap(launches.IDLE)
        yield
        self.b.call("pullback_report", queue, length)

    def _in_strip(
        self, loop: StripLoop, at: _Place, start: Value, most: Value, room: Value
    ) -> _Place:
        left = self.b.operation("Sub", at.size(loop.strips.total), start)
        bounds = start, self.b.operation("Min", most, left)
        scope = at.scope.naming(dict(zip(LEVELS[loop.strips.level], bounds, strict=True)))
        v = Vectorizer(scope)
        own = {x: self._beyond(room, v.size(offset)) for x, offset in loop.arena.offsets.items()}
        return _Place(scope, {**at.addresses, **own}, at.is_alone)

    def _new_queue(self, count: int = 1) -> Value:
        queue = self.b.read(self._next_queue)
        self.b.assign(self._next_queue, self._beyond(queue, integer(count * CACHE_LINE)))
        return queue

    @contextmanager
    def _shared(self, tasks: Value, timer: int) -> Iterator[Value]:
        """A loop over the tasks that this thread claims. It ends when all tasks are finished."""
        b = self.b
        rest = self._shares, self._scratch, self._new_queue(), tasks, *self._timing(timer)
        task = b.variable(b.call("pullback_next", integer(-1), *rest))
        with b.while_not_negative(task):
            yield (current := b.read(task))
            b.assign(task, b.call("pullback_next", current, *rest))

    def _timing(self, timer: int) -> tuple[Value, Value, Value]:
        return self._frame.counter(launches.CLOCK), self._frame.counter(timer), self._threads

    def _lap(self, timer: int) -> Value:
        return self.b.call("pullback_lap", self._scratch, self._frame.counter(timer), integer(1))

    def _beyond(self, base: Value, offset: Value, times: Value | None = None) -> Value:
        scaled = offset if times is None else self.b.operation("Mul", offset, times)
        return self.b.operation("Add", base, scaled)
