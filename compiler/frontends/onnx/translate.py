"""From ONNX's nodes to the IR: by an operator's rule, or else through its function body."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, NodeProto, helper

from pullback import ops
from pullback.compiler.frontends.onnx import scoping
from pullback.compiler.frontends.onnx.counting import Counter
from pullback.compiler.frontends.onnx.folding import Folder
from pullback.compiler.frontends.onnx.reading import Source, opsets_of, plain_domain
from pullback.compiler.frontends.onnx.rules import Rule, rule_for
from pullback.compiler.frontends.onnx.schemas import body_of, check_node, has_body, schema_of
from pullback.compiler.frontends.refusals import Refusals
from pullback.ir import Node, Tensor, as_tensor, limits, placeholder
from pullback.ir.errors import (
    ArgumentError,
    LimitError,
    PullbackError,
    TracingError,
    UnsupportedError,
)

Values: TypeAlias = Mapping[str, Tensor | None]
"""By name. None stands for what a refused node would have computed."""

_HINTS = ("consumed_inputs", "output_sequence")
"""Attributes of the first opsets, which change no result."""


class NeedsExampleError(UnsupportedError):
    """The model can be imported only for given sizes, or given values, of its inputs."""


class _AlreadyRefused(Exception):
    """The node needs one that was refused, and that has been noted with its own place."""


@dataclass(frozen=True)
class Scope:
    """The nodes of a graph or of a function's body, and what they are read with."""

    nodes: Sequence[NodeProto]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Those of the enclosing function's call."""
    callers: tuple[Site, ...] = ()
    path: tuple[Hashable, ...] = ()
    """Tells this pass over the nodes from those for other calls and other turns of a loop."""
    passes: int = 1
    """How many the enclosing loops are sure to make from here on, this one included."""


