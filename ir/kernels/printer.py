"""The text form of a plan, for people to read.

plan(x#0: float32[12*n], w#1: float32[108], maximum#2: float32[9*n]) {
  contraction i0 < n, i1 < 9 over k0 < 12 {
    left = x#0[12*i0 + k0]
    right = w#1[i1 + 9*k0]
    maximum#2[9*i0 + i1] = maximum(product, 0.0)
  }
}
"""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from pullback.ir import sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import scalars
from pullback.ir.kernels.calls import LibraryCall
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.plan import Contraction, Guard, Kernel, Plan, Scatter, Step, Store, Walk
from pullback.ir.kernels.repeats import Repeat
from pullback.ir.kernels.scalars import Buffer, Conditions, Scalar
from pullback.ir.kernels.strips import LEVELS, Strips
from pullback.ir.kernels.walks import Held
from pullback.ir.sizes import Atom, Name, Size

_COMBINES = {None: "=", "add": "+=", "maximum": "max="}
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
# A longer expression gets a line of its own.
_WIDEST = 60


def format_plan(plan: Plan) -> str:
    lines = [f"constant {_declared(buffer)}" for buffer in plan.constants]
    lines += [f"temporary {_declared(buffer)}" for buffer in plan.temporaries]
    header = f"plan({', '.join(map(_declared, plan.arguments))})"
    return format_block(header, [*lines, *map(format_step, plan.steps)])


def format_block(header: str, body: Iterable[str], comment: str = "") -> str:
    opening = f"{header.strip()} {{  // {comment}" if comment else f"{header.strip()} {{"
    return "\n".join([opening, *(textwrap.indent(part, "  ") for part in body), "}"])


def format_stores(stores: Sequence[Store]) -> str:
    body = _Body([root for store in stores for root in store.roots])
    for store in stores:
        body.lines.append(body.store(store))
    return "\n".join(body.lines)


def format_step(step: Step) -> str:
    if isinstance(step, Strips):
        start, length = (format_size(name.size) for name in LEVELS[step.level])
        header = f"strips {start} < {step.total}, {length} <= {step.length}"
        sizes_read = (
            f"{format_size(x.name.size)} = {x.buffer}[{format_size(x.index)}]" for x in step.lookups
        )
        return format_block(header, [*sizes_read, *map(format_step, step.steps)])
    if isinstance(step, Repeat):
        views = (
            f"view {_declared(x)} = {view.whole}[{format_size(view.start)}:]"
            for x, view in step.views.items()
        )
        header = f"repeat pass < {format_size(step.count)}"
        return format_block(header, [*views, *map(format_step, step.steps)])
    if isinstance(step, LibraryCall):
        return str(step)
    if isinstance(step, Guard):
        return "stop if " + " or ".join(f"{buffer}[0] >= 0" for buffer in step.reads)
    body = _Body(step.roots)
    lines = body.lines
    if isinstance(step, Walk):
        return format_block(_walk_header(step, body), _walk_lines(step, body), step.origin)
    if isinstance(step, Contraction):
        for name, at in step.positions:
            lines.append(f"{format_size(name.size)} = {format_size(at)}")
        lines.append(f"left = {body.value(step.left.value)}")
        lines.append(f"right = {body.value(step.right.value)}")
    for store in step.stores:
        lines.append(body.store(store))
    return format_block(_header(step), lines, step.origin)


def _walk_header(walk: Walk, body: _Body) -> str:
    span = " from {} to {}".format(*map(body.value, walk.span)) if walk.span else ""
    return f"walk {format_axes(walk.axes)} over {format_axes([walk.walked])}{span}"


def _walk_lines(walk: Walk, body: _Body) -> list[str]:
    for score in walk.scores:
        product = f"{body.value(score.own)} · {body.value(score.walked)}"
        body.lines.append(f"{score.held.name} = {product} over {format_axes([score.depth])}")
    for total in walk.totals:
        term = " · ".join(body.value(x) for x in (total.term, total.vector) if x)
        online = f", online under {total.peak.name}" if total.peak else ""
        body.lines.append(f"{total.held.name} {_COMBINES[total.combine]} {term}{online}")
    for store in walk.stores:
        body.lines.append(body.store(store))
    return body.lines


