"""Inputs for a self-check, where the user has given none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.ir import Array, Graph, Node, sizes
from pullback.ir.calls import concrete_shape
from pullback.ir.errors import ArgumentError, PullbackError
from pullback.ir.verify import size_names

# The first named size, and two for the others in turn. An image's side must survive several
# strides, and some models accept only one batch size.
_SIZES = ((2, 3, 5), (2, 32, 64), (2, 2, 2), (1, 1, 1), (1, 224, 224))


def make_up_inputs(graph: Graph, given: Mapping[Node, Array] | None = None) -> list[Array]:
    """`given`, and random values for the other inputs. If any give finite results, then those."""
    program = compile_graph(graph, "reference")
    runs, faults = [], []
    for example in _candidates(graph, given or {}):
        try:
            results = program(*example)
        except PullbackError as error:
            faults.append(error)
            continue
        if all(y.size and np.isfinite(y).all() for y in results):
            return example
        runs.append(example)
    if not runs:
        raise ArgumentError(
            f"found no inputs for the self-check ({faults[0]}); give some, or skip the check"
        )
    return runs[0]


def _candidates(graph: Graph, given: Mapping[Node, Array]) -> Iterator[list[Array]]:
    stated = {
        atom.text: length
        for x, value in given.items()
        for size, length in zip(x.shape, value.shape, strict=False)
        if isinstance(atom := sizes.as_atom(size), sizes.Name)
    }
    names = size_names(graph)
    for first, *later in _SIZES if set(names) - set(stated) else _SIZES[:1]:
        bound = {name: later[i % 2] if i else first for i, name in enumerate(names)} | stated
        for is_tame in (False, True):
            random = np.random.default_rng(0)
            yield [
                given[x] if x in given else _draw(x, bound, random, is_tame) for x in graph.inputs
            ]


def _draw(x: Node, bound: dict[str, int], random: np.random.Generator, is_tame: bool) -> Array:
    """Tame values suit logarithms, and tables of one row."""
    shape = tuple(max(length, 0) for length in concrete_shape(x.type, bound))
    if x.type.is_float:
        floats = random.uniform(0.1, 0.9, shape) if is_tame else random.standard_normal(shape)
        return np.asarray(floats, x.dtype)
    bits = np.asarray(random.integers(1 if is_tame else 2, size=shape), x.dtype)
    if shape and not is_tame:
        # This may be a mask, of either sense, and must not hide a whole row.
        bits[..., -1:], bits[..., :1] = 0, 1
    return bits
