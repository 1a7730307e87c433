"""One run of an optimizer's step on stand-ins, along one way through its branches."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from pullback.compiler.frontends.torch.aliasing import Storage
from pullback.compiler.frontends.torch.locations import failure_place
from pullback.compiler.frontends.torch.optimizer.forms import Form
from pullback.compiler.frontends.torch.optimizer.knowledge import Knowledge
from pullback.compiler.frontends.torch.optimizer.numbers import (
    UNKNOWN,
    Number,
    Refusal,
    ValueNeeded,
    scalar_of,
)
from pullback.compiler.frontends.torch.optimizer.observer import (
    StepHeap,
    StepObserver,
    refusing_effects,
)
from pullback.compiler.frontends.torch.optimizer.overlap import refuse_overlap
from pullback.compiler.frontends.torch.optimizer.roots import Holders, Root
from pullback.compiler.frontends.torch.optimizer.tensors import StandIn, Tracer
from pullback.compiler.frontends.torch.optimizer.variables import Input
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.ways import Choice, Scope
from pullback.ir import Node, Tensor
from pullback.ir.errors import PullbackError, UnsupportedError

Choose = Callable[[Node, Scope], bool]
Turn = tuple[object, bool, Tensor]
"""A branch's site, its outcome and its condition."""

_EXCEPT = dis.opmap["CHECK_EXC_MATCH"]
MOST_WAYS = 128
TOO_MANY_WAYS = (
    f"more than {MOST_WAYS} ways through step(), as a loop that ends by the data has, or a branch "
    "on each parameter that affects the others"
)


class Restart(BaseException):
    """The trace has learnt something that the runs so far did not allow for."""


