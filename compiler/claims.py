"""Cut a stage around what a backend claims for a vendor's library, and loops that it cannot run.

    y = relu(contract(x + 1, w))   ->   a = x + 1    |    b = contract(a, w)    |    y = relu(b)
                                        kernels           the library                kernels

Only the last piece writes results and state, so a failed check still changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from pullback.backends import Backend, Claim, Executable, KernelBackend
from pullback.compiler.stepping import SteppedLoop
from pullback.ir import Graph, Node, Size, Stage, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import VerificationError
from pullback.ir.graph import postorder, replace
from pullback.ir.stage import row_major

# These pass from piece to piece in memory. Anything else is computed again where it is needed.
_COSTLY = p.Contract | p.Reduction | p.Scatter | p.Tally | p.Unwindow


@dataclass(frozen=True)
class _Piece:
    executable: Executable
    arguments: Sequence[int | Node]
    """Positions among the whole stage's addresses, and the nodes that have memory of their own."""


@dataclass(frozen=True)
class _Cut:
    operands: Sequence[Node]
    results: Sequence[Node]
    executable: Executable


def compile_with_claims(
    stage: Stage, backend: Backend, compile_kernels: Callable[[Stage], Executable]
) -> Executable:
    claims = _find_claims(stage, backend, compile_kernels)
    if not claims:
        return compile_kernels(stage)
    inputs = stage.graph.inputs
    dense = {
        x: position
        for position, (x, layout) in enumerate(zip(inputs, stage.input_layouts, strict=True))
        if layout == row_major(x.type.rank)
    }
    held: set[Node] = set()
    cuts = []
    for claim in claims:
        fresh = [x for x in _cone(claim.operands, held) if x not in held and x not in dense]
        made = [x for x in fresh if x in claim.operands or isinstance(x.op, _COSTLY)]
        cuts.append((claim, made, frozenset(held)))
        held.update([*made, *claim.results])

    def kernels(whole: Stage, known: Collection[Node], results: Iterable[int | Node]) -> _Piece:
        outputs = whole.graph.outputs
        carried = [x for x in _cone(outputs, known) if x in known and x not in inputs]
        part = _on_inputs(carried, outputs, inputs)
        layouts = (*stage.input_layouts, *(row_major(x.type.rank) for x in carried))
        executable = compile_kernels(dataclasses.replace(whole, graph=part, input_layouts=layouts))
        return _Piece(executable, [*range(len(inputs)), *carried, *results])

    # From the last piece backwards, so that each leaves only what a later one reads.
    pieces = [kernels(stage, held, range(len(inputs), len(inputs) + len(stage.results)))]
    for claim, made, known in reversed(cuts):
        operands = (dense.get(x, x) for x in claim.operands)
        pieces.append(_Piece(claim.executable, [*operands, *claim.results]))
        wanted = tuple(x for x in made if any(x in piece.arguments for piece in pieces))
        if wanted:
            pieces.append(kernels(_row_major(Graph(inputs, wanted), stage), known, wanted))
    return _Pipeline(pieces[::-1], list(stage.typical_sizes), backend)


def _find_claims(
    stage: Stage, backend: Backend, compile_kernels: Callable[[Stage], Executable]
) -> list[_Cut]:
    """Each after those that it depends on."""
    claims: dict[Node, Claim] = {}
    offer = backend.claim if isinstance(backend, KernelBackend) else lambda node: None

    def sources(node: Node) -> Sequence[Node]:
        if node.inputs and not isinstance(node.op, p.Scan) and (claim := offer(node)):
            claims[node] = claim
            return claim.operands
        return node.inputs

    def compile_body(body: Graph) -> Executable:
        return compile_with_claims(_row_major(body, stage), backend, compile_kernels)

    cuts: dict[Node, _Cut] = {}
    for node in postorder(stage.graph.outputs, sources):
        if claim := claims.get(node):
            library = claim.library.compile(_row_major(_subgraph(node, claim), stage))
            cuts[node] = _Cut(claim.operands, [node], library)
        elif isinstance(node.op, p.Scan) and not backend.runs_loops:
            results = node.op.loop.results(node.inputs)
            if results[0] not in cuts:
                loop = SteppedLoop(node.op.loop, [*stage.typical_sizes], backend, compile_body)
                cuts[results[0]] = _Cut(node.inputs, results, loop)
    return list(cuts.values())


def _cone(roots: Iterable[Node], known: Collection[Node]) -> list[Node]:
    return postorder(roots, lambda node: () if node in known else node.inputs)


def _on_inputs(known: Sequence[Node], outputs: Sequence[Node], first: Sequence[Node] = ()) -> Graph:
    """A graph that takes the `known` nodes as inputs, behind the `first` ones."""
    inputs = [placeholder(x.op.name, x.shape, x.dtype).node for x in known]
    return Graph((*first, *inputs), replace(outputs, dict(zip(known, inputs, strict=True))))


def _subgraph(node: Node, claim: Claim) -> Graph:
    graph = _on_inputs(claim.operands, [node])
    for stray in (x.op for x in graph.nodes if x not in graph.inputs):
        if isinstance(stray, p.Input):
            raise VerificationError(
                f"a claim of {node}: expected operands that it is computed from, "
                f"got some that leave out the input {stray.label}"
            )
    return graph


def _row_major(graph: Graph, whole: Stage) -> Stage:
    sides = graph.inputs, graph.outputs
    inputs, outputs = (tuple(row_major(x.type.rank) for x in side) for side in sides)
    return Stage(graph, inputs, outputs, typical_sizes=whole.typical_sizes, options=whole.options)


class _Pipeline(Executable):
    def __init__(self, pieces: Sequence[_Piece], names: Sequence[str], backend: Backend):
        self._pieces, self._names, self._backend = pieces, names, backend
        nodes = (x for piece in pieces for x in piece.arguments if isinstance(x, Node))
        self._lengths: dict[Node, Size] = {x: x.type.count * x.dtype.itemsize for x in nodes}

    def run(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        bound = dict(zip(self._names, values, strict=True))
        allocate = self._backend.allocate
        memory = {x: allocate(sizes.evaluate(n, bound)) for x, n in self._lengths.items()}
        for piece in self._pieces:
            places = [addresses[x] if isinstance(x, int) else memory[x][0] for x in piece.arguments]
            piece.executable.run(places, values)

    def refresh(self) -> None:
        for piece in self._pieces:
            piece.executable.refresh()

    def explain(self) -> str:
        pieces = enumerate(self._pieces, start=1)
        return "\n\n".join(f"piece {i}:\n{piece.executable.explain()}" for i, piece in pieces)
