"""All that one trace of a model and its loss has to do with Python's state.

While they run, it notes what they read and write, and afterwards it puts everything back. Around
each call of the compiled step, `load` then feeds the lifted numbers and `write` repeats the writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.lifted_operands import ELEMENTWISE, call_lifted
from pullback.compiler.frontends.torch.recording import (
    ModelRecorder,
    for_real,
    is_unknown,
    refusal,
)
from pullback.compiler.frontends.torch.sparse import SparseMatrices, is_sparse
from pullback.compiler.frontends.torch.stand_ins import CLOCK
from pullback.compiler.frontends.torch.watching import (
    RANDOM,
    ModelHeap,
    RecordingObserver,
    Twins,
    hashing_alike,
)
from pullback.compiler.jit.python import texts
from pullback.compiler.jit.python.guards import Guards, is_liftable
from pullback.compiler.jit.python.lifted import (
    Lifted,
    fixed,
    label_of,
    lifting,
    substituted,
    value_of,
)
from pullback.compiler.jit.python.opaque import is_channel
from pullback.compiler.jit.python.places import MISSING, Place, Whole, is_a, is_number
from pullback.compiler.jit.python.recipes import Recipe, rebuild
from pullback.compiler.jit.python.tape import is_mutable
from pullback.ir import Array

_TO_PYTHON = {"item", "tolist", "numpy", "array", "bool", "int", "float", "index", "format"}
_TO_PYTHON |= {"equal", "allclose", "is_nonzero", "contains", "repr"}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_ARRAY_WRITES = ("__setitem__", "fill", "put", "sort")
_IN_PLACE = re.compile(r".*[^_]_|__(i[a-z]+|setitem)__")
# A recurrent layer's list of its own parameters, which it renews when it meets the tracer's.
_IGNORED = ("._flat_weights", "._flat_weight_refs")


def is_update(old: Any, new: Any) -> bool:
    """Whether assigning to a buffer updates the program's state. Else it is a write to Python."""
    if not is_a(old, FakeTensor) or isinstance(old, nn.Parameter) or not is_a(new, torch.Tensor):
        return False
    return list(old.shape) == [n.node.hint if is_a(n, torch.SymInt) else n for n in new.shape]