class Run:
    def __init__(self, known: Knowledge, choose: Choose) -> None:
        self._known, self._choose, self._variables = known, choose, known.variables
        self.choices: list[Choice] = []
        self.results: dict[Input, Node] = {}
        self.forms: dict[Root, Form] = {}
        self._outcomes: dict[Node, bool] = {}
        self._ways: dict[Scope, list[Turn]] = defaultdict(list)
        self._common: dict[object, list[Node]] = defaultdict(list)
        self._first_at: dict[object, Node] = {}
        self._latest: tuple[object, bool] | None = None
        self._stand_ins: dict[Input, StandIn] = {}
        self._storages: dict[Input, Storage] = {}
        self._observer: StepObserver | None = None

    def run(self) -> None:
        roots, count = self._known.roots, len(self._known.roots.all)
        with roots.restored() as holders:
            heap = self._install(holders)
            try:
                self._step(heap, holders)
                for place in list(heap.new_roots()):
                    label = place.label.removeprefix("optimizer.")
                    roots.add(place.owner, place.key, label)
                roots.add_entries()
                if len(roots.all) > count:
                    raise Restart
                self._collect(holders)
                self._known.read.update({(id(x.owner), x.key): x for x in heap.others()})
            finally:
                heap.undo()

    @property
    def leaves_early(self) -> bool:
        """Whether it stops testing the parameters at the first that differs, as `any` does."""
        tests = [[self._outcomes[x] for x in nodes] for nodes in self._common.values()]
        return any(len(x) > 1 and x.count(x[-1]) == 1 for x in tests)

    def decide(self, condition: Tensor, site: object = None) -> bool:
        if (node := condition.node) not in self._outcomes:
            settled = self._known.settled(node)
            self._outcomes[node] = self._chosen(condition, site) if settled is None else settled
        return self._outcomes[node]

    def require(self, ok: Tensor, problem: str, error: type[Exception] | None) -> None:
        """Of Python's arithmetic. It takes a branch only where the step may catch the `error`."""
        frames = list(self._observer.frames) if self._observer is not None else []
        if error is not None and frames and _EXCEPT in frames[-1].f_code.co_code[::2]:
            if not self.decide(ok):
                raise error(problem)
            return
        # A count may be at fault only for the parameter whose branch has led here.
        scope = self._known.scope_of(ok.node)
        if self.choices and self.choices[-1].scope[: len(scope)] == scope:
            scope = self.choices[-1].scope
        line = frames and f", in {frames[-1].f_code.co_filename}:{frames[-1].f_lineno}"
        message = f"the optimizer's step() raises: {problem}{line or ''}"
        self._forbid(self._way_in(scope), ~ok, message)

    def _way_in(self, scope: Scope) -> list[Turn]:
        return [x for depth in range(len(scope) + 1) for x in self._ways[scope[:depth]]]

    def _forbid(self, way: list[Turn], condition: Tensor, message: str) -> None:
        steps = [*(x if taken else ~x for _, taken, x in way), condition]
        self._known.checks[message][(~functools.reduce(operator.and_, steps)).node] = None

    def _chosen(self, condition: Tensor, site: object) -> bool:
        """Where one outcome is known to raise, it is the other, under a check."""
        known, scope = self._known, self._known.scope_of(condition.node)
        if site is None and self._observer is not None:
            site = tuple((frame.f_code, frame.f_lasti) for frame in self._observer.frames)
        if len(scope) < 2 and type(site) is tuple:
            if site in known.repeated:
                scope = known.nearest_scope(condition.node) or scope
            elif self._first_at.setdefault((site, scope), condition.node) is not condition.node:
                known.repeated.add(site)
        if scope and type(site) is tuple and known.sites.setdefault(site, False):
            scope = ()
            self._common[site].append(condition.node)
        way = self._way_in(scope)
        if len(way) >= MOST_WAYS + len(known.roots.parameters) * len(self._common):
            raise Refusal(TOO_MANY_WAYS)
        # Other parameters get here by the same sites, though by other conditions.
        fork = site, *((own, outcome) for own, outcome, _ in way)
        if fork in known.failures:
            fails, message = known.failures[fork]
            self._forbid(way, condition if fails else ~condition, message)
            return not fails
        outcome = self._choose(condition.node, scope)
        self.choices.append(Choice(condition.node, outcome, scope))
        self._ways[scope].append((site, outcome, condition))
        self._latest = None if condition is known.is_first else (fork, outcome)
        return outcome

    def _install(self, holders: Holders) -> StepHeap:
        """Give each root one of its forms, with stand-ins for its leaves."""
        known, reading = self._known, self._known.roots.reading(holders)
        is_first = known.has_first_step and self.decide(known.is_first)
        for root in known.shown:
            form = root.first if is_first or not root.later else self._later_form(root)
            self._variables.put(root, form, holders, self._leaf)
            reading.form_of(root.place(holders))
        return StepHeap(known.roots, reading, known.earlier)

    def _later_form(self, root: Root) -> Form:
        for i, form in enumerate(root.later[:-1]):
            if self.decide(self._variables.selector(root).tensor == i, site=i):
                return form
        return root.later[-1]

    def _leaf(self, x: Input, kind: type) -> Any:
        if kind is not torch.Tensor:
            return Number(x.tensor, kind, self)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            like, self._storages[x] = x.leaf.empty("meta"), Storage(x.tensor)
            return StandIn(self._storages[x], like, x.leaf.device)

    def _stand_in_for(self, real: torch.Tensor) -> StandIn:
        if (x := self._variables.hold(real)) not in self._stand_ins:
            self._stand_ins[x] = own = self._leaf(x, torch.Tensor)
            own.original, gradient = real, self._known.gradients.get(x.name)
            if gradient is not None and x.scope not in self._known.hidden:
                own.gradient = StandIn(Storage(gradient), own, own.device)
            elif x.name in self._known.foreign:
                own.gradient = x.name
        return self._stand_ins[x]

    def _step(self, heap: StepHeap, holders: Holders) -> None:
        tracer = Tracer(self, self._stand_in_for)
        tracer.translator.key = self._known.key
        self._observer = observer = StepObserver(heap)
        optimizer = self._known.roots.optimizer
        try:
            with _unfused(holders), refusing_effects(), tracer.tracing(), observer.watching():
                observer.attribute(optimizer, "step")
                optimizer.step()
        except PullbackError:
            raise
        except (Refusal, Exception) as error:
            refuse_overlap(heap.overlap())  # What the step has missed may not be written yet.
            self._fail(error)
        refuse_overlap(heap.overlap())
        if observer.clocks:
            raise UnsupportedError(f"optimizer: cannot compile the time, in {observer.clocks[0]}")

    def _fail(self, error: BaseException) -> NoReturn:
        known = self._known
        place = failure_place(error).replace("the model", type(known.roots.optimizer).__name__)
        if isinstance(error, Refusal):
            refusal = UnsupportedError(f"optimizer: cannot compile {error}, in {place}")
            is_mended = isinstance(error, ValueNeeded) and known.fix(error.nodes, refusal)
            raise Restart if is_mended else refusal from None
        message = f"step() raises {type(error).__name__}: {error}, in {place}"
        if self._latest is None:
            raise UnsupportedError(f"optimizer: cannot compile it, since {message}") from error
        fork, outcome = self._latest
        known.failures[fork] = outcome, f"the optimizer's {message}; expected its test to pass"
        raise Restart from None

    def _collect(self, holders: Holders) -> None:
        known, tensors = self._known, dict(self._stand_ins)
        for root in known.shown:
            reading = known.roots.reading(holders)
            self.forms[root] = form = reading.form_of(root.place(holders))
            if any(type(x) is str and UNKNOWN in x for x, _ in reading.objects):
                raise UnsupportedError(
                    f"optimizer: cannot compile a number as text, in {root.label}"
                )
            leaves = map(Place.read, reading.leaves)
            for x, value in zip(self._variables.of(root, form), leaves, strict=True):
                if x.leaf.kind is not torch.Tensor:
                    self.results[x] = scalar_of(value).node
                else:
                    tensors[x] = value if type(value) is StandIn else self._stand_in_for(value)
        owners: dict[Storage, Input] = {}
        for x, own in tensors.items():
            self.results[x] = own.alias.read().node
            if (other := owners.setdefault(own.alias.storage, x)) is not x:
                known.sharing |= {x: other, other: x}
        known.mutated |= {x for x, own in self._storages.items() if own.read() is not x.tensor}


@contextlib.contextmanager
def _unfused(holders: Holders) -> Iterator[None]:
    """torch's fused kernels compute what its plain code does, but count steps on their device."""
    groups = [(x, dict(x)) for x in holders.values() if x.get("fused") is True and "params" in x]
    for group, _ in groups:
        group["fused"] = False
        if "capturable" in group and not all(x.is_cpu for x in group["params"]):
            group["capturable"] = True
    try:
        yield
    finally:
        for group, before in groups:
            group.update({key: before[key] for key in before.keys() & {"fused", "capturable"}})
