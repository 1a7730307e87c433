"""Watching Python code run, to see what it reads and assigns. Each watched frame gets a shadow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from pullback.compiler.jit.python.calls import MACHINERY, SILENT, is_watched
from pullback.compiler.jit.python.frames import ShadowFrame
from pullback.compiler.jit.python.heap import Heap, OneOf, referent
from pullback.compiler.jit.python.places import (
    CONTAINERS,
    MISSING,
    Place,
    Whole,
    attributes_of,
    is_a,
)
from pullback.compiler.jit.python.swapping import StandIn

_HELPERS = {"collections", "collections.abc", "copy", "dataclasses", "functools", "os", "types"}
_UNHELPFUL = (*SILENT, *MACHINERY, "pullback", "torch._")
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND = (*_METHODS, staticmethod, classmethod, functools._lru_cache_wrapper)

_current: ContextVar[Observer | None] = ContextVar("observer", default=None)


def inherit(places: Iterable[Place]) -> None:
    """The trace that is under way, if any, uses an earlier one which read these."""
    if (observer := _current.get()) is not None:
        for place in places:
            observer.heap.reads[dataclasses.replace(place)] = place.read()


class Observer:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.frames: dict[types.FrameType, ShadowFrame] = {}
        self.nested: set[types.CodeType] = set()
        """The code of the functions that the trace may have made."""
        self._muted = 0
        """How many imports are running, which are not watched."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer, token = sys.gettrace(), _current.set(self)
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this in `settrace`.
        sys.settrace(self._enter)
        try:
            yield
        finally:
            if sys.gettrace() != self._enter:
                self.distrust("a debugger")  # It has taken over, so nothing is certain.
            sys.settrace(outer)
            _current.reset(token)
            while self.frames:  # Only an exception in the observer itself leaves any.
                self.frames.popitem()[1].unshadow()

    def distrust(self, label: str) -> None:
        """The trace holds for one call only, since this place always changes."""
        self.heap.reads[Place(object, Whole.RESULT, label)] = None

    def substitute(self, value: Any, name: str, frame: ShadowFrame) -> Any:
        """What the code gets in place of a value that it loads. Only a callee has a `name`."""
        return value

    def notice_call(self, callee: Any, arguments: Sequence[Any]) -> None:
        """Of code that is not watched. This and the following are for subclasses."""

    def notice_index(self, container: Any, key: Any) -> None:
        pass

    def notice_store(self, container: Any, key: Any = None) -> None:
        pass

    def notice_identity(self, first: Any, second: Any) -> None:
        """Of the operands of `is`."""

    def notice_text(self, text: str) -> None:
        """The code needs the characters of marked text."""

    def attribute(self, base: Any, name: str) -> Any:
        """`base.name`, as far as that can be told without running any code."""
        heap, own = self.heap, attributes_of(base := referent(base))
        if is_a(base, type):
            return _bound(heap.class_attribute(base, name), None, base)
        if own is not None and name == "__dict__":
            return own
        if own is not None and is_a(base, types.ModuleType):
            return _bound(heap.read(own, name, f"{own.get('__name__')}.{name}"), MISSING, None)
        if own is not None and (found := heap.read(own, name)) is not MISSING:
            return found
        found = heap.class_attribute(type(base), name)
        if is_a(found, types.MemberDescriptorType) and not is_a(base, CONTAINERS):
            return _bound(heap.read(base, name), MISSING, None)
        if is_a(base, np.ndarray) and name in ("shape", "ndim", "dtype", "size"):
            return getattr(base, name)
        value = _bound(found, base, type(base))
        # A named tuple's field, or an array's view.
        return OneOf([*value, *heap.escape([base])]) if type(value) is OneOf else value

    def _enter(self, frame: types.FrameType, event: str, _: object) -> Any:
        module = frame.f_globals.get("__name__")
        if module == "importlib._bootstrap":
            self._muted += 1
            frame.f_trace_lines = False
            return self._leave_muted
        if self._muted or not (is_watched(module) or self._is_helping(frame, str(module))):
            return None
        self.frames[frame] = shadow = ShadowFrame(self, frame)
        frame.f_trace = shadow.receive  # Python 3.13 reports no instruction unless this is first.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return shadow.receive

    def _is_helping(self, frame: types.FrameType, module: str) -> bool:
        """Whether a library works on its caller's objects, as `scheduler.get_last_lr()` does."""
        caller = frame.f_back
        if caller is not None and caller.f_code is StandIn.__call__.__code__:
            caller = caller.f_back
        if caller not in self.frames or module.startswith(_UNHELPFUL):
            return False
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        return module in _HELPERS or (
            is_method and id(frame.f_locals.get("self")) in self.heap.known
        )

    def _leave_muted(self, frame: types.FrameType, event: str, _: object) -> Any:
        self._muted -= event == "return"
        return self._leave_muted


def _bound(found: Any, instance: Any, kind: Any) -> Any:
    """What a descriptor gives. Without a class, `found` is no descriptor."""
    if found is MISSING:
        return OneOf()
    if kind is None or not hasattr(type(found), "__get__"):
        return found
    return found.__get__(instance, kind) if type(found) in _BOUND else OneOf()
