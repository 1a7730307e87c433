"""Watching a torch model's Python code: its modules, and what no guard can follow."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as every_module
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.recording import ModelRecorder, patched, refusal
from pullback.compiler.frontends.torch.stand_ins import CACHE, StandIns
from pullback.compiler.jit.python.calls import receiver
from pullback.compiler.jit.python.frames import ShadowFrame
from pullback.compiler.jit.python.guards import is_liftable
from pullback.compiler.jit.python.heap import LARGE, Heap, entries, is_library, options
from pullback.compiler.jit.python.lifted import Lifted, fixed, label_of, needed_early, value_of
from pullback.compiler.jit.python.observer import Observer
from pullback.compiler.jit.python.opaque import is_channel, is_clock, is_table
from pullback.compiler.jit.python.places import ARRAYS, Place, Whole, is_a, refill

RANDOM = "random numbers from Python or numpy; draw them outside the step, or with torch"

_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TRACERS = ("torch.fx.", "torch._", "torch.export.", "torch.utils.weak")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

Twins = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""The tracer's stand-in for each parameter and buffer, and the tensor itself."""


class ModelHeap(Heap):
    """torch's own machinery is not watched, so what it reads of a module is read here."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Any], twins: Twins = ()) -> None:
        super().__init__()
        self.real = {id(fake): x for fake, x in twins}
        self._fake = {id(x): fake for fake, x in twins}
        self._caches: list[tuple[Any, str]] = []
        self._generators: list[tuple[Any, bytes, str]] = []
        self.draws: dict[int, str] = {}
        """Where the code has first called each generator, by its id."""
        for fake, x in twins:
            vars(fake).update(vars(x) | vars(fake))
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
        elif type(value) is CACHE and not is_library(value.__module__):
            self._caches.append((value, place.label))
        elif is_a(value, (dict, set)) and not self._fake.keys().isdisjoint(map(id, _keys(value))):
            self.items(value)
            _rekey(value, lambda x: self._fake.get(id(x), x))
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

    def are_twins(self, first: Any, second: Any) -> bool:
        real = self.real
        return first is not second and real.get(id(first), first) is real.get(id(second), second)

    def restore_keys(self) -> None:
        """While it is traced, a dict or a set may hold stand-ins, of parameters and of numbers."""

        def real(x: Any) -> Any:
            return tuple(map(real, x)) if type(x) is tuple else self.real.get(id(x), fixed(x))

        for container, old in self._copies.values():
            if is_a(container, (dict, set)) and not set(map(id, old)).issuperset(
                map(id, _keys(container))
            ):
                _rekey(container, real)

    def drawn_from(self) -> list[str]:
        return [
            f"{label}, from {self.draws.get(id(x), 'the model')}"
            for x, state, label in self._generators
            if pickle.dumps(_state_of(x)) != state
        ]

    def clear_spoilt_caches(self) -> list[str]:
        """The labels of those that have got a value of the tracer's."""
        labels = []
        for cache, label in self._caches:
            held = pytree.tree_leaves([x for x in gc.get_referents(cache) if x is not vars(cache)])
            if any(is_a(x, (FakeTensor, Lifted)) for x in held):
                cache.cache_clear()
                labels.append(label)
        return labels

    def undo(self) -> None:
        super().undo()
        for generator, state, _ in self._generators:
            if is_a(generator, np.random.Generator):
                generator.bit_generator.state = pickle.loads(state)
            elif is_a(generator, random.Random):
                generator.setstate(pickle.loads(state))
            else:
                generator.set_state(pickle.loads(state))


def _keys(container: Any) -> Any:
    return dict.keys(container) if is_a(container, dict) else container


def _rekey(container: Any, change: Callable[[Any], Any]) -> None:
    if is_a(container, set):
        refill(container, list(map(change, container)))
    else:
        refill(container, {change(key): x for key, x in entries(container)})


def _state_of(generator: Any) -> Any:
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if is_a(generator, random.Random) else generator.get_state(False)


