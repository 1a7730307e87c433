"""One of Dynamo's graphs as a step of torch's autograd, with eager's writes, views and strides."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from pullback.backends.runtime import strides
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Storage, View
from pullback.compiler.frontends.torch.metadata import dtype_of
from pullback.compiler.frontends.torch.symbols import number_of, type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.jit.dispatcher import Dispatcher
from pullback.compiler.transforms.partition import Partition
from pullback.ir import Graph, Layout, Size, named, placeholder, sizes
from pullback.ir.errors import PullbackError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch import autograd, tensors

MOST_SPECIALIZATIONS = 64

Reader = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Recording:
    module: GraphModule
    refusals: Refusals
    needs_grad: Sequence[bool]
    grad_mode_before: bool
    grad_mode_after: bool

    @property
    def inputs(self) -> list[Any]:
        """As fake tensors and symbolic numbers."""
        return [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]


class Region:
    """Sizes stay symbolic as far as the operators allow. It compiles for each value of the rest."""

    def __init__(self, recording: Recording, target: str | None, options: Options) -> None:
        self._recording, self._target, self._options = recording, target, options
        fakes = recording.inputs
        self._readers, hints = _symbols_in(recording.module)
        counts = [s for s, hint in hints.items() if isinstance(hint, int) and hint >= 0]
        leading = {_symbol(x.shape[0]) for x in fakes if isinstance(x, torch.Tensor) and x.ndim}
        self._specialized = functools.lru_cache(MOST_SPECIALIZATIONS)(self._specialize)
        for varying in dict.fromkeys([tuple(counts), tuple(s for s in counts if s in leading), ()]):
            self._varying = varying
            try:
                self._for_values(hints)
                return
            except PullbackError:
                if not self._varying:
                    raise

    def __call__(self, *arguments: Any) -> Any:
        imported, bound = self._for_values(
            {s: read(arguments) for s, read in self._readers.items()}
        )
        with torch.enable_grad():
            results = imported(arguments, bound)
        torch.set_grad_enabled(self._recording.grad_mode_after)
        return results

    def _for_values(self, values: Mapping[Any, Any]) -> tuple[_Imported, dict[str, int]]:
        # One of Dynamo's integers can turn negative, which a named size cannot.
        varying = tuple(symbol for symbol in self._varying if values[symbol] >= 0)
        fixed = tuple(item for item in values.items() if item[0] not in varying)
        return self._specialized(varying, fixed), {str(s): values[s] for s in varying}

    def _specialize(self, varying: Sequence[Any], fixed: Sequence[tuple[Any, float]]) -> _Imported:
        names = {symbol: named(str(symbol)) for symbol in varying}
        shape: list[Size] = [*names.values(), 0]
        return _Imported(self._recording, names | dict(fixed), shape, self._target, self._options)


class _Imported:
    """Its graph takes an empty tensor whose shape tells the sizes, a random key, and the tensors.

    It returns the new content of each input that is written, then each result's own storage.
    """

    def __init__(
        self,
        recording: Recording,
        symbols: Mapping[Any, Any],
        shape: Sequence[Size],
        target: str | None,
        options: Options,
    ) -> None:
        self._symbols, fakes = symbols, recording.inputs
        self._positions = [i for i, x in enumerate(fakes) if isinstance(x, torch.Tensor)]
        given = {i: self._storage(f"input_{i}", fakes[i]) for i in self._positions}
        before = {i: storage.value.node for i, storage in given.items()}
        trainable = {before[i] for i in given if recording.needs_grad[i]}
        refusals = recording.refusals.copy()
        translator = Translator(symbols, trainable, refusals, recording.grad_mode_before)
        results = translator.run(
            recording.module, [given.get(i) or translator.number(x) for i, x in enumerate(fakes)]
        )
        refusals.raise_if_any()

        self._written = [i for i, storage in given.items() if storage.value.node is not before[i]]
        self._outputs: list[Storage | View] = [given[i] for i in self._written]
        self._fakes: list[torch.Tensor] = [fakes[i] for i in self._written]
        leaves, self._structure = pytree.tree_flatten(results)
        examples = pytree.tree_leaves(recording.module.graph.output_node().args[0])
        self._makers = self._plan_results(leaves, examples, {x: i for i, x in given.items()})
        # The code may move tensors to an accelerator and back. All of it then runs there.
        self._device = tensors.accelerator_of(
            [*((f"input_{i}", fakes[i]) for i in given), *(("a result", y) for y in self._fakes)]
        )
        moved = [i for i in given if fakes[i].ndim and fakes[i].device != self._device]
        self._copied = {*self._written, *moved}
        self._moves_results = any(y.device != self._device for y in self._fakes)
        self._layouts = tuple(map(_layout, self._fakes))

        inputs = (placeholder("sizes", shape, bool).node, translator.key.node, *before.values())
        graph = Graph(inputs, tuple(y.read().node for y in self._outputs))
        self._draws = translator.key.node in graph.users
        wanted = tuple(i for i, x in enumerate(inputs) if x in trainable)
        self._dispatcher = Dispatcher(graph, target, options)
        # Saving every input would refuse writes to them that eager torch allows.
        self._partition = Partition(graph, wanted, any_order=False, with_residuals=True)

    def __call__(self, arguments: Sequence[Any], bound: Mapping[str, int]) -> Any:
        if self._written:
            self._refuse_shared_memory(arguments)
        key = torch.zeros((), dtype=torch.int64, device="cpu")
        inputs = [
            torch.empty((*bound.values(), 0), dtype=torch.bool, device=self._device),
            key.random_() if self._draws else key,
            # A copy: to the device, or since the backward pass may need what is overwritten.
            *(
                arguments[i].to(self._device, copy=True) if i in self._copied else arguments[i]
                for i in self._positions
            ),
        ]
        differentiable = self._partition.differentiable
        if differentiable:
            run = autograd.Partitioned.apply
            outputs = run(self._dispatcher, self._partition, self._layouts, *inputs)
            outputs = [y if i in differentiable else y.detach() for i, y in enumerate(outputs)]
        else:
            outputs = tensors.call_for(self._dispatcher, inputs, self._layouts)(inputs)
        if self._moves_results:
            outputs = [y.to(fake.device) for y, fake in zip(outputs, self._fakes, strict=True)]
        for position, new in zip(self._written, outputs, strict=False):
            arguments[position].copy_(new)
        return pytree.tree_unflatten(
            [make(arguments, outputs, bound) for make in self._makers], self._structure
        )

    def _storage(self, label: str, fake: torch.Tensor) -> Storage:
        dtype_of(fake, label)
        type = type_of(fake, self._symbols)
        return Storage(placeholder(label, type.shape, type.dtype), example=fake)

    def _plan_results(
        self, leaves: Sequence[Any], nodes: Sequence[Any], inputs: Mapping[Storage, int]
    ) -> list[Callable[..., Any]]:
        """Results that share memory, with an input or with each other, become views of it."""
        aliases = [leaf for leaf in dict.fromkeys(leaves) if isinstance(leaf, Storage | View)]
        sharers = Counter(alias.storage for alias in aliases)

        def maker(leaf: Any, node: Any) -> Callable[..., Any]:
            if not isinstance(leaf, Storage | View):
                return _number_maker(leaf)
            root, fake = leaf.storage, node.meta["val"]
            if root in inputs:
                base = _argument(inputs[root])
            elif sharers[root] == 1:
                return self._output(leaf, fake)
            else:
                base = self._output(root, root.example)
            return base if leaf is root else self._view(base, root.example, fake, leaf.is_detached)

        return list(map(maker, leaves, nodes))

    def _output(self, alias: Storage | View, fake: torch.Tensor) -> Callable[..., torch.Tensor]:
        if alias not in self._outputs:
            self._outputs.append(alias)
            self._fakes.append(fake)
        position = self._outputs.index(alias)
        return lambda arguments, outputs, bound: outputs[position]

    def _view(
        self, base: Callable[..., torch.Tensor], of: Any, fake: Any, detaches: bool
    ) -> Callable[..., torch.Tensor]:
        offset, *geometry = (
            n if isinstance(n, int) else number_of(n, self._symbols)
            for n in (fake.storage_offset() - of.storage_offset(), *fake.shape, *fake.stride())
        )
        rank = fake.ndim

        def make(arguments: Any, outputs: Any, bound: Mapping[str, int]) -> torch.Tensor:
            x = base(arguments, outputs, bound)
            x = x.detach() if detaches else x
            start, *rest = (sizes.evaluate(size, bound) for size in (offset, *geometry))
            return x.as_strided(rest[:rank], rest[rank:], x.storage_offset() + start)

        return make

    def _refuse_shared_memory(self, arguments: Sequence[Any]) -> None:
        homes = {i: arguments[i].untyped_storage().data_ptr() for i in self._positions}
        tenants = Counter(homes.values())
        for i in self._written:
            others = (tensors.footprint(arguments[j]) for j in homes if j != i)
            if tenants[homes[i]] > 1 and any(
                np.shares_memory(tensors.footprint(arguments[i]), x) for x in others
            ):
                raise UnsupportedError(
                    f"input_{i} is written in place: expected it to share no memory with another"
                )


def _symbols_in(module: GraphModule) -> tuple[dict[Any, Reader], dict[Any, Any]]:
    """For each of torch's symbols, how to read it from a call's arguments, and its value now."""
    readers: dict[Any, Reader] = {}
    hints = {}

    def note(number: Any, read: Callable[[Any], Any], position: int) -> None:
        if (
            (symbol := _symbol(number)) is not None
            and number.node.hint is not None
            and symbol not in readers
        ):
            readers[symbol] = lambda arguments: read(arguments[position])
            hints[symbol] = number.node.hint

    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        note(x := node.meta.get("val"), lambda number: number, position)
        if isinstance(x, torch.Tensor):
            # Dynamo passes a float that may vary as a tensor.
            for item in (user for user in node.users if user.target is torch.ops.aten.item.default):
                note(item.meta["val"], torch.Tensor.item, position)
            for axis, size in enumerate(x.shape):
                note(size, functools.partial(torch.Tensor.size, dim=axis), position)
    return readers, hints


def _symbol(number: Any) -> Any:
    is_symbol = isinstance(number, torch.SymInt | torch.SymFloat) and number.node.expr.is_Symbol
    return number.node.expr if is_symbol else None


def _layout(fake: torch.Tensor) -> Layout:
    shape, steps = (
        [n if isinstance(n, int) else n.node.hint for n in side]
        for side in (fake.shape, fake.stride())
    )
    return strides.layout_of(shape, steps)


def _argument(position: int) -> Callable[..., torch.Tensor]:
    return lambda arguments, outputs, bound: arguments[position]


def _number_maker(number: Any) -> Callable[..., Any]:
    if isinstance(number, sizes.Symbolic):
        return lambda arguments, outputs, bound: sizes.evaluate(number, bound)
    if not isinstance(number, int | float | None):
        raise UnsupportedError("torch.compile: a result is a number that depends on data or sizes")
    return lambda arguments, outputs, bound: number