def _header(kernel: Kernel) -> str:
    if isinstance(kernel, Contraction):
        family, word, inner = "contraction", "over", kernel.summed
    elif isinstance(kernel, Scatter):
        family, word, inner = type(kernel).__name__.lower(), "colliding", kernel.colliding
    else:
        family, word, inner = "reduce" if kernel.reduced else "map", "over", kernel.reduced
    parts = [family, format_axes(axis for axis in kernel.axes if axis not in inner)]
    if inner:
        parts += [word, format_axes(inner)]
    return " ".join(filter(None, parts))


def format_axes(axes: Iterable[Name]) -> str:
    return ", ".join(f"{format_size(x.size)} < {format_size(extent(x))}" for x in axes)


def format_size(size: Size) -> str:
    return _Body().size(size)


def format_conditions(when: Conditions) -> str:
    return _Body().conditions(when)


def _declared(buffer: Buffer) -> str:
    return f"{buffer}: {buffer.dtype}[{buffer.count}]"


class _Body:
    """A kernel's expressions. One that is used twice is written once, under a name."""

    def __init__(self, roots: Sequence[Scalar] = ()) -> None:
        """Without the kernel's `roots`, nothing gets a name."""
        self.lines: list[str] = []
        self._texts: dict[Scalar, str] = {}
        self._infix: set[Scalar] = set()
        self._numbers = itertools.count()
        children = (x for scalar in scalars.subexpressions(roots) for x in scalar.children)
        self._uses = Counter([*roots, *children])

    def value(self, root: Scalar) -> str:
        """Adds the lines that it needs."""
        for scalar in postorder([root], lambda x: () if x in self._texts else x.children):
            if scalar in self._texts:
                continue
            text, uses = self._spelled(scalar), self._uses[scalar]
            is_leaf = isinstance(scalar, scalars.Literal | scalars.Product | Held)
            if not is_leaf and (uses > 1 or (uses and scalar is not root and len(text) > _WIDEST)):
                name = f"v{next(self._numbers)}"
                self.lines.append(f"{name} = {text}")
                self._infix.discard(scalar)
                text = name
            self._texts[scalar] = text
        return self._texts[root]

    def store(self, store: Store) -> str:
        target, value = f"{store.buffer}[{self.size(store.index)}]", self.value(store.value)
        when = f" if {self.conditions(store.when)}" if store.when else ""
        return f"{target} {_COMBINES[store.combine]} {value}{when}"

    def size(self, size: Size) -> str:
        return sizes.render(size, self._atom)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, scalars.Data):
            return self._operand(atom.value)
        return atom.render(self.size).removeprefix("%")

    def conditions(self, when: Conditions) -> str:
        return " and ".join(f"{self.size(condition)} >= 0" for condition in when)

    def _operand(self, scalar: Scalar) -> str:
        text = self.value(scalar)
        return f"({text})" if scalar in self._infix else text

    def _spelled(self, scalar: Scalar) -> str:
        match scalar:
            case scalars.Literal(const):
                return str(const.value.reshape(())[()])
            case scalars.IndexValue(index):
                return f"int64({self.size(index)})"
            case scalars.Holds(when):
                return f"({self.conditions(when)})"
            case scalars.Load(buffer, index, when):
                element = f"{buffer}[{self.size(index)}]"
                return f"({element} if {self.conditions(when)} else 0)" if when else element
            case scalars.Apply(function, arguments) if function in _INFIX:
                self._infix.add(scalar)
                return f" {_INFIX[function]} ".join(map(self._operand, arguments))
            case scalars.Apply(function, arguments, dtype):
                name = str(dtype) if function == "cast" else function
                return f"{name}({', '.join(self._texts[x] for x in arguments)})"
        return scalar.name if isinstance(scalar, Held) else "product"
