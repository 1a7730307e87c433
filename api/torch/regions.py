"""A span of Dynamo's graph as a step of autograd, with eager's writes, views and strides."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from pullback.backends.runtime import strides
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Storage, View
from pullback.compiler.frontends.torch.func import VARIABLES
from pullback.compiler.frontends.torch.metadata import as_pairs, layout_of
from pullback.compiler.frontends.torch.symbols import type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.jit.dispatcher import Dispatcher
from pullback.compiler.jit.names import dispatcher_named
from pullback.ir import Graph, Size, named, placeholder
from pullback.ir.errors import PullbackError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch import autograd, tensors
from pullback.torch.branches import Differentiable
from pullback.torch.spans import WRITE_TO_SHARED_MEMORY, Recording, leaves_of
from pullback.torch.symbols import Values, formula, readers_of, symbol_of
from pullback.torch.tf32 import WithoutTF32

MOST_SPECIALIZATIONS = 64

Maker = Callable[[Sequence[Any], Sequence[torch.Tensor], Values], Any]
"""Makes a result from a call's arguments, the program's outputs and the symbols' values."""


class Region:
    """Sizes stay symbolic as far as the operators allow, and a number that changes becomes an
    input if they allow that. It compiles for each value of the rest.
    """

    def __init__(
        self,
        recording: Recording,
        overwritten: Collection[int],
        target: str | None,
        options: Options,
    ) -> None:
        self.recording, self.target, self.options = recording, target, options
        if _has_private_layer(recording):
            self.options = WithoutTF32(options.precision, options.tune)
        self.overwritten = overwritten
        """The inputs that the graph writes to, here or later."""
        self.refusals = recording.refusals
        """Of the latest translation."""
        fakes, graph = recording.inputs, recording.module.graph
        self._readers, self.hints = readers_of(fakes)
        used = (bool(node.users) for node in graph.find_nodes(op="placeholder"))
        self.positions = [
            i for i, is_used in enumerate(used) if is_used and torch.is_tensor(fakes[i])
        ]
        """Of the tensors among the inputs."""
        self._has_grad = _runs_with_grad(recording)
        self._sizes: tuple[Any, ...] = ()
        self._numbers: tuple[Any, ...] = ()
        """Those that are inputs."""
        self._unchanged = {s: self.hints[s.name] for s in self._readers if not s.is_integer}
        self._specialized = functools.lru_cache(MOST_SPECIALIZATIONS)(self._specialize)

    def translate(self) -> Imported:
        """Raises if the span cannot be compiled, even for the sizes at hand."""
        fakes = [self.recording.inputs[i] for i in self.positions]
        values = {symbol: self.hints[str(symbol)] for symbol in self._readers}
        counts = [s for s, hint in values.items() if isinstance(hint, int) and hint >= 0]
        leading = [s for s in counts if s in {symbol_of(x.shape[0]) for x in fakes if x.ndim}]
        needs_grad = tuple(self.recording.needs_grad[i] for i in self.positions)
        for self._sizes in dict.fromkeys([tuple(counts), tuple(leading), ()]):
            try:
                imported = self._for_values(values, needs_grad)
                break
            except PullbackError:
                if not self._sizes:
                    raise
        # Without dynamic=True, Dynamo makes a symbol only of a number that it has seen change.
        if self._unchanged and torch._dynamo.config.assume_static_by_default:
            self._make_inputs(list(self._unchanged), values, needs_grad)
        return imported

    def __call__(self, *arguments: Any) -> Any:
        """What raises has changed nothing."""
        if autograd.is_transformed():
            raise UnsupportedError("a compiled function under torch.func or forward-mode autograd")
        values = {symbol: read(arguments) for symbol, read in self._readers.items()}
        needs_grad = tuple([arguments[i].requires_grad for i in self.positions])
        if changed := [s for s, first in self._unchanged.items() if values[s] != first]:
            self._make_inputs(changed, values, needs_grad)
        imported = self._for_values(values, needs_grad)
        with torch.enable_grad():
            results = imported(arguments, {symbol.name: n for symbol, n in values.items()})
        torch._C._set_grad_enabled(self.recording.grad_mode_after)
        return results

    def _make_inputs(
        self, changed: Sequence[Any], values: Mapping[Any, Any], needs_grad: tuple[bool, ...]
    ) -> None:
        """Of as many as the operators take as tensors, such as a learning rate."""
        before, self._numbers = self._numbers, (*self._numbers, *changed)
        self._unchanged = {s: x for s, x in self._unchanged.items() if s not in changed}
        try:
            self._for_values(values, needs_grad)
        except PullbackError:
            self._numbers, self.refusals = before, Refusals()
            for symbol in changed if len(changed) > 1 else ():
                self._make_inputs([symbol], values, needs_grad)

    def _for_values(self, values: Mapping[Any, Any], needs_grad: tuple[bool, ...]) -> Imported:
        # One of Dynamo's integers can turn negative, which a named size cannot.
        sizes = tuple([symbol for symbol in self._sizes if values[symbol] >= 0])
        fixed = tuple([x for x in values.items() if x[0] not in sizes + self._numbers])
        return self._specialized(sizes, self._numbers, fixed, needs_grad if self._has_grad else ())

    def _specialize(
        self,
        sizes: Sequence[Any],
        numbers: Sequence[Any],
        fixed: Sequence[tuple[Any, float]],
        needs_grad: Sequence[bool],
    ) -> Imported:
        self.refusals = self.recording.refusals.copy()
        trainable = [i for i, needs in zip(self.positions, needs_grad, strict=False) if needs]
        return Imported(self, sizes, numbers, dict(fixed), trainable)