class Translator:
    def __init__(self, source: Source, folder: Folder, is_rehearsal: bool = False) -> None:
        self.source = source
        self.folder = folder
        self.is_rehearsal = is_rehearsal
        """Then recurrent layers give only the types of their results, and `foresee` the rest."""
        self.random_key = placeholder("random_key", (), "int64")
        self.draws: dict[Hashable, str] = {}
        """The place of each node that draws random numbers."""
        self.settings: set[Node] = set()
        """Tensors that configure an operator, such as running statistics, and are no weights."""
        self._functions = {(f.domain, f.name, f.overload): f for f in source.model.functions}
        self._refusals = Refusals()
        self._counter, self._translated = Counter(source), 0
        self._foreseen = 0
        self._needs_only_an_example = True

    def translate(self, leaves: Values) -> list[Tensor]:
        """The model's outputs. Raises one error that lists every node which is refused."""
        model = self.source.model
        scope = Scope(model.graph.node, opsets_of(model))
        results = self.run(scope, leaves, [y.name for y in model.graph.output])
        try:
            self._refusals.raise_if_any()
        except UnsupportedError as error:
            raise NeedsExampleError(*error.args) if self._needs_only_an_example else error from None
        return _complete(results)

    def run(self, scope: Scope, given: Values, wanted: Sequence[str]) -> list[Tensor | None]:
        """Translate the nodes that lie between `given` and `wanted`."""
        values = dict(given)
        for node in scoping.needed(scope.nodes, given, wanted):
            self._translated += 1
            limits.ONNX_NODES.require(self._translated, "the model")
            site = Site(self, scope, scoping.with_attributes(node, scope.attributes), values)
            pairs = zip(node.output, self._node(site), strict=False)
            values |= {name: y for name, y in pairs if name not in given}
        return [values[name] for name in wanted]

    def foresee(self, count: int) -> None:
        """Note that so many nodes of the IR will be built."""
        self._foreseen += count
        limits.NODES.require(self._foreseen, "the model's recurrent layers, unrolled")

    def require_room(self, graph: onnx.GraphProto, passes: int) -> None:
        ahead = passes * self._counter.graph(graph)
        limits.ONNX_NODES.require(self._translated + ahead, "the model")

    def _node(self, site: Site) -> Sequence[Tensor | None]:
        try:
            return [y if y is None else self.folder.fold(y) for y in self._outputs(site)]
        except LimitError:
            raise
        except _AlreadyRefused:
            pass
        except TracingError as error:
            self._refusals.add(f"{site.operator}, because {error}", site.place)
        except UnsupportedError as error:
            self._refusals.add(f"{site.operator} {error}".rstrip(), site.place)
            self._needs_only_an_example = False
        except PullbackError as error:
            raise type(error)(f"{site.title}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise ArgumentError(f"{site.title} is malformed: {error}") from error
        return [None] * len(site.node.output)

    def _outputs(self, site: Site) -> Sequence[Tensor | None]:
        node, opset = site.node, site.opset
        local = self._functions.get((node.domain, node.op_type, node.overload))
        schema, rule = schema_of(node, opset), rule_for(site.operator, opset)
        if local is None and (schema is None or not (rule or has_body(schema))):
            raise UnsupportedError
        _complete(site.values[name] for name in scoping.reads(node))
        inputs = [site.values[name] if name else None for name in node.input]
        if local is not None:
            return self._call(site, local, local.attribute_proto, inputs)
        assert schema is not None
        check_node(schema, node, inputs, site.scope.opsets)
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
        if rule is None:
            return self._call(site, body_of(schema, node, inputs, opset), defaults, inputs)
        results = self._apply(site, rule, defaults, inputs)
        if missing := [name for name in node.output[len(results) :] if name]:
            raise UnsupportedError(f"with the output '{missing[0]}'")
        return results

    def _apply(
        self,
        site: Site,
        rule: Rule,
        defaults: Sequence[AttributeProto],
        inputs: Sequence[Tensor | None],
    ) -> Sequence[Tensor]:
        usual, stated = (
            {a.name: self._attribute(site, a) for a in attributes if a.name not in _HINTS}
            for attributes in (defaults, site.node.attribute)
        )
        for name, value in stated.items():
            if not rule.takes(name) and (name not in usual or value != usual[name]):
                raise UnsupportedError(f"with the attribute {name}")
        options = {name: value for name, value in (usual | stated).items() if rule.takes(name)}
        options |= {"site": site} if "site" in rule.signature.parameters else {}
        bound = rule.signature.bind(*inputs, **options)
        for name, x in bound.arguments.items():
            if isinstance(x, Tensor) and name in rule.settings + rule.known:
                self.settings.add(x.node)
                bound.arguments[name] = site.known(x, name) if name in rule.known else x
        results = rule.function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Tensor) else results

    def _call(
        self,
        site: Site,
        function: onnx.FunctionProto,
        defaults: Iterable[AttributeProto],
        inputs: Sequence[Tensor | None],
    ) -> Sequence[Tensor | None]:
        names = site.node.output
        if len(inputs) > len(function.input) or len(names) > len(function.output):
            raise ArgumentError(
                f"expected at most {len(function.input)} inputs and {len(function.output)} "
                f"outputs, got {len(inputs)} and {len(names)}"
            )
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        scope = site.within(
            nodes=[scoping.without(node, {*function.input} - {*given}) for node in function.node],
            opsets={**site.scope.opsets, **opsets_of(function)},
            attributes={a.name: a for a in (*defaults, *site.node.attribute)},
            path=site.path,
        )
        asked = [formal for formal, name in zip(function.output, names, strict=False) if name]
        results = iter(self.run(scope, given, asked))
        return [next(results) if name else None for name in names]

    def _attribute(self, site: Site, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR:
                return self.source.array(value)
            case AttributeProto.GRAPH:
                return Subgraph(site, value)
        return value


@dataclass(frozen=True, eq=False)
class Site:
    """A node where it stands. A rule with a parameter `site` gets this."""

    translator: Translator
    scope: Scope
    node: NodeProto
    values: Values

    @property
    def operator(self) -> str:
        return f"{plain_domain(self.node.domain)}.{self.node.op_type}".lstrip(".")

    @property
    def opset(self) -> int:
        return self.scope.opsets.get(plain_domain(self.node.domain), 1)

    @property
    def title(self) -> str:
        return f"node {self.node.name or ', '.join(self.node.output)!r} ({self.node.op_type})"

    @property
    def place(self) -> str:
        return ", within ".join(site.title for site in (self, *reversed(self.scope.callers)))

    @property
    def path(self) -> tuple[Hashable, ...]:
        return (*self.scope.path, *self.node.output)

    def within(self, **changes: Any) -> Scope:
        """The scope of what this node calls."""
        if any(caller.node == self.node for caller in self.scope.callers):
            raise ArgumentError("expected a graph without a cycle, got a node that needs itself")
        limits.NESTING.require(len(self.scope.callers) + 1, self.title)
        return dataclasses.replace(self.scope, callers=(*self.scope.callers, self), **changes)

    def known(self, x: Tensor, role: str) -> Any:
        """x's value as a number or a list. Raises if only a run can tell."""
        if (value := self.translator.folder.consult(x)) is None:
            raise TracingError(f"its {role} is known only at run time")
        return value.tolist()

    def is_constant(self, x: Tensor) -> bool:
        return self.translator.folder.value(x) is not None

    def precomputed(self, x: Tensor) -> Tensor:
        """x as a table, however large, if it depends on neither inputs nor named sizes."""
        value = self.translator.folder.value(x)
        return x if value is None or value.dtype == object else as_tensor(value)

    def draw(self) -> Tensor:
        """The node's own random key, which is the same whenever it is recomputed."""
        draws = self.translator.draws
        draws[self.path] = self.place
        return ops.derive_key(self.translator.random_key, list(draws).index(self.path))

    def recompute(self, name: str, given: Mapping[str, Tensor]) -> Tensor:
        """Another value of this graph, with `given` in place of the values of those names."""
        computed = {name for node in self.scope.nodes for name in node.output}
        leaves = {name: x for name, x in self.values.items() if name not in computed}
        return _complete(self.translator.run(self.within(), {**leaves, **given}, [name]))[0]


@dataclass
class Subgraph:
    """A graph attribute, as a function of tensors."""

    site: Site
    graph: onnx.GraphProto
    turns: int = 0
    expected_turns: int = 1

    def expect(self, turns: int) -> None:
        """Refuse now if so many turns would be too many nodes."""
        self.expected_turns = turns
        self.site.translator.require_room(self.graph, turns * self.site.scope.passes)

    @property
    def captured(self) -> dict[str, Tensor]:
        """What it reads from the enclosing graphs."""
        names = scoping.free_names(self.graph)
        return dict(zip(names, _complete(self.site.values[name] for name in names), strict=True))

    def __call__(self, *inputs: Tensor, captured: Values | None = None) -> list[Tensor]:
        translator, graph = self.site.translator, self.graph
        if len(inputs) != len(graph.input):
            raise ArgumentError(f"expected a body of {len(inputs)} inputs, got {len(graph.input)}")
        given = {
            **(self.captured if captured is None else captured),
            **{x.name: as_tensor(translator.source.array(x)) for x in graph.initializer},
            **{formal.name: x for formal, x in zip(graph.input, inputs, strict=True)},
        }
        passes = self.site.scope.passes * max(self.expected_turns - self.turns, 1)
        self.turns += 1
        scope = self.site.within(
            nodes=graph.node, path=(*self.site.path, self.turns), passes=passes
        )
        return _complete(translator.run(scope, given, [y.name for y in graph.output]))


def _complete(values: Iterable[Tensor | None]) -> list[Tensor]:
    listed = list(values)
    if any(x is None for x in listed):
        raise _AlreadyRefused
    return [x for x in listed if x is not None]
