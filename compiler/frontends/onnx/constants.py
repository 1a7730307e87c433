"""Initializers that are no weights. ONNX stores both alike, so this goes by what a file shows.

    (x − mean) / deviation                  a normalisation
    cos(position · f), sin(position · f)    rotary frequencies, or tables of those values
    scores + [[0, −∞], [0, 0]]              a mask
    x · a + b                               no part of a layer, and unlike anything learnt

What torch's exporter has noted of a tensor goes before all that.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from pullback.compiler.frontends.onnx.layers import Place, loose_tensors
from pullback.compiler.frontends.onnx.torch_notes import noted_as_constant
from pullback.ir import Array, Node
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, beneath
from pullback.ir.types import FLOAT32, FLOAT64

_SUBTRACT, _MULTIPLY, _DIVIDE, _SIN, _COS = map(
    p.Elementwise, ("subtract", "multiply", "divide", "sin", "cos")
)
_MASKING = -9_000
"""The mildest masks add −10,000, which 16 bits round."""
_MADE_UP_NAME = re.compile(r"^(onnx::\w+_|val_|_v_)?\d+$|_output_\d+$|const_fold_opt")
"""Exporters and optimisers give these to what they have computed. A parameter has its own."""
_LITERAL_NAME = re.compile(r"(^|/)Constant(_\d+)?_output_0$")


def constants_among(
    stored: Mapping[str, Node],
    values: Mapping[str, Array],
    roots: list[Node],
    graph: onnx.GraphProto,
) -> set[str]:
    """Those of `stored` that are constants in the computation of `roots`."""
    arrays = {name: values[name] for name in stored if values[name].ndim > 1 and values[name].size}
    by_role = _by_role({node: name for name, node in stored.items()}, roots)
    found = by_role | set(_tables(arrays)) | {name for name, x in arrays.items() if _is_mask(x)}
    found |= set(filter(_LITERAL_NAME.search, stored))
    for name, place in loose_tensors(graph, stored).items():
        if not _looks_learnt(name, values[name], place):
            found.add(name)
    if found >= stored.keys():
        found = set()  # Then they are the model, and not what stands before it.
    noted = noted_as_constant(graph)
    return {name for name in stored if noted.get(name, name in found)}


def _looks_learnt(name: str, x: Array, place: Place) -> bool:
    """As a class token or a layer scale does. A new one may have one value throughout.

    Doubts arise from a value for each channel, from a made-up name, and from acting on the model's
    inputs or outputs. Each alone is common in a weight.
    """
    is_per_channel = x.size in x.shape and not place.is_for_vector
    doubts = is_per_channel, bool(_MADE_UP_NAME.search(name)), not place.is_between_layers
    if x.size <= 1 or sum(doubts) > 1:
        return False
    with np.errstate(all="ignore"):
        is_round = x.astype(FLOAT32) == x.astype(FLOAT64).round(3).astype(FLOAT32)
    return bool((x == x.flat[0]).all() or not is_round.all())


class _Origin(NamedTuple):
    has_data: bool
    weights: frozenset[str]
    """Two stand for any more."""


def _by_role(names: Mapping[Node, str], roots: list[Node]) -> set[str]:
    origins: dict[Node, _Origin] = {}
    found: set[str] = set()
    nodes = ancestry(roots)
    cosines = {node.inputs[0] for node in nodes if node.op == _COS}
    vectors = {name for x, name in names.items() if x.type.count in x.shape}
    counts = {name: x.type.count for x, name in names.items()}

    def sole(node: Node) -> frozenset[str]:
        """The stored tensor that it is computed from, if from nothing else."""
        has_data, weights = origins[node]
        return weights if len(weights) == 1 and not has_data else frozenset()

    def is_data(node: Node) -> bool:
        # What is stretched meets something larger than its own statistics, such as centres.
        return origins[node].has_data and not isinstance(node.op, p.Broadcast)

    def is_raw(node: Node) -> bool:
        return is_data(node) and not origins[node].weights

    def mean_in(node: Node) -> frozenset[str]:
        node = beneath(node, p.Cast)
        is_centred = node.op == _SUBTRACT and is_data(node.inputs[0])
        return sole(node.inputs[1]) if is_centred else frozenset()

    for node in nodes:
        match node.inputs:
            case x, scale if node.op == _DIVIDE and mean_in(x) and sole(scale):
                found |= mean_in(x) | sole(scale)
            case x, statistic if node.op in (_SUBTRACT, _DIVIDE) and is_raw(x):
                found |= sole(statistic)
            case x, scale if node.op == _MULTIPLY and is_raw(x) and mean_in(x):
                found |= sole(scale)
            case (angle,) if node.op == _SIN and angle in cosines:
                # Frequencies are spread over positions. A stored angle may be learnt.
                for name in origins[angle].weights if len(origins[angle].weights) == 1 else ():
                    if name in vectors and counts[name] != angle.type.count:
                        found.add(name)
        sources = [origins[x] for x in node.inputs]
        has_data = any(x.has_data for x in sources)
        weights = frozenset().union(*(x.weights for x in sources))
        if node in names:
            origins[node] = _Origin(False, frozenset([names[node]]))
        elif has_data or isinstance(node.op, p.Input):
            origins[node] = _Origin(True, frozenset(sorted(weights - found)[:2]))
        else:
            origins[node] = _Origin(False, frozenset(sorted(weights)[:2]))
    return found


def _is_mask(x: Array) -> bool:
    """Of zeros and −∞ to be added, or a triangle of ones to multiply by."""
    if float(x.flat[0]) == 1:
        return min(x.shape[-2:]) > 1 and bool(
            (x == np.tri(x.shape[-2], x.shape[-1], dtype=np.bool_)).all()
        )
    if _MASKING < float(x.flat[0]) != 0:
        return False
    is_hidden = x <= _MASKING
    return bool(is_hidden.any() and (is_hidden | (x == 0)).all())


def _tables(arrays: Mapping[str, Array]) -> Iterator[str]:
    """Sines and cosines by position, in two tensors or in one. At position 0 they are 0 and 1."""
    for name, sines in arrays.items():
        if float(sines.flat[0]) != 0 or len(np.unique(squares := _last_squares(sines))) < 2:
            continue
        for other, cosines in arrays.items():
            if cosines.shape == sines.shape and np.allclose(
                squares + _last_squares(cosines), 1, atol=0.01
            ):
                yield from (name, other)
        rows = sines.reshape(-1, sines.shape[-1])
        if np.isin(rows[0], (0, 1)).all() and np.allclose(
            np.square(rows, dtype=FLOAT32).mean(-1), 0.5, atol=0.005
        ):
            yield name


def _last_squares(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.square(x.flat[-256:].astype(FLOAT32))
