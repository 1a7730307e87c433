"""What one frame's instructions read and assign.

Python does not show a frame's operands, so each frame has a shadow of the top of its stack. Loads
fill it with the real objects, and `args.alpha` then reads that one attribute of that one object.
What cannot be worked out is `OneOf` several objects, all of which are read. Any instruction that
is not understood lets all operands escape, so that doubt leads to more guards, never to fewer.
"""

from __future__ import annotations

import dis
import functools
import gc
import importlib.util
import operator
import sys
import types
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.compiler.jit.python.heap import (
    ATOMS,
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

if TYPE_CHECKING:
    from pullback.compiler.jit.python.observer import Observer

_LAYERS = ("torch.nn.", "torch.distributions.", "torch.ao.nn.")
MACHINERY = ("torch.nn.modules.module", "torch.nn.functional", "torch.nn.parameter")
SILENT = ("logging", "warnings")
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


class OneOf(tuple[Any, ...]):
    """One of these objects, or one that the trace has made."""


def options(value: Any) -> Sequence[Any]:
    return value if type(value) is OneOf else (value,)


def _is_key(value: Any) -> bool:
    """Whether it can be looked up without running any code."""
    return type(value) in ATOMS or getattr(type(value), "__hash__", None) is object.__hash__


def is_watched(module: object) -> bool:
    name = str(module)
    return not is_library(name) or (name.startswith(_LAYERS) and name not in MACHINERY)


def _only_shows(callee: Any) -> bool:
    """Whether all that it does with text is to print, log or raise it."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is not types.FunctionType:
        return callee is print or callee is warnings.warn
    module = str(function.__module__)
    is_check = module == "torch" and function.__name__.startswith(("_assert", "_check"))
    return is_check or module.partition(".")[0] in SILENT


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


class ShadowFrame:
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
        elif type(self._stack[-1]) is OneOf:
            self._stack[-1] = OneOf([*self._stack[-1], result])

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
            stack += [OneOf()] * (effect + 1)
        elif op == "IMPORT_NAME":
            _, level = self._pop(), self._pop()
            package = self._frame.f_globals.get("__package__")
            self._imported = importlib.util.resolve_name("." * level + name, package)
            stack.append(OneOf())
        elif op == "IMPORT_FROM":
            stack.append(self._attribute(sys.modules.get(self._imported), name))
        elif op == "COPY":
            stack.append(stack[-name] if name <= len(stack) else OneOf(self._escaped.values()))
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

    def _bases(self) -> OneOf:
        """The classes in which `super()` may find an attribute, those of mixins included."""
        code, values = self._frame.f_code, self._frame.f_locals
        first: Any = values.get(code.co_varnames[0]) if code.co_argcount else None
        return OneOf((first if is_a(first, type) else type(first)).__mro__)

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else OneOf(self._escaped.values())

    def _flush(self) -> None:
        self._escaped |= {id(x): x for x in self._escape(self._stack)}
        self._stack.clear()

    def _escape(self, operands: Iterable[Any]) -> OneOf:
        return OneOf(self._heap.escape(x for operand in operands for x in options(operand)))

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
        if type(base) is OneOf:
            return OneOf(y for x in base for y in options(self.observer.attribute(x, name)))
        value = self.observer.attribute(base, name)
        if callable(value) and (own := attributes_of(base)) and dict.get(own, name) is value:
            self._offer(own, name, value)
        return value

    def _item(self, container: Any, key: Any) -> Any:
        self.observer.notice_index(container, key)
        if is_a(container, dict) and _is_key(key):
            found = self._heap.read(container, key)
            is_plain = type(type(container).__getitem__) is not types.FunctionType
            return OneOf() if found is MISSING else found if is_plain else OneOf([found])
        if type(container) in SEQUENCES and type(key) is int:
            return self._heap.item(container, key)
        if type(container) is np.ndarray and type(key) is int:
            self._heap.row(container, key)
            return OneOf()
        reached = list(self._escape([key]))
        for x in options(container):
            reached += self._heap.items(x) if is_a(x, (*CONTAINERS, *ARRAYS)) else []
        return OneOf(x for x in reached if type(x) not in ATOMS)

    def _assign(self, base: Any, name: str) -> None:
        for x in map(referent, options(base)):
            own, found = attributes_of(x), self._heap.class_attribute(type(x), "__setattr__")
            slot = next((vars(k)[name] for k in type(x).__mro__ if name in vars(k)), None)
            is_sure = x is base and not is_watched(getattr(found, "__module__", "builtins"))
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
            return OneOf()
        if op == "CONTAINS_OP" and is_a(operands[1], dict) and _is_key(operands[0]):
            self._heap.read(operands[1], operands[0])
            return OneOf()
        if instruction.argrepr == "+=" and type(operands[0]) is list:
            self._escape(operands[1:])
            return operands[0]
        return self._escape(operands)

    def _call(self, callee: Any, arguments: list[Any]) -> Any:
        heap, first = self._heap, arguments[0] if arguments else OneOf()
        owner = callee.__self__ if type(callee) is types.BuiltinMethodType else None
        method = callee.__name__ if owner is not None else None
        if callee is isinstance or callee is type or callee is id or callee is callable:
            return OneOf()
        if callee is len and is_a(first, (*CONTAINERS, np.ndarray)):
            heap.read(first, Whole.LENGTH)
            return OneOf()
        if callee is super and "__class__" in self._frame.f_locals:
            return self._bases()
        if callee is globals:
            return self._frame.f_globals
        if callee is vars and arguments:
            return self._attribute(first, "__dict__")
        if type(callee) is _Lookup:
            return OneOf()
        if type(callee) is operator.attrgetter:
            paths = (path.split(".") for path in callee.__reduce__()[1])
            return self._escape(functools.reduce(self._attribute, path, first) for path in paths)
        if callee is setattr and type(arguments[1]) is str:
            self._assign(first, arguments[1])
            return OneOf()
        if is_a(owner, dict) and method in ("get", "setdefault") and _is_key(first):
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
            return self._escape(arguments)
        if is_a(owner, ContextVar) and method == "get":
            return OneOf([heap.read(owner, None)])
        return self._call_other(callee, arguments)

    def _call_other(self, callee: Any, arguments: list[Any]) -> OneOf:
        function = callee.__func__ if type(callee) is types.MethodType else callee
        if type(function) is not types.FunctionType:
            function = callee.__init__ if is_a(callee, type) else type(callee).__call__
        module = function.__module__ if type(function) is types.FunctionType else "builtins"
        if is_watched(module) or module == MACHINERY[0] or str(module).startswith(SILENT):
            return OneOf()  # Its result is added as it returns.
        operands = [*arguments, *(_receiver(x) for x in options(callee))]
        for x in options(callee):
            self.observer.notice_call(x, arguments, self._frame)
        reached = [*self._escape(operands), *self._heap.results_of(callee)]
        for x in filter(is_record, arguments if type(callee) is not OneOf else ()):
            reached += self._escape([attributes_of(x)])
        return OneOf(reached)


class _Lookup:
    """`getattr` or `hasattr`. Only the call itself sees a name such as `f"head_{i + 1}"`."""

    def __init__(self, function: Any, frame: ShadowFrame) -> None:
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
