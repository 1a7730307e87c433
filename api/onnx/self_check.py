"""Run an exported model in onnxruntime, and compare it with what it was made from.

No fixed tolerance suits a deep model in float32. So the truth is the source run in float64, and
each output may stray from it, in L2 norm, by `MULTIPLE` times what the source itself does in its
own precision, plus a floor.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from pullback.backends.runtime.threads import thread_count
from pullback.compiler.driver import compile_graph
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import Array, DType, Graph, Node, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import PullbackError, VerificationError
from pullback.ir.loops import all_nodes
from pullback.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, finfo, is_float, is_half

MULTIPLE = 10
FLOORS = {BFLOAT16: 2**-7, FLOAT16: 2**-10, FLOAT32: 1e-4, FLOAT64: 1e-9}
"""Relative to an output's norm, by the narrowest float in the graph."""
NUDGE = 32
"""In units of rounding: a little more than two correct implementations differ by.

Those sum 16-bit floats in float32, and so differ by one rounding at most."""
VANISHING = 1e-12
"""An output this far below the largest is zero but for float64's own rounding."""


class Oracle(ABC):
    """What an exported graph must agree with. It is given every input, initializers included."""

    name: str

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The outputs in the graph's own precision. Bad data raises a `PullbackError`."""

    @abstractmethod
    def run_in_float64(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The outputs with every float made float64, as it already is in `inputs`."""


class ReferenceOracle(Oracle):
    """The graph itself, on the backend that shares no rewrite with the exporter."""

    def __init__(self, graph: Graph, name: str = "the reference backend") -> None:
        self.name = name
        self._program = compile_graph(graph, "reference")
        self._wide_program = compile_graph(in_float64(graph), "reference")

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._program(*inputs)

    def run_in_float64(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._wide_program(*inputs)


def precision_of(graph: Graph) -> DType:
    """Its coarsest float."""
    present = {node.dtype for node in all_nodes(inline_calls(graph))}
    return next((dtype for dtype in FLOORS if dtype in present), FLOAT64)


def check_results(
    run: Callable[[], Mapping[str, Array]],
    inputs: Mapping[str, Array],
    oracle: Oracle,
    precision: DType,
    successors: Mapping[str, str] | None = None,
) -> None:
    """Raise unless what `run` gives matches `oracle`.

    One that `successors` names as an input's next value is judged by its change. An update is
    far smaller than the weights, which would hide any error in it.
    """
    arrays = list(inputs.values())
    own = oracle.run(arrays)  # first, since it explains bad data better than a runtime does
    names = list(results := run())

    def changes(outputs: Iterable[Array], start: Sequence[Array] = arrays) -> list[Array]:
        olds = dict(zip(inputs, widen(start), strict=True))
        return [
            np.asarray(y - olds[successors[name]])
            if successors and name in successors and is_float(y.dtype)
            else y
            for name, y in zip(names, widen(list(outputs)), strict=True)
        ]

    for (name, y), expected in zip(results.items(), own, strict=True):
        if (y.shape, y.dtype) != (expected.shape, expected.dtype):
            raise VerificationError(
                f"export: expected {name} to be {expected.dtype}{list(expected.shape)} as in "
                f"{oracle.name}, got {y.dtype}{list(y.shape)}"
            )
    got, plain, exact = map(changes, (results.values(), own, oracle.run_in_float64(widen(arrays))))
    scales = _scales(exact)
    floors = np.array([FLOORS[precision] if is_float(y.dtype) else 0 for y in exact])
    errors = np.array(list(map(_error, got, plain, exact))) / scales
    allowed = floors
    for plausible in starmap(changes, _plausible_results(oracle, arrays, own)):
        own_errors = np.array(list(map(_finite_error, plausible, exact))) / scales
        allowed = np.maximum(allowed, floors + MULTIPLE * own_errors)
        if np.all(errors <= allowed):
            return
    faults = [
        f"{name} by {error:.3g} (allowed: {limit:.3g})"
        for name, error, limit in zip(names, errors, allowed, strict=True)
        if not error <= limit
    ]
    raise VerificationError(
        f"export: nothing was written, because the graph's results differ from those of "
        f"{oracle.name}, in relative L2 norm: {', '.join(faults)}"
    )


def _plausible_results(
    oracle: Oracle, inputs: Sequence[Array], plain: Sequence[Array]
) -> Iterator[tuple[Sequence[Array], Sequence[Array]]]:
    """The source's results and their inputs: the given ones, then some a few roundings away.

    A ReLU within rounding of zero may switch in onnxruntime and not in the source, which moves a
    gradient by far more than any floor. Of two opposite nudges, one switches it in the source too.
    """
    yield plain, inputs
    for seed in range(2):
        for sign in (1, -1):
            random = np.random.default_rng(seed)
            nudged = [_nudged(x, sign, random) for x in inputs]
            # A nudge may push a value over a limit that the source checks.
            with contextlib.suppress(PullbackError):
                yield oracle.run(nudged), nudged


def _nudged(x: Array, sign: int, random: np.random.Generator) -> Array:
    if not is_float(x.dtype):
        return x
    units = 0.5 if is_half(x.dtype) else NUDGE
    change = sign * units * float(finfo(x.dtype).eps) * random.standard_normal(x.shape)
    with np.errstate(over="ignore"):
        return np.asarray(x.astype(FLOAT64) * (1 + change), x.dtype)


def _scales(exact: Sequence[Array]) -> Array:
    """Each output's norm. One that is mathematically zero is measured against the largest.

    The bias before a batch norm is such a case: its computed gradient is rounding and nothing else.
    """
    norms = np.array([_norm(y[np.isfinite(y)]) if is_float(y.dtype) else 0 for y in exact], float)
    largest = norms.max(initial=0)
    return np.where(norms > VANISHING * largest, norms, largest or 1)


def _error(got: Array, plain: Array, exact: Array) -> float:
    """What equals the source's own result is right too, such as an overflow of float32."""
    return _distance(got, exact, ~(_same(got, plain) | _same(got, exact)))


def _finite_error(own: Array, exact: Array) -> float:
    return _distance(own, exact, np.isfinite(own) & np.isfinite(exact) & (own != exact))


def _distance(result: Array, exact: Array, differs: Array) -> float:
    """Over the elements that differ. Unequal integers or bools count as 1 apart."""
    if not is_float(exact.dtype):
        return math.sqrt(np.count_nonzero(differs))
    return _norm(result[differs] - exact[differs])


def _norm(x: Array) -> float:
    peak = float(np.abs(x).max(initial=0))  # taken out, because squares would overflow
    if not 0 < peak < math.inf:
        return peak
    return peak * float(np.linalg.norm(np.divide(x, peak, dtype=FLOAT64)))


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def load(model: Path | bytes) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """The model in onnxruntime, as a function from named inputs to named outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = 4  # it warns of every initializer that can be overridden
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # By default it rewrites quantised models into others that round differently, or overflow.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")
    with _reported():
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return _reported()(functools.partial(run_session, session))


def run_session(session: Any, feed: Mapping[str, Array]) -> dict[str, Array]:
    """As `session.run`, whose own conversions know no bfloat16."""
    names = [y.name for y in session.get_outputs()]
    results = session.run_with_ort_values(names, {name: _ort_value(x) for name, x in feed.items()})
    return dict(zip(names, map(_array, results), strict=True))


def _ort_value(x: Array) -> Any:
    from onnx.helper import np_dtype_to_tensor_dtype
    from onnxruntime import OrtValue

    whole = np.asarray(x, order="C")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(whole, np_dtype_to_tensor_dtype(x.dtype))


def _array(value: Any) -> Array:
    from onnx.helper import tensor_dtype_to_np_dtype

    array = np.empty(value.shape(), tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise VerificationError(f"export: onnxruntime cannot run the graph: {error}") from error


def widen(arrays: Sequence[Array]) -> list[Array]:
    return [x.astype(_wide(x.dtype), copy=False) for x in arrays]


def _wide(dtype: DType) -> DType:
    return FLOAT64 if is_float(dtype) else dtype


def in_float64(graph: Graph) -> Graph:
    done = {x: placeholder("input", x.shape, _wide(x.dtype)).node for x in graph.inputs}
    flat, widened = inline_calls(graph), functools.cache(lambda x: x.with_body(in_float64(x.body)))
    for node in (x for x in flat.nodes if x not in done):
        match op := node.op:
            case p.Const():
                op = p.Const.of(op.value, _wide(node.dtype))
            case p.Cast(dtype):
                op = p.Cast(_wide(dtype))
            case p.Scan(loop, output):
                op = p.Scan(widened(loop), output)
        done[node] = Node(op, *(done[x] for x in node.inputs))
    return Graph(tuple(done[x] for x in graph.inputs), tuple(done[y] for y in flat.outputs))
