"""A digest of all that decides a stage's plan, by which a backend can keep it between processes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from pathlib import Path

from pullback.ir import Graph, Node, Stage
from pullback.ir import primitives as p
from pullback.ir.kernels import Target


def fingerprint(stage: Stage, target: Target) -> str:
    """It holds none of the user's labels. The stage's calls must be inlined."""
    rest = [getattr(stage, x.name) for x in dataclasses.fields(stage) if x.name != "graph"]
    return hashlib.sha256(
        repr((_lowering(), _digest(stage.graph), rest, target)).encode()
    ).hexdigest()


def _digest(graph: Graph) -> bytes:
    numbers, digest = graph.numbers, hashlib.sha256()
    for node in numbers:
        digest.update(repr((_operation(node), [numbers[x] for x in node.inputs])).encode())
    digest.update(repr([numbers[y] for y in graph.outputs]).encode())
    return digest.digest()


def _operation(node: Node) -> object:
    match node.op:
        case p.Input(_, type):
            return type
        case p.Const(data, type):
            return type, hashlib.sha256(data).digest()
        case p.Scan(loop, output):
            return _digest(loop.body), loop.carries, loop.slices, loop.length, loop.reverse, output
    return node.op


@functools.cache
def _lowering() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
