"""Putting the tracer's own values on a tape: tensors, symbolic numbers, and text made of either."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from multiprocessing.synchronize import SemLock
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from pullback.compiler.frontends.torch import lessons
from pullback.compiler.frontends.torch.items import as_scalar, symbolic
from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.jit.python import texts
from pullback.compiler.jit.python.frames import ShadowFrame
from pullback.compiler.jit.python.heap import ATOMS
from pullback.compiler.jit.python.lifted import (
    Lifted,
    Recorder,
    fixed,
    label_of,
    needed_early,
    value_of,
)
from pullback.compiler.jit.python.observer import Observer
from pullback.compiler.jit.python.opaque import is_channel, is_shared, is_table
from pullback.compiler.jit.python.places import (
    ARRAYS,
    MISSING,
    Place,
    attributes_of,
    is_a,
    is_number,
)
from pullback.compiler.jit.python.recipes import Recipe, rebuild_one
from pullback.compiler.jit.python.swapping import StandIn
from pullback.ir.errors import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_HISTORIES = (list, deque, set, dict, OrderedDict, defaultdict, Counter)

# What these do on the way from the watched code is their own business, and not that code's.
_MACHINERY = ("torch.", "sympy", "pullback.", "importlib", "linecache", "warnings", "traceback")
_OURS = (
    "python.lifted",
    "python.frames",
    "python.calls",
    "python.swapping",
    "torch.recording",
    "torch.stand_ins",
)
_INVOKE = (lambda function, arguments, options: function(*arguments, **options)).__code__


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
def for_real() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    old = (place := Place(owner, name, name)).read()
    try:
        place.write(value)
        yield
    finally:
        place.write(old)


def refusal(what: str, advice: str, place: str = "") -> UnsupportedError:
    return UnsupportedError(f"cannot compile {what}, in {place or current_place()}; {advice}")


def is_history(x: Any) -> bool:
    """Whether the tape can change it in the code's place."""
    return type(x) in _HISTORIES or is_a(x, ARRAYS)


def is_unknown(x: Any) -> bool:
    """Whether only the call tells its value."""
    if is_a(x, SYMBOLIC):
        return bool(free_unbacked_symbols(x))
    return is_a(x, FakeTensor) or (type(x) is Lifted and value_of(x) is MISSING)


@dataclasses.dataclass(frozen=True)
class _Formula:
    """One of torch's symbolic numbers, from a call's lengths and results."""

    text: str
    code: types.CodeType = dataclasses.field(repr=False)
    symbols: dict[str, Any] = dataclasses.field(repr=False)

    def __call__(self) -> Any:
        return eval(self.code, {"math": math, "torch": torch}, self.symbols)


class _Text(NamedTuple):
    lift: Callable[[], Lifted]
    hint: str | Callable[[], str]
    """For error messages. If it comes from data, it is computed only for one that is raised."""
    site: Hashable | None
    """The instruction that has made it, if a trace can hold for one value of it."""


