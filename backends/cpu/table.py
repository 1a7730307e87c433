"""A stage's launches as a table of instructions, which the runner in runtime.ll interprets.

Compiling a function that makes these calls would take longer than the kernels do, and win nothing.

An instruction is a run of int32: its operation, its length, and the numbers of the registers w, x,
y and z. Each thread has registers of its own, which start out with the table's constants.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import string
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources

from pullback.backends.cpu import calls, frame, table_source
from pullback.backends.cpu.frame import WORD, Frame
from pullback.backends.cpu.launches import (
    Launch,
    Launches,
    Preparation,
    RepeatLoop,
    Step,
    StripLoop,
)
from pullback.backends.cpu.loops import THREADS
from pullback.backends.cpu.machine import Machine
from pullback.backends.cpu.passes.repeats import LoneStrips
from pullback.backends.cpu.system import system_source
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, LibraryCall
from pullback.ir.kernels.repeats import COUNTER
from pullback.ir.kernels.strips import LEVELS, Lookup

# The runner sets the first three registers. No instruction writes to the fourth.
_FRAME, _SCRATCH, _THREAD, _ZERO = range(4)
# Four for each thread. A single thread needs no queue.
_SHARES = 4 * THREADS * sizes.minimum(THREADS - 1, 1)


class _Operation(enum.IntEnum):
    MULTIPLY_ADD = enum.auto()
    """w = x + y·z"""
    MIN = enum.auto()
    MAX = enum.auto()
    DIVIDE = enum.auto()
    """w = x // y"""
    LOAD = enum.auto()
    """w = the word at x + y"""
    INCREMENT = enum.auto()
    """The same, and add one to that word atomically."""
    AGREE = enum.auto()
    """Set the word at x + y to z atomically, unless it has been set. w = that word"""
    BRANCH = enum.auto()
    """Go to w, unless x < y."""
    AWAIT = enum.auto()
    """Wait until the word at x + y has reached w. The timer z takes the time."""
    LAUNCH = enum.auto()
    """Run w tasks, from the queue x in y shares, or alone if y is 0. The timer z takes the time.

    Further registers follow: a trampoline, the kernel, and its arguments.
    """
    RETURN = enum.auto()


@functools.cache
def runner_source(machine: Machine) -> str:
    source = resources.files("pullback.backends.cpu").joinpath("runtime.ll").read_text("utf-8")
    numbers = {operation.name: operation.value for operation in _Operation}
    numbers |= {"JOINED": frame.JOINED, "CLOCK": frame.CLOCK, "SCRATCH": frame.SCRATCH}
    return string.Template(source).substitute(numbers) + system_source(machine)


@dataclasses.dataclass(frozen=True)
class _Scope:
    """The registers that hold the named sizes and the buffers' addresses at some instruction."""

    names: Mapping[str, int]
    addresses: Mapping[Buffer, int]
    is_alone: bool = False
    """Whether a thread is on a strip of its own."""
    known: dict[Size, int] = dataclasses.field(default_factory=dict)
    """What has been computed. So the body of a loop needs a scope of its own."""