class ModelObserver(Observer):
    """It refuses what no guard can follow, before that has an effect."""

    heap: ModelHeap

    def __init__(self, heap: ModelHeap) -> None:
        super().__init__(heap)
        self.clocks: list[str] = []
        """Where the time was read, other than through a stand-in."""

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
                raise refusal("reading the optimizer's state", "copy it outside the step")
        elif is_table(base) and hasattr(type(base), name):
            self._refuse_opaque(base)
        return super().attribute(base, name)

    def notice_identity(self, first: Any, second: Any) -> None:
        if self.heap.are_twins(first, second):
            what = "`is` on a parameter that is held outside its module"
            raise refusal(what, "compare with id(), or use a set")

    def notice_store(self, container: Any, key: Any = None) -> None:
        if is_table(container):
            self._refuse_opaque(container)

    def notice_call(self, callee: Any, arguments: Sequence[Any]) -> None:
        owner = receiver(callee)
        is_unseeded = all(x is None for x in arguments) and any(
            callee is x for x in (np.random.default_rng, *_GENERATORS)
        )
        if is_unseeded or callee is os.urandom or is_a(owner, random.SystemRandom):
            raise refusal(*RANDOM.split("; "))
        if is_a(owner, _GENERATORS):
            self.heap.draws.setdefault(id(owner), current_place())
        if is_clock(callee):
            self.clocks.append(current_place())
        for x in (owner, *arguments):
            if is_channel(x):
                self._refuse_opaque(x)
            if hasattr(type(x), "__next__") and id(x) in self.heap.known:
                what = f"taking items from the iterator {self.heap.known[id(x)][1].label}"
                raise refusal(what, "take them outside the step")

    def _refuse_opaque(self, x: Any) -> None:
        """The code has come to it in a way that left no room for a stand-in."""
        if id(x) in self.heap.known:
            what = f"using the {type(x).__name__} {self.heap.known[id(x)][1].label}"
            raise refusal(what, "in a model or a loss, assign it to a variable first")


class RecordingObserver(ModelObserver):
    """It gives the code stand-ins, which put on a tape what cannot be watched."""

    def __init__(self, heap: ModelHeap, recorder: ModelRecorder) -> None:
        super().__init__(heap)
        self._recorder, recorder.observer = recorder, self
        self._stand_ins = StandIns(recorder, heap.real)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._recorder.spelling(), self._stand_ins.watching_files(), super().watching():
            yield

    def substitute(self, value: Any, name: str, frame: ShadowFrame) -> Any:
        return self._stand_ins.of(value, name, frame)

    def notice_identity(self, first: Any, second: Any) -> None:
        super().notice_identity(first, second)
        tape = self._recorder.tape
        if tape.is_late(first) and tape.steps[first._index].roots:  # It may be None.
            raise needed_early(first)

    def notice_index(self, container: Any, key: Any) -> None:
        # Of a large array, each call then compares no more than the code takes.
        is_large = is_a(container, np.ndarray) and container.size >= LARGE
        if is_large or Lifted in map(type, options(key)):
            first = [*islice(dict.values(container), 1)] if is_a(container, dict) else container
            if is_liftable(first) or is_a(container, defaultdict):
                self._recorder.lift_next_time(container)

    def notice_store(self, container: Any, key: Any = None) -> None:
        super().notice_store(container, key)
        if is_a(container, ARRAYS) or Lifted in map(type, options(key)):
            self._recorder.lift_next_time(container)

    def notice_text(self, text: str) -> None:
        self._recorder.need(text)

    def notice_call(self, callee: Any, arguments: Sequence[Any]) -> None:
        super().notice_call(callee, arguments)
        if self.clocks:
            raise refusal("this way of reading the time", "assign the clock to a variable first")
        # A number from data has no hash yet, and the shadow does not see what `tolist` gives.
        is_counting = is_a(receiver(callee), (set, Counter)) and callee.__name__ in (
            "add",
            "update",
        )
        if is_counting and self._recorder.items:
            self._recorder.lift_next_time(receiver(callee))
        for x in (x for argument in arguments for x in options(argument) if type(x) is Lifted):
            if callee is next and is_channel(value_of(x)):
                raise refusal(f"reading {label_of(x)}", "read it outside the step")
            if self._recorder.tape.is_late(x):
                self._recorder.lift_next_time(receiver(callee))


@contextlib.contextmanager
def hashing_alike(twins: Twins) -> Iterator[None]:
    """Outside the tracer, a set that holds a parameter holds its stand-in too."""
    real = {id(fake): id(x) for fake, x in twins}

    def identity(x: torch.Tensor) -> int:
        is_tracer = str(sys._getframe(1).f_globals.get("__name__")).startswith(_TRACERS)
        return id(x) if is_tracer else real.get(id(x), id(x))

    with patched(FakeTensor, "__hash__", identity):
        yield


@contextlib.contextmanager
def undoing_writes(model: nn.Module, loss_fn: Callable[..., Any]) -> Iterator[None]:
    """For running them without leaving anything behind in Python, or outside it."""
    heap, recorder = ModelHeap(model, loss_fn), ModelRecorder()
    try:
        with RecordingObserver(heap, recorder).watching():
            yield
    finally:
        recorder.tape.undo()
        heap.undo()
