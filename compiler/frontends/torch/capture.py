"""Running `torch.export` on a model together with its loss."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
import torch.export._trace
from torch import nn
from torch._export.passes import lift_constants_pass
from torch._export.passes.lift_constants_pass import _unused_constant
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import DimConstraints
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.axes import Axis
from pullback.compiler.frontends.torch.batches import Form, call_model
from pullback.compiler.frontends.torch.branches import Branches
from pullback.compiler.frontends.torch.capture_checks import (
    CaptureChecks,
    containers_of,
    refuse_hooks,
    restoring_attributes,
)
from pullback.compiler.frontends.torch.extras import Extras, take_apart
from pullback.compiler.frontends.torch.locations import failure_place, is_deliberate
from pullback.compiler.frontends.torch.packing import tracing_packed_sequences
from pullback.compiler.frontends.torch.python_state import PythonState, is_update
from pullback.compiler.frontends.torch.recording import patched, refusal
from pullback.compiler.frontends.torch.size_guards import multiples
from pullback.compiler.frontends.torch.sparse import is_sparse
from pullback.compiler.frontends.torch.tracing import (
    tracer_lock,
    without_vendor_kernels,
)
from pullback.compiler.jit.python.places import Place
from pullback.ir.errors import PullbackError, ShapeError, UnsupportedError
from pullback.ir.lazy import cached_property

LossFunction: TypeAlias = Callable[..., Any]
"""It returns the loss, or a tuple of the loss and extra results."""

_RESHAPING = (
    "changing the shape of the batch's or the model's own tensor in place",
    "write `x = x.unsqueeze(1)` for `x.unsqueeze_(1)`, and so on, "
    "or for an observer that sizes its buffers, call the model once first",
)


class Objective(nn.Module):
    """`loss_fn(model(*inputs), target)`, as one module."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction, has_backward: bool = True) -> None:
        super().__init__()
        self.has_backward = has_backward
        """Whether a backward pass follows, whose Python may write too."""
        self.model = model
        self.loss_fn = loss_fn


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    """From `state` and the batch to the loss, the next `rebound`, the extras and what is kept."""
    state: list[tuple[str, torch.Tensor]]
    """The path and the live tensor of each parameter, buffer and other tensor that is read."""
    rebound: list[torch.Tensor]
    """The buffers that the forward pass assigns to, rather than writes into."""
    homes: list[Place]
    """Where each of those is assigned."""
    replaced: set[int]
    """The identities of the live tensors whose `.data` it assigns to."""
    strided: list[torch.UntypedStorage]
    """The memory of the fake tensors whose strides have mattered."""
    refusals: Refusals
    python: PythonState
    branches: Branches
    extras: Extras | None

    @property
    def placeholders(self) -> list[torch.fx.Node]:
        return [node for node in self.program.graph.nodes if node.op == "placeholder"]

    @property
    def batch(self) -> list[torch.Tensor]:
        """As fake tensors."""
        return [node.meta["val"] for node in self.placeholders[len(self.state) :]]

    @property
    def results(self) -> list[torch.Tensor]:
        """The extras and what is kept, as fake tensors."""
        outputs: Any = self.program.graph.output_node().args[0]
        return [node.meta["val"] for node in outputs[1 + len(self.rebound) :]]

    @cached_property
    def divisors(self) -> dict[Any, int]:
        """As `multiples` gives them, for the axes other than the first."""
        return multiples([n for x in self.batch for n in x.shape[1:]])