class PythonState:
    def __init__(
        self, lifted: Sequence[Place], refusals: Refusals, peek: Callable[[Any], Any] | None = None
    ) -> None:
        self.lifted = list(map(dataclasses.replace, lifted))
        self.unlifted: list[Place] = []
        """Those that the code itself shows to vary, such as a counter."""
        self.tensors: dict[int, torch.Tensor] = {}
        """The real ones that torch's functions have taken."""
        self.frozen: dict[int, torch.Tensor] = {}
        """Those of them whose values Python has read."""
        self.inputs: list[tuple[torch.Tensor, Array, Lifted]] = []
        """The tensor that stands for each lifted operand, and its memory."""
        self.carried: list[str] = []
        """The places by which one call's writes reach the next call's graph."""
        self.started: set[str] = set()
        """Those that were read while they held nothing, and then written."""
        self.has_writes = False
        self._refusals, self._recorder = refusals, ModelRecorder()
        self._tape, self._recorder.input_of = self._recorder.tape, self._input_of
        self._recorder.peek = peek
        self.kept_by = self._recorder.kept_by
        """For each result that is left in Python, a place that gets it."""
        self._substituted = self._recorder.lessons.choose(self.lifted)
        self._axes: dict[str, tuple[int, int]] = {}
        self._places: list[Place] = []
        self._values: Lifted | None = None
        """For `_places`."""
        self._sources: dict[int, tuple[torch.Tensor, set[int]]] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self._arrays: dict[int, torch.UntypedStorage] = {}
        """The memory behind each `numpy()`, by its step on the tape."""
        self._stale: set[int] = set()
        """Real tensors that the code has written to. Only the trace has their present values."""
        self._untracked: list[torch.Tensor] = []
        """Real tensors outside autograd's graph. A write may draw them into the trace's."""
        self._reads: list[Place] = []

    # Around each call

    @property
    def has_tape(self) -> bool:
        return bool(self._tape.steps)

    def load(self, batch: Sequence[torch.Tensor]) -> bool:
        """False if the trace does not hold for the present numbers."""
        for name, (position, axis) in self._axes.items():
            self._recorder.symbols[name] = batch[position].shape[axis]
        if not self._tape.run():
            return False
        for _, memory, number in self.inputs:
            memory[...] = value_of(number)
        return True

    def holds(self) -> bool:
        """Whether a new trace would find Python as this one has."""
        return self.guards.are_same() and self._tape.run()

    def write(self, kept: list[torch.Tensor]) -> None:
        recorder = self._recorder
        recorder.kept = kept
        for name, (position, index) in recorder.elements.items():
            recorder.symbols[name] = kept[position].reshape(-1)[index].item()
        self._tape.finish()
        if self._values is not None:
            for place, value in zip(self._places, value_of(self._values), strict=True):
                place.write(value)

    def changed(self) -> list[str]:
        """The labels of what has made this trace fail its latest check."""
        failed = self._tape.sources([] if self._tape.failed is None else [self._tape.failed])
        leaves = [x.label for i in sorted(failed) if not (x := self._tape.steps[i]).arguments]
        return list(dict.fromkeys(self.guards.changed() or leaves))

    # After the trace

    def guard(self) -> None:
        """Once the model has its own tensors back."""
        values = [Place(x, Whole.CONTENTS, "a tensor") for x in self.frozen.values()]
        self.guards = Guards([*self._reads, *values], self._substituted)
        self.guards.carry(self._places)

    @property
    def buffers(self) -> list[torch.Tensor]:
        """Those of all modules that the code has met, a teacher's too."""
        members = (place.read() for place in self._reads if place.key == "_buffers")
        return [x for own in members if isinstance(own, dict) for x in own.values()]

    @property
    def signature(self) -> object:
        """Equal for traces that take the same numbers and write alike."""
        places = [(x.label, type(x.key) is Whole and x.key) for x in self._places]
        inputs = [number._index for *_, number in self.inputs]
        return self._tape.signature, inputs, places, self._recorder.elements

    @property
    def written(self) -> list[Place]:
        """What `write` changes. `Whole.ITSELF` stands for anything within an object."""
        steps, values = self._tape.steps, self._tape.values
        whole = (Place(values[i], Whole.ITSELF, steps[i].label) for i in sorted(self._tape.written))
        return [*self._places, *whole]

    @property
    def hidden_constants(self) -> list[str]:
        """Those that reach the graph only within a lifted number."""
        feeding = sorted(self._tape.sources(number._index for *_, number in self.inputs))
        operands = (x for index in feeding for x in self._tape.steps[index].arguments)
        return [repr(x) for x in operands if is_number(x)]

    # During the trace

    @contextlib.contextmanager
    def watching(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any],
        batch: Sequence[torch.Tensor],
        twins: Twins,
    ) -> Iterator[list[torch.Tensor]]:
        """Once the block ends, the list holds the tensors that it has left in Python."""
        recorder, tape = self._recorder, self._tape
        for position, x in enumerate(batch):
            for axis, length in enumerate(x.shape):
                if isinstance(length, torch.SymInt) and length.node.expr.is_Symbol:
                    self._axes[name := str(length.node.expr)] = position, axis
                    recorder.symbols[name] = length.node.hint
        with substituted(self._substituted, recorder) as tuples, hashing_alike(twins):
            self._heap = heap = ModelHeap(model, loss_fn, twins)
            self._sparse = SparseMatrices(twins)
            try:
                with RecordingObserver(heap, recorder).watching():
                    yield recorder.kept
                tape.undo()
                heap.restore_keys()
                for index in tape.sources(tape.conditions) & recorder.sizes.keys():
                    float(recorder.sizes[index])  # With this, torch too holds for this size only.
                self._record_writes(twins)
            finally:
                with Uninterrupted(), for_real(), torch.no_grad():
                    tape.undo()
                    heap.undo()
                    for identity, original in self._originals.items():
                        self.tensors[identity].copy_(original)
                    while self._untracked:
                        if (x := self._untracked.pop()).grad_fn is not None:
                            x.detach_()
                    for label in heap.clear_spoilt_caches():
                        self._refusals.add(
                            "caching what is computed from the model's tensors", label
                        )
        self._reads = [place for place, value in heap.reads.items() if type(value) is not Lifted]
        for place in self._reads:
            place.owner = tuples.get(id(place.owner), place.owner)
        self._reads += self._sparse.places
        self.tensors = {i: x for i, x in self.tensors.items() if i in heap.known}
        self._sources, self._originals, self._arrays = {}, {}, {}
        recorder.close()
        del self._heap, self._sparse

    def call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: list[Any]
    ) -> Any:
        """Run one of torch's functions."""
        own_name = getattr(func, "__name__", "")
        name = own_name.strip("_")
        if name == "eq" and self._is_look_up(*args):
            return True
        if name == "sparse_coo_tensor" or any(map(is_sparse, leaves)):
            return self._sparse.call(func, args, kwargs)
        for text in filter(texts.is_marked, self._heap.escape([args, kwargs])):
            if "assert" not in name:
                self._recorder.need(text)
            args = list(map(self._recorder.unmarked, args))
        leaves += [y for x in leaves if type(x) is slice for y in (x.start, x.stop, x.step)]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        for x in tensors:
            if not isinstance(x, FakeTensor) and id(x) not in self._sources:
                self.tensors[id(x)], self._sources[id(x)] = x, (x, {id(x)})
                with for_real():
                    self._untracked += [] if x.requires_grad or x._is_view() else [x]
        # On real tensors alone, the tracer computes for real.
        is_real = bool(tensors) and all(id(x) in self._sources for x in tensors)
        sources = self._sources_of(tensors)
        if name in _TO_PYTHON and is_real and self._stale & sources:
            first = torch.zeros_like(args[0]).copy_(args[0])
            method = getattr(FakeTensor, own_name, func)
            return self.call(method, [first, *args[1:]], kwargs, [first, *leaves[1:]])
        writes = _IN_PLACE.fullmatch(own_name) or kwargs.keys() & {"out", "inplace"}
        if writes:
            self._stale |= self._sources_of(pytree.tree_leaves(kwargs.get("out", args[:1])))
        if writes and is_real:
            with for_real(), torch.no_grad():
                self._originals |= {
                    i: self.tensors[i].clone() for i in sources - {*self._originals}
                }
        if name == "numpy":
            return self._as_array(args[0])
        self._refuse_written_arrays(tensors)
        if any(map(self._tape.is_late, leaves)):
            args, kwargs = pytree.tree_map(self._in_graph, (args, kwargs))
            return self.call(func, args, kwargs, pytree.tree_leaves((args, kwargs)))
        if Lifted in map(type, leaves):
            return call_lifted(func, args, kwargs, self._input_of)
        result = func(*args, **kwargs)
        results = pytree.tree_leaves(result)
        if name in _TO_PYTHON and not isinstance(result, torch.Tensor):
            self._freeze(sources)
            # The code may go on to write to the tensor.
            source = args[0].detach().clone() if any(map(is_unknown, results)) else args[0]
            for index, x in enumerate(results):
                for symbol in x.node.expr.free_symbols if is_unknown(x) else ():
                    self._recorder.items.setdefault(str(symbol), (source, index))
        elif name not in ELEMENTWISE:
            # torch takes a tensor of no axes for a number, as in `x[:count]`.
            self._freeze(self._sources_of([x for x in leaves[1:] if self._is_real_scalar(x)]))
        for y in results if is_real else ():
            if isinstance(y, torch.Tensor):
                self._sources[id(y)] = y, sources
        return result

    def _as_array(self, x: torch.Tensor) -> Any:
        if isinstance(x, FakeTensor):
            array = self._recorder.as_array(x)
            self._arrays[array._index] = x.untyped_storage()
            return array
        self._freeze(self._sources_of([x]))
        with for_real():
            values = x.numpy(force=True)
        values.flags.writeable = False
        return values

    def _refuse_written_arrays(self, tensors: Sequence[torch.Tensor]) -> None:
        """The array of a traced tensor is a copy, which is made after the call."""
        for index, storage in self._arrays.items():
            if any(x.untyped_storage() is storage for x in tensors):
                steps = self._tape.steps[index:]
                stores = (x for x in steps if getattr(x.function, "method", "") in _ARRAY_WRITES)
                changed = {x.arguments[0]._index for x in stores} | self._tape.overwritten
                if index in self._tape.sources(changed):
                    what = "using a tensor that was changed through its numpy()"
                    raise refusal(what, "change the tensor itself, or a copy of the array")

    def _in_graph(self, x: Any) -> Any:
        if type(x) is slice:
            return slice(*map(self._in_graph, (x.start, x.stop, x.step)))
        if not self._tape.is_late(x):
            return x
        if (number := self._recorder.in_graph(x)) is None:
            raise self._recorder.refuse(
                f"computing with {label_of(x)}", "keep it a tensor, or read it outside the step"
            )
        return number

    def _is_look_up(self, first: Any, second: Any = None) -> bool:
        """Whether a set or a dict compares a parameter with its stand-in."""
        frames = self._recorder.observer.frames.values()
        is_twin = self._heap.are_twins(first, second)
        return is_twin and next(reversed(frames)).instruction.opname != "COMPARE_OP"

    def _sources_of(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        return {i for x in tensors if id(x) in self._sources for i in self._sources[id(x)][1]}

    def _is_real_scalar(self, x: Any) -> bool:
        return id(x) in self._sources and not x.ndim

    def _freeze(self, sources: set[int]) -> None:
        for tensor, _, number in self.inputs:
            if id(tensor) in sources:
                fixed(number)
        self.frozen |= {i: self.tensors[i] for i in sources if i in self._heap.known}

    def _input_of(self, number: Lifted, dtype: torch.dtype) -> torch.Tensor:
        if is_mutable(value_of(number)):  # Rehearsed writes are undone before `load` copies it.
            number = lifting(np.array)(number)
        function, arguments, *_ = self._tape.steps[number._index]
        # A plain factor may be `len(x)`.
        is_scaled = function in (operator.mul, operator.truediv) and any(map(is_number, arguments))
        is_scaled = is_scaled and type(value_of(number)) is float
        if is_scaled or not self._recorder.sizes.keys().isdisjoint(
            self._tape.sources([number._index])
        ):
            return self._from_sizes(number).to(dtype)
        same = (x for x, _, own in self.inputs if own is number)
        if (found := next((x for x in same if x.is_complex() == dtype.is_complex), None)) is None:
            fixed(lifting(np.shape)(number))
            kind = np.asarray(value_of(number)).dtype.kind
            is_whole = not (dtype.is_floating_point or dtype.is_complex or kind == "f")
            if is_whole:
                fixed(lifting(type)(number))
            memory = np.array(
                value_of(number), "int64" if is_whole else complex if dtype.is_complex else float
            )
            with for_real():
                found = torch.from_numpy(memory)
            self.inputs.append((found, memory, number))
        y = found.to(dtype, copy=True)
        self.tensors[id(found)], self._sources[id(y)] = found, (y, {id(found)})
        return y

    def _from_sizes(self, number: Lifted) -> torch.Tensor:
        """The graph must show what follows a batch's size, since micro-batches are joined by it."""
        function, arguments, *_ = self._tape.steps[number._index]
        if number._index in self._recorder.sizes:
            return torch.ones((), dtype=torch.float64).mul(self._recorder.sizes[number._index])
        if function not in _ARITHMETIC or not is_number(value_of(number)):
            dtype = torch.complex128 if np.iscomplexobj(value := fixed(number)) else torch.float64
            return torch.tensor(value, dtype=dtype)
        operands = [self._input_of(x, torch.float64) if is_a(x, Lifted) else x for x in arguments]
        result: torch.Tensor = function(*operands)
        return result

    def _record_writes(self, twins: Twins) -> None:
        heap, refusals, recorder, tape = self._heap, self._refusals, self._recorder, self._tape
        for label in heap.drawn_from():
            refusals.add(RANDOM, label)
        feeding = tape.sources([*tape.conditions, *(x._index for *_, x in self.inputs)])
        changes, recipe = list(heap.changes()), Recipe(recorder.part_of)
        self._refuse_aliases([x.owner for x in (*self._substituted, *(x for x, *_ in changes))])
        owners = {id(vars(fake)): vars(x) for fake, x in twins}
        for place, old, new in changes:
            was_read = heap.was_read(place)
            if id(place.owner) in owners and type(place.key) is str:
                place = Place(owners[id(place.owner)], place.key, place.label)
            if is_update(old, new) or place.label.endswith(_IGNORED):
                continue
            recorder.writing = place.label
            if recipe.add(new):
                self._places.append(place)
            else:
                refusals.add(f"keeping a {type(new).__name__}, which cannot be copied", place.label)
            if not was_read:
                continue
            if place.key is Whole.CONTENTS and is_liftable(place.owner):
                recorder.lift_next_time(place.owner)
            if is_number(old):
                self.unlifted.append(place)
            if old is None or old is MISSING:
                self.started.add(place.label)
            elif type(old) is Lifted:
                self.carried += [place.label] * (old._index in feeding)
            elif not is_a(old, torch.Tensor) or id(old) in self.tensors:
                self.carried.append(place.label)
        if self._places:
            self._values = Lifted(recorder, tape.add_late(rebuild, tuple(recipe.arguments)))
        recorder.keep_numbers()
        self.has_writes = any(step.is_late for step in tape.steps)
        clocks = {
            i for i, step in enumerate(tape.steps) if step.label == CLOCK and not step.arguments
        }
        self.carried += [tape.steps[i].label for i in sorted(feeding & (clocks | tape.written))]
        for x in [*recipe.parts, *(number for *_, number in self.inputs)]:
            if type(x) is Lifted and len(tape.sources([x._index]) & clocks) > 1:
                refusals.add("timing the parts of a step, which is one call", "the model")

    def _refuse_aliases(self, changed: list[Any]) -> None:
        """The tape and the heap do not see each other's writes to one object."""
        tape = self._tape
        read = [x.owner for x in self._heap.reads if x.key is not Whole.ITSELF]
        for index, step in enumerate(tape.steps):
            if step.roots == {index} and not step.arguments and not is_channel(tape.values[index]):
                others = [*changed, *read] if index in tape.written else changed
                if any(_overlap(tape.values[index], x) for x in others):
                    what = "changing an object that the code reaches in two ways"
                    raise refusal(what, "use one of them", step.label)


def _overlap(first: Any, second: Any) -> bool:
    are_arrays = is_a(first, np.ndarray) and is_a(second, np.ndarray)
    return first is second or (are_arrays and np.may_share_memory(first, second))
