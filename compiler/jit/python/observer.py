"""Watching Python code run, instruction by instruction, to see what it reads and assigns.

Python does not show a frame's operands, so each frame has a shadow of the top of its stack. Loads
fill it with the real objects, and `args.alpha` then reads that one attribute of that one object.
What cannot be worked out is `_OneOf` several objects, all of which are read. Any instruction that
is not understood lets all operands escape, so that doubt leads to more guards, never to fewer.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import dis
import functools
import gc
import importlib.util
import operator
import sys
import types
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from pullback.compiler.jit.python.heap import (
    ATOMS,
    Heap,
    attributes_of,
    is_library,
    is_record,
    referent,
)
from pullback.compiler.jit.python.places import (
    ARRAYS,
    CONTAINERS,
    MISSING,
    SEQUENCES,
    Place,
    Whole,
    is_a,
)

_LAYERS = ("torch.nn.", "torch.distributions.", "torch.ao.nn.")
_MACHINERY = ("torch.nn.modules.module", "torch.nn.functional", "torch.nn.parameter")
_HELPERS = {"collections", "collections.abc", "copy", "dataclasses", "functools", "os", "types"}
_SILENT = ("logging", "warnings")
_UNHELPFUL = (*_SILENT, *_MACHINERY, "pullback", "torch._")
_COMPUTING = (
    "BINARY_",
    "BUILD_",
    "FORMAT_",
    "UNARY_",
    "CONVERT_VALUE",
    "COMPARE_OP",
    "CONTAINS_OP",
)
_IDLE = {"NOP", "RESUME", "PRECALL", "KW_NAMES", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD"}
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)

_current: ContextVar[Observer | None] = ContextVar("observer", default=None)


def inherit(places: Iterable[Place]) -> None:
    """The trace that is under way, if any, uses an earlier one which read these."""
    if (observer := _current.get()) is not None:
        for place in places:
            observer.heap.reads[dataclasses.replace(place)] = place.read()


class _OneOf(tuple[Any, ...]):
    """One of these objects, or one that the trace has made."""


def options(value: Any) -> Sequence[Any]:
    return value if type(value) is _OneOf else (value,)


def _is_key(value: Any) -> bool:
    """Whether it can be looked up without running any code."""
    return type(value) in ATOMS or getattr(type(value), "__hash__", None) is object.__hash__


def _is_watched(module: object) -> bool:
    name = str(module)
    return not is_library(name) or (name.startswith(_LAYERS) and name not in _MACHINERY)


def _only_shows(callee: Any) -> bool:
    """Whether all that it does with text is to print, log or raise it."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is not types.FunctionType:
        return callee is print or callee is warnings.warn
    module = str(function.__module__)
    is_check = module == "torch" and function.__name__.startswith(("_assert", "_check"))
    return is_check or module.partition(".")[0] in _SILENT


class Observer:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.frames: dict[types.FrameType, _Frame] = {}
        self.nested: set[types.CodeType] = set()
        """The code of the functions that the trace may have made."""
        self._muted = 0
        """How many imports are running, and progress bars being drawn. Neither is watched."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer, token = sys.gettrace(), _current.set(self)
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this in `settrace`.
        sys.settrace(self._enter)
        try:
            yield
        finally:
            if sys.gettrace() != self._enter:
                # A debugger has taken over, so nothing is certain. This place always changes.
                self.heap.reads[Place(object, Whole.RESULT, "a debugger")] = None
            sys.settrace(outer)
            _current.reset(token)
            while self.frames:  # Only an exception in the observer itself leaves any.
                self.frames.popitem()[1].unshadow()

    def stand_in(self, name: str, value: Any, frame: types.FrameType) -> Any:
        """What the code gets in place of a global function. For subclasses."""
        return value

    def notice_call(self, callee: Any, arguments: Sequence[Any], frame: types.FrameType) -> None:
        """Of code that is not watched. For subclasses."""

    def notice_index(self, container: Any, key: Any) -> None:
        """For subclasses."""

    def notice_identity(self, first: Any, second: Any) -> None:
        """Of the operands of `is`. For subclasses."""

    def is_showing(self) -> bool:
        """Whether text that the code makes now goes straight to `print` or to a log."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and frame not in self.frames:
            frame = frame.f_back
        return frame is not None and self.frames[frame].is_showing()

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
        if is_a(base, ctypes._SimpleCData) and name == "value":  # as in `multiprocessing.Value`
            return heap.read(base, name)
        value = _bound(found, base, type(base))
        # A named tuple's field, or an array's view.
        return _OneOf([*value, *heap.escape([base])]) if type(value) is _OneOf else value

    def _enter(self, frame: types.FrameType, event: str, _: object) -> Any:
        module = frame.f_globals.get("__name__")
        is_bar = module == "tqdm.std" and frame.f_code.co_name not in ("__iter__", "update")
        if is_bar or module == "importlib._bootstrap":
            self._muted += 1
            frame.f_trace_lines = False
            return self._leave_muted
        if self._muted or not (_is_watched(module) or self._is_helping(frame, str(module))):
            return None
        self.frames[frame] = shadow = _Frame(self, frame)
        frame.f_trace = shadow.receive  # Python 3.13 reports no instruction unless this is first.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return shadow.receive

    def _is_helping(self, frame: types.FrameType, module: str) -> bool:
        """Whether a library works on its caller's objects, as `scheduler.get_last_lr()` does."""
        if frame.f_back not in self.frames or module.startswith(_UNHELPFUL):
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
        return _OneOf()
    if kind is None or not hasattr(type(found), "__get__"):
        return found
    is_plain = type(found) in (*_METHODS, staticmethod, classmethod)
    return found.__get__(instance, kind) if is_plain else _OneOf()