class ModelRecorder(Recorder):
    observer: Observer
    input_of: Callable[[Lifted, torch.dtype], torch.Tensor]
    """The tensor for an early number."""
    peek: Callable[[Any], Any] | None = None
    """The value of one of the tracer's tensors on the batch at hand, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.lessons = lessons.current.get(lessons.Lessons())
        self.symbols: dict[str, Any] = {}
        """The value of each of torch's symbols, at the latest call."""
        self.sizes: dict[int, Any] = {}
        """The symbolic ones, by their steps on the tape."""
        self.items: dict[str, tuple[torch.Tensor, int]] = {}
        """The tensor and the element that each symbol of `item` stands for."""
        self.elements: dict[str, tuple[int, int]] = {}
        """The same for those on the tape, with the tensor's position in `kept`."""
        self.kept: list[torch.Tensor] = []
        """The tensors that the tape takes: first the tracer's, and then a call's."""
        self.kept_by: list[str] = []
        self.writing = ""
        """The label of the place that gets the value which is being recorded, if any."""
        self._late: dict[int, tuple[Any, list[str], str]] = {}
        """By step: a symbolic number from data, its symbols and its place."""
        self._computed: set[int] = set()
        """The late steps that the graph computes too."""
        self._texts: list[_Text] = []
        self._objects: dict[int, Lifted] = {}
        self._logging = logging.root.manager.disable

    def close(self) -> None:
        """Let go of all that only the trace needs."""
        self.kept, self.items, self._texts, self._objects = [], {}, [], {}
        self._late = {}
        self.peek = None
        del self.observer

    # The code that is running

    def caller(self) -> ShadowFrame | None:
        """The watched frame on whose behalf the present code runs."""
        is_watching = sys.gettrace() is not None and hasattr(self, "observer")
        frame: types.FrameType | None = sys._getframe(1) if is_watching else None
        while frame is not None and frame not in self.observer.frames:
            module = f"{frame.f_globals.get('__name__')}"
            if module.startswith(_MACHINERY) and not module.endswith(_OURS):
                return None
            frame = frame.f_back
        return None if frame is None else self.observer.frames[frame]

    def is_statement(self) -> bool:
        caller = self.caller()
        if caller is None or not caller.instruction.opname.startswith("CALL"):
            return False
        return caller.next_instruction.opname == "POP_TOP"

    def refuse(self, what: str, advice: str) -> Exception:
        return refusal(what, advice, self.writing)

    def invoker(self) -> Callable[..., Any]:
        """It bears the caller's name and line, for the records of a log and for tracebacks."""
        if (caller := self.caller()) is None:
            return types.FunctionType(_INVOKE, globals())
        frame, own = caller.frame, caller.frame.f_code
        code = _INVOKE.replace(
            co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=frame.f_lineno
        )
        return types.FunctionType(code, frame.f_globals)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """For code that is to run as it would without a trace."""
        quiet = logging.root.manager.disable
        try:
            with unwatched(), for_real():
                logging.disable(self._logging)
                yield
        finally:
            logging.disable(quiet)

    def add(self, add: Callable[..., int], *arguments: Any) -> Lifted:
        with self.outside():
            lifted = super().add(add, *arguments)
        if (caller := self.caller()) is not None:
            caller.take(lifted)
        return lifted

    def notice_change(self, x: Lifted) -> None:
        """The tape reads before the call and writes after it, so no lock spans both."""
        if is_table(value_of(x)) or is_shared(type(value_of(x))):
            for lock, place in self.observer.heap.known.values():
                if is_a(lock, SemLock) and lock._semlock._is_mine():
                    what = f"changing {label_of(x)} under the lock {place.label}"
                    raise self.refuse(what, "use a multiprocessing.Value and its get_lock()")

    # Values

    def convert(self, x: Any) -> Any:
        if (part := self.part_of(x)) is not None:
            return part
        if type(x) in ATOMS or is_number(x) or callable(x):
            return x
        if not (recipe := Recipe(self.part_of)).add(x):
            raise self.refuse(f"passing on a {type(x).__name__}", "it cannot be copied")
        if is_a(x, (tuple, slice)) and Lifted not in map(type, recipe.parts):
            return x
        return self.add(self.tape.add_step, rebuild_one, tuple(recipe.arguments))

    def part_of(self, x: Any) -> Any:
        """What each call supplies in its place. None if it is to be copied."""
        if type(x) is Lifted:
            return x
        if type(x) is StandIn:
            return x.function
        if is_a(x, SYMBOLIC):
            return self._symbolic(x)
        if type(x) is bytes and texts.is_marked(text := x.decode(errors="replace")):
            return self.apply(str.encode, text)
        if texts.is_marked(x):
            pieces = [y if type(y) is str else self._texts[y].lift() for y in texts.split(x)]
            return self.apply(texts.join, *pieces)
        heap = self.observer.heap
        is_old = id(x) in heap.known and not is_a(x, FakeTensor)
        if is_a(x, torch.Tensor) and not (is_old and self.writing):
            if self.writing and isinstance(x, nn.Parameter) and id(x) not in heap.known:
                raise self.refuse("creating a parameter in the forward pass", "create it before")
            # A call sees it as it is now, whatever is written to it later.
            position = self._keep(x if self.writing else x.detach().clone())
            return self.leaf(lambda: self.kept[position], "a tensor's value")
        # Writes to Python's places come last, so until then a changed object must be copied.
        if is_old and (self.writing or is_channel(x) or not heap.has_changed(x)):
            return self.lift(x)
        if is_old:
            heap.escape([x, attributes_of(x)])
        return None

    def lift(self, x: Any, place: Place | None = None) -> Lifted:
        """An object from before the trace. `place` is for one that the heap does not know."""
        if id(x) not in self._objects:
            heap, place = self.observer.heap, self.observer.heap.known.get(id(x), (x, place))[1]
            assert place is not None
            is_there = heap.reads.get(place, x) is x
            self._objects[id(x)] = self.leaf(place.read if is_there else lambda: x, place.label, x)
        return self._objects[id(x)]

    def lift_next_time(self, container: Any) -> None:
        known = self.observer.heap.known.get(id(container))
        if known is not None and is_history(container):
            self.lessons.learn(self.lessons.lifted, known[1].label)

    def as_array(self, x: torch.Tensor) -> Lifted:
        array: Lifted = self.call(x, "numpy", (), {"force": True})
        self.shapes[array._index] = tuple(x.shape)
        return array

    def _keep(self, x: torch.Tensor) -> int:
        self.kept.append(x.detach())
        self.kept_by.append(self.writing or current_place())
        return len(self.kept) - 1

    def in_graph(self, x: Lifted) -> Any:
        """A late number as one of torch's symbolic ones, if it is arithmetic on those."""
        leaves = {index: number for index, (number, *_) in self._late.items()}
        with unwatched():
            number = symbolic(x, self.tape, leaves, self.input_of)
        self._computed |= set() if number is None else {x._index}
        return number

    def decide(self, x: Lifted) -> Any:
        if is_a(number := self.in_graph(x), (type(None), torch.SymFloat)):
            raise needed_early(x)
        return number.node.pytype(number) if is_a(number, SYMBOLIC) else number

    def keep_numbers(self) -> None:
        """Those from data that the tape still takes, once the trace is over."""
        self.tape.drop(self.tape.sources(self._computed))
        for index, (_, names, place) in self._late.items():
            self.writing = place
            for name in names if self.tape.steps[index].is_late else ():
                if name not in self.elements:
                    tensor, element = self.items[name]
                    self.elements[name] = self._keep(tensor), element

    def _symbolic(self, x: Any) -> Lifted:
        text = PythonPrinter().doprint(x.node.expr)
        late = sorted(set(map(str, x.node.expr.free_symbols)) - set(self.symbols))
        if not self.items.keys() >= set(late):  # A mask's count comes from no tensor.
            late = [text := f"number_{len(self.tape.steps)}"]
            self.items[text] = as_scalar(x), 0
        formula = _Formula(text, compile(text, "<a symbolic number>", "eval"), self.symbols)
        if late:
            self._late[len(self.tape.steps)] = x, late, self.writing or current_place()
            return self.leaf(formula, "a number taken from a tensor")
        self.sizes[len(self.tape.steps)] = x
        return self.leaf(formula, "the batch's size", formula())

    # Text

    def spell(self, function: Callable[..., str], x: Any, *rest: Any) -> str:
        caller = self.caller()
        is_scalar = is_a(x, torch.Tensor) and function is format and not x.ndim
        if is_scalar and not x.is_floating_point() and not is_a(x := x.item(), SYMBOLIC):
            return function(x, *rest)
        site = None
        if caller is not None and (not is_unknown(x) or is_a(x, (torch.SymInt, torch.SymBool))):
            site = caller.frame.f_code, caller.frame.f_lasti
        if caller is None or site in self.lessons.spelled:
            return function(x.node.pytype(x) if is_a(x, SYMBOLIC) else fixed(x), *rest)
        if type(x) is Lifted:
            lifted = self.apply(function, x, *rest)
            hint = value_of(lifted)
            text = _Text(lambda: lifted, hint, site)
        else:
            # Most such text is for an error that is never raised, and never comes on the tape.
            hint = MISSING if is_unknown(x) else function(x.node.hint, *rest)
            x = x.detach().clone() if is_a(x, torch.Tensor) else x
            text = _Text(partial(self.apply, function, x, *rest), hint, site)
        is_late = hint is MISSING and type(x) is Lifted
        hint = partial(self._show, function, x, *rest) if hint is MISSING else hint
        self._texts.append(text._replace(hint=hint, site=None if is_late else site))
        caller.take(mark := texts.mark(len(self._texts) - 1))
        return mark

    def _show(self, function: Callable[..., str], x: Any, *rest: Any) -> str:
        number = self.in_graph(x) if type(x) is Lifted else x
        if self.peek is None or number is None:
            return "?"
        is_tensor = is_a(number, torch.Tensor)
        if (value := self.peek(number if is_tensor else as_scalar(number))) is None:
            return "?"
        with for_real():
            return function(value if is_tensor else value.item(), *rest)

    @contextlib.contextmanager
    def spelling(self) -> Iterator[None]:
        """Meanwhile the watched code gets marks for the tracer's values, and no symbol's name."""

        def method(function: Any, own: Any) -> Any:
            def spell(x: Any, *rest: Any) -> Any:
                return self.spell(function, x, *rest) if self.caller() else own(x, *rest)

            return spell

        def number(x: Any, own: Any = torch.SymFloat.__float__) -> Any:
            if (caller := self.caller()) and caller.instruction.argrepr == "%" and is_unknown(x):
                raise self.refuse("`%` of text and a tensor's value", "use an f-string")
            return own(x)

        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(torch.SymFloat, "__float__", number))
            for kind in (*SYMBOLIC, FakeTensor):
                for function in (repr, format):
                    own = getattr(kind, name := f"__{function.__name__}__")
                    stack.enter_context(patched(kind, name, method(function, own)))
            try:
                yield
            except Exception as error:
                error.args = tuple(self.unmarked(x, is_raised=True) for x in error.args)
                raise

    def unmarked(self, x: Any, is_raised: bool = False) -> Any:
        """For an error's message."""
        if not texts.is_marked(x):
            return x
        pieces = [y if type(y) is str else self._texts[y].hint for y in texts.split(x)]
        return "".join(y if isinstance(y, str) else y() if is_raised else "?" for y in pieces)

    def need(self, text: str) -> None:
        """The next trace gets its real characters."""
        for number in texts.split(text)[1::2]:
            if (site := self._texts[number].site) is None:
                raise self.refuse(
                    "using a tensor's value as text", "such text may only be kept or shown"
                )
            self.lessons.learn(self.lessons.spelled, site)
