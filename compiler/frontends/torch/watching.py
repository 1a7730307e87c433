"""Watching a torch model's Python code: its modules, and what no guard can follow."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import math
import os
import pickle
import random
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.modules import module as every_module

from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.jit.python.guards import is_liftable
from pullback.compiler.jit.python.heap import Heap, is_library
from pullback.compiler.jit.python.lifted import Lifted, Tape, fixed, lifting
from pullback.compiler.jit.python.observer import Observer
from pullback.compiler.jit.python.places import Place, Whole, is_a, refill
from pullback.ir.errors import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
RANDOM = "random numbers from Python or numpy; draw them outside the step, or with torch"

_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CLOCKS: tuple[Any, ...] = (time.time, time.perf_counter, time.monotonic, time.process_time)
_CLOCKS += (time.time_ns, time.perf_counter_ns, time.monotonic_ns)
# As they are before torch's tracers patch them.
_PURE: dict[str, Any] = {name: x for name, x in vars(math).items() if callable(x)}
_PURE |= {"min": min, "max": max, "float": float, "int": int, "from_numpy": torch.from_numpy}
_PURE |= {"isinstance": isinstance, "type": type}

Twins = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""The tracer's stand-in for each parameter and buffer, and the tensor itself."""

_leaps: ContextVar[Iterator[int] | None] = ContextVar("leaps", default=None)


@contextlib.contextmanager
def racing_clocks() -> Iterator[None]:
    """To the watched code, years pass between any two readings of the time."""
    token = _leaps.set(itertools.count(10**9 + 7, 10**9 + 7))
    try:
        yield
    finally:
        _leaps.reset(token)


