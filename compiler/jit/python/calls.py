"""What a call reads and assigns, where the callee's own instructions are not watched."""

from __future__ import annotations

import functools
import operator
import re
import types
from collections import deque
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.compiler.jit.python import texts
from pullback.compiler.jit.python.heap import OneOf, is_key, is_library, is_record, options
from pullback.compiler.jit.python.places import CONTAINERS, MISSING, Whole, attributes_of, is_a
from pullback.compiler.jit.python.swapping import StandIn

if TYPE_CHECKING:
    from pullback.compiler.jit.python.frames import ShadowFrame

_LAYERS = ("torch.nn.", "torch.distributions.", "torch.ao.nn.")
MACHINERY = ("torch.nn.modules.module", "torch.nn.functional", "torch.nn.parameter")
SILENT = ("logging", "warnings")
# Callees that only pass text on. Most classes do, too.
_PASSING = ("join", "encode", "write", "print", "repr", "extend", "insert", "_assert", "_check")
READING = {*dir(str), *dir(re.Pattern), "get", "pop", "remove", "setdefault"} - {"join", "encode"}
READER: Any = object()
"""Stands for a method in `READING` of an object that the shadow does not have."""


def is_watched(module: object) -> bool:
    name = str(module)
    return not is_library(name) or (name.startswith(_LAYERS) and name not in MACHINERY)


def note(frame: ShadowFrame, callee: Any, arguments: list[Any]) -> Any:
    """Record what the call reads and assigns, and return the shadow of its result."""
    heap, first = frame.heap, arguments[0] if arguments else OneOf()
    owner = callee.__self__ if type(callee) is types.BuiltinMethodType else None
    method = callee.__name__ if owner is not None else None
    if callee is isinstance or callee is type or callee is id or callee is callable:
        return OneOf()
    if callee is len and is_a(first, (*CONTAINERS, np.ndarray)):
        heap.read(first, Whole.LENGTH)
        return OneOf()
    if callee is super and "__class__" in frame.frame.f_locals:
        return frame.bases()
    if callee is globals:
        return frame.frame.f_globals
    if callee is vars and arguments:
        return frame.attribute(first, "__dict__")
    if type(callee) is Lookup or type(callee) is StandIn:
        return OneOf()  # It gets the real arguments.
    if type(callee) is operator.attrgetter:
        paths = (path.split(".") for path in callee.__reduce__()[1])
        return frame.escape(functools.reduce(frame.attribute, path, first) for path in paths)
    if callee is setattr and type(arguments[1]) is str:
        frame.assign(first, arguments[1])
        return OneOf()
    if is_a(owner, dict) and method in ("get", "setdefault") and is_key(first):
        frame.index(owner, first)
        found = heap.read(owner, first)
        return OneOf(arguments[1:]) if found is MISSING else found
    if is_a(owner, CONTAINERS) and method == "clear":
        heap.cleared.add(id(owner))
        return OneOf()
    if is_a(owner, (list, deque)) and method == "append":
        heap.appended[id(owner)] += 1
        return OneOf()
    if is_a(owner, dict) and method == "update":
        for key in first if type(first) is dict else ():
            heap.store(owner, key)
        return frame.escape(arguments)
    if is_a(owner, ContextVar):
        found = heap.read(owner, None)
        if method != "get":
            heap.store(owner, None)
        return OneOf([found, *arguments])
    return _call_other(frame, callee, arguments)


def _call_other(frame: ShadowFrame, callee: Any, arguments: list[Any]) -> OneOf:
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is not types.FunctionType:
        function = callee.__init__ if is_a(callee, type) else type(callee).__call__
    module = function.__module__ if type(function) is types.FunctionType else "builtins"
    if is_watched(module) or module == MACHINERY[0] or str(module).startswith(SILENT):
        return OneOf()  # Its result is added as it returns.
    operands = [*arguments, *(_receiver(x) for x in options(callee))]
    for x in options(callee):
        if type(x) is not StandIn:
            frame.observer.notice_call(x, arguments)
        if x is READER or (_reads_text(x) and (x is callee or type(_receiver(x)) is str)):
            frame.spell([*arguments, _receiver(x)])
    reached = [*frame.escape(operands), *frame.heap.results_of(callee)]
    for x in filter(is_record, arguments if type(callee) is not OneOf else ()):
        reached += frame.escape([attributes_of(x)])
    return OneOf(reached)


class Lookup:
    """`getattr` or `hasattr`. Only the call itself sees a name such as `f"head_{i + 1}"`."""

    def __init__(self, function: Any, frame: ShadowFrame) -> None:
        self._function, self._frame = function, frame

    def __call__(self, base: Any, name: str, *default: Any) -> Any:
        frame, observer = self._frame, self._frame.observer
        if texts.is_marked(name):
            observer.notice_text(name)
        observer.attribute(base, name)
        frame.take(result := frame.stand_in(self._function(base, name, *default)))
        return result


def _reads_text(callee: Any) -> bool:
    if is_a(callee, type):
        return issubclass(callee, (int, float, complex))
    is_function = is_a(callee, (types.FunctionType, types.BuiltinFunctionType, types.MethodType))
    return is_function and not getattr(callee, "__name__", "").startswith(_PASSING)


def receiver(callee: Any) -> Any:
    """Of a method."""
    is_method = type(callee) in (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType)
    return callee.__self__ if is_method else None


def _receiver(callee: Any) -> Any:
    """The object that a method may read."""
    is_adding = is_a(receiver(callee), list) and callee.__name__ in ("append", "extend")
    return None if is_adding else receiver(callee)
