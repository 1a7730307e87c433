"""A .pt2 file from `torch.export.save`, to be compiled ahead of time."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from pullback.backends.runtime.damage import reading_zip
from pullback.backends.runtime.interface import Span
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Storage, View
from pullback.compiler.frontends.torch.capture import quietly
from pullback.compiler.frontends.torch.file_guards import relations_of
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.frontends.torch.symbols import condition_of, text_of, type_of
from pullback.compiler.frontends.torch.translate import Translator
from pullback.compiler.training.choice import matching
from pullback.compiler.training.domain import BATCH, COMPLAINT, Case, Condition, Domain
from pullback.compiler.training.model import Model, Variable
from pullback.ir import Tensor, limits, named, placeholder
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError


def read_exported(path: str | os.PathLike[str]) -> ExportedProgram:
    with reading_zip(path, "a file from torch.export.save") as file, quietly():
        limits.NODES.require(_operator_count(file), "the exported program")
        file.seek(0)
        try:
            return torch.export.load(file)
        except RuntimeError as error:
            # Its message only points at torch's log.
            raise RuntimeError(f"torch {torch.__version__} cannot deserialize it") from error


def _operator_count(file: BinaryIO) -> int:
    """From the text alone, since loading takes torch minutes where there are too many."""
    with zipfile.ZipFile(file) as archive:
        graphs = (name for name in archive.namelist() if name.endswith("/models/model.json"))
        return sum(archive.read(name).count(b'"target":') for name in graphs)


def exported_model(
    program: ExportedProgram, sizes: Mapping[str, int], variables: Sequence[str] = ()
) -> Model:
    """Its first dynamic axis is called `batch`, and any other after its input and its number.

    Its weights are the parameters that require a gradient or match one of `variables`, and the
    buffers that those name in full.
    """
    given = [node for spec, node in _specs(program) if spec.kind == InputKind.USER_INPUT]
    names = _axis_names(given)
    if unknown := sizes.keys() - names.values():
        known = list(names.values())
        raise ArgumentError(f"expected a dynamic axis among {known}, got '{min(unknown)}'")
    fixed = {symbol: sympy.Integer(sizes[name]) for symbol, name in names.items() if name in sizes}
    for symbol, size in fixed.items():
        if size not in (span := _span(program.range_constraints[symbol])):
            raise ShapeError(f"expected the size {names[symbol]} to be {span}, got {size}")
    symbols = {symbol: named(name) for symbol, name in names.items()}
    conditions = []
    for relation in relations_of(program, [node.meta["val"] for node in given]):
        if not relation.free_symbols <= symbols.keys():
            continue  # It is about data, not sizes.
        try:
            rest = relation.xreplace(fixed)
        except ZeroDivisionError:
            rest = sympy.false
        if rest is sympy.false:
            raise ShapeError(f"{COMPLAINT}: expected {text_of(relation, symbols)}, got {sizes}")
        if rest is not sympy.true:
            conditions.append(condition_of(rest, symbols))
    return _imported(program, names, conditions, variables, sizes)


def _specs(program: ExportedProgram) -> list[tuple[InputSpec, torch.fx.Node]]:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def _imported(
    program: ExportedProgram,
    names: Mapping[Any, str],
    conditions: Sequence[Condition],
    variables: Sequence[str],
    sizes: Mapping[str, int],
) -> Model:
    """What the file assumes of `sizes` is not checked, so that one example can be a batch."""
    symbols = {symbol: sizes.get(name, named(name)) for symbol, name in names.items()}
    inputs: dict[str, Tensor] = {}
    held: dict[str, Tensor] = {}
    storages: dict[str, Storage] = {}
    arguments: list[Any] = []
    live = {**program.state_dict, **program.constants}
    owners = _owners(live)
    for spec, node in _specs(program):
        if not isinstance(fake := node.meta["val"], torch.Tensor):
            if not isinstance(fake, bool | int | float | str | None):
                raise UnsupportedError(f"input {node.name}: expected a tensor or a constant")
            arguments.append(fake)
            continue
        is_input = spec.kind == InputKind.USER_INPUT
        name = node.name if is_input else owners[str(spec.target)]
        if is_input or name not in held:
            type = type_of(fake, symbols)
            x = (inputs if is_input else held)[name] = placeholder(name, type.shape, type.dtype)
            storage = Storage(x, spec.kind == InputKind.PARAMETER)
        arguments.append(storage if is_input else storages.setdefault(name, storage))

    matched = {owners[key] for pattern in variables for key in matching(pattern, owners)}
    weights = [
        name
        for name, x in held.items()
        if x.type.is_float
        and (
            (storages[name].is_parameter and (live[name].requires_grad or name in matched))
            or name in variables
        )
    ]
    refusals = Refusals()
    translator = Translator(symbols, {held[name].node for name in weights}, refusals)
    results = translator.run(program.graph_module, arguments)
    refusals.raise_if_any()
    final = {name: storage.read() for name, storage in storages.items()}
    outputs = []
    for output, result in zip(program.graph_signature.output_specs, results, strict=True):
        if output.kind == OutputKind.BUFFER_MUTATION:
            final[owners[str(output.target)]] = result.read()
        elif output.kind == OutputKind.USER_OUTPUT and isinstance(result, Storage | View):
            outputs.append(result.read())
        elif result is not None:
            raise UnsupportedError(f"expected outputs that are tensors, got {output}")
    if not outputs:
        raise UnsupportedError("expected a model that returns a tensor, got none")
    spans = {n: _span(program.range_constraints[s]) for s, n in names.items() if n not in sizes}
    model = Model(
        inputs,
        {f"output_{i}" if len(outputs) > 1 else "output": y for i, y in enumerate(outputs)},
        {name: Variable(x, array_of(live[name])) for name, x in held.items()},
        weights,
        {name: new for name, new in final.items() if new.node is not held[name].node},
        {key: owners[key] for key in program.state_dict if owners[key] in held},
        Domain([Case(spans, frozenset(c for c in conditions if c.names.isdisjoint(sizes)))]),
        axis_names={name: name for name in names.values()},
        sizes=sizes,
        at=partial(_imported, program, names, conditions, variables),
    )
    return model.drawing_from(translator.key)


def _axis_names(inputs: Sequence[torch.fx.Node]) -> dict[Any, str]:
    names: dict[Any, str] = {}
    for node in inputs:
        for axis, length in enumerate(getattr(node.meta["val"], "shape", ())):
            if isinstance(length, torch.SymInt) and length.node.expr.is_Symbol:
                is_batch = axis == 0 and BATCH not in names.values()
                names.setdefault(length.node.expr, BATCH if is_batch else f"{node.name}_{axis}")
    return names


def _owners(live: Mapping[str, Any]) -> dict[str, str]:
    """For each name, the first one of the same memory. Loading keeps only that much of a tie."""
    firsts: dict[object, str] = {}
    return {
        name: firsts.setdefault((x.data_ptr() or name, x.shape, x.stride(), x.dtype), name)
        for name, x in live.items()
        if isinstance(x, torch.Tensor)
    }


def _span(valid: Any) -> Span:
    """torch traces for sizes of 2 or more, and runs the result at 1 too."""
    least = int(valid.lower)
    return Span(1 if least <= 2 else least, int(valid.upper) if valid.upper.is_Integer else None)
