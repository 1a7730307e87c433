"""From what `torch.export` has captured to a `Model`: its state, its outputs and its updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pullback import ops
from pullback.compiler.frontends.torch.aliasing import Storage
from pullback.compiler.frontends.torch.capture import Capture
from pullback.compiler.frontends.torch.capture_checks import has_gradient_hook
from pullback.compiler.frontends.torch.metadata import array_of, as_pairs, dtype_of
from pullback.compiler.frontends.torch.sparse import is_sparse
from pullback.compiler.frontends.torch.symbols import Symbols, type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.training.model import Model, Variable
from pullback.compiler.transforms.data_sizes import resized
from pullback.ir import Tensor, as_tensor, placeholder
from pullback.ir.errors import UnsupportedError


def is_parameter(x: torch.Tensor) -> bool:
    """Any other tensor that the model or the loss function reads counts as a buffer."""
    return isinstance(x, nn.Parameter) or x.requires_grad


def model_of(captured: Capture, symbols: Symbols, divisors: Mapping[Any, int]) -> Model:
    """It holds only where each symbol in `divisors` is a multiple of its number."""

    def stand_in(label: str, x: torch.Tensor) -> Tensor:
        type = type_of(x, symbols)
        return placeholder(label, type.shape, type.dtype)

    count, refusals = len(captured.batch), captured.refusals.copy()
    labels = ["input"] if count == 2 else [f"input_{i}" for i in range(count - 1)]
    batch = {n: stand_in(n, x) for n, x in zip([*labels, "target"], captured.batch, strict=True)}
    state: dict[str, Variable] = {}
    storages: dict[int, Storage] = {}  # one for each live tensor, however many names it has
    arguments = []
    for (path, live), node in zip(captured.state, captured.placeholders, strict=False):
        if is_sparse(live) and not node.users:
            arguments.append(Storage(as_tensor(0)))  # The model reads its parts instead.
            continue
        if {user.target for user in node.users} == {torch.ops.aten.lift_fresh_copy.default}:
            # A literal, such as torch.tensor([1, 2]).
            arguments.append(Storage(as_tensor(array_of(live))))
            continue
        if id(live) not in storages:
            name = path if path.removeprefix("model.") in state else path.removeprefix("model.")
            dtype_of(as_pairs(live), name)
            if has_gradient_hook(live):
                refusals.add("a backward hook on a parameter", path)
            if live.grad_fn is not None:
                refusals.add("a tensor computed from parameters before the step", path)
            state[name] = Variable(stand_in(name, live), live)
            storages[id(live)] = Storage(state[name].tensor, is_parameter(live))
        arguments.append(storages[id(live)])

    weights = [name for name, x in state.items() if x.value.requires_grad]
    # With a height of 4·(h // 4), algebra shows that halving and doubling it gives it back.
    symbols = {**symbols, **{s: k * (symbols[s] // k) for s, k in divisors.items()}}
    translator = Translator(symbols, {state[name].tensor.node for name in weights}, refusals)
    for x, fake in zip(batch.values(), captured.batch, strict=True):
        arguments.append(Storage(resized(x, type_of(fake, symbols).shape)))
    given = [(x, x.read().node) for x in arguments[-count:]]
    loss, *assigned = translator.run(captured.program.graph_module, arguments)
    written = {
        x
        for x, old in zip(storages.values(), state.values(), strict=True)
        if x.value is not old.tensor
    }
    for live, home, new in zip(captured.rebound, captured.homes, assigned, strict=False):
        # The step gives it a copy, which a later call's write in place would tell from a view.
        if not refusals.found and new.storage in storages.values():
            pair = {storages[id(live)], new.storage}
            if len(pair) == 2 and pair & written:
                refusals.add(
                    "assigning another tensor's memory to a buffer; clone() it", home.label
                )
    refusals.raise_if_any()
    formers = [storages[id(x)].read() for x in captured.rebound]
    storages |= zip(map(id, captured.rebound), assigned, strict=False)
    rest = [x.read() for x in assigned[len(captured.rebound) :]]
    count = len(rest) - len(captured.python.kept_by)
    outputs = {"loss": loss.read().reshape()}
    outputs |= {f"extras/{i}": x for i, x in enumerate(rest[:count])}
    outputs |= {f"kept/{i}": x for i, x in enumerate(rest[count:])}
    outputs |= {f"former/{i}": x for i, x in enumerate(formers)}
    for i, (storage, before) in enumerate(given):
        if storage.read().node is not before:
            outputs[f"written/{i}"] = storage.read()
    if (held := captured.branches.held(translator.data.scalar)) is not None:
        loss = ops.check(outputs["loss"], held, "expected the way that was traced")
        outputs |= {"loss": loss, "held": held}
    updates = {}
    for name, (old, live, _) in state.items():
        if not is_parameter(live) and (new := storages[id(live)].read()).node is not old.node:
            if new.type != old.type:
                raise UnsupportedError(
                    f"buffer {name}: expected it to stay {old.type}, got {new.type}"
                )
            updates[name] = new
    finished = iter(translator.data.finish([*outputs.values(), *updates.values()]))
    outputs, updates = ({name: next(finished) for name in side} for side in (outputs, updates))
    model = Model(batch, outputs, state, weights, updates)
    return model.drawing_from(translator.key)
