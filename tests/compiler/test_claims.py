"""A backend that hands some subgraphs to a library, played here by `reference`."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from eager_training import Twins, assert_same, normal, state_of
from torch import nn

import pullback as pb
from pullback import ir
from pullback.backends import Claim, Executable, GraphBackend, NativeCall
from pullback.backends.cpu import CpuBackend
from pullback.backends.reference import ReferenceBackend
from pullback.backends.runtime import threads
from pullback.backends.runtime.restoring import restore
from pullback.compiler import driver, pipeline
from pullback.ir import primitives as p
from pullback.ir.stage import Options


class Library(ReferenceBackend):
    def __init__(self):
        self.compiled = []

    def compile(self, stage):
        self.compiled.append([x.op.name for x in stage.graph.nodes if x.inputs])
        return super().compile(stage)


class Compiling(GraphBackend):
    """A library whose stages are native code, and share the workspace of their thread."""

    def compile(self, stage):
        return CpuBackend().compile(pipeline.lower(stage, CpuBackend().target_description))


class Failing(GraphBackend):
    """Its last call of a step fails on demand, through a native function or in Python."""

    def __init__(self, is_native):
        self.is_native, self.calls_left, self.prepared = is_native, np.inf, 0

    def compile(self, stage):
        return FailingStage(self, ReferenceBackend().compile(stage))


class FailingStage(Executable):
    MESSAGE = ctypes.create_string_buffer(b"out of luck")

    def __init__(self, library, working):
        self.library, self.working = library, working

    def run(self, addresses, sizes):
        self.library.calls_left -= 1
        if self.library.calls_left < 0:
            raise ZeroDivisionError("out of luck")
        self.working.run(addresses, sizes)

    def native(self, sizes, threads):
        @ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)
        def function(context, addresses, scratch):
            ctypes.memset(scratch, 0xFF, context)
            try:
                self.run(addresses[:3], sizes)
            except ZeroDivisionError:
                return ctypes.addressof(self.MESSAGE)

        self.library.prepared += 1
        address = ctypes.cast(function, ctypes.c_void_p).value
        return NativeCall(address, 999, function, 999) if self.library.is_native else None

    def explain(self):
        return "a fickle product"


class Claiming(CpuBackend):
    def __init__(self, operands_of, library=None, layouts=None):
        super().__init__()
        self.operands_of, self.library, self.layouts = operands_of, library or Library(), layouts

    def claim(self, node):
        operands = self.operands_of(node)
        return None if operands is None else Claim(operands, self.library, self.layouts)

    def installed(self):
        return mock.patch.object(driver, "backend_for", return_value=self)


class Cutting(Claiming):
    runs_calls = runs_loops = False


on_both = pytest.mark.parametrize("kind", [Claiming, Cutting])


def products(node):
    return node.inputs if isinstance(node.op, p.Contract) else None


def activated_products(node):
    return products(node.inputs[0]) if node.op == p.Elementwise("tanh") else None


def graph_of(function, **shapes):
    return ir.trace(function, {k: ir.TensorType(v, np.dtype(float)) for k, v in shapes.items()})


def assert_as_reference(program, graph, *shapes):
    arrays = [np.random.default_rng(0).random(shape) / 9 for shape in shapes]
    expected = driver.compile_graph(graph, "reference")(*arrays)
    for got, wanted in zip(program(*arrays), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def twins_on(backend):
    torch.manual_seed(0)
    x, labels = normal(5, 4), torch.randint(3, (5,))
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    with backend.installed():
        return Twins(model, nn.functional.cross_entropy, (x, labels)), x, labels


def recurrent(x, h, w):
    def loss(w):
        return pb.ops.scan(lambda h, x: (pb.ops.tanh(h @ w + x),) * 2, h, x)[1].sum()

    return pb.value_and_grad(loss)(w)


@on_both
@pytest.mark.parametrize("layouts", [None, [(1, 0), (0, 1), (1, 0)]])
def test_a_claim_may_span_nodes_that_others_use_and_take_any_layout(kind, layouts):
    def function(x, w):
        scale = x.sum(0)
        inner = (x * scale) @ w
        return pb.ops.tanh(pb.ops.tanh(inner) @ w) * scale, inner, pb.ops.tanh(w @ w)

    backend = kind(activated_products, layouts=layouts)
    graph = graph_of(function, x=(ir.named("n"), 9), w=(9, 9))
    with backend.installed():
        program = driver.compile_graph(graph, input_layouts=[(0, 1), (1, 0)])
    assert backend.library.compiled == [["contract", "tanh"]] * 3
    assert program.explain().count("reduce [9] over [n]: sum") == 1, "it is carried, not repeated"
    for rows in (0, 5):
        assert_as_reference(program, graph, (rows, 9), (9, 9))


@on_both
def test_a_step_with_claims_updates_only_after_its_checks(kind):
    twins, x, labels = twins_on(backend := kind(products))
    assert len(backend.library.compiled) == 5
    twins.check_step(x, labels)
    before = state_of(twins.model, twins.optimizer)
    with pytest.raises(pb.OutOfRangeError):
        twins.step(x, labels + 3)
    assert_same(state_of(twins.model, twins.optimizer), before)
    twins.check_step(x[:3], labels[:3])


def test_calls_are_kernels_of_one_plan():
    twins, x, labels = twins_on(Claiming(products))
    twins.step(x, labels)
    for report in (twins.step.explain(), twins.step.profile()):
        assert report.count("(reference: ") == 5 and "piece" not in report


@pytest.mark.parametrize(
    ("is_native", "error", "message"),
    [(True, pb.LibraryError, "a fickle product: out of luck"), (False, ZeroDivisionError, "luck")],
)
def test_a_library_that_fails_changes_nothing(is_native, error, message):
    torch.manual_seed(0)
    backend, batch = Claiming(products, Failing(is_native)), (normal(5, 4), normal(5, 3))
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    with backend.installed():
        twins = Twins(model, nn.functional.mse_loss, batch)
    twins.check_step(*batch)
    before, backend.library.calls_left = state_of(twins.model, twins.optimizer), 4
    with pytest.raises(error, match=message):
        twins.step(*batch)
    assert_same(state_of(twins.model, twins.optimizer), before)
    backend.library.calls_left = np.inf
    twins.check_step(*batch)
    assert backend.library.prepared == 5, "once for each call, at these sizes"


@on_both
def test_a_loop_calls_a_library_at_each_step_and_is_saved_with_it(kind, tmp_path):
    backend = kind(products, Compiling())
    graph = graph_of(recurrent, x=(ir.named("n"), 3, 9), h=(3, 9), w=(9, 9))
    with backend.installed():
        program = driver.compile_graph(graph)
    if kind is Claiming:
        assert (
            len(re.findall(r"n times:\n(?:        .*\n)*? {8}\d+\. call", program.explain())) == 2
        )
    for executable in (program.executable, restore(program.executable.stored())):
        program.executable = executable
        for steps in (0, 1, 6):
            assert_as_reference(program, graph, (steps, 3, 9), (3, 9), (9, 9))


@pytest.mark.parametrize("has_openmp", [True, False])
def test_teams_work_between_the_calls_of_several_threads(has_openmp, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda torch: None)
    graph = graph_of(lambda x, w: pb.ops.exp(pb.ops.sin(x) @ w) @ w, x=(ir.named("n"), 9), w=(9, 9))
    with Claiming(products).installed():
        program = driver.compile_graph(graph, typical_sizes={"n": 20_000})
    with ThreadPoolExecutor(3) as pool:
        rows = [20_000, 1, 9_001] * 2
        list(pool.map(lambda n: assert_as_reference(program, graph, (n, 9), (9, 9)), rows))


def test_a_stage_with_calls_is_tuned():
    graph = graph_of(lambda x, w: pb.ops.exp(x @ w), x=(ir.named("n"), 9), w=(9, 9))
    with Claiming(products).installed():
        program = driver.compile_graph(graph, options=Options(tune=True))
    assert_as_reference(program, graph, (7, 9), (9, 9))


def test_a_library_that_cannot_be_saved_is_named(tmp_path):
    with Claiming(products).installed(), pytest.raises(pb.UnsupportedError, match="got reference"):
        pb.compile(pb.ops.matmul).save(tmp_path / "f.pbk", np.eye(2), np.eye(2))
    assert not list(tmp_path.iterdir())


def test_a_library_gets_only_its_own_types():
    backend, graph = Claiming(products), graph_of(pb.ops.matmul, x=(2, 2), w=(2, 2))
    backend.library.dtypes = ["float32"]
    with backend.installed():
        assert_as_reference(driver.compile_graph(graph), graph, (2, 2), (2, 2))
    assert not backend.library.compiled


def test_a_claim_that_forgets_an_operand_is_refused():
    backend = Claiming(lambda node: node.inputs[:1])
    with backend.installed(), pytest.raises(pb.VerificationError, match="leave out the input w"):
        driver.compile_graph(graph_of(pb.ops.matmul, x=(2, 2), w=(2, 2)))


def test_a_claim_with_a_bad_layout_is_refused():
    backend = Claiming(products, layouts=[(0, 1), (0, 0), (0, 1)])
    with backend.installed(), pytest.raises(pb.VerificationError, match="an order of the axes"):
        driver.compile_graph(graph_of(pb.ops.matmul, x=(2, 2), w=(2, 2)))