def capture(
    objective: Objective,
    batch: Sequence[torch.Tensor],
    form: Form,
    varying: Sequence[Axis],
    lifted: Sequence[Place],
    branches: Branches,
) -> Capture:
    """Trace on `batch`. The `varying` axes are symbolic if they can be."""
    refusals = Refusals()
    python = PythonState(lifted, refusals, branches.peek)
    refuse_hooks(objective, refusals)
    live: dict[str, torch.Tensor] = {
        **dict(objective.named_parameters(remove_duplicate=False)),
        **dict(objective.named_buffers(remove_duplicate=False)),
    }
    assigned: list[str] = []
    replaced: set[int] = set()
    strided: list[torch.UntypedStorage] = []
    extras: Extras | None = None
    read = {id(x): x for x in pytree.tree_leaves(containers_of(objective))}

    class Traced(Objective):
        def forward(self, *batch: torch.Tensor) -> list[torch.Tensor]:
            nonlocal extras
            # A shared module would get a stand-in for each path, and be a child twice.
            cast(Any, get_proxy_mode()).tracer.enable_attr_proxy = False
            checks = CaptureChecks(self, refusals, signals, python)
            before = dict(self.named_buffers(remove_duplicate=False))
            fakes = dict(self.named_parameters(remove_duplicate=False)) | before
            twins = [(x, live[name]) for name, x in fakes.items() if live.get(name, x) is not x]
            given = [(x, _geometry(x)) for x in (*batch, *fakes.values())]
            with (
                branches.deciding(batch, twins),
                python.watching(objective.model, objective.loss_fn, batch, twins) as kept,
                checks,
            ):
                *inputs, target = form.build(batch)
                result = objective.loss_fn(call_model(objective.model, inputs), target)
                (loss, *returned), extras = take_apart(result)
                checks.backward.finish([loss] if objective.has_backward else [])
                # torch.export forgets `self.buffer = value`, so such values become results.
                after = dict(self.named_buffers(remove_duplicate=False))
            read.update(checks.read)
            strided[:] = checks.strides.deciding()
            if any(_geometry(x) != geometry for x, geometry in given):
                raise refusal(*_RESHAPING, "the model or the loss function")
            new = {name: x for name, x in after.items() if before.get(name, x) is not x}
            assigned[:] = [name for name in new if is_update(before[name], new[name])]
            for name in assigned:
                if any(
                    x is before[name] and after.get(n) is not new[name] for n, x in before.items()
                ):
                    refusals.add("assigning to one of two buffers that are the same tensor", name)
            originals = {id(fake): id(x) for fake, x in twins}
            replaced.update(originals.get(i, i) for i in checks.backward.assignments.present)
            results = [loss, *(after[name] for name in assigned), *returned, *kept]
            if any(map(is_sparse, results)):
                what = "keeping or returning a sparse tensor"
                raise refusal(what, "make it before the step", "the model or the loss function")
            return results

    shapes = tuple({a: Dim.AUTO for i, a in varying if i == n} or None for n in range(len(batch)))
    with (
        tracer_lock() as signals,
        restoring_attributes(objective),
        # Leaving inference mode also turns gradients on, whatever the caller's mode is.
        torch.inference_mode(False),
        # For cuDNN, a recurrent layer would ask where its fake weights lie.
        without_vendor_kernels(),
        tracing_packed_sequences(),
        # It only suggests declarations of sizes, and fails on nested quotients.
        patched(DimConstraints, "solve", lambda _: None),
        # Autograd takes a written view again, and the offset of `x[i.item()]` is then a new symbol.
        cast(Any, fx_config).patch(soft_pending_unbacked_not_found_error=True),
        # It fails on a literal into which the model has written what needs a gradient.
        patched(torch.export._trace, "_set_constant_requires_grad", lambda *_: None),
        # It fails on a tensor that the model only detaches.
        patched(lift_constants_pass, "_unused_constant", _unused_literal),
        _use_lazy_graph_module(True),  # None is ever called.
        quietly(),
    ):
        try:
            traced = Traced(objective.model, objective.loss_fn)
            program = torch.export.export(traced, tuple(batch), {}, dynamic_shapes=(shapes,))
        except PullbackError:
            raise
        except Exception as error:
            refusals.raise_if_any()
            raise _explained(error, batch, bool(branches.outcomes)) from error
    state = []
    for spec in program.graph_signature.input_specs[: -len(batch)]:
        value = live.get(str(spec.target), program.constants.get(str(spec.target)))
        if spec.kind == InputKind.CUSTOM_OBJ or not isinstance(value, torch.Tensor):
            raise UnsupportedError(f"expected the model to read only tensors, got {spec.target}")
        state.append((str(spec.target), _original(value, read)))
    python.guard()
    rebound = [live[name] for name in assigned]
    owners = [name.rpartition(".") for name in assigned]
    homes = [Place(objective.get_submodule(path)._buffers, key, key) for path, _, key in owners]
    return Capture(
        program, state, rebound, homes, replaced, strided, refusals, python, branches, extras
    )


def _unused_literal(node: torch.fx.Node) -> list[torch.fx.Node] | None:
    return _unused_constant(node) if node.users else None


def _geometry(x: torch.Tensor) -> list[Any]:
    """In sympy's terms, since comparing symbolic sizes would guard them."""
    with torch._C.DisableTorchFunction():
        numbers: list[Any] = [] if is_sparse(x) else [*x.shape, *x.stride()]
    return [n.node._expr if isinstance(n, torch.SymInt) else n for n in numbers]


def _original(constant: torch.Tensor, read: Mapping[int, object]) -> torch.Tensor:
    """torch.export freezes a parameter that it did not reach through a module, as its `.data`."""
    if id(constant) in read:
        return constant
    loose = (x for x in read.values() if type(x) is nn.Parameter)
    return next((x for x in loose if x.is_set_to(constant)), constant)


class OwnError(ShapeError):
    """The model has raised after a branch on data, as a validation does. It has the cause."""


def _explained(error: Exception, batch: Sequence[torch.Tensor], has_branched: bool) -> Exception:
    cause = str(error).strip().partition("\n")[0]
    where = failure_place(error)
    if "DataDependent" in type(error).__name__:
        return UnsupportedError(
            f"cannot compile Python code that needs a tensor's exact value, in {where}; "
            "keep it a tensor"
        )
    if type(error).__name__ == "UncapturedHigherOrderOpError":
        return UnsupportedError(
            f"cannot compile a higher-order operator such as torch.cond, in {where}; "
            "use Python's own control flow, or torch.where"
        )
    if "metadata mutating ops on non-Fake" in cause:
        return refusal(*_RESHAPING, where)
    if isinstance(error, DynamicOutputShapeException):
        return UnsupportedError(f"cannot compile {cause}, whose size depends on data, in {where}")
    shapes = ", ".join(str(list(x.shape)) for x in batch)
    kind = OwnError if has_branched and is_deliberate(error) else ShapeError
    return kind(f"the model failed on a batch of shapes {shapes}, in {where}: {cause}")


@contextlib.contextmanager
def quietly() -> Iterator[Any]:
    """torch.export warns about its own workings, and prints the partial graph when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.filterwarnings("ignore", module=r"torch\.(_?export|fx|_\w+)|contextlib")
            yield
    finally:
        logging.disable(previous)
