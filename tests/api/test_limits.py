"""Large and deep programs work, or are refused at once."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from eager_training import Formula, normal, sgd, weight

import pullback as pb
from pullback import ir, ops
from pullback.compiler.frontends.torch.model_file import read_exported
from pullback.ir import limits
from pullback.ir import primitives as p
from pullback.onnx import export_graph


def test_a_tensor_of_more_than_2_to_the_31_elements():
    # Pages that are only read are never really allocated.
    x = np.zeros((2**15 + 3, 2**16), "uint8")
    x[-1, -2], x[2**15, 1], x[0, 1] = 7, 5, 1

    def look(x, rows):
        return ops.max(x, 0), ops.take(x.reshape(-1), rows), x[::-1, ::-1].T[:2, :3]

    most, picked, corner = pb.compile(look)(x, np.array([x.size - 2, 2**31 + 1, 1]))
    assert {int(i): int(most[i]) for i in most.nonzero()[0]} == {1: 5, 2**16 - 2: 7}
    assert picked.tolist() == [7, 5, 1] and corner.tolist() == [[0, 0, 0], [7, 0, 0]]


LINKS = {
    "pointwise": lambda x, key: ops.sin(x) + 0.125,
    "views": lambda x, key: x.T[::-1].reshape(3, 4)[:, ::-1],
    "reductions": lambda x, key: x - ops.mean(x, 0) / 2,
    "random": lambda x, key: x + ops.random_normal(ops.derive_key(key, 1), x.shape, x.dtype),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINKS)
def test_no_pass_recurses_on_the_depth_of_a_graph(name, tmp_path):
    def loss(x, key):
        for _ in range(12 if name == "random" else 600):
            x, key = LINKS[name](x, key), ops.derive_key(key, 0)
        return ops.sum(x * x)

    arrays = np.linspace(-1, 1, 12).reshape(3, 4), np.array(5)
    native, exact = (pb.compile(pb.value_and_grad(loss), t) for t in ("cpu", "reference"))
    for got, expected in zip(native(*arrays), exact(*arrays), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)
    assert "return" in native.explain()
    native.export_onnx(tmp_path / "deep.onnx", check=False)


def nested(levels):
    operator = pb.op(lambda x: x + 1)
    for _ in range(levels - 1):
        operator = pb.op(lambda x, inner=operator: inner(x))
    return operator


def test_operators_and_containers_nest_up_to_a_limit():
    x, most = np.ones(2), limits.NESTING.most
    assert pb.compile(pb.grad(lambda x: nested(most)(x).sum()))(x).tolist() == [1, 1]
    with pytest.raises(pb.LimitError, match="at most 32 levels of nesting, got 33"):
        nested(most + 1)(x)
    endless = [x]
    endless.append(endless)
    with pytest.raises(pb.LimitError, match="tuples, lists and dicts: expected at most 32"):
        pb.compile(lambda xs: xs[0])(endless)


@pytest.fixture
def few_nodes(monkeypatch):
    monkeypatch.setattr(limits, "NODES", limits.Limit(1000, "nodes"))
    return pytest.raises(pb.LimitError, match="expected at most 1,000 nodes")


def test_a_graph_has_a_limit_also_where_calls_would_double_it(few_nodes, tmp_path):
    x = ir.placeholder("x", (2,), "float32")
    body = ir.Graph((x.node,), ((x + 1).node,))
    for _ in range(30):
        call = p.Call(p.Function("twice", body), 0)
        body = ir.Graph((x.node,), (((x + 1).apply(call) + (-x).apply(call)).node,))
    wide = ir.Graph((x.node,), tuple((x + i).node for i in range(1000)))
    for graph in (body, wide):
        with few_nodes:
            pb.compiler.driver.compile_graph(graph)
        with few_nodes:
            export_graph(graph, tmp_path / "big.onnx", input_names=["x"], output_names=["y"])


@pytest.mark.parametrize("link", [ops.sin, pb.op(lambda x: ops.sin(-x))])
def test_a_trace_that_would_never_end_stops_at_the_limit(link, few_nodes):
    def endless(x):
        for _ in range(1001):
            x = link(x)
        pytest.fail("the trace went on")

    with few_nodes:
        pb.compile(endless)(np.ones(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y.reshape([1] * 32 + [-1]), "at most 32 axes, got 33, in model"),
        (lambda y: y.sum().expand(2**25, 2**25), "at most 281,474,976,710,656 elements"),
    ],
)
def test_a_torch_model_meets_the_same_limits(change, message):
    model = Formula(lambda self, x: change(x * self.w), w=weight(2))
    with pytest.raises(pb.LimitError, match=message):
        pb.train_step(model, lambda y, _: y.sum(), sgd(model), (normal(3, 2), normal(3)))


@pytest.mark.parametrize(("levels", "message"), [(20, "1,000 ONNX nodes"), (40, "32 levels")])
def test_onnx_functions_that_double_or_nest(levels, message, monkeypatch):
    monkeypatch.setattr(limits, "ONNX_NODES", limits.Limit(1000, "ONNX nodes"))
    header = '<domain: "own", opset_import: ["": 20, "own": 1]>'
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20, "own": 1]>'
        f"model (float[2] x) => (float[2] y) {{ y = own.f{levels}(x) }}"
        f"{header} f0 (x) => (y) {{ y = Neg(x) }}"
        + "".join(
            f"{header} f{i + 1} (x) => (y) {{ t = own.f{i}(x) y = own.f{i}(t) }}"
            for i in range(levels)
        )
    )
    with pytest.raises(pb.LimitError, match=message):
        pb.onnx_backend.prepare(model).run([np.ones(2, "float32")])


def test_tensors_and_working_memory_have_limits():
    x = np.ones(1, "float32")
    with pytest.raises(pb.LimitError, match="at most 32 axes, got 33"):
        pb.compile(lambda x: x.reshape([1] * 33))(x)
    with pytest.raises(pb.LimitError, match="at most 281,474,976,710,656 elements"):
        pb.compile(lambda x: x.broadcast_to((2**40, 2**40)).sum())(x)

    def spread(x, like):
        table = ops.scatter_add(x, ops.arange(1), like.shape[0])
        return ops.sum(table * table)

    compiled = pb.compile(spread, dynamic_axes={"like": {0: "rows"}})
    with pytest.raises(pb.LimitError, match="working memory: expected at most 1,099,511,627,776"):
        compiled(x, np.empty((2**40, 0)))
    assert compiled(x, np.empty((9, 0))) == 1


def test_an_exported_program_is_counted_before_it_is_loaded(monkeypatch, tmp_path):
    model = Formula(lambda self, x: x.sin().cos().exp())
    torch.export.save(torch.export.export(model, (normal(2),)), tmp_path / "model.pt2")
    monkeypatch.setattr(limits, "NODES", limits.Limit(2, "nodes"))
    monkeypatch.delattr(torch.export, "load")
    with pytest.raises(pb.LimitError, match="expected at most 2 nodes, got 3"):
        read_exported(tmp_path / "model.pt2")


def test_named_sizes_keep_to_the_limit_also_once_saved(tmp_path):
    def fourth_power(x):
        return (x[:, None, None, None] * x[:, None, None] * x[:, None] * x).max()

    compiled = pb.compile(fourth_power, dynamic_axes={"x": {0: "n"}})
    compiled.save(tmp_path / "f.pbk", np.ones(3))
    for function in (compiled, pb.load(tmp_path / "f.pbk")):
        with pytest.raises(pb.LimitError, match=f"'n': 65536.* elements, got {2**64:,}"):
            function(np.ones(2**16))
        assert function(np.arange(3.0)) == 16


def test_what_could_never_run_is_not_saved(tmp_path):
    spread = pb.compile(lambda x: (ops.scatter_add(x, ops.arange(2), 2**40) ** 2).sum())
    with pytest.raises(pb.LimitError, match="working memory: expected at most"):
        spread.save(tmp_path / "f.pbk", np.ones(2))
    with pytest.raises(pb.LimitError, match="x: expected at most 8 axes in a library for C, got 9"):
        pb.compile(ops.exp).emit_c(tmp_path / "c", "model", np.ones([1] * 9))
    assert not list(tmp_path.iterdir())


def test_tensors_that_no_machine_holds(tmp_path):
    def vast(x):
        # 2⁵⁰ bytes are beyond the address space, so this fails however the system overcommits.
        return x.broadcast_to((2**24, 2**23)) + 1

    x, compiled = np.ones(()), pb.compile(vast)
    compiled.save(tmp_path / "f.pbk", x)
    for function, argument in [
        (compiled, x),
        (compiled, torch.from_numpy(x)),
        (pb.load(tmp_path / "f.pbk"), x),
        (pb.compile(lambda x: vast(x).sum(), "reference"), x),
    ]:
        with pytest.raises(pb.OutOfMemoryError, match="fit in this machine's memory"):
            function(argument)


def test_memory_that_the_machine_lacks(monkeypatch):
    from pullback.backends.runtime import workspace

    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(workspace.np, "empty", exhausted)
    with pytest.raises(pb.OutOfMemoryError, match="a need for 4,096 bytes"):
        workspace.aligned_bytes(4096)