class Imported:
    """Its graph takes an empty tensor whose shape tells the sizes, a random key, and the inputs.

    It returns the new content of each input that is written, then each result's own storage.
    """

    def __init__(
        self,
        region: Region,
        sizes: Sequence[Any],
        numbers: Sequence[Any],
        fixed: Mapping[Any, Any],
        trainable: Sequence[int],
    ) -> None:
        recording, self._hints, self._positions = region.recording, region.hints, region.positions
        self._sizes, self._trainable, fakes = list(map(str, sizes)), trainable, recording.inputs
        self._numbers, refusals = list(map(str, numbers)), region.refusals
        scalars = {symbol: placeholder(str(symbol), (), "float64") for symbol in numbers}
        symbols = {symbol: named(str(symbol)) for symbol in sizes} | scalars | dict(fixed)
        given = {i: _storage(f"input_{i}", fakes[i], symbols) for i in self._positions}
        before = {i: storage.value.node for i, storage in given.items()}
        weights = {VARIABLES.node, *(before[i] for i in trainable)}
        translator = Translator(symbols, weights, refusals, recording.grad_mode_before)
        results = translator.run(
            recording.module, [given.get(i) or translator.number(x) for i, x in enumerate(fakes)]
        )
        refusals.raise_if_any()
        refusals.step = None

        self._written = [i for i, storage in given.items() if storage.value.node is not before[i]]
        self._outputs: list[Storage | View] = [given[i] for i in self._written]
        self._fakes: list[torch.Tensor] = [fakes[i] for i in self._written]
        self._viewed: dict[int, Callable[[Values], Sequence[int]]] = {}
        """The strides that are expected of each input of which a result is a view."""
        nodes = recording.module.graph.output_node().args[0]
        self._makers = self._plan_results(results, nodes, {x: i for i, x in given.items()})
        self.is_idle = not self._outputs
        """Whether it only makes views and numbers."""
        # The code may move tensors to an accelerator and back. All of it then runs there.
        self._device = tensors.accelerator_of(
            [*(("a tensor", fakes[i]) for i in given), *(("a result", y) for y in self._fakes)]
        )
        moved = [i for i in given if fakes[i].ndim and fakes[i].device != self._device]
        self._moves_results = any(y.device != self._device for y in self._fakes)
        geometries = formula([(y.shape, y.stride()) for y in self._fakes], self._hints)
        self._layouts = tuple(
            (*strides.layout_of(*pair), *[y.ndim] * y.is_complex())
            for pair, y in zip(geometries(self._hints), self._fakes, strict=True)
        )
        self._has_complex = any(x.is_complex() for x in (*(fakes[i] for i in given), *self._fakes))

        shape: list[Size] = [*map(named, self._sizes), 0]
        inputs = (placeholder("sizes", shape, bool).node, translator.key.node, *before.values())
        inputs += tuple(x.node for x in scalars.values())
        outputs = translator.data.finish([y.read() for y in self._outputs])
        graph = Graph(inputs, tuple(y.node for y in outputs))
        self._draws = translator.key.node in graph.users
        wanted = tuple(i for i, x in enumerate(inputs) if x in weights)
        self._is_in_place = not (wanted or moved or self._moves_results or self._has_complex)
        updates = {n: inputs.index(before[i]) for n, i in enumerate(self._written)}
        self._dispatcher = Dispatcher(
            graph, region.target, region.options, updates=updates if self._is_in_place else None
        )
        self._run = Differentiable(self._dispatcher, wanted)
        # The backward pass may need what is overwritten, where torch's own would not.
        saved = {inputs[i] for i in self._run.saved_inputs}
        lost = [i for i in given if i in region.overwritten or i in self._written]
        self._copied = {*moved, *(i for i in lost if before[i] in saved)}

    def __call__(self, arguments: Sequence[Any], values: Values) -> Any:
        if self._written:
            self._refuse_shared_memory(arguments)
        for i, expected in self._viewed.items():
            _require_strides(arguments[i], expected(values))
        key = torch.zeros((), dtype=torch.int64, device="cpu")
        shape = *map(values.__getitem__, self._sizes), 0
        inputs = [
            torch.empty(shape, dtype=torch.bool, device=self._device),
            key.random_() if self._draws else key,
            *(
                arguments[i].to(self._device, copy=True) if i in self._copied else arguments[i]
                for i in self._positions
            ),
            *(torch.tensor(values[x], dtype=torch.float64, device="cpu") for x in self._numbers),
        ]
        inputs = list(map(as_pairs, inputs)) if self._has_complex else inputs
        written = [arguments[i] for i in self._written]
        if self._is_in_place:
            layouts = (*map(layout_of, written), *self._layouts[len(written) :])
            outputs = [*written, *tensors.call_for(self._dispatcher, inputs, layouts)(inputs)]
        else:
            outputs = list(self._run(inputs, self._layouts))
            if self._has_complex:
                pairs = zip(outputs, self._fakes, strict=True)
                outputs = [
                    torch.view_as_complex(y) if fake.is_complex() else y for y, fake in pairs
                ]
            if self._moves_results:
                outputs = [y.to(fake.device) for y, fake in zip(outputs, self._fakes, strict=True)]
            for i, old, new in zip(self._written, written, outputs, strict=False):
                with torch.set_grad_enabled(new.requires_grad or i in self._trainable):
                    old.copy_(new)
        return [make(arguments, outputs, values) for make in self._makers]

    def _plan_results(self, results: Any, nodes: Any, inputs: Mapping[Storage, int]) -> list[Maker]:
        """Results that share memory, with an input or with each other, become views of it."""
        aliases = dict.fromkeys(x for x in leaves_of(results) if isinstance(x, Storage | View))
        sharers = Counter(alias.storage for alias in aliases)

        def maker(result: Any, node: Any) -> Maker:
            if isinstance(node, list | tuple):
                parts = list(map(maker, result, node))
                return lambda *call: tuple([make(*call) for make in parts])
            fake = node.meta["val"] if isinstance(node, torch.fx.Node) else node
            if not isinstance(result, Storage | View):
                number = formula(fake, self._hints)
                return lambda arguments, outputs, values: number(values)
            root = result.storage
            if root in inputs:
                base = _argument(inputs[root])
                if result is not root:
                    self._viewed[inputs[root]] = formula(root.example.stride(), self._hints)
            elif sharers[root] == 1 and (result is root or self._may_copy(result, fake)):
                return self._output(result, fake)
            else:
                base = self._output(root, root.example)
            if result is root:
                return base
            view = self._view(base, root.example, fake, result.is_detached)
            if isinstance(result.root, Storage) or result.root.history is None:
                return view
            # It shares the memory, but has a gradient of its own.
            own = self._output(result, fake)
            return lambda *call: view(*call).data.copy_(own(*call))

        return list(map(maker, results, nodes))

    def _may_copy(self, view: Storage | View, fake: torch.Tensor) -> bool:
        """`as_strided` would tell a part from its copy, and `reshape` a view that is not dense."""
        is_part = view.read().size != view.storage.read().size
        if is_part and not free_unbacked_symbols([view.storage.example, fake]):
            return False
        shape, steps = formula((fake.shape, fake.stride()), self._hints)(self._hints)
        return strides.is_dense(shape, steps, strides.layout_of(shape, steps))

    def _output(self, alias: Storage | View, fake: torch.Tensor) -> Maker:
        if alias not in self._outputs:
            self._outputs.append(alias)
            self._fakes.append(fake)
        position = self._outputs.index(alias)
        return lambda arguments, outputs, values: outputs[position]

    def _view(self, base: Maker, of: Any, fake: Any, detaches: bool) -> Maker:
        # In real numbers, since a view of a complex tensor may be real, and the other way round.
        unit, is_complex, is_conj = 1 + fake.is_complex(), fake.is_complex(), fake.is_conj()
        offset = unit * fake.storage_offset() - (1 + of.is_complex()) * of.storage_offset()
        shape, steps = [*fake.shape, 2], [*(unit * step for step in fake.stride()), 1]
        rank, negates = fake.ndim + is_complex, fake.is_neg() != of.is_neg()
        geometry = formula((shape[:rank], steps[:rank], offset), self._hints)

        def make(arguments: Any, outputs: Any, values: Values) -> Any:
            x = base(arguments, outputs, values)
            x = as_pairs(x.conj() if x.is_conj() else x)
            x = x.detach() if detaches else x
            shape, steps, start = geometry(values)
            y = x.as_strided(shape, steps, x.storage_offset() + start)
            y = torch.view_as_complex(y) if is_complex else y
            y = torch._neg_view(y) if negates else y
            return y.conj() if is_conj else y

        return make

    def _refuse_shared_memory(self, arguments: Sequence[Any]) -> None:
        homes = {i: arguments[i].untyped_storage().data_ptr() for i in self._positions}
        sharing = Counter(homes.values())
        for i in self._written:
            others = (tensors.footprint(arguments[j]) for j in homes if j != i)
            if sharing[homes[i]] > 1 and any(
                np.shares_memory(tensors.footprint(arguments[i]), x) for x in others
            ):
                raise UnsupportedError(WRITE_TO_SHARED_MEMORY)