@functools.lru_cache(maxsize=4096)
def _instructions(code: types.CodeType) -> dict[int, tuple[dis.Instruction, int]]:
    """By offset, each with its effect on the stack's height. A prefix counts as its instruction."""
    table: dict[int, tuple[dis.Instruction, int]] = {}
    offsets = []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            if instruction.opname not in _IDLE:
                effect = dis.stack_effect(instruction.opcode, instruction.arg)
                table |= dict.fromkeys(offsets, (instruction, effect))
            offsets = []
    return table


class _Frame:
    def __init__(self, observer: Observer, frame: types.FrameType) -> None:
        self.observer, self._heap, self._frame = observer, observer.heap, frame
        self._table = _instructions(frame.f_code)
        self._stack: list[Any] = []
        self._escaped: dict[int, Any] = {}
        """What may lie below the shadow."""
        self._imported = ""
        self._latest: object = None
        self._callee: Any = None
        """Of the instruction that is running."""
        self._shadowed: tuple[Place, Any] | None = None
        self._functions = self._find_functions()
        for function in self._functions:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name) and not is_library(function.__module__):
                    value = self._heap.read(function, name, function.__name__)
                    if name != "__code__":
                        self._heap.items(value)

    def receive(self, frame: types.FrameType, event: str, result: Any) -> Any:
        if self._shadowed is not None:
            self.unshadow()
        if event == "opcode":
            found = self._table.get(frame.f_lasti)
            if found is not None and found is not self._latest:
                self._execute(*found)
            self._latest = found
        elif event == "exception":
            self._flush()
        elif event == "return":
            self._leave(result)
        return self.receive

    def is_showing(self) -> bool:
        waiting = next(filter(callable, reversed(self._stack)), None)
        is_spelling = any(self._callee is x for x in (None, str, repr, format))
        return _only_shows(waiting if is_spelling else self._callee)

    def unshadow(self) -> None:
        if self._shadowed is not None:
            self._shadowed[0].write(self._shadowed[1])
        self._shadowed = None

    def _find_functions(self) -> list[Any]:
        """Those known functions that this may be a call of. A frame does not tell."""
        code, nested = self._frame.f_code, self.observer.nested
        nested.update(x for x in code.co_consts if type(x) is types.CodeType)
        free = [name for name in code.co_freevars if name != "__class__"]
        if free and code.co_argcount and code not in self._heap.functions:
            first = self._frame.f_locals.get(code.co_varnames[0])
            self._heap.class_attribute(type(first), code.co_name)  # Perhaps it is a method.
        if free and code not in self._heap.functions and code not in nested:
            self._heap.functions[code] = []  # Searching all objects is slow.
            if not is_library(self._frame.f_globals.get("__name__")):
                for function in filter(
                    lambda x: type(x) is types.FunctionType, gc.get_referrers(code)
                ):
                    self._heap.pin(function, code.co_name)
        values = [self._frame.f_locals.get(name, MISSING) for name in free]
        return [
            function
            for function in self._heap.functions.get(code, ())
            if all(_cell(function, name).read() is x for name, x in zip(free, values, strict=True))
        ]

    def _leave(self, result: Any) -> None:
        frame, frames = self._frame, self.observer.frames
        frames.pop(frame, None)
        if frame.f_code.co_name == "__getattribute__":  # It asks its base class, which is in C.
            base, *names = frame.f_locals.values()
            for name in filter(lambda x: type(x) is str, names):
                self.observer.attribute(base, name)
        caller = frames.get(frame.f_back) if frame.f_back else None
        if caller is None:
            self._heap.escape([result])
        while caller is None and (back := frame.f_back) is not None:
            frame, caller = back, frames.get(back)
        if caller is not None:
            caller.take(result)

    def take(self, result: Any) -> None:
        """Of a function that its latest instruction has called, perhaps through others."""
        if type(result) in ATOMS:
            return
        if not self._stack:
            self._escaped |= {id(x): x for x in self._heap.escape([result])}
        elif type(self._stack[-1]) is _OneOf:
            self._stack[-1] = _OneOf([*self._stack[-1], result])

    def _execute(self, instruction: dis.Instruction, effect: int) -> None:
        op, name, stack = instruction.opname, instruction.argval, self._stack
        self._callee = None
        # Python pads a callee with a null, on one side or the other. Here it is there twice.
        if op.startswith("LOAD_FAST") or op in ("LOAD_DEREF", "LOAD_CLOSURE"):
            stack += map(self._variable, name if type(name) is tuple else [name])
        elif op == "STORE_FAST_LOAD_FAST":
            stored = self._pop()
            stack.append(stored if name[0] == name[1] else self._variable(name[1]))
        elif op == "STORE_FAST_STORE_FAST":
            del stack[-2:]
        elif op == "LOAD_SUPER_ATTR":
            del stack[-3:]
            stack += [self._attribute(self._bases(), name)] * (effect + 3)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            stack.append(name)
        elif op == "LOAD_GLOBAL":
            stack += [self._global(name, is_called=effect == 2)] * effect
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._attribute(self._pop(), name)] * (effect + 1)
        elif op == "BINARY_SUBSCR" or (op, instruction.argrepr) == ("BINARY_OP", "[]"):
            key = self._pop()
            stack.append(self._item(self._pop(), key))
        elif op in ("CALL", "CALL_KW"):
            if op == "CALL_KW":
                self._pop()  # The keywords' names.
            arguments = [self._pop() for _ in range(name)][::-1]
            second, first = self._pop(), self._pop()
            self._callee = first if second is None else second
            stack.append(self._call(self._callee, arguments))
        elif op == "STORE_ATTR":
            self._assign(self._pop(), name)
            self._pop()
        elif op == "STORE_SUBSCR":
            key, container, _ = self._pop(), self._pop(), self._pop()
            if is_a(container, dict) and _is_key(key):
                self._heap.store(container, key)
            elif not is_a(container, dict):
                self._escape([container])
        elif op in ("STORE_GLOBAL", "STORE_DEREF", "STORE_FAST", "POP_TOP", "RETURN_VALUE"):
            self._pop()
            self._assign_variable(op, name)
        elif op.startswith("POP_JUMP") or op == "TO_BOOL":
            for value in options(self._pop()):
                if is_a(value, CONTAINERS) and "NONE" not in op:
                    self._heap.read(value, Whole.LENGTH)
                elif "NONE" not in op:
                    self._heap.escape([value])
            stack += [_OneOf()] * (effect + 1)
        elif op == "IMPORT_NAME":
            _, level = self._pop(), self._pop()
            package = self._frame.f_globals.get("__package__")
            self._imported = importlib.util.resolve_name("." * level + name, package)
            stack.append(_OneOf())
        elif op == "IMPORT_FROM":
            stack.append(self._attribute(sys.modules.get(self._imported), name))
        elif op == "COPY":
            stack.append(stack[-name] if name <= len(stack) else _OneOf(self._escaped.values()))
        elif op == "SWAP" and name <= len(stack):
            stack[-1], stack[-name] = stack[-name], stack[-1]
        elif op.startswith(_COMPUTING) or op == "IS_OP":
            stack.append(self._compute(instruction, [self._pop() for _ in range(1 - effect)][::-1]))
        else:
            if op == "GET_ITER" and stack:
                self.observer.notice_call(iter, stack[-1:], self._frame)
            if "LOAD_FAST" in op:  # Of a later Python.
                stack += self._frame.f_locals.values()
            self._flush()

    def _bases(self) -> _OneOf:
        """The classes in which `super()` may find an attribute, those of mixins included."""
        code, values = self._frame.f_code, self._frame.f_locals
        first: Any = values.get(code.co_varnames[0]) if code.co_argcount else None
        return _OneOf((first if is_a(first, type) else type(first)).__mro__)

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else _OneOf(self._escaped.values())

    def _flush(self) -> None:
        self._escaped |= {id(x): x for x in self._escape(self._stack)}
        self._stack.clear()

    def _escape(self, operands: Iterable[Any]) -> _OneOf:
        return _OneOf(self._heap.escape(x for operand in operands for x in options(operand)))

    def _variable(self, name: str) -> Any:
        if name in self._frame.f_code.co_freevars and name != "__class__":
            for function in self._functions:
                self._heap.read(_cell(function, name).owner, "cell_contents", name)
        return self._frame.f_locals.get(name)

    def _global(self, name: str, is_called: bool) -> Any:
        space = self._frame.f_globals
        value = self._heap.read(space, name, name)
        if value is MISSING:
            value = self._frame.f_builtins.get(name)
        if value is getattr or value is hasattr:
            self._shadow(space, name, value := _Lookup(value, self))
        elif is_called or value is id:
            self._offer(space, name, value)
        return value

    def _offer(self, space: dict[str, Any], name: str, value: Any) -> None:
        if (other := self.observer.stand_in(name, value, self._frame)) is not value:
            self._shadow(space, name, other)

    def _shadow(self, space: dict[str, Any], name: str, value: Any) -> None:
        """For this one instruction."""
        self._shadowed = (place := Place(space, name, name)), place.read()
        place.write(value)

    def _attribute(self, base: Any, name: str) -> Any:
        if type(base) is _OneOf:
            return _OneOf(y for x in base for y in options(self.observer.attribute(x, name)))
        value = self.observer.attribute(base, name)
        if callable(value) and (own := attributes_of(base)) and dict.get(own, name) is value:
            self._offer(own, name, value)
        return value

    def _item(self, container: Any, key: Any) -> Any:
        self.observer.notice_index(container, key)
        if is_a(container, dict) and _is_key(key):
            found = self._heap.read(container, key)
            is_plain = type(type(container).__getitem__) is not types.FunctionType
            return _OneOf() if found is MISSING else found if is_plain else _OneOf([found])
        if type(container) in SEQUENCES and type(key) is int:
            return self._heap.item(container, key)
        if type(container) is np.ndarray and type(key) is int:
            self._heap.row(container, key)
            return _OneOf()
        reached = list(self._escape([key]))
        for x in options(container):
            reached += self._heap.items(x) if is_a(x, (*CONTAINERS, *ARRAYS)) else []
        return _OneOf(x for x in reached if type(x) not in ATOMS)

    def _assign(self, base: Any, name: str) -> None:
        for x in map(referent, options(base)):
            own, found = attributes_of(x), self._heap.class_attribute(type(x), "__setattr__")
            slot = next((vars(k)[name] for k in type(x).__mro__ if name in vars(k)), None)
            is_sure = x is base and not _is_watched(getattr(found, "__module__", "builtins"))
            label = f"{x.__name__}.{name}" if is_a(x, (type, types.ModuleType)) else None
            if is_a(x, type) or is_a(slot, types.MemberDescriptorType):
                self._store(x, name, label, is_sure)
            elif own is not None and not hasattr(type(slot), "__set__"):
                self._store(own, name, label, is_sure)

    def _assign_variable(self, op: str, name: str) -> None:
        if op == "STORE_GLOBAL":
            self._heap.store(self._frame.f_globals, name, name)
        elif op == "STORE_DEREF" and name in self._frame.f_code.co_freevars:
            cells = {id(c := _cell(f, name).owner): c for f in self._functions}
            for cell in cells.values():
                self._store(cell, "cell_contents", name, is_sure=len(cells) == 1)

    def _store(self, owner: Any, key: str, label: str | None, is_sure: bool) -> None:
        if not is_sure:  # The place may keep its value, which the code may go on to read.
            self._heap.read(owner, key, label)
        self._heap.store(owner, key, label)

    def _compute(self, instruction: dis.Instruction, operands: list[Any]) -> Any:
        op = instruction.opname
        if op == "IS_OP":
            self.observer.notice_identity(*operands)
            return _OneOf()
        if op == "CONTAINS_OP" and is_a(operands[1], dict) and _is_key(operands[0]):
            self._heap.read(operands[1], operands[0])
            return _OneOf()
        if instruction.argrepr == "+=" and type(operands[0]) is list:
            self._escape(operands[1:])
            return operands[0]
        return self._escape(operands)

    def _call(self, callee: Any, arguments: list[Any]) -> Any:
        heap, first = self._heap, arguments[0] if arguments else _OneOf()
        owner = callee.__self__ if type(callee) is types.BuiltinMethodType else None
        method = callee.__name__ if owner is not None else None
        if callee is isinstance or callee is type or callee is id or callee is callable:
            return _OneOf()
        if callee is len and is_a(first, (*CONTAINERS, np.ndarray)):
            heap.read(first, Whole.LENGTH)
            return _OneOf()
        if callee is super and "__class__" in self._frame.f_locals:
            return self._bases()
        if callee is globals:
            return self._frame.f_globals
        if callee is vars and arguments:
            return self._attribute(first, "__dict__")
        if type(callee) is _Lookup:
            return _OneOf()
        if type(callee) is operator.attrgetter:
            paths = (path.split(".") for path in callee.__reduce__()[1])
            return self._escape(functools.reduce(self._attribute, path, first) for path in paths)
        if callee is setattr and type(arguments[1]) is str:
            self._assign(first, arguments[1])
            return _OneOf()
        if is_a(owner, dict) and method in ("get", "setdefault") and _is_key(first):
            found = heap.read(owner, first)
            return _OneOf(arguments[1:]) if found is MISSING else found
        if is_a(owner, CONTAINERS) and method == "clear":
            heap.cleared.add(id(owner))
            return _OneOf()
        if is_a(owner, (list, deque)) and method == "append":
            heap.appended[id(owner)] += 1
            return _OneOf()
        if is_a(owner, dict) and method == "update":
            for key in first if type(first) is dict else ():
                heap.store(owner, key)
            return self._escape(arguments)
        if is_a(owner, ContextVar) and method == "get":
            return _OneOf([heap.read(owner, None)])
        return self._call_other(callee, arguments)

    def _call_other(self, callee: Any, arguments: list[Any]) -> _OneOf:
        function = callee.__func__ if type(callee) is types.MethodType else callee
        if type(function) is not types.FunctionType:
            function = callee.__init__ if is_a(callee, type) else type(callee).__call__
        module = function.__module__ if type(function) is types.FunctionType else "builtins"
        if _is_watched(module) or module == _MACHINERY[0] or str(module).startswith(_SILENT):
            return _OneOf()  # Its result is added as it returns.
        operands = [*arguments, *(_receiver(x) for x in options(callee))]
        for x in options(callee):
            self.observer.notice_call(x, arguments, self._frame)
        reached = [*self._escape(operands), *self._heap.results_of(callee)]
        for x in filter(is_record, arguments if type(callee) is not _OneOf else ()):
            reached += self._escape([attributes_of(x)])
        return _OneOf(reached)


class _Lookup:
    """`getattr` or `hasattr`. Only the call itself sees a name such as `f"head_{i + 1}"`."""

    def __init__(self, function: Any, frame: _Frame) -> None:
        self._function, self._frame = function, frame

    def __call__(self, base: Any, name: str, *default: Any) -> Any:
        self._frame.observer.attribute(base, name)
        self._frame.take(result := self._function(base, name, *default))
        return result


def _receiver(callee: Any) -> Any:
    """The object that a method may read."""
    if type(callee) not in (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType):
        return None
    is_adding = is_a(callee.__self__, list) and callee.__name__ in ("append", "extend")
    return None if is_adding else callee.__self__


def _cell(function: Any, name: str) -> Place:
    cell = function.__closure__[function.__code__.co_freevars.index(name)]
    return Place(cell, "cell_contents", name)
