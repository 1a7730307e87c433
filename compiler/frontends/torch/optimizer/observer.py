"""Watching what an optimizer's step reads and writes beyond its roots."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from pullback.compiler.frontends.torch.optimizer.forms import NESTS, Reading
from pullback.compiler.frontends.torch.optimizer.numbers import Refusal, kind_of, stand_in
from pullback.compiler.frontends.torch.optimizer.overlap import ForwardWrites
from pullback.compiler.frontends.torch.optimizer.roots import Roots, optimizers_in
from pullback.compiler.frontends.torch.recording import patched
from pullback.compiler.frontends.torch.watching import RANDOM, ModelHeap, ModelObserver
from pullback.compiler.jit.python.calls import receiver
from pullback.compiler.jit.python.frames import ShadowFrame
from pullback.compiler.jit.python.heap import ATOMS, OneOf, is_library
from pullback.compiler.jit.python.opaque import OUTPUTS
from pullback.compiler.jit.python.places import Place, Whole, is_a
from pullback.ir.errors import UnsupportedError

# The functions that reach outside the process. `refusing_effects` sees to those of logging.
_EFFECTS = (
    *("builtins.print", "pprint.pp", "io.open", "_io.open", "posix.write", "posix.system"),
    *("subprocess.", "shutil.", "torch.serialization.", "numpy.save", "numpy.load"),
    *(x for x in OUTPUTS if x != "logging."),
)


class StepHeap(ModelHeap):
    def __init__(self, roots: Roots, reading: Reading, earlier: ForwardWrites) -> None:
        """It leaves alone the nests in that `reading` of the roots, but not the objects in them."""
        self._earlier, self._listed, self._is_meeting = earlier, set[int](), False
        self._overlap: list[str] = []
        self._roots, self._nests = roots, {*reading.links, *map(id, reading.nests)}
        objects = (x for x, _ in reading.objects if type(x) not in ATOMS)
        self._objects = [x for x in objects if not is_a(x, torch.Tensor)]
        nothing: Any = None
        super().__init__(nothing, nothing)
        self.pin(roots.optimizer, "optimizer")
        for value, label in reading.objects:
            self.pin(value, label)

    def items(self, container: Any) -> list[Any]:
        """Listing the state for each parameter in turn would take quadratic time."""
        if id(container) not in self._nests:
            return super().items(container)
        if id(container) not in self._listed:
            self._listed.add(id(container))
            self._overlap += self._earlier.inside(container)
        return self._objects

    def know(self, value: Any, place: Place) -> None:
        if id(value) not in self._nests:
            before, self._is_meeting = self._is_meeting, True
            super().know(value, place)
            self._is_meeting = before

    def read(self, owner: Any, key: Any, label: str | None = None) -> Any:
        # Each module's mode is read as it is met, whether or not the step asks for it.
        if not (self._is_meeting and type(key) is str and key == "training"):
            self._overlap += self._earlier.at(owner, key)
        return super().read(owner, key, label)

    def store(self, owner: Any, key: Any, label: str | None = None) -> None:
        self._overlap += self._earlier.at(owner, key)
        super().store(owner, key, label)

    def overlap(self) -> list[str]:
        """The labels of the forward pass's writes to what the step has read or written."""
        resized = *self.cleared, *self.appended
        return [*self._overlap, *(label for x in resized for label in self._earlier.to(x))]

    def others(self) -> list[Place]:
        """What was read outside of the roots."""
        return [x for x in self.reads if not self._roots.has(x.owner, x.key)]

    def new_roots(self) -> Iterator[Place]:
        """What was written, each number that was read, and the optimizer's tensors."""
        for label in self.drawn_from():
            raise UnsupportedError(f"optimizer: cannot compile {RANDOM}, in {label}")
        for place, *_ in list(self.changes()):
            while type(place.key) is Whole or is_a(place.owner, list):
                if type(place.owner) not in NESTS or place.key is Whole.ITSELF:
                    raise UnsupportedError(f"optimizer: cannot compile changing {place.label}")
                place = self.known[id(place.owner)][1]
            if not self._roots.has(place.owner, place.key):
                yield place
        attributes = {id(vars(x)) for x in optimizers_in(self._roots.optimizer).values()}
        for place in self.others():
            value, owner = self.reads[place], place.owner
            is_entry = is_a(owner, dict) and not is_library(dict.get(owner, "__name__"))
            if type(place.key) is Whole or not (is_entry or type(owner) is types.CellType):
                continue
            is_state = is_a(value, torch.Tensor) or (type(value) in NESTS and bool(value))
            is_own = id(value) in self._nests or (is_state and id(owner) in attributes)
            if is_own or kind_of(value) in (int, float):
                yield place


class StepObserver(ModelObserver):
    def attribute(self, base: Any, name: str) -> Any:
        if is_a(base, torch.Tensor) and hasattr(type(base), name):
            return OneOf()
        return super().attribute(base, name)

    def substitute(self, value: Any, name: str, frame: ShadowFrame) -> Any:
        if not (name and callable(value)):
            return value
        is_function = is_a(value, (types.FunctionType, types.BuiltinFunctionType))
        if is_function and f"{value.__module__}.{value.__name__}".startswith(_EFFECTS):
            return _refuse_effect
        return stand_in(value)

    def notice_call(self, callee: Any, arguments: Sequence[Any]) -> None:
        owner = receiver(callee)
        if owner is not None and (owner is sys.stdout or owner is sys.stderr):
            _refuse_effect()
        if not is_a(owner, logging.Logger):  # `refusing_effects` sees to those.
            super().notice_call(callee, arguments)

    def _is_helping(self, frame: types.FrameType, module: str) -> bool:
        return module.startswith("torch.optim.") or super()._is_helping(frame, module)


@contextlib.contextmanager
def refusing_effects() -> Iterator[None]:
    """Logs that eager torch would write, and files by their paths, which no observer sees.

    The tracer's own, and other threads', are not meant.
    """
    enabled, opened, thread = logging.Logger.isEnabledFor, Path.open, threading.get_ident()

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        is_steps = threading.get_ident() == thread and not logger.name.startswith("torch.")
        if is_steps and not logger.disabled and level >= logger.getEffectiveLevel():
            _refuse_effect()
        return enabled(logger, level)

    def open_path(*arguments: Any, **options: Any) -> Any:
        modules = (
            x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(sys._getframe(1))
        )
        caller = next(x for x in modules if not x.startswith("pathlib"))
        if threading.get_ident() == thread and not is_library(caller):
            _refuse_effect()
        return opened(*arguments, **options)

    with patched(logging.Logger, "isEnabledFor", is_enabled), patched(Path, "open", open_path):
        yield


def _refuse_effect(*_: object, **__: object) -> NoReturn:
    """The step is traced along all its ways, and none of its Python runs at a call."""
    raise Refusal("print, logging or files (use them outside the call)")
