"""From ONNX's nodes to the IR: by an operator's rule, or else through its function body."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from onnx import AttributeProto, FunctionProto, helper

from pullback.compiler.frontends.onnx import schemas, scoping
from pullback.compiler.frontends.onnx.folding import Folder
from pullback.compiler.frontends.onnx.halves import Halves, half_to_widen
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.rules.site import (
    AlreadyRefused,
    Scope,
    Site,
    Subgraph,
    Translation,
    Values,
    complete,
)
from pullback.compiler.frontends.onnx.rules.table import RULES, Rule, rule_for
from pullback.compiler.frontends.refusals import Refusals
from pullback.ir import Node, Tensor, limits
from pullback.ir import primitives as p
from pullback.ir.errors import (
    ArgumentError,
    LimitError,
    PullbackError,
    TracingError,
    UnsupportedError,
)
from pullback.ir.graph import beneath

Tensors: TypeAlias = Sequence[Tensor | None]

_HINTS = ("consumed_inputs", "output_sequence")
"""Attributes of the first opsets, which change no result."""


class NeedsExampleError(UnsupportedError):
    """The model can be imported only for given sizes, or given values, of its inputs."""


class Translator(Translation):
    def __init__(self, source: Source, folder: Folder) -> None:
        super().__init__(source, folder)
        self.settings: set[Node] = set()
        """Tensors that configure an operator, such as running statistics, and are no weights."""
        self._refusals = Refusals()
        self._needs_only_an_example = True
        self._halves = Halves()

    def translate(self, leaves: Values, wanted: Sequence[str]) -> list[Tensor]:
        """Those of the model's values. Raises one error that lists every node which is refused."""
        model = self.source.model
        scope = Scope(model.graph.node, schemas.opsets_of(model))
        results = self.run(scope, leaves, wanted)
        try:
            self._refusals.raise_if_any()
        except UnsupportedError as error:
            raise NeedsExampleError(*error.args) if self._needs_only_an_example else error from None
        return complete(results)

    def run(self, scope: Scope, given: Values, wanted: Sequence[str]) -> list[Tensor | None]:
        values = dict(given)
        for node in scoping.needed(scope.nodes, given, wanted):
            self.translated += 1
            limits.ONNX_NODES.require(self.translated, "the model")
            pairs = zip(node.output, self._node(Site(self, scope, node, values)), strict=False)
            values |= {name: y for name, y in pairs if name not in given}
        return [values[name] for name in wanted]

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        before = self._refusals, self._needs_only_an_example
        self._refusals = Refusals()
        try:
            with contextlib.suppress(AlreadyRefused, UnsupportedError, TracingError):
                yield
        finally:
            self._refusals, self._needs_only_an_example = before

    def _node(self, site: Site) -> Tensors:
        try:
            return [y if y is None else self.folder.fold(y) for y in self._outputs(site)]
        except LimitError:
            raise
        except AlreadyRefused:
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

    def _outputs(self, site: Site) -> Tensors:
        node, opset = site.node, site.opset
        local = self.source.functions.get((node.domain, node.op_type, node.overload))
        schema, rule = schemas.schema_of(node, opset), rule_for(site.operator, opset)
        if schema is None and node.domain != "com.microsoft":
            rule = None  # The opset lacks it. ONNX has no schemas of onnxruntime's own operators.
        if local is None and not (rule or (schema and schemas.body_versions(schema))):
            raise UnsupportedError(f"of opset {opset}" if site.operator in RULES else "")
        complete(site.values[name] for name in scoping.reads(node))
        inputs = [site.values[name] if name else None for name in node.input]
        if local is not None:
            return self._call(site, local, local.attribute_proto, inputs)
        defaults, inferred = [], {}
        if schema is not None:
            inferred = schemas.check_node(schema, node, inputs, site.scope.opsets)
            defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
        operands = inputs
        if (half := half_to_widen(site, inputs)) is not None:
            operands = [x if x is None else self._halves.widened(site, x) for x in inputs]
        if rule is None:
            body = schemas.body_of(schema, node, operands, opset)
            results = self._call(site, body, defaults, operands)
        else:
            results = self._apply(site, rule, defaults, operands)
        if missing := [name for name in node.output[len(results) :] if name]:
            raise UnsupportedError(f"with the output '{missing[0]}'")
        return results if half is None else self._halves.rounded(site, results, inferred, half)

    def _apply(
        self, site: Site, rule: Rule, defaults: Iterable[AttributeProto], inputs: Tensors
    ) -> Tensors:
        usual, stated = (
            {a.name: self._attribute(site, a) for a in attributes if a.name not in _HINTS}
            for attributes in (defaults, site.node.attribute)
        )
        for name, value in stated.items():
            if not rule.takes(name) and (name not in usual or value != usual[name]):
                raise UnsupportedError(f"with the attribute {name}")
        options = {name: value for name, value in (usual | stated).items() if rule.takes(name)}
        if "site" in rule.signature.parameters:
            options["site"] = site
        bound = rule.signature.bind(*inputs, **options)
        for name, x in bound.arguments.items():
            if isinstance(x, Tensor) and name in rule.settings + rule.known:
                self.settings.add(beneath(x.node, p.Cast))
                bound.arguments[name] = site.known(x, name) if name in rule.known else x
        results = rule.function(*bound.args, **bound.kwargs)
        return [results] if isinstance(results, Tensor) else results

    def _call(
        self, site: Site, body: FunctionProto, defaults: Iterable[AttributeProto], inputs: Tensors
    ) -> Tensors:
        names = site.node.output
        if len(inputs) > len(body.input) or len(names) > len(body.output):
            raise ArgumentError(
                f"expected at most {len(body.input)} inputs and {len(body.output)} "
                f"outputs, got {len(inputs)} and {len(names)}"
            )
        given = {name: x for name, x in zip(body.input, inputs, strict=False) if x is not None}
        nodes = scoping.instantiate(body, given, [*defaults, *site.node.attribute])
        opsets = {**site.scope.opsets, **schemas.opsets_of(body)}
        scope = site.within(nodes=nodes, opsets=opsets, path=site.path)
        asked = [formal for formal, name in zip(body.output, names, strict=False) if name]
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
