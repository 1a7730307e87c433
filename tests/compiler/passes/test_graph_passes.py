"""What each pass makes of a small graph. The fuzzer checks that values stay the same."""

import pytest
from plans import graph_of

import pullback as pb
from pullback import ops
from pullback.compiler import pipeline
from pullback.compiler.passes.checks import lift_checks
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.overlap_add import gather_overlap_adds
from pullback.compiler.passes.simplify import simplify
from pullback.ir import Graph


def test_movement_that_cancels_goes():
    graph = simplify(graph_of(lambda x: (x.T.T * 1).reshape(6).reshape(2, 3), (2, 3)))
    assert graph.outputs == graph.inputs


def test_what_a_nan_would_show_stays():
    text = str(simplify(graph_of(lambda x: (x * 0, x - x), (3,))))
    assert "multiply" in text and "subtract" in text


def test_a_check_leaves_the_data_flow():
    graph, assertions = lift_checks(graph_of(lambda x: ops.check(x, x > 0, "positive"), (3,)))
    assert graph.outputs[0] is graph.inputs[0]
    assert [x.check.message for x in assertions] == ["positive"]


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_convolutions_input_gradient_gathers_once_for_each_phase(stride):
    def gradient(x, weight, dy):
        return pb.vjp(lambda x: ops.conv(x, weight, stride=stride), x)[1](dy)

    graph = graph_of(gradient, (2, 4, 15), (5, 4, 3), (2, 5, 12 // stride + 1))
    text = str(gather_overlap_adds(simplify(inline_calls(graph))))
    assert "unwindow" not in text and text.count("contract") == stride


def test_a_pass_that_changes_a_type_is_named(monkeypatch):
    def careless(graph):
        return Graph(graph.inputs, graph.inputs)

    monkeypatch.setattr(pipeline, "simplify", careless)
    with pytest.raises(pb.VerificationError, match=r"careless: .*float32\[2\], got float32\[5\]"):
        pipeline.optimize(graph_of(lambda x: x[:2], (5,)))