class Table:
    def __init__(self, launches: Launches) -> None:
        self._code: list[int] = []
        self._initial: list[int | str] = [0] * (_ZERO + 1)
        """For each register, a number or a function's symbol."""
        self._constants: dict[int | str, int] = {0: _ZERO}
        self._arities: set[tuple[int, int]] = set()
        """The numbers of sizes and of pointers that kernels take."""
        layout = Frame(
            launches.size_names,
            len(launches.external),
            len(launches.timed),
            _queue_count(launches.all_steps),
            launches.arena.size,
        )
        self._launches = launches
        self._timers = {x: i for i, x in enumerate(launches.timed, layout.first_timer)}
        if launches.calls:
            addresses = max(len(call.operands) + 1 for call in launches.calls)
            self._initial += [0] * (calls.ADDRESSES + addresses - len(self._initial))
        self._scratch = {
            offset: self._add(_SCRATCH, self._constant(offset))
            for offset in sorted({x for code in launches.kernels for x in code.scratch_offsets})
        }
        if launches.calls:
            self._resume()
        self._queue = self._add(_FRAME, self._constant(layout.queue_start))
        """The first that is still unused."""
        scope = self._outermost(launches, layout)
        if launches.preparation is not None:
            scope = self._prepare(launches.preparation, scope)
        self._steps(launches.steps, scope)
        self._emit(_Operation.RETURN, _ZERO)

        self._initial += [0] * (-len(self._initial) % (CACHE_LINE // WORD))
        padded = [x.scratch_offsets[-1] for x in launches.kernels if x.scheduled.reads_padding]
        self._padded_bytes = max(padded, default=0)
        own = round_up(len(self._initial) * WORD + launches.scratch_bytes, CACHE_LINE)
        self.frame = dataclasses.replace(layout, thread_bytes=own)
        content = repr((self._code, self._initial, self._padded_bytes, own)).encode()
        self.symbol = f"pullback_stage_{hashlib.sha256(content).hexdigest()[:32]}"
        """Several stages may be linked into one library."""

    def source(self) -> str:
        """In LLVM's language: the table, and `symbol(frame)`, which runs it."""
        lengths = len(self._initial) * WORD, self._padded_bytes, self.frame.thread_bytes
        if self._launches.calls:
            entry = calls.entry_source(self.symbol, self._launches, self.frame, lengths)
        else:
            entry = table_source.entry(self.symbol, lengths)
        return table_source.module(self.symbol, self._code, self._initial, self._arities, entry)

    def _outermost(self, launches: Launches, layout: Frame) -> _Scope:
        addresses: dict[Buffer, int] = {}
        names = {name: self._word(i) for i, name in enumerate(layout.size_names, frame.SIZES)}
        # Without threads there is no team, which halves the table.
        scope = _Scope(names, addresses, is_alone=not launches.context.machine.has_threads)
        arena = self._add(_FRAME, self._word(frame.ARENA))
        for i, buffer in enumerate(launches.external, layout.first_address):
            addresses[buffer] = given = self._word(i)
            if not sizes.at_most(1, buffer.count):
                # An empty tensor may have no address, and a masked load needs one: the frame's.
                distance = self._add(given, _FRAME, self._constant(-1))
                is_filled = self._size(sizes.minimum(buffer.count, 1), scope)
                addresses[buffer] = self._add(_FRAME, distance, is_filled)
        addresses |= self._placed(launches.arena.offsets, arena, scope)
        return scope

    def _prepare(self, preparation: Preparation, at: _Scope) -> _Scope:
        """Returns the scope with its buffers."""
        memory = at.addresses[preparation.memory]
        start = self._add(memory, self._constant(CACHE_LINE))
        addresses = {**at.addresses, **self._placed(preparation.arena.offsets, start, at)}
        with self._if_less(self._computed(_Operation.LOAD, memory), self._constant(1)):
            self._steps(preparation.steps, _Scope(at.names, addresses, at.is_alone))
        return dataclasses.replace(at, addresses=addresses)

    def _placed(self, offsets: Mapping[Buffer, Size], start: int, at: _Scope) -> dict[Buffer, int]:
        places = {x: self._sum(start, x, at) for x in dict.fromkeys(offsets.values())}
        return {buffer: places[offset] for buffer, offset in offsets.items()}

    def _steps(self, steps: Sequence[Step], at: _Scope) -> None:
        for position, step in enumerate(steps, start=1):
            if isinstance(step, Launch):
                self._launch(step, at)
            elif isinstance(step, LibraryCall):
                self._pause(step, steps[position:], at)
            elif isinstance(step, StripLoop):
                self._strips(step, at)
            elif isinstance(step, RepeatLoop):
                self._repeat(step, at)
            else:
                for buffer in step.reads:
                    verdict = self._computed(_Operation.LOAD, at.addresses[buffer])
                    with self._if_less(self._constant(-1), verdict):
                        self._emit(_Operation.RETURN, _ZERO)

    def _launch(self, launch: Launch, at: _Scope) -> None:
        code = launch.code
        arguments = [
            *(self._size(size, at) for size in code.parameters.values()),
            *(at.addresses[buffer] for buffer in launch.buffers),
            *(self._scratch[offset] for offset in code.scratch_offsets[:-1]),
        ]
        self._arities.add(arity := (len(code.parameters), len(arguments) - len(code.parameters)))
        functions = map(self._constant, (table_source.trampoline_name(*arity), code.symbol))
        tasks, timer = self._size(code.scheduled.tasks, at), self._constant(self._timers[launch])
        shares = _ZERO if at.is_alone else self._size(_SHARES, at)
        self._emit(_Operation.LAUNCH, tasks, self._queue, shares, timer, *functions, *arguments)
        if not at.is_alone:
            self._advance(self._queue, CACHE_LINE)

    def _pause(self, call: LibraryCall, later: Sequence[Step], at: _Scope) -> None:
        given = [
            self._size(calls.most_tasks(later, self._launches), at),
            self._constant(call.callee),
            *(at.addresses[buffer] for buffer in (*call.operands, call.result)),
        ]
        self._initial.append(0)
        for register, value in enumerate([onward := len(self._initial) - 1, *given], calls.RESUME):
            self._emit(_Operation.MULTIPLY_ADD, register, value)
        self._emit(_Operation.RETURN, _ZERO)
        self._initial[onward] = len(self._code)
        # It waits for nothing, but takes the call's time.
        self._emit(_Operation.AWAIT, _ZERO, _FRAME, _ZERO, self._constant(self._timers[call]))

    def _resume(self) -> None:
        """Go to where the table has paused, which at first is just here."""
        onward = self._add(calls.RESUME, _ZERO)
        self._emit(_Operation.MULTIPLY_ADD, calls.RESUME)
        self._emit(_Operation.BRANCH, onward)
        self._initial[calls.RESUME] = len(self._code)
        first = calls.most_tasks(self._launches.all_steps, self._launches)
        self._initial[calls.TASKS] = 1 if first == 1 else calls.MANY

    def _repeat(self, loop: RepeatLoop, at: _Scope) -> None:
        """A pass may be brief, so all that stays the same is computed before the first."""
        views, scratch = loop.repeat.views, at.addresses[loop.scratch]
        addresses = self._placed(loop.arena.offsets, scratch, at)
        for launch in (step for step in loop.steps if isinstance(step, Launch)):
            for size in (*launch.code.parameters.values(), launch.code.scheduled.tasks, _SHARES):
                self._size(size, at)
        offsets = {x: view.start * x.dtype.itemsize for x, view in views.items()}
        moving = {x: offset - _without_counter(offset) for x, offset in offsets.items()}
        for x, view in views.items():
            addresses[x] = self._sum(at.addresses[view.whole], offsets[x] - moving[x], at)
        done = self._add(_ZERO, _ZERO)
        with self._while_less(done, self._size(loop.repeat.count, at)):
            counting = _Scope({**at.names, COUNTER.text: done}, {}, known=dict(at.known))
            addresses = {x: self._sum(y, moving.get(x, 0), counting) for x, y in addresses.items()}
            self._steps(loop.steps, _Scope(at.names, addresses, at.is_alone, dict(at.known)))
            self._advance(done, 1)

    def _strips(self, loop: StripLoop, at: _Scope) -> None:
        count = loop.count if at.is_alone else loop.team_count
        length = loop.strips.length if at.is_alone else loop.team_length
        number = self._add(_ZERO, _ZERO)
        with self._while_less(number, self._size(count, at)):
            self._steps(loop.steps, self._in_strip(loop, at, number, length, _ZERO))
            self._advance(number, 1)
        if not at.is_alone:
            self._strips_alone(loop, at)

    def _strips_alone(self, loop: StripLoop, team: _Scope) -> None:
        """Each thread claims one strip after another. Each ordered section counts those it saw."""
        at = _Scope({**team.names, str(THREADS): self._constant(1)}, team.addresses, True)
        count, idle = self._size(loop.count * (1 - loop.is_team), team), self._constant(frame.IDLE)
        finished, lines = self._constant(WORD), iter(range(1, loop.queue_count))
        number = self._computed(_Operation.INCREMENT, self._queue)
        with self._while_less(number, count):
            owner = _THREAD
            if isinstance(loop.strips, LoneStrips):
                # With no more strips than threads, there is scratch memory for each strip instead.
                is_few = self._size(
                    sizes.minimum(sizes.maximum(THREADS - loop.count + 1, 0), 1),
                    _Scope(team.names, {}),
                )
                owner = self._add(_THREAD, self._add(number, _THREAD, self._constant(-1)), is_few)
            inside = self._in_strip(loop, at, number, loop.strips.length, owner)
            for is_ordered, steps in loop.sections:
                if is_ordered:
                    passed = self._constant(next(lines) * CACHE_LINE)
                    self._emit(_Operation.AWAIT, number, self._queue, passed, idle)
                    self._steps(steps, inside)
                    self._computed(_Operation.INCREMENT, self._queue, passed)
                else:
                    self._steps(steps, inside)
            self._computed(_Operation.INCREMENT, self._queue, finished)
            self._emit(_Operation.INCREMENT, number, self._queue)
        self._emit(_Operation.AWAIT, count, self._queue, finished, idle)
        self._advance(self._queue, loop.queue_count * CACHE_LINE)

    def _in_strip(self, loop: StripLoop, at: _Scope, number: int, most: Size, owner: int) -> _Scope:
        """The strip's temporaries lie in the scratch memory of the thread `owner`."""
        at = _Scope(at.names, at.addresses, at.is_alone)
        start = self._add(_ZERO, number, length := self._size(most, at))
        left = self._add(self._size(loop.strips.total, at), start, self._constant(-1))
        first, span = LEVELS[loop.strips.level]
        bounds = {first.text: start, span.text: self._computed(_Operation.MIN, length, left)}
        started = _Scope({**at.names, **bounds}, at.addresses, at.is_alone)
        bounds |= {x.name.text: self._looked_up(x, started) for x in loop.strips.lookups}
        scratch = self._add(at.addresses[loop.scratch], owner, self._size(loop.scratch.count, at))
        inside = _Scope({**at.names, **bounds}, addresses := dict(at.addresses), at.is_alone)
        addresses |= self._placed(loop.arena.offsets, scratch, inside)
        return inside

    def _looked_up(self, lookup: Lookup, at: _Scope) -> int:
        """A late thread may find the buffer overwritten, so a team agrees on the first reading."""
        offset = self._size(lookup.index * WORD, at)
        value = self._computed(_Operation.LOAD, at.addresses[lookup.buffer], offset)
        if at.is_alone:
            return value
        raised = self._add(value, self._constant(1))
        agreed = self._computed(_Operation.AGREE, self._queue, _ZERO, raised)
        self._advance(self._queue, CACHE_LINE)
        return self._add(agreed, self._constant(-1))

    def _size(self, size: Size, at: _Scope) -> int:
        if isinstance(size, int):
            return self._constant(size)
        if size not in at.known:
            at.known[size] = self._computed_size(size, at)
        return at.known[size]

    def _computed_size(self, size: Size, at: _Scope) -> int:
        match sizes.as_atom(size):
            case sizes.Name(text):
                return at.names[text]
            case sizes.Extremum(kind, x, y):
                operation = _Operation.MIN if kind == "min" else _Operation.MAX
            case sizes.Quotient(x, y):
                operation = _Operation.DIVIDE
            case _:
                return self._sum(_ZERO, size, at)
        return self._computed(operation, self._size(x, at), self._size(y, at))

    def _sum(self, total: int, size: Size, at: _Scope) -> int:
        for monomial, coefficient in sizes.terms_of(size).items():
            factors = [self._size(atom.size, at) for atom in monomial] or [self._constant(1)]
            product = self._constant(coefficient)
            for factor in factors[1:]:
                product = self._add(_ZERO, product, factor)
            total = self._add(total, product, factors[0])
        return total

    @contextmanager
    def _while_less(self, x: int, y: int) -> Iterator[None]:
        start = self._constant(len(self._code))
        with self._if_less(x, y):
            yield
            self._emit(_Operation.BRANCH, start)

    @contextmanager
    def _if_less(self, x: int, y: int) -> Iterator[None]:
        end = self._computed(_Operation.BRANCH, x, y)
        yield
        self._initial[end] = len(self._code)

    def _word(self, position: int) -> int:
        return self._computed(_Operation.LOAD, _FRAME, self._constant(position * WORD))

    def _add(self, x: int, y: int, times: int | None = None) -> int:
        scale = self._constant(1) if times is None else times
        return self._computed(_Operation.MULTIPLY_ADD, x, y, scale)

    def _advance(self, x: int, by: int) -> None:
        self._emit(_Operation.MULTIPLY_ADD, x, x, self._constant(by), self._constant(1))

    def _constant(self, value: int | str) -> int:
        if value not in self._constants:
            self._constants[value] = len(self._initial)
            self._initial.append(value)
        return self._constants[value]

    def _computed(self, operation: _Operation, *operands: int) -> int:
        """With a new register for w."""
        self._emit(operation, result := len(self._initial), *operands)
        self._initial.append(0)
        return result

    def _emit(self, operation: _Operation, *registers: int) -> None:
        registers += (_ZERO,) * (4 - len(registers))
        self._code += operation.value, 2 + len(registers), *registers


def _without_counter(size: Size) -> Size:
    return sizes.map_atoms(size, lambda atom: 0 if COUNTER in atom.names else atom.size)


def _queue_count(steps: Sequence[Step]) -> Size:
    """The team takes one for each launch, and a loop takes some for the strips of lone threads."""
    return sizes.total(
        step.team_count * (_queue_count(step.steps) + len(step.strips.lookups)) + step.queue_count
        if isinstance(step, StripLoop)
        else step.repeat.count * _queue_count(step.steps)
        if isinstance(step, RepeatLoop)
        else 1
        for step in steps
    )
