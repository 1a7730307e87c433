"""Interning, the verifier and the text form."""

import textwrap

import numpy as np
import pytest

from pullback import ir, ops
from pullback.ir import primitives as p
from pullback.ir.errors import VerificationError

N = ir.named("n")
ROWS = ir.TensorType((N, 3), np.dtype("float32"))


def rows(label="x"):
    return ir.placeholder(label, ROWS.shape, ROWS.dtype)


def test_equal_computations_are_one_node():
    x = rows()
    assert (ops.exp(x) + 1).node is (ops.exp(x) + 1).node
    assert (x + 0.0).node is not (x + -0.0).node
    assert (x + np.nan).node is (x + np.nan).node
    assert rows().node is not x.node


def test_a_graph_holds_only_what_its_outputs_need():
    graph = ir.trace(lambda x: [ops.exp(x), ops.sin(x)][1], {"x": ROWS})
    assert [node.op.name for node in graph.nodes] == ["input", "sin"]


def test_depth_is_not_limited_by_recursion():
    x = y = rows()
    for _ in range(5000):
        y = -y
    graph = ir.Graph((x.node,), (y.node,))
    ir.verify(graph)
    assert graph.rewrite(lambda node: node).outputs == graph.outputs
    assert str(graph).count("negative") == 5000


def test_the_verifier_refuses_a_tensor_of_another_trace():
    leaked = rows("leaked")
    with pytest.raises(VerificationError, match=r"'leaked' .* belongs to another trace"):
        ir.verify(ir.trace(lambda x: x + leaked, {"x": ROWS}))


def test_the_verifier_refuses_a_size_that_no_input_binds():
    inner = ir.Composite(lambda x: x * ir.named("m"))
    with pytest.raises(VerificationError, match=r"in <lambda>: .* uses the size m"):
        ir.verify(ir.trace(inner, {"x": ROWS}))
    with pytest.raises(VerificationError, match="uses the size n"):
        ir.verify(ir.trace(ops.exp, {"x": ROWS.with_shape([2 * N])}))


def test_the_verifier_refuses_wrong_inputs():
    x = rows()
    with pytest.raises(VerificationError, match="listed twice"):
        ir.verify(ir.Graph((x.node, x.node), (x.node,)))
    with pytest.raises(VerificationError, match="is computed"):
        ir.verify(ir.Graph((x.node, (-x).node), (x.node,)))


def test_the_verifier_refuses_a_wrong_type():
    x = rows()
    y = ir.Node(p.Elementwise("exp"), x.node)
    y.type = ROWS.with_shape([3])
    with pytest.raises(VerificationError, match=r"should have the type float32\[n, 3\]"):
        ir.verify(ir.Graph((x.node,), (y,)))


def test_the_text_form():
    @ir.Composite
    def total(v):
        return v.sum(1, keepdims=True)

    graph = ir.trace(lambda x, y: (total(ops.exp(x)), total(y).T @ y), {"x": ROWS, "y": ROWS})
    expected = """\
        function total(%v: float32[n, 3]) {
          %0: float32[n, 1] = sum(%v, axes=(1,))
          return %0
        }

        graph(%x: float32[n, 3], %y: float32[n, 3]) {
          %0: float32[n, 3] = exp(%x)
          %1: float32[n, 1] = call(%0, @total)
          %2: float32[n, 1] = call(%y, @total)
          %3: float32[1, n] = transpose(%2, order=(1, 0))
          %4: float32[1, 3] = contract(%3, %y, 'mk,kn->mn')
          return %1, %4
        }"""
    assert str(graph) == textwrap.dedent(expected)


def test_the_text_form_tells_namesakes_apart():
    a, b = rows(), rows()
    scaled = ir.Composite(lambda x, factor: x * factor)
    text = str(ir.Graph((a.node, b.node), (scaled(a, 2).node, scaled(b, 3).node)))
    assert "call(%x, @<lambda>)" in text
    assert "call(%x#1, @<lambda>.1)" in text