def _runs_with_grad(recording: Recording) -> bool:
    """If not, as in an optimizer's step, no input counts as one that needs a gradient."""
    is_enabled = recording.grad_mode_before
    for node in recording.module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            is_enabled = bool(node.args[0])
        elif is_enabled and node.op == "call_function":
            return True
    return False


def _has_private_layer(recording: Recording) -> bool:
    calls = recording.module.graph.find_nodes(
        op="call_function", target=torch.ops.pullback.call.default
    )
    return any(type(dispatcher_named(str(x.args[0])).options) is WithoutTF32 for x in calls)


def _storage(label: str, fake: torch.Tensor, symbols: Mapping[Any, Any]) -> Storage:
    type = type_of(fake, symbols)
    return Storage(placeholder(label, type.shape, type.dtype), example=fake)


def _require_strides(x: torch.Tensor, expected: Sequence[int]) -> None:
    """An operator that ran in torch may have laid its result out unlike its fake twin."""
    axes = zip(x.shape, x.stride(), expected, strict=True)
    if x.stride() != expected and any(size > 1 and a != b for size, a, b in axes):
        raise UnsupportedError(f"a view of a tensor whose strides are not {expected}")


def _argument(position: int) -> Maker:
    return lambda arguments, outputs, values: arguments[position]
