"""A digest of all that decides a stage's plan, by which a backend can keep it between processes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from pathlib import Path

from pullback.ir import Node, Stage
from pullback.ir import primitives as p
from pullback.ir.kernels import Target


def fingerprint(stage: Stage, target: Target) -> str:
    """It holds none of the user's labels. The stage's calls must be inlined."""
    graph, digest = stage.graph, hashlib.sha256(_lowering())
    numbers = graph.numbers
    for node in numbers:
        digest.update(repr((_operation(node), [numbers[x] for x in node.inputs])).encode())
    rest = [getattr(stage, x.name) for x in dataclasses.fields(stage) if x.name != "graph"]
    digest.update(repr(([numbers[y] for y in graph.outputs], rest, target)).encode())
    return digest.hexdigest()


def _operation(node: Node) -> object:
    match node.op:
        case p.Input(_, type):
            return type
        case p.Const(data, type):
            return type, hashlib.sha256(data).digest()
    return node.op


@functools.cache
def _lowering() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
