"""Export a graph as an ONNX file: lower it, serialise it, check it, and only then write it."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from pullback import ops
from pullback.backends.runtime.files import AnyPath, drafting, require_writable
from pullback.backends.runtime.stamps import add_stamp, require_stamped_or_new
from pullback.compiler.export.calls import lower_calls
from pullback.compiler.export.lowering import lower
from pullback.compiler.export.preconditions import preconditions
from pullback.compiler.export.standard import DEFAULT_OPSET, OLDEST_OPSET
from pullback.compiler.training.domain import Condition
from pullback.compiler.training.fixed_sizes import specialized
from pullback.ir import Array, Graph, Node, TensorType, placeholder, verify
from pullback.ir.calls import concrete_shape
from pullback.ir.errors import ArgumentError, DTypeError, PullbackError, ShapeError
from pullback.ir.sizes import Name
from pullback.onnx.self_check import Oracle, ReferenceOracle, check_results, load, precision_of


class MissingPackageError(PullbackError, ImportError):
    """An optional dependency is not installed."""


def export_graph(
    graph: Graph,
    path: AnyPath,
    *,
    input_names: Sequence[str],
    output_names: Sequence[str],
    initializers: Mapping[str, Array] | None = None,
    example: Sequence[Array] | None = None,
    oracle: Oracle | None = None,
    successors: Mapping[str, str] | None = None,
    opset: int = DEFAULT_OPSET,
    axis_names: Mapping[str, str] | None = None,
    condition: Condition | None = None,
    sizes: Mapping[str, int] | None = None,
    overrides: Mapping[str, Array] | None = None,
) -> None:
    """Write `graph` to `path`, or raise and leave `path` as it was.

    `initializers` gives some of the inputs a default value, which a caller may override.
    `example` has an array for each of the other inputs. With it, the model first runs in
    onnxruntime and must match `oracle`, which by default is the graph on the reference backend.
    That run has `overrides` in place of some defaults.
    `successors` is as in `check_results`. `axis_names` gives named sizes other names.
    A run stops unless the inputs' axes agree with their names, and the sizes meet `condition`.
    With `sizes`, which has a value for each named size, the file has no dynamic axis.
    """
    _require("onnx")
    if example is not None:
        _require("onnxruntime")
    from pullback.compiler.export.serialize import data_file, serialize

    verify(graph)
    _check_opset(opset)
    _check_names(graph, input_names, output_names)
    inputs = dict(zip(input_names, graph.inputs, strict=True))
    defaults = {name: np.asarray(array) for name, array in (initializers or {}).items()}
    _check_arrays("initializer", defaults, inputs)
    fed = [name for name in input_names if name not in defaults]
    if example is not None and len(example) != len(fed):
        raise ArgumentError(f"export: expected an example for each of {fed}, got {len(example)}")
    given = dict(zip(fed, map(np.asarray, example or ()), strict=False))
    given |= overrides or {}
    _check_arrays("example", given, inputs)
    require_destination(path, defaults)
    if sizes:
        lowered = lower(_at(lower_calls(graph, opset), sizes), opset, {})
    else:
        zero = None if condition is None else ops.check(0, condition.ok, condition.message)
        lowered = lower(graph, opset, preconditions(inputs, axis_names or {}, zero))
    with drafting(path) as draft:
        serialize(lowered, draft, input_names, output_names, defaults, axis_names or {}, opset)
        if data_file(draft).exists():
            add_stamp(data_file(draft))
        if example is not None:
            values = {name: (given if name in given else defaults)[name] for name in input_names}
            run, truth = partial(load(draft), given), oracle or ReferenceOracle(graph)
            check_results(run, values, truth, precision_of(graph), successors)


def _at(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    bound = {Name(name): size for name, size in sizes.items()}
    own = {
        x: placeholder("input", concrete_shape(x.type, sizes), x.dtype).node for x in graph.inputs
    }
    return Graph(tuple(own.values()), specialized(graph.outputs, own, bound))


def require_destination(path: AnyPath, arrays: Mapping[str, Array]) -> None:
    """Raise now what writing a model with these tensors would raise after the work."""
    from pullback.compiler.export.serialize import data_file, fit_inline

    require_writable(path)
    if not fit_inline(arrays):
        require_stamped_or_new(data_file(path))


def _require(package: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise MissingPackageError(
            f"ONNX export needs the package {package}, which comes with the `onnx` extra: "
            "pip install 'pullback[onnx]'"
        ) from error


def _check_opset(opset: int) -> None:
    import onnx

    if opset not in range(OLDEST_OPSET, (newest := onnx.defs.onnx_opset_version()) + 1):
        raise ArgumentError(
            f"export: expected an opset from {OLDEST_OPSET} to {newest}, got {opset!r}"
        )


def _check_names(graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    sides = ("input", input_names, graph.inputs), ("output", output_names, graph.outputs)
    for side, names, nodes in sides:
        if len(names) != len(nodes) or not all(isinstance(name, str) and name for name in names):
            raise ArgumentError(
                f"export: expected {len(nodes)} non-empty {side} names, got {list(names)}"
            )
    if not graph.outputs:
        raise ArgumentError("export: expected a graph with at least one output, got none")
    if repeated := [name for name, n in Counter([*input_names, *output_names]).items() if n > 1]:
        raise ArgumentError(
            f"export: expected distinct names for inputs and outputs, got {repeated} more than once"
        )


def _check_arrays(role: str, arrays: Mapping[str, Array], inputs: Mapping[str, Node]) -> None:
    for name, array in arrays.items():
        if name not in inputs:
            raise ArgumentError(f"export: expected an {role} among {list(inputs)}, got {name!r}")
        type = inputs[name].type
        if not fits(array, type) or array.dtype != type.dtype:
            raise (DTypeError if fits(array, type) else ShapeError)(
                f"export: expected the {role} {name} to be {type}, "
                f"got {array.dtype}{list(array.shape)}"
            )


def fits(array: Array, type: TensorType) -> bool:
    """Whether the array has the type's rank and its fixed sizes."""
    return array.ndim == type.rank and all(
        size == length or not isinstance(size, int)
        for size, length in zip(type.shape, array.shape, strict=True)
    )