class ModelHeap(Heap):
    """torch's own machinery is not watched, so what it reads of a module is read here."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Any], twins: Twins = ()) -> None:
        super().__init__()
        self.real = {id(fake): x for fake, x in twins}
        self._fake = {id(x): fake for fake, x in twins}
        for fake, x in twins:
            vars(fake).update(vars(x) | vars(fake))
        self._generators: list[tuple[Any, bytes, str]] = []
        self.pin(model, "model")
        self.pin(loss_fn, "loss_fn")
        self.pin(os.environ, "os.environ")
        self.pin(random.random, "random")
        self.pin(np.random.random.__self__, "numpy.random")  # type: ignore[attr-defined]
        self.read_place(Place(torch.get_default_dtype, Whole.RESULT, "the default dtype"))
        for name in _HOOKS:
            self.pin(hooks := getattr(every_module, f"_global{name}"), "the global hooks")
            self.items(hooks)

    def know(self, value: Any, place: Place) -> None:
        if id(value) in self.known:
            return
        super().know(value, place)
        if is_a(value, _GENERATORS) and not is_a(value, random.SystemRandom):
            self._generators.append((value, pickle.dumps(_state_of(value)), place.label))
        elif is_a(value, (dict, set)) and self._is_keyed(value, self._fake):
            self.items(value)
            self._rekey(value, self._fake)
        elif is_a(value, nn.Module):
            own = vars(value)
            for name in _MEMBERS:
                self.name_entries(own[name], f"{place.label}.")
            # pullback's layers are not watched either.
            is_ours = any(kind.__module__.startswith("pullback.") for kind in type(value).__mro__)
            for name in list(own) if is_ours else (*_MEMBERS, *_HOOKS, "forward"):
                self.escape([self.read(own, name)])
            self.read(own, "training")
            self.class_attribute(type(value), "forward")

    def restore_keys(self) -> None:
        """While it is traced, a dict or a set of parameters holds their stand-ins."""
        for container, _ in self._copies.values():
            if is_a(container, (dict, set)) and self._is_keyed(container, self.real):
                self._rekey(container, self.real)

    def _is_keyed(self, container: Any, others: dict[int, torch.Tensor]) -> bool:
        keys = dict.keys(container) if is_a(container, dict) else container
        return not others.keys().isdisjoint(map(id, keys))

    def _rekey(self, container: Any, others: dict[int, torch.Tensor]) -> None:
        if is_a(container, set):
            refill(container, [others.get(id(x), x) for x in container])
        else:
            refill(container, {others.get(id(key), key): x for key, x in container.items()})

    def drawn_from(self) -> list[str]:
        return [n for x, state, n in self._generators if pickle.dumps(_state_of(x)) != state]

    def undo(self) -> None:
        super().undo()
        for generator, state, _ in self._generators:
            if is_a(generator, np.random.Generator):
                generator.bit_generator.state = pickle.loads(state)
            elif is_a(generator, random.Random):
                generator.setstate(pickle.loads(state))
            else:
                generator.set_state(pickle.loads(state))


def _state_of(generator: Any) -> Any:
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if is_a(generator, random.Random) else generator.get_state(False)


class ModelObserver(Observer):
    heap: ModelHeap

    def __init__(self, heap: ModelHeap, tape: Tape | None = None) -> None:
        super().__init__(heap)
        self._tape = tape
        self.tables: list[Place] = []
        """Those that a lifted number indexes, such as a schedule."""
        self.clocks: list[str] = []
        """Where the time was read."""

    @contextlib.contextmanager
    def spelling_sizes(self) -> Iterator[None]:
        """The model's own code gets a size's digits, for which alone the trace then holds."""
        symbolic = torch.SymInt.__repr__

        def spell(size: Any) -> str:
            frame = sys._getframe(1)
            is_own = frame in self.frames and not is_library(frame.f_globals.get("__name__"))
            if not is_own or self.is_showing() or free_unbacked_symbols(size):
                return str(symbolic(size))
            return repr(int(size))

        Place(torch.SymInt, "__repr__", "").write(spell)
        try:
            yield
        finally:
            Place(torch.SymInt, "__repr__", "").write(symbolic)

    def attribute(self, base: Any, name: str) -> Any:
        if is_a(base, nn.Module):
            for members in (vars(base).get(kind, {}) for kind in _MEMBERS):
                if name in members:
                    return members[name]
        if (real := self.heap.real.get(id(base))) is not None:
            if not hasattr(type(base), name):
                self.heap.read(vars(real), name, f"a parameter's {name}")
        elif name == "grad" and type(base) in (torch.Tensor, nn.Parameter):
            with torch._C.DisableTorchFunction():
                return self.heap.read(base, name)
        elif name == "state" and is_a(base, torch.optim.Optimizer):
            own = {id(x) for group in base.param_groups for x in group["params"]}
            if not own.isdisjoint(map(id, self.heap.real.values())):
                raise UnsupportedError(
                    f"cannot compile reading the optimizer's state, in {current_place()}; "
                    "copy what is needed outside the step"
                )
        return super().attribute(base, name)

    def notice_identity(self, first: Any, second: Any) -> None:
        real = self.heap.real
        if first is not second and real.get(id(first), first) is real.get(id(second), second):
            raise UnsupportedError(
                f"cannot compile `is` on a parameter that is held outside its module, "
                f"in {current_place()}; compare with id(), or use a set"
            )

    def notice_index(self, container: Any, key: Any) -> None:
        if type(key) is Lifted and id(container) in self.heap.known and is_liftable(container):
            self.tables.append(self.heap.known[id(container)][1])

    def notice_call(self, callee: Any, arguments: Sequence[Any], frame: types.FrameType) -> None:
        """It raises before the call, whose effect could not be undone."""
        owner = getattr(callee, "__self__", None) if callable(callee) else None
        is_unseeded = all(x is None for x in arguments) and any(
            callee is x for x in (np.random.default_rng, *_GENERATORS)
        )
        if is_unseeded or callee is os.urandom or is_a(owner, random.SystemRandom):
            raise UnsupportedError(f"cannot compile {RANDOM}, in {current_place()}")
        if any(callee is clock for clock in _CLOCKS):
            self.clocks.append(current_place())
        for x in (owner, *arguments):
            is_iterator = hasattr(type(x), "__next__") and not hasattr(type(x), "write")
            if is_iterator and id(x) in self.heap.known:
                label = self.heap.known[id(x)][1].label
                raise UnsupportedError(
                    f"cannot compile taking items from the iterator {label}, "
                    f"in {current_place()}; take them outside the step"
                )

    def stand_in(self, name: str, value: Any, frame: types.FrameType) -> Any:
        """Python's own functions would ask a lifted number, or a tensor, for its value."""
        if value is id:
            return lambda x: id(self.heap.real.get(id(x), x))
        if (leaps := _leaps.get()) is not None and any(value is clock for clock in _CLOCKS):
            return lambda: value() + next(leaps)
        if name not in _PURE or self._tape is None:
            return value
        is_patched = any(value is vars(space).get(name) for space in (builtins, math))
        if not (is_patched or getattr(value, "__wrapped__", value) is _PURE[name]):
            return value
        if name == "float" and frame.f_globals.get("__name__", "").startswith("torch."):
            return value  # Batch norm's count of batches has a treatment of its own.
        return functools.partial(_call, self._tape, name, value)


def _call(tape: Tape, name: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
    is_question = name in ("isinstance", "type")
    if name in ("float", "int") and len(arguments) == 1 and is_a(arguments[0], torch.Tensor):
        arguments = (arguments[0].item(),)
    is_late = not is_question and any(
        is_a(x, SYMBOLIC) and free_unbacked_symbols(x) for x in arguments
    )
    if not (is_late or Lifted in map(type, arguments)) or any(map(torch.is_tensor, arguments)):
        return function(*arguments, **options)
    if name == "from_numpy":
        return torch.as_tensor(*arguments)
    result = lifting(_PURE[name])(*map(tape.convert, arguments), **options)
    return fixed(result) if is_question else result


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """torch runs hundreds of Python functions for each operator that it traces."""
    observer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(observer)


@contextlib.contextmanager
def undoing_writes(model: nn.Module, loss_fn: Callable[..., Any]) -> Iterator[None]:
    """For running them without leaving anything behind in Python."""
    heap = ModelHeap(model, loss_fn)
    try:
        with ModelObserver(heap).watching():
            yield
    finally:
        heap.undo()
