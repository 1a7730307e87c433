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
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.compiler.jit.python import calls, texts
from pullback.compiler.jit.python.calls import READER, READING, Lookup, is_watched
from pullback.compiler.jit.python.heap import (
    ATOMS,
    OneOf,
    has_items,
    is_atom,
    is_key,
    is_library,
    options,
    referent,
)
from pullback.compiler.jit.python.places import (
    CONTAINERS,
    MISSING,
    SEQUENCES,
    Place,
    Whole,
    attributes_of,
    is_a,
)
from pullback.compiler.jit.python.swapping import attribute_place, class_member, set_variable

if TYPE_CHECKING:
    from pullback.compiler.jit.python.observer import Observer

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
        self.observer, self.heap, self.frame = observer, observer.heap, frame
        self._table = _instructions(frame.f_code)
        self._stack: list[Any] = []
        self._escaped: dict[int, Any] = {}
        """What may lie below the shadow."""
        self._imported = ""
        self._latest: object = None
        self._shadowed: list[Callable[[], None]] = []
        """What puts back each value that was replaced for one instruction."""
        self._functions = self._find_functions()
        for function in self._functions:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name) and not is_library(function.__module__):
                    value = self.heap.read(function, name, function.__name__)
                    if name != "__code__":
                        self.heap.items(value)

    def receive(self, frame: types.FrameType, event: str, result: Any) -> Any:
        if self._shadowed:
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

    @property
    def instruction(self) -> dis.Instruction:
        """The one that is running."""
        return self._after(self.frame.f_lasti - 1)

    @property
    def next_instruction(self) -> dis.Instruction:
        return self._after(self.instruction.offset)

    def _after(self, offset: int) -> dis.Instruction:
        return next(x for x, _ in self._table.values() if x.offset > offset)

    def unshadow(self) -> None:
        while self._shadowed:
            self._shadowed.pop()()

    def _find_functions(self) -> list[Any]:
        """Those known functions that this may be a call of. A frame does not tell."""
        code, nested = self.frame.f_code, self.observer.nested
        nested.update(x for x in code.co_consts if type(x) is types.CodeType)
        free = [name for name in code.co_freevars if name != "__class__"]
        if free and code.co_argcount and code not in self.heap.functions:
            first = self.frame.f_locals.get(code.co_varnames[0])
            self.heap.class_attribute(type(first), code.co_name)  # Perhaps it is a method.
        if free and code not in self.heap.functions and code not in nested:
            self.heap.functions[code] = []  # Searching all objects is slow.
            if not is_library(self.frame.f_globals.get("__name__")):
                for function in filter(
                    lambda x: type(x) is types.FunctionType, gc.get_referrers(code)
                ):
                    self.heap.pin(function, code.co_name)
        values = [self.frame.f_locals.get(name, MISSING) for name in free]
        return [
            function
            for function in self.heap.functions.get(code, ())
            if all(_cell(function, name).read() is x for name, x in zip(free, values, strict=True))
        ]

    def _leave(self, result: Any) -> None:
        frame, frames = self.frame, self.observer.frames
        frames.pop(frame, None)
        if frame.f_code.co_name == "__getattribute__":  # It asks its base class, which is in C.
            base, *names = frame.f_locals.values()
            for name in filter(lambda x: type(x) is str, names):
                self.observer.attribute(base, name)
        caller = frames.get(frame.f_back) if frame.f_back else None
        reached = self.heap.escape([result]) if caller is None else []
        while caller is None and (back := frame.f_back) is not None:
            frame, caller = back, frames.get(back)
        if caller is not None:
            caller.take(result)
        else:  # Nothing would fill the marks in.
            self.spell(reached)

    def take(self, result: Any) -> None:
        """Of a function that its latest instruction has called, perhaps through others."""
        if is_atom(result):
            return
        if not self._stack:
            self._sink([result])
        elif type(self._stack[-1]) is OneOf:
            self._stack[-1] = OneOf([*self._stack[-1], result])

    def _execute(self, instruction: dis.Instruction, effect: int) -> None:
        op, name, stack = instruction.opname, instruction.argval, self._stack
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
            stack += [self.attribute(self.bases(), name)] * (effect + 3)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            stack.append(name)
        elif op == "LOAD_GLOBAL":
            stack += [self._global(name, is_called=effect == 2)] * effect
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self.attribute(self._pop(), name)] * (effect + 1)
        elif op == "BINARY_SUBSCR" or (op, instruction.argrepr) == ("BINARY_OP", "[]"):
            key = self._pop()
            stack.append(self._item(self._pop(), key))
        elif op in ("CALL", "CALL_KW"):
            if op == "CALL_KW":
                self._pop()  # The keywords' names.
            arguments = [self._pop() for _ in range(name)][::-1]
            second, first = self._pop(), self._pop()
            stack.append(self.note_call(first if second is None else second, arguments))
        elif op == "STORE_ATTR":
            self.assign(self._pop(), name)
            self._pop()
        elif op == "STORE_SUBSCR":
            key, container, _ = self._pop(), self._pop(), self._pop()
            self.spell([key])
            self.observer.notice_store(container, key)
            if is_a(container, dict) and is_key(key):
                self.heap.store(container, key)
            elif not is_a(container, dict):
                self.escape([container])
        elif op in ("STORE_GLOBAL", "STORE_DEREF", "STORE_FAST", "POP_TOP", "RETURN_VALUE"):
            self._pop()
            self._assign_variable(op, name)
        elif op.startswith("POP_JUMP") or op == "TO_BOOL":
            for value in options(self._pop()):
                if "NONE" in op:
                    self.observer.notice_identity(value, None)
                elif is_a(value, CONTAINERS):
                    self.heap.read(value, Whole.LENGTH)
                else:
                    self.heap.escape([value])
            stack += [OneOf()] * (effect + 1)
        elif op == "IMPORT_NAME":
            _, level = self._pop(), self._pop()
            package = self.frame.f_globals.get("__package__")
            self._imported = importlib.util.resolve_name("." * level + name, package)
            stack.append(OneOf())
        elif op == "IMPORT_FROM":
            stack.append(self.attribute(sys.modules.get(self._imported), name))
        elif op == "COPY":
            stack.append(stack[-name] if name <= len(stack) else OneOf(self._escaped.values()))
        elif op == "SWAP" and name <= len(stack):
            stack[-1], stack[-name] = stack[-name], stack[-1]
        elif op.startswith(_COMPUTING) or op == "IS_OP":
            stack.append(self._compute(instruction, [self._pop() for _ in range(1 - effect)][::-1]))
        else:
            if op == "STORE_SLICE" and len(stack) > 2:
                self.observer.notice_store(stack[-3])
            if op == "GET_ITER" and stack:
                self.observer.notice_call(iter, stack[-1:])
            if "LOAD_FAST" in op:  # Of a later Python.
                stack += self.frame.f_locals.values()
            self._flush()

    def bases(self) -> OneOf:
        """The classes in which `super()` may find an attribute, those of mixins included."""
        code, values = self.frame.f_code, self.frame.f_locals
        first: Any = values.get(code.co_varnames[0]) if code.co_argcount else None
        return OneOf((first if is_a(first, type) else type(first)).__mro__)

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else OneOf(self._escaped.values())

    def _flush(self) -> None:
        self._sink(self._stack)
        self._stack.clear()

    def _sink(self, operands: list[Any]) -> None:
        self._escaped |= {id(x): x for x in self.escape(operands) if type(x) is not str}

    def spell(self, operands: Iterable[Any]) -> None:
        for x in filter(texts.is_marked, (x for operand in operands for x in options(operand))):
            self.observer.notice_text(x)

    def escape(self, operands: Iterable[Any]) -> OneOf:
        return OneOf(self.heap.escape(x for operand in operands for x in options(operand)))

    def _variable(self, name: str) -> Any:
        if name in self.frame.f_code.co_freevars and name != "__class__":
            for function in self._functions:
                self.heap.read(_cell(function, name).owner, "cell_contents", name)
        value = self.frame.f_locals.get(name)
        if (other := self.stand_in(value)) is not value:
            self._shadowed.append(functools.partial(set_variable, self.frame, name, value))
            set_variable(self.frame, name, other)
        return other

    def _global(self, name: str, is_called: bool) -> Any:
        space = self.frame.f_globals
        value = self.heap.read(space, name, name)
        if value is MISSING:
            value = self.frame.f_builtins.get(name)
        if (other := self.stand_in(value, name if is_called else "")) is not value:
            self._shadow(Place(space, name, name), other)
        return other

    def attribute(self, base: Any, name: str) -> Any:
        if type(base) is OneOf:
            # A class gets no stand-in, since `super()` would bind what it finds there.
            found = [
                self.observer.attribute(x, name) if is_a(x, type) else self.attribute(x, name)
                for x in base
            ]
            found += [READER] * (name in READING)
            return OneOf(y for x in found for y in options(x))
        value = self.observer.attribute(base, name)
        other = self.stand_in(value, f"sys.{name}" if base is sys else name)
        if other is value or (place := attribute_place(referent(base), name)) is None:
            return value
        self._shadow(place, other)
        return other

    def stand_in(self, value: Any, name: str = "") -> Any:
        if type(value) in ATOMS or type(value) is OneOf:
            return value
        is_lookup = value is getattr or value is hasattr
        return Lookup(value, self) if is_lookup else self.observer.substitute(value, name, self)

    def _shadow(self, place: Place, value: Any) -> None:
        """For this one instruction."""
        self._shadowed.append(functools.partial(place.write, place.read()))
        place.write(value)

    def index(self, container: Any, key: Any) -> None:
        self.spell([key])
        self.observer.notice_index(container, key)

    def _item(self, container: Any, key: Any) -> Any:
        self.index(container, key)
        self.spell([container] if type(container) is str else [])
        found = self._find_item(container, key)
        if type(container) in (dict, list) and (other := self.stand_in(found)) is not found:
            self._shadow(Place(container, key, ""), other)
            return other
        return found

    def _find_item(self, container: Any, key: Any) -> Any:
        if is_a(container, dict) and is_key(key):
            found = self.heap.read(container, key)
            is_plain = type(type(container).__getitem__) is not types.FunctionType
            return OneOf() if found is MISSING else found if is_plain else OneOf([found])
        if type(container) in SEQUENCES and type(key) is int:
            return self.heap.item(container, key)
        if type(container) is np.ndarray and type(key) is int:
            self.heap.row(container, key)
            return OneOf()
        reached = list(self.escape([key]))
        for x in options(container):
            reached += self.heap.items(x) if has_items(x) else [x] * texts.is_marked(x)
        return OneOf(x for x in reached if not is_atom(x))

    def assign(self, base: Any, name: str) -> None:
        for x in map(referent, options(base)):
            own, found = attributes_of(x), self.heap.class_attribute(type(x), "__setattr__")
            slot = class_member(x, name)
            is_sure = x is base and not is_watched(getattr(found, "__module__", "builtins"))
            label = f"{x.__name__}.{name}" if is_a(x, (type, types.ModuleType)) else None
            if is_a(x, type) or is_a(slot, types.MemberDescriptorType):
                self._store(x, name, label, is_sure)
            elif own is not None and not hasattr(type(slot), "__set__"):
                self._store(own, name, label, is_sure)

    def _assign_variable(self, op: str, name: str) -> None:
        if op == "STORE_GLOBAL":
            self.heap.store(self.frame.f_globals, name, name)
        elif op == "STORE_DEREF" and name in self.frame.f_code.co_freevars:
            cells = {id(c := _cell(f, name).owner): c for f in self._functions}
            for cell in cells.values():
                self._store(cell, "cell_contents", name, is_sure=len(cells) == 1)

    def _store(self, owner: Any, key: str, label: str | None, is_sure: bool) -> None:
        if not is_sure:  # The place may keep its value, which the code may go on to read.
            self.heap.read(owner, key, label)
        self.heap.store(owner, key, label)

    def note_call(self, callee: Any, arguments: list[Any]) -> Any:
        return calls.note(self, callee, arguments)

    def _compute(self, instruction: dis.Instruction, operands: list[Any]) -> Any:
        op = instruction.opname
        if op == "IS_OP":
            for first in options(operands[0]) if operands[1] is None else operands[:1]:
                self.observer.notice_identity(first, operands[1])
            return OneOf()
        is_padded = op == "FORMAT_WITH_SPEC" or (op == "FORMAT_VALUE" and len(operands) == 2)
        if is_padded or op in ("COMPARE_OP", "CONTAINS_OP", "BINARY_SLICE"):
            self.spell(operands)
        if op == "BINARY_SLICE":
            self.observer.notice_index(operands[0], self.escape(operands[1:]))
        if op == "BINARY_OP" and instruction.argrepr.endswith("="):
            self.observer.notice_store(*operands)
        if op == "CONTAINS_OP" and is_a(operands[1], dict) and is_key(operands[0]):
            self.heap.read(operands[1], operands[0])
            return OneOf()
        if instruction.argrepr == "+=" and type(operands[0]) is list:
            self.escape(operands[1:])
            return operands[0]
        return self.escape(operands)


def _cell(function: Any, name: str) -> Place:
    cell = function.__closure__[function.__code__.co_freevars.index(name)]
    return Place(cell, "cell_contents", name)
